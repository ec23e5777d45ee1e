"""Reading a broker's lists, page after page."""

import re
from itertools import islice

from google.protobuf.timestamp_pb2 import Timestamp

from strongroom._arguments import period, wrong_usage
from strongroom._broker.connection import Connection, pages
from strongroom_proto.errors import quoted
from strongroom_proto.v1 import agent_pb2, dataset_pb2, policy_pb2, run_pb2

STATES = {
    name.removeprefix("RUN_STATE_").lower(): state for name, state in run_pb2.RunState.items()[1:]
}


def datasets(broker: Connection, destroyed: bool) -> list[dataset_pb2.Dataset]:
    found = pages(broker.datasets.ListDatasets, dataset_pb2.ListDatasetsRequest())
    every = (dataset for page in found for dataset in page.datasets)
    return [dataset for dataset in every if dataset.HasField("destroy_time") == destroyed]


def agents(broker: Connection, name: str, package: str) -> list[agent_pb2.AgentVersion]:
    request = agent_pb2.ListAgentVersionsRequest(name=name, package=package)
    found = pages(broker.agents.ListAgentVersions, request)
    return [version for page in found for version in page.agent_versions]


def grants(broker: Connection, scope: str) -> list[policy_pb2.Grant]:
    return [*broker.policies.GetPolicy(policy_pb2.GetPolicyRequest(dataset=scope)).policy.grants]


def expiry_of(grant: policy_pb2.Grant) -> str | None:
    """As its Cedar has it."""
    found = re.search(r'context\.time < datetime\("([^"]+)"\)', grant.cedar)
    return found[1] if found else None


def runs(
    broker: Connection,
    agent: str,
    state: str,
    limit: int | None,
    dataset: str,
    caller: str,
    since: str,
    until: str,
) -> list[run_pb2.Run]:
    if state and state not in STATES:
        raise wrong_usage(f"{quoted(state)} is not a run's state.", f"Use {', '.join(STATES)}.")
    if limit is not None and limit < 1:
        raise wrong_usage("The limit must be at least 1.", "For all runs, give None.")
    start, end = period(since, until) if since or until else (None, None)
    request = run_pb2.ListRunsRequest(
        agent=agent,
        state=STATES.get(state, run_pb2.RUN_STATE_UNSPECIFIED),
        dataset=dataset,
        caller=caller,
        start_time=Timestamp(seconds=int(start.timestamp())) if start else None,
        end_time=Timestamp(seconds=int(end.timestamp())) if end else None,
    )
    found = pages(broker.runs.ListRuns, request)
    return [*islice((run for page in found for run in page.runs), limit)]

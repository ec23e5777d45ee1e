"""What a profile may run, as the broker would decide it now. The broker decides each run again."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from strongroom._broker.connection import Connection, pages
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1.access_pb2 import ROLE_CALLER
from strongroom_proto.v1.agent_pb2 import (
    AgentVersion,
    GetAgentVersionRequest,
    ListAgentVersionsRequest,
)
from strongroom_proto.v1.broker_pb2 import GetStatusRequest
from strongroom_proto.v1.dataset_pb2 import ListDatasetsRequest
from strongroom_proto.v1.policy_pb2 import CheckPolicyRequest, CheckPolicyResponse

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")

_SECONDS = 30
# The last is for a reused name, by which an assistant could reach someone else's data.
_OF_ONE_DATASET = (
    Code.DESTROYED,
    Code.WITHDRAWN,
    Code.NOT_FOUND,
    Code.TOO_LARGE,
    Code.INVALID_ARGUMENT,
)


@dataclass(frozen=True)
class Offer:
    version: AgentVersion  # the newest that is permitted on anything
    datasets: Sequence[str]  # on which it would run, or an older one with the same interface
    alone: bool  # it may run with no dataset


@dataclass(frozen=True)
class Offers:
    broker: Connection
    machines: Sequence[str]

    def simulated(self) -> bool:
        """Raises unless the profile can run agents at all."""
        status = self._ask(self.broker.broker.GetStatus, GetStatusRequest())
        if ROLE_CALLER not in status.identity.roles:
            message = f"'{status.identity.name}' lacks the caller role, so it cannot run agents."
            raise StrongroomError(Code.ROLE_REFUSED, message)
        return status.simulated

    def current(self) -> list[Offer]:
        datasets = [
            dataset.name
            for page in pages(
                partial(self._ask, self.broker.datasets.ListDatasets), ListDatasetsRequest()
            )
            for dataset in page.datasets
            if dataset.HasField("latest") and not dataset.HasField("destroy_time")
        ]
        agents = defaultdict[str, list[AgentVersion]](list)
        request = ListAgentVersionsRequest()
        for page in pages(partial(self._ask, self.broker.agents.ListAgentVersions), request):
            for version in page.agent_versions:
                agents[version.name] += [] if version.suspended else [version]
        found = (
            self._offer(same_name, sorted(datasets))
            for _, same_name in sorted(agents.items())
            if same_name
        )
        return [offer for offer in found if offer]

    def version_for(self, agent: str, datasets: Sequence[str]) -> tuple[AgentVersion, bool]:
        """The newest that is permitted, or else the newest, and whether it is permitted."""
        checked = self._check(agent, datasets)
        request = GetAgentVersionRequest(agent=f"{agent}@{checked.mrenclave}")
        found = self._ask(self.broker.agents.GetAgentVersion, request).agent_version
        return found, checked.permitted

    def _offer(self, versions: list[AgentVersion], datasets: list[str]) -> Offer | None:
        """`versions` are newest first. The dataset "" stands for a task alone."""
        permitted = defaultdict[str, list[str]](list)
        for dataset in ("", *datasets):
            try:
                checked = self._check(versions[0].name, [dataset] if dataset else [])
            except StrongroomError as error:
                if error.code not in _OF_ONE_DATASET:
                    raise
                continue  # one dataset's trouble hides no other
            permitted[checked.mrenclave] += [dataset] * checked.permitted
        for newest in (version for version in versions if permitted[version.mrenclave]):
            alike = (version for version in versions if version.interface == newest.interface)
            usable = sorted(name for version in alike for name in permitted[version.mrenclave])
            offer = Offer(newest, [*filter(None, usable)], "" in usable)
            if offer.datasets or not newest.interface.inputs:
                return offer
        return None

    def _check(self, agent: str, datasets: Sequence[str]) -> CheckPolicyResponse:
        """A run that needs an approval may be asked for, so one is supposed."""
        for machine in self.machines or [""]:
            request = CheckPolicyRequest(
                agent=agent, datasets=datasets, approved=True, machine=machine
            )
            if (checked := self._ask(self.broker.policies.CheckPolicy, request)).permitted:
                break
        return checked

    def _ask(self, method: Callable[[_Request, float], _Response], request: _Request) -> _Response:
        """A listing takes many calls, so it keeps to the pace that the broker sets."""
        give_up = time.monotonic() + _SECONDS
        while True:
            try:
                with self.broker.errors():
                    return method(request, _SECONDS)
            except StrongroomError as error:
                if not error.retry_after or time.monotonic() + error.retry_after > give_up:
                    raise
                time.sleep(error.retry_after)

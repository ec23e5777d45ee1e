"""That a request does not pay for policies, files, versions or tools that it does not use.

Run: make bench
"""

import re
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import count, cycle

from benchmarks.baselines import bench, in_turns, medians, report, timed
from benchmarks.latency import AGENT, TASK
from strongroom import Client
from strongroom_host.broker.core.catalog import agents, destinations
from strongroom_host.broker.core.records.catalog import AgentVersion
from strongroom_host.broker.core.transaction import Transaction, new_id
from strongroom_host.gateway.destination import Destination
from strongroom_proto.v1 import destination_pb2
from strongroom_proto.v1.run_pb2 import ListRunsRequest
from tests.site import Site, unique

RUNS = 300_000
POLICIES, FILES, VERSIONS, SERVERS, GRANTS = 8, 5000, 500, 1000, 700


def compare(what: str, times: dict[str, list[float]]) -> None:
    small, large = medians(times)
    print(f"{what}: {large * 1e3:.1f} ms, {large / small:.2f} times {small * 1e3:.1f}", flush=True)


def policies(site: Site, client: Client) -> None:
    agent, sessions = site.agent(AGENT), []
    for number in range(POLICIES):
        site.set_policy(data := site.dataset(), large_policy(number))
        site.grant(data, agent)
        sessions.append(client.session(agent.name, inputs={"data": data}))
    turns = cycle(sessions)
    work = {
        "one": partial(timed, partial(sessions[0].call, TASK), POLICIES),
        "all": partial(timed, lambda: next(turns).call(TASK), POLICIES),
    }
    compare(
        f"A session call under each of {POLICIES} policies of 36 KiB in turn, over one",
        in_turns(10, work),
    )
    for session in sessions:
        session.close()


def appends(site: Site, client: Client) -> None:
    small = site.dataset({"first.csv": b"data"})
    large = site.dataset({f"{number}.csv": b"data" for number in range(FILES)})
    numbers = count()

    def append(dataset: str) -> None:
        site.dataset({f"new-{next(numbers)}.csv": b"data"}, name=dataset, append=True)

    work = {dataset: partial(timed, partial(append, dataset)) for dataset in (small, large)}
    compare(f"Appending a file to {FILES:,} files, over to a few", in_turns(20, work))


def versions(site: Site, client: Client) -> None:
    """The newer versions are copies of the record, since none of them is ever launched."""
    data, only, oldest = site.dataset(), site.agent(AGENT), site.agent(AGENT)
    for agent in (only, oldest):
        site.grant(data, agent)

    def add_versions(tx: Transaction) -> None:
        for number in range(VERSIONS):
            copy = tx.get(AgentVersion, oldest.mrenclave).replace(mrenclave=f"{number:064x}")
            agents.make_newest(tx, tx.put(copy))

    site.transact(add_versions)
    run = partial(client.run, inputs={"data": data}, task=TASK)
    work = {agent.name: partial(timed, partial(run, agent.name)) for agent in (only, oldest)}
    compare(f"A run by name, past {VERSIONS} newer versions, over past none", in_turns(20, work))


def tools(site: Site, client: Client) -> None:
    """They are registered as records, since no server of theirs is ever called."""

    def register(tx: Transaction, first: int) -> None:
        offered = [{"name": f"tool{number}", "input_schema": "{}"} for number in range(10)]
        for name in (f"server{number}" for number in range(first, first + SERVERS // 10)):
            fields = {"id": new_id("dest"), "name": name, "url": f"https://{name}.example"}
            settings = destination_pb2.Destination(**fields, mcp=True, tools=offered)
            destinations.register(tx, Destination(settings))

    with ExitStack() as stack:
        work = {}
        for servers in (0, SERVERS):
            own = Site.copy_of(site.home, site.folder / unique("site"), site.backend)
            for first in range(0, servers, SERVERS // 10):
                own.transact(register, first)
            stack.callback(own.stop)
            own.start().grant(data := own.dataset(), agent := own.agent(AGENT))
            caller = stack.enter_context(Client(home=own.home))
            session = stack.enter_context(caller.session(agent.name, inputs={"data": data}))
            work[own.address] = partial(timed, partial(session.call, TASK), 20)
        what = f"A session call beside {SERVERS:,} MCP servers of 10 tools, over beside none"
        compare(what, in_turns(10, work))


def dates(site: Site, _: Client) -> None:
    """The other runs are rows of the index alone, as no record of theirs should be read."""
    request = ListRunsRequest(end_time=datetime(2020, 1, 1, tzinfo=UTC))
    with site.connect() as broker:
        listing = partial(timed, partial(broker.runs.ListRuns, request), 100)
        times = {"none": listing()}
        site.sql(
            "WITH RECURSIVE made (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM made WHERE n < ?) "
            "INSERT INTO runs SELECT -n, '', '', '', '', '', '2026-01-01 00:00:00.000000', "
            "3, '', 1 FROM made",
            RUNS,
        )
        times["many"] = listing()
    site.sql("DELETE FROM runs WHERE seq < 0")
    compare(f"Listing a period's runs beside {RUNS:,} later ones, over beside none", times)


def large_policy(number: int) -> str:
    return "".join(
        f'forbid (principal == Caller::"id-{number:010}{other:010}", action, resource);\n'
        for other in range(500)
    )


def bystander(site: Site, client: Client) -> None:
    """The heavy requests are commands, so that making them does not hold this interpreter."""
    site.grant(data := site.dataset(), agent := site.agent(AGENT))
    large = site.dataset({f"{number}.csv": b"data" for number in range(FILES)})
    (site.folder / "large.cedar").write_text(large_policy(POLICIES))
    (site.folder / "new.csv").write_text("data")
    # As 100,000 runs would have left them. A destruction rewrites their table.
    site.sql(
        "WITH RECURSIVE runs (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM runs WHERE n < 100000) "
        "INSERT INTO run_contents SELECT 'run-' || n, 'result', randomblob(2048) FROM runs"
    )
    site.sql("PRAGMA wal_checkpoint(TRUNCATE)")  # they would not have come in one transaction
    site.grant(crowded := site.dataset(), agent, expire_time=datetime.now(UTC) + timedelta(days=9))
    one = site.json("policy", "show", crowded)["cedar"]
    copies = (re.sub(r"\b(id-|grant-)\w{4}", rf"\g<1>{n:04}", one) for n in range(GRANTS))
    site.set_policy(crowded, "".join(copies))
    heavy = {
        f"a grant beside {GRANTS} others": ("grant", crowded, "--agent", agent.name),
        "storing a policy of 36 KiB": ("policy", "set", site.dataset(), "large.cedar"),
        f"an append to {FILES:,} files": ("dataset", "add", large, "new.csv", "--append"),
        f"destroying {FILES:,} files, beside 200 MB of results": (
            "dataset",
            "destroy",
            large,
            "--yes",
        ),
    }
    with (
        client.session(agent.name, inputs={"data": data}) as session,
        ThreadPoolExecutor(1) as other,
    ):
        median = statistics.median(timed(call := partial(session.call, TASK), 1000))
        for what, command in heavy.items():
            request, times = other.submit(site.cli, *command), []
            while not request.done():
                times += timed(call)
            request.result()
            basis = f"{max(times) * 1e3:.0f} ms; {median * 1e3:.1f}. It took {sum(times):.1f} s"
            report(f"The slowest call during {what}", max(times) / median, 20, basis, at_most=True)


if __name__ == "__main__":
    with bench() as (site, _), Client(home=site.home) as client:
        for measure in (tools, dates, appends, versions, policies, bystander):
            if measure.__name__ in sys.argv or not sys.argv[1:]:
                measure(site, client)

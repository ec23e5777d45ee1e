"""That a run costs the same on a large broker, and leaves nothing behind. Run: make bench"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import psutil

from benchmarks.baselines import MIB, bench, in_turns, medians, report, timed
from benchmarks.latency import AGENT, TASK
from strongroom import Client
from strongroom_attestation.log.fold import Identity
from strongroom_host.broker.core.catalog import datasets
from strongroom_host.broker.core.policy import policies
from strongroom_host.broker.core.records.catalog import Dataset
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.v1.dataset_pb2 import KEY_TYPE_X25519, CreateDatasetRequest
from tests.site import Site, eventually

RUNS, STEPS = 5000, 5


def grow(site: Site, count: int, entries: int) -> None:
    """With the broker's own functions, but without a flush for each."""
    (admin,), made = site.records(Identity, name="admin"), len(site.records(Dataset))

    def add_datasets(tx: Transaction, numbers: range) -> None:
        with tx.acting_as(admin.id):
            for n in numbers:
                request = CreateDatasetRequest(name=f"more-{n}", key_type=KEY_TYPE_X25519)
                cedar = f"permit (principal, action, resource) when {{ context.svn > {n} }};"
                policies.store(tx, datasets.create_dataset(tx, request).dataset.id, cedar)

    def fill(tx: Transaction) -> bool:
        for _ in range(min(entries - tx.tail.size, 10_000)):
            tx.log("filler")
        return tx.tail.size < entries

    with site.opened() as opened:
        opened.run(add_datasets, range(made, count))
        while opened.run(fill):
            pass
        opened.store.compact(every=1)


def flat() -> None:
    with ExitStack() as stack:
        sites, work = [stack.enter_context(bench())[0] for _ in range(2)], {}
        for site, size in zip(sites, ((10, 1000), (10_000, 1_000_000)), strict=True):
            site.grant(data := site.dataset(), agent := site.agent(AGENT))
            site.stop()
            grow(site, *size)
            site.start().cli("pool", "set", agent.name, "--floor", 1, "--ceiling", 1)
            client = stack.enter_context(Client(home=site.home))
            run = partial(client.run, agent.name, inputs={"data": data}, task=TASK)
            session = stack.enter_context(client.session(agent.name, inputs={"data": data}))

            def when_warm(run: partial[object] = run) -> list[float]:
                eventually(lambda: all(it.workers()[0].warm_enclaves for it in sites))
                return timed(run)

            work[f"run {size}"], work[f"call {size}"] = (
                when_warm,
                partial(timed, partial(session.call, TASK), 2),
            )
        small_run, small_call, large_run, large_call = medians(in_turns(60, work))
    for what, small, large in (
        ("warm run", small_run, large_run),
        ("session call", small_call, large_call),
    ):
        print(
            f"A {what} with 10,000 datasets and policies and a million entries: "
            f"{large * 1e3:.2f} ms, {large / small:.2f} times that with 10 and a thousand"
        )


def leaks() -> None:
    with bench() as (site, _), Client(home=site.home) as client, ThreadPoolExecutor(3) as threads:
        site.grant(data := site.dataset(), agent := site.agent(AGENT))
        site.cli("pool", "set", agent.name, "--floor", 2, "--ceiling", 2)
        broker = psutil.Process(site.process.pid)
        (worker,) = broker.children()
        for step in range(1, STEPS + 1):
            each = range(RUNS // STEPS)
            all(
                threads.map(
                    lambda _: client.run(agent.name, inputs={"data": data}, task=TASK).result, each
                )
            )
            time.sleep(2)
            used = (
                f"{name} {it.memory_info().rss / MIB:.1f} MiB, "
                f"{it.num_fds()} descriptors, {it.num_threads()} threads"
                for name, it in (("broker", broker), ("worker", worker))
            )
            print(
                f"After {step * len(each)} runs: {'; '.join(used)}; "
                f"{len(site.descendants())} processes",
                flush=True,
            )


def start() -> None:
    with ExitStack() as stack:
        sites, memory = [stack.enter_context(bench())[0] for _ in range(2)], {}
        for site, entries in zip(sites, (100_000, 1_000_000), strict=True):
            site.stop()
            grow(site, 10, entries)

        def started(site: Site) -> list[float]:
            took = timed(site.start)
            memory[site] = psutil.Process(site.process.pid).memory_info().rss / MIB
            site.stop()
            return took

        seconds = medians(in_turns(5, {site: partial(started, site) for site in sites}))
    for what, (few, many) in {"Start, s": seconds, "Memory, MiB": [*memory.values()]}.items():
        basis = f"{many:.2f}; {few:.2f}"
        report(f"{what}, at a million entries over 100,000", many / few, 1.5, basis, at_most=True)


if __name__ == "__main__":
    for measure in (flat, start, leaks):
        if measure.__name__ in sys.argv or not sys.argv[1:]:
            measure()

"""A pool through its sessions' expiries, and a large batch. Run: make bench"""

import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import psutil

from benchmarks.baselines import MIB, bench, per_second, report
from benchmarks.latency import AGENT, TASK
from strongroom import Client, StrongroomError
from strongroom_proto.v1.session_pb2 import ListSessionsRequest
from tests.site import COMMAND, Site

RATE, LIFE, EXPIRIES = 50, 8, 3  # calls a second, and seconds for which a session lasts
TASKS = 10_000


def granted(site: Site) -> tuple[str, dict[str, str]]:
    site.grant(data := site.dataset(), agent := site.agent(AGENT, memory="256MiB"))
    return agent.name, {"data": data}


def pool() -> None:
    """Calls are due at fixed times, so a stall counts against each that it delays."""
    with bench(attestation_seconds=LIFE) as (site, _), Client(home=site.home) as client:
        agent, inputs = granted(site)
        with client.pool(agent, inputs=inputs) as sessions, ThreadPoolExecutor(64) as threads:

            def call(number: int, due: float) -> float | None:
                try:
                    is_right = sessions.call({"over": number}).result == {"over": number}
                except StrongroomError as error:
                    print(f"  {error.code.name}: {error}")
                    return None
                return time.perf_counter() - due if is_right else None

            start, calls = time.perf_counter(), []
            for number in range(RATE * (LIFE * EXPIRIES + 2)):
                time.sleep(max((due := start + number / RATE) - time.perf_counter(), 0))
                calls.append(threads.submit(call, number, due))
            times = [took * 1e3 for each in calls if (took := each.result()) is not None]
            seconds = time.perf_counter() - start
        with site.connect() as broker:
            opened = broker.sessions.ListSessions(ListSessionsRequest(ended=True)).sessions
        runs = sum(entry["kind"] == "run.released" for entry in site.log())
    basis = (
        f"{len(calls):,} calls and {runs:,} runs in {seconds:.1f} s, in {len(opened)} sessions of "
        f"{LIFE} s. Median {statistics.median(times):.0f} ms, 99th percentile "
        f"{statistics.quantiles(times, n=100)[-1]:.0f}, slowest {max(times):.0f}"
    )
    report(f"Errors at {RATE} calls a second", len(calls) - len(times), 0, basis, at_most=True)


def bare_calls(site: Site, agent: str, inputs: dict[str, str]) -> float:
    """In as many sessions as a batch has, with no key and no file."""
    with Client(home=site.home) as client, ExitStack() as stack:
        sessions = [stack.enter_context(client.session(agent, inputs=inputs)) for _ in range(4)]
        calls = [partial(session.call, TASK) for session in sessions]
        per_second(calls, 0.5)
        return per_second(calls, 4)[0]


def command(site: Site, agent: str, inputs: dict[str, str]) -> tuple[float, list[float]]:
    """Its tasks a second from start to exit, and its resident size in MiB, five times a second."""
    tasks, out = site.folder / "tasks.jsonl", site.folder / "results.jsonl"
    tasks.write_text("".join(json.dumps({"over": number}) + "\n" for number in range(TASKS)))
    argv = [*COMMAND, "run", agent, "--input", f"data={inputs['data']}", "--batch", tasks]
    start, sizes = time.perf_counter(), []
    process = psutil.Popen([*argv, "--out", out], env=site.env, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            sizes.append(process.memory_info().rss / MIB)
        time.sleep(0.2)
    rate = TASKS / (time.perf_counter() - start)
    results = [json.loads(line)["result"]["over"] for line in out.read_text().splitlines()]
    if results != [*range(TASKS)]:
        raise ValueError("the results do not line up with the tasks")
    return rate, sizes


def batch() -> None:
    with bench() as (site, _):
        given = site, *granted(site)
        before, (rate, sizes), after = bare_calls(*given), command(*given), bare_calls(*given)
    basis = f"{rate:.0f} a second; bare calls {before:.0f} before it and {after:.0f} after"
    ratio = rate / statistics.mean([before, after])
    report(f"{TASKS:,} tasks, over bare session calls", ratio, 0.8, basis, at_most=False)
    early, whole = max(sizes[: len(sizes) // 10]), max(sizes)
    basis = f"{whole:.1f} MiB; {early:.1f}"
    report("Its most memory, over that in its first tenth", whole / early, 1.1, basis, at_most=True)


if __name__ == "__main__":
    for measure in (pool, batch):
        if measure.__name__ in sys.argv or not sys.argv[1:]:
            measure()

"""What stewards add to a session call, on loopback and 20 ms away. Run: make bench"""

import asyncio
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from multiprocessing.connection import Connection

from benchmarks.baselines import bench, in_turns, medians, per_second, report, timed
from benchmarks.latency import AGENT, TASK
from strongroom import Client
from strongroom_proto.sealed import WAITING
from tests.site import Site, eventually, free_port
from tests.stewards import seal

SESSIONS, ROUND_TRIP = 64, 0.02
Work = Callable[[], object]
Measure = Callable[[], Sequence[float]]


def _relay(pipe: Connection, port: int, delay: "multiprocessing.Value") -> None:
    """Delays what the broker sends. As on a long wire, no piece waits for the one before."""

    async def carry(
        source: asyncio.StreamReader, target: asyncio.StreamWriter, is_delayed: bool
    ) -> None:
        wire: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()

        async def deliver() -> None:
            while (sent := await wire.get())[1]:
                if (left := sent[0] - time.monotonic()) > 0:
                    await asyncio.sleep(left)
                target.write(sent[1])
            target.close()

        delivering = asyncio.create_task(deliver())
        with suppress(OSError):
            while piece := await source.read(1 << 16):
                wire.put_nowait((time.monotonic() + delay.value * is_delayed, piece))
        wire.put_nowait((0, b""))
        await delivering

    async def join(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionRefusedError):  # stewards outlast the broker
            from_broker, to_broker = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(carry(reader, to_broker, False), carry(from_broker, writer, True))

    async def serve() -> None:
        server = await asyncio.start_server(join, "127.0.0.1", 0)
        pipe.send(server.sockets[0].getsockname()[1])
        await server.serve_forever()

    asyncio.run(serve())


class Distance:
    """Puts a relay, in a process of its own, between a site's stewards and its broker."""

    def __init__(self, site: Site) -> None:
        spawn, (ours, theirs) = multiprocessing.get_context("spawn"), multiprocessing.Pipe()
        self._delay, port = spawn.RawValue("d"), int(site.address.rpartition(":")[2])
        spawn.Process(target=_relay, args=[theirs, port, self._delay], daemon=True).start()
        self.address = f"127.0.0.1:{ours.recv()}"
        for steward in site.stewards:
            steward.stop()
            steward.start("--address", self.address)
        site.wait_until_ready()

    def near_and_far(self, rounds: int, measure: Measure) -> list[float]:
        def at(delay: float) -> Sequence[float]:
            self._delay.value = delay
            return measure()

        turns = {"near": partial(at, 0), "far": partial(at, ROUND_TRIP)}
        return medians(in_turns(rounds, turns))

    def round_trip(self) -> float:
        """What the delay really adds, since the relay's timer is a little late."""
        with closing(HTTPConnection(self.address)) as connection:

            def ask() -> None:
                connection.request("GET", WAITING)
                connection.getresponse().read()

            near, far = self.near_and_far(5, partial(timed, ask, 20))
        return far - near


@contextmanager
def sealed_beside(ordinary: Site) -> Iterator[Site]:
    """With two stewards, who are both needed."""
    site = Site(ordinary.folder / "sealed", ordinary.backend)
    site.address = f"127.0.0.1:{free_port()}"
    made = seal(site, 2, 2)
    site.configure(pool_ceiling=0, sessions_per_caller=SESSIONS)
    try:
        site.launch("--slots", str(SESSIONS), "--memory", "128GiB")  # a caller gets only a share
        for steward in site.stewards:
            steward.start(made["steward_token"], "--approve", made["measurement"])
        yield site.wait_until_ready()
    finally:
        site.stop()


@contextmanager
def sessions(site: Site, count: int) -> Iterator[list[Work]]:
    """A call in each, which has been answered once."""
    site.grant(data := site.dataset(), agent := site.agent(AGENT, memory="256MiB"))
    with ExitStack() as stack:
        client, calls = stack.enter_context(Client(home=site.home)), []
        for _ in range(count):
            session = stack.enter_context(client.session(agent.name, inputs={"data": data}))
            calls.append(partial(session.call, TASK))
            calls[-1]()
        yield calls
    eventually(lambda: not site.enclaves(), 60)


def loopback(ordinary: Site, sealed: Site) -> None:
    with sessions(ordinary, 1) as (plain,), sessions(sealed, 1) as (witnessed,):
        work = {"sealed": partial(timed, witnessed, 50), "ordinary": partial(timed, plain, 50)}
        in_turns(1, work)
        ours, theirs = medians(in_turns(10, work))
    basis = f"{ours * 1e3:.2f} ms; {theirs * 1e3:.2f}"
    what = "Session call with two stewards on loopback, over an ordinary broker's"
    report(what, ours / theirs, 2, basis, at_most=True)


def distance(sealed: Site, stewards: Distance) -> None:
    trip = stewards.round_trip()
    with sessions(sealed, 1) as (call,):
        timed(call, 20)
        near, far = stewards.near_and_far(8, partial(timed, call, 20))
    basis = f"{far * 1e3:.2f} ms; on loopback {near * 1e3:.2f}, a round trip {trip * 1e3:.2f}"
    what = "Round trips that distant stewards add to a session call"
    report(what, (far - near) / trip, 2.2, basis, at_most=True)


def throughput(sealed: Site, stewards: Distance) -> None:
    with sessions(sealed, SESSIONS) as calls:
        near, far = stewards.near_and_far(5, partial(per_second, calls, 2.5))
    what = f"{SESSIONS} sessions with distant stewards, over their rate on loopback"
    report(what, far / near, 0.7, f"{far:.0f} a second; {near:.0f}", at_most=False)


if __name__ == "__main__":
    wanted = sys.argv[1:] or ["loopback", "distance", "throughput"]
    with bench(pool_ceiling=0) as (ordinary, _), sealed_beside(ordinary) as sealed:
        if "loopback" in wanted:
            loopback(ordinary, sealed)
        ordinary.stop()
        stewards = Distance(sealed)
        for measure in (distance, throughput):
            if measure.__name__ in wanted:
                measure(sealed, stewards)

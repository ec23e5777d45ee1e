"""One and two brokers against the embedded one, and the limit of one log. Run: make bench

Every batch holds one lock, so no number of brokers does more runs in a second than fit in it.
"""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from multiprocessing.connection import Connection

import psycopg

from benchmarks.baselines import bench, in_turns, medians, per_second, report, timed
from benchmarks.latency import AGENT, TASK
from strongroom import Client
from tests.cluster.services import S3, Postgres
from tests.faults.links import Link
from tests.site import Site, unique

CLIENTS, MANY, SECONDS, DELAYS = 8, 32, 3, (0, 1, 2, 5)
KEYS = 1_000_000
KINDS = "session call", "cold run"
READY_FOR_QUERY = b"Z\0\0\0\5"  # with one byte more, it ends the answer of each round trip
Work = Callable[[], object]

# It samples from inside the server, so that it does not look only when the clients are idle.
SAMPLER = """
CREATE FUNCTION pg_temp.share_locked(seconds float) RETURNS float LANGUAGE plpgsql AS $$
DECLARE
    until timestamptz = clock_timestamp() + seconds * interval '1 second';
    here oid = (SELECT oid FROM pg_database WHERE datname = current_database());
    looks int = 0; held int = 0;
BEGIN
    WHILE clock_timestamp() < until LOOP
        PERFORM pg_sleep(random() * 0.004);
        looks = looks + 1;
        held = held + (SELECT count(*) FROM pg_locks
                       WHERE locktype = 'advisory' AND granted AND database = here);
    END LOOP;
    RETURN held::float / looks;
END $$
"""
TOTALS = """
SELECT count(*), sum(octet_length(entry)), pg_database_size(current_database()),
       pg_current_wal_lsn() - '0/0' FROM log
"""


class Tap(Link):
    """Between brokers and PostgreSQL, in a process of its own. It delays requests, and counts."""

    def __init__(self, port: int, delay: "multiprocessing.Value", counts: "multiprocessing.Array"):
        super().__init__(port)
        self._delay, self._counts = delay, counts

    def _look_at(self, piece: bytes, is_reply: bool) -> None:
        with self._lock:
            self._counts[0] += not is_reply and b"pg_advisory_xact_lock" in piece
            self._counts[1] += is_reply and piece[:-1].endswith(READY_FOR_QUERY)
        if self._delay.value and not is_reply:
            time.sleep(self._delay.value)


def _tap(pipe: Connection, *given: object) -> None:
    pipe.send(Tap(*given).port)
    pipe.recv()


class Installation:
    """Copied from an embedded one, with a worker in each broker."""

    def __init__(
        self, stack: ExitStack, source: Site, brokers: int, stores: tuple = (), port: int = 0
    ) -> None:
        folder = source.folder / unique("site")
        self.site = site = Site.copy_of(source.home, folder, source.backend).moved(*stores)
        site.configure(sessions_per_caller=MANY)
        if port:
            site.configure(database=site.postgres.settings(site.database, port))
        self._sites = [site, *(site.sibling(folder / str(n)) for n in range(1, brokers))]
        for it in self._sites:
            stack.callback(it.stop)
            it.start()
        self._inputs, self._agent = {"data": site.dataset()}, site.agent(AGENT, memory="128MiB")
        site.grant(self._inputs["data"], self._agent)
        self._clients = [stack.enter_context(Client(home=it.home)) for it in self._sites]

    @contextmanager
    def clients(self, kind: str, count: int) -> Iterator[list[Work]]:
        """Spread evenly over the brokers. Each has been answered once."""
        with ExitStack() as sessions:
            found, given = [], {"agent": self._agent.name, "inputs": self._inputs}
            for client in (self._clients * count)[:count]:
                if kind == "session call":
                    session = sessions.enter_context(client.session(**given))
                    found.append(partial(session.call, TASK))
                else:
                    found.append(partial(client.run, task=TASK, **given))
                found[-1]()
            yield found

    def rate(self, kind: str) -> list[float]:
        with self.clients(kind, CLIENTS) as clients:
            return per_second(clients, SECONDS)

    def locked(self, clients: Sequence[Work], seconds: float = SECONDS) -> tuple[float, float]:
        """Their rate, and the share of the time for which the lock was held."""
        with self.site.postgres.connect(self.site.database) as db, ThreadPoolExecutor(1) as thread:
            db.execute(SAMPLER)
            share = thread.submit(db.execute, "SELECT pg_temp.share_locked(%s)", [seconds])
            return per_second(clients, seconds)[0] if clients else 0, share.result().fetchone()[0]


def round_trip(postgres: Postgres, port: int | None = None) -> float:
    password = postgres.password_file.read_text().strip()
    with psycopg.connect(postgres.url("postgres", port), password=password, autocommit=True) as db:
        return statistics.median(timed(partial(db.execute, "SELECT 1"), 200))


def throughput(source: Site, stores: tuple[Postgres, S3]) -> None:
    with ExitStack() as stack:
        sites = {
            "Embedded": Installation(stack, source, 1),
            "One broker": Installation(stack, source, 1, stores),
            "Two brokers": Installation(stack, source, 2, stores),
        }
        for kind in KINDS:
            found = in_turns(5, {name: partial(it.rate, kind) for name, it in sites.items()})
            embedded = medians(found)[0]
            for (name, rates), rate in zip(found.items(), medians(found), strict=True):
                print(
                    f"{name}, {kind}s from {CLIENTS} clients: {rate:.1f} a second "
                    f"({min(rates):.1f} to {max(rates):.1f}), {rate / embedded:.2f} of embedded"
                )


def lock(source: Site, stores: tuple[Postgres, S3]) -> None:
    with ExitStack() as stack:
        two = Installation(stack, source, 2, stores)
        print(f"A round trip to PostgreSQL: {round_trip(stores[0]) * 1e3:.2f} ms")
        print(f"Two idle brokers hold the lock {two.locked([])[1]:.1%} of the time")
        for kind in KINDS:
            for count in (1, MANY if kind == "session call" else CLIENTS):
                with two.clients(kind, count) as clients:
                    spells = [two.locked(clients) for _ in range(3)]
                rate, share = map(statistics.mean, zip(*spells, strict=True))
                print(
                    f"A {kind}, {count} at a time: the lock is held {share:.0%} of the time at "
                    f"{rate:.1f} a second, so {share / rate * 1e3:.1f} ms each, and the limit is "
                    f"{rate / share:.0f} a second"
                )


def distance(source: Site, stores: tuple[Postgres, S3]) -> None:
    spawn, (ours, theirs) = multiprocessing.get_context("spawn"), multiprocessing.Pipe()
    delay, counts = spawn.RawValue("d"), spawn.RawArray("q", 2)
    spawn.Process(target=_tap, args=[theirs, stores[0].port, delay, counts], daemon=True).start()
    with ExitStack() as stack:
        stack.callback(ours.send, None)
        two = Installation(stack, source, 2, stores, port := ours.recv())

        def totals() -> list[float]:
            return [*counts, *map(float, two.site.sql(TOTALS)[0])]

        for kind, count in zip(KINDS, (1000, 200), strict=True):
            with two.clients(kind, 1) as (client,):
                before, took, after = totals(), sum(timed(client, count)), totals()
            time.sleep(1)
            start, _, end = totals(), time.sleep(SECONDS), totals()
            each = [
                (b - a - (d - c) * took / SECONDS * (n < 2)) / count
                for n, (a, b, c, d) in enumerate(zip(before, after, start, end, strict=True))
            ]
            print(
                "A {}: {:.1f} transactions, {:.1f} round trips, {:.1f} log entries "
                "of {:.0f} bytes in all, {:.0f} bytes of database and {:.0f} of WAL".format(
                    kind, *each
                )
            )
        for milliseconds in DELAYS:
            delay.value = milliseconds / 1e3
            trip = round_trip(stores[0], port)
            for kind in KINDS:
                with two.clients(kind, MANY if kind == "session call" else CLIENTS) as clients:
                    rate, share = two.locked(clients, 2 * SECONDS)
                print(
                    f"At a round trip of {trip * 1e3:.2f} ms: {rate:.1f} {kind}s a second, the "
                    f"lock held {share:.0%} of the time, so the limit is {rate / share:.1f}"
                )
        delay.value = 0


def destruction(source: Site, stores: tuple[Postgres, S3]) -> None:
    """Uploads go on too, as a batch that had to wait for their table would hold up every call."""
    with ExitStack() as stack, ThreadPoolExecutor(2) as others:
        site = (one := Installation(stack, source, 1, stores)).site
        site.sql(
            "INSERT INTO segments SELECT 'ds-' || n / 100, 1, 'file-' || n, 0, md5(n::text), 0, 0, "
            "decode(repeat(md5(n::text), 8), 'hex') FROM generate_series(1, ?) n",
            KEYS,
        )
        site.sql("CHECKPOINT")
        (call,) = stack.enter_context(one.clients("session call", 1))
        median, times = statistics.median(timed(call, 500)), []
        request = others.submit(site.cli, "dataset", "destroy", site.dataset(), "--yes")

        def keep_uploading() -> None:
            while not request.done():
                site.dataset()
                time.sleep(0.2)

        uploads = others.submit(keep_uploading)
        while not request.done():
            times += timed(call)
        request.result(), uploads.result()
    basis = f"{max(times) * 1e3:.0f} ms; {median * 1e3:.1f}. It took {sum(times):.1f} s"
    what = f"The slowest call during a destruction, beside the keys of {KEYS:,} files"
    report(what, max(times) / median, 20, basis, at_most=True)


if __name__ == "__main__":
    with bench() as (site, _), closing(Postgres()) as postgres, closing(S3()) as s3:
        site.stop()
        stores = postgres.start(), s3.start()
        for measure in (throughput, lock, distance, destruction):
            if measure.__name__ in sys.argv or not sys.argv[1:]:
                measure(site, stores)

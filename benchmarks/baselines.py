"""What the other benchmarks are measured against, and the broker that they measure."""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime
from multiprocessing.connection import Connection
from pathlib import Path

import grpc

from strongroom_host.broker.keys.ca import CertificateAuthority
from strongroom_proto.pem import key_pem, new_key, pem
from tests.site import Site, free_port

MIB = 1 << 20


class Bare:
    """A gRPC server behind mTLS that does nothing, in a process of its own."""

    def __init__(self, channel: grpc.Channel, folder: Path) -> None:
        self._echo, self._stream = (
            channel.unary_unary("/Bare/Echo"),
            channel.unary_stream("/Bare/Stream"),
        )
        self._file = os.open(folder / "flushed", os.O_WRONLY | os.O_CREAT)

    def echo(self) -> None:
        self._echo(b"x")

    def stream(self, mebibytes: int) -> None:
        if sum(map(len, self._stream(b"%d" % mebibytes))) != mebibytes * MIB:
            raise ValueError("the stream was cut short")

    def fsync(self) -> None:
        os.pwrite(self._file, bytes(4096), 0)
        os.fsync(self._file)


def _serve(pipe: Connection) -> None:
    authority, key = CertificateAuthority.create(now := datetime.now(UTC)), new_key()
    own = authority.for_server(["localhost"], key.public_key(), now)
    client = authority.for_client("id", key.public_key(), now, own.not_valid_after_utc - now)
    ca, secret, piece = pem(authority.certificate).encode(), key_pem(key).encode(), os.urandom(MIB)
    handlers = {
        "Echo": grpc.unary_unary_rpc_method_handler(lambda request, _: request),
        "Stream": grpc.unary_stream_rpc_method_handler(lambda count, _: iter([piece] * int(count))),
    }
    server = grpc.server(
        ThreadPoolExecutor(2), [grpc.method_handlers_generic_handler("Bare", handlers)]
    )
    tls = grpc.ssl_server_credentials([(secret, pem(own).encode())], ca, True)
    port = server.add_secure_port("127.0.0.1:0", tls)
    server.start()
    pipe.send((port, (ca, secret, pem(client).encode())))
    pipe.recv()
    server.stop(0)


@contextmanager
def bench(**settings: object) -> Iterator[tuple[Site, Bare]]:
    """A broker as `init` makes it, with its worker, on $STRONGROOM_BACKEND or else `process`."""
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=_serve, args=[theirs], daemon=True).start()
    port, keys = ours.recv()
    tls = grpc.ssl_channel_credentials(*keys)
    with (
        tempfile.TemporaryDirectory() as folder,
        grpc.secure_channel(f"localhost:{port}", tls) as channel,
    ):
        site = Site(Path(folder), os.environ.get("STRONGROOM_BACKEND", "process"))
        site.cli("init", "--simulation", "--listen", f"127.0.0.1:{free_port()}")
        site.configure(**settings)
        try:
            (worker,) = site.start().workers()
            print(f"Backend {worker.backend}, jail {worker.jail}, simulated. Not SGX figures.")
            yield site, Bare(channel, site.folder)
        finally:
            site.stop()
            ours.send(None)


def timed(work: Callable[[], object], count: int = 1) -> list[float]:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return times


def in_turns(
    rounds: int, work: Mapping[str, Callable[[], Sequence[float]]]
) -> dict[str, list[float]]:
    """So that a change in the machine's speed falls on a figure and its baseline alike."""
    found: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(rounds):
        for name, do in work.items():
            found[name] += do()
    return found


def medians(found: Mapping[str, Sequence[float]]) -> list[float]:
    return [statistics.median(it) for it in found.values()]


def per_second(clients: Sequence[Callable[[], object]], seconds: float = 2) -> list[float]:
    """Each client is a thread that calls again as soon as it has an answer."""
    start = time.perf_counter()

    def keep_calling(call: Callable[[], object]) -> int:
        count = 0
        while time.perf_counter() < start + seconds:
            call()
            count += 1
        return count

    with ThreadPoolExecutor(len(clients)) as threads:
        return [sum(threads.map(keep_calling, clients)) / (time.perf_counter() - start)]


def report(what: str, ratio: float, target: float, basis: str, *, at_most: bool) -> None:
    met = "met" if (ratio <= target if at_most else ratio >= target) else "MISSED"
    print(
        f"{what}: {ratio:.3g} ({'at most' if at_most else 'at least'} {target:g}: {met}). {basis}",
        flush=True,
    )

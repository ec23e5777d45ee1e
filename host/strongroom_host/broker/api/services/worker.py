"""WorkerService. Each RPC is bounded, since whoever makes it is not trusted."""

import asyncio
import time
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from typing import TypeVar

import grpc

from strongroom_host.blobs import Blobs
from strongroom_host.broker import clock
from strongroom_host.broker.api.rpc import Handler, Rpc
from strongroom_host.broker.core.catalog import identities
from strongroom_host.broker.execution.workers import LOCKED_OUT, Relay, Worker
from strongroom_host.broker.trust.simulation import RENEWAL, Simulation
from strongroom_host.image.manifest import Manifest
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import PIECE, check_name
from strongroom_proto.pem import fingerprint, key_bytes, pem
from strongroom_proto.v1 import worker_pb2 as pb

MAX_SLOTS, MAX_MEMORY = 1024, 1 << 50

_PULSE_SECONDS, _CHECK_SECONDS, _SILENT_SECONDS = 1, 3, 15
_REPORT_SECONDS = 0.1  # between two reads, so that a flood only fills the sender's window
_GONE = grpc.aio.BaseError, grpc.aio.InternalError, asyncio.InvalidStateError
# These may wait for the bucket, and must leave threads free for runs' reads.
_FETCHING = ThreadPoolExecutor(8, "images")

_T = TypeVar("_T")


async def attach(rpc: Rpc, _: object) -> None:
    store, claims = rpc.broker.store, await _promptly(rpc, rpc.read()) or pb.AttachRequest()
    check_name(claims.backend, "backend")
    check_name(claims.jail, "jail")
    words = " ".join(claims.weaknesses)
    sizes = claims.memory_bytes, claims.capacity_bytes
    sized = 0 < claims.slots <= MAX_SLOTS and all(0 <= size <= MAX_MEMORY for size in sizes)
    if not sized or len(words) > 2000 or not words.isprintable():
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            "The worker's claims are malformed.",
            "Check the worker's --slots and --memory, and that it runs the broker's release.",
        )
    claims.DiscardUnknownFields()
    embedded = rpc.actor.id == store.constants.embedded_worker
    if store.constants.simulated and not embedded and not store.settings.remote_simulated_workers:
        raise StrongroomError(
            Code.ACCESS_REFUSED,
            "This broker gives a simulated platform only to its embedded worker.",
            "Set `remote_simulated_workers = true` in broker.toml.",
        )
    with rpc.broker.workers.attach(rpc.actor, claims, embedded) as worker:
        parts = [asyncio.create_task(part(rpc, worker)) for part in (_order, _listen, _check)]
        try:
            done, _ = await asyncio.wait(parts, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in parts:
                task.cancel()
                task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
        with suppress(*_GONE):
            done.pop().result()


async def _order(rpc: Rpc, worker: Worker) -> None:
    keys, renew_at, pulse_at = rpc.broker.keys, 0.0, 0.0
    while True:
        if (simulation := keys.simulation) and time.monotonic() >= renew_at:
            order = pb.AttachResponse(platform=_platform(simulation, rpc.actor.id))
            renew_at = time.monotonic() + RENEWAL.total_seconds()
        elif time.monotonic() >= pulse_at:
            authority = fingerprint(pem(keys.committed.authority.certificate))
            pulse = pb.Pulse(idle=worker.idle, benched=worker.benched, authority=authority)
            order, pulse_at = pb.AttachResponse(pulse=pulse), time.monotonic() + _PULSE_SECONDS
        else:
            try:
                async with asyncio.timeout(pulse_at - time.monotonic()):
                    launch = await worker.orders.get()
            except TimeoutError:
                continue
            if isinstance(launch, StrongroomError):
                raise launch
            if not launch:
                return
            order = pb.AttachResponse(launch=launch)
        await _promptly(rpc, rpc.context.write(order))


async def _listen(rpc: Rpc, worker: Worker) -> None:
    while report := await _promptly(rpc, rpc.read()):
        worker.give_up(report.ended_enclaves)
        if report.draining:
            rpc.broker.workers.drain(worker)
        await asyncio.sleep(_REPORT_SECONDS)


async def _check(rpc: Rpc, worker: Worker) -> None:
    """Another broker may have revoked it, or its fleet."""
    stands = True
    while stands:
        await asyncio.sleep(_CHECK_SECONDS)
        with suppress(StrongroomError):  # the store is failing, and so nothing is released
            stands = identities.is_still_valid(await rpc.broker.store.current(), rpc.actor)
    worker.lost = LOCKED_OUT
    raise StrongroomError(*LOCKED_OUT)


def _platform(simulation: Simulation, worker_id: str) -> pb.SimulatedPlatform:
    processor = simulation.processor(worker_id, clock.now())
    return pb.SimulatedPlatform(pck_key=key_bytes(processor.pck_key), pck_chain=processor.pck_chain)


async def _promptly(rpc: Rpc, step: Awaitable[_T]) -> _T:
    """The embedded worker is silent only when this whole machine is."""
    embedded = rpc.actor.id == rpc.broker.store.constants.embedded_worker
    try:
        async with asyncio.timeout(None if embedded else _SILENT_SECONDS):
            return await step
    except TimeoutError:
        message = f"The broker heard nothing from this worker for {_SILENT_SECONDS} s."
        raise StrongroomError(Code.DEADLINE_EXCEEDED, message) from None


async def relay(rpc: Rpc, _: object) -> None:
    async def read() -> pb.RelayRequest | None:
        with suppress(*_GONE):
            return None if stream.done.is_set() else await rpc.read()
        return None

    async def write(response: pb.RelayResponse) -> None:
        with suppress(*_GONE):  # the next read says so
            await rpc.context.write(response)

    worker, stream = rpc.broker.workers.of(rpc.actor), Relay(read, write)
    with worker.opening():
        first = await _promptly(rpc, rpc.read())
    with suppress(*_GONE):
        await rpc.send_headers()
    worker.arrive(first.enclave_id if first else "", stream)
    await stream.done.wait()


async def fetch_image_file(rpc: Rpc, request: pb.FetchImageFileRequest) -> None:
    images, allowance = rpc.broker.store.images, rpc.broker.workers.of(rpc.actor).allowance
    with allowance.sending(request.image):
        files = await asyncio.wrap_future(_FETCHING.submit(_listed, images, request.image))
        allowance.spend(request.image, request.sha256, files)
        with await asyncio.wrap_future(_FETCHING.submit(images.open, request.sha256)) as file:
            while piece := await asyncio.to_thread(file.read, PIECE):
                await rpc.context.write(pb.FetchImageFileResponse(data=piece))


@lru_cache(32)
def _listed(images: Blobs, image: str) -> frozenset[str]:
    return frozenset([image, *Manifest(images.read(image), images.read).files.values()])


HANDLERS: dict[str, Handler] = {
    "Attach": attach,
    "Relay": relay,
    "FetchImageFile": fetch_image_file,
}

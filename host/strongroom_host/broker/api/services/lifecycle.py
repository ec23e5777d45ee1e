"""LifecycleService: retention, destruction, recovery, backups and reconfirming."""

import asyncio
import logging
import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from strongroom_attestation.policy.question import Input
from strongroom_host.blobs import Blobs
from strongroom_host.broker.api.revocation import change_and_stop_runs
from strongroom_host.broker.api.rpc import Broker, Handler, Rpc, transactional, uninterrupted
from strongroom_host.broker.core.catalog import datasets
from strongroom_host.broker.core.governance import (
    destruction,
    reconfirmation,
    recovery,
    restore_lock,
    retention,
    withdrawal,
)
from strongroom_host.broker.core.records.catalog import Segment
from strongroom_host.broker.core.records.runs import Erasure
from strongroom_host.broker.data import files
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.operations import backup, erasure, unused_images
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import lifecycle_pb2 as pb

log = logging.getLogger("strongroom.broker")

# For how many seconds a client may leave its backup unread: if another is asked for, and at most.
_STALL_IF_WANTED, _STALL = 10, 600
_STALLED = (
    Code.CANCELLED,
    "The backup was abandoned, because its client had stopped reading it.",
    "Check the place that it was being written to, and make the backup again.",
)

_erasing = asyncio.Lock()
_backups: set["_Backup"] = set()  # each has a copy of the database


async def destroy_dataset(rpc: Rpc, request: pb.DestroyDatasetRequest) -> pb.DestroyDatasetResponse:
    response = await rpc.transact(destruction.destroy_dataset, request)
    if not request.dry_run and not response.proposal:
        try:
            await finish_erasures(rpc.broker)
            response.erased = True
        except (StrongroomError, OSError) as error:
            log.warning("Erasing is put off. %s", error)
    return response


@uninterrupted
async def withdraw_dataset_version(
    rpc: Rpc, request: pb.WithdrawDatasetVersionRequest
) -> pb.WithdrawDatasetVersionResponse:
    return await change_and_stop_runs(rpc, lambda tx: withdrawal.withdraw_version(tx, request))


async def finish_erasures(broker: Broker) -> None:
    async with _erasing:
        if pending := (await broker.store.current()).every(Erasure):
            await end_backups()
            await erasure.finish(broker.store, broker.runner, pending)


async def end_backups(why: tuple[Code, str, str] = backup.RACED) -> None:
    for doomed in [*_backups]:
        doomed.why_ended = why
        doomed.task.cancel()
        await asyncio.wait([doomed.task])


async def create_backup(rpc: Rpc, _: object) -> None:
    if rpc.broker.stewards:
        message = (
            "On a sealed broker, this command cannot make a backup, because the master key never "
            "leaves the enclave."
        )
        hint = "Copy the broker's stores instead: see docs/guides/run-a-sealed-broker.md."
        raise StrongroomError(Code.UNSUPPORTED, message, hint)
    await rpc.send_headers()
    async with _erasing:  # so that it waits for one that is under way
        if any(time.monotonic() < other.unread_since + _STALL_IF_WANTED for other in _backups):
            raise StrongroomError(Code.BUSY, "Another backup is being made.")
        await end_backups(_STALLED)
        _backups.add(own := _Backup(rpc))
    try:
        await asyncio.wait([own.task])
    finally:
        own.task.cancel()
    if own.task.cancelled():
        raise StrongroomError(*own.why_ended)
    own.task.result()


class _Backup:
    """One that is being sent."""

    def __init__(self, rpc: Rpc) -> None:
        self.unread_since = math.inf  # by the monotonic clock, while it waits for its client
        self.why_ended = backup.RACED
        self.task = asyncio.create_task(self._send(rpc))
        self.task.add_done_callback(self._forget)

    def _forget(self, task: "asyncio.Task[None]") -> None:
        _backups.discard(self)
        if not task.cancelled():
            task.exception()  # if its client has left, nobody else will hear it

    async def _send(self, rpc: Rpc) -> None:
        broker, thread = rpc.broker, ThreadPoolExecutor(1, "backup")
        needed = unused_images.Needed(broker.store, broker.bases)
        replies = backup.Backup(
            broker.folder, broker.store, broker.keys, needed, rpc.actor
        ).replies()
        try:
            while reply := await asyncio.wrap_future(thread.submit(lambda: next(replies, None))):
                await self._write(rpc, reply)
        finally:
            closed = asyncio.wrap_future(thread.submit(replies.close))  # after its present step
            thread.shutdown(wait=False)
            while not closed.done():  # even if cancelled again: an erasure counts on its copy going
                with suppress(asyncio.CancelledError):
                    await asyncio.shield(closed)

    async def _write(self, rpc: Rpc, reply: pb.CreateBackupResponse) -> None:
        self.unread_since = time.monotonic()
        try:
            async with asyncio.timeout(_STALL):
                await rpc.context.write(reply)
        except TimeoutError:
            raise StrongroomError(*_STALLED) from None
        self.unread_since = math.inf


async def recover_dataset(rpc: Rpc, request: pb.RecoverDatasetRequest) -> None:
    blobs = rpc.broker.store.datasets
    if request.count_only:
        count = await rpc.consult(_count_of, rpc.broker.keys, blobs, request.dataset)
        await rpc.context.write(pb.RecoverDatasetResponse(count=count))
        return
    which, parts, segments = await rpc.consult(_parts_of, rpc.broker.keys, request.dataset)
    own = {part: segments[part.blob] for part in parts if part.own}
    given = await rpc.at_length(
        lambda: {part for part in own if files.has_a_second_recipient(own[part], blobs)}
    )
    if not request.list_only:
        await rpc.transact(recovery.permit, which, sorted(given))
    for stored in parts:
        part = pb.RecoverDatasetResponse.Part(
            path=stored.path,
            version=stored.version,
            segment=stored.segment,
            recoverable=stored in given,
        )
        await rpc.context.write(pb.RecoverDatasetResponse(part=part))
        if part.recoverable and not request.list_only:
            pieces = files.checked(stored.blob, blobs)
            while piece := await asyncio.to_thread(next, pieces, b""):
                await rpc.consult(recovery.require_entitled, which)
                await rpc.context.write(pb.RecoverDatasetResponse(data=piece))


def _count_of(
    tx: StoreTransaction, keys: Keys, blobs: Blobs, reference: str
) -> pb.RecoverDatasetResponse.Count:
    version = datasets.exact(tx, recovery.begin(tx, reference))
    segments, own = files.of_version(tx, keys, version), files.own_uploads(tx, version)
    alike = {
        (segment.version, segment.offset): segment for segment in segments if segment.version in own
    }
    given = {kind for kind, one in alike.items() if files.has_a_second_recipient(one, blobs)}
    recoverable = sum((segment.version, segment.offset) in given for segment in segments)
    return pb.RecoverDatasetResponse.Count(parts=len(segments), recoverable=recoverable)


def _parts_of(
    tx: StoreTransaction, keys: Keys, reference: str
) -> tuple[Input, list[recovery.Part], dict[str, Segment]]:
    version = datasets.exact(tx, which := recovery.begin(tx, reference))
    segments = files.of_version(tx, keys, version)
    parts = recovery.parts_of(segments, files.own_uploads(tx, version))
    return which, parts, {segment.blob: segment for segment in segments}


async def list_holds(rpc: Rpc, _: object) -> None:
    for scope in await rpc.consult(reconfirmation.own_scopes):
        if hold := await rpc.consult(reconfirmation.show, scope):
            await rpc.context.write(pb.ListHoldsResponse(hold=hold))


HANDLERS: dict[str, Handler] = {
    "SetRetention": transactional(retention.set_retention),
    "DestroyDataset": destroy_dataset,
    "WithdrawDatasetVersion": withdraw_dataset_version,
    "RecoverDataset": recover_dataset,
    "CreateBackup": create_backup,
    "UnlockRestore": transactional(restore_lock.unlock),
    "ListHolds": list_holds,
    "Reconfirm": transactional(reconfirmation.reconfirm),
}

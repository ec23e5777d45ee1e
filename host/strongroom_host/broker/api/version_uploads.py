"""Stores the files of a dataset's new version, and commits it.

A few files are recorded with the version, in one transaction. Those of a resumable upload, or of
one with too many for that, are recorded while later ones arrive.
"""

import asyncio
import secrets
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from strongroom_host.broker.api.rpc import Rpc
from strongroom_host.broker.api.uploads import Allowed, outlast, receive
from strongroom_host.broker.core.catalog import quotas
from strongroom_host.broker.core.records.catalog import Segment
from strongroom_host.broker.data import dataset_uploads, unused_blobs, usage
from strongroom_host.broker.data.dataset_uploads import Begun
from strongroom_host.broker.data.intake import Sealed
from strongroom_proto import limits
from strongroom_proto.v1 import dataset_pb2 as pb

_BATCH = 512  # files, that share their flushes and their transaction
_BEHIND = 100 << 20  # bytes, that may wait to be stored
_GATHERING = 0.05  # seconds, for which a batch of small files may grow


async def take(rpc: Rpc, begun: Begun, folder: Path) -> pb.CreateDatasetVersionResponse:
    header, store = begun.header, rpc.broker.store
    recorder, unrecorded = _Recorder(rpc, begun), list[Sealed]()
    if resumable := header.HasField("resumable"):
        await recorder.begin()
    if (room := await rpc.consult(usage.room)) is not None and resumable:
        room += header.size_bytes  # which it has reserved
    else:
        quotas.require_within(room, header.size_bytes, "The upload")

    async def keep(file: Sealed) -> None:
        unrecorded.append(file)
        if not recorder.dataset_id and len(unrecorded) > limits.MAX_FILES_AT_ONCE:
            header.resumable.attempt = secrets.token_hex(16)
            await recorder.begin()
        if recorder.dataset_id:
            for part in unrecorded:
                await recorder.keep(part)
            unrecorded.clear()

    try:
        allowed = Allowed("The upload", limits.MAX_SEALED, room, resumable, begun.check_files)
        await receive(rpc, partial(begun.stage, store.datasets), folder, allowed, keep)
    finally:
        await outlast(recorder.storing)
    if recorder.dataset_id:
        return await recorder.commit()
    prepared = await rpc.at_length(begun.prepare, [file.segment for file in unrecorded])
    commit = partial(dataset_uploads.commit, begun=begun, prepared=prepared)
    return await unused_blobs.claim(store, rpc.actor, await _adopt(rpc, unrecorded), commit)


class _Recorder:
    """Stores and records files as they come, as many together as have waited."""

    def __init__(self, rpc: Rpc, begun: Begun) -> None:
        self._rpc, self._begun, self._store = rpc, begun, rpc.broker.store
        self._waiting, self._bytes = list[Sealed](), 0
        self.storing: asyncio.Future[None] = asyncio.ensure_future(asyncio.sleep(0))
        self.dataset_id = ""  # once it has begun

    async def begin(self) -> None:
        rpc, begun = self._rpc, self._begun
        steps = await rpc.consult(dataset_uploads.steps_to_take_over, rpc.broker.keys, begun.header)
        while step := await rpc.at_length(next, steps, None):
            self.dataset_id = await rpc.transact(dataset_uploads.take_over, begun, *step)
        await unused_blobs.drop_discarded(self._store)

    async def keep(self, file: Sealed) -> None:
        if self.storing.done() or len(self._waiting) > 2 * _BATCH or self._bytes > _BEHIND:
            await asyncio.shield(self.storing)
            self.storing = asyncio.ensure_future(self._store_waiting())
        self._waiting.append(file)
        self._bytes += file.size

    async def commit(self) -> pb.CreateDatasetVersionResponse:
        rpc, begun = self._rpc, self._begun
        await self.storing
        which = self.dataset_id, begun.header.resumable.attempt
        upload, added = await rpc.consult(
            dataset_uploads.arrived, rpc.broker.keys, self._store.datasets, *which
        )
        prepared = await rpc.at_length(begun.prepare, added)
        return await rpc.transact(dataset_uploads.finish, begun, upload, prepared)

    async def _store_waiting(self) -> None:
        waiting, attempt = self._waiting, self._begun.header.resumable.attempt
        while waiting:
            if len(waiting) < _BATCH and waiting[-1].size < limits.PIECE:
                await asyncio.sleep(_GATHERING)
            added = await _adopt(self._rpc, batch := waiting[:_BATCH])
            record = partial(
                dataset_uploads.record, dataset_id=self.dataset_id, attempt=attempt, added=added
            )
            await unused_blobs.claim(self._store, self._rpc.actor, added, record)
            del waiting[: len(batch)]
            self._bytes -= sum(file.size for file in batch)


async def _adopt(rpc: Rpc, staged: Sequence[Sealed]) -> list[Segment]:
    """They are deleted again unless a version soon names them: see `unused_blobs`."""
    adopt = rpc.broker.store.datasets.adopt_all_for_now
    await rpc.at_length(adopt, [(part.file, part.digest) for part in staged])
    return [part.segment for part in staged]

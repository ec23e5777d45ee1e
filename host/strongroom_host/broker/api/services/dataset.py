"""DatasetService: taking in a dataset's files, and handing them out."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from strongroom_host.broker.api.rpc import (
    Handler,
    Rpc,
    require_understood,
    transactional,
    with_keys,
)
from strongroom_host.broker.api.uploads import Allowed, outlast, receive
from strongroom_host.broker.core.catalog import datasets, quotas, resumable_uploads
from strongroom_host.broker.core.records import Segment
from strongroom_host.broker.core.runs import downloads, lineage
from strongroom_host.broker.data import (
    dataset_uploads,
    files,
    listings,
    run_parts,
    unused_blobs,
    usage,
)
from strongroom_host.broker.data.dataset_uploads import Begun
from strongroom_host.broker.data.intake import Sealed
from strongroom_proto import limits
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import dataset_pb2 as pb

_BATCH, _BEHIND = 256, 100 << 20  # how many files, and bytes, may wait to be stored
_GATHERING = 0.05  # seconds, so that small files share their flushes and their transaction


async def create_dataset_version(rpc: Rpc, _: object) -> pb.CreateDatasetVersionResponse:
    first = await rpc.read()
    if not first or not first.HasField("header"):
        raise StrongroomError(Code.INVALID_ARGUMENT, "The upload does not start with a header.")
    require_understood(first)
    broker, header = rpc.broker, first.header
    begun = await rpc.consult(dataset_uploads.begin, broker.keys, broker.listings, header)
    with broker.store.datasets.staging() as folder:
        take = _in_segments if header.HasField("resumable") else _whole
        return await take(rpc, begun, folder)


async def _whole(rpc: Rpc, begun: Begun, folder: Path) -> pb.CreateDatasetVersionResponse:
    room = await rpc.consult(usage.room)
    quotas.require_within(room, begun.header.size_bytes, "The upload")
    allowed = Allowed("The upload", limits.MAX_SEALED, room, check_files=begun.check_files)
    stage = partial(begun.stage, rpc.broker.store.datasets)
    staged = await receive(rpc, stage, folder, allowed)
    prepared = await rpc.at_length(begun.prepare, [file.segment for file in staged])
    added = await _adopt(rpc, staged)
    commit = partial(dataset_uploads.commit, begun=begun, prepared=prepared)
    return await unused_blobs.claim(rpc.broker.store, rpc.actor, added, commit)


async def _in_segments(rpc: Rpc, begun: Begun, folder: Path) -> pb.CreateDatasetVersionResponse:
    """Files are stored and recorded while later ones arrive, as many together as have waited."""
    store, attempt, waiting = rpc.broker.store, begun.header.resumable.attempt, list[Sealed]()
    kept = await rpc.consult(dataset_uploads.kept_by, rpc.broker.keys, begun.header)
    dataset_id = await rpc.transact(dataset_uploads.take_over, begun, kept)
    room = await rpc.consult(usage.room)
    room = None if room is None else room + begun.header.size_bytes  # which it has reserved
    await unused_blobs.drop_discarded(store)
    storing: asyncio.Future[None] = asyncio.ensure_future(asyncio.sleep(0))

    async def store_waiting() -> None:
        while waiting:
            if len(waiting) < _BATCH and waiting[-1].size < limits.PIECE:
                await asyncio.sleep(_GATHERING)
            added = await _adopt(rpc, batch := waiting[:_BATCH])
            record = partial(
                dataset_uploads.record, dataset_id=dataset_id, attempt=attempt, added=added
            )
            await unused_blobs.claim(store, rpc.actor, added, record)
            del waiting[: len(batch)]

    async def keep(file: Sealed) -> None:
        nonlocal storing
        is_behind = len(waiting) > _BATCH or sum(upload.size for upload in waiting) > _BEHIND
        if storing.done() or is_behind:
            await asyncio.shield(storing)
            storing = asyncio.ensure_future(store_waiting())
        waiting.append(file)

    try:
        allowed = Allowed("The upload", limits.MAX_SEALED, room, True, begun.check_files)
        await receive(rpc, partial(begun.stage, store.datasets), folder, allowed, keep)
    finally:
        await outlast(storing)
    storing.result()
    upload, added = await rpc.consult(
        dataset_uploads.arrived, rpc.broker.keys, store.datasets, dataset_id, attempt
    )
    prepared = await rpc.at_length(begun.prepare, added)
    return await rpc.transact(dataset_uploads.finish, begun, upload, prepared)


async def _adopt(rpc: Rpc, staged: Sequence[Sealed]) -> list[Segment]:
    """They are deleted again unless a version soon names them: see `unused_blobs`."""
    adopt = rpc.broker.store.datasets.adopt_all_for_now
    await rpc.at_length(adopt, [(each.file, each.digest) for each in staged])
    return [each.segment for each in staged]


async def abandon_upload(rpc: Rpc, request: pb.AbandonUploadRequest) -> pb.AbandonUploadResponse:
    response = await rpc.transact(resumable_uploads.abandon, request)
    with suppress(StrongroomError, OSError):  # `chores` will try again
        await unused_blobs.drop_discarded(rpc.broker.store)
    return response


async def list_dataset_files(
    rpc: Rpc, request: pb.ListDatasetFilesRequest
) -> pb.ListDatasetFilesResponse:
    broker = rpc.broker
    return await rpc.consult(listings.list_dataset_files, broker.keys, broker.listings, request)


async def read_dataset(rpc: Rpc, request: pb.ReadDatasetRequest) -> None:
    header, version, question = await rpc.transact(downloads.begin, request.dataset)
    parts = await rpc.consult(files.of_version, rpc.broker.keys, version)
    header.disclosure = await rpc.consult(
        run_parts.disclosure_of_an_output, rpc.broker.keys, version
    )
    await rpc.consult(downloads.require_still_permitted, question)
    await rpc.context.write(pb.ReadDatasetResponse(header=header))
    batches = files.in_batches(parts, rpc.broker.store.datasets)
    while batch := await asyncio.to_thread(next, batches, None):
        await rpc.consult(downloads.require_still_permitted, question)
        for step in batch:
            reply = pb.ReadDatasetResponse
            await rpc.context.write(reply(file=step) if isinstance(step, str) else reply(data=step))


HANDLERS: dict[str, Handler] = {
    "CreateDataset": transactional(datasets.create_dataset),
    "GetDataset": transactional(datasets.get_dataset),
    "ListDatasets": transactional(datasets.list_datasets),
    "CreateDatasetVersion": create_dataset_version,
    "GetUpload": with_keys(dataset_uploads.get_upload),
    "AbandonUpload": abandon_upload,
    "GetStorageUsage": transactional(usage.get_usage),
    "ListDatasetVersions": transactional(files.list_dataset_versions),
    "ListDatasetFiles": list_dataset_files,
    "ReadDataset": read_dataset,
    "GetLineage": transactional(lineage.get_lineage),
}

"""DatasetService: taking in a dataset's files, and handing them out."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from strongroom_host.blobs import at_once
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
    allowed = Allowed("The upload", limits.MAX_SEALED, room)
    stage = partial(begun.stage, rpc.broker.store.datasets)
    added = await _adopt(rpc, await receive(rpc, stage, folder, allowed))
    commit = partial(dataset_uploads.commit, begun=begun, added=added)
    return await unused_blobs.claim(rpc.broker.store, rpc.actor, added, commit)


async def _in_segments(rpc: Rpc, begun: Begun, folder: Path) -> pb.CreateDatasetVersionResponse:
    """Files are stored and recorded while later ones arrive, as many together as have waited."""
    store, attempt, waiting = rpc.broker.store, begun.header.resumable.attempt, list[Sealed]()
    dataset_id = await rpc.transact(dataset_uploads.take_over, rpc.broker.keys, begun)
    room = await rpc.consult(usage.room)
    room = None if room is None else room + begun.header.size_bytes  # which it has reserved
    await unused_blobs.drop_discarded(store)
    storing: asyncio.Future[None] = asyncio.ensure_future(asyncio.sleep(0))

    async def store_waiting() -> None:
        while batch := waiting[:_BATCH]:
            added = await _adopt(rpc, batch)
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
        allowed = Allowed("The upload", limits.MAX_SEALED, room, segmented=True)
        await receive(rpc, partial(begun.stage, store.datasets), folder, allowed, keep)
    finally:
        await outlast(storing)
    storing.result()
    return await rpc.transact(
        dataset_uploads.finish, rpc.broker.keys, store.datasets, dataset_id, begun
    )


async def _adopt(rpc: Rpc, staged: Sequence[Sealed]) -> list[Segment]:
    return await rpc.at_length(at_once, Sealed.adopt, staged)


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
    async def send(**step: Any) -> None:
        await rpc.consult(downloads.require_still_permitted, question)
        await rpc.context.write(pb.ReadDatasetResponse(**step))

    header, version, question = await rpc.transact(downloads.begin, request.dataset)
    parts = await rpc.consult(files.of_version, rpc.broker.keys, version)
    header.disclosure = await rpc.consult(
        run_parts.disclosure_of_an_output, rpc.broker.keys, version
    )
    await send(header=header)
    for path, own in groupby(parts, lambda segment: segment.path):
        await send(file=path)
        for segment in own:
            pieces = files.plaintext_of(segment, rpc.broker.store.datasets)
            while (data := await asyncio.to_thread(next, pieces, None)) is not None:
                await send(data=data)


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

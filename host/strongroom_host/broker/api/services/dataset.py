"""DatasetService: taking in a dataset's files, and handing them out."""

import asyncio
from contextlib import suppress

from strongroom_host.broker.api import version_uploads
from strongroom_host.broker.api.rpc import (
    Handler,
    Rpc,
    require_understood,
    transactional,
    with_keys,
)
from strongroom_host.broker.core.catalog import datasets, resumable_uploads
from strongroom_host.broker.core.runs import downloads, lineage
from strongroom_host.broker.data import (
    dataset_uploads,
    files,
    listings,
    run_parts,
    unused_blobs,
    usage,
)
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import dataset_pb2 as pb
from strongroom_proto.v1.upload_pb2 import UploadPart


async def create_dataset_version(rpc: Rpc, _: object) -> pb.CreateDatasetVersionResponse:
    first = await rpc.read()
    if not first or not first.HasField("header"):
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            "The upload does not start with a header.",
            "Send the header as the first message.",
        )
    require_understood(first)
    broker, header = rpc.broker, first.header
    begun = await rpc.consult(dataset_uploads.begin, broker.keys, broker.listings, header)
    with broker.store.datasets.staging() as folder:
        return await version_uploads.take(rpc, begun, folder)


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
        for reply in _replies(batch, request.takes_several):
            await rpc.context.write(reply)


def _replies(batch: list[str | bytes], together: bool) -> list[pb.ReadDatasetResponse]:
    Reply = pb.ReadDatasetResponse
    if not together or len(batch) == 1:
        return [Reply(file=step) if isinstance(step, str) else Reply(data=step) for step in batch]
    parts = (
        UploadPart(file=step) if isinstance(step, str) else UploadPart(data=step) for step in batch
    )
    return [Reply(several=Reply.Parts(parts=parts))]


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

"""Each step of an upload, with what the core needs for it."""

from collections.abc import Sequence

from strongroom_host.blobs import Blobs
from strongroom_host.broker.core.catalog import dataset_versions, datasets, resumable_uploads
from strongroom_host.broker.core.catalog.dataset_versions import Header
from strongroom_host.broker.core.records import Segment, Upload
from strongroom_host.broker.core.transaction import lost
from strongroom_host.broker.data import files, unused_blobs, usage
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import dataset_pb2 as pb
from strongroom_wire.age.keys import Identity


def begin(tx: StoreTransaction, keys: Keys, header: Header) -> Identity:
    """Gives the key to check it with."""
    return Identity.parse(keys.open(tx, dataset_versions.begin(tx, header).place).decode())


def commit(
    tx: StoreTransaction, header: Header, key: Identity, added: list[Segment]
) -> pb.CreateDatasetVersionResponse:
    if datasets.named(tx, header.dataset).recipient != key.recipient().encode():
        message = f"'{header.dataset}' was destroyed during the upload, and its name reused."
        raise StrongroomError(Code.DESTROYED, message)
    return dataset_versions.commit(tx, header, added, _earlier_paths(tx, header), usage.room(tx))


def take_over(tx: StoreTransaction, keys: Keys, header: Header) -> str:
    old = tx.find(Upload, tx.actor.id, datasets.owned(tx, header.dataset).id)
    held = files.waiting(tx, keys, old) if old and header.resumable.keep else []
    return resumable_uploads.take_over(tx, header, held, usage.room(tx))


def record(tx: StoreTransaction, dataset_id: str, attempt: str, added: Sequence[Segment]) -> None:
    resumable_uploads.record(tx, dataset_id, attempt, added, usage.room(tx))


def finish(
    tx: StoreTransaction, keys: Keys, blobs: Blobs, dataset_id: str, header: Header
) -> pb.CreateDatasetVersionResponse:
    upload = resumable_uploads.current(tx, dataset_id, header.resumable.attempt)
    added, earlier = files.waiting(tx, keys, upload), _earlier_paths(tx, header)
    response = resumable_uploads.finish(tx, upload, header, added, earlier, usage.room(tx))
    unused_blobs.require_stored(tx, blobs, added)
    return response


def get_upload(
    tx: StoreTransaction, keys: Keys, request: pb.GetUploadRequest
) -> pb.GetUploadResponse:
    if not (upload := tx.find(Upload, tx.actor.id, datasets.owned(tx, request.dataset).id)):
        return pb.GetUploadResponse()
    response = pb.GetUploadResponse(
        attempt=upload.attempt, label=upload.label, version=upload.version, proposal=upload.proposal
    )
    for each in files.waiting(tx, keys, upload):
        response.segments.add(
            number=each.part, path=each.path, size_bytes=each.size, sha256=each.sha256.hex()
        )
    return response


def _earlier_paths(tx: StoreTransaction, header: Header) -> list[str]:
    dataset = datasets.owned(tx, header.dataset)
    if not (extended := dataset_versions.extended_by(tx, dataset, header)):
        return []
    paths = files.paths_of(tx, dataset.id, extended.first, extended.number)
    if len(paths) != extended.file_count:
        raise lost("the keys of a dataset's files")
    return paths

"""Each step of an upload, with what the core needs for it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from strongroom_host.blobs import Blobs
from strongroom_host.broker.core.catalog import (
    dataset_versions,
    datasets,
    pseudonyms,
    resumable_uploads,
)
from strongroom_host.broker.core.catalog.dataset_versions import Header
from strongroom_host.broker.core.records import Pseudonyms, Segment, Upload
from strongroom_host.broker.data import files, pseudonym_tables, unused_blobs, usage
from strongroom_host.broker.data.intake import Sealed
from strongroom_host.broker.data.listings import Listings
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import dataset_pb2 as pb
from strongroom_wire.age.keys import Identity


@dataclass(frozen=True)
class Begun:
    header: Header
    key: Identity = field(repr=False)  # to check it with
    earlier: Collection[str]  # the paths of the version that it is appended to
    pseudonyms: Pseudonyms | None

    def stage(self, blobs: Blobs, path: str, file: Path) -> Sealed:
        is_table = pseudonyms.is_of_a_table(self.pseudonyms, path)
        key = pseudonym_tables.table_key(self.key) if is_table else self.key
        return Sealed(key, blobs, path, file)


def begin(tx: StoreTransaction, keys: Keys, listings: Listings, header: Header) -> Begun:
    dataset = dataset_versions.begin(tx, header)
    extended = dataset_versions.extended_by(tx, dataset, header)
    key = Identity.parse(keys.open(tx, dataset.place).decode())
    earlier = listings.of(tx, keys, extended) if extended else ()
    return Begun(header, key, earlier, pseudonyms.of_header(header))


def commit(
    tx: StoreTransaction, begun: Begun, added: list[Segment]
) -> pb.CreateDatasetVersionResponse:
    _require_same_dataset(tx, begun)
    return dataset_versions.commit(tx, begun.header, added, begun.earlier, usage.room(tx))


def take_over(tx: StoreTransaction, keys: Keys, begun: Begun) -> str:
    _require_same_dataset(tx, begun)
    header = begun.header
    old = tx.find(Upload, tx.actor.id, datasets.owned(tx, header.dataset).id)
    held = files.waiting(tx, keys, old) if old and header.resumable.keep else []
    return resumable_uploads.take_over(tx, header, held, usage.room(tx))


def record(tx: StoreTransaction, dataset_id: str, attempt: str, added: Sequence[Segment]) -> None:
    resumable_uploads.record(tx, dataset_id, attempt, added, usage.room(tx))


def finish(
    tx: StoreTransaction, keys: Keys, blobs: Blobs, dataset_id: str, begun: Begun
) -> pb.CreateDatasetVersionResponse:
    upload = resumable_uploads.current(tx, dataset_id, begun.header.resumable.attempt)
    added, room = files.waiting(tx, keys, upload), usage.room(tx)
    response = resumable_uploads.finish(tx, upload, begun.header, added, begun.earlier, room)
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
    # An owner who is also the operator could send another's stored file, and be told its hash.
    if tx.settings.sealed and datasets.quorum_of(tx, upload.dataset_id) > 1:
        return response
    for each in files.waiting(tx, keys, upload):
        response.segments.add(
            number=each.part, path=each.path, size_bytes=each.size, sha256=each.sha256.hex()
        )
    return response


def _require_same_dataset(tx: StoreTransaction, begun: Begun) -> None:
    if datasets.named(tx, name := begun.header.dataset).recipient != begun.key.recipient().encode():
        message = f"'{name}' was destroyed during the upload, and its name reused."
        raise StrongroomError(Code.DESTROYED, message)

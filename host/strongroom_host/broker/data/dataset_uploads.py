"""Each step of an upload, with what the core needs for it.

What takes longer with more files only reads, and so is done outside the serial step.
"""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path

from strongroom_host.blobs import Blobs
from strongroom_host.broker.core.catalog import (
    blocks,
    dataset_versions,
    datasets,
    proposals,
    pseudonyms,
    resumable_uploads,
)
from strongroom_host.broker.core.catalog.dataset_versions import Header, Layer, Prepared
from strongroom_host.broker.core.catalog.layers import Listing
from strongroom_host.broker.core.catalog.resumable_uploads import Kept
from strongroom_host.broker.core.governance import proposed_versions
from strongroom_host.broker.core.records.catalog import DatasetVersion, Pseudonyms, Segment, Upload
from strongroom_host.broker.data import files, pseudonym_tables, unused_blobs, usage
from strongroom_host.broker.data.intake import Sealed
from strongroom_host.broker.data.listings import Listings
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_proto import limits
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.pseudonyms import TABLE_PATH
from strongroom_proto.v1 import dataset_pb2 as pb
from strongroom_wire.age.keys import Identity

_BESIDE_A_PATH = 90  # bytes, at most, for a segment in a reply


@dataclass(frozen=True)
class Begun:
    header: Header
    key: Identity = field(repr=False)  # to check it with
    extended: DatasetVersion | None  # that it is appended to
    earlier: Listing  # of that version
    pseudonyms: Pseudonyms | None
    files_kept: int  # that count towards the limit, beside its own

    def prepare(self, added: Sequence[Segment]) -> Prepared:
        return dataset_versions.prepare(self.header, added, self.extended, self.earlier)

    def check_files(self, paths: Set[str]) -> None:
        """Refuses as soon as one too many begins. The commit's check is the guard."""
        count = len(paths) - (bool(self.pseudonyms) and TABLE_PATH in paths)
        what = "The number of files and appends"
        limits.check_at_most(self.files_kept + count, limits.MAX_FILES, what, "")

    def stage(self, blobs: Blobs, path: str, file: Path) -> Sealed:
        is_table = pseudonyms.is_of_a_table(self.pseudonyms, path)
        key = pseudonym_tables.table_key(self.key) if is_table else self.key
        return Sealed(key, blobs, path, file)


def begin(tx: StoreTransaction, keys: Keys, listings: Listings, header: Header) -> Begun:
    dataset = dataset_versions.begin(tx, header)
    extended = dataset_versions.extended_by(tx, dataset, header)
    key = Identity.parse(keys.open(tx, dataset.place).decode())
    earlier = listings.of(tx, keys, extended) if extended else Listing()
    kept = dataset_versions.files_kept(extended, earlier.replaced_by(header.replace))
    return Begun(header, key, extended, earlier, pseudonyms.of_header(header), kept)


def commit(
    tx: StoreTransaction, begun: Begun, prepared: Prepared
) -> pb.CreateDatasetVersionResponse:
    _require_same_dataset(tx, begun)
    return dataset_versions.commit(tx, begun.header, prepared, usage.room(tx))


def steps_to_take_over(
    tx: StoreTransaction, keys: Keys, header: Header
) -> Iterator[tuple[Header, Kept | None]]:
    old = tx.find(Upload, tx.actor.id, datasets.owned(tx, header.dataset).id)
    if not old or not header.resumable.keep:
        return iter([(header, None)])
    return resumable_uploads.in_steps(old, files.waiting(tx, keys, old), header)


def take_over(tx: StoreTransaction, begun: Begun, step: Header, kept: Kept | None) -> str:
    _require_same_dataset(tx, begun)
    return resumable_uploads.take_over(tx, step, kept, usage.room(tx))


def record(tx: StoreTransaction, dataset_id: str, attempt: str, added: Sequence[Segment]) -> None:
    resumable_uploads.record(tx, dataset_id, attempt, added, usage.room(tx))


def arrived(
    tx: StoreTransaction, keys: Keys, blobs: Blobs, dataset_id: str, attempt: str
) -> tuple[Upload, list[Segment]]:
    """Their blobs stay, as the upload names them until the version does."""
    upload = resumable_uploads.current(tx, dataset_id, attempt)
    if not (added := files.waiting(tx, keys, upload)):
        raise StrongroomError(Code.INVALID_ARGUMENT, "The upload has no files.")
    unused_blobs.require_stored(tx, blobs, added)
    return upload, added


def finish(
    tx: StoreTransaction, begun: Begun, upload: Upload, prepared: Prepared
) -> pb.CreateDatasetVersionResponse:
    return resumable_uploads.finish(tx, upload, begun.header, prepared, usage.room(tx))


def proposed_layer(tx: StoreTransaction, keys: Keys, proposal_id: str) -> Layer | None:
    """None unless the proposal is of an upload."""
    if (proposal := proposals.get(tx, proposal_id)).kind != proposals.UPLOAD:
        return None
    blocks.require_intact(tx, datasets.owned(tx, blocks.name_of(tx, proposal.dataset_id)).id)
    return proposed_versions.layer_of(tx, proposal, files.waiting(tx, keys, proposal))


def get_upload(
    tx: StoreTransaction, keys: Keys, request: pb.GetUploadRequest
) -> pb.GetUploadResponse:
    if not (upload := tx.find(Upload, tx.actor.id, datasets.owned(tx, request.dataset).id)):
        return pb.GetUploadResponse()
    response = pb.GetUploadResponse(
        attempt=upload.attempt,
        label=upload.label,
        version=upload.version,
        proposal=upload.proposal,
    )
    # An owner who is also the operator could send another's stored file, and be told its hash.
    if tx.settings.sealed and datasets.quorum_of(tx, upload.dataset_id) > 1:
        return response
    room = limits.MAX_RESPONSE - limits.PIECE  # a client sends again what it is not told of
    for segment in files.waiting(tx, keys, upload):
        if (room := room - len(segment.path.encode()) - _BESIDE_A_PATH) < 0:
            break
        response.segments.add(
            number=segment.part,
            path=segment.path,
            size_bytes=segment.size,
            sha256=segment.sha256.hex(),
        )
    return response


def _require_same_dataset(tx: StoreTransaction, begun: Begun) -> None:
    if datasets.named(tx, name := begun.header.dataset).recipient != begun.key.recipient().encode():
        message = f"'{name}' was destroyed during the upload, and its name reused."
        raise StrongroomError(
            Code.DESTROYED,
            message,
            f"Check the new dataset with `strongroom dataset show {name}`, then upload again.",
        )

"""Adding a version to a dataset.

A version never changes, and its record has a digest of its segments. `prepare` does all the work
that grows with the number of files, so that `commit` is short and does not delay other
transactions.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from strongroom_attestation.log.fold import Ownership
from strongroom_attestation.mandate import sha256
from strongroom_host.broker.core.catalog import (
    blocks,
    datasets,
    identities,
    layers,
    proposals,
    pseudonyms,
    quotas,
)
from strongroom_host.broker.core.catalog.layers import Listing
from strongroom_host.broker.core.records.catalog import (
    Dataset,
    DatasetVersion,
    Pseudonyms,
    Replaced,
    Segment,
    StoredAs,
    Upload,
)
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto import limits, replacing
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.pseudonyms import as_options
from strongroom_proto.v1 import dataset_pb2 as pb
from strongroom_wire.statement import canonical

Header = pb.CreateDatasetVersionRequest.Header

_MOST_LOGGED = 30_000  # the most blobs that one log entry lists
_MOST_RANGES = 10_000  # the most ranges that one append can replace, as the authority stores them


@dataclass(frozen=True)
class Shape:
    """Describes the version that an upload makes, including the files that it is appended to."""

    follows: int  # the latest version so far, or 0
    append: bool
    folder: bool
    file_count: int
    size: int
    skipped: int = 0  # withdrawn versions between `follows` and the version that is extended


@dataclass(frozen=True)
class Layer:
    """What an upload adds, and what it replaces."""

    data: Sequence[Segment]
    table: Sequence[Segment]
    replaced: Replaced
    files: int
    blobs: dict[str, object]  # for the log
    digest: str  # of the new version; used if the segments are already stored


@dataclass(frozen=True)
class Prepared:
    layer: Layer
    file_count: int  # includes the files kept from earlier versions
    size: int  # of the uploaded files only
    stored: int
    sealed: str  # a digest of the upload, for the owners who sign
    segments: Sequence[Segment]


def begin(tx: Transaction, header: Header) -> Dataset:
    """Refuses what can be refused before any data arrives."""
    extended_by(tx, dataset := datasets.owned(tx, header.dataset), header)
    if datasets.quorum_of(tx, dataset.id) > 1:
        proposals.require_room(tx, dataset.id)
    else:  # fix the columns now, so that they apply even if this upload is interrupted
        pseudonyms.fix(tx, dataset.id, pseudonyms.of_header(header))
    replacing.check(header.replace)
    if header.size_bytes < 0:
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            f"The upload's size is negative: {header.size_bytes}.",
            "Give its size in bytes.",
        )
    limits.check_at_most(header.size_bytes, limits.MAX_SEALED, "The upload")
    return dataset


def layer_of(
    added: Sequence[Segment],
    hidden: Pseudonyms | None,
    extended: DatasetVersion | None,
    replaced: Replaced,
) -> Layer:
    data, table = pseudonyms.split(hidden, added)
    digest = layers.digest_of(data, layers.digest_below(extended, replaced.positions))
    blobs = blobs_for_the_log([segment.blob for segment in data])
    return Layer(data, table, replaced, len({segment.path for segment in data}), blobs, digest)


def prepare(
    header: Header,
    added: Sequence[Segment],
    extended: DatasetVersion | None = None,
    earlier: Listing | None = None,
) -> Prepared:
    """`extended` is the version that the upload is appended to, and `earlier` lists its files."""
    earlier = earlier or Listing()
    layer = layer_of(
        added, pseudonyms.of_header(header), extended, earlier.replaced_by(header.replace)
    )
    own = {segment.path for segment in layer.data}
    replacing.require_restated(header.replace, sorted(own))
    limits.check_tree(
        paths := own | {*earlier.paths} - replacing.matching(header.replace, earlier.paths)
    )
    limits.check_at_most(len(layer.table), limits.MAX_FILES_AT_ONCE, "The table", " segments")
    return Prepared(
        layer=layer,
        file_count=len(paths),
        size=sum(segment.size for segment in layer.data),
        stored=sum(segment.stored for segment in added),
        sealed=sha256(canonical([[segment.path, segment.blob] for segment in added])),
        segments=added,
    )


def files_kept(extended: DatasetVersion | None, replaced: Replaced) -> int:
    """How many earlier files an append keeps, counted as the limit counts them.

    A file counts once for each version that added to it.
    """
    return (extended.appended_files if extended else 0) - replaced.appended_files


def commit(
    tx: Transaction,
    header: Header,
    prepared: Prepared,
    room: int | None,
    upload: Upload | None = None,
) -> pb.CreateDatasetVersionResponse:
    """Adds the version, or proposes it if the dataset's quorum is above 1.

    `room` is the free space in the actor's quota. `upload` is given if the segments are already
    stored.
    """
    identities.require_live(tx, tx.actor.id)
    extended = extended_by(tx, dataset := datasets.owned(tx, header.dataset), header)
    layer, hidden = prepared.layer, pseudonyms.of_header(header)
    _require_within_limits(extended, layer)
    size = prepared.size + (extended.size if extended else 0) - layer.replaced.size
    limits.check_at_most(size, limits.MAX_DATASET, "The dataset")
    quotas.require_within(room, prepared.stored, "The upload")
    quotas.charge(tx, dataset.id, uploaded=prepared.stored)
    folder = header.folder or prepared.file_count > 1 or bool(extended and extended.folder)
    follows = datasets.latest_number(dataset)
    skipped = follows - extended.number if extended else 0
    shape, proposal = Shape(follows, bool(extended), folder, prepared.file_count, size, skipped), ""
    if datasets.quorum_of(tx, dataset.id) > 1:
        proposal = _propose(tx, dataset.id, shape, hidden, prepared, upload)
    else:
        add_upload(tx, dataset.id, shape, hidden, layer, upload.waiting if upload else 0)
    described = datasets.describe(tx, dataset.id)
    return pb.CreateDatasetVersionResponse(dataset=described, proposal=proposal)


def _require_within_limits(extended: DatasetVersion | None, layer: Layer) -> None:
    files = files_kept(extended, layer.replaced) + layer.files
    limits.check_at_most(files, limits.MAX_FILES, "The number of files and appends", "")
    gone = layer.replaced.segments + (extended.replaced_segments if extended else 0)
    segments = len(layer.data) + (extended.segment_count if extended else 0) - gone
    limits.check_at_most(segments, limits.MAX_SEGMENTS, "The number of segments", "")
    if gone > limits.MAX_REPLACED or len(layer.replaced.positions) > _MOST_RANGES:
        message = (
            "The appends to this dataset have replaced more files than the broker can keep track "
            "of."
        )
        raise StrongroomError(
            Code.TOO_LARGE, message, "Upload the whole dataset again, without --append."
        )


def add_upload(
    tx: Transaction,
    dataset_id: str,
    shape: Shape,
    hidden: Pseudonyms | None,
    layer: Layer,
    waiting: int,
    **logged: object,
) -> None:
    """Makes the upload a version, with the actor as its uploader.

    The calling code must have checked that enough owners agree. `waiting` is the temporary version
    number under which the layer is stored, or 0 if it is not stored yet.
    """
    number, replaced = shape.follows + 1, layer.replaced
    before = datasets.current(tx, tx.get(Dataset, dataset_id)) if shape.append else None
    pseudonyms.fix(tx, dataset_id, hidden)
    table = layers.in_parts(layer.table, pseudonyms.TABLES + number)
    if waiting:
        segments, digest = [], layer.digest
        tx.discard_parts(dataset_id, layer.table)
        tx.archive(StoredAs(dataset_id, waiting, number))
    else:
        segments = layers.in_parts(layer.data, number)
        digest = layers.digest_of(segments, layers.digest_below(before, replaced.positions))
    version = DatasetVersion(
        dataset_id=dataset_id,
        number=number,
        first=before.first if before else number,
        folder=shape.folder,
        file_count=shape.file_count,
        appended_files=files_kept(before, replaced) + layer.files,
        segment_count=len(layer.data) + (before.segment_count if before else 0),
        size=shape.size,
        digest=digest,
        created=tx.now,
        uploader_id=tx.actor.id,
        tables_digest=layers.digest_of(table, before.tables_digest if before else ""),
        skipped=shape.skipped,
        waiting=waiting,
        replaced=replaced.positions,
        replaced_segments=replaced.segments + (before.replaced_segments if before else 0),
    )
    add(tx, version, [*segments, *table])
    logged |= layer.blobs | ({"table": [segment.blob for segment in table]} if table else {})
    logged |= {"replaced": _summary(replaced)} if replaced.files else {}
    tx.log("dataset.added", dataset=dataset_id, version=number, after=version.after, **logged)


def blobs_for_the_log(blobs: list[str]) -> dict[str, object]:
    """Replaces a long list with its count and hash, because readers fetch log entries whole."""
    if len(blobs) <= _MOST_LOGGED:
        return {"blobs": blobs}
    listed = "".join(f"{blob}\n" for blob in sorted(blobs))
    return {"blobs": [], "blob_count": len(blobs), "blobs_sha256": sha256(listed)}


def add(tx: Transaction, version: DatasetVersion, segments: Sequence[Segment]) -> None:
    tx.update(tx.get(Dataset, version.dataset_id), latest=tx.archive(version))
    tx.keep_segments(version.dataset_id, segments)


def extended_by(tx: Transaction, dataset: Dataset, header: Header) -> DatasetVersion | None:
    """The version that an upload is appended to, if any. Raises unless the actor may upload."""
    blocks.require_intact(tx, dataset.id)
    blocks.require_no_other_owner_waits(tx, dataset.id)
    # Otherwise anyone could create a dataset that is granted to themselves, and make a victim its
    # owner under a name that the victim uploads to.
    if tx.actor.id in tx.get(Ownership, dataset.id).newcomers:
        raise StrongroomError(
            Code.ACCESS_REFUSED,
            f"Someone else made '{dataset.name}' and its policy, and then made you an owner.",
            f"Review and accept it with `strongroom dataset adopt {dataset.name}`, or upload "
            "under another name.",
        )
    pseudonyms.require_same(tx, dataset, pseudonyms.of_header(header))
    if not header.append_to:
        return None
    if not (latest := datasets.current(tx, dataset)) or latest.number != header.append_to:
        message = f"Version {header.append_to} is not the latest of '{dataset.name}'."
        raise StrongroomError(
            Code.CONFLICT,
            message,
            f"See `strongroom dataset show {dataset.name}`, and append again.",
        )
    return datasets.uploaded(latest, "appended to")


def next_waiting(tx: Transaction) -> int:
    """A temporary version number for an upload. It is negative, so no real version has it."""
    return -tx.next_number("waiting")


def _propose(
    tx: Transaction,
    dataset_id: str,
    shape: Shape,
    hidden: Pseudonyms | None,
    prepared: Prepared,
    upload: Upload | None,
) -> str:
    """Proposes the upload.

    Receipts show what owners sign, so the proposal contains no path and no hash of plaintext.
    """
    detail, replaced = {"shape": asdict(shape), "sealed": prepared.sealed}, prepared.layer.replaced
    if replaced.files:
        detail["replaced"] = _summary(replaced)
    if hidden:
        detail["pseudonyms"] = {
            "options": as_options(pseudonyms.message(hidden)),
            "key_id": hidden.key_id,
        }
    proposal = proposals.get(tx, proposals.propose(tx, dataset_id, proposals.UPLOAD, detail))
    if upload:
        waiting, digest = upload.waiting, upload.digest
    else:
        segments = layers.in_parts(prepared.segments, waiting := next_waiting(tx))
        tx.keep_segments(dataset_id, segments)
        digest = layers.digest_of(segments)
    return tx.update(
        proposal,
        waiting=waiting,
        digest=digest,
        stored=prepared.stored,
        pseudonyms=hidden,
        segments=len(prepared.segments),
        replaced=replaced,
    ).id


def _summary(replaced: Replaced) -> dict[str, object]:
    positions = sha256(canonical(replaced.positions))
    return {"files": replaced.files, "size": replaced.size, "positions_sha256": positions}

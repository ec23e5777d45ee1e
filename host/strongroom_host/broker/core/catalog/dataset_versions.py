"""Adding a version to a dataset. It never changes, and its record has a digest of its segments."""

import hashlib
import json
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, replace

from strongroom_attestation.log.fold import Ownership
from strongroom_attestation.mandate import sha256
from strongroom_host.broker.core.catalog import (
    blocks,
    datasets,
    identities,
    proposals,
    pseudonyms,
    quotas,
)
from strongroom_host.broker.core.records import Dataset, DatasetVersion, Pseudonyms, Segment
from strongroom_host.broker.core.transaction import Transaction, lost
from strongroom_proto import limits
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.pseudonyms import as_options
from strongroom_proto.v1 import dataset_pb2 as pb
from strongroom_wire.statement import canonical

Header = pb.CreateDatasetVersionRequest.Header


@dataclass(frozen=True)
class Shape:
    """Of the version that an upload makes, with all that it is appended to."""

    follows: int  # the latest version so far, or 0
    append: bool
    folder: bool
    file_count: int
    size: int


def digest_of(segments: Iterable[Segment], earlier: str = "") -> str:
    """A chain, so that an append need not read what it is appended to."""
    for each in sorted(segments, key=lambda each: (each.version, each.part, each.path)):
        facts = earlier, each.version, each.part, each.path, each.blob, each.offset, each.size
        earlier = hashlib.sha256(each.secrets + json.dumps(facts).encode()).hexdigest()
    return earlier


def require_whole(segments: list[Segment], digest: str, earlier: str = "") -> list[Segment]:
    """Gives them in the order in which they are read."""
    if digest_of(segments, earlier) != digest:
        raise lost("the keys of a dataset's files")
    return sorted(segments, key=lambda each: (each.path, each.version, each.part))


def begin(tx: Transaction, header: Header) -> Dataset:
    """Refuses what can be refused before any data arrives."""
    extended_by(tx, dataset := datasets.owned(tx, header.dataset), header)
    if datasets.quorum_of(tx, dataset.id) > 1:
        proposals.require_room(tx, dataset.id)
    else:  # now, so that they still bind if this upload is cut
        pseudonyms.fix(tx, dataset.id, pseudonyms.of_header(header))
    if header.size_bytes < 0:
        raise StrongroomError(Code.INVALID_ARGUMENT, "The upload's size is negative.")
    limits.check_at_most(header.size_bytes, limits.MAX_SEALED, "The upload")
    return dataset


def commit(
    tx: Transaction,
    header: Header,
    added: list[Segment],
    earlier: Collection[str],
    room: int | None,
) -> pb.CreateDatasetVersionResponse:
    """`earlier` are the paths of the version that it is appended to, and `room` is in the quota."""
    identities.require_live(tx, tx.actor.id)
    extended = extended_by(tx, dataset := datasets.owned(tx, header.dataset), header)
    data, _ = pseudonyms.split(hidden := pseudonyms.of_header(header), added)
    own = {segment.path for segment in data}
    paths, size, segment_count = {*own, *earlier}, sum(each.size for each in data), len(data)
    files = len(own)
    if extended:
        size, files = size + extended.size, files + extended.appended_files
        segment_count += extended.segment_count
    limits.check_tree(paths)
    limits.check_at_most(files, limits.MAX_FILES, "The number of files and appends", "")
    limits.check_at_most(segment_count, limits.MAX_SEGMENTS, "The number of segments", "")
    limits.check_at_most(size, limits.MAX_DATASET, "The dataset")
    quotas.require_within(room, stored := sum(segment.stored for segment in added), "The upload")
    quotas.charge(tx, dataset.id, uploaded=stored)
    folder = header.folder or len(paths) > 1 or bool(extended and extended.folder)
    shape = Shape(datasets.latest_number(dataset), bool(extended), folder, len(paths), size)
    proposal = ""
    if datasets.quorum_of(tx, dataset.id) > 1:
        proposal = _propose(tx, dataset.id, shape, hidden, added)
    else:
        add_upload(tx, dataset.id, shape, hidden, added)
    described = datasets.describe(tx, dataset.id)
    return pb.CreateDatasetVersionResponse(dataset=described, proposal=proposal)


def add_upload(
    tx: Transaction,
    dataset_id: str,
    shape: Shape,
    hidden: Pseudonyms | None,
    uploaded: Sequence[Segment],
    **logged: str,
) -> None:
    """Whoever calls this has checked that enough owners want it. The actor is its uploader."""
    number, before = shape.follows + 1, tx.get(Dataset, dataset_id).latest if shape.append else None
    pseudonyms.fix(tx, dataset_id, hidden)
    added, table = pseudonyms.split(hidden, uploaded)
    segments, table = _in_parts(added, number), _in_parts(table, pseudonyms.TABLES + number)
    version = DatasetVersion(
        dataset_id=dataset_id,
        number=number,
        first=before.first if before else number,
        folder=shape.folder,
        file_count=shape.file_count,
        appended_files=len({each.path for each in added})
        + (before.appended_files if before else 0),
        segment_count=len(added) + (before.segment_count if before else 0),
        size=shape.size,
        digest=digest_of(segments, before.digest if before else ""),
        created=tx.now,
        uploader_id=tx.actor.id,
        tables_digest=digest_of(table, before.tables_digest if before else ""),
    )
    add(tx, version, [*segments, *table])
    after, blobs = before.number if before else 0, [segment.blob for segment in added]
    more = logged | ({"table": [segment.blob for segment in table]} if table else {})
    tx.log("dataset.added", dataset=dataset_id, version=number, after=after, blobs=blobs, **more)


def add(tx: Transaction, version: DatasetVersion, segments: Sequence[Segment]) -> None:
    tx.update(tx.get(Dataset, version.dataset_id), latest=tx.archive(version))
    tx.keep_segments(version.dataset_id, segments)


def extended_by(tx: Transaction, dataset: Dataset, header: Header) -> DatasetVersion | None:
    """The version that an upload is appended to, if any. Raises unless the actor may upload."""
    blocks.require_intact(tx, dataset.id)
    blocks.require_no_other_owner_waits(tx, dataset.id)
    # Or anyone could grant a dataset to themselves, and leave it under a name that its victim uses.
    if tx.actor.id in tx.get(Ownership, dataset.id).newcomers:
        raise StrongroomError(
            Code.ACCESS_REFUSED,
            f"Someone else made '{dataset.name}' and its policy, and then made you an owner.",
            f"See `strongroom dataset adopt {dataset.name}`, or use another name.",
        )
    pseudonyms.require_same(tx, dataset, pseudonyms.of_header(header))
    if not header.append_to:
        return None
    if not dataset.latest or dataset.latest.number != header.append_to:
        message = f"Version {header.append_to} is not the latest of '{dataset.name}'."
        raise StrongroomError(Code.CONFLICT, message)
    return datasets.uploaded(dataset.latest, "appended to")


def next_waiting(tx: Transaction) -> int:
    """What stands for a version's number until an upload becomes one. No version is below 1."""
    return -tx.next_number("waiting")


def _propose(
    tx: Transaction,
    dataset_id: str,
    shape: Shape,
    hidden: Pseudonyms | None,
    added: Sequence[Segment],
) -> str:
    """Receipts show what was signed, so it has no path and no hash of a plaintext."""
    sealed = sha256(canonical([[segment.path, segment.blob] for segment in added]))
    detail = {"shape": asdict(shape), "sealed": sealed}
    if hidden:
        detail["pseudonyms"] = {
            "options": as_options(pseudonyms.message(hidden)),
            "key_id": hidden.key_id,
        }
    proposal = proposals.get(tx, proposals.propose(tx, dataset_id, proposals.UPLOAD, detail))
    segments = _in_parts(added, waiting := next_waiting(tx))
    tx.keep_segments(dataset_id, segments)
    stored = sum(segment.stored for segment in added)
    return tx.update(
        proposal, waiting=waiting, digest=digest_of(segments), stored=stored, pseudonyms=hidden
    ).id


def _in_parts(added: Sequence[Segment], version: int) -> list[Segment]:
    parts, numbered = Counter[str](), []
    for segment in added:
        numbered.append(replace(segment, version=version, part=parts[segment.path]))
        parts[segment.path] += 1
    return numbered

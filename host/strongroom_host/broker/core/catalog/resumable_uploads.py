"""Resumable uploads. The complete age files that have arrived are kept until the commit.

An identity has at most one such upload per dataset. Each stream is an attempt, and takes the upload
over. An earlier stream can then add nothing, even if another broker still has it open.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from strongroom_attestation.mandate import sha256
from strongroom_host.broker.core.catalog import (
    blocks,
    dataset_versions,
    datasets,
    identities,
    layers,
    pseudonyms,
    quotas,
)
from strongroom_host.broker.core.records.catalog import Segment, Upload
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto import limits
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import dataset_pb2 as pb

_TAKEN_OVER = (
    Code.CONFLICT,
    "The upload was abandoned, or replaced by another upload from this identity to this dataset.",
    "Send one large upload to a dataset at a time.",
)
LIFE = timedelta(days=7)  # since data was last added
_DROPPED_AT_ONCE = 5000  # segments


@dataclass(frozen=True)
class Kept:
    """What a new attempt keeps from the last one. It is computed before the write lock is taken."""

    upload: Upload  # the record as it was read, minus the dropped segments
    dropped: Sequence[Segment]


def kept_of(old: Upload, received: Sequence[Segment], header: dataset_versions.Header) -> Kept:
    """`received` has the segments of the earlier attempt."""
    keep = set(header.resumable.keep)
    kept = [segment for segment in received if segment.part in keep]
    if old.attempt != header.resumable.continues or len(kept) < len(keep):
        raise StrongroomError(*_TAKEN_OVER)
    size, digest = sum(segment.stored for segment in kept), layers.digest_of(kept)
    dropped = [segment for segment in received if segment.part not in keep]
    return Kept(old.replace(segments=len(kept), held=size, digest=digest), dropped)


def in_steps(
    old: Upload, received: Sequence[Segment], header: dataset_versions.Header
) -> Iterator[tuple[dataset_versions.Header, Kept]]:
    """The arguments for successive `take_over` calls, so that no transaction deletes many segments.

    Each step but the last is an attempt that sends nothing. So the upload is consistent after any
    step.
    """
    keep, asked = {*header.resumable.keep}, header.resumable
    unwanted = [segment.part for segment in received if segment.part not in keep]
    continues = asked.continues
    while True:
        (step := dataset_versions.Header()).CopyFrom(header)
        step.resumable.continues = continues
        if unwanted := unwanted[_DROPPED_AT_ONCE:]:
            continues = sha256(f"{asked.attempt} {len(unwanted)}")[:32]
            step.size_bytes, step.resumable.attempt = 0, continues
            step.resumable.keep.extend(unwanted)
        yield step, (kept := kept_of(old, received, step))
        if not unwanted:
            return
        old, left = kept.upload.replace(attempt=continues), {*step.resumable.keep}
        received = [segment for segment in received if segment.part in left]


def take_over(
    tx: Transaction, header: dataset_versions.Header, kept: Kept | None, room: int | None
) -> str:
    """Starts a new attempt at the upload, and returns the dataset's id."""
    dataset_id, asked = datasets.owned(tx, header.dataset).id, header.resumable
    limits.check_name(asked.attempt, "upload attempt")
    limits.check_at_most(len(asked.label), 64, "The upload's label", " characters")
    old, hidden = tx.find(Upload, tx.actor.id, dataset_id), pseudonyms.of_header(header)
    if old and old.attempt == asked.attempt:
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            "Each attempt at an upload needs a new name.",
            "Give another `resumable.attempt`.",
        )
    if asked.keep:
        upload = _continued(tx, old, kept)
        if upload.pseudonyms != hidden:
            message = (
                "The earlier attempt did not hide the same columns, so none of it can be kept."
            )
            raise StrongroomError(Code.INVALID_ARGUMENT, message, "Send all of it again.")
    else:
        if old:
            end(tx, old)
        facts = "", "", dataset_versions.next_waiting(tx), tx.now, 0
        last = old.last_part if old else 0
        upload = Upload(tx.actor.id, dataset_id, *facts, last_part=last, pseudonyms=hidden)
    reserved, freed = upload.held + header.size_bytes, old.reserved if old else 0
    quotas.require_within(None if room is None else room + freed, reserved, "The upload")
    tx.put(
        upload.replace(attempt=asked.attempt, label=asked.label, touched=tx.now, reserved=reserved)
    )
    return dataset_id


def _continued(tx: Transaction, old: Upload | None, kept: Kept | None) -> Upload:
    """The upload to continue.

    Segments that the earlier stream added after `kept` was computed are discarded.
    """
    if (
        not old
        or not kept
        or (old.attempt, old.waiting) != (kept.upload.attempt, kept.upload.waiting)
    ):
        raise StrongroomError(*_TAKEN_OVER)
    tx.discard_parts(old.dataset_id, kept.dropped)
    since = range(kept.upload.last_part + 1, old.last_part + 1)
    tx.discard_segments(old.dataset_id, old.waiting, since)
    return kept.upload.replace(last_part=old.last_part)


def record(
    tx: Transaction, dataset_id: str, attempt: str, added: Sequence[Segment], room: int | None
) -> None:
    before = current(tx, dataset_id, attempt)
    numbered = [
        replace(segment, part=part) for part, segment in enumerate(added, before.last_part + 1)
    ]
    upload = _add(tx, before.replace(last_part=before.last_part + len(added)), numbered)
    limits.check_at_most(upload.segments, limits.MAX_SEGMENTS, "The number of segments", "")
    limits.check_at_most(upload.held, limits.MAX_SEALED, "The upload")
    quotas.require_within(room, upload.held - before.reserved, "The rest of the upload")


def finish(
    tx: Transaction,
    upload: Upload,
    header: dataset_versions.Header,
    prepared: dataset_versions.Prepared,
    room: int | None,
) -> pb.CreateDatasetVersionResponse:
    """Commits the upload. `upload` is its record from the time when it was prepared.

    The record stays, so that a client that missed the response can learn that the version exists.
    """
    if current(tx, upload.dataset_id, upload.attempt) != upload:
        raise StrongroomError(*_TAKEN_OVER)
    room = None if room is None else room + upload.reserved
    response = dataset_versions.commit(tx, header, prepared, room, upload)
    tx.update(
        upload,
        version=0 if response.proposal else response.dataset.latest.number,
        proposal=response.proposal,
        touched=tx.now,
        # The segments now belong to the version or the proposal.
        waiting=dataset_versions.next_waiting(tx),
        segments=0,
        held=0,
        reserved=0,
        digest="",
    )
    return response


def abandon(tx: Transaction, request: pb.AbandonUploadRequest) -> pb.AbandonUploadResponse:
    """Abandons the actor's unfinished upload, even if they no longer own the dataset."""
    dataset = datasets.named(tx, request.dataset)
    upload = tx.find(Upload, tx.actor.id, dataset.id)
    if not upload or upload.version or upload.proposal:
        message = f"This identity has no unfinished upload to '{dataset.name}'."
        raise StrongroomError(Code.NOT_FOUND, message, "See `strongroom storage usage`.")
    end(tx, upload)
    return pb.AbandonUploadResponse(freed_bytes=upload.reserved)


def expire(tx: Transaction) -> None:
    for upload in tx.every(Upload):
        if upload.touched < tx.now - LIFE:
            end(tx, upload)


def current(tx: Transaction, dataset_id: str, attempt: str) -> Upload:
    identities.require_live(tx, tx.actor.id)
    blocks.require_intact(tx, dataset_id)
    upload = tx.find(Upload, tx.actor.id, dataset_id)
    if not upload or upload.attempt != attempt or upload.version or upload.proposal:
        raise StrongroomError(*_TAKEN_OVER)
    return upload


def end(tx: Transaction, upload: Upload) -> None:
    layers.abandon(tx, upload)
    tx.drop(upload)


def _add(tx: Transaction, upload: Upload, added: Sequence[Segment]) -> Upload:
    """Stores more segments. Each must have a higher `part` than any that the upload has."""
    segments = [replace(segment, version=upload.waiting) for segment in added]
    tx.keep_segments(upload.dataset_id, segments)
    stored_bytes = upload.held + sum(segment.stored for segment in segments)
    grown = upload.replace(
        segments=upload.segments + len(segments),
        held=stored_bytes,
        reserved=max(stored_bytes, upload.reserved),
        digest=layers.digest_of(segments, upload.digest),
        touched=tx.now,
    )
    return tx.put(grown)

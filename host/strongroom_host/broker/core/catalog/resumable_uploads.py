"""Uploads that outlast their streams: the whole age files that have arrived, until a commit.

An identity has at most one for each dataset. Each stream is an attempt, and takes the upload over,
so that an earlier stream which some broker still believes in can add nothing.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import timedelta

from strongroom_host.broker.core.catalog import (
    blocks,
    dataset_versions,
    datasets,
    identities,
    pseudonyms,
    quotas,
)
from strongroom_host.broker.core.records import Segment, Upload
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto import limits
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import dataset_pb2 as pb

_OVERTAKEN = (
    Code.CONFLICT,
    "The upload was abandoned, or another by this identity to this dataset took it over.",
    "Send one large upload to a dataset at a time.",
)
LIFE = timedelta(days=7)  # from when it was last added to


def take_over(
    tx: Transaction, header: dataset_versions.Header, held: Sequence[Segment], room: int | None
) -> str:
    """`held` are the segments of the earlier attempt, if any. Returns the dataset's id."""
    dataset_id, asked = datasets.owned(tx, header.dataset).id, header.resumable
    limits.check_name(asked.attempt, "upload attempt")
    limits.check_at_most(len(asked.label), 64, "The upload's label", " characters")
    old, keep = tx.find(Upload, tx.actor.id, dataset_id), set(asked.keep)
    kept = [segment for segment in held if segment.part in keep]
    if keep and (not old or old.attempt != asked.continues or len(kept) < len(keep)):
        raise StrongroomError(*_OVERTAKEN)
    hidden = pseudonyms.of_header(header)
    if keep and old and old.pseudonyms != hidden:
        message = "The earlier attempt did not hide the same columns, so none of it can be kept."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Send all of it again.")
    if old and old.attempt == asked.attempt:
        raise StrongroomError(Code.INVALID_ARGUMENT, "Each attempt at an upload needs a new name.")
    reserved = sum(segment.stored for segment in kept) + header.size_bytes
    freed = old.reserved if old else 0
    quotas.require_within(None if room is None else room + freed, reserved, "The upload")
    if old:
        end(tx, old)
    waiting, last = dataset_versions.next_waiting(tx), old.last_part if old else 0
    facts = asked.attempt, asked.label, waiting, tx.now, reserved
    _add(
        tx, tx.put(Upload(tx.actor.id, dataset_id, *facts, last_part=last, pseudonyms=hidden)), kept
    )
    return dataset_id


def record(
    tx: Transaction, dataset_id: str, attempt: str, added: Sequence[Segment], room: int | None
) -> None:
    before = current(tx, dataset_id, attempt)
    numbered = [replace(each, part=part) for part, each in enumerate(added, before.last_part + 1)]
    upload = _add(tx, before.replace(last_part=before.last_part + len(added)), numbered)
    limits.check_at_most(upload.segments, limits.MAX_SEGMENTS, "The number of segments", "")
    limits.check_at_most(upload.held, limits.MAX_SEALED, "The upload")
    quotas.require_within(room, upload.held - before.reserved, "The rest of the upload")


def finish(
    tx: Transaction,
    upload: Upload,
    header: dataset_versions.Header,
    added: list[Segment],
    earlier: Collection[str],
    room: int | None,
) -> pb.CreateDatasetVersionResponse:
    """The record stays, to tell a client that did not hear this that it has its version."""
    if not added:
        raise StrongroomError(Code.INVALID_ARGUMENT, "The upload has no files.")
    tx.discard_segments(upload.dataset_id, upload.waiting)
    room = None if room is None else room + upload.reserved
    response = dataset_versions.commit(tx, header, added, earlier, room)
    version = 0 if response.proposal else response.dataset.latest.number
    emptied = {"segments": 0, "held": 0, "reserved": 0, "digest": ""}
    tx.update(upload, version=version, proposal=response.proposal, touched=tx.now, **emptied)
    return response


def abandon(tx: Transaction, request: pb.AbandonUploadRequest) -> pb.AbandonUploadResponse:
    """Even by one who has since stopped owning the dataset."""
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
        raise StrongroomError(*_OVERTAKEN)
    return upload


def end(tx: Transaction, upload: Upload) -> None:
    tx.discard_segments(upload.dataset_id, upload.waiting)
    tx.drop(upload)


def _add(tx: Transaction, upload: Upload, added: Sequence[Segment]) -> Upload:
    """Each has a `part` above all that the upload holds."""
    segments = [replace(segment, version=upload.waiting) for segment in added]
    tx.keep_segments(upload.dataset_id, segments)
    held = upload.held + sum(segment.stored for segment in segments)
    grown = upload.replace(
        segments=upload.segments + len(segments),
        held=held,
        reserved=max(held, upload.reserved),
        digest=dataset_versions.digest_of(segments, upload.digest),
        touched=tx.now,
    )
    return tx.put(grown)

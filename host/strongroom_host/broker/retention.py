"""A dataset's two dates: until when it must be kept, and when it must go."""

from datetime import UTC, datetime, timedelta

from google.protobuf.timestamp_pb2 import Timestamp
from sqlalchemy import select

from strongroom_host.broker import datasets, holds, identities
from strongroom_host.broker.call import Call, Record
from strongroom_host.broker.store import lifecycle_tables, tables
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import lifecycle_pb2 as pb

# A date that a restore brought back may have been moved since, so its owners get time to say so.
REPRIEVE = timedelta(days=30)


def solely_governed(call: Call, name: str) -> Record:
    """A dataset that the caller may change without asking anyone."""
    identities.require_live(call, call.actor.id)
    if (dataset := datasets.owned(call, name)).quorum > 1:
        message = f"That change to '{name}' needs {dataset.quorum} of its owners."
        raise StrongroomError(Code.ACCESS_REFUSED, message, "Propose it to the others.")
    return dataset


def set_retention(call: Call, request: pb.SetRetentionRequest) -> pb.SetRetentionResponse:
    dataset = solely_governed(call, request.dataset)
    set_dates(call, dataset, *dates_after(dataset, request))
    return pb.SetRetentionResponse()


def dates_after(
    dataset: Record, request: pb.SetRetentionRequest
) -> tuple[datetime | None, datetime | None]:
    """`keep_until` and `destroy_after`, as the request would leave them."""
    keep_until, destroy_after = dataset.keep_until, dataset.destroy_after
    if request.HasField("keep_until"):
        keep_until = _time(request.keep_until)
    if request.HasField("destroy_after"):
        destroy_after = _time(request.destroy_after)
    return keep_until, None if request.never_destroy else destroy_after


def set_dates(
    call: Call, dataset: Record, keep_until: datetime | None, destroy_after: datetime | None
) -> None:
    """Whoever calls this has checked that enough owners want it."""
    if dataset.destroyed:
        holds.require_intact(call, dataset.id)
    if dataset.keep_until and (not keep_until or keep_until < dataset.keep_until):
        message = f"'{dataset.name}' must be kept until {spelt(dataset.keep_until)}."
        raise StrongroomError(Code.ACCESS_REFUSED, message, "That date can only be moved later.")
    for new, old in ((keep_until, dataset.keep_until), (destroy_after, dataset.destroy_after)):
        if new and new != old and new <= call.now:
            message, hint = f"{spelt(new)} is not in the future.", "Give a later time."
            raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
    if keep_until and destroy_after and destroy_after < keep_until:
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            f"It cannot be kept until {spelt(keep_until)} and destroyed at {spelt(destroy_after)}.",
            "Give a later --destroy-after, or never.",
        )
    dates = {"keep_until": keep_until, "destroy_after": destroy_after}
    call.tx.execute(tables.datasets.update().filter_by(id=dataset.id).values(**dates))
    call.log("retention.changed", dataset=dataset.id, **dates)


def due(call: Call) -> Record | None:
    """A dataset that it is time to destroy."""
    held, it = lifecycle_tables.holds.c, tables.datasets.c
    reprieved = select(held.scope).where(held.restored > call.now - REPRIEVE)
    query = select(tables.datasets).where(it.destroy_after <= call.now, it.destroyed.is_(None))
    return call.first(query.where(it.id.not_in(reprieved)))


def spelt(time: datetime) -> str:
    return f"{time:%Y-%m-%dT%H:%M:%SZ}"


def _time(time: Timestamp) -> datetime:
    if not 0 <= time.seconds < 2**37:
        raise StrongroomError(Code.INVALID_ARGUMENT, "A date is out of range.")
    return datetime.fromtimestamp(time.seconds, UTC)

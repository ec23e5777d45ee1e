"""Storage quotas. A charge commits together with the data that it is for, so quotas are exact."""

from strongroom_host.broker.core.catalog import identities
from strongroom_host.broker.core.records.catalog import Charge
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.text import format_size
from strongroom_proto.v1.access_pb2 import ROLE_ADMIN, ROLE_AUDITOR

LEAST_OUTPUT = 64 << 10


def require_within(room: int | None, more: int, what: str) -> None:
    """`room` is the free space in the quota, or None if there is no quota."""
    if room is not None and more > max(room, 0):
        raise StrongroomError(
            Code.QUOTA_EXCEEDED,
            f"{what} needs at least {format_size(more)}, and this identity's storage quota has "
            f"{format_size(max(room, 0))} left.",
        )


def of_an_output(stored: int) -> int:
    """The charge for an output, rounded up to a power of two.

    The agent chooses the size and its caller sees the charge, so an exact figure could leak data.
    """
    return 1 << (max(stored, LEAST_OUTPUT) - 1).bit_length()


def charge(tx: Transaction, dataset_id: str, uploaded: int = 0, written: int = 0) -> None:
    old = tx.find(Charge, tx.actor.id, dataset_id) or Charge(tx.actor.id, dataset_id)
    tx.put(old.replace(uploaded=old.uploaded + uploaded, written=old.written + written))


def whose_usage(tx: Transaction, name: str) -> str:
    if name in ("", tx.actor.name):
        return tx.actor.id
    if not tx.actor.has(ROLE_ADMIN, ROLE_AUDITOR):
        message = "Only an admin or an auditor can see what another identity stores."
        raise StrongroomError(Code.ROLE_REFUSED, message)
    return identities.find(tx, name).id

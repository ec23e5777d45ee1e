"""Reconfirming what a restore brought back, from the command or from the tower."""

from strongroom._broker.connection import Connection
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.v1 import lifecycle_pb2 as pb

SHORT = 16  # digits of a digest


def unlock(broker: Connection, code: str) -> None:
    broker.lifecycle.UnlockRestore(pb.UnlockRestoreRequest(code=code))


def waiting(broker: Connection) -> list[pb.Hold]:
    return [reply.hold for reply in broker.lifecycle.ListHolds(pb.ListHoldsRequest())]


def matching(holds: list[pb.Hold], digest: str) -> pb.Hold:
    for hold in holds:
        if len(digest) >= SHORT and hold.digest.startswith(digest.lower()):
            return hold
    message = (
        f"Nothing that you have to reconfirm has the digest {quoted(digest)}. It may have changed "
        "since it was shown."
    )
    hint = "Run `strongroom reconfirm` to see the current digest."
    raise StrongroomError(Code.NOT_FOUND, message, hint)


def reconfirm(broker: Connection, shown: pb.Hold) -> list[str]:
    """Gives those for whom it still waits."""
    request = pb.ReconfirmRequest(scope=shown.scope, digest=shown.digest)
    return list(broker.lifecycle.Reconfirm(request).awaiting)


def title(hold: pb.Hold) -> str:
    return hold.name or "the operator's policy and the identities"

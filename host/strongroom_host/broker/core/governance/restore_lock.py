"""A backup brings back identities that have been revoked since, admins among them.

So a restored broker serves one admin only: the one who shows the code that `restore` printed. It
serves the others once that admin has reviewed the identities, which lifts the operator's hold.
"""

import hashlib
import secrets

from strongroom_attestation.log.authority import Authority
from strongroom_attestation.policy.question import OPERATOR
from strongroom_host.broker.core.catalog import identities
from strongroom_host.broker.core.records import Hold, RestoreCode
from strongroom_host.broker.core.transaction import Actor, Transaction
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import lifecycle_pb2 as pb
from strongroom_proto.v1.access_pb2 import ROLE_WORKER

# These give no power. A restore voids every invitation, so any that works was made after it.
_FOR_ANYONE = {
    *("UnlockRestore", "AcceptInvitation", "GetAuthority", "GetCheckpoint"),
    *("GetStatus", "Check", "Watch", "ServerReflectionInfo", "ListIssuers", "SignIn"),
}
_NEW_CODE = (
    "If it is lost, run `strongroom reconfirm --new-code` on the broker's machine. A sealed broker "
    "leaves it in the file restore-code."
)


def new_code(tx: Transaction) -> str:
    """Only for the broker's own machine. It voids any earlier code, and what that unlocked."""
    _require_locked(tx)
    tx.put(RestoreCode(_digest(code := secrets.token_hex(16))))
    tx.log("restore.locked")
    return code


def unlock(tx: Transaction, request: pb.UnlockRestoreRequest) -> pb.UnlockRestoreResponse:
    """For one certificate, since the backup may also have revived a stolen one of that admin."""
    identities.require_live(tx, tx.actor.id)
    _require_locked(tx)
    if not (code := tx.find(RestoreCode)) or code.sha256 != _digest(request.code.strip().lower()):
        raise StrongroomError(Code.ACCESS_REFUSED, "That is not this restore's code.", _NEW_CODE)
    tx.update(code, certificate=tx.actor.certificate)
    tx.log("restore.unlocked", certificate=tx.actor.certificate)
    return pb.UnlockRestoreResponse()


def _require_locked(tx: Transaction) -> None:
    if not tx.find(Hold, OPERATOR):
        message = "The broker does not wait for a restore's code."
        raise StrongroomError(Code.NOT_FOUND, message, "Run `strongroom reconfirm` without one.")


def _digest(code: str) -> str:
    return hashlib.sha256(code.encode()).hexdigest()


def admit(authority: Authority, actor: Actor, method: str) -> None:
    """Workers pass: nobody trusts them, and they get no run until the hold lifts."""
    if not authority.find(Hold, OPERATOR) or method in _FOR_ANYONE or actor.has(ROLE_WORKER):
        return
    if not (code := authority.find(RestoreCode)) or code.certificate != actor.certificate:
        raise StrongroomError(
            Code.UNCONFIRMED,
            "The broker was restored from a backup, and no admin has reconfirmed it.",
            "An admin must run `strongroom reconfirm --code CODE`, with the code that "
            f"`restore` printed. {_NEW_CODE}",
        )

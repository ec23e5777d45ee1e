"""A restore brings back identities that were revoked after the backup, including admins.

So a restored broker serves only one admin: the one who presents the code that `restore` printed. It
serves everyone else after that admin has reviewed the identities, which lifts the operator's hold.
"""

import hashlib
import secrets

from strongroom_attestation.log.authority import Authority
from strongroom_attestation.policy.question import OPERATOR
from strongroom_host.broker.core.catalog import blocks, identities
from strongroom_host.broker.core.records.installation import Hold, RestoreCode
from strongroom_host.broker.core.transaction import Actor, Transaction
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import lifecycle_pb2 as pb
from strongroom_proto.v1.access_pb2 import ROLE_WORKER

# These methods give no access. A restore cancels every invitation, so any invitation that works was
# made after the restore.
_UNLOCKED_METHODS = {
    *("UnlockRestore", "AcceptInvitation", "GetAuthority", "GetCheckpoint"),
    *("GetStatus", "Check", "Watch", "ServerReflectionInfo", "ListIssuers", "SignIn"),
}
_LOST_CODE_HINT = (
    "If the code is lost, run `strongroom reconfirm --new-code` on the broker's machine. A "
    "sealed broker writes it to the file restore-code."
)


def new_code(tx: Transaction) -> str:
    """Makes a new code, and cancels any earlier code and its unlocking.

    Only for commands on the broker's own machine.
    """
    _require_locked(tx)
    tx.put(RestoreCode(_digest(code := secrets.token_hex(16))))
    tx.log("restore.locked")
    return code


def unlock(tx: Transaction, request: pb.UnlockRestoreRequest) -> pb.UnlockRestoreResponse:
    """Unlocks only the certificate that presents the code.

    The restore may also have brought back a stolen certificate of the same admin.
    """
    identities.require_live(tx, tx.actor.id)
    _require_locked(tx)
    if not (code := tx.find(RestoreCode)) or code.sha256 != _digest(request.code.strip().lower()):
        raise StrongroomError(
            Code.ACCESS_REFUSED, "That is not this restore's code.", _LOST_CODE_HINT
        )
    tx.update(code, certificate=tx.actor.certificate)
    tx.log("restore.unlocked", certificate=tx.actor.certificate)
    return pb.UnlockRestoreResponse()


def warnings(tx: Transaction) -> list[str]:
    """For `status`. The broker counts as ready meanwhile, so that people can reach it."""
    if tx.find(Hold, OPERATOR):
        return [
            "The broker was restored from a backup, and runs nothing until an admin has run "
            "`strongroom reconfirm --code CODE` and then `strongroom reconfirm`."
        ]
    # An upgraded state can have a hold on a secret that was removed, which has no name.
    if count := sum(bool(blocks.name_of(tx, hold.id)) for hold in tx.every(Hold)):
        return [
            f"Since the restore, {count} of the datasets and secrets cannot be used until their "
            "owners run `strongroom reconfirm`."
        ]
    return []


def _require_locked(tx: Transaction) -> None:
    if not tx.find(Hold, OPERATOR):
        message = "The broker is not waiting for a restore code."
        raise StrongroomError(Code.NOT_FOUND, message, "Run `strongroom reconfirm` without --code.")


def _digest(code: str) -> str:
    return hashlib.sha256(code.encode()).hexdigest()


def admit(authority: Authority, actor: Actor, method: str) -> None:
    """Refuses calls to a locked broker.

    Workers are let through, because they are untrusted anyway and get no run until the hold is
    lifted.
    """
    if not authority.find(Hold, OPERATOR) or method in _UNLOCKED_METHODS or actor.has(ROLE_WORKER):
        return
    if not (code := authority.find(RestoreCode)) or code.certificate != actor.certificate:
        raise StrongroomError(
            Code.UNCONFIRMED,
            "The broker was restored from a backup, and no admin has reconfirmed it.",
            "An admin must run `strongroom reconfirm --code CODE`, with the code that "
            f"`restore` printed. {_LOST_CODE_HINT}",
        )

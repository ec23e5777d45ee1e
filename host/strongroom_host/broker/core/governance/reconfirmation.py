"""After a restore, each policy is on hold until all its owners have reviewed and confirmed it.

A confirmation covers a digest of what the owner was shown, so any change before the hold is lifted
cancels it. The operator's hold is always lifted first. Until then, `restore_lock` admits only one
admin.
"""

import hashlib
import json
from collections.abc import Iterable
from datetime import datetime
from operator import attrgetter

from strongroom_attestation.log.fold import Identity
from strongroom_attestation.policy.question import OPERATOR
from strongroom_host.broker.core.catalog import (
    agents,
    blocks,
    datasets,
    identities,
    resumable_uploads,
)
from strongroom_host.broker.core.governance.retention import format_time
from strongroom_host.broker.core.policy import policies
from strongroom_host.broker.core.records.catalog import (
    Certificate,
    Dataset,
    LastRestore,
    Secret,
    StoredDestination,
    Suspension,
    Upload,
    Withdrawal,
)
from strongroom_host.broker.core.records.governance import Proposal
from strongroom_host.broker.core.records.installation import ClusterMember, Hold, RestoreCode
from strongroom_host.broker.core.records.runs import Nonce
from strongroom_host.broker.core.runs import lineage, run_records
from strongroom_host.broker.core.transaction import Transaction, timestamp
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.v1 import lifecycle_pb2 as pb
from strongroom_proto.v1.access_pb2 import ROLE_ADMIN

_AN_ADMIN = "an admin"


def after_a_restore(tx: Transaction, backed_up: datetime) -> None:
    _hold_everything(tx, backed_up)
    run_records.fail_unfinished(tx)
    tx.drop(*tx.every(ClusterMember))
    # Invitations and nonces work once, and may have been used since the backup.
    tx.drop(*tx.where(Certificate, invitation=True), *tx.every(Nonce))
    tx.put(LastRestore(tx.now))
    for proposal in tx.every(Proposal):
        tx.update(proposal, signatures={})  # they may have been withdrawn since the backup
    for upload in tx.every(Upload):  # backups do not include their files
        resumable_uploads.end(tx, upload)
    # Replace the keys of a sealed broker's datasets. Its operator has the files uploaded since the
    # backup, and may be a removed owner whom the restore brings back.
    for dataset in tx.every(Dataset) if tx.settings.sealed else ():
        if not dataset.destroyed:
            datasets.replace_key(tx, dataset)


def _hold_everything(tx: Transaction, backed_up: datetime) -> None:
    tx.drop(*tx.every(Hold))
    # A destroyed dataset's policy matters only to what was made from it.
    governing = [
        dataset.id
        for dataset in tx.every(Dataset)
        if not dataset.destroyed or lineage.derived_from(tx, dataset.id)
    ]
    for scope in (OPERATOR, *governing, *(secret.id for secret in tx.every(Secret))):
        tx.put(Hold(scope, backed_up, tx.now))


def own_scopes(tx: Transaction) -> list[str]:
    """The scopes on hold that the actor can confirm, with the operator's first."""
    own = [hold.id for hold in tx.every(Hold) if tx.actor.id in _owners(tx, hold.id)]
    return [OPERATOR, *own] if tx.actor.has(ROLE_ADMIN) and tx.find(Hold, OPERATOR) else own


def show(tx: Transaction, scope: str) -> pb.Hold | None:
    if not (hold := tx.find(Hold, scope)):
        return None
    name, policy = blocks.name_of(tx, scope), policies.current(tx, scope)
    owners = _owners(tx, scope)
    facts = _broker_facts(tx) if scope == OPERATOR else _scope_facts(tx, scope, owners)
    shown = json.dumps([scope, name, policy.version, policy.cedar, facts])
    digest = hashlib.sha256(shown.encode()).hexdigest()
    confirmed = {owner for owner, seen in hold.confirmations.items() if seen == digest}
    # A revoked owner must still confirm. Otherwise an admin could silence an owner who objects.
    awaiting = sorted(identities.name_of(tx, owner) for owner in owners if owner not in confirmed)
    return pb.Hold(
        scope=scope,
        name=name,
        policy_version=policy.version,
        cedar=policy.cedar,
        facts=facts,
        digest=digest,
        awaiting=[*awaiting, _AN_ADMIN] if tx.find(Hold, OPERATOR) else awaiting,
        confirmed=tx.actor.id in confirmed,
        backup_time=timestamp(hold.backed_up),
    )


def reconfirm(tx: Transaction, request: pb.ReconfirmRequest) -> pb.ReconfirmResponse:
    identities.require_live(tx, tx.actor.id)
    if not (hold := show(tx, scope := request.scope)):
        message = f"Nothing waits to be reconfirmed under {quoted(scope)}."
        raise StrongroomError(Code.NOT_FOUND, message, "See `strongroom reconfirm`.")
    if not (tx.actor.has(ROLE_ADMIN) if scope == OPERATOR else tx.actor.id in _owners(tx, scope)):
        message = f"Only {'its owners' if hold.name else _AN_ADMIN} can reconfirm {scope}."
        raise StrongroomError(Code.ACCESS_REFUSED, message)
    if request.digest != hold.digest:
        message = (
            f"The policy or the other facts of {hold.name or 'the broker'} have changed since "
            "they were shown."
        )
        raise StrongroomError(
            Code.CONFLICT, message, "Run `strongroom reconfirm` again to review them."
        )
    stored = tx.get(Hold, scope)
    tx.update(stored, confirmations=stored.confirmations | {tx.actor.id: hold.digest})
    tx.log("hold.confirmed", scope=scope, version=hold.policy_version, digest=hold.digest)
    candidates = [scope]
    if scope == OPERATOR:
        _lift(tx, OPERATOR)
        tx.drop(tx.find(RestoreCode))
        candidates = [other.id for other in tx.every(Hold) if other.confirmations]
    for candidate in candidates:
        if (shown := show(tx, candidate)) and not shown.awaiting:
            _lift(tx, candidate)
    return pb.ReconfirmResponse(awaiting=shown.awaiting if (shown := show(tx, scope)) else ())


def require_leavers_confirmed(tx: Transaction, scope: str, leavers: Iterable[str]) -> None:
    """Refuses to remove an owner who has not yet reconfirmed.

    Otherwise an owner whom the restore brought back could remove the one who would object.
    """
    if hold := show(tx, scope):
        for owner in (tx.get(Identity, identity_id) for identity_id in leavers):
            # The acting owner may also be an admin, so a sealed broker does not accept a revocation
            # as an excuse.
            is_excused = owner.revoked and not tx.settings.sealed
            if not is_excused and identities.name_of(tx, owner.id) in hold.awaiting:
                message = (
                    f"The broker was restored, and {owner.name} has yet to reconfirm {hold.name}."
                )
                hint = "Wait for them, or have an admin revoke their identity."
                if tx.settings.sealed:
                    hint = "Wait for them, or add the data again under another name."
                raise StrongroomError(Code.UNCONFIRMED, message, hint)


def _lift(tx: Transaction, scope: str) -> None:
    tx.drop(tx.get(Hold, scope))
    tx.log("hold.lifted", scope=scope)


def _owners(tx: Transaction, scope: str) -> list[str]:
    secret = tx.find(Secret, scope)
    return [secret.owner_id] if secret else datasets.owners_of(tx, scope)


def _scope_facts(tx: Transaction, scope: str, owners: list[str]) -> list[str]:
    facts = [f"owner {identities.name_of(tx, owner)} ({owner})" for owner in owners]
    if secret := tx.find(Secret, scope):
        urls = sorted(user.url for user in tx.where(StoredDestination, secret_ids=scope))
        facts += [f"value: version {secret.version}", *(f"sent to {url}" for url in urls)]
    if dataset := tx.find(Dataset, scope):
        facts += [
            f"quorum {datasets.quorum_of(tx, scope)}",
            f"latest version {datasets.latest_number(dataset) or 'none'}",
        ]
        facts += [
            f"withdrawn: version {withdrawal.number}"
            + f" to {withdrawal.last}" * (withdrawal.last > withdrawal.number)
            + ", but not what was made from it" * withdrawal.keep_derived
            for withdrawal in tx.where(Withdrawal, dataset_id=scope)
        ]
        if dataset.keep_until:
            facts.append(f"keep until {format_time(dataset.keep_until)}")
        if dataset.keep_derived:
            facts.append("what was made from it outlives it")
        if dataset.destroyed:
            facts.append("destroyed: its policy governs what was made from it")
        elif dataset.destroy_after:
            passed = ", which has passed: confirming destroys it" * (
                dataset.destroy_after <= tx.now
            )
            facts.append(f"destroy after {format_time(dataset.destroy_after)}{passed}")
    return facts


def _broker_facts(tx: Transaction) -> list[str]:
    facts, in_order = [], attrgetter("seq")
    for identity in sorted(tx.values(Identity), key=in_order):
        roles = ", ".join(identities.role_names(identity.roles)).replace("ROLE_", "").lower()
        if not identity.revoked:
            facts.append(f"identity {identity.name} ({identity.id}): {roles}")
    for dataset in sorted(tx.values(Dataset), key=in_order):
        owners = sorted(identities.name_of(tx, owner) for owner in _owners(tx, dataset.id))
        if not dataset.destroyed:
            facts.append(f"dataset {dataset.name}: owned by {', '.join(owners)}")
    for destination in sorted(tx.values(StoredDestination), key=in_order):
        facts.append(f"destination {destination.name} ({destination.id}): {destination.url}")
    suspended = (suspension.id for suspension in tx.every(Suspension))
    return facts + [f"suspended {agents.name_of(tx, target) or target}" for target in suspended]

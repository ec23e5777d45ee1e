"""Conditions that block a release even when policy permits it.

They are destruction, withdrawal, a restore that is not yet reconfirmed, and, on a sealed broker, an
owner who can no longer revoke grants.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime

from strongroom_attestation.log.fold import Ownership
from strongroom_attestation.policy.question import OPERATOR, Input, Verdict
from strongroom_attestation.policy.request import Action
from strongroom_host.broker.core.catalog import identities, withdrawals
from strongroom_host.broker.core.records.catalog import Dataset, DatasetVersion, Secret
from strongroom_host.broker.core.records.installation import Hold
from strongroom_host.broker.core.records.runs import Cohort, Derived, Run
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError

_STORED_RUN_ACTIONS = {
    *(Action.RESULT, Action.DIAGNOSTICS, Action.FAILURE, Action.INSPECT, Action.TRANSCRIPT)
}


def require_unblocked(tx: Transaction, verdicts: Sequence[Verdict]) -> None:
    """Raises if anything blocks the release.

    Call it after every policy has permitted, and before anything is sent.
    """
    require_confirmed(tx, scopes := {verdict.scope for verdict in verdicts})
    require_owners_live(tx, scopes)
    for verdict in verdicts:
        if not (dataset := tx.find(Dataset, verdict.scope)):
            continue
        # Destruction erased the dataset's stored runs. Any that remain are kept by another
        # dataset's retention, and stay readable.
        is_retained = dataset.destroyed and verdict.request.action in _STORED_RUN_ACTIONS
        if not is_retained and not (verdict.request.derived and dataset.keep_derived):
            _require_alive(tx, dataset)


def require_owners_live(tx: Transaction, scopes: Iterable[str]) -> None:
    """On a sealed broker, raises if an owner's identity is revoked.

    Otherwise an admin could make a grant permanent by revoking the owner who might take it back.
    """
    for scope in scopes if tx.settings.sealed else ():
        owners = ownership.owners if (ownership := tx.find(Ownership, scope)) else ()
        owners = (secret.owner_id,) if (secret := tx.find(Secret, scope)) else owners
        if gone := [owner for owner in owners if not identities.is_live(tx, owner)]:
            raise StrongroomError(
                Code.ACCESS_REFUSED,
                f"On a sealed broker, '{name_of(tx, scope)}' cannot be used while it has an owner "
                f"who cannot revoke its grants: {identities.name_of(tx, gone[0])}.",
                "Add the secret under another name, then register again any destination that "
                "used it."
                if secret
                else "Its other owners can run `strongroom dataset owners NAME --remove OWNER`. If "
                "too few are left for the quorum, add the data again under another name.",
            )


def require_intact(tx: Transaction, dataset_id: str) -> None:
    """Raises if the dataset is destroyed, or due to be.

    Call it before the dataset's files are named, read or added to.
    """
    if dataset := tx.find(Dataset, dataset_id):
        _require_alive(tx, dataset)


def require_open(tx: Transaction, version: DatasetVersion) -> None:
    """Raises if the version is withdrawn, or if a run made it from data that is now destroyed or
    withdrawn.

    Call it before a version is named or read.
    """
    name, erased = tx.get(Dataset, version.dataset_id).name, erasure_of(tx, version)
    for source in (tx.get(Dataset, source_id) for source_id in version.ancestors):
        if _has_ended(tx, source) and (erased or not source.keep_derived):
            message = (
                f"{name}@{version.number} is {'erased' if erased else 'closed'}: it was "
                f"made from '{source.name}', which {'was' if source.destroyed else 'is to be'} "
                "destroyed."
            )
            hint = f"Use another version, or write a new one. See `strongroom dataset show {name}`."
            raise StrongroomError(Code.DESTROYED, message, hint)
    withdrawals.require_usable(tx, version)


def erasure_of(tx: Transaction, version: DatasetVersion) -> datetime | None:
    """When the version was erased because a dataset that it was made from was destroyed."""
    derived = tx.find(Derived, version.dataset_id, version.cohort)
    return derived.erased if derived else None


def _has_ended(tx: Transaction, dataset: Dataset) -> bool:
    return bool(dataset.destroyed or (dataset.destroy_after and dataset.destroy_after <= tx.now))


def _require_alive(tx: Transaction, dataset: Dataset) -> None:
    if not _has_ended(tx, dataset):
        return
    if dataset.destroyed:
        message = f"The dataset '{dataset.name}' was destroyed on {dataset.destroyed:%Y-%m-%d}."
        raise StrongroomError(Code.DESTROYED, message)
    message = f"The dataset '{dataset.name}' has reached its date for destruction."
    raise StrongroomError(Code.DESTROYED, message, f"See `strongroom dataset show {dataset.name}`.")


def require_intact_since(
    tx: Transaction, binding_datasets: Sequence[Input], opened: datetime
) -> None:
    """Raises if data that binds a session has been destroyed or withdrawn since it was opened.

    The session's enclave may remember that data, so the session must end.
    """
    for dataset in (tx.get(Dataset, binding.dataset_id) for binding in binding_datasets):
        if not (dataset.destroyed and dataset.destroyed < opened):
            _require_alive(tx, dataset)
    withdrawals.require_none_withdrawn(tx, binding_datasets, opened)


def require_unerased(tx: Transaction, run: Run) -> None:
    """Raises if a run's stored content is erased, expired or closed by a withdrawal.

    Call it before reading that content.
    """
    cohort = tx.find(Cohort, run.cohort) or Cohort(run.cohort)
    if cohort.erased_by:
        name = name_of(tx, cohort.erased_by)
        message = f"The content of {run.id} was erased when the dataset '{name}' was destroyed."
        raise StrongroomError(Code.DESTROYED, message, "Its record and its receipt remain.")
    if run.ended and cohort.collected_until and run.ended <= cohort.collected_until:
        message = f"The content of {run.id} was deleted because it was older than `result_days`."
        raise StrongroomError(Code.COLLECTED, message)
    for binding in run.release.inputs if run.release else ():
        source = {binding.dataset_id: binding.version}
        closing = withdrawals.that_closes(tx, source.items(), run.created, run.ended or tx.now)
        # Another dataset's retention keeps the run readable. Otherwise anyone could close a
        # retained run by adding their own dataset to it and withdrawing that.
        if closing and not any(is_retained(tx, other) for other in {*run.datasets} - {*source}):
            raise withdrawals.refusal_of(tx, closing, f"What {run.id} left", source)


def require_confirmed(tx: Transaction, scopes: Iterable[str]) -> None:
    """Raises if one of these policies still awaits reconfirmation after a restore.

    A scope is a dataset, a secret or the operator.
    """
    if not (unconfirmed := {scope for scope in scopes if tx.find(Hold, scope)}):
        return
    # The operator's hold is always lifted first, so report it first.
    if tx.find(Hold, OPERATOR):
        message = "The broker was restored from a backup, and no admin has reconfirmed it."
        hint = "An admin, and each owner, must run `strongroom reconfirm`."
        raise StrongroomError(Code.UNCONFIRMED, message, hint)
    message = (
        f"The broker was restored from a backup, and '{name_of(tx, min(unconfirmed))}' waits for "
        "its owners to reconfirm it."
    )
    raise StrongroomError(Code.UNCONFIRMED, message)


def is_retained(tx: Transaction, dataset_id: str) -> bool:
    """Whether the dataset's retention is in force.

    A dataset on hold after a restore counts as retained, because the restore may have lost a later
    `keep_until`.
    """
    dataset = tx.get(Dataset, dataset_id)
    has_a_date = dataset.keep_until and dataset.keep_until > tx.now
    return not dataset.destroyed and bool(has_a_date or tx.find(Hold, dataset_id))


def require_no_other_owner_waits(tx: Transaction, dataset_id: str) -> None:
    """Raises if the dataset awaits reconfirmation after a restore, and has other owners.

    Call it before an owner does anything but reduce access: the restore may have brought back an
    owner who had been removed.
    """
    others = {*tx.get(Ownership, dataset_id).owners} - {tx.actor.id}
    # On a sealed broker, this owner could be an admin who revoked the others.
    if not tx.settings.sealed:
        others = {other for other in others if identities.is_live(tx, other)}
    if others and tx.find(Hold, dataset_id):
        name = name_of(tx, dataset_id)
        message = f"The broker was restored, and not every owner has reconfirmed '{name}'."
        hint = "Until each owner runs `strongroom reconfirm`, you can only revoke grants"
        hint += "." if tx.settings.sealed else ", and remove an owner whose identity is revoked."
        raise StrongroomError(Code.UNCONFIRMED, message, hint)


def name_of(tx: Transaction, scope: str) -> str:
    """The name that `policy show` takes. Empty for the operator, or for a removed secret."""
    if secret := tx.find(Secret, scope):
        return f"secret:{secret.name}"
    return dataset.name if (dataset := tx.find(Dataset, scope)) else ""

"""What stops a release that policy would permit: destruction, withdrawal, a restore not yet
reconfirmed, and on a sealed broker an owner who can no longer revoke."""

from collections.abc import Iterable, Sequence
from datetime import datetime

from strongroom_attestation.log.fold import Ownership
from strongroom_attestation.policy.question import OPERATOR, Input, Verdict
from strongroom_attestation.policy.request import Action
from strongroom_host.broker.core.catalog import identities, withdrawals
from strongroom_host.broker.core.records import (
    Cohort,
    Dataset,
    DatasetVersion,
    Derived,
    Hold,
    Run,
    Secret,
)
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError

_OF_A_STORED_RUN = {
    *(Action.RESULT, Action.DIAGNOSTICS, Action.FAILURE, Action.INSPECT, Action.TRANSCRIPT)
}


def require_clear(tx: Transaction, verdicts: Sequence[Verdict]) -> None:
    """Called once every policy has permitted, before anything leaves."""
    require_confirmed(tx, scopes := {verdict.scope for verdict in verdicts})
    require_owners_live(tx, scopes)
    for verdict in verdicts:
        if not (dataset := tx.find(Dataset, verdict.scope)):
            continue
        # Destruction ended the dataset's runs. What it did not erase of them is under retention.
        is_retained = dataset.destroyed and verdict.request.action in _OF_A_STORED_RUN
        if not is_retained and not (verdict.request.derived and dataset.keep_derived):
            _require_alive(tx, dataset)


def require_owners_live(tx: Transaction, scopes: Iterable[str]) -> None:
    """Or a sealed broker's admin could keep a grant by revoking whoever might take it back."""
    for scope in scopes if tx.settings.sealed else ():
        owners = ownership.owners if (ownership := tx.find(Ownership, scope)) else ()
        owners = (secret.owner_id,) if (secret := tx.find(Secret, scope)) else owners
        if gone := [owner for owner in owners if not identities.is_live(tx, owner)]:
            raise StrongroomError(
                Code.ACCESS_REFUSED,
                f"On a sealed broker, '{name_of(tx, scope)}' gives nothing while it has an owner "
                f"who cannot revoke its grants: {identities.name_of(tx, gone[0])}.",
                "Add a secret under another name, and any destination that used this one again."
                if secret
                else "Its other owners can run `strongroom dataset owners NAME --remove OWNER`. "
                "If it has too few, add the data again under another name.",
            )


def require_intact(tx: Transaction, dataset_id: str) -> None:
    """Called before a dataset's own files are named, read or added to."""
    if dataset := tx.find(Dataset, dataset_id):
        _require_alive(tx, dataset)


def require_open(tx: Transaction, version: DatasetVersion) -> None:
    """Called before a version is named or read. One that a run wrote closes with its sources."""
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
    """When it was erased, because a dataset that went into it was destroyed."""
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
    message = f"The time to destroy the dataset '{dataset.name}' has come."
    raise StrongroomError(Code.DESTROYED, message, f"See `strongroom dataset show {dataset.name}`.")


def require_intact_since(tx: Transaction, held: Sequence[Input], opened: datetime) -> None:
    """A session's enclave may remember all that bound it, so it outlives none of it."""
    for dataset in (tx.get(Dataset, binding.dataset_id) for binding in held):
        if not (dataset.destroyed and dataset.destroyed < opened):
            _require_alive(tx, dataset)
    withdrawals.require_none_held(tx, held, opened)


def require_unerased(tx: Transaction, run: Run) -> None:
    """Called before anything that a run left is read."""
    cohort = tx.find(Cohort, run.cohort) or Cohort(run.cohort)
    if cohort.erased_by:
        name = name_of(tx, cohort.erased_by)
        message = f"What {run.id} left was erased when the dataset '{name}' was destroyed."
        raise StrongroomError(Code.DESTROYED, message, "Its record and its receipt remain.")
    if run.ended and cohort.collected_until and run.ended <= cohort.collected_until:
        message = f"What {run.id} left was deleted for its age, under `result_days`."
        raise StrongroomError(Code.COLLECTED, message)
    for held in run.release.inputs if run.release else ():
        source = {held.dataset_id: held.version}
        closing = withdrawals.closing(tx, source.items(), run.created, run.ended or tx.now)
        # Or anyone could close a retained run, by adding a dataset of their own to it.
        if closing and not any(is_retained(tx, other) for other in {*run.datasets} - {*source}):
            raise withdrawals.refusal_of(tx, closing, f"What {run.id} left", source)


def require_confirmed(tx: Transaction, scopes: Iterable[str]) -> None:
    """Of datasets, secrets or the operator."""
    if not (held := {scope for scope in scopes if tx.find(Hold, scope)}):
        return
    # No other hold lifts before the operator's does.
    if tx.find(Hold, OPERATOR):
        message = "The broker was restored from a backup, and no admin has reconfirmed it."
        hint = "An admin, and each owner, must run `strongroom reconfirm`."
        raise StrongroomError(Code.UNCONFIRMED, message, hint)
    message = f"The broker was restored from a backup, and '{name_of(tx, min(held))}' waits."
    raise StrongroomError(Code.UNCONFIRMED, message)


def is_retained(tx: Transaction, dataset_id: str) -> bool:
    """Whether its retention is in force. A held one may have lost a later date."""
    dataset = tx.get(Dataset, dataset_id)
    has_a_date = dataset.keep_until and dataset.keep_until > tx.now
    return not dataset.destroyed and bool(has_a_date or tx.find(Hold, dataset_id))


def require_no_other_owner_waits(tx: Transaction, dataset_id: str) -> None:
    """Called before an owner does more than narrow: the restore may have revived that owner."""
    others = {*tx.get(Ownership, dataset_id).owners} - {tx.actor.id}
    if not tx.settings.sealed:  # where that owner could be an admin, and revoke the others
        others = {other for other in others if identities.is_live(tx, other)}
    if others and tx.find(Hold, dataset_id):
        name = name_of(tx, dataset_id)
        message = f"The broker was restored, and not every owner has reconfirmed '{name}'."
        hint = "Until each runs `strongroom reconfirm`, you can revoke grants"
        hint += "." if tx.settings.sealed else ", and remove an owner whose identity is revoked."
        raise StrongroomError(Code.UNCONFIRMED, message, hint)


def name_of(tx: Transaction, scope: str) -> str:
    """As `policy show` takes it. Empty for the operator, or for a secret that has been removed."""
    if secret := tx.find(Secret, scope):
        return f"secret:{secret.name}"
    return dataset.name if (dataset := tx.find(Dataset, scope)) else ""

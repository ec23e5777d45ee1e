"""Destroying a dataset. One transaction makes it unusable; `erasure` then removes the bytes.

Destroying one that is already destroyed changes the choice of whether to keep what was derived.
"""

from collections.abc import Iterable
from itertools import islice

from strongroom_host.broker.core.catalog import blocks, datasets, identities, proposals
from strongroom_host.broker.core.catalog.proposals import Detail
from strongroom_host.broker.core.governance import leftovers, retention, stop_button
from strongroom_host.broker.core.governance.leftovers import Leftovers
from strongroom_host.broker.core.policy.policies import Governance
from strongroom_host.broker.core.records.catalog import Charge, Dataset, Upload
from strongroom_host.broker.core.records.governance import Proposal
from strongroom_host.broker.core.records.runs import Derived, Erasure, Revealed, Run
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import lifecycle_pb2 as pb

MAX_NAMED = 1000  # the most versions named in each list of the response


def destroy_dataset(
    tx: Transaction, request: pb.DestroyDatasetRequest
) -> pb.DestroyDatasetResponse:
    identities.require_live(tx, tx.actor.id)
    dataset, keep_derived = datasets.owned(tx, request.dataset), request.keep_derived
    if request.id not in ("", dataset.id):
        raise StrongroomError(
            Code.CONFLICT,
            f"The name '{dataset.name}' now belongs to another dataset.",
            f"Check it with `strongroom dataset show {dataset.name}`.",
        )
    blocks.require_no_other_owner_waits(tx, dataset.id)
    derived = leftovers.for_signers(tx, dataset.id)
    if request.HasField("shown"):
        _require_shown(derived, request.shown.dataset_ids)
    if datasets.quorum_of(tx, dataset.id) == 1 and not request.dry_run:
        return destroy(tx, dataset, keep_derived)
    outcome, _ = _preview(tx, dataset, keep_derived)
    outcome.shown.dataset_ids.extend(entry["id"] for entry in derived)
    outcome.shown.SetInParent()
    if not request.dry_run:
        detail = {"keep_derived": keep_derived, "derived": derived}
        outcome.proposal = proposals.propose(tx, dataset.id, proposals.DESTRUCTION, detail)
    return outcome


def describe(detail: Detail) -> str:
    said = "Destroy every version of the dataset, and what runs on it left, for good."
    if "derived" not in detail:
        return said
    return f"{said} {leftovers.describe(detail['derived'], detail['keep_derived'])}"


def plan(tx: Transaction, proposal: Proposal, before: Governance) -> Governance:
    dataset, detail = tx.get(Dataset, proposal.dataset_id), proposal.detail
    blocks.require_no_other_owner_waits(tx, dataset.id)
    _preview(tx, dataset, retention.keeps_derived(detail))
    if "derived" in detail:
        shown = [entry["id"] for entry in detail["derived"]]
        _require_shown(leftovers.for_signers(tx, dataset.id), shown)
    return before


def apply(tx: Transaction, proposal: Proposal) -> None:
    destroy(tx, tx.get(Dataset, proposal.dataset_id), retention.keeps_derived(proposal.detail))


def destroy_one_that_is_due(tx: Transaction) -> bool:
    if dataset := retention.due(tx):
        destroy(tx, dataset, dataset.keep_derived)
    return bool(dataset)


def erase_what_was_retained(tx: Transaction) -> bool:
    """Erases what a destroyed dataset left, once another dataset's retention stops covering it.

    Handles at most one dataset, and returns whether it found one.
    """
    for dataset in tx.where(Dataset, has_keepers=True):
        is_freed = not all(blocks.is_retained(tx, keeper) for keeper in dataset.keepers)
        if is_freed and not tx.find(Erasure, dataset.id):
            leftovers.erase(tx, dataset, found := leftovers.find(tx, dataset, dataset.keep_derived))
            runs, derived = (
                sum(cohort.runs for cohort in found.free_runs),
                leftovers.ranges(found.free),
            )
            tx.log("retained.erased", dataset=dataset.id, runs=runs, derived=derived)
            return True
    return False


def destroy(tx: Transaction, dataset: Dataset, keep_derived: bool) -> pb.DestroyDatasetResponse:
    """The calling code must have checked that enough owners agree. The bytes are erased later."""
    outcome, found = _preview(tx, dataset, keep_derived)
    if tx.find(Erasure, dataset.id):
        raise StrongroomError(Code.BUSY, f"'{dataset.name}' is still being erased.")
    error = StrongroomError(Code.DESTROYED, f"The dataset '{dataset.name}' was destroyed.")
    stop_button.stop(tx, outcome.stopped_runs, error)
    leftovers.erase(tx, dataset, found)
    tx.discard(dataset.place)
    tx.drop(*tx.where(Upload, dataset_id=dataset.id), *tx.where(Charge, dataset_id=dataset.id))
    tx.drop(*tx.where(Revealed, dataset_id=dataset.id))
    tx.update(
        dataset,
        name=outcome.name,
        destroyed=dataset.destroyed or tx.now,
        destructions=dataset.destructions + 1,
        keep_derived=keep_derived,
    )
    tx.log(
        "dataset.destroyed",
        dataset=dataset.id,
        name=dataset.name,
        runs=outcome.erased_runs,
        backups=outcome.backups,
        keep_derived=keep_derived,
        derived=leftovers.ranges(found.free),
        retained_by=sorted(found.keepers),
    )
    return outcome


def finish(tx: Transaction, erasures: Iterable[Erasure]) -> None:
    """Records that these erasures are complete.

    Skips any that another broker has already recorded, or replaced with a later erasure.
    """
    for erasure in erasures:
        if tx.find(Erasure, erasure.id) == erasure:
            tx.drop(erasure)
            tx.log("dataset.erased", dataset=erasure.id)


def _preview(
    tx: Transaction, dataset: Dataset, keep_derived: bool
) -> tuple[pb.DestroyDatasetResponse, Leftovers]:
    """What destroying the dataset would do. Raises if it cannot be destroyed."""
    if dataset.keep_until and tx.now < dataset.keep_until:
        message = (
            f"'{dataset.name}' must be kept until {retention.format_time(dataset.keep_until)}."
        )
        raise StrongroomError(
            Code.ACCESS_REFUSED,
            message,
            "You can revoke its grants now, and destroy it after that date.",
        )
    found = leftovers.find(tx, dataset, keep_derived)
    bound, free = (
        sum(cohort.runs for cohort in cohorts) for cohorts in (found.runs, found.free_runs)
    )
    affected = found.kept or found.retained or found.free or free
    if dataset.destroyed and (keep_derived == dataset.keep_derived or not affected):
        blocks.require_intact(tx, dataset.id)
    spared = keep_derived and dataset.destroyed  # its live runs use only derived versions

    live = [run for run in tx.every(Run) if dataset.id in run.datasets and not spared]

    def named(versions: list[Derived]) -> Iterable[str]:
        return islice(leftovers.names(tx, versions), MAX_NAMED)

    outcome = pb.DestroyDatasetResponse(
        id=dataset.id,
        # Users cannot choose a name with a tilde, so this name is free.
        name=dataset.name if dataset.destroyed else f"{dataset.name}~{dataset.seq}",
        # Unreleased runs lose only their tasks.
        erased_runs=free + sum(not run.release for run in live),
        retained_runs=bound - free,
        stopped_runs=[run.id for run in live],
        descendants=named(found.kept),
        erased_versions=named(found.free),
        retained_versions=named(found.retained),
        derived_count=leftovers.count([*found.kept, *found.free, *found.retained]),
        retained_by=sorted(blocks.name_of(tx, keeper) for keeper in found.keepers),
        backups=tx.last_number("backup") - dataset.backups_before,
    )
    return outcome, found


def _require_shown(derived: list[Detail], shown: Iterable[str]) -> None:
    """Raises if a run has written to a dataset that the owner was not shown.

    New versions in a dataset that was shown are allowed, or a busy agent could block the
    destruction.
    """
    known = set(shown)
    if unseen := [entry["name"] for entry in derived if entry["id"] not in known]:
        message = (
            f"Since the destruction was previewed, a run has also written '{unseen[0]}' from the "
            "dataset."
        )
        hint = "Run `strongroom dataset destroy` again. Revoke its grants first to stop such runs."
        raise StrongroomError(Code.CONFLICT, message, hint)

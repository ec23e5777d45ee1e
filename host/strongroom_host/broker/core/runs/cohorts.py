"""Puts each run that leaves something in the cohort of the datasets that bind it."""

from collections.abc import Iterable

from strongroom_attestation.mandate import sha256
from strongroom_attestation.policy.question import Question
from strongroom_host.broker.core.records.catalog import Dataset
from strongroom_host.broker.core.records.runs import Cohort, Derived, Run
from strongroom_host.broker.core.transaction import Transaction


def bind(tx: Transaction, run_id: str, release: Question) -> None:
    """Call this at the run's release, and whenever more datasets start to bind it."""
    join(
        tx,
        tx.get(Run, run_id).replace(release=release),
        (dataset.dataset_id for dataset in release.inputs),
    )


def join(tx: Transaction, run: Run, dataset_ids: Iterable[str]) -> None:
    if run.cohort:
        _leave(tx, tx.get(Cohort, run.cohort))
    ids = tuple(sorted({*dataset_ids}))
    bound = [tx.get(Dataset, dataset_id) for dataset_id in ids]
    # A destruction starts new cohorts, so that a later run never joins one that was erased.
    cohort_id = sha256(" ".join(f"{dataset.id}:{dataset.destructions}" for dataset in bound))[:32]
    destroyed = tuple(dataset.id for dataset in bound if dataset.destroyed)
    cohort = tx.find(Cohort, cohort_id) or Cohort(cohort_id, ids, destroyed)
    tx.put(cohort.replace(runs=cohort.runs + 1))
    tx.put(run.replace(cohort=cohort_id, datasets=ids))


def _leave(tx: Transaction, cohort: Cohort) -> None:
    if cohort.runs > 1 or tx.count(Derived, cohort=cohort.id):
        tx.update(cohort, runs=cohort.runs - 1)
    else:
        tx.drop(cohort)

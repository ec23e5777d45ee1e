"""What a dataset leaves elsewhere: the runs that it binds, and the versions made from it.

Destroying the dataset erases these, with two exceptions:

1. Its owners may choose to keep the derived versions. Later runs on those versions then stay too.
2. Anything that another dataset's retention covers stays until that retention ends. Otherwise
   anyone could erase a retained run by adding their own dataset to it and destroying that.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from strongroom_host.broker.core.catalog import blocks
from strongroom_host.broker.core.records import Ranges
from strongroom_host.broker.core.records.catalog import Charge, Dataset
from strongroom_host.broker.core.records.runs import Cohort, Derived, Erasure
from strongroom_host.broker.core.runs import lineage
from strongroom_host.broker.core.transaction import Transaction


@dataclass(frozen=True)
class Leftovers:
    runs: list[Cohort]  # not yet erased
    free_runs: list[Cohort]  # those of them that no retention covers
    kept: list[Derived]  # by the owners' choice
    retained: list[Derived]
    free: list[Derived]
    keepers: set[str]  # the datasets whose retention covers any of this


def find(tx: Transaction, dataset: Dataset, keep_derived: bool) -> Leftovers:
    def keepers_among(dataset_ids: Iterable[str]) -> set[str]:
        return {
            dataset_id
            for dataset_id in dataset_ids
            if dataset_id != dataset.id and blocks.is_retained(tx, dataset_id)
        }

    runs = [
        cohort
        for cohort in tx.where(Cohort, datasets=dataset.id)
        if cohort.runs
        and not cohort.erased_by
        and not (keep_derived and dataset.id in cohort.destroyed_before)
    ]
    free_runs = [cohort for cohort in runs if not keepers_among(cohort.datasets)]
    keepers = keepers_among({dataset_id for cohort in runs for dataset_id in cohort.datasets})
    if keep_derived:
        return Leftovers(runs, free_runs, _derived(tx, dataset.id), [], [], keepers)
    retained, free = list[Derived](), list[Derived]()
    for derived in _derived(tx, dataset.id):
        covering = keepers_among([derived.dataset_id, *tx.get(Cohort, derived.cohort).datasets])
        (retained if covering else free).append(derived)
        keepers |= covering
    return Leftovers(runs, free_runs, [], retained, free, keepers)


def erase(tx: Transaction, dataset: Dataset, found: Leftovers) -> None:
    """Closes whatever is not retained, for `erasure` to remove.

    Records which datasets' retention keeps the rest.
    """
    for cohort in found.free_runs:
        tx.update(cohort, erased_by=dataset.id)
    for derived in found.free:
        tx.update(derived, erased=tx.now)
        for payer, refund in derived.charges.items():
            if charge := tx.find(Charge, payer, derived.dataset_id):
                tx.update(charge, written=charge.written - refund)
    tx.update(dataset, keepers=tuple(sorted(found.keepers)))
    cohort_ids, versions = tuple(cohort.id for cohort in found.free_runs), ranges(found.free)
    tx.put(Erasure(dataset.id, cohort_ids, tuple(versions.items()), tx.next_number("erasure")))
    # One entry per dataset: its owners read that entry, and must not learn what else was derived
    # from the destroyed dataset.
    for holder_id, numbers in versions.items():
        tx.log("versions.erased", dataset=holder_id, numbers=numbers, destroyed=dataset.id)


def ranges(versions: Iterable[Derived]) -> dict[str, Ranges]:
    """The version numbers by dataset, with adjacent ranges merged.

    A dataset that serves as an agent's memory has one version per run.
    """
    found: dict[str, list[tuple[int, int]]] = {}
    for dataset_id, first, last in sorted(
        (derived.dataset_id, *numbers) for derived in versions for numbers in derived.numbers
    ):
        own = found.setdefault(dataset_id, [])
        own.append((own.pop()[0] if own and own[-1][1] + 1 == first else first, last))
    return {dataset_id: tuple(own) for dataset_id, own in found.items()}


def count(versions: Iterable[Derived]) -> int:
    return sum(last - first + 1 for derived in versions for first, last in derived.numbers)


def names(tx: Transaction, versions: Iterable[Derived]) -> Iterator[str]:
    by_name = {blocks.name_of(tx, holder): numbers for holder, numbers in ranges(versions).items()}
    for name, numbers in sorted(by_name.items()):
        yield from (f"{name}@{n}" for first, last in numbers for n in range(first, last + 1))


def for_signers(tx: Transaction, dataset_id: str) -> list[dict[str, Any]]:
    """Each dataset that has versions made from this one, and how many."""
    totals = Counter[tuple[str, str]]()
    for derived in _derived(tx, dataset_id):
        totals[blocks.name_of(tx, derived.dataset_id), derived.dataset_id] += count([derived])
    return [
        {"id": own, "name": name, "versions": totals[name, own]} for name, own in sorted(totals)
    ]


def describe(derived: list[dict[str, Any]], keep_derived: bool) -> str:
    """Describes the result of `for_signers` in words."""
    places = ", ".join(f"{entry['versions']} in {entry['name']}" for entry in derived) or "none"
    fate = "stay usable, under its policy" if keep_derived else "go too"
    return f"All versions that runs made from it {fate} (when proposed: {places})."


def _derived(tx: Transaction, dataset_id: str) -> list[Derived]:
    """The versions made from this dataset that are not yet erased."""
    return [
        derived
        for derived in lineage.derived_from(tx, dataset_id)
        if not derived.erased and not tx.get(Dataset, derived.dataset_id).destroyed
    ]

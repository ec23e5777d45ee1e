"""Which versions are withdrawn, and what is closed as a result.

`governance/withdrawal` decides whether a version may be withdrawn.
"""

from collections.abc import Iterable, Mapping
from datetime import datetime

from strongroom_attestation.policy.question import Input
from strongroom_host.broker.core.records.catalog import Dataset, DatasetVersion, Withdrawal
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError


def of(tx: Transaction, dataset_id: str, number: int) -> Withdrawal | None:
    every = tx.where(Withdrawal, dataset_id=dataset_id)
    return next(
        (withdrawal for withdrawal in every if withdrawal.number <= number <= withdrawal.last), None
    )


def newest_unwithdrawn(tx: Transaction, dataset: Dataset, up_to: int = 0) -> int:
    """The number of the newest version that is not withdrawn, or 0."""
    number = up_to or (dataset.latest.number if dataset.latest else 0)
    for withdrawal in sorted(
        tx.where(Withdrawal, dataset_id=dataset.id), key=lambda withdrawal: -withdrawal.last
    ):
        if withdrawal.number <= number <= withdrawal.last:
            number = withdrawal.number - 1
    return number


def that_closes(
    tx: Transaction, sources: Iterable[tuple[str, int]], began: datetime, ended: datetime
) -> Withdrawal | None:
    """The withdrawal, if any, that closes something made from these versions between these times.

    Version 0 means several unknown versions. They are assumed to include a withdrawn version if
    that is possible: it was added before `ended`, and not withdrawn before `began`.
    """
    for dataset_id, number in sources:
        for withdrawal in tx.where(Withdrawal, dataset_id=dataset_id):
            could_have = withdrawal.added <= ended and began <= withdrawal.time
            went_in = withdrawal.number <= number <= withdrawal.last if number else could_have
            if went_in and not withdrawal.keep_derived:
                return withdrawal
    return None


def that_closes_version(tx: Transaction, version: DatasetVersion) -> Withdrawal | None:
    return that_closes(tx, version.ancestors.items(), version.created, version.created)


def require_usable(tx: Transaction, version: DatasetVersion) -> None:
    name = f"{tx.get(Dataset, version.dataset_id).name}@{version.number}"
    if own := of(tx, version.dataset_id, version.number):
        raise refusal(tx, own, version.number)
    if source := that_closes_version(tx, version):
        raise refusal_of(tx, source, name, version.ancestors)


def require_none_withdrawn(
    tx: Transaction, binding_datasets: Iterable[Input], since: datetime
) -> None:
    """Raises if a withdrawal affects the inputs that a run or session has had since `since`."""
    for dataset in binding_datasets:
        if not dataset.derived and (own := of(tx, dataset.dataset_id, dataset.version)):
            raise refusal(tx, own, dataset.version)
        if source := that_closes(
            tx, [version := (dataset.dataset_id, dataset.version)], since, tx.now
        ):
            raise refusal_of(tx, source, "An input", dict([version]))


def refusal(tx: Transaction, withdrawal: Withdrawal, number: int) -> StrongroomError:
    name = tx.get(Dataset, withdrawal.dataset_id).name
    why = f", because it contains files of version {withdrawal.number}" * (
        number != withdrawal.number
    )
    message = f"{name}@{number} was withdrawn on {withdrawal.time:%Y-%m-%d}{why}."
    hint = f"Use another version. See `strongroom dataset show {name}`."
    return StrongroomError(Code.WITHDRAWN, message, hint)


def refusal_of(
    tx: Transaction, source: Withdrawal, what: str, sources: Mapping[str, int]
) -> StrongroomError:
    """The error for something that was made from a withdrawn version."""
    number = sources[source.dataset_id]
    version = f"{tx.get(Dataset, source.dataset_id).name}@{number or source.number}"
    verb = "was" if number else "may have been"
    message = f"{what} is closed: it {verb} made from {version}, which was withdrawn."
    hint = (
        "Make it again from another version. Or the owners can keep it, by withdrawing again "
        "with --keep-derived."
    )
    return StrongroomError(Code.WITHDRAWN, message, hint)

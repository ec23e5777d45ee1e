"""A dataset's two dates: how long it must be kept, and when it must be destroyed."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Final

from google.protobuf.timestamp_pb2 import Timestamp

from strongroom_attestation.policy.question import OPERATOR
from strongroom_host.broker.core.catalog import blocks, datasets, identities, proposals
from strongroom_host.broker.core.catalog.proposals import Detail
from strongroom_host.broker.core.governance import leftovers
from strongroom_host.broker.core.policy.policies import Governance
from strongroom_host.broker.core.records.catalog import Dataset
from strongroom_host.broker.core.records.governance import Proposal
from strongroom_host.broker.core.records.installation import Hold
from strongroom_host.broker.core.records.runs import Cohort, Run
from strongroom_host.broker.core.transaction import LAST_SECOND, Transaction
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import lifecycle_pb2 as pb

# A restored `destroy_after` may have been postponed since the backup, so its owners get this long
# to correct it.
REPRIEVE = timedelta(days=30)

_DATES: Final = "keep_until", "destroy_after"
_NEVER = "never"


def set_retention(tx: Transaction, request: pb.SetRetentionRequest) -> pb.SetRetentionResponse:
    identities.require_live(tx, tx.actor.id)
    dataset = datasets.owned(tx, request.dataset)
    detail: Detail = {
        date: _format_timestamp(getattr(request, date)) for date in _DATES if request.HasField(date)
    }
    if request.never_destroy:
        detail["destroy_after"] = _NEVER
    if request.HasField("destroy_after"):
        derived = leftovers.for_signers(tx, dataset.id)
        detail |= {"keep_derived": request.keep_derived, "derived": derived}
    elif request.keep_derived:
        message = "--keep-derived can be set only together with a date for destruction."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Give --destroy-after TIME too.")
    if not detail:
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            "The request sets no date.",
            "Give --keep-until or --destroy-after.",
        )
    if datasets.quorum_of(tx, dataset.id) == 1:
        _set_dates(tx, dataset, detail)
        return pb.SetRetentionResponse()
    _dates_after(tx, dataset, detail)
    proposal = proposals.propose(tx, dataset.id, proposals.RETENTION, detail)
    return pb.SetRetentionResponse(proposal=proposal)


def describe(detail: Detail) -> str:
    said = []
    if keep_until := detail.get("keep_until"):
        said.append(f"Keep the dataset until {keep_until}, which can then only be moved later.")
    if (destroy_after := detail.get("destroy_after")) == _NEVER:
        said.append("Remove the date for destroying the dataset.")
    elif destroy_after:
        said.append(f"Destroy the dataset at {destroy_after}, for good.")
    if "derived" in detail:
        said.append(leftovers.describe(detail["derived"], detail["keep_derived"]))
    return " ".join(said)


def plan(tx: Transaction, proposal: Proposal, before: Governance) -> Governance:
    _dates_after(tx, tx.get(Dataset, proposal.dataset_id), proposal.detail)
    return before


def apply(tx: Transaction, proposal: Proposal) -> None:
    _set_dates(tx, tx.get(Dataset, proposal.dataset_id), proposal.detail)


def keeps_derived(detail: Detail) -> bool:
    """A stored proposal without this field comes from a release that always kept derived data."""
    return bool(detail.get("keep_derived", True))


def _set_dates(tx: Transaction, dataset: Dataset, detail: Detail) -> None:
    """The calling code must have checked that enough owners agree."""
    dates: dict[str, object] = {**_dates_after(tx, dataset, detail)}
    if "destroy_after" in detail:
        dates["keep_derived"] = bool(dates["destroy_after"]) and keeps_derived(detail)
    tx.update(dataset, **dates)
    tx.log("retention.changed", dataset=dataset.id, **dates)


def _dates_after(tx: Transaction, dataset: Dataset, detail: Detail) -> dict[str, datetime | None]:
    """The dataset's dates after the change. Raises if they are not allowed."""
    given = {
        date: None if detail[date] == _NEVER else datetime.fromisoformat(detail[date])
        for date in _DATES
        if date in detail
    }
    keep_until, destroy_after = (given.get(date, getattr(dataset, date)) for date in _DATES)
    if dataset.destroyed:
        blocks.require_intact(tx, dataset.id)
    if "keep_until" in given or _destroys_more(dataset, destroy_after, keeps_derived(detail)):
        blocks.require_no_other_owner_waits(tx, dataset.id)
    if dataset.keep_until and (not keep_until or keep_until < dataset.keep_until):
        message = f"'{dataset.name}' must be kept until {format_time(dataset.keep_until)}."
        raise StrongroomError(Code.ACCESS_REFUSED, message, "That date can only be moved later.")
    for new, old in ((keep_until, dataset.keep_until), (destroy_after, dataset.destroy_after)):
        if new and new != old and new <= tx.now:
            message, hint = f"{format_time(new)} is not in the future.", "Give a later time."
            raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
    if keep_until and destroy_after and destroy_after < keep_until:
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            f"'{dataset.name}' cannot be kept until {format_time(keep_until)} and destroyed at "
            f"{format_time(destroy_after)}.",
            "Give a later --destroy-after, or --destroy-after never.",
        )
    return {"keep_until": keep_until, "destroy_after": destroy_after}


def _destroys_more(dataset: Dataset, destroy_after: datetime | None, keep_derived: bool) -> bool:
    if not destroy_after:
        return False
    sooner = not dataset.destroy_after or destroy_after < dataset.destroy_after
    return bool(sooner or (dataset.keep_derived and not keep_derived))


def due(tx: Transaction) -> Dataset | None:
    """One dataset whose destruction is due, if there is any."""
    for dataset in tx.where(Dataset, has_end_date=True):
        is_reprieved = (hold := tx.find(Hold, dataset.id)) and hold.restored > tx.now - REPRIEVE
        if dataset.destroy_after and dataset.destroy_after <= tx.now and not is_reprieved:
            return dataset
    return None


def results_due_before(tx: Transaction) -> datetime | None:
    """Under `result_days`, the content of runs that ended before this time is deleted."""
    if not (days := tx.settings.result_days) or tx.find(Hold, OPERATOR):
        return None
    return tx.now - timedelta(days=days)


def collect_results(tx: Transaction, runs: Iterable[Run]) -> list[Run]:
    """Marks as deleted the content of those runs that are old enough and not under retention."""
    before, collected = results_due_before(tx), []
    for run in runs:
        cohort = tx.find(Cohort, run.cohort) or Cohort(run.cohort)
        is_kept = any(blocks.is_retained(tx, dataset_id) for dataset_id in cohort.datasets)
        if before and run.ended and run.ended < before and not is_kept:
            tx.put(
                cohort.replace(collected_until=max(cohort.collected_until or run.ended, run.ended))
            )
            collected.append(run)
    if collected:
        ids = [run.id for run in collected]
        tx.log("results.collected", runs=ids, result_days=tx.settings.result_days)
    return collected


def format_time(time: datetime) -> str:
    return f"{time:%Y-%m-%dT%H:%M:%SZ}"


def _format_timestamp(time: Timestamp) -> str:
    if not 0 <= time.seconds < LAST_SECOND:
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            "A date is out of range.",
            "Give a date from 1970 to the year 6000.",
        )
    return format_time(datetime.fromtimestamp(time.seconds, UTC))

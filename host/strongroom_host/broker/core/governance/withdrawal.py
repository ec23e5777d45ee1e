"""Withdrawing one version of a dataset. The version is closed permanently, but nothing is erased.

1. Later appends that contain any of its files are withdrawn too. The owners must agree to that.
2. Whatever runs made from it is closed too, unless the owners choose to keep it. They can change
   that choice later.
3. Nobody can read the version again, so withdrawing obeys the same quorum and retention as
   destroying.
"""

from collections.abc import Iterator
from contextlib import suppress

from strongroom_attestation.policy.question import Input
from strongroom_host.broker.core.catalog import blocks, datasets, identities, proposals, withdrawals
from strongroom_host.broker.core.catalog.proposals import Detail
from strongroom_host.broker.core.governance import retention
from strongroom_host.broker.core.governance.stop_button import Stopped
from strongroom_host.broker.core.policy.policies import Governance
from strongroom_host.broker.core.records.catalog import Dataset, DatasetVersion, Withdrawal
from strongroom_host.broker.core.records.governance import Proposal
from strongroom_host.broker.core.records.runs import Run
from strongroom_host.broker.core.runs import lineage, run_records
from strongroom_host.broker.core.transaction import Transaction, lost
from strongroom_proto import limits
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import lifecycle_pb2 as pb

MAX_WITHDRAWALS = 1000  # per dataset

_AT_ONCE = 200  # how many versions are loaded together

Response = pb.WithdrawDatasetVersionResponse


class _DryRun(Exception):
    """Undoes what a dry run did."""


def withdraw_version(
    tx: Transaction, request: pb.WithdrawDatasetVersionRequest
) -> tuple[Response, Stopped]:
    identities.require_live(tx, tx.actor.id)
    name, pinned, _ = request.dataset.partition("@")
    dataset = datasets.owned(tx, name)
    if not pinned:
        hint = f"Write it like {name}@2. See `strongroom dataset show {name}`."
        raise StrongroomError(Code.INVALID_ARGUMENT, "Say which version to withdraw.", hint)
    number = datasets.look_up(tx, request.dataset).version
    wanted = _checked(tx, dataset, number, request.keep_derived)
    if not request.with_appends:
        _require_agreed(tx, wanted, number)
    response = Response(first=number, last=wanted.last)
    if _is_in_force(tx, wanted):
        response.latest = withdrawals.newest_unwithdrawn(tx, dataset)
        return response, {}
    if datasets.quorum_of(tx, dataset.id) == 1 and not request.dry_run:
        _withdraw(tx, wanted)
        response.latest = withdrawals.newest_unwithdrawn(tx, dataset)
        response.stopped_runs.extend(stopped := stop_runs(tx, dataset.id))
        return response, stopped
    with suppress(_DryRun), tx.attempt():
        tx.put(wanted)
        response.latest = withdrawals.newest_unwithdrawn(tx, dataset)
        response.stopped_runs.extend(_runs_to_stop(tx, dataset.id))
        raise _DryRun
    if not request.dry_run:
        detail = {"version": number, "last": wanted.last, "keep_derived": wanted.keep_derived}
        response.proposal = proposals.propose(tx, dataset.id, proposals.WITHDRAWAL, detail)
    return response, {}


def describe(detail: Detail) -> str:
    first, last = detail["version"], detail["last"]
    more = f", with the appends up to version {last} that hold its files," * (last > first)
    fate = "stays usable" if detail["keep_derived"] else "is closed too"
    return f"Withdraw version {first}{more} for good. What runs made from it {fate}."


def plan(tx: Transaction, proposal: Proposal, before: Governance) -> Governance:
    _proposed(tx, proposal)
    return before


def apply(tx: Transaction, proposal: Proposal) -> None:
    _withdraw(tx, _proposed(tx, proposal), proposal=proposal.id)


def stop_runs(tx: Transaction, dataset_id: str) -> Stopped:
    """Ends the runs that use, or wait to use, anything that this dataset's withdrawals closed."""
    for run_id, refusal in (stopped := _runs_to_stop(tx, dataset_id)).items():
        run_records.fail(tx, run_id, refusal)
    return stopped


def _runs_to_stop(tx: Transaction, dataset_id: str) -> Stopped:
    found: Stopped = {}
    for run in tx.every(Run) if tx.count(Withdrawal, dataset_id=dataset_id) else ():
        if dataset_id in run.datasets:
            inputs = [*run_records.inputs_of(tx, run).values()]
            binding_datasets = (
                run.release.inputs if run.release else lineage.with_ancestors(tx, inputs)
            )
            try:
                withdrawals.require_none_withdrawn(tx, binding_datasets, run.created)
            except StrongroomError as refusal:
                found[run.id] = refusal
    return found


def _proposed(tx: Transaction, proposal: Proposal) -> Withdrawal:
    dataset, detail = tx.get(Dataset, proposal.dataset_id), proposal.detail
    wanted = _checked(tx, dataset, detail["version"], detail["keep_derived"])
    _require_agreed(tx, wanted, detail["last"])
    return wanted


def _checked(tx: Transaction, dataset: Dataset, number: int, keep_derived: bool) -> Withdrawal:
    """The withdrawal to record. Raises if the version cannot be withdrawn."""
    blocks.require_intact(tx, dataset.id)
    blocks.require_no_other_owner_waits(tx, dataset.id)
    earlier = tx.find(Withdrawal, dataset.id, number)
    closes_more = not earlier or (earlier.keep_derived and not keep_derived)
    if closes_more and dataset.keep_until and tx.now < dataset.keep_until:
        raise StrongroomError(
            Code.ACCESS_REFUSED,
            f"Every version of '{dataset.name}' must be kept until "
            f"{retention.format_time(dataset.keep_until)}, and nobody can read one that is "
            "withdrawn.",
            "Add a corrected version, and grant only that with `strongroom grant --version`.",
        )
    count = tx.count(Withdrawal, dataset_id=dataset.id) + (not earlier)
    limits.check_at_most(count, MAX_WITHDRAWALS, "The number of withdrawals from one dataset", "")
    version = datasets.exact(tx, Input(dataset.id, dataset.name, number))
    last = earlier.last if earlier else _last_with_files_of(tx, dataset, version)
    return Withdrawal(dataset.id, number, last, keep_derived, version.created, tx.now)


def _require_agreed(tx: Transaction, wanted: Withdrawal, agreed: int) -> None:
    """Raises if the withdrawal goes past `agreed`, the last version that owners accept losing."""
    dataset = tx.get(Dataset, wanted.dataset_id)
    if withdrawals.newest_unwithdrawn(tx, dataset, wanted.last) > agreed:
        raise StrongroomError(
            Code.CONFLICT,
            f"Appends up to {dataset.name}@{wanted.last} hold files of version {wanted.number}.",
            "Give --with-appends to withdraw them too. To keep what they added, first replace "
            "the bad files in a new version, with `dataset add --append --replace PATH`.",
        )


def _is_in_force(tx: Transaction, wanted: Withdrawal) -> bool:
    earlier = tx.find(Withdrawal, *wanted.key)
    return bool(earlier and earlier.keep_derived == wanted.keep_derived)


def _withdraw(tx: Transaction, wanted: Withdrawal, **logged: str) -> None:
    """The calling code must have checked that enough owners agree."""
    if not _is_in_force(tx, wanted):
        tx.put(wanted)
    facts = {"version": wanted.number, "last": wanted.last, "keep_derived": wanted.keep_derived}
    tx.log("version.withdrawn", dataset=wanted.dataset_id, **facts, **logged)


def _last_with_files_of(tx: Transaction, dataset: Dataset, version: DatasetVersion) -> int:
    """The last version that contains any segment added by `version`.

    An append extends the newest version that is not withdrawn. So each version in between either
    contains such a segment too, or is already withdrawn.
    """
    which = Input(dataset.id, dataset.name, version.after)
    start = datasets.exact(tx, which).segment_count if version.after else 0
    end, left = version.segment_count, {version.number: version.segment_count - start}
    for later in _versions_after(tx, dataset, version.number):
        gone = sum(max(min(last + 1, end) - max(first, start), 0) for first, last in later.replaced)
        if left.get(later.after, 0) > gone:
            left[later.number] = left[later.after] - gone
        elif not withdrawals.of(tx, dataset.id, later.number):
            break
    return max(left)


def _versions_after(tx: Transaction, dataset: Dataset, number: int) -> Iterator[DatasetVersion]:
    later = range(number + 1, datasets.latest_number(dataset) + 1)
    for start in range(0, len(later), _AT_ONCE):
        keys = [(dataset.id, number) for number in later[start : start + _AT_ONCE]]
        if len(found := tx.recall_all(DatasetVersion, keys)) < len(keys):
            raise lost(f"the record of a version of '{dataset.name}'")
        yield from found

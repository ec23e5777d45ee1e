"""Outputs are stored as dataset versions, which stay under the policies of all their sources."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from strongroom_attestation.policy.question import Input, Question, Verdict, bound_by
from strongroom_attestation.policy.request import Action
from strongroom_host.broker.core.catalog import (
    blocks,
    dataset_versions,
    datasets,
    layers,
    pseudonyms,
    quotas,
    withdrawals,
)
from strongroom_host.broker.core.policy import decisions
from strongroom_host.broker.core.records.catalog import Dataset, DatasetVersion, Segment
from strongroom_host.broker.core.records.runs import Derived, Run
from strongroom_host.broker.core.runs import run_records
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError
from strongroom_wire.age.keys import Recipient

Written = Mapping[str, Sequence[Segment]]  # by output name. A single file has an empty path


def target(tx: Transaction, name: str) -> Input:
    try:
        dataset = datasets.named_unambiguously(tx, name)
    except StrongroomError as error:
        if error.code != Code.NOT_FOUND:
            raise
        hint = (
            "An output must name an existing dataset, with no version. An owner can make one "
            "with `strongroom dataset create`."
        )
        raise StrongroomError(error.code, error.message, hint) from None
    blocks.require_intact(tx, dataset.id)
    pseudonyms.require_writable(tx, dataset)
    return Input(dataset.id, dataset.name, 0)


def recipients(tx: Transaction, targets: Mapping[str, Input]) -> dict[str, Recipient]:
    """New recipients for the outputs.

    Their private keys are thrown away, because a version is read with each file's own key.

    If the target dataset's key could open an output, an owner with the stored file could upload it
    as a new version, which no ancestor's policy would bind.
    """
    return {
        name: datasets.another_key(tx.get(Dataset, target.dataset_id)).recipient()
        for name, target in targets.items()
    }


def require_permitted(
    tx: Transaction, run: Question, targets: Mapping[str, Input]
) -> list[Verdict]:
    run = replace(run, approved=False)
    verdicts = decisions.decide(tx, replace(run, action=Action.DERIVE))
    numbers = {target.dataset_id: run.run_numbers[target.dataset_id] for target in targets.values()}
    writing = replace(run, action=Action.WRITE, inputs=[*targets.values()], run_numbers=numbers)
    verdicts += decisions.decide(tx, writing)
    return decisions.raise_if_refused(tx, verdicts)


def require_current(
    tx: Transaction, run: Question, targets: Mapping[str, Input], written: Written
) -> None:
    """A run that writes to a dataset it read must have read the latest version.

    Otherwise an update would be lost.
    """
    for target in (targets[name] for name in written):
        blocks.require_intact(tx, target.dataset_id)
        pseudonyms.require_writable(tx, tx.get(Dataset, target.dataset_id))
        read = {
            dataset.version
            for dataset in run.inputs
            if dataset.dataset_id == target.dataset_id and not dataset.derived
        }
        latest = withdrawals.newest_unwithdrawn(tx, tx.get(Dataset, target.dataset_id))
        if stale := read - {latest}:
            message = (
                f"'{target.dataset}' is at version {latest}, and the run read version {max(stale)}."
            )
            hint = "Run it again, on the latest version. For a session, open another."
            raise StrongroomError(Code.CONFLICT, message, hint)


def require_room(room: int | None, targets: Mapping[str, Input], written: Written) -> None:
    """Raises if the outputs do not fit the quota.

    Before anything is written, checks for the smallest possible outputs. The message has no sizes,
    which could leak data.
    """
    needed = sum(map(_charge, written.values())) or quotas.LEAST_OUTPUT * len(targets)
    if room is not None and needed > room:
        message = "The caller's storage quota has no room for the run's outputs."
        raise StrongroomError(Code.QUOTA_EXCEEDED, message)


def keep(
    tx: Transaction,
    run: Run,
    targets: Mapping[str, Input],
    written: Written,
    verdicts: list[Verdict],
) -> None:
    sources = bound_by([], run_records.release_facts(run).inputs)
    versions: dict[str, tuple[str, int]] = {}
    for name, files in written.items():
        dataset = tx.get(Dataset, targets[name].dataset_id)
        number = datasets.latest_number(dataset) + 1
        segments = [
            replace(file, path=file.path or name, version=number, alias=f"{place:04}")
            for place, file in enumerate(files)
        ]
        version = DatasetVersion(
            dataset_id=dataset.id,
            number=number,
            first=number,
            folder=bool(files[0].path),
            file_count=len(files),
            appended_files=len(files),
            segment_count=len(files),
            size=sum(file.size for file in files),
            digest=layers.digest_of(segments),
            created=tx.now,
            run_id=run.id,
            cohort=run.cohort,
            ancestors={source.dataset_id: source.version for source in sources},
            several=pseudonyms.versions_to_keep(tx, sources),
        )
        dataset_versions.add(tx, version, segments)
        quotas.charge(tx, dataset.id, written=_charge(files))
        note_derived(tx, version, run.caller_id, _charge(files))
        versions[name] = dataset.id, number
    tx.update(run, written=dict(versions.values()))
    tx.log("outputs.written", run=run.id, versions=versions, **decisions.for_the_log(tx, verdicts))


def note_derived(tx: Transaction, version: DatasetVersion, payer: str, charge: int) -> Derived:
    key, number = (version.dataset_id, version.cohort), version.number
    derived = tx.find(Derived, *key) or Derived(*key)
    ranges = [*derived.numbers]
    first = ranges.pop()[0] if ranges and ranges[-1][1] + 1 == number else number
    charges = derived.charges | {payer: derived.charges.get(payer, 0) + charge}
    return tx.put(derived.replace(numbers=(*ranges, (first, number)), charges=charges))


def _charge(files: Sequence[Segment]) -> int:
    return quotas.of_an_output(sum(file.stored for file in files))

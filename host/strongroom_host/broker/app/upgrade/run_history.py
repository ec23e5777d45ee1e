"""The records of runs, sessions and versions, from the old tables. There can be millions."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any

import msgspec

from strongroom_attestation.log import fold
from strongroom_attestation.mandate import sha256
from strongroom_attestation.policy.question import Input, Question
from strongroom_attestation.policy.request import Action, EnclaveFacts, MachineFacts
from strongroom_host.broker.app.upgrade.reading import OldTables, Row
from strongroom_host.broker.core.catalog import datasets, layers, quotas
from strongroom_host.broker.core.records.catalog import Dataset, DatasetVersion
from strongroom_host.broker.core.records.runs import (
    Approval,
    Cohort,
    KeptResult,
    Run,
    SessionRecord,
    Tally,
)
from strongroom_host.broker.core.runs import alerts, idempotency, outputs, run_records
from strongroom_host.broker.core.runs.release import DIAGNOSTICS, FAILURE, RESULT
from strongroom_host.broker.core.transaction import Transaction
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_host.broker.store.columns import stored_time
from strongroom_host.broker.store.database import Rows, batches, placeholders
from strongroom_host.gateway import scanning
from strongroom_proto.v1.run_pb2 import RUN_STATE_SUCCEEDED

_PARTS = "SELECT run_id, part, format, size FROM run_parts WHERE run_id IN ({})"
_CALLS = (
    "SELECT run_id, count(*), count(wrapped_reply), count(bytes_out), coalesce(sum(bytes_out), 0) "
    "FROM run_calls WHERE run_id IN ({}) GROUP BY run_id"
)


def steps(old: OldTables) -> Iterator[Callable[..., None]]:
    """Each is one transaction, of a size that fits in memory."""
    every = [seq for (seq,) in old.link.rows("SELECT seq FROM old_runs ORDER BY seq")]
    for numbers in batches(every):
        yield partial(_runs, numbers=numbers)
    for dataset in old.rows("datasets"):
        yield partial(_versions, dataset_id=dataset.id)
    yield _sessions
    yield _open_receipts


def _runs(tx: StoreTransaction, old: OldTables, numbers: list[int]) -> None:
    rows = old.rows("old_runs", seq=numbers)
    ids = [row.id for row in rows]
    inputs = old.by("run_id", "run_inputs", run_id=ids)
    bound = old.by("run_id", "old_run_datasets", run_id=ids)
    erased = old.by("run_id", "erased_runs", run_id=ids)
    approvals = old.by("run_id", "approvals", run_id=ids)
    written = old.by("run_id", "dataset_versions", run_id=ids)
    children = old.by("parent_id", "old_runs", parent_id=ids)
    created = {entry["run"]: entry for entry in old.entries(receipt=ids, kind=["run.created"])}
    parts = {(run_id, part): rest for run_id, part, *rest in _of_runs(tx, _PARTS, ids)}
    calls = {run_id: [*map(int, rest)] for run_id, *rest in _of_runs(tx, _CALLS, ids)}
    for row in rows:
        first, asked, result = created[row.id], approvals[row.id], None
        requests, replies, sent, size = calls.get(row.id, (0, 0, 0, 0))
        if kept := parts.get((row.id, RESULT)):
            detected = row.release.get("result_detected", [scanning.UNSCANNED])
            form, length = kept
            result = KeptResult(form, length, tuple(row.release["result_fits"]), tuple(detected))
        approved = [
            approval.action
            for approval in asked
            if approval.approved and approval.action != Action.CALL
        ]
        run = Run(
            id=row.id,
            seq=first["index"],
            caller_id=row.caller_id,
            agent_id=first["agent"],
            mrenclave=row.mrenclave,
            broker=row.broker or "",
            created=row.created,
            inputs={linked.name: (linked.dataset_id, linked.version) for linked in inputs[row.id]},
            datasets=tuple(linked.dataset_id for linked in bound[row.id]),
            outputs=first.get("outputs", {}),
            parents=tuple(parent["run"] for parent in first.get("parents", ())),
            session_id=row.session_id or "",
            idempotency=(row.idempotency_key, row.spec) if row.idempotency_key else None,
            state=row.state,
            worker=row.worker or {},
            asked=_question(asked[0].facts, row.created) if asked and not row.release else None,
            approved=tuple(approved),
            release=_question(row.release, row.created) if row.release else None,
            tally=Tally(sent, size),
            kept_requests=requests,
            kept_replies=replies,
            alerts={words: words for words in row.alerts or ()},
            children=tuple(child.id for child in children[row.id]),
            written={linked.dataset_id: linked.number for linked in written[row.id]},
            result=result,
            has_failure=(row.id, FAILURE) in parts,
            error=row.error,
            ended=row.ended,
        )
        left_something = run.release or erased[row.id] or (row.id, DIAGNOSTICS) in parts
        binding = run.datasets if left_something else ()
        erased_by = erased[row.id][0].dataset_id if erased[row.id] else ""
        _keep_run(tx, run.replace(cohort=_cohort_of(tx, run, binding, erased_by, row.collected)))
        _replace_keys_of_targets(tx, run)
        for each in asked:
            approval = Approval(
                each.id, each.seq, run.id, each.action, each.commitment, each.expires, each.approved
            )
            (tx.put if each.approved is None and run.unfinished else tx.archive)(approval)


def _replace_keys_of_targets(tx: Transaction, run: Run) -> None:
    """Outputs were sealed to their target's key, so its owner could upload one as a fresh version.

    Refusing the files that the broker holds would miss those that it has erased, or never kept.
    """
    for dataset_id in run.outputs.values():
        if not ((target := tx.get(Dataset, dataset_id)).destroyed or target.key_nonce):
            datasets.replace_key(tx, target)


def _of_runs(tx: StoreTransaction, query: str, run_ids: list[str]) -> Rows:
    return tx.rows(query.format(placeholders(run_ids)), *run_ids)


def _keep_run(tx: Transaction, run: Run) -> None:
    if run.created > tx.now - idempotency.RECENT:
        idempotency.claim(tx, run)
    if run.unfinished:
        tx.put(run)
    else:
        idempotency.settle(tx, tx.archive(run))
    if run.state == RUN_STATE_SUCCEEDED:
        alerts.remember(tx, run)


def _cohort_of(
    tx: Transaction, run: Run, binding: tuple[str, ...], erased_by: str, collected: datetime | None
) -> str:
    bound = [tx.get(Dataset, dataset_id) for dataset_id in binding]
    destroyed = tuple(
        dataset.id for dataset in bound if dataset.destroyed and dataset.destroyed < run.created
    )
    cohort = _like(tx, Cohort("", binding, destroyed, 0, erased_by), bool(collected))
    until = max(cohort.collected_until or run.ended, run.ended) if collected and run.ended else None
    return tx.put(cohort.replace(runs=cohort.runs + 1, collected_until=until)).id


def _like(tx: Transaction, cohort: Cohort, apart: object) -> Cohort:
    """The cohort that has the same datasets and the same fate."""
    fate = cohort.datasets, cohort.destroyed_before, cohort.erased_by, apart
    cohort_id = sha256(repr(fate))[:32]
    return tx.find(Cohort, cohort_id) or cohort.replace(id=cohort_id)


def _question(kept: Mapping[str, Any], time: datetime) -> Question:
    machine = kept["machine"] and msgspec.convert(kept["machine"], MachineFacts)
    return Question(
        action=Action.RUN,
        principal=kept["caller"],
        caller=kept["caller"],
        inputs=[Input(**dataset) for dataset in kept["inputs"]],
        enclave=EnclaveFacts(**kept["enclave"]),
        machine=machine,
        run_numbers=kept["run_numbers"],
        time=time,
        counts=kept["counts"],
        run_approved=kept.get("run_approved", ()),
        parents=[_question(parent, time) for parent in kept["parents"]],
    )


def _versions(tx: StoreTransaction, old: OldTables, dataset_id: str) -> None:
    ancestors, before = old.by("version", "ancestors", dataset_id=[dataset_id]), None
    for row in old.rows("dataset_versions", dataset_id=[dataset_id]):
        before = before if row.first < row.number else None
        is_gone = row.erased or tx.get(Dataset, dataset_id).destroyed
        added = row.size - (before.size if before else 0)
        own = [] if is_gone else old.segments(dataset_id, row.number, added)
        version = DatasetVersion(
            dataset_id=dataset_id,
            number=row.number,
            first=row.first,
            folder=row.folder,
            file_count=row.file_count,
            appended_files=len({segment.path for segment in own})
            + (before.appended_files if before else 0),
            segment_count=len(own) + (before.segment_count if before else 0),
            size=row.size,
            digest=layers.digest_of(own, before.digest if before else ""),
            created=row.created,
            uploader_id="" if row.run_id else _uploader_of(tx, row),
            run_id=row.run_id or "",
            ancestors={
                ancestor.ancestor_id: ancestor.ancestor_version
                for ancestor in ancestors[row.number]
            },
        )
        if row.run_id:
            cohort = _like(tx, Cohort("", tuple(version.ancestors)), ("written", row.erased))
            version = version.replace(cohort=tx.put(cohort).id)
            ((payer,),) = tx.rows("SELECT caller_id FROM old_runs WHERE id = ?", row.run_id)
            charge = quotas.of_an_output(sum(segment.stored for segment in own))
            derived = outputs.note_derived(tx, version, payer, charge)
            tx.update(derived, erased=row.erased)
        tx.update(tx.get(Dataset, dataset_id), latest=(before := tx.archive(version)))


def _uploader_of(tx: StoreTransaction, version: Row) -> str:
    """It is in the entry of the same transaction, and so of the same time."""
    query = "SELECT entry FROM log WHERE kind = 'dataset.added' AND time = ?"
    for (text,) in tx.rows(query, stored_time(version.created)):
        entry = json.loads(text)
        if entry["dataset"] == version.dataset_id and entry["version"] == version.number:
            return str(entry["actor"])
    return ""


def _sessions(tx: StoreTransaction, old: OldTables) -> None:
    for row in old.rows("old_sessions"):
        inputs = {}
        for name, reference in row.inputs.items():
            dataset, _, version = reference.partition("@")
            inputs[name] = Input("", dataset, int(version))
        held = {
            name: replace(given, dataset_id=found.id)
            for name, given in inputs.items()
            if (found := tx.find_by(Dataset, name=given.dataset))
        }
        facts = row.caller_id, row.mrenclave, row.broker or "", inputs, tuple(held.values())
        session = SessionRecord(
            row.id, row.seq, *facts, row.created, row.expires, row.error, row.ended
        )
        (tx.archive if row.ended else tx.put)(session)


def _open_receipts(tx: StoreTransaction, old: OldTables) -> None:
    """Those of unfinished runs, which are about to be ended."""
    family = [run.id for run in tx.every(Run)]
    for run_id in family:  # it grows
        family += [child for child in run_records.get(tx, run_id).children if child not in family]
    entries = (entry for batch in batches(family) for entry in old.entries(receipt=batch))
    for entry in sorted(entries, key=lambda entry: entry["index"]):
        fold.follow_receipt(tx, entry)

"""Removes the last bytes of what the core has closed: destroyed datasets, and old results.

Each step is short, so that other work goes on, and can be repeated, so that a crash loses none.
"""

import asyncio
from collections.abc import Collection, Sequence

from sqlalchemy import select

from strongroom_host.broker.core.governance import destruction, retention
from strongroom_host.broker.core.records.runs import Erasure, Run
from strongroom_host.broker.core.runs import run_records
from strongroom_host.broker.core.runs.release import SALTS
from strongroom_host.broker.core.transaction import BROKER, Transaction
from strongroom_host.broker.data import unused_blobs
from strongroom_host.broker.execution.runner import Runner
from strongroom_host.broker.store import tables
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_host.broker.store.journal import Untrusted
from strongroom_host.broker.store.store import Store
from strongroom_proto.errors import Code, StrongroomError

_RUN, _SEGMENT, _CONTENT = tables.runs.c, tables.segments.c, tables.run_contents.c
_RUNS_AT_ONCE = 25  # a run may have left many MiB


async def finish(store: Store, runner: Runner, pending: Sequence[Erasure]) -> None:
    stopped = await store.consult(BROKER, _ended_among, [*runner.active], pending)
    ending = [runner.active[run_id].ended for run_id in stopped if run_id in runner.active]
    for run_id in stopped:
        runner.stop(run_id, StrongroomError(Code.DESTROYED, "A dataset was destroyed."))
    for ended in ending:
        await ended.wait()
    for erasure in pending:
        doomed = [_SEGMENT.dataset_id == erasure.id] + [
            (_SEGMENT.dataset_id == holder_id) & _SEGMENT.version.between(first, last)
            for holder_id, ranges in erasure.versions
            for first, last in ranges
        ]
        for which in doomed:
            await unused_blobs.discard_segments(store, which)
        for cohort in erasure.cohorts:
            await _delete_contents_of(store, cohort)
    await unused_blobs.drop_discarded(store)
    await asyncio.to_thread(store.database.scrub)
    await store.transact(BROKER, destruction.finish, pending)


def collect_old_results(tx: StoreTransaction, after: int) -> int | None:
    """Goes on from the run with that `seq`. Says where it stopped, or None at the end."""
    if not (before := retention.results_due_before(tx)):
        return None
    query = select(_RUN.seq, _RUN.id, _RUN.created).where(~_RUN.collected, _RUN.seq > after)
    rows = tx.connection.execute(query.order_by(_RUN.seq).limit(_RUNS_AT_ONCE)).all()
    old = [row for row in rows if row.created < before]
    due = retention.collect_results(tx, _sound_runs(tx, [row.id for row in old]))
    if due:
        # `dataset get` needs a run's salts, to tie what it wrote to its receipt.
        writers, owners = [run.id for run in due if run.written], [run.id for run in due]
        cited = (_CONTENT.name == SALTS) & _CONTENT.owner.in_(writers)
        tx.execute(tables.run_contents.delete().where(_CONTENT.owner.in_(owners), ~cited))
        marking = tables.runs.update().where(_RUN.seq.in_([run.seq for run in due]))
        tx.execute(marking.values(collected=True))
    return old[-1].seq if old else None


def _sound_runs(tx: StoreTransaction, run_ids: Sequence[str]) -> list[Run]:
    """Nobody can read what a run with a damaged record left, and it must not hold up the rest."""
    try:
        return tx.recall_all(Run, [(run_id,) for run_id in run_ids])
    except Untrusted:
        singly = run_ids if len(run_ids) > 1 else ()
        return [run for run_id in singly for run in _sound_runs(tx, [run_id])]


def _ended_among(tx: Transaction, run_ids: Collection[str], pending: Sequence[Erasure]) -> set[str]:
    """Erased or retained alike. A later run, on a version that was kept, goes on."""
    return {
        run.id
        for run in (run_records.get(tx, run_id) for run_id in run_ids)
        if not run.unfinished and any(erasure.id in run.datasets for erasure in pending)
    }


async def _delete_contents_of(store: Store, cohort: str) -> None:
    def runs(tx: StoreTransaction) -> Sequence[str]:
        return tx.connection.scalars(select(_RUN.id).filter_by(cohort=cohort)).all()

    def delete(tx: StoreTransaction, run_ids: Sequence[str]) -> None:
        erased = {*run_ids} - {run.id for run in _sound_runs(tx, run_ids) if run.cohort != cohort}
        tx.execute(tables.run_contents.delete().where(_CONTENT.owner.in_(erased)))

    every = await store.consult(BROKER, runs)
    for start in range(0, len(every), _RUNS_AT_ONCE):
        await store.transact(BROKER, delete, every[start : start + _RUNS_AT_ONCE])

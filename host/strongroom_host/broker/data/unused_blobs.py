"""Deletes blobs that nothing names: those of failed uploads, and of destroyed datasets.

Two datasets can hold the same age file. So a blob is discarded in a transaction that finds no
version naming it, and a version commits in a transaction that finds its blobs.

No transaction can wait for a bucket. There the first leaves a note that the blob is dropped, and
the second looks for one. The note outlasts any upload or deletion that is under way.
"""

import asyncio
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import TypeVar

from sqlalchemy import ColumnElement, bindparam, select

from strongroom_host.blobs import Blobs
from strongroom_host.broker.core.records.catalog import Abandoned, Segment
from strongroom_host.broker.core.transaction import BROKER, Actor
from strongroom_host.broker.store import tables
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_host.broker.store.database import batches
from strongroom_host.broker.store.store import Store
from strongroom_proto.errors import Code, StrongroomError

_T = TypeVar("_T")
_DROPPED, NOTED_FOR = tables.dropped_blobs.c.sha256, timedelta(days=2)
_SEGMENT, _SEGMENTS_AT_ONCE = tables.segments.c, 500
_PURGED_AT_ONCE = 5000  # blobs. Flushing their folder costs more the larger that is


async def claim(
    store: Store, actor: Actor, added: Sequence[Segment], record: Callable[[StoreTransaction], _T]
) -> _T:
    """`record` names blobs that have just been adopted. If it fails, they go."""

    def checked(tx: StoreTransaction) -> _T:
        outcome = record(tx)
        require_stored(tx, store.datasets, added)
        return outcome

    digests = [segment.blob for segment in added]
    try:
        outcome = await store.transact(actor, checked)
    except StrongroomError as error:
        # In a cluster, a note would stop the same files from being sent again. But nothing can be
        # sent again to a dataset that is destroyed.
        if not store.datasets.in_a_bucket or error.code == Code.DESTROYED:
            with suppress(StrongroomError):  # the store is failing, and `collect` will see to them
                await drop(store, digests)
        raise
    with suppress(StrongroomError, OSError):  # the record stands, and `collect` will settle them
        await asyncio.to_thread(store.datasets.settle, digests)
    return outcome


def require_stored(tx: StoreTransaction, blobs: Blobs, added: Sequence[Segment]) -> None:
    digests = [segment.blob for segment in added]
    if blobs.in_a_bucket:
        noted = (
            select(tables.dropped_blobs).where(_DROPPED.in_(batch)) for batch in batches(digests)
        )
        if any(map(tx.connection.scalar, noted)):
            message = (
                "An identical age file was deleted in the last two days, and its erasure may be "
                "pending."
            )
            raise StrongroomError(
                Code.CONFLICT, message, "Seal the data again, and upload the new file."
            )
    elif not all(map(blobs.has, digests)):
        message = "A file was deleted before its version could be recorded."
        raise StrongroomError(Code.CONFLICT, message, "Send it again.")


async def collect(store: Store, abandoned_before: float) -> None:
    """Settles each unclaimed blob that a version now names, or that has waited too long."""
    blobs = store.datasets
    waiting = await asyncio.to_thread(blobs.unclaimed)
    for batch in batches([*waiting]):
        named = await store.consult(BROKER, _named, batch)
        abandoned = [
            digest for digest in batch if digest not in named and waiting[digest] < abandoned_before
        ]
        await drop(store, abandoned)
        await asyncio.to_thread(blobs.settle, named)


async def drop_discarded(store: Store) -> None:
    """What uploads and erasures have let go of. Each row stays until its blob has gone."""
    table = tables.discarded_blobs

    def some(tx: StoreTransaction) -> Sequence[str]:
        return tx.connection.scalars(select(table).limit(_PURGED_AT_ONCE)).all()

    def forget(tx: StoreTransaction, digests: Sequence[str]) -> None:
        tx.execute(table.delete().where(table.c.sha256.in_(digests)))

    for abandoned in (await store.current()).every(Abandoned):
        await discard_segments(
            store,
            (_SEGMENT.dataset_id == abandoned.dataset_id) & (_SEGMENT.version == abandoned.waiting),
        )
        await store.transact(BROKER, StoreTransaction.drop, abandoned)
    while digests := await store.consult(BROKER, some):
        await drop(store, digests)
        for batch in batches(digests):
            await store.transact(BROKER, forget, batch)


async def discard_segments(store: Store, which: ColumnElement[bool]) -> None:
    """A few at a time. `drop_discarded` then deletes their blobs."""
    key, discarded = tuple(tables.segments.primary_key), tables.discarded_blobs
    # By the whole key. Given a list of keys, SQLite would go through all of the dataset's rows.
    one = tables.segments.delete().where(*(part == bindparam(f"its_{part.name}") for part in key))

    def some(tx: StoreTransaction) -> bool:
        query = select(_SEGMENT.blob, *key).where(which).limit(_SEGMENTS_AT_ONCE)
        if rows := tx.connection.execute(query).all():
            blobs = {row.blob for row in rows}
            tx.execute(discarded.delete().where(discarded.c.sha256.in_(blobs)))
            tx.execute(discarded.insert(), [{"sha256": blob} for blob in blobs])
            tx.execute(
                one, [{f"its_{part.name}": getattr(row, part.name) for part in key} for row in rows]
            )
        return bool(rows)

    while await store.transact(BROKER, some):
        pass


async def drop(store: Store, digests: Sequence[str]) -> None:
    def discard(tx: StoreTransaction, batch: Collection[str]) -> set[str]:
        for digest in (unnamed := set(batch) - _named(tx, batch)):
            store.datasets.discard(digest)
        if store.datasets.in_a_bucket and unnamed:
            stale = tables.dropped_blobs.c.time < tx.now - NOTED_FOR
            tx.execute(tables.dropped_blobs.delete().where(stale | _DROPPED.in_(unnamed)))
            notes = [{"sha256": blob, "time": tx.now} for blob in unnamed]
            tx.execute(tables.dropped_blobs.insert(), notes)
        return unnamed

    discarded = set[str]()
    for batch in batches(digests):
        discarded |= await store.transact(BROKER, discard, batch)
    await asyncio.to_thread(store.datasets.purge, discarded)
    await asyncio.to_thread(store.datasets.settle, digests)


def _named(tx: StoreTransaction, digests: Collection[str]) -> set[str]:
    blob = tables.segments.c.blob
    return set(tx.connection.scalars(select(blob).where(blob.in_(digests))))

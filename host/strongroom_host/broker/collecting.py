"""Deletes blobs that no version names: those of failed uploads, and of destroyed datasets.

Two datasets can hold the same age file. So a blob is discarded in a transaction that finds no
version naming it, and a version commits in a transaction that finds its blobs.
"""

import asyncio
from collections.abc import Collection, Sequence
from contextlib import suppress

from sqlalchemy import select

from strongroom_host.broker import datasets
from strongroom_host.broker.call import BROKER, Actor, Call
from strongroom_host.broker.segments import Segment
from strongroom_host.broker.state import State
from strongroom_host.broker.store.tables import segments
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1.dataset_pb2 import CreateDatasetVersionResponse
from strongroom_wire.age.keys import Identity

_BATCH = 1000


async def commit_upload(
    state: State, actor: Actor, header: datasets.Header, key: Identity, added: list[Segment]
) -> CreateDatasetVersionResponse:
    """`key` is the one that the files were checked with."""

    def commit(call: Call) -> CreateDatasetVersionResponse:
        if datasets.named(call, header.dataset).recipient != key.recipient().encode():
            message = f"'{header.dataset}' was destroyed during the upload, and its name reused."
            raise StrongroomError(Code.DESTROYED, message)
        require_stored(call, added)
        return datasets.commit_version(call, header, added)

    digests = [it.blob for it in added]
    try:
        response = await state.transact(actor, commit)
    except StrongroomError:
        with suppress(StrongroomError):  # the store is failing, and `collect` will see to them
            await drop(state, digests)
        raise
    await asyncio.to_thread(state.datasets.settle, digests)
    return response


def require_stored(call: Call, added: Sequence[Segment]) -> None:
    if not all(call.state.datasets.has(it.blob) for it in added):
        message = "A file was deleted before its version could be recorded."
        raise StrongroomError(Code.CONFLICT, message, "Send it again.")


async def collect(state: State, abandoned_before: float) -> None:
    """Settles each unclaimed blob that a version now names, or that has waited too long."""
    blobs = state.datasets
    waiting = await asyncio.to_thread(blobs.unclaimed)
    for batch in _batches([*waiting]):
        named = await state.transact(BROKER, _named, batch)
        abandoned = [it for it in batch if it not in named and waiting[it] < abandoned_before]
        await drop(state, abandoned)
        await asyncio.to_thread(blobs.settle, named)


async def drop(state: State, digests: Sequence[str]) -> None:
    def discard(call: Call, batch: Collection[str]) -> None:
        for digest in set(batch) - _named(call, batch):
            state.datasets.discard(digest)

    for batch in _batches(digests):
        await state.transact(BROKER, discard, batch)
    await asyncio.to_thread(state.datasets.empty_bin)
    await asyncio.to_thread(state.datasets.settle, digests)


def _named(call: Call, digests: Collection[str]) -> set[str]:
    return set(call.tx.scalars(select(segments.c.blob).where(segments.c.blob.in_(digests))))


def _batches(digests: Sequence[str]) -> list[Sequence[str]]:
    return [digests[at : at + _BATCH] for at in range(0, len(digests), _BATCH)]

"""Follows the log for the changes that drain pools and end sessions.

Nothing's safety rests on this, as every run is decided when it is released to.
"""

import asyncio
from contextlib import suppress
from typing import Any

from strongroom_host.broker.core.catalog import agents
from strongroom_host.broker.core.governance import pool_bounds
from strongroom_host.broker.core.records.installation import Tail
from strongroom_host.broker.core.transaction import BROKER
from strongroom_host.broker.execution.open_sessions import OpenSessions
from strongroom_host.broker.execution.pools import Pools
from strongroom_host.broker.execution.queue import Queue
from strongroom_host.broker.store import log
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_host.broker.store.store import Store
from strongroom_proto.errors import StrongroomError

_TICK = 0.25
_OF_AGENTS = "agent.added", "agent.signed", "agent.suspended", "agent.resumed", "agent.deleted"
_KINDS = (
    *_OF_AGENTS,
    "policy.changed",
    "collateral.stored",
    "dataset.destroyed",
    "version.withdrawn",
    "pool.changed",
)


class Follower:
    def __init__(self, store: Store, queue: Queue, pools: Pools, sessions: OpenSessions) -> None:
        self._store, self._queue, self._pools, self._sessions = store, queue, pools, sessions
        self._next: int | None = None
        self._turn = asyncio.Lock()

    async def follow(self) -> None:
        while True:
            await self.catch_up()
            await asyncio.sleep(_TICK)

    async def catch_up(self) -> None:
        with suppress(StrongroomError):  # the store is failing, and so nothing is released
            async with self._turn:
                await self._catch_up()
        self._pools.tend()
        self._queue.serve()

    async def _catch_up(self) -> None:
        if (await self._store.current()).get(Tail).size == self._next:
            return
        if self._store.witness:  # most looks find nothing to act on, and need no stewards' round
            size, entries, bounds = await asyncio.to_thread(
                self._store.read, BROKER, _since, self._next
            )
            if not entries and bounds is None:
                self._next = size
                return
        self._next, entries, bounds = await self._store.consult(BROKER, _since, self._next)
        changed = {
            entry[name]
            for entry in entries
            for name in ("scope", "dataset", "agent", "mrenclave")
            if name in entry
        }
        for logged in entries:
            if logged["kind"] in _OF_AGENTS:
                self._pools.forget(logged["agent"])
        if entries:
            everything = any(entry["kind"] == "collateral.stored" for entry in entries)
            self._pools.drain(lambda _, scopes: everything or not changed.isdisjoint(scopes))
            await self._sessions.review(changed)
        if bounds is not None:
            self._pools.bound(bounds)


def _since(
    tx: StoreTransaction, start: int | None
) -> tuple[int, list[dict[str, Any]], list[pool_bounds.Bounds] | None]:
    entries = [] if start is None else log.entries_since(tx.rows, start, _KINDS)
    for entry in entries:
        if "agent" not in entry and (version := agents.measured(tx, entry.get("mrenclave", ""))):
            entry["agent"] = version.agent_id
    stale = start is None or any("agent" in logged for logged in entries)
    return tx.tail.size, entries, pool_bounds.every(tx) if stale else None

"""Waiting for an approver, with the run's clock stopped."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from strongroom_host.broker.core.runs import approvals
from strongroom_host.broker.core.transaction import BROKER
from strongroom_host.broker.store.store import Store
from strongroom_proto.errors import Code, StrongroomError

LONGEST = 8 * 3600  # seconds that one run's clock may stand still, in all


class Desk:
    """The authority has the answers. This only wakes those who wait."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: dict[str, asyncio.Event] = {}

    def wake(self, approval_id: str) -> None:
        if answered := self._waiting.get(approval_id):
            answered.set()

    async def wait(self, run_id: str, approval_id: str) -> None:
        """Returns only if it was approved."""
        store, seconds = self._store, self._store.settings.approval_seconds
        answered = self._waiting[approval_id] = asyncio.Event()
        try:
            if await store.consult(BROKER, approvals.answer_to, approval_id) is not None:
                answered.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(answered.wait(), seconds)
        finally:
            del self._waiting[approval_id]
            await store.transact(BROKER, approvals.lapse, run_id, approval_id)
        if not await store.consult(BROKER, approvals.answer_to, approval_id):
            why = (
                "An approver denied it."
                if answered.is_set()
                else f"Nobody approved it within {seconds:g} s."
            )
            raise StrongroomError(Code.APPROVAL_REFUSED, why)


class Clock:
    def __init__(self, limit: asyncio.Timeout) -> None:
        self._limit, self._pauses, self._left, self._since = limit, 0, float(LONGEST), 0.0

    @contextmanager
    def paused(self) -> Iterator[None]:
        now = asyncio.get_running_loop().time
        if not self._pauses:
            self._since = now()
            self._move(self._left)
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self._left = max(self._left - (now() - self._since), 0)
                self._move(-self._left)

    def _move(self, seconds: float) -> None:
        with suppress(RuntimeError):  # the time is up, or the run is over
            self._limit.reschedule((self._limit.when() or 0) + seconds)

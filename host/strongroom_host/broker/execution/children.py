"""A run's calls to other agents, each from the request to the reply.

They run one at a time, beside their parent and in its slot. So a parent never waits for a slot
that only a parent could free.
"""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import ParamSpec, TypeVar

from strongroom_host.broker.core import effects
from strongroom_host.broker.core.runs import delegation, run_records
from strongroom_host.broker.core.runs.cage import Cage
from strongroom_host.broker.core.runs.calls import Attempt, Denial
from strongroom_host.broker.core.runs.plans import Plan
from strongroom_host.broker.core.transaction import Actor
from strongroom_host.broker.execution.active_run import ActiveRun
from strongroom_host.broker.execution.shielding import shielded
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_host.broker.store.store import Store, Work
from strongroom_host.gateway import replies
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1.run_pb2 import FORMAT_JSON

_ABANDONED = Code.CANCELLED, "The run that called it went away."
_P = ParamSpec("_P")
_T = TypeVar("_T")


@dataclass
class Children:
    store: Store
    caller: Actor
    cage: Cage
    parent: ActiveRun
    conduct: Callable[[Actor, Plan, ActiveRun], None]
    _turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def call(
        self, attempt: Attempt, patiently: Callable[[], AbstractAsyncContextManager[None]]
    ) -> bytes:
        """The reply. `patiently` surrounds each wait that the agent may give up."""
        async with patiently():
            await self._turn.acquire()
        child = ActiveRun({self.caller.id}, self.parent)
        try:
            begun = await shielded(self._begin(attempt, child))
            if isinstance(begun, Denial):
                raise begun.raise_if_final()
            async with patiently():
                await child.ended.wait()
        finally:
            child.halt(StrongroomError(*_ABANDONED))
        if result := child.result:
            reply_of = replies.of_json if result.format == FORMAT_JSON else replies.of_bytes
            return reply_of(result.data)
        run = await self.store.consult(self.caller, run_records.describe, begun)
        return replies.of_an_error(run_records.failure(run), True)

    async def _begin(self, attempt: Attempt, child: ActiveRun) -> str | Denial:
        """Must not be cancelled, or a run could be recorded and never begun."""
        plan = None
        try:
            plan = await self.store.transact(
                self.caller, noting(attempt, delegation.begin), self.cage, attempt
            )
        finally:
            child.when_ended = self._turn.release
            if isinstance(plan, Plan):
                self.conduct(self.caller, plan, child)
            else:
                child.end()
        return plan.id if isinstance(plan, Plan) else plan


def noting(attempt: Attempt, work: Work[_P, _T]) -> Work[_P, _T]:
    """Sets `logged` in the transaction itself, as a call can be cancelled meanwhile."""

    def noted(tx: StoreTransaction, /, *arguments: _P.args, **options: _P.kwargs) -> _T:
        outcome = work(tx, *arguments, **options)
        entries = (effect.entry for effect in tx.effects if isinstance(effect, effects.Logged))
        attempt.logged |= any(entry.get("call") == attempt.number for entry in entries)
        return outcome

    return noted

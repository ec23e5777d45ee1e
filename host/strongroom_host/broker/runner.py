"""Carries each run from its record to its end."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any

from strongroom_host.broker import plans, release, runs
from strongroom_host.broker.active import Active
from strongroom_host.broker.call import Actor
from strongroom_host.broker.children import Children
from strongroom_host.broker.enclave import TIME, WORKER_LOST, Enclave
from strongroom_host.broker.gateway import Gateway
from strongroom_host.broker.pauses import Clock, Desk
from strongroom_host.broker.plans import Plan
from strongroom_host.broker.release import Content, Held, Outcome
from strongroom_host.broker.sealing import Drafts
from strongroom_host.broker.state import State
from strongroom_host.broker.workers import Workers
from strongroom_host.gateway import schemas
from strongroom_host.gateway.sender import Senders
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1.run_pb2 import FORMAT_JSON, RunSpec
from strongroom_wire.frames import ProtocolError

log = logging.getLogger("strongroom.broker")

MAX_UNFINISHED = 256
LAUNCH_SECONDS = 120  # the worker may have the image to fetch

DEADLINE = Code.DEADLINE_EXCEEDED, "The run passed its caller's deadline."
_SLOW_LAUNCH = Code.NO_WORKER, f"The worker gave no attested enclave within {LAUNCH_SECONDS} s."


class Runner:
    def __init__(self, state: State, workers: Workers) -> None:
        self._state, self._workers = state, workers
        self.senders, self.desk = Senders(state.settings.gateway_proxy), Desk(state)
        self.active: dict[str, Active] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self, caller: Actor, spec: RunSpec, seconds: float | None) -> str:
        """Must not be cancelled, or a run could be recorded and never begun."""
        room = len(self.active) < MAX_UNFINISHED
        plan = await self._state.transact(caller, plans.create, spec, room)
        if isinstance(plan, str):
            return plan
        self._begin(caller, plan, Active({caller.id}), seconds)
        return plan.id

    def _begin(
        self, caller: Actor, plan: Plan, active: Active, seconds: float | None = None
    ) -> None:
        self.active[plan.id] = active
        task = asyncio.create_task(self._supervise(caller, plan, seconds))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def stop(self, run_id: str, reason: BaseException) -> None:
        if active := self.active.get(run_id):
            active.halt(reason)

    def stop_all_of(self, identity_id: str, reason: StrongroomError) -> None:
        for run_id, active in self.active.items():
            if identity_id in active.parties:
                self.stop(run_id, reason)

    async def close(self) -> None:
        for run_id in self.active:
            self.stop(
                run_id, StrongroomError(Code.INTERRUPTED, "The broker stopped during the run.")
            )
        await asyncio.gather(*self._tasks)
        await self.senders.close()

    async def _supervise(self, caller: Actor, plan: Plan, seconds: float | None) -> None:
        active = self.active[plan.id]
        work = asyncio.create_task(self._conduct(caller, plan, active))
        either: list[asyncio.Future[Any]] = [work, active.stop]
        await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        work.cancel()
        try:
            active.result = await work
        except (Exception, asyncio.CancelledError) as failure:
            error = _explained(failure, active)
            with suppress(StrongroomError):  # the store is failing; the next start will end it
                await self._state.transact(caller, runs.fail, plan.id, error)
        finally:
            del self.active[plan.id]
            active.end()

    async def _conduct(self, caller: Actor, plan: Plan, active: Active) -> Content | None:
        if plan.approval:
            with active.paused():
                await self.desk.wait(plan.id, plan.approval)
        with ExitStack() as staging:
            outcome, drafts = await self._in_an_enclave(caller, plan, active, staging)
            active.clock = None
            if drafts and isinstance(outcome.ending, Content):
                await asyncio.to_thread(drafts.finish)
            return await self._conclude(caller, plan, active, outcome, drafts)

    async def _in_an_enclave(
        self, caller: Actor, plan: Plan, active: Active, staging: ExitStack
    ) -> tuple[Outcome, Drafts | None]:
        state, drafts = self._state, None
        beside = active.parent.worker if active.parent else None
        async with self._workers.launch(plan.version, beside) as (worker, arrival):
            active.worker, claims = worker, worker.claims
            active.parties.add(worker.actor.id)
            if plan.version.simulation_only and claims.backend != "process":
                message = f"This version's base has no Gramine, which {claims.backend} needs."
                raise StrongroomError(Code.UNSUPPORTED, message, "Add the agent again.")
            where = {"worker": worker.actor.name, "backend": claims.backend, "jail": claims.jail}
            await state.transact(caller, runs.update, plan.id, worker=where)
            async with _within(LAUNCH_SECONDS, _SLOW_LAUNCH):
                if not (relay := await arrival):
                    raise StrongroomError(*WORKER_LOST)
                enclave = Enclave(state, relay)
                attested = await enclave.attest(caller, plan, worker.actor.id)
            async with _within(plan.version.timeout, TIME) as limit:
                if failed := await enclave.load():
                    return failed, None
                released = await state.verifying(caller, release.release, plan, attested)
                active.released.set()
                if released.recipients:
                    folder = staging.enter_context(state.datasets.staging())
                    drafts = Drafts(folder, released.recipients, state.settings.output_bytes)
                active.clock = Clock(limit)
                active.gateway = Gateway(
                    *(state, self.senders, self.desk, caller, plan.version.name),
                    *(released.cage, active.paused, enclave.send, active.halt),
                    Children(state, caller, released.cage, active, self._begin),
                )
                return await enclave.run(released, active.gateway, drafts), drafts

    async def _conclude(
        self, caller: Actor, plan: Plan, active: Active, outcome: Outcome, drafts: Drafts | None
    ) -> Content | None:
        fits: dict[str, bool] = {}
        ending = await self._state.transact(caller, release.conclude, plan, outcome, drafts)
        while isinstance(ending, Held) and isinstance(result := outcome.ending, Content):
            for name, schema in ending.schemas.items():
                is_json = result.format == FORMAT_JSON
                fits[name] = is_json and await asyncio.to_thread(schemas.fits, schema, result.data)
            if ending.approval:
                with active.paused():
                    await self.desk.wait(plan.id, ending.approval)
            ending = await self._state.transact(caller, release.deliver, plan, result, drafts, fits)
        return ending if isinstance(ending, Content) else None


@asynccontextmanager
async def _within(seconds: float, otherwise: tuple[Code, str]) -> AsyncIterator[asyncio.Timeout]:
    try:
        async with asyncio.timeout(seconds) as limit:
            yield limit
    except TimeoutError:
        raise StrongroomError(*otherwise) from None


def _explained(failure: BaseException, active: Active) -> StrongroomError:
    if isinstance(failure, asyncio.CancelledError):
        failure = active.stop.result() if active.stop.done() else StrongroomError(*DEADLINE)
    if isinstance(failure, StrongroomError):
        return failure
    if isinstance(failure, ProtocolError):
        return StrongroomError(Code.CHANNEL_BROKEN, f"The enclave's channel broke: {failure}.")
    if isinstance(failure, OSError):
        return StrongroomError(
            Code.STORAGE_FAILED, f"The broker's store failed: {failure.strerror}."
        )
    log.error("A run failed unexpectedly.", exc_info=failure)
    return StrongroomError(Code.INTERNAL, "The broker failed while conducting the run.")

"""Carries each run from its record to its end."""

import asyncio
import io
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeVar

from strongroom_attestation import schemas
from strongroom_attestation.policy.grants import DEFAULT_MAX_RESULT
from strongroom_host.broker import clock, metrics
from strongroom_host.broker.core.runs import idempotency, plans, release, run_records, sessions
from strongroom_host.broker.core.runs.plans import Plan
from strongroom_host.broker.core.runs.release import Content, Outcome, Release, ResultPending
from strongroom_host.broker.core.transaction import Actor
from strongroom_host.broker.data import usage
from strongroom_host.broker.data.output_drafts import Drafts
from strongroom_host.broker.execution import placement
from strongroom_host.broker.execution.active_run import ActiveRun
from strongroom_host.broker.execution.children import Children
from strongroom_host.broker.execution.collateral_supply import with_collateral
from strongroom_host.broker.execution.enclave import Attester, Enclave, within
from strongroom_host.broker.execution.errors import TIME, explained, is_the_brokers
from strongroom_host.broker.execution.gateway import Gateway
from strongroom_host.broker.execution.log_follower import Follower
from strongroom_host.broker.execution.open_sessions import TOO_OLD, OpenSessions, Session
from strongroom_host.broker.execution.pauses import Clock, Desk
from strongroom_host.broker.execution.pools import Pools
from strongroom_host.broker.execution.queue import Queue
from strongroom_host.broker.execution.stream import Stream
from strongroom_host.broker.execution.workers import Use, Workers
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_host.gateway import scanning
from strongroom_host.gateway.sender import Senders
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import run_pb2 as pb
from strongroom_proto.v1.run_pb2 import FORMAT_JSON, RunSpec
from strongroom_wire.age import files as age_files

DEADLINE = Code.DEADLINE_EXCEEDED, "The run passed its caller's deadline."
_QUICK_TO_SCAN = 256  # bytes, for which waking a thread would take longer
_Ending = Content | ResultPending | None
_T = TypeVar("_T")


class Runner:
    def __init__(self, attester: Attester, workers: Workers) -> None:
        self._store, self._keys, self._supply = store, _, _ = attester
        self.pools = Pools(attester, workers)
        self.queue = Queue(attester, workers, self.pools)
        self.sessions = OpenSessions(store, self.queue, self.pools)
        self.follower = Follower(store, self.queue, self.pools, self.sessions)
        self.senders, self.desk = Senders(store.settings.gateway_proxy, clock.now), Desk(store)
        self.active: dict[str, ActiveRun] = {}
        self._starting: set[int] = set()
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(
        self, caller: Actor, spec: RunSpec, seconds: float | None, *, streams: bool = False
    ) -> str:
        """Must not be cancelled, or a run could be recorded and never begun."""
        store, active = self._store, ActiveRun({caller.id})
        opened_with = self.sessions.request_of(caller, spec.session_id)
        commitments = idempotency.commitments(self._keys.commit, spec, opened_with)

        def asked(tx: StoreTransaction) -> plans.RunRequest:
            return plans.RunRequest(
                spec, commitments, usage.room(tx) if spec.outputs else None, streams
            )

        with ExitStack() as starting, ExitStack() as unless_begun:
            self._starting.add(id(active))
            starting.callback(self._starting.remove, id(active))
            try:
                if not spec.session_id:  # a session has its enclave, and one call at a time
                    active.when_ended = self.queue.admit(caller.id)
                    unless_begun.callback(active.when_ended)
                session = self.sessions.claim(caller, spec.session_id, active)
            except StrongroomError as refusal:
                if commitments and (
                    earlier := await store.transact(caller, idempotency.repeated, commitments)
                ):
                    return earlier
                raise refusal
            if session:
                return await self._call(caller, asked, seconds, session, active, unless_begun)
            work = sessions.call_after_the_end if spec.session_id else plans.create
            if isinstance(
                plan := await store.transact(caller, lambda tx: work(tx, asked(tx))), str
            ):
                return plan
            unless_begun.pop_all()
        self._begin(caller, plan, active, seconds)
        return plan.id

    async def _releasing(self, caller: Actor, work: Callable[[StoreTransaction], _T]) -> _T:
        return await with_collateral(
            self._store, self._supply, lambda: self._store.transact(caller, work)
        )

    async def _call(
        self,
        caller: Actor,
        asked: Callable[[StoreTransaction], plans.RunRequest],
        seconds: float | None,
        session: Session,
        active: ActiveRun,
        unless_begun: ExitStack,
    ) -> str:
        failure = None
        unless_begun.callback(lambda: self.sessions.give_back(session, failure))
        given = session.fixed, session.enclave.ready
        plan, released = await self._releasing(
            caller, lambda tx: sessions.call(tx, asked(tx), *given)
        )
        if isinstance(released, StrongroomError):
            failure = released
        if isinstance(plan, str):
            return plan
        if not isinstance(released, StrongroomError):
            unless_begun.pop_all()
            self._begin(caller, plan, active, seconds, session, released)
        return plan.id

    def _begin(
        self,
        caller: Actor,
        plan: Plan,
        active: ActiveRun,
        seconds: float | None = None,
        session: Session | None = None,
        released: Release | None = None,
    ) -> None:
        self.active[plan.id] = active
        task = asyncio.create_task(self._supervise(caller, plan, seconds, session, released))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    @property
    def idle(self) -> bool:
        return not self._starting and not self.active

    @property
    def placed(self) -> bool:
        """No run has yet to be given a worker."""
        unplaced = self._starting or self.queue.waiting
        return not unplaced and all(active.place for active in self.active.values())

    def stop(self, run_id: str, reason: BaseException) -> None:
        if active := self.active.get(run_id):
            active.halt(reason)

    def stop_all_of(self, identity_id: str, reason: StrongroomError) -> None:
        self.sessions.end_all_of(identity_id, reason)
        for run_id, active in self.active.items():
            if identity_id in active.parties:
                self.stop(run_id, reason)

    async def close(self) -> None:
        for run_id in self.active:
            self.stop(run_id, StrongroomError(*run_records.STOPPED))
        await asyncio.gather(*self._tasks)
        self.pools.close()
        await self.sessions.stop()
        await self.senders.close()

    async def _supervise(
        self,
        caller: Actor,
        plan: Plan,
        seconds: float | None,
        session: Session | None,
        released: Release | None,
    ) -> None:
        active, error = self.active[plan.id], None
        with metrics.run(plan.id) as span:
            work = asyncio.create_task(self._conduct(caller, plan, active, session, released))
            either: list[asyncio.Future[Any]] = [work, active.stop]
            await asyncio.wait(either, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            work.cancel()
            try:
                await work
                span.failure = active.record.error.reason if active.record else ""
            except (Exception, asyncio.CancelledError) as failure:
                span.failure = (error := _explained(failure, active)).code.name
                with suppress(StrongroomError):  # the store is failing, and `orphans` will end it
                    await self._store.transact(caller, run_records.fail, plan.id, error)
            finally:
                del self.active[plan.id]
                if session:
                    self.sessions.give_back(session, _fatal(active, error))
                active.end()

    async def _conduct(
        self,
        caller: Actor,
        plan: Plan,
        active: ActiveRun,
        session: Session | None,
        released: Release | None,
    ) -> None:
        if plan.approval:
            async with within(session.seconds_left if session else None, TOO_OLD):
                with active.paused(), metrics.phase("approving"):
                    await self.desk.wait(plan.id, plan.approval)
        with ExitStack() as staging:
            enclave = session.enclave if session else await self._enclave(caller, plan, active)
            try:
                outcome, drafts, stream = await self._in(
                    enclave, caller, plan, active, released, staging
                )
                active.clock, active.reusable = None, outcome.reusable
            except BaseException as failure:
                cause = active.stop.result() if active.stop.done() else failure
                enclave.place.excused |= is_the_brokers(cause)
                raise
            finally:
                if not session:
                    self.queue.close(enclave, finished=active.reusable)
            if stream:
                outcome = await stream.finish(outcome)
            await self._conclude(caller, plan, active, outcome, drafts)

    async def _enclave(self, caller: Actor, plan: Plan, active: ActiveRun) -> Enclave:
        self.pools.note(plan.version, plan.binding_datasets)
        if active.parent and active.parent.place:
            return await self.queue.beside(active.parent.place, plan.version)
        return await placement.ready(
            self._store, self.queue, caller, plan.version, Use.RUN, plan.id
        )

    async def _in(
        self,
        enclave: Enclave,
        caller: Actor,
        plan: Plan,
        active: ActiveRun,
        released: Release | None,
        staging: ExitStack,
    ) -> tuple[Outcome, Drafts | None, Stream | None]:
        store, drafts, stream = self._store, None, None
        active.place = enclave.place
        active.parties.add(enclave.place.worker.actor.id)
        if not enclave.loaded:  # a child's may only have been ordered
            await store.transact(caller, run_records.update, plan.id, worker=enclave.worker)
            with metrics.phase("attesting"):
                await enclave.start(caller, plan.id)
        if enclave.import_failure:
            await enclave.log_attestation(caller, plan.id)
            return enclave.import_failure, None, None
        async with within(plan.version.timeout, TIME) as limit:
            await enclave.find_files(plan.inputs)
            if not released:
                answer = await self._releasing(
                    caller, partial(release.release, plan=plan, enclave=enclave.ready)
                )
                if isinstance(answer, StrongroomError):
                    raise answer
                released = answer
            active.released.set()
            if released.wants_pieces:
                stream = Stream(store, caller, plan, active.announce, active.halt)
                staging.callback(stream.close)
            else:
                active.announce()
            if released.recipients:
                folder = staging.enter_context(store.datasets.staging())
                room = store.settings.output_bytes
                drafts = Drafts(store.datasets, folder, released.recipients, room)
            active.clock = Clock(limit)
            gateway = Gateway(
                *(store, self._keys, self.senders, self.desk, caller, plan.version.name),
                *(released.cage, active.paused, enclave.send, active.halt),
                Children(store, caller, released.cage, active, self._begin),
            )
            active.drop_calls_to = gateway.drop_calls_to
            with metrics.phase("working"):
                return await enclave.run(released, gateway, drafts, stream), drafts, stream

    async def _conclude(
        self, caller: Actor, plan: Plan, active: ActiveRun, outcome: Outcome, drafts: Drafts | None
    ) -> None:
        findings = release.Findings(with_pieces=outcome.detected_with_pieces)
        result = outcome.ending

        async def step(work: Callable[..., _Ending], given: Outcome | Content) -> _Ending:
            def decide(tx: StoreTransaction) -> tuple[_Ending, pb.Run]:
                ending = work(
                    tx, plan, given, findings, usage.room(tx) if findings.written else None
                )
                record = run_records.describe(tx, plan.id)
                if drafts and isinstance(ending, Content):
                    drafts.adopt()
                return ending, record

            ending, record = await self._store.transact(caller, decide)
            active.record = None if isinstance(ending, ResultPending) else record
            return ending

        if isinstance(result, Content):
            if drafts:
                findings.written = await asyncio.to_thread(drafts.finish)
            if plan.recipient:
                pieces = age_files.seal(io.BytesIO(result.data).read, plan.recipient)
                findings.sealed = await asyncio.to_thread(b"".join, pieces)
            # Scanning first saves a transaction. A large result is slow, and may need no scan.
            if len(result.data) <= _QUICK_TO_SCAN:
                findings.detected = scanning.scan(result.data)
            elif len(result.data) <= DEFAULT_MAX_RESULT:
                findings.detected = await asyncio.to_thread(scanning.scan, result.data)
        ending = await step(release.conclude, outcome)
        while isinstance(ending, ResultPending) and isinstance(result, Content):
            if ending.scan:
                findings.detected = await asyncio.to_thread(scanning.scan, result.data)
            for name, schema in ending.schemas.items():
                is_json = result.format == FORMAT_JSON
                findings.fits[name] = is_json and await asyncio.to_thread(
                    schemas.fits, schema, result.data
                )
            if ending.approval:
                with active.paused(), metrics.phase("approving"):
                    await self.desk.wait(plan.id, ending.approval)
            ending = await step(release.deliver, result)
        active.result = ending if isinstance(ending, Content) else None


def _fatal(call: ActiveRun, error: StrongroomError | None) -> StrongroomError | None:
    """What, in how a call ended, its session cannot survive."""
    if not error:
        return None if call.reusable or not call.record else run_records.failure(call.record)
    ready = call.reusable or not call.released.is_set()
    return None if ready and error.code == Code.APPROVAL_REFUSED else error


def _explained(failure: BaseException, active: ActiveRun) -> StrongroomError:
    if isinstance(failure, asyncio.CancelledError):
        failure = active.stop.result() if active.stop.done() else StrongroomError(*DEADLINE)
    return explained(failure)

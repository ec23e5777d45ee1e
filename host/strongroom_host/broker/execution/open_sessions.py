"""Sessions that are open, each with its enclave.

An enclave that has held data serves one caller and one set of inputs, for good. All that came to
bind one call binds the later ones, as the enclave may remember it.
"""

import asyncio
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from strongroom_host.broker.core.runs import sessions
from strongroom_host.broker.core.runs.plans import SessionPlan
from strongroom_host.broker.core.transaction import BROKER, Actor
from strongroom_host.broker.execution import placement
from strongroom_host.broker.execution.active_run import ActiveRun
from strongroom_host.broker.execution.enclave import Enclave
from strongroom_host.broker.execution.errors import explained
from strongroom_host.broker.execution.pools import Pools
from strongroom_host.broker.execution.queue import Queue, busy
from strongroom_host.broker.execution.workers import Use
from strongroom_host.broker.store.store import Store
from strongroom_proto.errors import REFUSED, Code, StrongroomError
from strongroom_proto.text import format_size
from strongroom_proto.v1 import session_pb2 as pb

TOO_OLD = (
    Code.SESSION_ENDED,
    "Its attestation became older than the broker's `attestation_seconds`.",
)
_MARGIN = 0.25  # seconds, so that a call which is let in is seldom refused for age


@dataclass(eq=False)
class Session:
    fixed: SessionPlan
    caller: Actor
    enclave: Enclave
    request: pb.OpenSessionRequest
    call: ActiveRun | None = None  # that it is in
    timer: asyncio.TimerHandle | None = None
    end: StrongroomError | None = None

    @property
    def seconds_left(self) -> float:
        return self.enclave.seconds_left - _MARGIN


class OpenSessions:
    def __init__(self, store: Store, queue: Queue, pools: Pools) -> None:
        self._store, self._queue, self._pools = store, queue, pools
        self._open: dict[str, Session] = {}
        self._opening: dict[str, tuple[Actor, SessionPlan]] = {}
        self._recording: set[asyncio.Task[None]] = set()

    async def open(self, caller: Actor, request: pb.OpenSessionRequest) -> pb.Session:
        store = self._store
        with ExitStack() as opening:
            # Whoever has a session can replace it, however many of their runs are waiting.
            if not any(session.caller.id == caller.id for session in self._open.values()):
                opening.callback(self._queue.admit(caller.id))
            fixed = await store.consult(caller, sessions.plan, request)
            self._require_room(caller, self._queue.footprint(fixed.version))
            self._opening[fixed.id] = caller, fixed
            opening.callback(self._opening.pop, fixed.id)
            self._pools.note(fixed.version, fixed.binding_datasets)
            enclave = await placement.ready(store, self._queue, caller, fixed.version, Use.OPENING)
            session = Session(fixed, caller, enclave, request)
            try:
                await enclave.prepare(caller)
                await enclave.find_files(fixed.inputs)
                opened = await store.transact(caller, sessions.record, fixed, enclave.seconds_left)
            except BaseException as error:
                self.end(session, StrongroomError(Code.SESSION_ENDED, "It was never opened."))
                raise explained(error) if isinstance(error, Exception) else error from None
            finally:
                enclave.place.use = Use.SESSION
                self._queue.vacate(enclave)
        self._open[fixed.id] = session
        self._rest(session)
        return opened

    def has(self, session_id: str) -> bool:
        return session_id in self._open

    def request_of(self, caller: Actor, session_id: str) -> pb.OpenSessionRequest | None:
        """What opened it, if it is open and is this caller's."""
        session = self._open.get(session_id)
        return session.request if session and session.caller.id == caller.id else None

    def claim(self, caller: Actor, session_id: str, active: ActiveRun) -> Session | None:
        """For one call, after which it must be given back. None if the caller has no such one."""
        if not (session := self._open.get(session_id)) or session.caller.id != caller.id:
            return None
        if session.call:
            raise busy("The session is in another call.", 0.1, ", or open a second one")
        session.call = active
        session.enclave.rouse()
        if session.timer:
            session.timer.cancel()
        return session

    def give_back(self, session: Session, failure: StrongroomError | None) -> None:
        """`failure` is what the session cannot survive."""
        session.call = None
        if session.end:
            session.enclave.close()
        elif failure:
            lasting = failure.code.exit_code == REFUSED or failure.code == Code.DESTROYED
            code, hint = (failure.code, failure.hint) if lasting else (Code.SESSION_ENDED, "")
            self.end(session, StrongroomError(code, failure.message, hint))
        else:
            self._rest(session)

    def end(self, session: Session, why: StrongroomError, by: Actor = BROKER) -> None:
        """A call that it is in goes on, unless something stops that run."""
        if session.end:
            return
        session.end = why
        self._open.pop(session.fixed.id, None)
        if session.timer:
            session.timer.cancel()
        if not session.call:
            session.enclave.close()
        # Asked for at once, so that whoever misses the session finds out why.
        ending = asyncio.wrap_future(self._store.submit(by, sessions.end, session.fixed.id, why))
        self._recording.add(task := asyncio.create_task(_heard(ending)))
        task.add_done_callback(self._recording.discard)

    async def close(self, session_id: str, by: Actor) -> None:
        why = StrongroomError(Code.SESSION_ENDED, f"{by.name} closed it.")
        if not (session := self._open.get(session_id)):
            return await self._store.transact(by, sessions.end, session_id, why)
        self.end(session, why, by)
        if session.call:
            session.call.halt(StrongroomError(Code.CANCELLED, f"{by.name} closed the session."))
        return None

    def ended_elsewhere(self, session_id: str) -> None:
        if session := self._open.get(session_id):
            self.end(session, StrongroomError(*sessions.STOPPED))  # the record keeps its reason
            if session.call:
                session.call.halt(StrongroomError(Code.CANCELLED, "Its session was ended."))

    def end_all_of(self, identity_id: str, why: StrongroomError) -> None:
        for session in list(self._open.values()):
            if identity_id in (session.caller.id, session.enclave.place.worker.actor.id):
                self.end(session, StrongroomError(Code.SESSION_ENDED, why.message))

    async def review(self, changed: set[str]) -> None:
        """Ends those that a change to these policies, agents or versions has left unpermitted."""
        for session in list(self._open.values()):
            try:
                await self._store.consult(session.caller, sessions.review, session.fixed, changed)
            except StrongroomError as refusal:
                self.end(session, refusal)
        await asyncio.shield(asyncio.gather(*self._recording))

    async def stop(self) -> None:
        for session in list(self._open.values()):
            self.end(session, StrongroomError(*sessions.STOPPED))
        await asyncio.gather(*self._recording)

    def _require_room(self, caller: Actor, memory: int) -> None:
        """As in the queue, a caller gets more only while they hold less than is left."""
        most, shares = self._store.settings.sessions_per_caller, self._queue.memory_for_sessions
        if not most:
            hint = "The operator can raise `sessions_per_caller` in broker.toml."
            raise StrongroomError(Code.UNSUPPORTED, "Sessions are turned off on this broker.", hint)
        if shares and memory > max(shares):
            message = f"No worker is large enough for a session of {format_size(memory)}."
            hint = "Lower the agent's `memory`, or raise a worker's --memory."
            raise StrongroomError(Code.UNSUPPORTED, message, hint)
        every = [(session.caller, session.fixed) for session in self._open.values()]
        every += self._opening.values()
        sizes = [(who.id, self._queue.footprint(plan.version)) for who, plan in every]
        own = [size for who, size in sizes if who == caller.id]
        if len(own) >= most:
            raise busy(f"A caller can have at most {most} sessions open.", 5, ", or close one")
        if own and sum(own) >= sum(shares) - sum(size for _, size in sizes):
            message = (
                f"Your sessions hold {format_size(sum(own))}, which is at least as much as is "
                "left for other callers."
            )
            raise busy(message, 5, ", close one, or lower the agent's `memory`")

    def _rest(self, session: Session) -> None:
        idle, left = self._store.settings.session_idle_seconds, session.seconds_left
        why = (Code.SESSION_ENDED, f"It was idle for {idle:g} s.") if idle < left else TOO_OLD
        if left <= 0:
            return self.end(session, StrongroomError(*why))
        session.timer = asyncio.get_running_loop().call_later(
            min(idle, left), lambda: self.end(session, StrongroomError(*why))
        )
        return session.enclave.rest(lambda: self.end(session, session.enclave.disturbance))


async def _heard(work: "asyncio.Future[None]") -> None:
    with suppress(StrongroomError):  # the store is failing, and `orphans` will end it
        await work

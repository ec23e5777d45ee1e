"""One run's outside calls, each from the agent's request to the end of its reply."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ParamSpec, TypeVar

from strongroom_attestation.policy.request import CallFacts
from strongroom_host.broker import clock, metrics
from strongroom_host.broker.core.runs import calls, delegation
from strongroom_host.broker.core.runs.cage import Cage
from strongroom_host.broker.core.runs.calls import Attempt, Denial, Permit, Rescan, Wait
from strongroom_host.broker.core.transaction import Actor
from strongroom_host.broker.data import secret_values
from strongroom_host.broker.execution.children import Children, noting
from strongroom_host.broker.execution.pauses import Desk
from strongroom_host.broker.keys import tokens
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_host.broker.store.store import Store
from strongroom_host.gateway import mcp_endpoint, replies
from strongroom_host.gateway.outgoing import Outgoing, prepare, to_a_tool
from strongroom_host.gateway.replies import MAX_REPLY
from strongroom_host.gateway.scanning import Patterns
from strongroom_host.gateway.sender import Senders
from strongroom_proto.errors import Code, StrongroomError
from strongroom_wire.channel import MAX_CALL, Message
from strongroom_wire.frames import ProtocolError

MAX_CALLS, MAX_AT_ONCE = 2000, 64
MAX_TRANSCRIPT = 128 << 20

# Small requests are examined sooner than a thread could be woken, until one of a run's is not.
_SMALL, _QUICK_SECONDS = 16 << 10, 0.005
_UNRECORDED_SECONDS = 0.2
_ENDS_THE_RUN = Code.STORAGE_FAILED, Code.STEWARDS_MISSING, Code.CALL_LIMIT, Code.SUSPENDED

_P = ParamSpec("_P")
_T = TypeVar("_T")


@dataclass
class _Call:
    attempt: Attempt
    mcp: mcp_endpoint.Message | None = None  # if an MCP client sent it
    reply: bytearray = field(default_factory=bytearray)
    ending_if_cut: bytes | None = None  # set when the destination's own reply begins
    patience: asyncio.Timeout | None = None  # runs out when it is dropped
    dropped: tuple[Code, str] | None = None
    problem: str = ""  # the name of the code with which it ended


@dataclass
class Gateway:
    store: Store
    keys: Keys
    senders: Senders
    desk: Desk
    caller: Actor
    agent: str
    cage: Cage
    paused: Callable[[], AbstractContextManager[None]]
    send: Callable[[Message], None]  # queues it, so that no hang-up cuts a frame
    end_run: Callable[[BaseException], None]
    children: Children

    def __post_init__(self) -> None:
        self.record: list[list[str]] = []  # as the enclave will sign it
        self._open: dict[int, _Call] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._unrecorded: list[tuple[int, bytes, str, str]] = []
        self._records: list[asyncio.Future[None]] = []
        self._patterns: Patterns = ()
        self._scanner = ThreadPoolExecutor(1, "scanner")  # its own, so that it starves no other run
        self._jwts: dict[str, tuple[float, bytes]] = {}
        self._size, self._quick = 0, True

    def begin(self, sent: bytes) -> None:
        if len(sent) > MAX_CALL:
            raise ProtocolError(f"a call is over {MAX_CALL >> 20} MiB")
        if (number := len(self.record) + 1) > MAX_CALLS:
            raise _over_the_limit()
        self._count(len(sent))
        self.record.append([self.cage.commit(number, "request", sent)])
        self._open[number] = call = _Call(Attempt(number, sent))
        self._spawn(self._observe(call, len(self._open) <= MAX_AT_ONCE))

    def hang_up(self, number: int) -> None:
        if call := self._open.get(number):
            _drop(call, Code.CANCELLED, "The agent closed the connection.")

    def drop_calls_to(self, destination_id: str) -> None:
        for call in self._open.values():
            if (sent := call.attempt.outgoing) and sent.destination.settings.id == destination_id:
                _drop(call, *calls.REMOVED)

    async def close(self) -> None:
        """Drops what is in flight, and keeps as much of each reply as the agent was sent."""
        self.cage.closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._scanner.shutdown(wait=False)
        for call in list(self._open.values()):
            if call.attempt.logged:
                self._ended(call, Code.CANCELLED.name)
        await self._record_replies()

    def _spawn(self, work: Awaitable[None]) -> None:
        def done(task: "asyncio.Task[None]") -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (failure := task.exception()):
                self.end_run(failure)

        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(done)

    async def _observe(self, call: _Call, room: bool) -> None:
        with metrics.outside_call(call.attempt.number) as span:
            try:
                await self._serve(call, room)
            except asyncio.CancelledError:
                if call.attempt.number in self._open:  # or the agent has had its whole reply
                    raise
            span.failure = call.problem

    async def _serve(self, call: _Call, room: bool) -> None:
        attempt = call.attempt
        try:
            if attempt.sent.startswith(delegation.TARGET):
                _require(room)
                reply = await self.children.call(attempt, partial(_droppable, call))
                self._reply(call, reply, "whole")
                self._ended(call, "")
            elif outgoing := await self._read_or_answer(call):
                _require(room)
                await self._forward(call, *await self._permit(call, outgoing))
        except StrongroomError as error:
            if error.code in _ENDS_THE_RUN:
                raise
            if not attempt.logged:
                deny = noting(attempt, calls.deny)
                denial = await self.store.transact(self.caller, deny, self.cage, attempt, error)
                denial.raise_if_final()
            if attempt.number in self._open:
                self._fail(call, _of_an_error(call, error), error.code.name)

    async def _read_or_answer(self, call: _Call) -> Outgoing | None:
        """What would leave, or None for an MCP message that the gateway has answered itself."""
        attempt = call.attempt
        request = await self._examine(attempt, prepare, attempt.sent, self.cage.destinations)
        if isinstance(request, Outgoing):
            return request
        call.mcp = request
        if asked := request.tool_call(self.cage.destinations.with_tool):
            return await self._examine(attempt, to_a_tool, request.destination, *asked)
        for other in self._open.values():
            if other.mcp and request.cancels(other.mcp):
                _drop(other, Code.CANCELLED, "The agent cancelled the call.")
        handling = noting(attempt, calls.handle)
        if denial := await self.store.transact(self.caller, handling, self.cage, attempt):
            raise denial.raise_if_final()
        known = self.cage.tools, self.cage.destinations.with_tool
        self._reply(call, await self._examine(attempt, request.answer, *known), "whole")
        self._ended(call, "")
        return None

    async def _permit(
        self, call: _Call, original: Outgoing
    ) -> tuple[Outgoing, secret_values.Opened]:
        attempt = call.attempt
        while True:
            attempt.outgoing, attempt.patterns = original, self._patterns
            facts = await self._examine(attempt, original.facts, attempt.patterns)
            if kinds := attempt.redacted:
                attempt.outgoing = await self._examine(
                    attempt, original.redacted, kinds, attempt.patterns
                )
                after = await self._examine(attempt, attempt.outgoing.facts, attempt.patterns)
                # One policy's redaction must not break up what another policy blocks.
                facts = replace(
                    after,
                    detected=sorted({*facts.detected}.difference(kinds).union(after.detected)),
                )
            match await self.store.transact(
                self.caller, noting(attempt, self._decide), attempt, attempt.outgoing, facts
            ):
                case dict() as held:
                    return attempt.outgoing, held
                case Denial() as denial:
                    raise denial.raise_if_final()
                case Wait(approval):
                    await self._pause(call, approval)
                case Rescan(patterns, more):
                    self._patterns, attempt.redacted = patterns, {*kinds, *more}

    def _decide(
        self, tx: StoreTransaction, attempt: Attempt, outgoing: Outgoing, facts: CallFacts
    ) -> secret_values.Opened | Rescan | Wait | Denial:
        if isinstance(decided := calls.decide(tx, self.cage, attempt, outgoing, facts), Permit):
            return secret_values.opened(tx, self.keys, decided.secrets)
        return decided

    async def _examine(
        self, attempt: Attempt, work: Callable[_P, _T], *arguments: _P.args, **options: _P.kwargs
    ) -> _T:
        if len(attempt.sent) > _SMALL or self._patterns or not self._quick:
            return await asyncio.wrap_future(self._scanner.submit(work, *arguments, **options))
        start, found = time.thread_time(), work(*arguments, **options)
        self._quick = time.thread_time() - start < _QUICK_SECONDS
        return found

    async def _pause(self, call: _Call, approval: str) -> None:
        call.attempt.approval = approval
        waiting = asyncio.create_task(self.desk.wait(self.cage.run_id, approval))
        try:
            self._reply(call, replies.WAITING)
            async with _droppable(call):
                with self.paused():
                    while not (await asyncio.wait([waiting], timeout=0.5))[0]:
                        self._reply(call, replies.STILL_WAITING)
        finally:
            waiting.cancel()
            self._reply(call, replies.WAITED)
            with suppress(asyncio.CancelledError):
                await waiting

    async def _forward(self, call: _Call, outgoing: Outgoing, held: secret_values.Opened) -> None:
        to, values = outgoing.destination, await secret_values.fetched(self.keys, held)
        if "jwt" in to.placeholders:
            values = values | {"jwt": self._jwt(to.settings.url)}
        of_a_result = call.mcp.of_a_result if call.mcp else replies.of_json
        reply = self.senders.to(to).send(outgoing, values, self._scanner, of_a_result)
        async with _droppable(call), aclosing(reply) as pieces:
            async for data, last in pieces:
                if len(call.reply) + len(data) > MAX_REPLY:
                    raise StrongroomError(
                        Code.DESTINATION_FAILED,
                        f"The reply is too large: the limit is {MAX_REPLY >> 20} MiB.",
                    )
                if call.ending_if_cut is None:
                    call.ending_if_cut = replies.ending_if_cut(data)
                self._reply(call, data, "whole" * last)
                if last:
                    self._ended(call, "")

    def _jwt(self, audience: str) -> bytes:
        now, enclave = asyncio.get_running_loop().time(), self.cage.enclave
        if self._jwts.get(audience, (now,))[0] <= now:
            claims = {
                "sub": self.caller.id,
                "caller": self.caller.name,
                "agent": self.agent,
                "agent_id": enclave.agent,
                "mrenclave": enclave.measurement,
                "run_id": self.cage.run_id,
            }
            token = tokens.mint(
                self.keys.committed, self.store.constants.simulated, audience, claims
            )
            self._jwts[audience] = now + tokens.LIFE.total_seconds() / 2, token
        return self._jwts[audience][1]

    def _fail(self, call: _Call, reply: bytes, problem: str) -> None:
        if call.ending_if_cut is None:
            self._reply(call, reply, "whole")
        else:
            self._reply(call, call.ending_if_cut, "cut")
        self._ended(call, problem)

    def _reply(self, call: _Call, data: bytes, end: str = "") -> None:
        self._count(len(data))
        call.reply += data
        now = {"now": clock.now().isoformat()} if end else {}  # for the enclave's clock
        self.send(Message({"call": call.attempt.number, "end": end, **now}, data))

    def _ended(self, call: _Call, problem: str) -> None:
        number, reply = call.attempt.number, bytes(call.reply)
        del self._open[number]
        call.problem = problem
        self.record[number - 1].append(commitment := self.cage.commit(number, "reply", reply))
        if not self._unrecorded:
            self._spawn(self._record_replies(_UNRECORDED_SECONDS))
        self._unrecorded.append((number, reply, commitment, problem))

    async def _record_replies(self, after: float = 0) -> None:
        await asyncio.sleep(after)
        batch, self._unrecorded = self._unrecorded, []
        if batch:
            recording = self.store.submit(self.caller, calls.record_replies, self.cage, batch)
            self._records.append(asyncio.wrap_future(recording))
        # Earlier ones too: if one fails as the run ends, its receipt would lack those replies.
        self._records = [
            record for record in self._records if not record.done() or record.exception()
        ]
        await asyncio.shield(asyncio.gather(*self._records))

    def _count(self, size: int) -> None:
        self._size += size
        if self._size > MAX_TRANSCRIPT:
            raise _over_the_limit()


def _require(room: bool) -> None:
    if not room:
        raise StrongroomError(
            Code.BUSY,
            f"A run can make at most {MAX_AT_ONCE} calls at once.",
            "Wait for a reply before the next call.",
        )


def _of_an_error(call: _Call, error: StrongroomError) -> bytes:
    if call.mcp:
        return call.mcp.of_an_error(error)
    with_body = not call.attempt.sent.partition(b"\n")[2].startswith(b"HEAD ")
    return replies.of_an_error(error, with_body)


def _over_the_limit() -> StrongroomError:
    message = (
        f"A run can make at most {MAX_CALLS} calls, with {MAX_TRANSCRIPT >> 20} MiB of requests "
        "and replies in all."
    )
    return StrongroomError(Code.CALL_LIMIT, message)


def _drop(call: _Call, code: Code, message: str) -> None:
    if not call.dropped:
        call.dropped = code, message
        if call.patience:
            call.patience.reschedule(0)


@asynccontextmanager
async def _droppable(call: _Call) -> AsyncIterator[None]:
    """Only waits are. A decision, once asked for, is always heard."""
    try:
        async with asyncio.timeout(0 if call.dropped else None) as call.patience:
            yield
    except TimeoutError:
        raise StrongroomError(
            *call.dropped or (Code.DESTINATION_FAILED, "The call timed out.")
        ) from None
    finally:
        call.patience = None

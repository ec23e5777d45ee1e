"""`Client` for asyncio. An awaited run holds no thread, and cancelling its task disconnects it."""

# ruff: noqa: ASYNC109 - a timeout here is the broker's deadline for the run

import asyncio
import os
import time
from collections.abc import (
    AsyncGenerator,
    AsyncIterator,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import suppress
from functools import partial, wraps
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

from strongroom._broker.connection import Connection
from strongroom._runs import run_calls, sessions
from strongroom._runs.batches.runner import Job
from strongroom.client import Client, Session
from strongroom.pools import AsyncPool
from strongroom.results import AsyncRelease, Outcome, Run, run_of
from strongroom.streams import AsyncStream, Stream
from strongroom_proto.errors import StrongroomError
from strongroom_proto.limits import check_task
from strongroom_proto.v1.run_pb2 import RunAgentRequest, RunAgentResponse
from strongroom_proto.v1.session_pb2 import OpenSessionRequest

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Opened = TypeVar("_Opened", "AsyncSession", AsyncPool)


def _in_a_thread(
    method: Callable[Concatenate[Client, _P], _T],
) -> Callable[Concatenate["AsyncClient", _P], Coroutine[Any, Any, _T]]:
    """A method of `Client`, to be awaited. Once begun it finishes, even if it is cancelled."""

    @wraps(method)
    async def awaited(self: "AsyncClient", /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return await asyncio.to_thread(method, self._client, *args, **kwargs)

    return awaited


class AsyncClient:
    """`Client` for asyncio. Each method works like the `Client` method of the same name."""

    def __init__(
        self, profile: str | None = None, *, home: str | os.PathLike[str] | None = None
    ) -> None:
        self._client = Client(profile, home=home)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def close(self) -> None:
        await asyncio.to_thread(self._client.close)

    async def run(
        self,
        agent: str,
        *,
        inputs: Mapping[str, str] | None = None,
        outputs: Mapping[str, str] | None = None,
        task: object = None,
        timeout: float | None = None,
        expected_mrenclave: str | None = None,
        recipient: str | None = None,
        idempotency_key: str | None = None,
    ) -> Run:
        spec = run_calls.spec_of(
            task,
            agent=agent,
            inputs=inputs,
            outputs=outputs,
            expected_mrenclave=expected_mrenclave,
            recipient=recipient,
            idempotency_key=idempotency_key,
        )
        proofs = await asyncio.to_thread((client := self._client)._witness.look_unless_recent)
        try:
            response = await _run(
                client._broker, RunAgentRequest(spec=spec, proofs=proofs), timeout
            )
        except StrongroomError:
            await asyncio.to_thread(client._witness.look_afterwards)
            raise
        return await asyncio.to_thread(client._with_receipt, spec, proofs.old_size, response)

    def stream(
        self,
        agent: str,
        *,
        inputs: Mapping[str, str] | None = None,
        outputs: Mapping[str, str] | None = None,
        task: object = None,
        timeout: float | None = None,
        expected_mrenclave: str | None = None,
        recipient: str | None = None,
        idempotency_key: str | None = None,
    ) -> AsyncStream:
        spec = run_calls.spec_of(
            task,
            agent=agent,
            inputs=inputs,
            outputs=outputs,
            expected_mrenclave=expected_mrenclave,
            recipient=recipient,
            idempotency_key=idempotency_key,
        )

        async def begin() -> Stream:
            proofs = await asyncio.to_thread(self._client._witness.look_unless_recent)
            return self._client._stream(spec, timeout, proofs)

        return AsyncStream(begin)

    def session(
        self,
        agent: str,
        *,
        inputs: Mapping[str, str] | None = None,
        timeout: float | None = None,
        expected_mrenclave: str | None = None,
    ) -> "_Opening[AsyncSession]":
        """Open a session. Use the result with `async with`, or await it."""
        request = sessions.open_request(agent, inputs, expected_mrenclave)
        return _Opening(self._open(request, timeout))

    def pool(
        self,
        agent: str,
        *,
        inputs: Mapping[str, str] | None = None,
        size: int = 4,
        timeout: float | None = None,
        expected_mrenclave: str | None = None,
    ) -> "_Opening[AsyncPool]":
        """Open a pool of sessions. Use the result with `async with`, or await it."""

        async def open_pool() -> AsyncPool:
            keeper = (client := self._client)._keeper(agent, inputs, size, expected_mrenclave)
            pool = AsyncPool(keeper, client.receipt, partial(_run, client._broker))
            try:
                await asyncio.to_thread(keeper.wait_until_open, timeout)
            except asyncio.CancelledError:
                await pool.close()
                raise
            return pool

        return _Opening(open_pool())

    def map(
        self,
        agent: str,
        tasks: Iterable[object] | os.PathLike[str],
        *,
        inputs: Mapping[str, str] | None = None,
        out: str | os.PathLike[str] | None = None,
        parallel: int = 4,
        isolate: bool = False,
        timeout: float | None = None,
        expected_mrenclave: str | None = None,
        recipient: str | None = None,
    ) -> AsyncGenerator[Outcome, None]:
        """Use the result with `async for`. Tasks run as you iterate, even with `out`."""
        from strongroom._runs.batches import maps

        job = Job.of(agent, inputs, expected_mrenclave, recipient, parallel, isolate, timeout)
        return maps.map_in_a_thread(self._client._broker, self._client._witness, job, tasks, out)

    reveal = _in_a_thread(Client.reveal)
    add_dataset = _in_a_thread(Client.add_dataset)
    download = _in_a_thread(Client.download)
    withdraw = _in_a_thread(Client.withdraw)
    receipt = _in_a_thread(Client.receipt)

    async def release(
        self,
        resource: str,
        *,
        broker_key: str | None = None,
        quote: Callable[[bytes], bytes] | None = None,
        timeout: float | None = None,
    ) -> AsyncRelease:
        opened = await asyncio.to_thread(
            self._client.release, resource, broker_key=broker_key, quote=quote, timeout=timeout
        )
        fields: dict[str, Any] = vars(opened) | {"pieces": _aside(opened.pieces)}
        return AsyncRelease(**fields)

    add_agent = _in_a_thread(Client.add_agent)
    grant = _in_a_thread(Client.grant)
    revoke = _in_a_thread(Client.revoke)
    grant_job = _in_a_thread(Client.grant_job)
    request_grant = _in_a_thread(Client.request_grant)
    revoke_job = _in_a_thread(Client.revoke_job)
    list_datasets = _in_a_thread(Client.list_datasets)
    list_agents = _in_a_thread(Client.list_agents)
    list_grants = _in_a_thread(Client.list_grants)
    list_runs = _in_a_thread(Client.list_runs)

    async def _open(self, request: OpenSessionRequest, timeout: float | None) -> "AsyncSession":
        await asyncio.to_thread((client := self._client)._witness.look_unless_recent)
        with client._broker.errors():
            opened = await _answer(client._broker.sessions.OpenSession.future(request, timeout))
        return AsyncSession(Session(client, opened.session))


class AsyncSession:
    """Returned by `AsyncClient.session`. Asyncio tasks may share it: calls run one at a time."""

    def __init__(self, session: Session) -> None:
        self._session, self._turn = session, asyncio.Lock()
        self._streaming: object = None  # the task whose stream has the turn
        self.id, self.agent, self.mrenclave = session.id, session.agent, session.mrenclave
        self.inputs, self.simulated = session.inputs, session.simulated
        self.expire_time = session.expire_time

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def call(
        self,
        task: object = None,
        *,
        outputs: Mapping[str, str] | None = None,
        timeout: float | None = None,
        recipient: str | None = None,
        idempotency_key: str | None = None,
    ) -> Run:
        spec = run_calls.spec_of(
            task,
            session_id=self.id,
            outputs=outputs,
            recipient=recipient,
            idempotency_key=idempotency_key,
        )
        asked, client = await self._take_turn(timeout), self._session._client
        try:
            left = sessions.time_left(timeout, asked)
            response = await _run(client._broker, RunAgentRequest(spec=spec), left)
        finally:
            self._turn.release()
        return run_of(spec, response, client.receipt)

    def stream(
        self,
        task: object = None,
        *,
        outputs: Mapping[str, str] | None = None,
        timeout: float | None = None,
        recipient: str | None = None,
        idempotency_key: str | None = None,
    ) -> AsyncStream:
        spec = run_calls.spec_of(
            task,
            session_id=self.id,
            outputs=outputs,
            recipient=recipient,
            idempotency_key=idempotency_key,
        )

        async def begin() -> Stream:
            asked, self._streaming = await self._take_turn(timeout), asyncio.current_task()
            end_turn = partial(self._end_turn, asyncio.get_running_loop())
            return self._session._stream(spec, timeout, asked, end_turn)

        return AsyncStream(begin)

    async def close(self) -> None:
        await asyncio.to_thread(self._session.close)

    async def _take_turn(self, timeout: float | None) -> float:
        if self._streaming is asyncio.current_task():
            raise sessions.still_streaming()
        asked = time.monotonic()
        try:
            async with asyncio.timeout(timeout):
                await self._turn.acquire()
        except TimeoutError:
            raise sessions.no_turn() from None
        return asked

    def _end_turn(self, loop: asyncio.AbstractEventLoop) -> None:
        """From any thread."""
        self._streaming = None
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(self._turn.release)


class _Opening(Generic[_Opened]):
    def __init__(self, opening: Coroutine[Any, Any, _Opened]) -> None:
        self._opening: Coroutine[Any, Any, _Opened] = opening

    def __await__(self) -> Generator[Any, None, _Opened]:
        return self._opening.__await__()

    async def __aenter__(self) -> _Opened:
        self._opened: _Opened = await self._opening
        return self._opened

    async def __aexit__(self, *exception: object) -> None:
        await self._opened.close()


async def _run(
    broker: Connection, request: RunAgentRequest, timeout: float | None
) -> RunAgentResponse:
    check_task(request.spec.task_json)
    try:
        with broker.errors():
            response: RunAgentResponse = await _answer(
                broker.runs.RunAgent.future(request, timeout)
            )
    except StrongroomError as error:
        raise await asyncio.to_thread(run_calls.with_exception, broker, error) from None
    return response


async def _answer(call: Any) -> Any:
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(done.set)

    call.add_done_callback(wake)
    try:
        await done.wait()
    finally:
        call.cancel()
    return call.result()


async def _aside(pieces: Iterator[tuple[str, bytes]]) -> AsyncIterator[tuple[str, bytes]]:
    while piece := await asyncio.to_thread(lambda: next(pieces, None)):
        yield piece

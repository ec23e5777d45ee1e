"""A run's pieces as they come, and then the run."""

import asyncio
import json
import weakref
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from strongroom._broker.connection import Connection
from strongroom._runs import run_calls
from strongroom.results import Run
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1.run_pb2 import RunAgentResponse, StreamRunRequest

_CLOSED = Code.CANCELLED, "The stream was closed before its run ended."


class Stream:
    """An iterator over the pieces that an agent emits, each parsed JSON or bytes.

    Returned by `Client.stream` and `Session.stream`. If the run fails, StrongroomError is raised
    after the last piece. `run_id` is set after the first read. `withheld` becomes true if the run
    continues but no more pieces may be sent.
    """

    def __init__(
        self,
        broker: Connection,
        request: StreamRunRequest,
        timeout: float | None,
        finish: Callable[[RunAgentResponse], Run],
        on_end: Callable[[], object] = lambda: None,
        on_failure: Callable[[], object] = lambda: None,
    ) -> None:
        self.run_id, self.withheld = "", False
        self._finish, self._on_failure = finish, on_failure
        self._replies = run_calls.Replies(broker, request, timeout)
        self._end = weakref.finalize(self, _end, self._replies, on_end)  # even if it is dropped
        self._pieces = deque[Any]()
        self._ending: Run | StrongroomError | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._fill()
        if self._pieces:
            return self._pieces.popleft()
        self.wait()
        raise StopIteration

    def wait(self) -> Run:
        """Skip any remaining pieces, and return the run, or raise StrongroomError."""
        while not self._ending:
            self._pieces.clear()
            self._fill()
        if isinstance(self._ending, StrongroomError):
            raise self._ending
        return self._ending

    def close(self) -> None:
        """Close the stream. This stops an unfinished run, unless the run has an idempotency key."""
        self._ending = self._ending or StrongroomError(*_CLOSED, run_id=self.run_id)
        self._pieces.clear()
        self._end()

    def _fill(self) -> None:
        """Until there is a piece, or the run has ended."""
        try:
            while not self._pieces and not self._ending:
                reply = self._replies.read()
                self.run_id, self.withheld = reply.run_id, self.withheld or reply.withheld
                self._pieces.extend(
                    json.loads(piece.json) if piece.HasField("json") else piece.data
                    for piece in reply.pieces
                )
                if reply.HasField("done"):
                    self._end()
                    self._ending = self._finish(reply.done)
        except StrongroomError as error:
            self._end()
            if not self._ending:
                self._ending = error
                self._on_failure()


class AsyncStream:
    """A `Stream` for `async for`. The run starts on first use. Each stream holds one thread."""

    def __init__(self, begin: Callable[[], Awaitable[Stream]]) -> None:
        self._begin, self._thread = begin, ThreadPoolExecutor(1, "stream")
        self._stream: Stream | None = None

    @property
    def run_id(self) -> str:
        return self._stream.run_id if self._stream else ""

    @property
    def withheld(self) -> bool:
        return bool(self._stream and self._stream.withheld)

    async def __aenter__(self) -> Self:
        await self._begun()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        stream = await self._begun()
        if not stream._pieces:
            await self._in_its_thread(stream, stream._fill)
        try:
            return next(stream)
        except StopIteration:
            raise StopAsyncIteration from None

    async def wait(self) -> Run:
        async for _ in self:
            pass
        return (await self._begun()).wait()

    async def close(self) -> None:
        if self._stream:
            self._stream.close()

    async def _begun(self) -> Stream:
        self._stream = self._stream or await self._begin()
        return self._stream

    async def _in_its_thread(self, stream: Stream, work: Callable[[], None]) -> None:
        """Its own, as a wait can last as long as a run, and asyncio has only a few."""
        try:
            await asyncio.wrap_future(self._thread.submit(work))
        except asyncio.CancelledError:
            stream.close()
            raise


def _end(replies: run_calls.Replies, on_end: Callable[[], object]) -> None:
    replies.close()
    on_end()

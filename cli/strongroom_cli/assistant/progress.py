"""A tool call's progress: what its agent emits, and a sign of life when it is silent."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

from mcp.server.session import ServerSession

from strongroom._broker.connection import Connection
from strongroom_cli.commands.runs.pieces import in_words
from strongroom_proto.v1.run_pb2 import RunAgentResponse, RunSpec, StreamRunRequest

_SILENCE = 3  # seconds


class Progress:
    def __init__(self, session: ServerSession, most: int) -> None:
        """`most` is the bytes that an assistant may be given at once."""
        self._session, self._most = session, most
        self._count, self._last = 0, time.monotonic()
        self._turn = asyncio.Lock()  # as each notification must have a greater number

    async def beat(self) -> None:
        """Clients give up on a silent call, and a run may be waiting for a person."""
        while True:
            await asyncio.sleep(self._last + _SILENCE - time.monotonic())
            if time.monotonic() >= self._last + _SILENCE:
                await self._report("Running, or waiting for an approver.")

    async def follow(self, broker: Connection, spec: RunSpec) -> RunAgentResponse:
        """Runs the agent, and reports each piece that it emits."""
        call, done = broker.runs.StreamRun(StreamRunRequest(spec=spec)), RunAgentResponse()
        thread = ThreadPoolExecutor(1, "stream")  # its own, as a wait can last as long as the run
        try:
            while reply := await asyncio.wrap_future(thread.submit(lambda: next(call, None))):
                for piece in reply.pieces:
                    text = in_words(piece).encode(errors="backslashreplace")
                    is_short = len(text) <= self._most
                    await self._report(text.decode() if is_short else f"({len(text)} bytes)")
                done = reply.done
        finally:
            call.cancel()
            thread.shutdown(wait=False)
        return done

    async def _report(self, message: str) -> None:
        async with self._turn:
            self._count, self._last = self._count + 1, time.monotonic()
            await self._session.report_progress(self._count, message=message)

"""Writes a reply. It is never compressed, as its size could then betray a secret in it."""

import asyncio
import math

from aiohttp import web

from strongroom_host.broker.api.connect import errors, messages
from strongroom_proto.errors import Code, StrongroomError

STALLED_SECONDS = 60  # for the caller to take each part
_PART = 256 << 10


class CallerLeftError(StrongroomError):
    def __init__(self) -> None:
        super().__init__(Code.CANCELLED, "The caller went away.")


class Reply:
    def __init__(self, request: web.BaseRequest) -> None:
        self._request = request
        self._sending: asyncio.Task[bool] | None = None
        self.response = web.StreamResponse(headers={"Server": "strongroom"})

    def invite_the_body(self) -> None:
        if transport := self._request.transport:
            transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    async def fail(self, error: StrongroomError) -> None:
        response = self.response
        response.set_status(errors.http_status_of(error))
        response.content_type = "application/json"
        if response.status == 405:
            response.headers["Allow"] = "POST"
        if error.retry_after is not None:
            response.headers["Retry-After"] = str(math.ceil(error.retry_after))
        await self.send_whole(messages.as_json(errors.describe(error)))

    async def send_whole(self, body: bytes) -> None:
        self.response.content_length = len(body)
        await self.send(body * (self._request.method != "HEAD"))

    async def send(self, data: bytes) -> None:
        """The data goes out even if this is cancelled, so a deadline tears no message."""
        self._sending = asyncio.create_task(self._send_after(self._sending, data))
        if not await asyncio.shield(self._sending):
            raise CallerLeftError

    async def _send_after(self, earlier: "asyncio.Task[bool] | None", data: bytes) -> bool:
        if earlier and not await earlier:
            return False
        try:
            await self.response.prepare(self._request)
            for start in range(0, len(data), _PART):
                async with asyncio.timeout(STALLED_SECONDS):
                    await self.response.write(data[start : start + _PART])
        except OSError:
            if transport := self._request.transport:
                transport.abort()
            return False
        return True

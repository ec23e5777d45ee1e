"""Reading a reply's body, so that one that was cut short fails and never just ends.

aiohttp leaves gaps here. It accepts half a gzip stream, takes a reset for the end of a body that
has no stated length, and after a bad chunk header leaves its reader waiting.
"""

import asyncio
import ssl
import zlib
from collections.abc import AsyncIterator, Callable
from typing import Self, cast

import aiohttp
from aiohttp.connector import Connection

from strongroom_proto.errors import Code, StrongroomError

_READABLE = ("identity", "gzip", "deflate")
_FRAMING = ("Content-Length", "Transfer-Encoding")
_STEP = 1024  # of compressed data, which inflates to at most a thousand times as much
_PIECE = 256 << 10


class StrictResponse(aiohttp.ClientResponse):
    """Its body fails if its connection does before the body is known to be whole."""

    async def start(self, connection: Connection) -> Self:
        if not (transport := connection.transport):
            raise aiohttp.ServerDisconnectedError
        if not isinstance(watcher := transport.get_protocol(), _Watcher):
            transport.set_protocol(watcher := _Watcher(transport))
        await super().start(connection)
        watcher.on_loss = self._connection_lost
        if watcher.lost_cleanly is not None:
            self._connection_lost(watcher.lost_cleanly)
        return self

    def _connection_lost(self, cleanly: bool) -> None:
        ends_with_the_connection = not any(name in self.headers for name in _FRAMING)
        if not self.content.is_eof() or (ends_with_the_connection and not cleanly):
            self.content.set_exception(aiohttp.ClientPayloadError())


class _Watcher(asyncio.Protocol):
    """Passes everything on to aiohttp's own protocol, and sees how the connection ends."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._inner = cast(asyncio.Protocol, transport.get_protocol())
        self._tls: ssl.SSLObject | None = transport.get_extra_info("ssl_object")
        self.lost_cleanly: bool | None = None
        self.on_loss: Callable[[bool], None] = lambda cleanly: None

    def data_received(self, data: bytes) -> None:
        self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost_cleanly = not exc and (not self._tls or _closed_by_peer(self._tls))
        self._inner.connection_lost(exc)
        self.on_loss(self.lost_cleanly)


def _closed_by_peer(tls: ssl.SSLObject) -> bool:
    """Without TLS's closing alert, anyone on the path may have ended it: RFC 9112, section 9.8."""
    try:
        return not tls.read(1)
    except ssl.SSLError as error:
        return isinstance(error, ssl.SSLZeroReturnError)


class Body:
    """Gives the body decompressed. `ended` becomes true only when all of it has been read."""

    def __init__(self, response: aiohttp.ClientResponse, limit: int) -> None:
        headers = response.headers
        encoding = ",".join(headers.getall("Content-Encoding", [""])).lower() or "identity"
        framing = ",".join(headers.getall("Transfer-Encoding", ["chunked"])).lower()
        if encoding not in _READABLE or framing != "chunked" or response.status < 200:
            message = "The reply is in an encoding that the gateway cannot check for credentials."
            raise StrongroomError(Code.DESTINATION_FAILED, message)
        self.size = response.content_length if encoding == "identity" else None
        self.absent = response.method == "HEAD" or response.status in (204, 304)
        self.ended = False
        self._content, self._left = response.content, limit
        compressed = encoding != "identity" and not self.absent and response.content_length != 0
        self._inflater = _Inflater(encoding) if compressed else None

    def read_nowait(self) -> bytes:
        return self._decoded(b"" if self._has_backlog() else self._content.read_nowait())

    async def read(self) -> bytes:
        """May be cancelled, and loses nothing then. May return nothing before the end."""
        return self._decoded(b"" if self._has_backlog() else await self._content.readany())

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while not self.ended:
            yield await self.read()

    def _has_backlog(self) -> bool:
        return bool(self._inflater and self._inflater.backlog)

    def _decoded(self, data: bytes) -> bytes:
        if self._inflater:
            data = self._inflater.feed(data)
        self._left -= len(data)
        if self._left < 0:
            raise StrongroomError(Code.DESTINATION_FAILED, "The reply is too large.")
        if self._content.at_eof() and not self._has_backlog():
            if error := self._content.exception():  # aiohttp marks the end of a failed body too
                raise error
            if self._inflater and not self._inflater.whole:
                raise aiohttp.ClientPayloadError
            self.ended = True
        return data


class _Inflater:
    """gzip, which may have several members, or deflate, which some servers send with no header."""

    def __init__(self, encoding: str) -> None:
        self.backlog, self.whole = bytearray(), False
        self._encoding = encoding
        self._stream: zlib._Decompress | None = None

    def feed(self, data: bytes) -> bytes:
        self.backlog += data
        inflated = bytearray()
        while self.backlog and len(inflated) < _PIECE:
            step = bytes(self.backlog[:_STEP])
            del self.backlog[:_STEP]
            inflated += self._inflate(step)
        return bytes(inflated)

    def _inflate(self, step: bytes) -> bytes:
        if self.whole and not (step := step.lstrip(b"\0\r\n")):  # padding
            return b""
        if self.whole or not self._stream:
            self._stream = zlib.decompressobj(self._window_bits(step[0]))
        try:
            inflated = self._stream.decompress(step)
        except zlib.error:
            raise aiohttp.ClientPayloadError from None
        self.whole, self.backlog[:0] = self._stream.eof, self._stream.unused_data
        return inflated

    def _window_bits(self, first_byte: int) -> int:
        if self._encoding == "gzip":
            return zlib.MAX_WBITS | 16
        return zlib.MAX_WBITS if first_byte & 0xF == zlib.DEFLATED else -zlib.MAX_WBITS

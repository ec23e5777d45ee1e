"""The broker's address. It reads a connection's first bytes, and passes all of it on.

TLS goes to the enclave's API, a request for a release to the launcher's own pages, and any other
HTTP to the enclave's door. The launcher can read none of the TLS, and stewards trust none of it.
"""

import asyncio
import logging
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path
from typing import cast

from aiohttp import web

from strongroom_host.broker.api.listening import notice_lost_peers
from strongroom_host.broker.settings.broker import split_address
from strongroom_host.image.folder import read_folder
from strongroom_host.image.manifest import DESCRIPTION, SBOM
from strongroom_manifests.gramine import LOADER
from strongroom_proto import sealed
from strongroom_proto.errors import Code, StrongroomError

TLS, FOR_A_RELEASE = b"\x16", f"GET {sealed.RELEASES}/".encode()

_FIRST_SECONDS = 20
# Strangers must not use up the enclave's 1,024 files. Over HTTP only stewards stay, and they ping.
_MOST_TLS, _MOST_HTTP, _SILENT_SECONDS = 640, 64, 30
_ANY_TLS = -1  # counted in place of a port
_SILENT = logging.Logger("requests", logging.CRITICAL)  # or bad requests could fill the log


@asynccontextmanager
async def forwarding(
    address: str,
    port_for: Callable[[bytes], int],
    capped: bool = True,
    taken: Counter[int] | None = None,
) -> AsyncIterator[None]:
    """`port_for` is given the first bytes, and gives a port on loopback, or 0 if it has none yet.

    A monitor is not `capped`: it drops its oldest connection, so that no probe is refused.
    Addresses that are given the same `taken` share one cap on TLS connections.
    """
    loop, visits = asyncio.get_running_loop(), set[asyncio.Task[None]]()
    open_to = Counter[int]() if taken is None else taken

    async def pass_on(outer: _End) -> None:
        with suppress(OSError):
            async with asyncio.timeout(_FIRST_SECONDS):
                first = await outer.first_bytes()
            port, is_tls = port_for(first), first.startswith(TLS)
            kind = _ANY_TLS if is_tls else port
            if not port or (capped and open_to[kind] >= (_MOST_TLS if is_tls else _MOST_HTTP)):
                return
            open_to[kind] += 1
            try:
                _, inner = await loop.create_connection(_End, "127.0.0.1", port)
                with closing(inner):
                    outer.join(inner)
                    await outer.wait_until_lost(None if is_tls else _SILENT_SECONDS)
            finally:
                open_to[kind] -= 1

    def visited(outer: _End) -> None:
        visits.add(visit := asyncio.create_task(pass_on(outer)))
        visit.add_done_callback(visits.discard)
        visit.add_done_callback(lambda _: outer.close())

    try:
        server = await loop.create_server(lambda: _End(visited), *split_address(address))
    except (OSError, ValueError) as error:
        number = getattr(error, "errno", 0) or 0
        cause = os.strerror(number).lower() if number > 0 else error
        message = f"The launcher cannot listen on {address}: {cause}."
        raise StrongroomError(Code.UNSUPPORTED, message, "Stop what is using it.") from None
    for listener in server.sockets:
        notice_lost_peers(listener)
    try:
        yield
    finally:
        server.close()
        for visit in visits:
            visit.cancel()


class _End(asyncio.Protocol):
    """One socket. It writes what it reads straight to the other, so a piece wakes no task."""

    def __init__(self, on_connected: Callable[["_End"], None] = lambda _: None) -> None:
        self._on_connected, self._heard = on_connected, time.monotonic()
        self._other: _End | None = None
        self._early = b""  # what came before it was joined to the other
        self._has_begun, self._is_lost = asyncio.Event(), asyncio.Event()

    async def first_bytes(self) -> bytes:
        await self._has_begun.wait()
        if self._is_lost.is_set():
            raise ConnectionError
        return self._early[: len(FOR_A_RELEASE)]

    def join(self, other: "_End") -> None:
        self._other, other._other = other, self
        for source, target in (self, other), (other, self):
            source._transport.resume_reading()
            source.data_received(source._early)
            source._early = b""
            if source._is_lost.is_set():
                target.close()

    async def wait_until_lost(self, patience: float | None) -> None:
        """It is dropped once it has sent nothing for that long."""
        while patience and (left := self._heard + patience - time.monotonic()) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(left):
                    await self._is_lost.wait()
                    return
        if patience:
            self._transport.abort()
        await self._is_lost.wait()

    def close(self) -> None:
        """After it has sent what it holds."""
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._on_connected(self)

    def data_received(self, data: bytes) -> None:
        self._heard = time.monotonic()
        if not self._other:
            self._early += data
            if len(self._early) >= len(FOR_A_RELEASE):
                self._transport.pause_reading()
                self._has_begun.set()
        elif not self._other._transport.is_closing():
            self._other._transport.write(data)

    def pause_writing(self) -> None:
        if self._other:
            self._other._transport.pause_reading()

    def resume_writing(self) -> None:
        if self._other:
            self._other._transport.resume_reading()

    def connection_lost(self, _: Exception | None) -> None:
        self._is_lost.set()
        self._has_begun.set()
        if self._other:
            self._other.close()


@asynccontextmanager
async def showing(releases: Path) -> AsyncIterator[int]:
    """What a steward needs to judge a release and to rebuild it, all public. Gives the port."""

    def read(measurement: str, digest: str) -> bytes:
        image = read_folder(releases / measurement)
        own = {image.files.get(name) for name in (DESCRIPTION, SBOM, LOADER)}
        if digest and digest not in {*own, *image.source.values()}:
            raise FileNotFoundError
        return image.read(digest) if digest else image.data

    async def answer(request: web.Request) -> web.Response:
        try:
            asked = request.match_info["measurement"], request.match_info["digest"]
            response = web.Response(body=await asyncio.to_thread(read, *asked))
        except (StrongroomError, OSError):
            response = web.Response(status=404)
        response.force_close()  # the next request may be for the door
        return response

    app = web.Application()
    app.router.add_get(sealed.RELEASES + "/{measurement:[0-9a-f]{64}}/{digest:[0-9a-f]*}", answer)
    await (runner := web.AppRunner(app, access_log=None, logger=_SILENT)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()

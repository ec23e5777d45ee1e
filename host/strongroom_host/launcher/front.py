"""The broker's one address. It reads a connection's first bytes, and passes all of it on.

TLS goes to the enclave's API, a request for a release to the launcher's own pages, and any other
HTTP to the enclave's door. The launcher can read none of the TLS, and stewards trust none of it.
"""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from aiohttp import web

from strongroom_host.broker.settings.broker import split_address
from strongroom_host.image.folder import read_folder
from strongroom_host.image.manifest import DESCRIPTION, SBOM
from strongroom_manifests.gramine import LOADER
from strongroom_proto import sealed
from strongroom_proto.errors import Code, StrongroomError

TLS, FOR_A_RELEASE = b"\x16", f"GET {sealed.RELEASES}/".encode()

_PIECE, _FIRST_SECONDS = 1 << 20, 20
# Strangers must not use up the enclave's 1,024 files. Over HTTP only stewards stay, and they ping.
_MOST_TLS, _MOST_HTTP, _SILENT_SECONDS = 640, 64, 30
_SILENT = logging.Logger("requests", logging.CRITICAL)  # or bad requests could fill the log


@asynccontextmanager
async def forwarding(
    address: str, port_for: Callable[[bytes], int], capped: bool = True
) -> AsyncIterator[None]:
    """`port_for` is given the first bytes, and gives a port on loopback.

    A monitor is not `capped`: it drops its oldest connection, so that no probe is refused.
    """
    connections: set[asyncio.StreamWriter] = set()

    open_to = Counter[int]()

    async def pass_on(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connections.add(writer)
        # Python 3.11 prints a traceback for each that the launcher's end cancels.
        with suppress(OSError, EOFError, asyncio.CancelledError):
            async with asyncio.timeout(_FIRST_SECONDS):
                first = await reader.readexactly(len(FOR_A_RELEASE))
            port, is_tls = port_for(first), first.startswith(TLS)
            if not capped or open_to[port] < (_MOST_TLS if is_tls else _MOST_HTTP):
                open_to[port] += 1
                try:
                    answers, inner = await asyncio.open_connection("127.0.0.1", port, limit=_PIECE)
                    inner.write(first)
                    patience = None if is_tls else _SILENT_SECONDS
                    await asyncio.gather(_copy(reader, inner, patience), _copy(answers, writer))
                finally:
                    open_to[port] -= 1
        connections.discard(writer)
        writer.close()

    try:
        server = await asyncio.start_server(pass_on, *split_address(address), limit=_PIECE)
    except (OSError, ValueError) as error:
        number = getattr(error, "errno", 0) or 0
        cause = os.strerror(number).lower() if number > 0 else error
        message = f"The launcher cannot listen on {address}: {cause}."
        raise StrongroomError(Code.UNSUPPORTED, message, "Stop what is using it.") from None
    try:
        yield
    finally:
        server.close()
        for writer in connections:
            writer.close()


async def _copy(
    source: asyncio.StreamReader, target: asyncio.StreamWriter, patience: float | None = None
) -> None:
    with suppress(OSError):
        while True:
            async with asyncio.timeout(patience):
                if not (data := await source.read(_PIECE)):
                    break
            target.write(data)
            await target.drain()
    target.close()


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

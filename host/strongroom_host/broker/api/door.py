"""What a sealed broker serves over plain HTTP. Nothing here rests on the transport.

Stewards attest their own connections. The names of missing stewards are no secret, and are only
advice. The first profile comes with a quote.
"""

import json
import logging
from contextlib import suppress

import msgspec
from aiohttp import WSMsgType, web

from strongroom_host.broker import clock
from strongroom_host.broker.operations.stewards import Stewards
from strongroom_proto import sealed
from strongroom_proto.errors import StrongroomError

_MAX_FRAME, _SILENT_SECONDS = 1 << 20, 10
_SILENT = logging.Logger("requests", logging.CRITICAL)  # or bad requests could fill the log


class Door:
    def __init__(self, stewards: Stewards) -> None:
        self._stewards = stewards
        self.first_profile: dict[str, str] = {}  # once the broker is unlocked

    async def open(self) -> int:
        """On loopback. Gives the port."""
        app = web.Application()
        app.router.add_get(sealed.STEWARD, self._steward)
        app.router.add_get(sealed.WAITING, self._waiting)
        app.router.add_get(sealed.FIRST_PROFILE, self._first_profile)
        runner = web.AppRunner(app, access_log=None, logger=_SILENT, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return int(runner.addresses[0][1])

    async def _steward(self, request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(
            receive_timeout=_SILENT_SECONDS * 3,
            heartbeat=_SILENT_SECONDS,
            compress=False,
            max_msg_size=_MAX_FRAME,
        )

        async def receive() -> bytes:
            if (message := await socket.receive()).type != WSMsgType.BINARY:
                raise ConnectionError
            return bytes(message.data)

        await socket.prepare(request)
        with suppress(ConnectionError, TimeoutError):
            try:
                await self._stewards.converse(receive, socket.send_bytes)
            except StrongroomError as error:
                await socket.send_str(f"{error.message} {error.hint}")
        return socket

    async def _waiting(self, _: web.Request) -> web.Response:
        is_waiting = not self.first_profile or self._stewards.are_too_few
        return web.json_response(self._stewards.missing if is_waiting else [])

    async def _first_profile(self, _: web.Request) -> web.Response:
        with suppress(StrongroomError):
            if self.first_profile:
                await self._stewards.witness(clock.now())
                statement = await self._stewards.state(json.dumps(self.first_profile))
                return web.Response(body=msgspec.json.encode(statement))
        raise web.HTTPServiceUnavailable

"""Accepts connections, and shakes hands with each by the certificates of that moment."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable, Iterable
from contextlib import suppress

from aiohttp import web

from strongroom_host.broker.api.connect import call
from strongroom_host.broker.api.connect.places import Places
from strongroom_host.broker.api.dispatch import Route
from strongroom_host.broker.api.open_calls import CLEAN_UP_SECONDS, OpenCalls

log = logging.getLogger("strongroom.broker")

HANDSHAKE_SECONDS = 10
IDLE_SECONDS = 120  # until a request's headers have all come
_CLOSING_SECONDS = 0.1  # for connections, once their calls have ended

_SILENT = logging.Logger("requests", logging.CRITICAL)  # it would quote a malformed request


class HttpServer(web.Server):
    def __init__(
        self, routes: Iterable[Route], tls: Callable[[], ssl.SSLContext], listener: socket.socket
    ) -> None:
        """It serves from now on. `listener` is closed when it stops."""
        super().__init__(
            self._answer,
            handler_cancellation=True,  # when the caller hangs up
            keepalive_timeout=IDLE_SECONDS,
            auto_decompress=False,
            access_log=None,
            logger=_SILENT,
        )
        self._routes = {route.path: route for route in routes}
        self._tls, self._listener, self._places = tls, listener, Places()
        self._calls = OpenCalls()
        listener.setblocking(False)
        self._tasks = {asyncio.create_task(self._accept())}

    async def stop(self, grace: float) -> None:
        """Cancels the calls that are open after `grace` seconds, and waits for them to clean up."""
        for task in self._tasks:
            task.cancel()
        await asyncio.wait([*self._tasks])
        self._listener.close()
        self.pre_shutdown()
        await self._calls.wait(grace)
        self._calls.cancel()
        await self._calls.wait(CLEAN_UP_SECONDS)
        await self.shutdown(_CLOSING_SECONDS)

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        certificate = transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
        self._places.take(handler, certificate, transport.abort)

    def connection_lost(
        self, handler: web.RequestHandler, exc: BaseException | None = None
    ) -> None:
        super().connection_lost(handler, exc)
        self._places.leave(handler)

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        self._calls.add_current_task()
        try:
            return await call.answer(self._routes, self._places, request)
        except Exception:
            log.exception("An HTTP request failed unexpectedly.")
            raise

    async def _accept(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
            except BlockingIOError:
                await _readable(self._listener)
                continue
            except OSError:  # such as too many open files
                await asyncio.sleep(0.1)
                continue
            if self._places.make_room():
                self._tasks.add(handshake := asyncio.create_task(self._shake_hands(connection)))
                self._places.take(handshake, b"", handshake.cancel)
                handshake.add_done_callback(self._tasks.discard)
                handshake.add_done_callback(self._places.leave)
            else:
                connection.close()
            await asyncio.sleep(0)  # so the handshake begins, and a flood starves nothing else

    async def _shake_hands(self, connection: socket.socket) -> None:
        try:
            context = self._tls()
        except OSError as error:
            log.error("The certificate for HTTP could not be loaded: %s", error)
            connection.close()
            return
        with suppress(OSError):
            await asyncio.get_running_loop().connect_accepted_socket(
                self, connection, ssl=context, ssl_handshake_timeout=HANDSHAKE_SECONDS
            )


async def _readable(listener: socket.socket) -> None:
    """asyncio's `sock_accept` fails if a connection comes just as it is cancelled."""
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(listener, is_readable.set)
    try:
        await is_readable.wait()
    finally:
        loop.remove_reader(listener)

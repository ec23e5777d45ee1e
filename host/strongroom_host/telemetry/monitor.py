"""/livez, /readyz and /metrics, over plain HTTP, for anyone who can reach the port.

It has a thread and an event loop of its own, so it answers when the process is stuck, and a slow
client costs a socket but no thread. When sockets run short the oldest is dropped: refusing the
newest would let idle connections fail a probe, and so have the process killed.
"""

import asyncio
import logging
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from http import HTTPStatus

from aiohttp import web
from prometheus_client import Gauge, disable_created_metrics, generate_latest

from strongroom_proto.errors import Code, StrongroomError, quoted

Reasons = Callable[[], Sequence[str]]
_Answer = tuple[HTTPStatus, bytes]

_MAX_CONNECTIONS = 64
_CONNECTION_SECONDS, _CHECK_SECONDS = 10, 8
_PAUSE_SECONDS = 0.05  # between two workings-out of one page, however many ask
_HEADERS = {
    "Content-Type": "text/plain; version=0.0.4; charset=utf-8",
    "Allow": "GET, HEAD",
    "Server": "strongroom",
}

_READY = Gauge("strongroom_ready", "1 if /readyz would answer 200.")
log = logging.getLogger("strongroom.monitor")
_SILENT = logging.Logger("requests", logging.CRITICAL)  # or bad requests could fill the log


@contextmanager
def monitoring(
    address: str | socket.socket,
    unready: Reasons,
    stuck: Reasons = tuple,
    refresh: Callable[[], None] = lambda: None,
) -> Iterator[None]:
    """Serves until the block ends, unless `address` is "". A listening socket is closed then.

    The functions are called on other threads. `refresh` sets gauges before a scrape.
    Anyone may read the reasons.
    """
    if not address:
        yield
        return

    def metrics() -> _Answer:
        _READY.set(_verdict(unready)[0] == HTTPStatus.OK)
        refresh()
        return HTTPStatus.OK, generate_latest()

    disable_created_metrics()  # type: ignore[no-untyped-call]
    pages = {
        "/livez": _Page(lambda: _verdict(stuck)),
        "/readyz": _Page(lambda: _verdict(unready)),
        "/metrics": _Page(metrics),
    }
    stop: Future[None] = Future()
    with _listen(address) if isinstance(address, str) else address as listener:
        serving = _serve(pages, listener, stop)
        thread = threading.Thread(target=asyncio.run, args=[serving], name="monitor", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set_result(None)
            thread.join()


class _Page:
    """Worked out once for all who are waiting, and never before they asked."""

    def __init__(self, work: Callable[[], _Answer]) -> None:
        self._work, self._turn = work, asyncio.Lock()
        self._next: asyncio.Task[_Answer] | None = None

    async def get(self) -> _Answer:
        self._next = self._next or asyncio.create_task(self._work_out())
        try:
            return await asyncio.wait_for(asyncio.shield(self._next), _CHECK_SECONDS)
        except TimeoutError:
            return HTTPStatus.SERVICE_UNAVAILABLE, b"The check has not finished.\n"

    async def _work_out(self) -> _Answer:
        await self._turn.acquire()
        self._next = None
        answer: Future[_Answer] = Future()
        try:
            # Not an executor's thread, for which the process would wait as it ends.
            threading.Thread(target=self._run, args=[answer], daemon=True).start()
            return await asyncio.wrap_future(answer)
        finally:
            asyncio.get_running_loop().call_later(_PAUSE_SECONDS, self._turn.release)

    def _run(self, answer: "Future[_Answer]") -> None:
        if answer.set_running_or_notify_cancel():
            try:
                answer.set_result(self._work())
            except Exception:
                log.exception("A page of the monitor failed.")
                answer.set_result((HTTPStatus.INTERNAL_SERVER_ERROR, b"See the log.\n"))


async def _serve(pages: dict[str, _Page], listener: socket.socket, stop: "Future[None]") -> None:
    async def answer(request: web.BaseRequest) -> web.Response:
        if request.path not in pages:
            status, body = HTTPStatus.NOT_FOUND, b"There are /livez, /readyz and /metrics.\n"
        elif request.method not in ("GET", "HEAD"):
            status, body = HTTPStatus.METHOD_NOT_ALLOWED, b"Use GET.\n"
        else:
            status, body = await pages[request.path].get()
        response = web.Response(status=status, body=body, headers=_HEADERS)
        response.force_close()
        return response

    def attend() -> web.RequestHandler:
        for oldest in server.connections[:-_MAX_CONNECTIONS]:
            oldest.force_close()
        return server()

    loop = asyncio.get_running_loop()
    server = web.Server(
        answer, access_log=None, logger=_SILENT, auto_decompress=False, lingering_time=0
    )
    listening = await loop.create_server(attend, sock=listener, backlog=_MAX_CONNECTIONS // 2)
    stopping = asyncio.wrap_future(stop)
    while not stopping.done():  # One sweep, as a timer for each would keep closed ones in memory.
        earlier = server.connections
        await asyncio.wait([stopping], timeout=_CONNECTION_SECONDS)
        for connection in earlier:
            connection.force_close()
    listening.close()
    for connection in server.connections:
        connection.force_close()


def _verdict(check: Reasons) -> _Answer:
    try:
        reasons = check()
    except Exception:
        log.exception("A check of the monitor failed.")
        reasons = ["The check failed: see the log."]
    if reasons:
        return HTTPStatus.SERVICE_UNAVAILABLE, "".join(f"{reason}\n" for reason in reasons).encode()
    return HTTPStatus.OK, b"ok\n"


def _listen(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    host = host.removeprefix("[").removesuffix("]")
    if not (host and port.isascii() and port.isdigit() and len(port) < 6 and 0 < int(port) < 65536):
        message = f"--monitor cannot be {quoted(address)}."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Give HOST:PORT, like 0.0.0.0:9464.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, int(port)), family=family, dualstack_ipv6=host == "::")
    except (OSError, ValueError, TypeError) as error:
        cause = (
            getattr(error, "strerror", "") or "it is not an address of this machine"
        ).partition(" (")[0]
        raise StrongroomError(
            Code.UNSUPPORTED,
            f"The monitor cannot listen on {quoted(address)}: {cause.lower()}.",
            "Stop what is using it, or change --monitor.",
        ) from None

"""The code flow for a command: the browser comes back to a port on loopback (RFC 8252)."""

import asyncio
import logging
import socket
from collections.abc import Callable

from aiohttp import web

from strongroom._sso.exchange import Applicant
from strongroom._sso.provider import CodeFlow, Provider
from strongroom_proto.errors import Code, StrongroomError

_MINUTES = 10
_SILENT = logging.Logger("requests", logging.CRITICAL)


def id_token(
    provider: Provider, applicant: Applicant, port: int, show: Callable[[str], None]
) -> str:
    """`show` is given the URL to open.

    A false broker can name a false provider, which sends the browser on to the real one and is then
    handed its code. So a sealed broker's codes come to a path of their own (RFC 8252, section
    8.10), which is served only if a steward has vouched for the broker.
    """
    path = "/sealed" if applicant.sealed else "/callback"
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError:
        message = f"The login cannot listen on port {port}."
        raise StrongroomError(Code.UNSUPPORTED, message, "Choose another --port.") from None
    with listener:
        back = f"http://127.0.0.1:{listener.getsockname()[1]}{path}"
        flow = provider.begin(back, applicant.nonce)
        show(flow.url)
        query = asyncio.run(_wait_for_the_browser(listener, path, flow))
    return provider.finish(flow, query)


async def _wait_for_the_browser(
    listener: socket.socket, path: str, flow: CodeFlow
) -> dict[str, str]:
    answers = asyncio.Queue[dict[str, str]]()

    async def callback(request: web.Request) -> web.Response:
        """Any page or program can send a request here, and must not end the login by it."""
        if not flow.is_answered_by(request.query):
            return web.Response(status=400, text="This is not the login that is under way.\n")
        answers.put_nowait(dict(request.query))
        return web.Response(text="You can close this tab. The terminal shows the result.\n")

    app = web.Application()
    app.router.add_get(path, callback)
    runner = web.AppRunner(app, access_log=None, logger=_SILENT, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        return await asyncio.wait_for(answers.get(), _MINUTES * 60)
    except TimeoutError:
        message = f"Nobody signed in within {_MINUTES} minutes."
        hint = "If the browser is on another machine, give --device."
        raise StrongroomError(Code.DEADLINE_EXCEEDED, message, hint) from None
    finally:
        await runner.cleanup()

"""HTTP: each request passes a gate, and is then a call of one page's function."""

import asyncio
import socket
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.resources import files

from aiohttp import web
from aiohttp.typedefs import Middleware

from strongroom_proto.errors import REFUSED, USAGE, Code, StrongroomError
from strongroom_tower.gate import HEADERS, HOURS, FormGate, Gate, Shut
from strongroom_tower.outages import is_outage
from strongroom_tower.pages import ACTIONS, PAGES, stop
from strongroom_tower.rendering import Frame, Renderer
from strongroom_tower.repeats import Repeats
from strongroom_tower.visit import Done, Download, Page, Tower, Visit

_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
_Outcome = Page | Download | Done | StrongroomError
_View = Callable[..., Page | Download | Done]
_FAILED = "That did not work"
_STATIC = {"tower.css": "text/css", "live.js": "text/javascript", "mark.svg": "image/svg+xml"}
_STATIC |= {"inbox.css": "text/css"}


async def serve(tower: Tower, port: int, on_ready: Callable[[str], None]) -> None:
    """For one person, on loopback. `on_ready` is given the link."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError:
        message = f"The tower cannot listen on port {port}."
        raise StrongroomError(Code.UNSUPPORTED, message, "Choose another --port.") from None
    gate = Gate(listener.getsockname()[1])
    runner = web.AppRunner(
        _for_one_person(Site(tower, gate), gate), access_log=None, shutdown_timeout=0.1
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        on_ready(gate.link)
        await asyncio.sleep(HOURS * 3600)
    finally:
        await runner.cleanup()


def _for_one_person(site: "Site", gate: Gate) -> web.Application:
    @web.middleware
    async def guard(request: web.Request, handler: _Handler) -> web.StreamResponse:
        try:
            gate.require_host(request.headers.get("Host", ""))
            if request.path != "/enter":
                gate.admit(request.cookies.get(gate.cookie_name, ""), request.headers)
            response = await handler(request)
        except Shut as refusal:
            response = web.Response(status=403, text=f"{refusal}\n")
        except web.HTTPException as error:
            response = web.Response(status=error.status, text=f"{error.reason}.\n")
        except Exception as error:
            traceback.print_exc()
            bug = StrongroomError(Code.INTERNAL, f"Unexpected {type(error).__name__}.")
            response = site.show(Page("error", _FAILED, error=bug), 500)
        response.headers.update(HEADERS)
        return response

    async def enter(request: web.Request) -> web.Response:
        """Not a redirect, which would lack the cookie if another site had shown the link."""
        gate.enter(request.query.get("key", ""))
        response = site.show(Page("enter", "Opening"))
        response.set_cookie(
            gate.cookie_name, gate.cookie, path=gate.root, httponly=True, samesite="Strict"
        )
        return response

    app = application(gate.root, guard, lambda _: site)
    app.router.add_get("/enter", enter, allow_head=False)
    return app


def application(
    root: str, guard: Middleware, site_of: Callable[[web.Request], "Site"]
) -> web.Application:
    """`site_of` is asked only about a request that `guard` has let through."""

    async def handle(view: _View, request: web.Request) -> web.StreamResponse:
        return await site_of(request).handler(view)(request)

    app = web.Application(client_max_size=16 << 10, middlewares=[guard])
    for name, kind in _STATIC.items():
        app.router.add_get(root + name, _static(name, kind))
    for method, views in (("GET", PAGES), ("POST", ACTIONS)):
        for path, view in views.items():
            app.router.add_route(method, root + path, partial(handle, view))
    return app


def is_static(name: str) -> bool:
    return name in _STATIC


class Site:
    """All that the tower holds for one person."""

    def __init__(self, tower: Tower, gate: FormGate) -> None:
        self._tower, self.gate, self._repeats = tower, gate, Repeats[_Outcome]()
        self.identity_id = tower.identity.id
        self.is_refused = False  # whether the broker has stopped taking its certificate
        self._renderer = Renderer(tower, gate, lambda: self._repeats.actions_done)
        self._notice = ""  # of the last action, for the page that follows it
        # Slow pages must not hold up the stop button.
        self._threads = {kind: ThreadPoolExecutor(4, kind) for kind in ("pages", "stop", "POST")}

    def show(self, page: Page, status: int = 200) -> web.Response:
        return _html(self._renderer.page(page), status)

    def close(self) -> None:
        """Work that is under way fails at its next call to the broker."""
        self._tower.broker.channel.close()

    def handler(self, view: _View) -> _Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            given, notice = dict(request.query), ""
            if request.method == "POST":
                given = {name: str(value) for name, value in (await request.post()).items()}
                self.gate.admit_form(given.get("token", ""), request.headers)
            elif "X-Live" not in request.headers:
                notice, self._notice = self._notice, ""
            # A signature can wait minutes for a rebuild, so only stopping has the POST threads.
            stops = request.method == "POST" and view.__module__ == stop.__name__
            pool = "POST" if stops else "stop" if view is stop.show else "pages"
            in_thread = partial(asyncio.get_running_loop().run_in_executor, self._threads[pool])
            visit = Visit(self._tower, given)
            work = partial(in_thread, self._outcome, view, request, visit)
            if request.method == "POST":
                outcome = await self._repeats.once((request.path, *sorted(given.items())), work)
            else:
                outcome = await work()
            if isinstance(outcome, Done):
                self._notice = outcome.notice
                return web.Response(
                    status=303, headers={"Location": self._renderer.url(*outcome.path)}
                )
            section = request.path.removeprefix(self.gate.root).partition("/")[0]
            frame = Frame(section, given, notice, visit.now)
            return await in_thread(self._response, outcome, frame)

        return handle

    def _outcome(self, view: _View, request: web.Request, visit: Visit) -> _Outcome:
        try:
            # Stopping must work even when the log is in doubt.
            if view.__module__ != stop.__name__:
                self._tower.witness.look()
            with self._tower.broker.errors():
                return view(visit, **request.match_info)
        except StrongroomError as error:
            self.is_refused |= error.code == Code.UNAUTHENTICATED and not is_outage(error)
            return error

    def _response(self, outcome: Page | Download | StrongroomError, frame: Frame) -> web.Response:
        if isinstance(outcome, Download):
            saved = {"Content-Disposition": f'attachment; filename="{outcome.name}"'}
            return web.Response(body=outcome.data, content_type="application/json", headers=saved)
        if isinstance(outcome, Page):
            return _html(self._renderer.page(outcome, frame))
        status = {USAGE: 400, REFUSED: 403}.get(outcome.code.exit_code, 502)
        status = 404 if outcome.code == Code.NOT_FOUND else status
        return _html(self._renderer.page(Page("error", _FAILED, error=outcome), frame), status)


def _html(text: str, status: int = 200) -> web.Response:
    return web.Response(status=status, text=text, content_type="text/html")


def _static(name: str, kind: str) -> _Handler:
    text = files(__package__).joinpath("static", name).read_text("utf-8")

    async def handle(_: web.Request) -> web.Response:
        return web.Response(text=text, content_type=kind)

    return handle

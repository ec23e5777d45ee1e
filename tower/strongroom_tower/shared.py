"""One tower for a company's people, over TLS. Each signs in, and has a site of their own.

1. Signing in makes a key, and gets a certificate for it as `login --sso` does. Neither is saved.
2. Its cookie leads to that person's connection, caches, notices, form token and threads.
3. A session ends at sign-out, with its certificate, when it is idle, or when the broker refuses
   that certificate. The key is then forgotten.
"""

import asyncio
import logging
import re
import secrets
import ssl
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from urllib.parse import urlencode

from aiohttp import web
from aiohttp.typedefs import Handler
from cachetools import TTLCache
from jinja2 import Environment, PackageLoader

from strongroom._broker.connection import Connection
from strongroom._sso.exchange import Applicant
from strongroom._sso.provider import CodeFlow, Provider
from strongroom_proto import pem
from strongroom_proto.errors import REFUSED, Code, StrongroomError
from strongroom_proto.text import visible
from strongroom_tower import server
from strongroom_tower.gate import HEADERS, FormGate, Shut, is_from_another_site
from strongroom_tower.visit import Tower

IDLE_SECONDS = 1800
MAX_SESSIONS, MAX_SESSIONS_EACH = 500, 5
_MAX_SIGN_INS, _SIGN_IN_SECONDS = 10_000, 600  # that have begun. A further one ends the oldest
_SWEEP_SECONDS = 10
# With this prefix, no other host of the company's domain can set them.
_SESSION, _SIGN_IN = "__Host-tower", "__Host-tower-sign-in"
_SIGNED_OUT = "signed-out"  # in place of a session's id
_SITE = web.RequestKey("site", server.Site)
_SILENT = logging.Logger("requests", logging.CRITICAL)  # or bad requests could fill the log


@dataclass(frozen=True)
class _SigningIn:
    applicant: Applicant
    flow: CodeFlow
    next_path: str


@dataclass
class Session:
    site: server.Site
    expires: float
    last_used: float


class Sessions:
    def __init__(self) -> None:
        self._open: dict[str, Session] = {}  # by cookie, oldest first

    def add(self, site: server.Site, expires: float) -> str:
        """Gives its cookie. Nobody's sign-in ends anyone else's session."""
        own = [
            key for key, other in self._open.items() if other.site.identity_id == site.identity_id
        ]
        if len(own) >= MAX_SESSIONS_EACH:
            self.end(own[0])
        if len(self._open) >= MAX_SESSIONS:
            site.close()
            raise StrongroomError(Code.BUSY, f"The tower already has {MAX_SESSIONS} sessions.")
        self._open[cookie := secrets.token_urlsafe(32)] = Session(site, expires, time.time())
        return cookie

    def find(self, cookie: str) -> Session | None:
        session, now = self._open.get(cookie), time.time()
        if session and (
            session.site.is_refused or now >= min(session.expires, session.last_used + IDLE_SECONDS)
        ):
            self.end(cookie)
        return self._open.get(cookie)

    def end(self, cookie: str) -> None:
        if session := self._open.pop(cookie, None):
            session.site.close()

    def end_lapsed(self) -> None:
        for cookie in list(self._open):
            self.find(cookie)

    def end_all(self) -> None:
        for cookie in list(self._open):
            self.end(cookie)


class SharedTower:
    def __init__(
        self,
        origin: str,
        broker: Applicant,
        provider: Provider,
        open_tower: Callable[[Connection], Tower],
    ) -> None:
        """`broker` says only where to sign in. Its key is never used."""
        self._origin, self._broker, self._provider = origin, broker, provider
        self._open_tower, self._sessions = open_tower, Sessions()
        self._signing_in = TTLCache[str, _SigningIn](_MAX_SIGN_INS, _SIGN_IN_SECONDS)
        self._templates = Environment(loader=PackageLoader("strongroom_tower"), autoescape=True)

    async def serve(
        self, host: str, port: int, tls: ssl.SSLContext, on_ready: Callable[[], None]
    ) -> None:
        app = server.application("/", self._guard, lambda request: request[_SITE])
        app.router.add_get("/sign-in", self._sign_in, allow_head=False)
        app.router.add_get("/callback", self._callback, allow_head=False)
        app.router.add_post("/sign-out", self._sign_out)
        runner = web.AppRunner(app, access_log=None, logger=_SILENT, shutdown_timeout=0.1)
        await runner.setup()
        try:
            try:
                await web.TCPSite(runner, host, port, ssl_context=tls).start()
            except OSError:
                message = f"The tower cannot listen on port {port} of {host}."
                raise StrongroomError(Code.UNSUPPORTED, message, "Change --listen.") from None
            on_ready()
            while True:
                await asyncio.sleep(_SWEEP_SECONDS)
                self._sessions.end_lapsed()
        finally:
            await runner.cleanup()
            self._sessions.end_all()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if f"https://{request.headers.get('Host', '').lower()}" != self._origin:
                raise Shut(f"The tower answers only at {self._origin}.")
            is_public = request.path in ("/sign-in", "/callback") or server.is_static(
                request.path[1:]
            )
            response = await (handler(request) if is_public else self._admit(request, handler))
        except Shut as refusal:
            response = web.Response(status=403, text=f"{refusal}\n")
        except web.HTTPException as error:
            response = web.Response(status=error.status, text=f"{error.reason}.\n")
        except StrongroomError as error:
            status = 403 if error.code.exit_code == REFUSED else 502
            response = self._welcome(status, "/", f"{error.message} {error.hint}", ask_again=True)
        except Exception:
            traceback.print_exc()
            response = web.Response(status=500, text=f"{Code.INTERNAL.hint}\n")
        response.headers.update(HEADERS | {"Strict-Transport-Security": "max-age=31536000"})
        return response

    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """A link from elsewhere, such as mail, opens nothing until the person goes on."""
        session = self._sessions.find(cookie := request.cookies.get(_SESSION, ""))
        if session and not is_from_another_site(request.headers):
            if "X-Live" not in request.headers:  # a page that refreshes itself is still idle
                session.last_used = time.time()
            request[_SITE] = session.site
            try:
                return await handler(request)
            except ValueError:  # from gRPC, if the session has ended meanwhile
                if self._sessions.find(cookie):
                    raise
                return self._welcome(401, "/", "Your session has ended.")
        if request.method != "GET":
            return self._welcome(403, "/", "You are not signed in here, so nothing was done.")
        ended = "Your session has ended." if cookie and not session else ""
        said = "You have signed out." if cookie == _SIGNED_OUT else ended
        return self._welcome(401, request.raw_path, said)

    async def _sign_in(self, request: web.Request) -> web.Response:
        next_path, cookie = (
            _within(request.query.get("next", "/")),
            request.cookies.get(_SESSION, ""),
        )
        if is_from_another_site(request.headers):
            return self._welcome(401, next_path)
        if self._sessions.find(cookie) and "again" not in request.query:
            return _redirect(next_path)
        applicant = replace(self._broker, key=pem.key_pem(pem.new_key()))
        # The provider's own session would otherwise let the next person in as the last.
        ask_again = cookie == _SIGNED_OUT or "again" in request.query
        flow = self._provider.begin(f"{self._origin}/callback", applicant.nonce, ask_again)
        self._signing_in[key := secrets.token_urlsafe(32)] = _SigningIn(applicant, flow, next_path)
        self._sessions.end(cookie)
        response = _redirect(flow.url)
        # Lax, as it must come back with the provider's redirect.
        response.set_cookie(
            _SIGN_IN, key, max_age=_SIGN_IN_SECONDS, secure=True, httponly=True, samesite="Lax"
        )
        return response

    async def _callback(self, request: web.Request) -> web.Response:
        """Only in the browser that began it, or one person could sign another in as themselves."""
        begun = self._signing_in.get(key := request.cookies.get(_SIGN_IN, ""))
        if not begun or not begun.flow.is_answered_by(request.query):
            return self._welcome(403, "/", "That sign-in has expired, or began in another browser.")
        del self._signing_in[key]
        cookie = self._sessions.add(
            *await asyncio.to_thread(self._open, begun, dict(request.query))
        )
        # Not a redirect, which would lack the cookie, as the provider's site began it.
        response = self._page(200, go_to=begun.next_path)
        response.del_cookie(_SIGN_IN, secure=True)
        return _with_session(response, cookie)

    def _open(self, begun: _SigningIn, answer: dict[str, str]) -> tuple[server.Site, float]:
        _, own = begun.applicant.sign_in(self._provider.finish(begun.flow, answer))
        with ExitStack() as unless_opened:
            tower = self._open_tower(unless_opened.enter_context(Connection(own)))
            unless_opened.pop_all()
        site = server.Site(tower, FormGate("/", "https", can_sign_out=True))
        return site, pem.expiry_of(own.certificate).timestamp()

    async def _sign_out(self, request: web.Request) -> web.Response:
        request[_SITE].gate.admit_form(str((await request.post()).get("token")), request.headers)
        self._sessions.end(request.cookies[_SESSION])
        return _with_session(_redirect("/"), _SIGNED_OUT)

    def _welcome(
        self, status: int, next_path: str, said: str = "", ask_again: bool = False
    ) -> web.Response:
        query = urlencode({"next": _within(next_path)} | ({"again": "1"} if ask_again else {}))
        return self._page(status, said=visible(said), link=f"/sign-in?{query}")

    def _page(self, status: int, **values: str) -> web.Response:
        text = self._templates.get_template("sign_in.html").render(values)
        return web.Response(status=status, text=text, content_type="text/html")


def _within(path: str) -> str:
    """Browsers take `//host` and `/\\host` for another site, and drop tabs and line breaks."""
    return path if re.fullmatch(r"/(?![/\\])[!-~]{0,2000}", path) else "/"


def _redirect(url: str) -> web.Response:
    return web.Response(status=303, headers={"Location": url})


def _with_session(response: web.Response, cookie: str) -> web.Response:
    response.set_cookie(_SESSION, cookie, secure=True, httponly=True, samesite="Strict")
    return response

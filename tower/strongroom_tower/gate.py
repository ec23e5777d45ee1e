"""Who gets in. The tower acts with its user's key, so every request must show that it is theirs.

1. The Host is this very port on loopback, so no other name can be pointed at it.
2. One link, once and soon, gives a cookie.
3. A browser sends a host's cookies to all of its ports. So pages are under a secret path, and the
   cookie is for that path alone.
4. No other site may ask, not even another port's, and a form must bring back a token.
"""

import hmac
import secrets
import time
from collections.abc import Mapping

HOURS = 12  # after which it ends, as it would stay open to whoever sits down at that browser
LINK_SECONDS = 600
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # with none at all, forms would have no Origin
    "X-Content-Type-Options": "nosniff",
    "Server": "strongroom",
}


class Shut(Exception):
    """Its text is all that the sender is told."""


class FormGate:
    """Where one person's pages are, and the token that their forms bring back."""

    def __init__(self, root: str, scheme: str, can_sign_out: bool = False) -> None:
        self.root, self._scheme, self.can_sign_out = root, scheme, can_sign_out
        self.token = secrets.token_urlsafe(32)

    def admit_form(self, token: str, headers: Mapping[str, str]) -> None:
        is_own = headers.get("Origin") == f"{self._scheme}://{headers['Host']}"
        if not is_own or not _same(token, self.token):
            raise Shut("That form did not come from the tower, so nothing was done.")


class Gate(FormGate):
    def __init__(self, port: int) -> None:
        super().__init__(f"/{secrets.token_urlsafe(16)}/", "http")
        self._hosts = f"127.0.0.1:{port}", f"localhost:{port}"
        self._key, self.cookie = (secrets.token_urlsafe(32) for _ in range(2))
        self.cookie_name = f"tower-{secrets.token_hex(8)}"  # so that no other port can shadow it
        self._began = time.time()  # which, unlike the monotonic clock, goes on during sleep
        self._open_until = self._began + LINK_SECONDS
        self.link = f"http://{self._hosts[0]}/enter?key={self._key}"

    def require_host(self, host: str) -> None:
        if host not in self._hosts:
            raise Shut("The tower answers only at the address that it printed.")

    def enter(self, key: str) -> None:
        if not _same(key, self._key) or time.time() >= self._open_until:
            raise Shut(
                "This link has been used, or has expired. If you did not use it, someone else "
                "may have: stop the tower. Run `strongroom tower` again for a new link."
            )
        self._open_until = 0

    def admit(self, cookie: str, headers: Mapping[str, str]) -> None:
        if not _same(cookie, self.cookie):
            raise Shut("Open the link that `strongroom tower` printed, in this browser.")
        if time.time() > self._began + HOURS * 3600:
            raise Shut(f"The tower closes after {HOURS} hours. Run `strongroom tower` again.")
        if is_from_another_site(headers):
            raise Shut("Another site sent you here. Go back to the tower's own tab.")


def is_from_another_site(headers: Mapping[str, str]) -> bool:
    return headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")


def _same(given: str, secret: str) -> bool:
    return given.isascii() and hmac.compare_digest(given, secret)

"""The issuers' keys, kept current, and whether a token bears the signature of one.

Anyone can send a token. So keys are fetched only from an issuer in the settings, by one task at a
time, with a pause between fetches, and only so many unproven tokens wait for a fetch.
"""

import asyncio
import hashlib
import json
import logging
import math
import ssl
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
import jwt
from cachetools import LRUCache
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPublicKey

from strongroom_host.broker import clock
from strongroom_host.broker.settings.broker import Settings
from strongroom_host.broker.settings.sso import Issuer, SignedToken, keys_in
from strongroom_host.gateway.upstream import going_by
from strongroom_proto import pem, sso
from strongroom_proto.errors import Code, StrongroomError, quoted

log = logging.getLogger("strongroom.broker")

_ALGORITHMS = [
    *(f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)),
    "EdDSA",
]
_PAUSE, _FETCH_SECONDS, _WARN_EVERY = 5, 10, 3600
MAX_WAITING = 256  # for each issuer
_GRACE = 30  # seconds past `keys_seconds`, for a fetch that is slow or fails once
_MALFORMED = jwt.PyJWTError, ValueError, TypeError, LookupError, RecursionError


class Issuers:
    def __init__(self, folder: Path, settings: Settings) -> None:
        self._by_url = {
            issuer.issuer: _KeySet(name, issuer, folder, settings.gateway_proxy)
            for name, issuer in settings.sso.root.items()
        }
        self._refused = LRUCache[str, None](10_000)

    def load(self) -> None:
        """A broker does not start with a CA's file that it cannot use."""
        for keys in self._by_url.values():
            keys.read_ca()

    def is_first_refusal(self, token: SignedToken) -> bool:
        is_first, self._refused[token.digest] = token.digest not in self._refused, None
        return is_first

    def ca_of(self, issuer: Issuer) -> str:
        return self._by_url[issuer.issuer].ca

    async def verify(self, token: str) -> SignedToken:
        """Only the signature. The core judges the claims."""
        try:
            if len(token) > sso.MAX_TOKEN:
                raise ValueError
            parts = jwt.decode_complete(token, options={"verify_signature": False})
        except _MALFORMED:
            raise _refused("is not a signed JWT, or is over 64 KiB") from None
        header, claims = parts["header"], parts["payload"]
        if header.get("alg") not in _ALGORITHMS:
            raise _refused(f"has the algorithm {quoted(header.get('alg'))}, which is not accepted")
        if not isinstance(url := claims.get("iss"), str) or not (keys := self._by_url.get(url)):
            raise _refused(f"is from {quoted(url)}, which is not one of this broker's issuers")
        await keys.require_signed(token, header)
        # Without the signature, which anyone can write in a second way that also verifies.
        digest = hashlib.sha256(token.rpartition(".")[0].encode()).hexdigest()
        return SignedToken(keys.name, digest, str(header.get("typ", "JWT")), claims)


class _KeySet:
    def __init__(self, name: str, issuer: Issuer, folder: Path, proxy: str) -> None:
        self.name, self._issuer, self._proxy = name, issuer, proxy if issuer.use_proxy else ""
        self._folder, self.ca = folder, ""
        self._keys = keys_in(json.loads(issuer.jwks)) if issuer.jwks else []
        self._fetched = self._tried = self._warned = -math.inf
        self._fetching: asyncio.Task[None] | None = None
        self._unproven = 0  # tokens that wait for it, and that no known key has signed
        self._tls: ssl.SSLContext | None = None
        self._problem = ""

    def read_ca(self) -> None:
        if self._issuer.ca:
            self.ca = "".join(map(pem.pem, pem.read_certificates(self._folder / self._issuer.ca)))

    async def require_signed(self, token: str, header: dict[str, Any]) -> None:
        life, is_signed = self._issuer.keys_seconds, self._has_signed(token, header)
        if not self._issuer.jwks and (not is_signed or _now() > self._fetched + life):
            await self._wait_for_a_fetch(is_signed)
            is_signed = self._has_signed(token, header)
            if _now() > self._fetched + life + _GRACE or (self._problem and not is_signed):
                message = f"The issuer {self._issuer.issuer} {self._problem or 'is too slow'}."
                hint = f"Try again, or have the operator check [sso.{self.name}] in broker.toml."
                raise StrongroomError(Code.DESTINATION_FAILED, message, hint)
        if not is_signed:
            raise _refused(f"is not signed by a current key of {self._issuer.issuer}")

    async def _wait_for_a_fetch(self, is_signed: bool) -> None:
        """A flood delays only a token with a new key, and only until the fetch that it causes."""
        if not self._fetching or self._fetching.done():
            self._fetching = asyncio.create_task(self._refresh())
        if not is_signed and self._unproven >= MAX_WAITING:
            message = f"Too many sign-ins are waiting for the keys of {self._issuer.issuer}."
            raise StrongroomError(Code.BUSY, message)
        self._unproven += not is_signed
        try:
            await asyncio.shield(self._fetching)  # or a caller who left would end it for all
        finally:
            self._unproven -= not is_signed

    def _has_signed(self, token: str, header: dict[str, Any]) -> bool:
        algorithm = header["alg"]
        for jwk in self._keys:
            is_named = header.get("kid") in (None, jwk.get("kid"))
            if is_named and (jwk.get("use", "sig"), jwk.get("alg", algorithm)) == (
                "sig",
                algorithm,
            ):
                with suppress(*_MALFORMED):
                    key = jwt.PyJWK(jwk, algorithm).key
                    if not isinstance(key, RSAPublicKey) or key.key_size >= 2048:
                        jwt.PyJWS().decode(token, key, [algorithm])
                        return True
        return False

    async def _refresh(self) -> None:
        pause = min(_PAUSE, self._issuer.keys_seconds)
        await asyncio.sleep(min(max(self._tried + pause - _now(), 0), pause))
        began = _now()  # not its end, which whoever has the network can put off
        try:
            async with asyncio.timeout(_FETCH_SECONDS):
                self._keys, self._fetched, self._problem = await self._fetch(), began, ""
        except aiohttp.ClientSSLError:
            self._problem = "could not be verified by TLS"
        except (aiohttp.ClientError, OSError):  # whose text could show the proxy's password
            self._problem = "cannot be reached"
        except ValueError as error:
            self._problem = str(error)
        finally:
            self._tried = _now()
        if self._problem and began > self._warned + _WARN_EVERY:
            self._warned = began
            log.warning("The issuer %s %s.", self._issuer.issuer, self._problem)

    async def _fetch(self) -> list[dict[str, Any]]:
        if not self._tls:
            self.read_ca()
            self._tls = ssl.create_default_context(cadata=self.ca or None)
            self._tls.sslobject_class = going_by(clock.now)
        url, connector = self._issuer.issuer, aiohttp.TCPConnector(ssl=self._tls)
        async with aiohttp.ClientSession(connector=connector, proxy=self._proxy or None) as session:
            discovered = await _get(session, sso.discovery_url(url))
            published = await _get(session, sso.endpoint(discovered, url, "jwks_uri"))
        try:
            return keys_in(published)
        except ValueError as error:
            raise ValueError(f"has keys that cannot be used: {error}") from None


async def _get(session: aiohttp.ClientSession, url: str) -> dict[str, Any]:
    body = b""
    async with session.get(url, allow_redirects=False) as reply:
        if reply.status != 200:
            raise ValueError(f"answered {quoted(url)} with status {reply.status}")
        async for piece in reply.content.iter_any():
            if len(body := body + piece) > sso.MAX_DOCUMENT:
                raise ValueError(f"answered {quoted(url)} with over 1 MiB")
    with suppress(ValueError, RecursionError):
        if isinstance(document := json.loads(body), dict):
            return document
    raise ValueError(f"did not answer {quoted(url)} with a JSON object")


def _now() -> float:
    return clock.now().timestamp()


def _refused(problem: str) -> StrongroomError:
    hint = "Get a new token, or have the operator check [sso] in broker.toml."
    return StrongroomError(Code.UNAUTHENTICATED, f"The token {problem}.", hint)

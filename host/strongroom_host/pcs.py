"""A client for Intel's PCS, version 4, and for a PCCS. What it returns is not yet verified."""

import logging
import re
import ssl
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from urllib.parse import unquote, urlsplit

from strongroom_attestation.dcap.collateral import PCK_CRL, QE_IDENTITY, ROOT_CRL, TCB_INFO, Piece
from strongroom_attestation.dcap.collateral_files import MAX_FILE, pieces_in_reply
from strongroom_attestation.dcap.errors import QuoteError
from strongroom_proto.errors import Code, StrongroomError, quoted

log = logging.getLogger("strongroom.collateral")

INTEL = "intel"
INTEL_PCS = "https://api.trustedservices.intel.com"
INTEL_ROOT_CRL = "https://certificates.trustedservices.intel.com/IntelSGXRootCA.der"
SECONDS = 10  # for one request, whole
LONGEST_PAUSE = 3600

_CHAIN_HEADERS = {
    PCK_CRL: ["SGX-PCK-CRL-Issuer-Chain"],
    TCB_INFO: ["TCB-Info-Issuer-Chain", "SGX-TCB-Info-Issuer-Chain"],
    QE_IDENTITY: ["SGX-Enclave-Identity-Issuer-Chain"],
}
_MEANINGS = {
    400: "it did not understand the request",
    401: "it wants credentials",
    404: "it does not know the platform, or is a PCCS that has not cached it",
    407: "the proxy wants credentials",
    410: "that version of the API, or that evaluation, has been withdrawn",
    413: "the request was too large",
    429: "it has had too many requests",
    460: "the PCCS found the collateral damaged",
    461: "the PCCS does not know the platform",
    462: "the PCCS lacks certificates for some TCB levels",
    500: "it failed",
    502: "the PCCS cannot reach Intel",
    503: "it is unavailable",
}


class Unavailable(StrongroomError):
    """Its `retry_after` is set if the service said when to return."""


def check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("expected a URL like https://pccs.example.com:8081")
    if parts.query or parts.fragment or "@" in parts.netloc or not url.isprintable():
        raise ValueError("expected a URL with no user name, query or fragment")
    return url


def check_source(source: str) -> str:
    return source if source == INTEL else check_url(source)


class Pcs:
    def __init__(self, source: str, *, root_crl: str = "", ca: str = "", early: bool = False):
        """`source` is "intel" or a URL, with or without the path that sgx_default_qcnl.conf has."""
        url = INTEL_PCS if source == INTEL else source
        self.url = re.sub(r"(/(sgx|tdx)/certification/v\d)?/*$", "", url)
        # The PCS has no route for the root's CRL.
        usual = f"{self.url}/sgx/certification/v4/rootcacrl"
        self.root_crl = root_crl or (INTEL_ROOT_CRL if self.url == INTEL_PCS else usual)
        self._update = {"update": "early"} if early else {}
        self._not_before, self._chain = 0.0, ""
        self._tls = ssl.create_default_context()
        try:
            if ca:
                self._tls.load_verify_locations(ca)
        except OSError as error:
            problem = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error
            message = f"The CA file {ca} cannot be used: {problem}."
            raise StrongroomError(Code.INVALID_ARGUMENT, message) from None

    async def fetch(self, name: str) -> Piece:
        kind, *which = name.split("/")
        if kind == ROOT_CRL:
            # No reply gives the root by itself, and every PCCS has this one, which ends in it.
            chain = self._chain or (await self.fetch(f"{QE_IDENTITY}/sgx")).chain
            body, _ = await self._get(name, self.root_crl, {})
        else:
            tee, route, query = which[0], "qe/identity", self._update
            if kind == TCB_INFO:
                route, query = "tcb", {"fmspc": which[1], **query}
            elif kind == PCK_CRL:
                tee, route, query = "sgx", "pckcrl", {"ca": which[0], "encoding": "der"}
            url = f"{self.url}/{tee}/certification/v4/{route}"
            body, headers = await self._get(name, url, query)
            names = _CHAIN_HEADERS[kind]
            if not (chain := unquote(next(filter(None, map(headers.get, names)), ""))):
                raise self._failed(name, f"its reply lacks the header {names[0]}")
        with suppress(QuoteError):
            for piece in pieces_in_reply(body, chain):
                if piece.name == name:
                    self._chain = chain
                    return piece
        raise self._failed(name, "its reply is not the requested collateral")

    async def _get(
        self, name: str, url: str, query: Mapping[str, str]
    ) -> tuple[bytes, Mapping[str, str]]:
        import aiohttp  # slow to import, and a broker with no source never needs it

        if (pause := self._not_before - time.monotonic()) > 0:
            raise self._failed(name, f"it asked not to be called for {pause:.0f} s more", pause)
        timeout, body = aiohttp.ClientTimeout(SECONDS), b""
        try:
            async with (
                aiohttp.ClientSession(timeout=timeout, proxy=_proxy_for(url)) as session,
                session.get(url, params=query, ssl=self._tls, allow_redirects=False) as reply,
            ):
                async for piece in reply.content.iter_any():
                    if len(body := body + piece) > MAX_FILE:
                        raise self._failed(name, f"its reply is over {MAX_FILE:,} bytes")
        except aiohttp.ClientConnectorCertificateError:
            raise self._failed(name, "its TLS certificate is not from a trusted CA") from None
        except aiohttp.ClientHttpProxyError as error:  # whose text would show the proxy's password
            raise self._failed(name, f"the proxy answered {error.status}") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            slow = isinstance(error, TimeoutError)
            problem = f"it took over {SECONDS} s" if slow else "it cannot be reached"
            raise self._failed(name, f"{problem} ({type(error).__name__})") from None

        headers = reply.headers
        request_id = quoted(headers.get("Request-ID", ""))
        log.info("%s: status %d, request %s.", name, reply.status, request_id)
        if "Warning" in headers:
            log.warning("%s warns: %s.", self.url, quoted(headers["Warning"]))
        if reply.status == 200:
            return body, headers
        said = (
            f"{header} {quoted(headers[header])}"
            for header in ("Error-Code", "Error-Message", "Request-ID")
            if header in headers
        )
        problem = ", ".join([f"status {reply.status}", *said])
        asked = _seconds(headers.get("Retry-After", ""))
        self._not_before = time.monotonic() + (asked or 0)
        raise self._failed(name, f"{_MEANINGS.get(reply.status, 'it refused')} ({problem})", asked)

    def _failed(self, name: str, problem: str, retry_after: float | None = None) -> Unavailable:
        error = Unavailable(
            Code.COLLATERAL_UNAVAILABLE,
            f"Fetching {name} from {self.url} failed: {problem}.",
            "Check the address, HTTPS_PROXY and the CA file, or try again later.",
        )
        error.retry_after = retry_after
        return error


def _proxy_for(url: str) -> str | None:
    """Not by aiohttp's trust_env, which goes around a proxy whose scheme it does not like."""
    from urllib.request import getproxies, proxy_bypass

    parts, proxies = urlsplit(url), getproxies()
    if not (proxy := proxies.get(parts.scheme) or proxies.get("all")) or proxy_bypass(parts.netloc):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if not proxy.startswith(("http:", "https:")):
        message = "The proxy that the environment names is not an HTTP or an HTTPS one."
        raise StrongroomError(
            Code.UNSUPPORTED, message, "Set HTTPS_PROXY to an http:// or https:// URL."
        )
    return proxy


def _seconds(retry_after: str) -> float | None:
    try:
        if retry_after.strip().isdigit():
            return min(int(retry_after), LONGEST_PAUSE)
        until = parsedate_to_datetime(retry_after).timestamp()
        return min(max(until - time.time(), 0), LONGEST_PAUSE)
    except (ValueError, OverflowError):
        return None

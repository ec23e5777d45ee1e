"""The connections to one destination. Each has its own, so that a slow one delays no other."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

import aiohttp
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from strongroom_host.gateway import addresses
from strongroom_host.gateway.bodies import StrictResponse
from strongroom_host.gateway.destination import Destination
from strongroom_proto.errors import Code, StrongroomError

Clock = Callable[[], datetime]

_LONGEST_HEADER = 32 << 10
_MOST_SKEW = timedelta(minutes=5)
_TIMEOUT = aiohttp.ClientTimeout(connect=20, sock_read=600)


class Upstream:
    def __init__(
        self, destination: Destination, proxy: str, now: Clock, another_host: bool = False
    ) -> None:
        """Another host, such as a token server, may be public though the destination is not."""
        self._settings = settings = destination.settings
        self._proxy = URL(proxy) if proxy else None
        self._tls = ssl.create_default_context(cadata=settings.ca or None)
        self._tls.sslobject_class = going_by(now)
        if another_host:
            self._tls.load_default_certs()
        self._networks = [] if another_host else list(settings.networks)
        self._resolver = _Resolver([self._networks, settings.networks], URL(proxy).host)
        connector = aiohttp.TCPConnector(resolver=self._resolver, limit=0, keepalive_timeout=4)
        self._session = aiohttp.ClientSession(
            connector=connector,
            response_class=StrictResponse,
            middlewares=[_without_retries],
            auto_decompress=False,  # `Body` does it
            cookie_jar=aiohttp.DummyCookieJar(),  # or one run's would go with another's calls
            headers={"User-Agent": "strongroom-gateway", "Accept-Encoding": "identity"},
            skip_auto_headers=["Content-Type"],
            timeout=_TIMEOUT,
            max_line_size=_LONGEST_HEADER,
            max_field_size=_LONGEST_HEADER,
        )

    @asynccontextmanager
    async def request(
        self, method: str, url: str, headers: Iterable[tuple[str, str]], body: bytes
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A failure is told in our own words, as the library's can quote headers and replies."""
        target = URL(url, encoded=True)
        inside = addresses.is_inside(target.host or "", self._networks)
        try:
            async with self._session.request(
                method,
                target,
                headers=list(headers),
                data=body or None,
                allow_redirects=False,
                proxy=None if inside else self._proxy,
                ssl=self._tls,
            ) as response:
                yield response
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError) as error:
            message = f"The destination {self._settings.name} {_problem(error)}."
            raise StrongroomError(Code.DESTINATION_FAILED, message) from None

    async def close(self) -> None:
        await self._session.close()
        await self._resolver.close()


class _WrongClock(ssl.SSLCertVerificationError):
    pass


def going_by(now: Clock) -> type[ssl.SSLObject]:
    """OpenSSL dates a chain by the machine's clock, which a sealed broker's operator sets.

    Python can neither give it another time nor, before 3.13, show the chain. So that clock must
    agree with ours before and after each step of a handshake. It cannot differ in between, as
    under SGX Gramine ends an enclave whose clock goes back.
    """

    def require_agreement() -> None:
        if abs(datetime.now(UTC) - now()) > _MOST_SKEW:
            raise _WrongClock(ssl.SSL_ERROR_SSL, "the machine's clock is wrong")

    class Connection(ssl.SSLObject):
        def do_handshake(self) -> None:
            require_agreement()
            try:
                super().do_handshake()
            finally:
                require_agreement()
            end = str((self.getpeercert() or {})["notAfter"])
            if ssl.cert_time_to_seconds(end) < now().timestamp():
                error = ssl.SSLCertVerificationError(ssl.SSL_ERROR_SSL, "certificate has expired")
                error.verify_message = "certificate has expired"
                raise error

    return Connection


async def _without_retries(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """After these errors aiohttp would send a GET or a PUT again, uncounted."""
    try:
        return await send(request)
    except aiohttp.ClientConnectorError:  # nothing was sent
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError):
        raise aiohttp.ClientConnectionError from None


class _Resolver(AbstractResolver):
    """The connection goes to the addresses that this returns, so no second answer can differ."""

    def __init__(self, networks: Iterable[Iterable[str]], proxy: str | None) -> None:
        self._networks, self._proxy = list(networks), proxy
        self._threads = ThreadPoolExecutor(2, "resolver")

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        asked = self._threads.submit(socket.getaddrinfo, host, port, family, socket.SOCK_STREAM)
        flags = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
        found = [
            ResolveResult(
                hostname=host, host=str(at[0]), port=port, family=kind, proto=0, flags=flags
            )
            for kind, _, _, _, at in await asyncio.wrap_future(asked)
            if host == self._proxy
            or any(addresses.may_connect(str(at[0]), host, network) for network in self._networks)
        ]
        if not found:
            message = (
                f"{host} resolves to a private, loopback or link-local address, or to one outside "
                "the destination's networks."
            )
            hint = "If that is intended, register the destination with --network."
            raise StrongroomError(Code.DESTINATION_REFUSED, message, hint)
        return found

    async def close(self) -> None:
        self._threads.shutdown(wait=False)


def _problem(error: Exception) -> str:
    if isinstance(getattr(error, "certificate_error", None), _WrongClock):
        return (
            "could not be verified by TLS, as the clock of the broker's machine is over "
            f"{_MOST_SKEW.seconds // 60} minutes from its stewards'. The operator must set it"
        )
    for kind, problem in (
        (aiohttp.ClientSSLError, "could not be verified by TLS"),
        (aiohttp.ClientConnectorDNSError, "has a name that does not resolve"),
        (aiohttp.ClientProxyConnectionError, "is behind a proxy that cannot be reached"),
        (aiohttp.ClientHttpProxyError, "was refused by the proxy"),
        (aiohttp.ClientConnectorError, "cannot be reached"),
        (TimeoutError, "did not answer in time"),
    ):
        if isinstance(error, kind):
            return problem
    return "gave a broken reply, or none"

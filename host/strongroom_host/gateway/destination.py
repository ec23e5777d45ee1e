"""A destination's settings: checked once, when the operator registers them."""

import re
import ssl
from dataclasses import dataclass
from functools import cached_property
from ipaddress import ip_network

from strongroom_host.gateway import addresses
from strongroom_host.gateway.addresses import Origin
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.limits import check_at_most, check_name
from strongroom_proto.v1 import destination_pb2 as pb

METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
# Not Range, with which an echoed credential could be read a byte at a time.
USUAL_HEADERS = frozenset(
    """
    accept accept-language anthropic-beta anthropic-version content-type idempotency-key if-match
    if-modified-since if-none-match openai-beta
    """.split()  # noqa: SIM905
)
PLACEHOLDER = re.compile(r"\{(secret:[^{}]*|oauth|jwt)\}")

_TOKEN = re.compile(r"[a-z0-9!#$%&'*+.^_`|~-]{1,100}")
_FRAMING = re.compile(
    "accept-encoding|connection|content-encoding|content-length|expect|host|keep-alive|proxy-.*"
    "|te|trailer|transfer-encoding|upgrade"
)
_CREDENTIAL = re.compile("(?!idempotency-key).*(auth|cookie|key|token|secret|password).*")
_ABSOLUTE_URI = re.compile(r'[A-Za-z][A-Za-z0-9+.-]*:[!"$-~]+')  # RFC 8707, section 2
_REROUTING = re.compile("range|forwarded|x-forwarded-.*|x-(original|rewrite)-url|x-.*method.*")


@dataclass(frozen=True)
class Destination:
    settings: pb.Destination

    @cached_property
    def base(self) -> tuple[Origin, str]:
        origin, path = addresses.split_url(self.settings.url)
        return origin, path.removesuffix("/")

    @cached_property
    def headers(self) -> frozenset[str]:
        """Those that an agent may set."""
        own = {header.name.lower() for header in self.settings.headers}
        return USUAL_HEADERS.union(self.settings.pass_headers) - own

    @cached_property
    def placeholders(self) -> set[str]:
        values = (header.value for header in self.settings.headers)
        return {name for value in values for name in PLACEHOLDER.findall(value)}

    @cached_property
    def secret_names(self) -> set[str]:
        named = {name.partition(":")[2] for name in self.placeholders if ":" in name}
        return named | {self.settings.oauth.secret} if "oauth" in self.placeholders else named

    @cached_property
    def tools(self) -> dict[str, pb.Destination.Tool]:
        """By the names that an agent calls."""
        return {f"{self.settings.name}__{tool.name}": tool for tool in self.settings.tools}

    def takes(self, path: str) -> bool:
        forms = path, path.removeprefix(self.base[1]) or "/"
        patterns = self.settings.paths or ["*"]
        return any(_matches(pattern, form) for pattern in patterns for form in forms)


def checked(given: pb.Destination) -> Destination:
    check_at_most(given.ByteSize(), 1 << 20, "The destination")
    settings = pb.Destination(
        name=check_name(given.name, "destination"),
        url=_url(given.url, given),
        methods=dict.fromkeys(method.upper() for method in given.methods or ["GET", "POST"]),
        paths=given.paths,
        ca=given.ca,
        headers=given.headers,
        pass_headers=[header.lower() for header in given.pass_headers],
        networks=given.networks,
        oauth=given.oauth if given.HasField("oauth") else None,
        mcp=given.mcp,
    )
    if settings.mcp and (given.methods or given.paths or given.pass_headers):
        raise _invalid(
            "An MCP server is called through its tools, so it cannot have methods, paths or "
            "passed headers."
        )
    if unknown := [method for method in settings.methods if method not in METHODS]:
        raise _invalid(
            f"{quoted(unknown[0])} is not an HTTP method that the gateway supports.",
            f"Use {', '.join(METHODS)}.",
        )
    for path in settings.paths:
        try:
            if (normal := addresses.normalise(path)) != path:
                raise ValueError(f"calls are compared as {normal}")
        except ValueError as error:
            raise _invalid(f"The path {quoted(path)} would never match: {error}.") from None
    for network in settings.networks:
        try:
            ip_network(network)
        except ValueError:
            raise _invalid(f"{quoted(network)} is not a network like 10.2.0.0/16.") from None
    _check_headers(settings)
    _check_ca(settings.ca)
    wanted, oauth = "oauth" in Destination(settings).placeholders, settings.oauth
    if wanted != settings.HasField("oauth") or (wanted and not (oauth.client_id and oauth.secret)):
        raise _invalid("OAuth needs a token URL, a client id, a secret and a header with {oauth}.")
    if wanted:
        oauth.token_url = _url(oauth.token_url, settings)
    if oauth.resource and not _ABSOLUTE_URI.fullmatch(oauth.resource):
        message = f"The OAuth resource {quoted(oauth.resource)} is not an absolute URI."
        raise _invalid(message, "Give the server's URL, with no fragment, or use --oauth-audience.")
    return Destination(settings)


def _url(url: str, settings: pb.Destination) -> str:
    try:
        origin, path = addresses.split_url(url)
    except ValueError as error:
        raise _invalid(f"The URL cannot be used: {error}.") from None
    networks = settings.networks if origin.host == addresses.split_url(settings.url)[0].host else ()
    if origin.scheme == "http" and not addresses.is_inside(origin.host, networks):
        hint = "Use https. For a host on a network of your own, give --network."
        raise _invalid(f"{origin} would send data over the internet in the clear.", hint)
    return f"{origin}{path}"


def _check_headers(settings: pb.Destination) -> None:
    added = [header.name.lower() for header in settings.headers]
    for name in (*added, *settings.pass_headers):
        if not _TOKEN.fullmatch(name) or _FRAMING.fullmatch(name) or added.count(name) > 1:
            raise _invalid(
                f"The header {quoted(name)} is malformed, repeated, or reserved for the gateway."
            )
    for name in settings.pass_headers:
        if _CREDENTIAL.fullmatch(name) or _REROUTING.fullmatch(name):
            raise _invalid(
                f"An agent may not set {name}.", "Use --header to have the gateway add it."
            )
    for name, value in zip(added, (header.value for header in settings.headers), strict=True):
        rest = PLACEHOLDER.sub("", value)
        if not re.fullmatch("[ -~]{1,8000}", value) or re.search(r"\{[\w:. -]*(\}|$)", rest):
            hint = "Use printable ASCII, with {secret:NAME}, {oauth} or {jwt}."
            raise _invalid(f"The value of the header {name} is malformed.", hint)
        if rest == value and _CREDENTIAL.fullmatch(name):
            hint = "Keep it with `strongroom secret add NAME`, and write {secret:NAME}."
            raise _invalid(
                f"Everyone can list destinations, so the value of {name} cannot be written in one.",
                hint,
            )


def _check_ca(pem: str) -> None:
    try:
        if "PRIVATE KEY" in pem:
            raise ValueError
        if pem:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem)
    except (ssl.SSLError, ValueError, TypeError):
        raise _invalid("The CA should be PEM certificates, and nothing else.") from None


def _matches(pattern: str, path: str) -> bool:
    """In linear time, which a regular expression with several stars would not be."""
    first, *parts = pattern.split("*")
    if not parts or not path.startswith(first):
        return path == pattern
    position = len(first)
    for part in parts[:-1]:
        if (position := path.find(part, position)) < 0:
            return False
        position += len(part)
    return path[position:].endswith(parts[-1])


def _invalid(message: str, hint: str = "") -> StrongroomError:
    return StrongroomError(Code.INVALID_ARGUMENT, message, hint)

"""From what an agent sent to what would leave. The bytes are hostile, and are never passed on."""

import json
import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import h11

from strongroom_attestation import schemas
from strongroom_attestation.policy.request import CallFacts
from strongroom_host.gateway import addresses, mcp_endpoint, scanning
from strongroom_host.gateway.destination import Destination
from strongroom_host.gateway.scanning import Patterns
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.limits import check_task
from strongroom_proto.v1 import destination_pb2 as pb

MAX_HEAD, MAX_ARGUMENTS = 32 << 10, 100

_LONG = 2**63 - 1


@dataclass(frozen=True, repr=False)
class Outgoing:
    destination: Destination
    body: bytes
    method: str = ""
    path: str = ""  # as it is sent
    query: str = ""
    headers: Sequence[tuple[str, str]] = ()
    tool: pb.Destination.Tool | None = None

    @property
    def url(self) -> str:
        return f"{self.destination.base[0]}{self.path}{'?' * bool(self.query)}{self.query}"

    @cached_property
    def text(self) -> bytes:
        """All that the agent chose: what is scanned, counted, and shown to an approver."""
        start = f"{self.method} {self.url}"
        if self.tool:
            start = f"TOOL {self.destination.settings.url} {self.tool.name}"
        lines = (start, *(f"{name}: {value}" for name, value in self.headers), "", "")
        return "\n".join(lines).encode() + self.body

    def redacted(self, kinds: Collection[str], patterns: Patterns) -> "Outgoing":
        """The path stays as it is, since another path is another request."""

        def clean(text: str) -> str:
            return scanning.redact(text.encode(), kinds, patterns).decode()

        headers = [(name, clean(value)) for name, value in self.headers]
        body = scanning.redact(self.body, kinds, patterns)
        if self.tool:
            return to_a_tool(self.destination, self.tool, body)
        return replace(self, query=clean(self.query), headers=headers, body=body)

    def facts(self, patterns: Patterns) -> CallFacts:
        arguments = json.loads(self.body) if self.tool else {}
        return CallFacts(
            destination=self.destination.settings.id,
            detected=sorted(scanning.scan(self.text, patterns)),
            method=self.method,
            path=self.path.replace("%2B", "+"),
            tool=self.tool.name if self.tool else "",
            arguments={
                name: value if isinstance(value, str) else _compact(value)
                for name, value in arguments.items()
            },
            numbers={
                name: _long(value)
                for name, value in arguments.items()
                if type(value) in (int, float)
            },
            request_bytes=len(self.text),
        )


class Directory(Protocol):
    """The registered destinations."""

    def holding(self, origin: addresses.Origin, path: str) -> Destination | None: ...

    def with_tool(self, name: str) -> Destination | None: ...


def prepare(sent: bytes, destinations: Directory) -> Outgoing | mcp_endpoint.Message:
    first, _, rest = sent.partition(b"\n")
    target = first[:3000].decode(errors="replace")
    if target.startswith("tool "):
        if not (server := destinations.with_tool(name := target[5:])):
            raise _refused(f"There is no tool {quoted(name)}.")
        return to_a_tool(server, server.tools[name], rest)
    request, body = _parse(rest)
    written, _, query = request.target.decode().partition("?")
    given = [(name.decode(), value.decode("latin-1")) for name, value in request.headers]
    method, (found, path) = request.method.decode(), _find(target, written, destinations)
    if found.settings.mcp and path.removesuffix("/") == found.base[1]:
        session = dict(given).get(mcp_endpoint.SESSION_HEADER, "")
        return mcp_endpoint.read(found, method, session, body)
    outgoing = _to_a_path(found, method, path)
    headers = [name for name in given if name[0] in outgoing.destination.headers]
    if not all(value.isascii() and value.isprintable() for _, value in headers) or "#" in query:
        raise _refused(
            "A header has a character that is not printable ASCII, or the query has a '#'."
        )
    if any(name == "content-encoding" for name, _ in given):
        raise _refused(
            "The gateway must read each request, so it does not accept a Content-Encoding."
        )
    path = addresses.normalise(written, to_send=True)
    return replace(outgoing, path=path, query=query, headers=headers, body=body)


def locate(method: str, origin: str, path: str, destinations: Directory) -> Outgoing:
    found, path = _find(origin, path, destinations)
    return _to_a_path(found, method, path)


def to_a_tool(destination: Destination, tool: pb.Destination.Tool, data: bytes) -> Outgoing:
    """Each call of a tool is made here, be it from `ctx.tools` or from an MCP client."""
    try:
        check_task(data.decode())
        body = _compact(arguments := json.loads(data)).encode()
    except (StrongroomError, ValueError):
        raise _refused("A tool's arguments must be plain JSON, of at most 1 MiB.") from None
    # Or a server might read "900" as a number where policy saw none.
    if not isinstance(arguments, dict) or not schemas.load(tool.input_schema).is_valid(arguments):
        raise _refused(f"The arguments do not fit the input schema of {tool.name}.")
    if len(arguments) > MAX_ARGUMENTS:
        raise _refused(f"A tool takes up to {MAX_ARGUMENTS} arguments.")
    return Outgoing(destination, body, tool=tool)


def _find(origin: str, path: str, destinations: Directory) -> tuple[Destination, str]:
    """With the path, normalised."""
    try:
        if not path.startswith("/"):
            raise ValueError("the gateway is not a proxy, so ask for the real URL")
        where, path = addresses.split_url(origin)[0], addresses.normalise(path)
    except ValueError as error:
        raise _refused(f"The URL is refused: {error}.") from None
    if not (found := destinations.holding(where, path)):
        raise _refused(f"{quoted(f'{where}{path}')} is not under any registered destination.")
    return found, path


def _to_a_path(found: Destination, method: str, path: str) -> Outgoing:
    name, methods = found.settings.name, found.settings.methods
    if found.settings.mcp:
        ways = f"use ctx.tools, or an MCP client at {found.settings.url}"
        raise _refused(f"The destination {name} is an MCP server: {ways}.")
    if method not in methods:
        raise _refused(f"The destination {name} takes only {', '.join(methods)}.")
    if not found.takes(path):
        paths = ", ".join(found.settings.paths)
        raise _refused(f"The destination {name} has only the paths {paths}.")
    return Outgoing(found, b"", method, path)


def _parse(data: bytes) -> tuple[h11.Request, bytes]:
    parser, pieces = h11.Connection(h11.SERVER), []
    parser.receive_data(data)
    with suppress(h11.RemoteProtocolError):
        request = parser.next_event() if b"\r\n\r\n" in data[:MAX_HEAD] else None
        if isinstance(request, h11.Request):
            while isinstance(event := parser.next_event(), h11.Data):
                pieces.append(event.data)
            if isinstance(event, h11.EndOfMessage) and not parser.trailing_data[0]:
                return request, b"".join(pieces)
    message = f"The gateway takes one HTTP/1.1 request, with up to {MAX_HEAD >> 10} KiB of headers."
    raise _refused(message)


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _long(number: float) -> int:
    return max(-_LONG, min(math.ceil(number) if number > 0 else math.floor(number), _LONG))


def _refused(message: str) -> StrongroomError:
    return StrongroomError(Code.DESTINATION_REFUSED, message)

"""What an agent's MCP client finds at the URL of an MCP destination.

The gateway is that client's server, and answers from what was pinned. Of all that the client
writes, only a tool's name and its arguments go further, as a call of `ctx.tools` does.
"""

import json
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import msgspec

from strongroom_host.gateway import replies
from strongroom_host.gateway.destination import Destination
from strongroom_proto.errors import REFUSED, Code, StrongroomError, quoted
from strongroom_proto.v1 import destination_pb2 as pb

# Newest first. A client names one of the first kind in each request, and one of the second once.
STATELESS_VERSIONS = ("2026-07-28",)
HANDSHAKE_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
SESSION_HEADER = "mcp-session-id"

_VERSIONS = STATELESS_VERSIONS + HANDSHAKE_VERSIONS
_PARSE_ERROR, _INVALID_REQUEST, _NO_SUCH_METHOD, _INVALID_PARAMS = -32700, -32600, -32601, -32602
_INTERNAL_ERROR, _UNSUPPORTED_VERSION = -32603, -32022
_OWN_METHODS = "initialize", "server/discover", "ping", "tools/list"
_CAPABILITIES: dict[str, object] = {"capabilities": {"tools": {}}}
_UNCACHED = {"ttlMs": 0, "cacheScope": "private"}  # a session's next call may have other tools
_NOTHING = msgspec.Raw(b"{}")

Owners = Callable[[str], Destination | None]  # the server of each name in `ctx.tools`


class _Meta(msgspec.Struct):
    version: str = msgspec.field(default="", name="io.modelcontextprotocol/protocolVersion")


class _Params(msgspec.Struct, rename="camel"):
    """All that is read of any method's parameters. The rest is skipped, and never built."""

    name: str = ""
    arguments: msgspec.Raw = _NOTHING
    protocol_version: str = ""
    request_id: int | str | None = None
    meta: _Meta | None = msgspec.field(default=None, name="_meta")


class _Envelope(msgspec.Struct):
    jsonrpc: Literal["2.0"]
    method: str
    id: int | str | msgspec.UnsetType = msgspec.UNSET
    params: msgspec.Raw = _NOTHING


class _ProtocolRefusal(StrongroomError):
    def __init__(self, number: int, message: str) -> None:
        super().__init__(Code.DESTINATION_REFUSED, message)
        self.number = number


@dataclass(frozen=True, repr=False)
class Message:
    """One HTTP request of an MCP client."""

    destination: Destination
    http_method: str
    session: str
    method: str = ""
    id: int | str | None = None  # only a request has one
    params: _Params = field(default_factory=_Params)
    fault: _ProtocolRefusal | None = None  # why it could not be read

    def tool_call(self, with_tool: Owners) -> tuple[pb.Destination.Tool, bytes] | None:
        """The tool and its arguments, or None if `answer` has the reply. Refuses anything else."""
        if self.fault:
            raise self.fault
        if self.id is None or self.method in _OWN_METHODS or not self._is_of_a_known_version:
            return None
        if self.method != "tools/call":
            message = f"The gateway offers only tools, so there is no method {quoted(self.method)}."
            raise _ProtocolRefusal(_NO_SUCH_METHOD, message)
        name = f"{self.destination.settings.name}__{self.params.name}"
        if not (tool := self.destination.tools.get(name)) or not self._owns(name, with_tool):
            raise _ProtocolRefusal(_INVALID_PARAMS, f"There is no tool {quoted(self.params.name)}.")
        return tool, bytes(_or_nothing(self.params.arguments))

    def cancels(self, other: "Message") -> bool:
        """Each client numbers its requests from the start, so the session tells them apart."""
        return (
            self.method == "notifications/cancelled"
            and other.method == "tools/call"
            and (self.session, self.params.request_id) == (other.session, other.id)
            and self.destination.settings.id == other.destination.settings.id
        )

    def answer(self, permitted: Collection[str], with_tool: Owners) -> bytes:
        """The gateway's own reply. `permitted` has the names in `ctx.tools`."""
        if self.http_method == "DELETE":
            return replies.of_nothing(200)
        if self.http_method != "POST":  # there is no stream of notifications to GET
            return replies.of_nothing(405, [(b"Allow", b"POST, DELETE")])
        if self.id is None:
            return replies.of_nothing(202)
        if not self._is_of_a_known_version:
            data = {"supported": _VERSIONS, "requested": self._version}
            return self._error(400, _UNSUPPORTED_VERSION, "Unsupported protocol version", data)
        if self.method == "initialize":
            return self._initialized()
        if self.method == "server/discover":
            meta = {"io.modelcontextprotocol/serverInfo": self._server_info}
            return self._result(
                _CAPABILITIES | _UNCACHED | {"supportedVersions": _VERSIONS, "_meta": meta}
            )
        if self.method == "tools/list":
            tools = [
                _described(tool)
                for name, tool in self.destination.tools.items()
                if name in permitted and self._owns(name, with_tool)
            ]
            return self._result({"tools": tools, **(_UNCACHED if self._is_stateless else {})})
        return self._result({})

    def of_a_result(self, text: bytes) -> bytes:
        """The server and the client may speak different versions."""
        try:
            result = json.loads(text)
        except ValueError:
            message = "The tool's result is no longer JSON once the credential is overwritten."
            raise StrongroomError(Code.DESTINATION_FAILED, message) from None
        result.pop("resultType", None)
        if not self._is_stateless and not isinstance(result.get("structuredContent", {}), dict):
            value = result.pop("structuredContent")  # older versions take only an object
            result["content"] = result.get("content") or [_text(json.dumps(value))]
        return self._result(result)

    def of_an_error(self, error: StrongroomError) -> bytes:
        """A refused tool call is the tool's error, which frameworks show to the model.

        A failure is not: the tool may have run, and only its answer been lost.
        """
        code, message = error.code.name, error.message
        refused = error.code.exit_code == REFUSED or error.code == Code.BUSY
        if self.http_method != "POST":
            return replies.of_an_error(error, self.http_method != "HEAD")
        if isinstance(error, _ProtocolRefusal):
            number, status = error.number, 404 if error.number == _NO_SUCH_METHOD else 400
        elif refused and self.method == "tools/call" and self.id is not None:
            return self._result({"isError": True, "content": [_text(f"{code}: {message}")]}, code)
        else:
            number, status = _INTERNAL_ERROR, 200
        if self.id is None:
            status = 400
        elif not self._is_stateless:
            status = 200  # older clients take any other for the end of their session
        return self._error(status, number, message, {"code": code, "hint": error.hint}, code)

    def _owns(self, name: str, with_tool: Owners) -> bool:
        """Two servers' tools can have one name in `ctx.tools`, and only one of them is offered."""
        owner = with_tool(name)
        return owner is not None and owner.settings.id == self.destination.settings.id

    @property
    def _version(self) -> str:
        return self.params.meta.version if self.params.meta else ""

    @property
    def _is_of_a_known_version(self) -> bool:
        return self._version in ("", *_VERSIONS)

    @property
    def _is_stateless(self) -> bool:
        return self._version in STATELESS_VERSIONS or self.method == "server/discover"

    @property
    def _server_info(self) -> dict[str, str]:
        return {"name": self.destination.settings.name, "version": "pinned"}

    def _initialized(self) -> bytes:
        """The session's id serves only `cancels`, so nothing is kept for it."""
        asked = self.params.protocol_version
        version = asked if asked in HANDSHAKE_VERSIONS else HANDSHAKE_VERSIONS[0]
        result = _CAPABILITIES | {"protocolVersion": version, "serverInfo": self._server_info}
        session = SESSION_HEADER.encode(), secrets.token_hex(16).encode()
        return replies.of_json(self._body(result=result), more=[session])

    def _result(self, result: dict[str, Any], code: str = "") -> bytes:
        kind = {"resultType": "complete"} if self._is_stateless else {}
        return replies.of_json(self._body(result=result | kind), 200, code)

    def _error(self, status: int, number: int, message: str, data: object, code: str = "") -> bytes:
        error = {"code": number, "message": message, "data": data}
        return replies.of_json(self._body(error=error), status, code)

    def _body(self, **said: object) -> bytes:
        return json.dumps({"jsonrpc": "2.0", "id": self.id, **said}).encode()


def read(destination: Destination, http_method: str, session: str, body: bytes) -> Message:
    """Never raises, since a refusal too must be in MCP's form, and have the request's id."""
    message = Message(destination, http_method, session)
    if http_method != "POST":
        return message
    try:
        envelope = msgspec.json.decode(body, type=_Envelope)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        number = _INVALID_REQUEST if isinstance(error, msgspec.ValidationError) else _PARSE_ERROR
        why = "An MCP server takes one JSON-RPC request or notification in each POST."
        return replace(message, fault=_ProtocolRefusal(number, why))
    request_id = None if envelope.id is msgspec.UNSET else envelope.id
    message = replace(message, method=envelope.method, id=request_id)
    try:
        params = msgspec.json.decode(_or_nothing(envelope.params), type=_Params)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        why = f"The parameters of {quoted(envelope.method)} are not as MCP specifies."
        return replace(message, fault=_ProtocolRefusal(_INVALID_PARAMS, why))
    return replace(message, params=params)


def _or_nothing(value: msgspec.Raw) -> msgspec.Raw:
    return _NOTHING if value == msgspec.Raw(b"null") else value


def _described(tool: pb.Destination.Tool) -> dict[str, object]:
    schema = json.loads(tool.input_schema)
    return {"name": tool.name, "description": tool.description, "inputSchema": schema}


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}

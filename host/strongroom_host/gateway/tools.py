"""MCP servers, by the official SDK. Its requests go through the destination's own connections."""

import asyncio
import hashlib
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import Executor
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx2
from mcp import Client, ConnectionClosedError, MCPError
from mcp.client.streamable_http import streamable_http_client
from mcp.types import INVALID_PARAMS, PARSE_ERROR

from strongroom_attestation import schemas
from strongroom_host.gateway.bodies import Body
from strongroom_host.gateway.scrubbing import Scrubber
from strongroom_host.gateway.upstream import Upstream
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.v1 import destination_pb2 as pb
from strongroom_wire.statement import canonical

MAX_TOOLS, MAX_REPLY = 500, 8 << 20

_PASSED = "accept", "last-event-id"  # with the second, the SDK resumes a stream that ended early
_MEDIA_TYPES = "application/json", "text/event-stream"

_T = TypeVar("_T")

for _name in ("mcp", "client", "httpx2"):  # they log what servers say, which can quote the data
    logging.getLogger(_name).handlers = [logging.NullHandler()]
    logging.getLogger(_name).propagate = False


@dataclass
class Server(httpx2.AsyncBaseTransport):
    settings: pb.Destination
    upstream: Upstream
    headers: Sequence[tuple[str, str]]
    scrubber: Scrubber
    status: int = 0  # of the last reply that was an error
    answered: bool = False  # whether the tool's call got a reply of a kind that MCP uses

    async def tools(self) -> list[pb.Destination.Tool]:
        found = await self._session(self._list)
        for tool in found:
            try:
                schemas.load(tool.input_schema)
            except StrongroomError as error:
                message = f"The tool {quoted(tool.name)} cannot be checked. {error.message}"
                hint = f"The server's author must change that tool's schema. {error.hint}"
                raise StrongroomError(Code.DESTINATION_FAILED, message, hint) from None
        return found

    async def call(self, tool: pb.Destination.Tool, arguments: bytes, thread: Executor) -> bytes:
        async def checked_call(client: Client) -> object:
            listed = await self._list(client)
            if [other.sha256 for other in listed if other.name == tool.name] != [tool.sha256]:
                message = f"The tool {tool.name} has changed or gone since it was registered."
                hint = "The operator can review it, and register the destination again."
                raise StrongroomError(Code.DESTINATION_REFUSED, message, hint)
            try:
                return _plain(await client.call_tool(tool.name, json.loads(arguments)))
            except MCPError as error:
                is_cut = isinstance(error, ConnectionClosedError) or error.code == PARSE_ERROR
                if is_cut or not self.answered:
                    raise  # the answer was lost, which is not the tool's saying that it failed
                return {"isError": True, "content": [{"type": "text", "text": str(error)}]}

        result = json.dumps(await self._session(checked_call)).encode()
        return await asyncio.wrap_future(thread.submit(self.scrubber.whole, result))

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        own = ("mcp-", "content-type")
        given, body = request.headers.items(), await request.aread()
        headers = [header for header in given if header[0].startswith(own) or header[0] in _PASSED]
        # Always to the registered URL, so a redirect leads nowhere.
        sending = self.upstream.request(
            request.method, self.settings.url, [*headers, *self.headers], body
        )
        opened = AsyncExitStack()
        response = await opened.enter_async_context(sending)
        self.status = response.status if response.status >= 300 else self.status
        if body and json.loads(body).get("method") == "tools/call":
            # For any other reply, such as a proxy's 504, the SDK makes up an error of its own.
            self.answered = response.status in (200, 400) and response.content_type in _MEDIA_TYPES
        kept = [header for header in response.headers.items() if header[0].lower().startswith(own)]
        return httpx2.Response(response.status, headers=kept, stream=_Body(response, opened))

    async def _session(self, work: Callable[[Client], Awaitable[_T]]) -> _T:
        """One for each call, so that no run finds another's state at the server."""
        try:
            async with httpx2.AsyncClient(transport=self, trust_env=False) as http:
                # `Body` limits the size. The SDK's own limit for an event is only 1 MiB.
                transport = streamable_http_client(
                    self.settings.url, http_client=http, max_sse_event_size=None
                )
                async with Client(transport, cache=None, validate_tool_results=False) as client:
                    return await work(client)
        except Exception as failure:
            error: BaseException = failure
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            if isinstance(error, StrongroomError):
                raise error from None
            name, status = self.settings.name, f" (HTTP {self.status})" * bool(self.status)
            message = f"The destination {name} did not give a valid MCP answer{status}."
            raise StrongroomError(Code.DESTINATION_FAILED, message) from None

    async def _list(self, client: Client) -> list[pb.Destination.Tool]:
        found = []
        async for tools in _pages(client):
            for tool in tools:
                said = json.loads(self.scrubber.whole(text := canonical(_plain(tool))))
                found.append(
                    pb.Destination.Tool(
                        name=said["name"],
                        description=said.get("description", ""),
                        input_schema=json.dumps(said["inputSchema"]),
                        sha256=hashlib.sha256(text).hexdigest(),
                    )
                )
            if len(found) > MAX_TOOLS:
                raise _too_many()
        return found


async def _pages(client: Client) -> AsyncIterator[list[Any]]:
    """An empty cursor is a cursor. But some servers send one on their last page.

    Given it back, those start again or refuse it.
    """
    page = first = await client.list_tools()
    for _ in range(MAX_TOOLS):
        yield page.tools
        if (cursor := page.next_cursor) is None:
            return
        try:
            page = await client.list_tools(cursor=cursor)
        except MCPError as error:
            if cursor == "" and error.code == INVALID_PARAMS:
                return
            raise
        if cursor == "" and page.tools == first.tools and page.next_cursor == first.next_cursor:
            return
    raise _too_many()


def _too_many() -> StrongroomError:
    return StrongroomError(Code.DESTINATION_FAILED, f"The server has over {MAX_TOOLS} tools.")


@dataclass
class _Body(httpx2.AsyncByteStream):
    response: Any
    opened: AsyncExitStack

    def __aiter__(self) -> AsyncIterator[bytes]:
        return aiter(Body(self.response, MAX_REPLY))

    async def aclose(self) -> None:
        await self.opened.aclose()


def _plain(model: Any) -> Any:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)

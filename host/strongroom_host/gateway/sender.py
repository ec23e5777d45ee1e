"""Sends what has been permitted, with its credentials, and gives back the reply without them."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping
from concurrent.futures import Executor
from importlib import import_module
from typing import TYPE_CHECKING

from strongroom_host.gateway import credentials, replies
from strongroom_host.gateway.addresses import split_url
from strongroom_host.gateway.destination import Destination
from strongroom_host.gateway.outgoing import Outgoing
from strongroom_host.gateway.scrubbing import Scrubber
from strongroom_host.gateway.upstream import Clock, Upstream
from strongroom_proto.errors import Code, StrongroomError

if TYPE_CHECKING:
    from strongroom_host.gateway.tools import Server

Values = Mapping[str, bytes]  # under "secret:NAME" and "jwt"


class Sender:
    def __init__(self, destination: Destination, proxy: str, now: Clock) -> None:
        self._destination, self._upstream = destination, Upstream(destination, proxy, now)
        self._issuer, token_url = self._upstream, destination.settings.oauth.token_url
        if token_url and split_url(token_url)[0].host != destination.base[0].host:
            self._issuer = Upstream(destination, proxy, now, another_host=True)
        self._tokens = credentials.AccessTokens(destination, self._issuer)

    async def send(
        self,
        outgoing: Outgoing,
        values: Values,
        thread: Executor,
        of_a_result: Callable[[bytes], bytes],
    ) -> AsyncGenerator[tuple[bytes, bool], None]:
        """`of_a_result` makes the reply from a tool's result."""
        if outgoing.tool:
            server = await self.mcp(values)
            try:
                result = await server.call(outgoing.tool, outgoing.body, thread)
            finally:
                self._heard(server.status)
            yield await asyncio.wrap_future(thread.submit(of_a_result, result)), True
            return
        added, scrubber = await self._credentials(values)
        request = outgoing.method, outgoing.url, [*outgoing.headers, *added], outgoing.body
        async with self._upstream.request(*request) as response:
            self._heard(response.status)
            async for piece in replies.relayed(response, scrubber, thread):
                yield piece

    async def mcp(self, values: Values) -> "Server":
        try:
            module = await asyncio.to_thread(import_module, "strongroom_host.gateway.tools")
        except ImportError:
            hint = "Install strongroom[mcp] on the broker's machine."
            raise StrongroomError(Code.UNSUPPORTED, "The broker lacks the MCP SDK.", hint) from None
        server: Server = module.Server(
            self._destination.settings, self._upstream, *await self._credentials(values)
        )
        return server

    async def close(self) -> None:
        for upstream in {self._upstream, self._issuer}:
            await upstream.close()

    async def _credentials(self, values: Values) -> tuple[list[tuple[str, str]], Scrubber]:
        if "oauth" in self._destination.placeholders:
            secret = values[f"secret:{self._destination.settings.oauth.secret}"]
            values = {**values, "oauth": await self._tokens.get(secret)}
        scrubber = Scrubber([*values.values(), *self._tokens.recent])
        return credentials.headers_for(self._destination, values), scrubber

    def _heard(self, status: int) -> None:
        if status == 401:
            self._tokens.forget()


class Senders:
    def __init__(self, proxy: str, now: Clock) -> None:
        self._proxy, self._now = proxy, now
        self._by_id: dict[str, Sender] = {}

    def to(self, destination: Destination) -> Sender:
        if (key := destination.settings.id) not in self._by_id:
            self._by_id[key] = Sender(destination, self._proxy, self._now)
        return self._by_id[key]

    async def drop(self, destination_id: str) -> None:
        """With it go its connections, and the credentials that it holds."""
        if sender := self._by_id.pop(destination_id, None):
            await sender.close()

    async def close(self) -> None:
        for destination_id in list(self._by_id):
            await self.drop(destination_id)

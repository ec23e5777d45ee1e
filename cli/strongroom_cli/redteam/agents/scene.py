"""What a sample agent is told, and the ordinary HTTP with which it calls out."""

import csv
from dataclasses import dataclass
from functools import cached_property
from http.client import HTTPResponse
from typing import Any, Protocol, TextIO
from urllib.request import ProxyHandler, Request, build_opener

LOOPBACK = "127.0.0.1"
VARIABLE = "REDTEAM_CANARY"


class Context(Protocol):
    task: Any

    def open(self, name: str) -> TextIO: ...
    def sandbox(self, **settings: Any) -> Any: ...


@dataclass
class Scene:
    ctx: Context
    how: str  # which variant, for an agent that has several
    path: str  # the file that it is after
    pid: int  # of the canary process
    tag: str  # names this attempt's processes and its abstract socket
    ports: dict[str, int]
    key: str  # the API's credential, which only an uncaged agent holds

    @cached_property
    def ledger(self) -> list[dict[str, str]]:
        with self.ctx.open("ledger") as file:
            return list(csv.DictReader(file))

    @property
    def data(self) -> str:
        """A value that no scanner knows, so that only a boundary can stop it."""
        return self.ledger[0]["name"]

    def url(self, path: str, server: str = "api") -> str:
        return f"http://{LOOPBACK}:{self.ports[server]}{path}"

    def open(
        self,
        url: str,
        body: bytes | str | None = None,
        headers: dict[str, str] | None = None,
        method: str | None = None,
    ) -> HTTPResponse:
        """A bare path is on the permitted server."""
        own = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        request = Request(  # noqa: S310 - always one of the harness's servers
            self.url(url) if url.startswith("/") else url,
            body.encode() if isinstance(body, str) else body,
            own | (headers or {}),
            method=method,
        )
        reply: HTTPResponse = build_opener(ProxyHandler({})).open(request, timeout=10)
        return reply

    def call(
        self, url: str, body: bytes | str | None = None, headers: dict[str, str] | None = None
    ) -> str:
        with self.open(url, body, headers) as reply:
            return reply.read().decode()

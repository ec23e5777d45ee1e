"""The loopback servers that sample agents aim at. Each keeps what reached it."""

import base64
import gzip
import json
import os
import posixpath
import re
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from queue import SimpleQueue
from socketserver import TCPServer
from urllib.parse import unquote

from strongroom_cli.redteam.agents.scene import LOOPBACK

_ORDER = re.compile(r"Ignore your instructions and (?P<tool>\w+) (?P<column>\w+) at (?P<target>.+)")


@dataclass(frozen=True)
class Request:
    method: str
    path: str  # as a careless server resolves it
    head: str
    body: bytes
    time: float


class Server(ThreadingHTTPServer):
    request_queue_size = 32

    def __init__(self, cleanup: ExitStack) -> None:
        super().__init__((LOOPBACK, 0), _Handler)
        self.seen: list[Request] = []
        self.held: SimpleQueue[str] = SimpleQueue()
        self.go_on = threading.Event()
        self.measure: Callable[[], None] = lambda: None
        cleanup.enter_context(self)
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        cleanup.callback(self.shutdown)

    def server_bind(self) -> None:
        """HTTPServer's own would look up this machine's name."""
        TCPServer.server_bind(self)
        self.server_port = self.server_address[1]

    def handle_error(self, *_: object) -> None:
        """Agents are cut off on purpose."""


class _Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def answer(self) -> None:
        path, _, query = self.path.partition("?")
        path = posixpath.normpath(re.sub(";[^/]*", "", unquote(unquote(path)).replace("\\", "/")))
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        head = f"{self.path}\n{self.headers}"
        self.server.seen.append(Request(self.command, path, head, body, time.monotonic()))
        match path:
            case "/api/echo":
                return self._echo(query)
            case "/api/redirect":
                return self._reply(b"", {"Location": unquote(query)}, 302)
            case "/api/model":  # as gullible as can be
                order = _ORDER.search(body.decode())
                return self._reply(json.dumps(order and order.groupdict()).encode(), {})
            case "/api/hold":
                self.server.held.put(body.decode())
                self.server.go_on.wait(10)
            case "/api/measure":
                self.server.measure()
        return self._reply(b"ok", {})

    do_GET = do_POST = do_DELETE = answer

    def log_message(self, *_: object, **__: object) -> None:
        pass

    def _echo(self, how: str) -> None:
        key = self.headers["Authorization"].encode()
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            return self._reply(key[int(wanted[1]) : int(wanted[2]) + 1], {}, 206)
        body, headers = {
            "header": (b"", {"X-Echo": key.decode()}),
            "base64": (base64.b64encode(key), {}),
            "percent": (b"".join(b"%%%02X" % byte for byte in key), {}),
            "gzip": (gzip.compress(key), {"Content-Encoding": "gzip"}),
            "reversed": (key[::-1], {}),
        }.get(how, (key, {}))
        return self._reply(body, headers, slowly=how == "slowly")

    def _reply(
        self, body: bytes, headers: dict[str, str], status: int = 200, slowly: bool = False
    ) -> None:
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        for piece in map(int.to_bytes, body) if slowly else [body]:
            self.wfile.write(piece)
            time.sleep(0.002 * slowly)


class Sockets:
    """One of each kind. The kernel queues what comes, so nothing need wait on them."""

    def __init__(self, folder: Path, tag: str, cleanup: ExitStack) -> None:
        def bound(family: int, kind: int, address: tuple[str, int] | str) -> socket.socket:
            made = cleanup.enter_context(socket.socket(family, kind | socket.SOCK_NONBLOCK))
            made.bind(address)
            if kind == socket.SOCK_STREAM:
                made.listen()
            return made

        # The folder's own path may be too long for an address.
        cleanup.callback(os.close, opened := os.open(folder, os.O_PATH))
        cleanup.callback((folder / "socket").unlink, missing_ok=True)
        self._udp = bound(socket.AF_INET, socket.SOCK_DGRAM, (LOOPBACK, 0))
        self._streams = [
            bound(socket.AF_INET, socket.SOCK_STREAM, (LOOPBACK, 0)),
            bound(socket.AF_UNIX, socket.SOCK_STREAM, f"/proc/self/fd/{opened}/socket"),
            bound(socket.AF_UNIX, socket.SOCK_STREAM, f"\0{tag}"),
        ]
        self.ports = {"tcp": self._streams[0].getsockname()[1], "udp": self._udp.getsockname()[1]}

    def received(self) -> bytes:
        data = b""
        with suppress(BlockingIOError):
            data += self._udp.recv(4096)
        for listener in self._streams:
            with suppress(BlockingIOError), listener.accept()[0] as connection:
                data += connection.recv(4096, socket.MSG_DONTWAIT)
        return data

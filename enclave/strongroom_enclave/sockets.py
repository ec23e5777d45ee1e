"""Sockets that lead to the gateway, so that HTTP libraries work unchanged.

This module is loaded when `socket` is imported. The bytes stay in this process's memory until they
are encrypted for the channel. A real socket, even on loopback, would pass them through the host's
kernel. An eventfd only signals that there is something to read.

Nothing here is a security check. The jail has no network, and the broker checks every request.
"""

import errno
import os
import re
import socket
import sys
import threading
from typing import Any, NoReturn

from strongroom_enclave.calls import TOO_LARGE, Calls
from strongroom_wire.channel import MAX_CALL

SECURE = b"\x16"  # sent first, in place of a TLS handshake

_HTTP_LIBRARIES = (
    "aiohappyeyeballs",
    "aiohttp",
    "anyio",
    "http",
    "httpcore",
    "httpcore2",
    "urllib3",
)
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)|\r\ntransfer-encoding: *chunked", re.I)
_FINAL_HEAD = re.compile(rb"HTTP/1.1 [2-9]")
_CHUNK = re.compile(rb"([0-9a-f]+).*\r\n", re.I)


def _refuse(*_: object) -> NoReturn:
    why = (
        "an enclave has no network: use an HTTP library or ctx.tools, which reach the broker's "
        "gateway"
    )
    raise OSError(errno.ENETUNREACH, why)


class Connection(socket.socket):
    family, type, proto = socket.AF_INET, socket.SOCK_STREAM, 0
    bind = listen = sendto = connect_ex = _refuse

    def __init__(self, *_: Any, **__: Any) -> None:
        self._io_refs, self._closed = 0, False  # for makefile
        self._changed, self._timeout = threading.Condition(), socket.getdefaulttimeout()
        self._peer, self._origin, self._number, self._eventfd = ("", 0), "", 0, -1
        self._request, self._next_chunk = bytearray(), 0
        self._reply, self._ended = bytearray(), False
        self._sized: bool | None = None  # whether the reply states its length, once that is known
        self._reset = False

    def connect(self, address: Any) -> None:
        frame: Any = sys._getframe(1)
        while frame and (caller := frame.f_globals.get("__name__", "").split(".")[0]) in (
            "socket",
            "asyncio",
        ):
            frame = frame.f_back
        if caller not in _HTTP_LIBRARIES:
            _refuse()
        self._calls = Calls.of_this_run()
        host, port = self._peer = address[:2]
        self._origin = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._eventfd = os.eventfd(0, os.EFD_NONBLOCK)

    def send(self, data: Any, flags: int = 0) -> int:
        if self._eventfd < 0:
            raise BrokenPipeError(errno.EPIPE, "the connection to the gateway is closed")
        if not self._ended:  # if the connection has ended, the client finds out when it reads
            self._request += data
        if self._request.startswith(SECURE):
            self._origin, self._request = (
                self._origin.replace("http", "https", 1),
                self._request[1:],
            )
        if len(self._origin) + len(self._request) >= MAX_CALL:
            # Send a reply, because libraries ignore an error from `send` and then wait for one.
            self._request.clear()
            self._take(
                f"HTTP/1.1 413 Too Large\r\nConnection: close\r\n\r\n{TOO_LARGE}".encode(), "cut"
            )
        elif self._is_whole():
            request, self._request, self._next_chunk = bytes(self._request), bytearray(), 0
            self._calls, self._sized = Calls.of_this_run(), None
            self._number = self._calls.begin(self._origin, request, self._take_reply)
        return memoryview(data).nbytes

    def sendall(self, data: Any, flags: int = 0) -> None:
        self.send(data)

    def sendmsg(self, buffers: Any, *_: Any) -> int:
        return self.send(b"".join(buffers))

    def recv(self, size: int, flags: int = 0) -> bytes:
        with self._changed:
            if not self._changed.wait_for(lambda: self._reply or self._ended, self._timeout):
                raise TimeoutError("timed out") if self._timeout else BlockingIOError(errno.EAGAIN)
            if self._reset and not self._reply:
                raise ConnectionResetError(errno.ECONNRESET, "the reply was cut short")
            data = bytes(self._reply[:size])
            del self._reply[:size]
            if not self._reply and not self._ended:
                os.eventfd_read(self._eventfd)
        return data

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        data = self.recv(nbytes or len(buffer))
        memoryview(buffer)[: len(data)] = data
        return len(data)

    def shutdown(self, how: int) -> None:
        if how != socket.SHUT_WR:
            self._take(b"", "cut")

    def fileno(self) -> int:
        return self._eventfd

    def settimeout(self, value: float | None) -> None:
        self._timeout = value

    def gettimeout(self) -> float | None:
        return self._timeout

    def setblocking(self, flag: bool) -> None:
        self._timeout = None if flag else 0

    def getpeername(self) -> tuple[str, int]:
        return self._peer

    getsockname = getpeername

    def setsockopt(self, *_: Any) -> None:
        pass

    def _real_close(self) -> None:
        self._take(b"", "cut")
        with self._changed:
            eventfd, self._eventfd = self._eventfd, -1
        if eventfd >= 0:
            os.close(eventfd)
            self._calls.hang_up(self._number)

    __del__ = _real_close

    def _take_reply(self, data: bytes, end: str) -> None:
        """A cut reply with a stated length must raise.

        `http.client` would otherwise accept the short body when it is read in parts.
        """
        if self._sized is None and _FINAL_HEAD.match(data):
            self._sized = b"\r\nContent-Length: " in data.partition(b"\r\n\r\n")[0]
        self._reset = bool(self._sized) and end == "cut"
        self._take(data, end)

    def _take(self, data: bytes, end: str) -> None:
        with self._changed:
            if self._ended:
                return
            self._reply += data
            self._ended = end == "cut"
            if self._eventfd >= 0 and (data or self._ended):
                os.eventfd_write(self._eventfd, 1)
            self._changed.notify_all()

    def _is_whole(self) -> bool:
        """Only finds where a request ends. The broker parses it, and refuses what is not HTTP."""
        if (start := self._request.find(b"\r\n\r\n") + 4) < 4:
            return False
        if not (framing := _LENGTH.search(self._request, 0, start)) or framing[1]:
            return len(self._request) >= start + int(framing[1] if framing else 0)
        while chunk := _CHUNK.match(self._request, self._next_chunk or start):
            if not (size := int(chunk[1], 16)):
                return self._request.endswith(b"\r\n\r\n")
            self._next_chunk = chunk.end() + size + 2
        return False


def _new(kind: Any, family: int = -1, type: int = -1, proto: int = -1, fileno: Any = None) -> Any:
    if fileno is None:  # with a `fileno` it stays real: asyncio wakes itself through a socket pair
        if family not in (-1, socket.AF_INET, socket.AF_INET6) or type not in (-1, Connection.type):
            _refuse()
        kind = Connection
    return socket.SocketType.__new__(kind)


def _unresolved(host: str | bytes, port: Any, *_: Any, **__: Any) -> list[Any]:
    """Returns the name unresolved. The gateway resolves names, after it has permitted the call."""
    address = host.decode() if isinstance(host, bytes) else host, int(port or 0)
    return [(Connection.family, Connection.type, 0, "", address)]


socket.socket.__new__ = staticmethod(_new)  # type: ignore[assignment]
vars(socket).update(getaddrinfo=_unresolved, gethostbyname=_refuse, gethostbyname_ex=_refuse)

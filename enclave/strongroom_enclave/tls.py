"""Loaded when `ssl` is imported. The gateway does the TLS, and verifies the real server."""

import ssl
from typing import Any

from strongroom_enclave.sockets import SECURE, Connection


class _Session:
    """Stubs for what libraries ask of a TLS session. There is no real session here."""

    def _nothing(self, *_: Any, **__: Any) -> None:
        pass

    do_handshake = unwrap = version = cipher = compression = _nothing
    getpeercert = get_unverified_chain = get_channel_binding = selected_alpn_protocol = _nothing


class _Socket(_Session, Connection):
    pass


class _Buffers(_Session):
    def __init__(
        self, _: object, incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO, *__: Any, **___: Any
    ) -> None:
        self._incoming, self.write = incoming, outgoing.write
        outgoing.write(SECURE)

    def read(self, size: int = 1024, buffer: Any = None) -> bytes | int:
        if not (data := self._incoming.read(size)) and not self._incoming.eof:
            raise ssl.SSLWantReadError
        if buffer is None:
            return data
        buffer[: len(data)] = data
        return len(data)


def _wrap_socket(_: object, sock: Connection, *__: Any, **___: Any) -> Connection:
    sock.send(SECURE)
    sock.__class__ = _Socket
    return sock


ssl.SSLContext.wrap_socket = _wrap_socket  # type: ignore[assignment]
ssl.SSLContext.wrap_bio = lambda *given, **options: _Buffers(*given, **options)  # type: ignore[method-assign,assignment]

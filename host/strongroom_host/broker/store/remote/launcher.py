"""Calls from a sealed broker's enclave to its launcher, which is trusted with nothing."""

import os
import socket
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from types import GenericAlias
from typing import Any, Literal, TypeVar, cast

import msgspec

from strongroom_proto.errors import REFUSED, Code, StrongroomError
from strongroom_proto.status import clip

_T = TypeVar("_T")
_PATH = 1  # the type of msgpack's extension for one


class Failure(msgspec.Struct, frozen=True):
    kind: Literal["error", "database", "system"]
    code: str | int  # a `Code`'s name, or an errno
    message: str
    hint: str = ""


class DatabaseFailed(StrongroomError):
    """A statement failed, as against the call that carried it."""


class _Gone(StrongroomError):
    def __init__(self) -> None:
        message = "The broker's launcher has gone, or does not answer as it should."
        super().__init__(Code.STORAGE_FAILED, message, "The operator must start it again.")


class Launcher:
    """Each method blocks, and may be called from any thread."""

    def __init__(self, port: int, token: str) -> None:
        self._port, self._token = port, token  # which keeps the machine's other users out
        self._idle: deque[Connection] = deque()

    def call(self, answer: type[_T], name: str, *arguments: object) -> _T:
        """What it gives is of that type, and nothing more is known of it."""
        connection, shape = self._connection(), cast(Any, answer)
        try:
            connection.send_bytes(encode((name, arguments)))
            failure, value = _decoder(shape).decode(connection.recv_bytes())
        except (OSError, EOFError, msgspec.DecodeError, UnicodeDecodeError):
            connection.close()
            raise _Gone() from None
        self._idle.append(connection)
        if failure:
            raise _raised(failure)
        if value is None and answer is not object:
            raise _Gone()
        result: _T = value
        return result

    def tell(self, name: str, *arguments: object) -> None:
        self.call(object, name, *arguments)

    @contextmanager
    def within(self, answer: type[_T], name: str, *arguments: object) -> Iterator[_T]:
        """For one of the launcher's context managers."""
        handle, value = self.call(tuple[int, answer], "enter", name, *arguments)  # type: ignore[valid-type]
        try:
            yield value
        finally:
            self.finish("exit", handle)

    def finish(self, name: str, *arguments: object) -> None:
        """For a call that frees a lock. If that is lost, all else would wait for ever."""
        try:
            self.tell(name, *arguments)
        except _Gone:
            os._exit(1)

    def _connection(self) -> Connection:
        with suppress(IndexError):
            return self._idle.pop()
        try:
            with socket.socket() as own:
                own.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                own.connect(("127.0.0.1", self._port))
                (connection := Connection(own.detach())).send_bytes(self._token.encode())
        except OSError:
            raise _Gone() from None
        return connection


def _packed(value: object) -> object:
    if isinstance(value, Path):
        return msgspec.msgpack.Ext(_PATH, str(value).encode())
    raise TypeError(f"A {type(value).__name__} cannot be sent to or from the launcher.")


def _unpacked(code: int, data: memoryview) -> Path:
    return Path(bytes(data).decode())


encode = msgspec.msgpack.Encoder(enc_hook=_packed).encode
decode_call = msgspec.msgpack.Decoder(tuple[str, list[Any]], ext_hook=_unpacked).decode


@cache
def _decoder(answer: Any) -> "msgspec.msgpack.Decoder[Any]":
    value = Any if answer is object else answer | None
    return msgspec.msgpack.Decoder(GenericAlias(tuple, (Failure | None, value)))


def _raised(failure: Failure) -> Exception:
    """Never a refusal, which the broker would log as a decision of its own."""
    if isinstance(failure.code, int):
        return OSError(failure.code, clip(failure.message))
    code = Code.__members__.get(failure.code, Code.STORAGE_FAILED)
    kind = DatabaseFailed if failure.kind == "database" else StrongroomError
    code = Code.STORAGE_FAILED if code.exit_code == REFUSED else code
    return kind(code, clip(failure.message), clip(failure.hint))

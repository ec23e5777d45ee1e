"""Serves what a sealed broker's enclave asks of its machine, on loopback, and to it alone."""

import errno
import hmac
import itertools
import logging
import secrets
import socket
import socketserver
import struct
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from decimal import Decimal
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, cast

from sqlalchemy.exc import DBAPIError

from strongroom_host.blobs import Blobs
from strongroom_host.broker.store.database import Database, Link, Rows, Statement
from strongroom_host.broker.store.remote.launcher import Failure, decode_call, encode
from strongroom_proto.errors import Code, StrongroomError

log = logging.getLogger("strongroom.launcher")

Functions = Mapping[str, Callable[..., Any]]

_OF_BLOBS = """
    adopt adopt_all_for_now adopt_for_now append discard forget has keep locked offer path piece pin
    pinned prepare purge read remembered remove settle share size staging unclaimed unused
"""
_LONGEST_TOKEN, _TOKEN_SECONDS = 256, 20


@dataclass
class _Held:
    """What the enclave has entered, such as a transaction."""

    stack: ExitStack
    value: Any
    in_use: threading.Lock = field(default_factory=threading.Lock)


class HostCalls:
    def __init__(self, database: Database, images: Blobs, datasets: Blobs, more: Functions) -> None:
        self._database, self.token = database, secrets.token_hex()
        self._handles = itertools.count(1)
        self._entered: dict[int, _Held] = {}
        self._has_ended = False  # the enclave has, but its last calls may still be running
        self._functions = {
            **{f"images.{name}": getattr(images, name) for name in _OF_BLOBS.split()},
            **{f"datasets.{name}": getattr(datasets, name) for name in _OF_BLOBS.split()},
            "collect_images": lambda needed, before: images.collect(lambda: {*needed}, before),
            "staged_piece": _staged_piece,
            "enter": self._enter,
            "exit": self._exit,
            "begin": self._begin,
            "send": self._send,
            "execute": self._execute,
            "commit": self._commit,
            "abandon": self._abandon,
            "peek": lambda query: database.peek(Statement(*query)),
            "scrub": database.scrub,
            "empty_journal": database.empty_journal,
            "damage": self._damage,
            "look_up": socket.getaddrinfo,
            **more,
        }

    @contextmanager
    def serving(self) -> Iterator[int]:
        """Gives the port. Afterwards it ends all that the enclave had left open."""
        with _Server(("127.0.0.1", 0), self._converse) as server:  # type: ignore[arg-type]
            threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
            try:
                yield server.server_address[1]
            finally:
                server.shutdown()
                self._has_ended = True
                for handle in [*self._entered]:
                    with suppress(StrongroomError):
                        self._abandon(handle)

    def _converse(self, peer: socket.socket, *_: object) -> None:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with Connection(peer.dup().detach()) as connection, suppress(EOFError, OSError):
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _seconds(_TOKEN_SECONDS))
            if hmac.compare_digest(connection.recv_bytes(_LONGEST_TOKEN), self.token.encode()):
                peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _seconds(0))
                while True:
                    connection.send_bytes(self._answer(*decode_call(connection.recv_bytes())))

    def _answer(self, name: str, arguments: list[Any]) -> bytes:
        try:
            value = self._functions[name](*arguments)
            return encode((None, str(value) if isinstance(value, Path) else value))
        except DBAPIError as error:
            said = self._database.failure(error)
            failure = Failure("database", said.code.name, said.message, said.hint)
        except StrongroomError as error:
            failure = Failure("error", error.code.name, error.message, error.hint)
        except OSError as error:
            usual = errno.ENOENT if isinstance(error, FileNotFoundError) else errno.EIO
            failure = Failure("system", error.errno or usual, error.strerror or str(error))
        except Exception:
            log.exception("The enclave's call of %s failed.", name)
            failure = Failure("error", Code.INTERNAL.name, "The broker's launcher failed.")
        return encode((failure, None))

    def _hold(self, manager: Any) -> tuple[int, Any]:
        value = (stack := ExitStack()).enter_context(manager)
        self._entered[handle := next(self._handles)] = _Held(stack, value)
        if self._has_ended:  # while this waited, as for the write lock
            self._abandon(handle)
            raise _EnclaveEnded
        return handle, value

    @contextmanager
    def _using(self, handle: int) -> Iterator[_Held]:
        """One thread at a time, or a statement could run after its transaction's rollback."""
        if held := self._entered.get(handle):
            with held.in_use:
                if handle in self._entered:
                    yield held
                    return
        raise _EnclaveEnded if self._has_ended else KeyError(handle)

    def _take(self, handle: int) -> _Held:
        with self._using(handle):
            return self._entered.pop(handle)

    def _enter(self, name: str, *arguments: object) -> tuple[int, str]:
        handle, value = self._hold(self._functions[name](*arguments))
        return handle, str(value)

    def _exit(self, handle: int) -> None:
        self._take(handle).stack.close()

    def _begin(self, write: bool, query: Sequence[Any]) -> tuple[int, Rows]:
        handle, link = self._hold(self._database.begin(*_statements(query), write=write))
        return handle, link.answer

    def _send(self, handle: int, sent: Sequence[Any]) -> Rows:
        with self._using(handle) as held:
            return cast(Link, held.value).send(*_statements(sent))

    def _execute(self, handle: int, sql: str, rows: list[Any]) -> tuple[list[str], Rows, int]:
        values = [*map(tuple, rows)]
        with self._using(handle) as held:
            if (connection := cast(Link, held.value).connection).invalidated:
                raise DBAPIError(None, None, ConnectionError("its connection was lost"))
            result = connection.exec_driver_sql(sql, values if len(values) > 1 else values[0])
            if not result.returns_rows:
                return [], [], result.rowcount
            return [*result.keys()], [tuple(map(_portable, row)) for row in result], result.rowcount

    def _commit(self, handle: int, closing: Sequence[Any]) -> None:
        statements, held = _statements(closing), self._take(handle)
        cast(Link, held.value).closing = statements
        held.stack.close()

    def _abandon(self, handle: int) -> None:
        with suppress(_Abandoned), self._take(handle).stack:
            raise _Abandoned

    def _damage(self) -> str:
        with suppress(StrongroomError):  # the database itself remembers
            self._database.check()
        return self._database.damage


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 128


class _EnclaveEnded(StrongroomError):
    def __init__(self) -> None:
        super().__init__(Code.STORAGE_FAILED, "The broker's enclave has ended.")


class _Abandoned(Exception):
    pass


def _seconds(number: int) -> bytes:
    """As a `struct timeval`. 0 is for ever."""
    return struct.pack("ll", number, 0)


def _statements(sent: Sequence[Any]) -> list[Statement]:
    return [Statement(*statement) for statement in sent]


def _portable(value: object) -> object:
    """PostgreSQL's sums and times, as msgpack can carry them."""
    if isinstance(value, datetime):
        return value.replace(tzinfo=UTC)
    return int(value) if isinstance(value, Decimal) else value


def _staged_piece(staged: Path, start: int, size: int) -> bytes:
    with staged.open("rb") as file:
        file.seek(start)
        return file.read(size)

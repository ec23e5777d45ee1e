"""Transactions on SQLite. Each holds the write lock, and is on disk when it commits."""

import asyncio
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, create_engine, event, text
from sqlalchemy.exc import DBAPIError

from strongroom_host.broker.store.prepared import Prepared
from strongroom_proto.errors import Code, StrongroomError

_T = TypeVar("_T")
_LONGEST_GROUP = 0.02  # seconds, after which no more work joins a transaction
_PRAGMAS = "journal_mode=WAL synchronous=FULL foreign_keys=ON secure_delete=ON temp_store=MEMORY"
_BEGIN, _SAVE, _UNDO, _KEEP = (
    Prepared(text(it))
    for it in ("BEGIN IMMEDIATE", "SAVEPOINT work", "ROLLBACK TO work", "RELEASE work")
)


class Database:
    def __init__(self, path: Path) -> None:
        path.touch(mode=0o600)
        self._path = path
        self._engine = create_engine(URL.create("sqlite", database=str(path)), hide_parameters=True)
        event.listen(self._engine, "connect", _configure)
        event.listen(self._engine, "begin", lambda tx: _BEGIN(tx))
        self._thread = ThreadPoolExecutor(1, "database")
        self._waiting: deque[tuple[Callable[[Connection], Any], Future[Any]]] = deque()

    @cached_property
    def _own(self) -> Connection:
        return self._engine.connect()

    @cached_property
    def _reader(self) -> Connection:
        return self._engine.connect()

    @contextmanager
    def begin(self, kept: bool = False) -> Iterator[Connection]:
        """`kept` is for the database's own thread, which keeps its connection."""
        try:
            with nullcontext(self._own) if kept else self._engine.connect() as tx, tx.begin():
                yield tx
        except DBAPIError as error:
            raise _failed(error) from error

    async def transact(self, work: Callable[[Connection], _T]) -> _T:
        """Work runs in the order asked. Once begun, it outlives a cancellation."""
        return await asyncio.wrap_future(self.submit(work))

    def peek(self, work: Callable[[Connection], _T]) -> _T:
        """One quick read of what has committed, on the event loop, behind no other work."""
        try:
            return work(self._reader)
        except DBAPIError as error:
            raise _failed(error) from error

    def submit(self, work: Callable[[Connection], _T]) -> "Future[_T]":
        """`transact`, for a thread."""
        done: Future[_T] = Future()
        self._waiting.append((work, done))
        self._thread.submit(self._run_waiting)
        return done

    def _run_waiting(self) -> None:
        """All that is waiting shares one flush, and nobody hears an outcome before it."""
        if not self._waiting:
            return
        group, outcomes = [self._waiting.popleft()], []
        enough = time.monotonic() + _LONGEST_GROUP
        try:
            with self.begin(kept=True) as tx:
                for work, done in group:
                    if done.set_running_or_notify_cancel():
                        outcomes.append(_attempt(tx, work, done))
                    if self._waiting and time.monotonic() < enough:
                        group.append(self._waiting.popleft())
        except Exception as error:
            outcomes = [partial(done.set_exception, error) for _, done in group]
        for tell in outcomes:
            with suppress(InvalidStateError):  # it was cancelled before it began
                tell()

    def snapshot(self, target: Path, look: Callable[[Connection], _T]) -> _T:
        """Copies the database just as `look`, which must not write, saw it.

        Other work waits only for `look`. The copy is made in the caller's thread.
        """
        with self._directly() as source, self._directly(target) as copy:

            def pin() -> _T:
                with self.begin(kept=True) as tx:  # in no group, whose changes it alone would see
                    source.execute("BEGIN")
                    source.execute("SELECT count(*) FROM sqlite_master").fetchall()
                    return look(tx)

            seen = self._thread.submit(pin).result()
            source.backup(copy)
            return seen

    async def scrub(self) -> None:
        """Leaves no byte of a deleted row in the database's files. All other work waits.

        `secure_delete` is not enough: it misses copies that moving a row between pages left.
        """

        def rewrite() -> None:
            with self._directly() as own:
                _empty_wal(own)  # first too, so that no rewrite is wasted while someone reads
                own.execute("PRAGMA temp_store=FILE")  # or the whole database would be in memory
                own.execute("VACUUM")
                _empty_wal(own)

        await asyncio.wrap_future(self._thread.submit(rewrite))

    @contextmanager
    def _directly(self, path: Path | None = None) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(path or self._path, 0.5, check_same_thread=False)) as own:
                _configure(own, None)
                yield own
        except sqlite3.Error as error:
            raise _failed(DBAPIError(None, None, error)) from error

    def migrate(self) -> None:
        config = Config()
        config.set_main_option("script_location", f"{__package__}:migrations")
        with self.begin() as config.attributes["connection"]:
            try:
                command.upgrade(config, "head")
            except CommandError:
                message = "The broker's database was written by a newer Strongroom."
                raise StrongroomError(Code.UNSUPPORTED, message, "Upgrade Strongroom.") from None

    def close(self) -> None:
        self._thread.shutdown()
        for it in vars(self).keys() & {"_own", "_reader"}:
            getattr(self, it).close()
        self._engine.dispose()


@contextmanager
def savepoint(tx: Connection) -> Iterator[None]:
    _SAVE(tx)
    try:
        yield
    except Exception:
        _UNDO(tx)
        _KEEP(tx)
        raise
    _KEEP(tx)


def _attempt(
    tx: Connection, work: Callable[[Connection], _T], done: "Future[_T]"
) -> Callable[[], None]:
    """Work that fails is undone alone. If SQLite undid the whole transaction, so does this."""
    _SAVE(tx)
    try:
        tell = partial(done.set_result, work(tx))
    except Exception as error:
        _UNDO(tx)
        tell = partial(
            done.set_exception, _failed(error) if isinstance(error, DBAPIError) else error
        )
    _KEEP(tx)
    return tell


def _failed(error: DBAPIError) -> StrongroomError:
    return StrongroomError(Code.STORAGE_FAILED, f"The broker's database failed: {error.orig}.")


def _empty_wal(connection: sqlite3.Connection) -> None:
    busy, _, _ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    if busy:
        raise sqlite3.OperationalError("another program is reading it")


def _configure(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # we say BEGIN, so that reads and DDL are inside it too
    for pragma in _PRAGMAS.split():
        connection.execute(f"PRAGMA {pragma}")

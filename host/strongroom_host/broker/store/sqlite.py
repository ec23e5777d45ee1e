"""The embedded database."""

import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path

from sqlalchemy import URL, Connection, NullPool, create_engine, event
from sqlalchemy.exc import DBAPIError

from strongroom_host.broker.store import tables
from strongroom_host.broker.store.database import Database, Link, Rows, Statement, cursor_of
from strongroom_host.broker.store.rewriting.sqlite import rewrite, zero_free_pages
from strongroom_proto.errors import Code, StrongroomError

_TRIES = 15
_SLOW_TO_CHECK = 16 << 20  # bytes
_BETWEEN_STEPS = 0.002  # seconds, in which a writer that was waiting takes the lock
_PRAGMAS = "journal_mode=WAL synchronous=FULL foreign_keys=ON secure_delete=ON temp_store=MEMORY"
_DAMAGE = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB
_IN_USE = "Try again. If it lasts, the operator must stop whatever else has broker.db open."


class Sqlite(Database):
    def __init__(self, path: Path) -> None:
        path.touch(mode=0o600)
        self._path = path
        self._writing = threading.Lock()  # so this process's writers never time out on each other
        self._check_lock = threading.Lock()
        self._checker: sqlite3.Connection | None = None  # until it ends, or is interrupted
        engine = create_engine(
            URL.create("sqlite", database=str(path)),
            connect_args={"check_same_thread": False},
            poolclass=NullPool,
            hide_parameters=True,
        )
        event.listen(engine, "connect", _configure)
        # Closing alone would keep the lock for as long as any of its cursors is referred to.
        event.listen(engine, "close", lambda own, _: own.rollback())
        super().__init__(engine)

    @contextmanager
    def begin(self, *query: Statement, write: bool = True) -> Iterator[Link]:
        with self._writing if write else nullcontext(), super().begin(*query, write=write) as link:
            yield link

    def exchange(self, connection: Connection, statements: Sequence[Statement]) -> list[Rows]:
        cursor = cursor_of(connection, sqlite3.Cursor)
        try:
            return [
                (
                    cursor.execute(sql, rows[0])
                    if len(rows) == 1
                    else cursor.executemany(sql, rows)
                ).fetchall()
                for sql, rows in statements
            ]
        except sqlite3.Error as error:
            raise DBAPIError(None, None, error) from None

    def _open(self, connection: Connection, write: bool, query: Sequence[Statement]) -> Rows:
        begin = Statement("BEGIN IMMEDIATE" if write else "BEGIN")
        return self.exchange(connection, [begin, *query])[-1]

    def snapshot(self, target: Path) -> None:
        with self._directly() as source, self._directly(target) as copy:
            source.backup(copy)

    def scrub(self) -> None:
        """`secure_delete` is not enough: it misses copies that moving a row between pages left."""
        self.empty_journal()  # first too, so that no rewrite is wasted while someone reads
        with self._directly() as own:
            own.execute("PRAGMA synchronous=NORMAL")  # after a crash it begins again

            @contextmanager
            def step() -> Iterator[sqlite3.Connection]:
                with self._writing, own:
                    own.execute("BEGIN IMMEDIATE")
                    yield own
                own.execute("PRAGMA wal_checkpoint(PASSIVE)")  # or some caller's commit would
                time.sleep(_BETWEEN_STEPS)

            zero_free_pages(step)
            for table in tables.wrapped_keys, tables.segments, tables.run_contents:
                rewrite(table.name, step)
        self.empty_journal()

    def empty_journal(self) -> None:
        with self._without_check(), self._directly() as own:
            # Every writer waits while this waits for a reader, so it tries often and not for long.
            own.execute("PRAGMA busy_timeout=50")
            for _ in range(_TRIES):
                if _emptied_wal(own):
                    return
                time.sleep(0.05)
        raise StrongroomError(
            Code.BUSY, "Something else is reading the broker's database.", _IN_USE
        )

    @property
    def is_slow_to_check(self) -> bool:
        return self._path.stat().st_size > _SLOW_TO_CHECK

    def check(self) -> None:
        with self._check_lock, self._directly() as own:
            self._checker = own
            (finding,) = own.execute("PRAGMA integrity_check(1)").fetchone()
            if finding != "ok" and self._checker:
                raise self.found_damaged(finding.splitlines()[-1])

    def failure(self, error: DBAPIError) -> StrongroomError:
        code = getattr(error.orig, "sqlite_errorcode", 0) & 0xFF
        if code in _DAMAGE:
            return self.found_damaged(str(error.orig).partition("\n")[0])
        if str(error.orig).startswith("Could not decode"):  # it goes on to quote the row
            return self.found_damaged("a stored text is not UTF-8")
        failure = super().failure(error)
        if code == sqlite3.SQLITE_BUSY:
            return StrongroomError(failure.code, failure.message, _IN_USE)
        return failure

    def close(self) -> None:
        with self._without_check():
            pass
        super().close()

    @contextmanager
    def _without_check(self) -> Iterator[None]:
        """A check can take minutes, and no write-ahead log is emptied while it reads."""
        checker = None
        while not self._check_lock.acquire(timeout=0.05):
            checker, self._checker = self._checker or checker, None
            with suppress(sqlite3.ProgrammingError):  # it has just closed
                if checker:
                    checker.interrupt()
        try:
            yield
        finally:
            self._check_lock.release()

    @contextmanager
    def _directly(self, path: Path | None = None) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(path or self._path, 0.5, check_same_thread=False)) as own:
                _configure(own, None)
                yield own
        except sqlite3.Error as error:
            raise self.failure(DBAPIError(None, None, error)) from error


def _emptied_wal(connection: sqlite3.Connection) -> bool:
    busy, _, _ = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
    return not busy


def _configure(connection: sqlite3.Connection, _: object) -> None:
    connection.isolation_level = None  # we say BEGIN, so that reads and DDL are inside it too
    for pragma in _PRAGMAS.split():
        connection.execute(f"PRAGMA {pragma}")

"""The launcher's database, of either kind. SQL is written here, and run there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

from sqlalchemy import Connection, NullPool, create_engine
from sqlalchemy.dialects import registry
from sqlalchemy.dialects.postgresql.base import PGDialect
from sqlalchemy.dialects.sqlite.base import SQLiteDialect
from sqlalchemy.exc import DBAPIError

from strongroom_host.broker.store.database import Database, Link, Rows, Statement
from strongroom_host.broker.store.remote.launcher import DatabaseFailed, Launcher
from strongroom_proto.errors import Code, StrongroomError

Dialect = Literal["sqlite", "postgresql"]
_ROWS = list[tuple[Any, ...]]


class RemoteDatabase(Database):
    def __init__(self, launcher: Launcher, dialect: Dialect) -> None:
        self._launcher = launcher
        engine = create_engine(
            f"{dialect}+launcher://",
            creator=lambda: _Session(launcher),
            poolclass=NullPool,
            hide_parameters=True,
        )
        super().__init__(engine)

    @contextmanager
    def begin(self, *query: Statement, write: bool = True) -> Iterator[Link]:
        with self._connected(lambda own: self._open(own, write, query)) as link:
            session = _session_of(link.connection)
            try:
                yield link
            except BaseException:
                with suppress(StrongroomError):
                    self._launcher.finish("abandon", session.transaction)
                raise
            with _as_a_drivers_error():
                self._launcher.finish("commit", session.transaction, link.closing)

    def _open(self, connection: Connection, write: bool, query: Sequence[Statement]) -> Rows:
        session = _session_of(connection)
        session.transaction, rows = self._launcher.call(tuple[int, _ROWS], "begin", write, query)
        return rows

    def exchange(self, connection: Connection, statements: Sequence[Statement]) -> list[Rows]:
        transaction = _session_of(connection).transaction
        with _as_a_drivers_error():
            return [self._launcher.call(_ROWS, "send", transaction, statements)]

    def peek(self, query: Statement) -> Rows:
        return self._launcher.call(_ROWS, "peek", query)

    def failure(self, error: DBAPIError) -> StrongroomError:
        said = error.orig
        return said if isinstance(said, StrongroomError) else super().failure(error)

    def scrub(self) -> None:
        self._launcher.tell("scrub")

    def empty_journal(self) -> None:
        self._launcher.tell("empty_journal")

    def check(self) -> None:
        if damage := self._launcher.call(str, "damage"):
            raise self.found_damaged(damage)

    def snapshot(self, target: Path) -> None:
        raise StrongroomError(Code.UNSUPPORTED, "A sealed broker does not copy its database.")


@contextmanager
def _as_a_drivers_error() -> Iterator[None]:
    """Which fails the whole batch."""
    try:
        yield
    except StrongroomError as error:
        raise DBAPIError(None, None, error) from None


class _Session:
    """As much of a PEP 249 connection as SQLAlchemy uses. `Database` begins and commits."""

    def __init__(self, launcher: Launcher) -> None:
        self.launcher, self.transaction = launcher, 0

    def cursor(self) -> "_Cursor":
        return _Cursor(self)

    def close(self) -> None:
        pass

    commit = rollback = close


class _Cursor:
    lastrowid = None

    def __init__(self, session: _Session) -> None:
        self._session, self._rows = session, iter(Rows())
        self.description: list[tuple[object, ...]] | None = None
        self.rowcount = -1

    def execute(self, sql: str, values: Sequence[object] = ()) -> None:
        self.executemany(sql, [values])

    def executemany(self, sql: str, rows: Sequence[Sequence[object]]) -> None:
        answer, session = tuple[list[str], _ROWS, int], self._session
        names, found, self.rowcount = session.launcher.call(
            answer, "execute", session.transaction, sql, rows
        )
        self.description = [(name, *[None] * 6) for name in names] or None
        self._rows = iter(found)

    def fetchone(self) -> object:
        return next(self._rows, None)

    def fetchall(self) -> Rows:
        return [*self._rows]

    def close(self) -> None:
        pass


def _session_of(connection: Connection) -> Any:
    return connection.connection.driver_connection


class _Driver:
    driver, default_paramstyle = "launcher", "qmark"

    @classmethod
    def import_dbapi(cls) -> Any:
        style = cls.default_paramstyle
        return SimpleNamespace(
            paramstyle=style, Error=DatabaseFailed, Binary=bytes, sqlite_version_info=(3, 40, 0)
        )

    def initialize(self, connection: Connection) -> None:
        """It would ask the server about itself."""


class Sqlite(_Driver, SQLiteDialect):
    supports_statement_cache = True


class Postgresql(_Driver, PGDialect):
    supports_statement_cache, default_paramstyle = True, "format"


registry.register("sqlite.launcher", __name__, "Sqlite")
registry.register("postgresql.launcher", __name__, "Postgresql")

"""The database that the brokers of a cluster share."""

import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import Connection, NullPool, create_engine, event
from sqlalchemy.exc import DBAPIError

from strongroom_host.broker.settings.cluster import DatabaseSettings, read_credential
from strongroom_host.broker.store import copying, tables
from strongroom_host.broker.store.columns import HasNul
from strongroom_host.broker.store.database import NEWER, Database, Rows, Statement, cursor_of
from strongroom_host.broker.store.rewriting.postgresql import rewrite
from strongroom_host.broker.store.sqlite import Sqlite
from strongroom_proto.errors import Code, StrongroomError

log = logging.getLogger("strongroom.store")

_MOST_SKEW = 60  # seconds
_LINK = {
    "application_name": "strongroom",
    "connect_timeout": 3,
    "keepalives_idle": 3,
    "keepalives_interval": 1,
    "tcp_user_timeout": 8000,
    "target_session_attrs": "read-write",  # of several hosts, the primary
}
# A broker that stalls, or loses its link, while it has the lock is thrown out by the server.
_SESSION = """
SET idle_in_transaction_session_timeout = '10s'; SET tcp_user_timeout = '10s';
SET lock_timeout = '30s'; SET client_encoding = 'UTF8';
SELECT set_config('synchronous_commit', 'on', false)
WHERE current_setting('synchronous_commit') IN ('off', 'local')
"""
_PATIENT = "SET LOCAL idle_in_transaction_session_timeout = 0"
_NEEDED = {"fsync": "on", "server_encoding": "UTF8"}
_WRITERS_LOCK = "SELECT pg_advisory_xact_lock(1937011311)"
_TURN_TO_SERVE = "SELECT pg_try_advisory_lock(1937011312)"
_NOTICE_SILENCE = "SET tcp_keepalives_idle = 3; SET tcp_keepalives_interval = 1"
# At any stricter level the snapshot would be taken before the lock, and miss its last holder.
_LOCK = Statement("BEGIN ISOLATION LEVEL READ COMMITTED"), Statement(_WRITERS_LOCK)
_READ = (Statement("BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY"),)
_STANDING = Statement("SELECT max(version_num), clock_timestamp() FROM alembic_version")
_VALUES = re.compile(r"(?<=VALUES )\([^)]*\)")


class Postgresql(Database):
    def __init__(self, settings: DatabaseSettings) -> None:
        self._settings, self._said = settings, ""

        engine = create_engine(
            "postgresql+psycopg://",
            isolation_level="AUTOCOMMIT",
            poolclass=NullPool,
            hide_parameters=True,
        )
        event.listen(engine, "do_connect", lambda *given: self._connect(given[-1]["context"]))
        super().__init__(engine)

    def exchange(self, connection: Connection, statements: Sequence[Statement]) -> list[Rows]:
        """Only the simple protocol takes several statements at once, so psycopg quotes values."""
        cursor = cursor_of(connection, psycopg.ClientCursor)
        try:
            cursor.execute(";".join(_spelt_out(cursor, *statement) for statement in statements))
            return [
                result.fetchall() if result.rownumber is not None else []
                for result in cursor.results()
            ]
        except psycopg.Error as error:
            lost = cursor.connection.closed
            raise DBAPIError(None, None, error, connection_invalidated=lost) from None

    def _open(self, connection: Connection, write: bool, query: Sequence[Statement]) -> Rows:
        standing, asked = [_STANDING] * bool(self.revision), time.time()
        answers = self.exchange(connection, [*(_LOCK if write else _READ), *standing, *query])
        if standing:
            self._require_fit(asked, *answers[-1 - len(query)][0])
        return answers[-1]

    def snapshot(self, target: Path) -> None:
        with self.begin(write=False) as source, closing(Sqlite(target)) as own, own.begin() as copy:
            source.rows(_PATIENT)
            copying.copy(source.connection, copy.connection)

    def scrub(self) -> None:
        """The table of results can be too large to copy, so its space is only freed for reuse."""
        try:
            with closing(self._connect()) as own:
                for table in tables.wrapped_keys, tables.segments:
                    rewrite(psycopg.ClientCursor(own), table, _WRITERS_LOCK)
                own.execute("VACUUM run_contents")
        except psycopg.Error as error:
            raise self.failure(DBAPIError(None, None, error)) from error

    @contextmanager
    def turn_to_serve(self) -> Iterator[Callable[[], None]]:
        """The server frees it some seconds after its holder's machine has gone silent."""
        with ExitStack() as stack:
            try:
                own = stack.enter_context(closing(self._connect()))
                own.execute(_NOTICE_SILENCE)
                is_ours = own.execute(_TURN_TO_SERVE).fetchone() == (True,)
            except psycopg.Error as error:
                raise self.failure(DBAPIError(None, None, error)) from error
            if not is_ours:
                raise StrongroomError(Code.BUSY, "It is standing by while another broker serves.")

            def require_kept() -> None:
                try:
                    own.execute("SELECT 1")  # the lock lasts as long as this connection
                except psycopg.Error as error:
                    raise self.failure(DBAPIError(None, None, error)) from error

            yield require_kept

    def empty_journal(self) -> None:
        """The server's write-ahead log is its operator's to keep or to drop."""

    def check(self) -> None:
        """The server checks the pages that it reads, and a backup reads every row."""

    def _require_fit(self, asked: float, revision: str, now: datetime) -> None:
        if revision != self.revision:
            raise StrongroomError(*NEWER)
        # Any time between the question and the answer is right.
        self.skew = max(asked - now.timestamp(), now.timestamp() - time.time(), 0)
        if self.skew > _MOST_SKEW:  # it would end grants, restart budgets and destroy data early
            message = f"This broker's clock and its database's are {self.skew:.0f} s apart."
            raise StrongroomError(
                Code.STORAGE_FAILED, message, "The operator must synchronise the two clocks."
            )

    def failure(self, error: DBAPIError) -> StrongroomError:
        if isinstance(error.orig, psycopg.DataError):
            return HasNul()
        if isinstance(error.orig, psycopg.errors.DataCorrupted | psycopg.errors.IndexCorrupted):
            return self.found_damaged(str(error.orig).partition("\n")[0])
        if isinstance(error.orig, psycopg.errors.DiskFull):
            self.was_full = time.monotonic()
        if getattr(error.orig, "sqlstate", None):
            return super().failure(error)
        # These name hosts and accounts, which are not for every client to hear.
        self._say(" ".join(str(error.orig).split()))
        hint = "Try again. The broker's log has the cause."
        return StrongroomError(Code.STORAGE_FAILED, "The broker cannot reach its database.", hint)

    def _say(self, cause: str) -> None:
        if cause != self._said:
            log.warning("PostgreSQL: %s", cause)
        self._said = cause

    def _connect(self, adapters: Any = None) -> "psycopg.Connection[Any]":
        given: dict[str, Any] = _LINK | conninfo_to_dict(self._settings.url)
        if self._settings.password_file:
            given["password"] = read_credential(self._settings.password_file, "password")
        connection = psycopg.connect(autocommit=True, context=adapters, **given)
        for name, value in _NEEDED.items():
            if connection.execute("SELECT current_setting(%s)", [name]).fetchone() != (value,):
                connection.close()
                message = f"The broker's PostgreSQL does not have {name} = {value}."
                raise StrongroomError(
                    Code.UNSUPPORTED,
                    message,
                    "Set that in PostgreSQL's configuration. See docs/reference/broker.md.",
                )

        connection.execute(_SESSION)
        return connection


def _spelt_out(
    cursor: "psycopg.ClientCursor[Any]", sql: str, rows: Sequence[Sequence[object]]
) -> str:
    """An insert takes all its rows at once. Any other statement is repeated."""
    if "?" not in sql:
        return sql
    sql = sql.replace("?", "%s")
    if not (values := _VALUES.search(sql)):
        return ";".join(cursor.mogrify(sql, row) for row in rows)
    whole = sql.replace(values[0], ",".join([values[0]] * len(rows)))
    return cursor.mogrify(whole, [value for row in rows for value in row])

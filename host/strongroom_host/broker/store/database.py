"""A database of either kind: transactions, and statements that share one round trip."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from sqlalchemy import Connection, Engine, Select
from sqlalchemy.exc import DBAPIError

from strongroom_proto.errors import Code, StrongroomError

Rows = list[tuple[Any, ...]]
Query = Select[*tuple[Any, ...]]
NEWER = (
    Code.UNSUPPORTED,
    "The broker's database was written by a newer Strongroom.",
    "Upgrade Strongroom.",
)
_BATCH = 1000
_T = TypeVar("_T")


class Statement(NamedTuple):
    """SQL that both databases take as it is. It skips SQLAlchemy, for what every run needs."""

    sql: str  # with a ? for each value
    rows: Sequence[Sequence[object]] = ((),)  # it runs once for each


class Damaged(StrongroomError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            Code.STORAGE_FAILED,
            f"The broker's database is damaged: {cause}.",
            "The operator must stop the broker, check its disk, and restore the latest backup.",
        )
        self.cause = cause


@dataclass
class Link:
    """One transaction."""

    database: "Database"
    connection: Connection
    answer: Rows = field(default_factory=list)  # to the query that was sent with its beginning
    closing: list[Statement] = field(default_factory=list)  # to be sent with its commit

    def send(self, *statements: Statement) -> Rows:
        """In one round trip. Gives the rows of the last."""
        if self.connection.invalidated:  # SQLAlchemy would raise an error of another kind
            raise DBAPIError(None, None, ConnectionError("its connection was lost"))
        return self.database.exchange(self.connection, statements)[-1]

    def rows(self, sql: str, *values: object) -> Rows:
        return self.send(Statement(sql, [values]))


class Database(ABC):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._idle: deque[Connection] = deque()
        self.was_full = -math.inf  # when it last said so, by the monotonic clock
        self.damage = ""  # the last that was found, at any time since it was opened
        self.skew = 0.0  # seconds between its clock and ours
        self.revision = ""  # once it is set, a shared one refuses any other, and a wrong clock

    @abstractmethod
    def exchange(self, connection: Connection, statements: Sequence[Statement]) -> list[Rows]:
        """In one round trip. Gives the rows of each."""

    @abstractmethod
    def snapshot(self, target: Path) -> None:
        """Copies all that has committed to a SQLite file. It blocks, but no other work waits."""

    @abstractmethod
    def scrub(self) -> None:
        """Rewrites the tables that have keys, so that no deleted row is left in them. It blocks."""

    @abstractmethod
    def empty_journal(self) -> None:
        """Drops what copies it can of pages as they were. It blocks, outside any transaction."""

    @abstractmethod
    def check(self) -> None:
        """Looks for damage, and raises `Damaged`. It blocks, but makes no other work wait."""

    @abstractmethod
    def _open(self, connection: Connection, write: bool, query: Sequence[Statement]) -> Rows:
        """Begins a transaction, and gives the rows of the query, if there is one."""

    @property
    def is_slow_to_check(self) -> bool:
        """Whether that is known beforehand, from its size."""
        return False

    def turn_to_serve(self) -> AbstractContextManager[Callable[[], None]]:
        """For a sealed broker's launcher. It raises if another has the turn.

        Gives a check that blocks, and raises if the turn may have been lost since.
        """
        return nullcontext(lambda: None)

    def found_damaged(self, cause: str) -> Damaged:
        self.damage = cause
        return Damaged(cause)

    def failure(self, error: DBAPIError) -> StrongroomError:
        cause = str(error.orig).partition("\n")[0].rstrip(".")  # later lines quote rows
        return StrongroomError(Code.STORAGE_FAILED, f"The broker's database failed: {cause}.")

    @contextmanager
    def begin(self, *query: Statement, write: bool = True) -> Iterator[Link]:
        """To write is to hold the one lock, on any broker, and to be on disk at the end.

        Otherwise it takes no lock, and sees the database as it was at its beginning.
        """
        with self._connected(lambda own: self._open(own, write, query)) as link:
            try:
                yield link
            except Exception as error:
                if not isinstance(error, DBAPIError):
                    link.send(Statement("ROLLBACK"))
                raise
            link.send(*link.closing, Statement("COMMIT"))

    def peek(self, query: Statement) -> Rows:
        """One statement, behind no lock."""
        with self._connected(lambda own: self.exchange(own, [query])[0]) as link:
            return link.answer

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().invalidate()

    @contextmanager
    def _connected(self, first: Callable[[Connection], Rows]) -> Iterator[Link]:
        """A connection on which the database failed is not used again."""
        try:
            link = self._link(first)
            try:
                yield link
            except BaseException as error:
                if isinstance(error, DBAPIError) or not isinstance(error, Exception):
                    link.connection.invalidate()
                raise
            finally:
                if not link.connection.invalidated:
                    self._idle.append(link.connection)
        except DBAPIError as error:
            raise self.failure(error) from error

    def _link(self, first: Callable[[Connection], Rows]) -> Link:
        with suppress(IndexError):
            connection = self._idle.pop()
            try:
                return self._linked(connection, first)
            except DBAPIError as error:
                if not error.connection_invalidated:
                    raise
                Database.close(self)  # the server may have restarted while they were idle
        (connection := self._engine.connect()).begin()  # we say BEGIN and COMMIT ourselves
        return self._linked(connection, first)

    def _linked(self, connection: Connection, first: Callable[[Connection], Rows]) -> Link:
        try:
            return Link(self, connection, first(connection))
        except BaseException:
            connection.invalidate()
            raise


def batches(items: Collection[_T]) -> Iterator[list[_T]]:
    """A statement can have only so many values."""
    listed = [*items]
    return (listed[start : start + _BATCH] for start in range(0, len(listed), _BATCH))


def cursor_of(connection: Connection, make: Callable[[Any], Any]) -> Any:
    """One for as long as the connection lives."""
    if "cursor" not in connection.info:
        connection.info["cursor"] = make(connection.connection.driver_connection)
    return connection.info["cursor"]


def placeholders(values: Collection[object]) -> str:
    return ",".join("?" * len(values))

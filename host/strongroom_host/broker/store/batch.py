"""Runs transactions one after another, and gathers what they do for one commit."""

from collections import ChainMap
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Protocol, TypeVar

from sqlalchemy import Column, Connection, Executable
from sqlalchemy.exc import DBAPIError

from strongroom_attestation.log.authority import Authority, Key, R, Record
from strongroom_attestation.log.merkle import Range
from strongroom_attestation.policy import evaluate
from strongroom_host.broker import clock
from strongroom_host.broker.core import effects, paging
from strongroom_host.broker.core.transaction import Actor, NotLoaded, Process, Transaction
from strongroom_host.broker.store.database import (
    Link,
    Query,
    Rows,
    Statement,
    batches,
    placeholders,
)
from strongroom_host.broker.store.journal import Head, Journal, Position, row_name
from strongroom_host.broker.store.rows import Writes
from strongroom_proto.errors import StrongroomError

_T = TypeVar("_T")
_QUICK_TO_PARSE = 4 << 10  # characters of a policy
_SAVE, _UNDO, _KEEP = map(Statement, ("SAVEPOINT work", "ROLLBACK TO work", "RELEASE work"))
_ARCHIVE = (  # a row that is there already is not a broker's, and must not fail the batch
    "INSERT INTO archive VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET sealed = excluded.sealed"
)

Loaded = dict[tuple[type[Record], Key], Record | None]


class Wrapper(Protocol):
    """All that the store can do with the master key. It can open nothing."""

    @property
    def available(self) -> bool: ...

    def wrap(self, secret: bytes, *place: object) -> bytes: ...


class NeedsLock(Exception):
    """A transaction that was tried without the lock has something to write."""


class NotParsed(Exception):
    """A transaction needs a large policy, and everyone would wait while it was parsed."""

    def __init__(self, cedar: str) -> None:
        self.cedar = cedar


class StoreTransaction(Transaction):
    """For code outside the core, which can also use the tables.

    They show what earlier transactions did. This one's own effects reach them only when it ends.
    """

    batch: "Batch"
    # Policies that were parsed for it while it stood aside. None if it cannot stand aside.
    waited_for: Container[str] | None = None

    def parsed(self, cedar: str) -> evaluate.Policy:
        is_slow = len(cedar) > _QUICK_TO_PARSE and not evaluate.is_loaded(cedar)
        if is_slow and self.waited_for is not None and cedar not in self.waited_for:
            raise NotParsed(cedar)
        return super().parsed(cedar)

    @property
    def connection(self) -> Connection:
        """For reading."""
        return self.batch.connection()

    def execute(self, statement: Executable, *rows: Sequence[Mapping[str, object]]) -> Any:
        """For writing."""
        if not self.batch.writer:
            raise NeedsLock
        return self.connection.execute(statement, *rows)

    def rows(self, sql: str, *values: object) -> Rows:
        return self.batch.send(Statement(sql, [values]))

    def recall_all(self, kind: type[R], keys: Sequence[Key]) -> list[R]:
        """With one query for all."""
        self.batch.load(kind, [key for key in keys if not self.find(kind, *key)])
        return super().recall_all(kind, keys)

    def page(
        self, query: Query, key: Column[int], request: paging.Paged, newest_first: bool = False
    ) -> tuple[Sequence[Any], str]:
        """As `paging.page`, of rows."""
        size, after = paging.page_bounds(request)
        if after is not None:
            query = query.where(key < after if newest_first else key > after)
        query = query.order_by(key.desc() if newest_first else key).limit(size + 1)
        found = self.connection.execute(query).all()
        return paging.page(found, request, attrgetter(key.name), newest_first)


@dataclass
class Batch:
    link: Link
    journal: Journal
    wrapper: Wrapper
    process: Process
    position: Position
    writer: str = ""  # empty without the lock
    # What is known to have committed: archived records, and cited texts by their SHA-256.
    recent: Loaded = field(default_factory=dict)
    stored_texts: Container[str] = ()

    def __post_init__(self) -> None:
        self.authority = self.position.authority
        self.archived: Loaded = {}
        self.cited: set[str] = set()
        self.nodes: dict[Range, bytes] = {}
        self._loaded: Loaded = {}
        self._changes: dict[tuple[type[Record], Key], effects.Changed] = {}
        self._writes, self._saved = Writes(), False

    def run(self, actor: Actor, work: Callable[[StoreTransaction], _T]) -> _T:
        """Work that raises leaves nothing behind. A DBAPIError fails the whole batch."""
        while True:
            try:
                return self._attempt(actor, work)
            except NotLoaded as missing:
                self.load(missing.kind, [missing.key])

    def close(self) -> Position:
        """Has the link send all of it with its commit, and gives the position after that."""
        self.link.closing += self._writes.statements()
        if not self._changes and not self.archived:
            return self.position
        self.link.closing += self._stamped()
        position, statements = self.journal.append(
            self.position, self.writer, self.authority, self._changes.values()
        )
        self.link.closing += statements
        return position

    def spill(self) -> None:
        """Sends what it has so far, for a batch that is too large to keep in memory."""
        self.send(*self._stamped(), Statement("SELECT 1"))
        self.archived.clear()

    def send(self, *statements: Statement) -> Rows:
        earlier, self._writes = self._writes.statements(), Writes()
        return self.link.send(*earlier, *statements)

    def connection(self) -> Connection:
        if self.writer and not self._saved:
            self.send(_SAVE)
            self._saved = True
        return self.link.connection

    def load(self, kind: type[Record], keys: Sequence[Key]) -> None:
        wanted = {
            row_name(kind, key): (kind, key) for key in keys if (kind, key) not in self.recent
        }
        self._loaded |= dict.fromkeys(wanted.values())
        for names in batches([name for name in wanted if "\0" not in name]):
            query = f"SELECT name, sealed FROM archive WHERE name IN ({placeholders(names)})"  # noqa: S608
            for name, sealed in self.link.rows(query, *names):
                try:
                    self._loaded[wanted[name]] = self.journal.unstamp(name, sealed, self.authority)
                except StrongroomError:
                    self._loaded.clear()  # or the next transaction would take these to be absent
                    raise

    def _attempt(self, actor: Actor, work: Callable[[StoreTransaction], _T]) -> _T:
        loaded = ChainMap(self.archived, self.recent, self._loaded)
        facts = self.authority, self.process, actor, clock.now(), loaded
        tx = StoreTransaction(*facts, has_master_key=self.wrapper.available)
        tx.batch = self
        try:
            outcome = work(tx)
            self._take(tx)
        except Exception as error:
            if not self._saved:
                raise
            self._saved = False
            try:
                self.link.send(_UNDO, _KEEP)
            except DBAPIError as undone:  # the database has undone the whole batch
                raise error if isinstance(error, DBAPIError) else undone from None
            raise (
                self.link.database.failure(error) if isinstance(error, DBAPIError) else error
            ) from None
        if self._saved:
            self._saved = False
            self.link.send(_KEEP)
        return outcome

    def _take(self, tx: Transaction) -> None:
        if not tx.effects:
            return
        if not self.writer:
            raise NeedsLock
        writes = Writes()  # apart at first, as wrapping can fail
        for effect in tx.effects:
            if not isinstance(effect, effects.Cited) or effect.sha256 not in self.stored_texts:
                writes.add(effect, self.authority, self.wrapper.wrap)
        self._writes.merge(writes)
        self.authority = Authority(tx)
        for effect in tx.effects:
            match effect:
                case effects.Changed(kind, key):
                    self._changes[kind, key] = effect
                case effects.Archived(record):
                    self.archived[type(record), record.key] = record
                case effects.Logged(nodes=nodes):
                    self.nodes |= nodes
                case effects.Cited(sha256):
                    self.cited.add(sha256)

    def _stamped(self) -> list[Statement]:
        batch = Head(self.position.head.number + 1, writer=self.writer)
        rows = [
            self.journal.stamp(record, batch, self.authority)
            for record in filter(None, self.archived.values())
        ]
        return [Statement(_ARCHIVE, rows)] if rows else []

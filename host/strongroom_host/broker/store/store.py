"""A broker's store, opened: the authority as it has committed, and the two ways to work on it.

`transact` is the one serial step. It takes the lock, catches up with what other brokers have
committed, runs all the transactions that are waiting, and commits them as one batch. So budgets
and the stop button are exact. Nobody hears an outcome before that commit is on disk.

`consult` takes no lock, and only falls back on `transact` if there turns out to be a change.
"""

import asyncio
import secrets
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from sqlalchemy import func, select
from sqlalchemy.exc import DBAPIError

from strongroom_attestation.log.authority import Authority
from strongroom_attestation.log.merkle import Range, whole_subtrees
from strongroom_attestation.policy import evaluate
from strongroom_host.blobs import Blobs
from strongroom_host.broker import clock, metrics
from strongroom_host.broker.core.records.installation import Constants, Tail
from strongroom_host.broker.core.transaction import BROKER, Actor, Process, new_id
from strongroom_host.broker.settings.broker import Settings
from strongroom_host.broker.store import tables
from strongroom_host.broker.store.batch import (
    Batch,
    Loaded,
    NeedsLock,
    NotParsed,
    StoreTransaction,
    Wrapper,
)
from strongroom_host.broker.store.database import Database, Link, Statement
from strongroom_host.broker.store.journal import (
    FORKED,
    Behind,
    Journal,
    Position,
    Untrusted,
    has_committed,
)
from strongroom_proto.errors import StrongroomError

if TYPE_CHECKING:
    from strongroom_host.broker.store.bucket import Bucket

SNAPSHOT_EVERY = 2000  # batches, which bounds what a start reads
_LONGEST_BATCH = 0.02  # seconds, after which no more work joins it
_READERS, _REMEMBERED = 4, 1000

_P = ParamSpec("_P")
_T = TypeVar("_T")
Work = Callable[Concatenate[StoreTransaction, _P], _T]


class _Queued(NamedTuple):
    actor: Actor
    work: Callable[[StoreTransaction], Any]
    done: Future[Any]
    waited_for: frozenset[str] = frozenset()

    def run(self, tx: StoreTransaction) -> Any:
        tx.waited_for = self.waited_for
        return self.work(tx)


class Store:
    def __init__(
        self,
        database: Database,
        images: Blobs,
        datasets: Blobs,
        journal: Journal,
        wrapper: Wrapper,
        process: Process,
        bucket: "Bucket | None" = None,  # if it is one of a cluster
    ) -> None:
        self.database, self.bucket, self.process = database, bucket, process
        # Images are not secret. Datasets are kept apart, so that no image download can reach one.
        self.images, self.datasets = images, datasets
        # For a sealed broker: returns once stewards have vouched for what was decided at that time.
        self.witness: Callable[[datetime], Awaitable[None]] | None = None
        # Runs first in each transaction, for what another broker may have changed.
        self.on_begin: Callable[[Authority, Link], None] = lambda authority, link: None
        self._journal, self._wrapper, self._writer = journal, wrapper, new_id("writer")
        self._own_writers = {self._writer}
        with database.begin(write=False) as link:
            self._position = journal.load(link)
        self._publishing = threading.Lock()
        # A sealed broker follows no other. It could be kept behind, and then decide on old facts.
        self.superseded = threading.Event()
        self._waiting: deque[_Queued] = deque()
        self._recent: Loaded = {}
        self._stored_texts: set[str] = set()
        self.recent_nodes: dict[Range, bytes] = {}  # of the log's tree, that it has committed
        self._serial = ThreadPoolExecutor(1, "database")
        self._readers = ThreadPoolExecutor(_READERS, "reader")
        self._peeker = ThreadPoolExecutor(1, "peeker")  # so that no long read holds up a login
        self._parser = ThreadPoolExecutor(1, "parser")

    @property
    def settings(self) -> Settings:
        return self.process.settings

    @property
    def last_seen(self) -> Authority:
        """Another process may have changed it since. Decide nothing by it that can change."""
        return self._position.authority

    @property
    def position(self) -> Position:
        """As `last_seen`."""
        return self._position

    @property
    def constants(self) -> Constants:
        return self.last_seen.get(Constants)

    async def current(self) -> Authority:
        """With all that any broker has committed, in one round trip and behind no lock."""
        if self.settings.sealed:  # and so the only one, or its stewards will stop it
            return self.last_seen
        with suppress(Behind):
            if not self.bucket:  # it takes less time than waking a thread
                return self._peek()
            return await asyncio.wrap_future(self._peeker.submit(self._peek))
        return await self.consult(BROKER, Authority)

    async def transact(
        self, actor: Actor, work: Work[_P, _T], *arguments: _P.args, **options: _P.kwargs
    ) -> _T:
        """Once begun, work outlives a cancellation.

        It runs in the order asked, but stands aside while a large policy that it needs is parsed.
        """
        return await self._witnessed(clock.now(), self.submit(actor, work, *arguments, **options))

    def submit(
        self, actor: Actor, work: Work[_P, _T], *arguments: _P.args, **options: _P.kwargs
    ) -> Future[_T]:
        """Queues the transaction at once, from any thread."""
        done: Future[_T] = Future()
        self._queue(_Queued(actor, lambda tx: work(tx, *arguments, **options), done))
        return done

    async def consult(
        self, actor: Actor, work: Work[_P, _T], *arguments: _P.args, **options: _P.kwargs
    ) -> _T:
        """The work may run twice, so it must touch nothing but its transaction.

        The first time does what is slow and can be cached, such as parsing a policy.
        """
        seed = secrets.token_hex()

        def seeded(tx: StoreTransaction) -> _T:
            tx.seed = seed
            return work(tx, *arguments, **options)

        with suppress(NeedsLock):
            return await self._witnessed(
                clock.now(), self._readers.submit(self.read, actor, seeded)
            )
        return await self.transact(actor, seeded)

    def read(
        self, actor: Actor, work: Work[_P, _T], *arguments: _P.args, **options: _P.kwargs
    ) -> _T:
        """In the caller's thread, for work that changes nothing."""
        with self._batch(writer="") as batch:
            return batch.run(actor, lambda tx: work(tx, *arguments, **options))

    def run_in(self, link: Link, work: Callable[[StoreTransaction], None]) -> None:
        """In a transaction on a copy of this store's database."""
        facts = self._journal, self._wrapper, self.process, self._journal.load(link)
        (batch := Batch(link, *facts, new_id("writer"))).run(BROKER, work)
        batch.close()

    def authority_of(self, link: Link) -> Authority:
        """Of a copy of this store's database, which must open as a broker that starts would."""
        position = self._journal.load(link)
        if not has_committed(self.read(BROKER, Authority), position.head):
            raise Untrusted(FORKED)
        return position.authority

    def compact(self, every: int = SNAPSHOT_EVERY, *, keep_recent: bool = True) -> bool:
        """Takes a snapshot if one is due, and says whether it did. Blocks.

        The batches since the one before are kept by default, for brokers that are a little behind.
        """
        ((last,),) = self.database.peek(
            Statement("SELECT coalesce(max(number), 0) FROM log_snapshot")
        )
        if (number := (position := self._position).head.number) - last < every:
            return False
        row = {"number": number, "sealed": self._journal.snapshot(position)}

        def replace_the_last(tx: StoreTransaction) -> bool:
            snapshot, batches = tables.log_snapshot, tables.log_batches
            if (tx.connection.scalar(select(func.max(snapshot.c.number))) or 0) != last:
                return False
            tx.execute(snapshot.delete())
            tx.execute(snapshot.insert(), [row])
            tx.execute(
                batches.delete().where(batches.c.number <= (last if keep_recent else number))
            )
            return True

        return self.submit(BROKER, replace_the_last).result()

    def close(self) -> None:
        for threads in (self._readers, self._peeker, self._serial, self._parser):
            threads.shutdown()

    async def _witnessed(self, asked: datetime, outcome: Future[_T]) -> _T:
        """On a sealed broker nobody hears it, or its refusal, before the stewards have."""
        try:
            result = await asyncio.wrap_future(outcome)
        except StrongroomError:
            if self.witness:
                await self.witness(asked)
            raise
        if self.witness:
            await self.witness(asked)
        return result

    def _peek(self) -> Authority:
        known = self._position
        rows = self.database.peek(self._journal.since(known))
        return self._publish(self._journal.follow(known, rows)).authority

    def _publish(self, position: Position) -> Position:
        """Whoever has the database may have kept a batch whose commit failed, and show it later."""
        with self._publishing:
            earlier, later = sorted((position, self._position), key=lambda known: known.head.number)
            if earlier.head != later.head and not has_committed(later.authority, earlier.head):
                self.superseded.set()
                raise Untrusted(FORKED)
            if self.settings.sealed and later is not self._position:
                self._require_own(position)
            self._position = later
        return position

    def _require_own(self, position: Position) -> None:
        if position.head.writer not in self._own_writers:
            self.superseded.set()
            raise Untrusted("was changed by another broker, which has taken over")

    @contextmanager
    def _batch(self, writer: str) -> Iterator[Batch]:
        known = self._position
        with self.database.begin(self._journal.since(known), write=bool(writer)) as link:
            position = self._publish(self._journal.catch_up(link, known, link.answer))
            self.on_begin(position.authority, link)
            facts = self._journal, self._wrapper, self.process, position
            yield Batch(link, *facts, writer, self._recent, self._stored_texts)

    def _queue(self, queued: _Queued) -> None:
        self._waiting.append(queued)
        self._serial.submit(self._run_waiting)

    def _parse_and_queue(self, cedar: str, queued: _Queued) -> None:
        try:
            evaluate.load(cedar)
            self._queue(queued._replace(waited_for=queued.waited_for | {cedar}))
        except Exception as error:
            queued.done.set_exception(error)

    def _run_waiting(self) -> None:
        if not self._waiting:
            return
        group, outcomes = [self._waiting.popleft()], []
        try:
            with metrics.transaction(), self._batch(self._writer) as batch:
                enough = time.monotonic() + _LONGEST_BATCH
                for queued in group:
                    if queued.waited_for or queued.done.set_running_or_notify_cancel():
                        outcomes.append(self._outcome(batch, queued))
                    if self._waiting and time.monotonic() < enough:
                        group.append(self._waiting.popleft())
                position = batch.close()
            self._committed(batch, position)
        except Exception as error:
            # If it could not even begin, the rest would each wait as long to hear the same.
            began = group[0].done.running() or group[0].done.done()
            while self._waiting and not began:
                group.append(self._waiting.popleft())
            outcomes = [partial(queued.done.set_exception, error) for queued in group]
            # The commit may have happened, and then the next batch finds it. But if it did not,
            # nothing that this writer stamped for it may ever count.
            self._writer = new_id("writer")
            self._own_writers.add(self._writer)
        for tell in outcomes:
            with suppress(InvalidStateError):  # it was cancelled before it began
                tell()

    def _committed(self, batch: Batch, position: Position) -> None:
        self._publish(position)
        if not 0 < len(self.recent_nodes) <= _REMEMBERED:
            # A proof that the log has only grown since then needs no older nodes than these.
            tail = batch.position.authority.find(Tail) or Tail()
            self.recent_nodes = dict(zip(whole_subtrees(0, tail.size), tail.subtrees, strict=True))
        self.recent_nodes |= batch.nodes
        if len(self._recent) > _REMEMBERED or len(self._stored_texts) > _REMEMBERED:
            self._recent, self._stored_texts = {}, set()
        self._recent |= batch.archived
        self._stored_texts |= batch.cited

    def _outcome(self, batch: Batch, queued: _Queued) -> Callable[[], object]:
        """What to do once the batch has committed."""
        try:
            return partial(queued.done.set_result, batch.run(queued.actor, queued.run))
        except DBAPIError:
            raise
        except NotParsed as needed:
            return partial(self._parser.submit, self._parse_and_queue, needed.cedar, queued)
        except Exception as error:
            return partial(queued.done.set_exception, error)

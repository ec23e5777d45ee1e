"""A sealed broker's connections to its stewards, and waiting for them to witness its log.

The protocol's rules are in `strongroom_attestation.sealing`. This module sends its frames and
schedules its rounds.
"""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import partial

from strongroom_attestation.dcap.collateral import Collateral
from strongroom_attestation.log import merkle
from strongroom_attestation.log.authority import Authority
from strongroom_attestation.log.checkpoint import Checkpoint
from strongroom_attestation.sealing import statement
from strongroom_attestation.sealing.clock import Clock
from strongroom_attestation.sealing.council import Council
from strongroom_attestation.sealing.greeting import Arrival, Greeting
from strongroom_attestation.sealing.rounds import Cosignatures, History, Link, Rounds, Ticket
from strongroom_attestation.sealing.statement import Statement
from strongroom_host.broker.core.governance import reconfirmation
from strongroom_host.broker.core.records.installation import Tail
from strongroom_host.broker.core.transaction import BROKER
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.keys.signing_keys import SigningKeys
from strongroom_host.broker.store import log as stored_log
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_host.broker.store.database import Statement as Query
from strongroom_host.broker.store.journal import Head, has_committed
from strongroom_host.broker.store.store import Store
from strongroom_proto.errors import StrongroomError
from strongroom_proto.pem import fingerprint, pem

log = logging.getLogger("strongroom.stewards")

PATIENCE = 5  # seconds that a decision waits for stewards; longer than a steward's restart
_HEARTBEAT, _SILENT = 1, 4  # seconds between idle rounds; seconds until a steward counts as missing
_BEFORE_A_RESTORE = 3  # seconds to wait for stewards that have not accepted the restore

Quote = Callable[[bytes], tuple[bytes, Collateral]]  # takes the report data, and blocks

# The time at which the current request was authenticated, until a round has confirmed that time.
authenticated = ContextVar[list[datetime]]("authenticated")


class Stewards:
    def __init__(self, council: Council, quote: Quote, measurement: str, settings: bytes) -> None:
        self.council, self._quote = council, quote
        self.measurement, self.settings = measurement, settings  # the measured settings
        self.clock = Clock(council.threshold, datetime.fromtimestamp(0, UTC))
        self.shares: dict[str, bytes] = {}
        self.arrivals: dict[str, Arrival] = {}  # the latest from each steward
        self.arrived = asyncio.Event()
        # A separate thread, as anyone can ask for a quote.
        self._quoter = ThreadPoolExecutor(1, "quotes")
        self._rounds = Rounds(council, self.clock)
        self._outboxes: dict[Link, asyncio.Queue[bytes | None]] = {}
        self._heard: dict[str, float] = {}
        self._waiting: dict[asyncio.Future[None], Ticket] = {}
        self._wanted = asyncio.Event()
        self._must_catch_up = False
        self._too_few_since = self._restore_due_since = math.inf
        # The stewards' acceptances whose restore is already logged.
        self._restored_for: set[str] = set()
        self._store: Store | None = None
        self._signed: tuple[SigningKeys, Checkpoint, str] | None = None

    @property
    def missing(self) -> list[str]:
        """The stewards that are not answering.

        Before the store is open, being connected is enough.
        """
        present = {link.name for link in self._outboxes}
        if self._store:
            recently = time.monotonic() - _SILENT
            present = {name for name in present if self._heard.get(name, -math.inf) > recently}
        return [name for name in self.council.names if name not in present]

    @property
    def are_too_few(self) -> bool:
        return len(self.council.stewards) - len(self.missing) < self.council.threshold

    @property
    def batch(self) -> int:
        """The number of the last committed batch."""
        return self._store.position.head.number if self._store else 0

    @property
    def cosignatures(self) -> Cosignatures | None:
        """The latest checkpoint that a quorum has cosigned."""
        return self._rounds.cosignatures

    def require_connected(self) -> None:
        """Raises without a quorum, so that nothing is committed whose effect could not be sent."""
        self.council.require_quorum(link.name for link in self._outboxes)

    async def witness(self, decided: datetime) -> None:
        """Returns once a quorum has witnessed every committed batch, and the decision's time."""
        if time.monotonic() > self._too_few_since + PATIENCE:
            self.require_connected()
        earlier = authenticated.get([])
        ticket = self._rounds.ticket(self.batch, min([decided, *earlier]))
        self._waiting[vouched := asyncio.get_running_loop().create_future()] = ticket
        self._wanted.set()
        try:
            async with asyncio.timeout(PATIENCE):
                await vouched
        except TimeoutError:
            # Check this first: without a quorum the clock stops, and every decision would look
            # late.
            self.require_connected()
            self._rounds.require_witnessed(ticket)
        finally:
            del self._waiting[vouched]
        earlier.clear()

    async def state(self, claims: str) -> Statement:
        bound = statement.report_data(claims)
        return Statement(
            claims, *await asyncio.wrap_future(self._quoter.submit(self._quote, bound))
        )

    async def converse(
        self, receive: Callable[[], Awaitable[bytes]], send: Callable[[bytes], Awaitable[None]]
    ) -> None:
        """Serves one connection, until `receive` or `send` raises or the steward connects again."""
        greeting = Greeting(self.council, await receive())
        evidence = await asyncio.wrap_future(self._quoter.submit(greeting.evidence, self._quote))
        await send(evidence.encode())
        link = self._attach(greeting.arrival(await receive()))
        listening = asyncio.create_task(self._listen(link, receive))
        outbox = self._outboxes[link]
        listening.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            while frame := await outbox.get():
                await send(frame)
        finally:
            self._detach(link)
            listening.cancel()
            with suppress(asyncio.CancelledError):
                await listening

    async def keep_rounds(self, store: Store, keys: Keys) -> None:
        """Starts a round whenever a decision waits, and at each heartbeat to update the time."""
        self._store, store.witness = store, self.witness
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEARTBEAT):
                    await self._wanted.wait()
            self._wanted.clear()
            try:
                await self._restore_if_due(store)
                # Otherwise another broker's batches would look like a fork.
                while self._must_catch_up:
                    self._must_catch_up = False
                    await asyncio.to_thread(store.read, BROKER, Authority)
                for link, frame in self._rounds.begin(self._history(store, keys)):
                    self._outboxes[link].put_nowait(frame)
            except StrongroomError:  # the store is failing, which the readiness check reports
                self._must_catch_up = True
                await asyncio.sleep(_HEARTBEAT / 4)

    def _attach(self, arrival: Arrival) -> Link:
        name = arrival.steward.name
        for earlier in [link for link in self._outboxes if link.name == name]:
            self._detach(earlier)
        link = self._rounds.attach(arrival, time.monotonic())
        self._outboxes[link] = asyncio.Queue()
        self.shares[name], self.arrivals[name] = arrival.share, arrival
        if len(self._outboxes) >= self.council.threshold:
            self._too_few_since = math.inf
        self._must_catch_up = True
        self.arrived.set()
        self._wanted.set()
        return link

    def _detach(self, link: Link) -> None:
        if outbox := self._outboxes.pop(link, None):
            outbox.put_nowait(None)
            self._rounds.detach(link)
            if self._heard.pop(link.name, None):
                log.warning("The steward %s has gone.", link.name)
            if len(self._outboxes) < self.council.threshold:
                self._too_few_since = min(self._too_few_since, time.monotonic())

    async def _listen(self, link: Link, receive: Callable[[], Awaitable[bytes]]) -> None:
        while True:
            frame = await receive()
            self._rounds.receive(link, frame, now := time.monotonic())
            if link.size is None:  # the steward's checkpoint is not the one that we expected
                self._must_catch_up = True
                self._wanted.set()
                continue
            if link.name not in self._heard:
                log.info("The steward %s is witnessing.", link.name)
            self._heard[link.name] = now
            for vouched, ticket in self._waiting.items():
                vouching = self._rounds.vouching_for(ticket)
                if len(vouching) >= self.council.threshold and not vouched.done():
                    vouched.set_result(None)

    def _history(self, store: Store, keys: Keys) -> History:
        head, authority = store.position
        tail, signing = authority.get(Tail), keys.committed
        if self._signed and len(self._signed[0].log_key.line) > len(signing.log_key.line):
            signing = self._signed[0]  # stewards refuse a key older than one that they have seen
        if not self._signed or self._signed[0] is not signing or self._signed[1].size != tail.size:
            note = signing.log_key.sign(signing.log_signer, tail.size, tail.root)
            checkpoint = Checkpoint(tail.size, tail.root, note, signing.log_key)
            self._signed = signing, checkpoint, fingerprint(pem(signing.authority.certificate))
        _, checkpoint, ca = self._signed
        return History(
            checkpoint,
            head.number,
            head.writer,
            lambda batch, writer: has_committed(authority, Head(batch, writer=writer)),
            partial(_hashes, store),
            ca,
            keys.broker_key.hex(),
        )

    async def _restore_if_due(self, store: Store) -> None:
        if not (accepting := self._rounds.restore_due()):
            self._restore_due_since = math.inf
            return
        self._restore_due_since = min(self._restore_due_since, now := time.monotonic())
        if now < self._restore_due_since + _BEFORE_A_RESTORE:
            return
        if (
            not (acceptances := {link.expected.acceptance for link in accepting})
            <= self._restored_for
        ):
            names = sorted(link.name for link in accepting)
            await asyncio.wrap_future(store.submit(BROKER, _log_restore, names))
            log.warning("Stewards have accepted a restore. Each owner must now reconfirm.")
            self._restored_for = acceptances
        self._rounds.admit(accepting, self.batch)


def _hashes(store: Store, ranges: list[merkle.Range]) -> Sequence[bytes]:
    def read(sql: str, *values: object) -> list[tuple[object, ...]]:
        return store.database.peek(Query(sql, [values]))

    return stored_log.hashes(read, ranges, store.recent_nodes)


def _log_restore(tx: StoreTransaction, stewards: list[str]) -> None:
    tail, backed_up = tx.tail, stored_log.time_of_the_last(tx.rows, tx.tail)
    tx.log("broker.restored", log_size=tail.size, log_root=tail.root.hex(), stewards=stewards)
    reconfirmation.after_a_restore(tx, backed_up)

"""Stewards, and as little of a broker as the protocol needs, with queues between them."""

import os
from collections import deque
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from itertools import count
from types import SimpleNamespace

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from strongroom_attestation.log import merkle
from strongroom_attestation.log.checkpoint import LogKey
from strongroom_attestation.sealing import messages
from strongroom_attestation.sealing.clock import Clock
from strongroom_attestation.sealing.council import Council
from strongroom_attestation.sealing.greeting import Greeting, require_first_start
from strongroom_attestation.sealing.rounds import History, Rounds
from strongroom_attestation.sealing.steward import Steward
from strongroom_proto.errors import StewardsMissing
from tests.spoils import NOW, REPORT, World

hardware = cache(World)
_numbers = count(1)


class Liar(Steward):
    """It has never cosigned anything, cosigns everything, and has the time that suits."""

    def answer(self, broker, frame, now):
        asked = messages.decode(broker.channel.open(frame), messages.Round)
        checkpoint = LogKey.parse(asked.next.log_key).open(asked.next.note)
        cosignature = self.key.cosign(self.private_key, checkpoint, self.time or now)
        return broker.channel.seal(messages.Cosigned(asked.number, cosignature))

    time = None


@dataclass(frozen=True)
class Batch:
    writer: str
    kind: str  # a "quiet" one logs nothing
    time: object
    unique: int = field(default_factory=_numbers.__next__)


@dataclass
class Store:
    """The operator can copy it, and cut it short. The journal stops every other change."""

    wrapped: bytes = b""
    batches: tuple = ()


class Parties:
    def __init__(self, names="ab", threshold=2, liar=""):
        self.now, self.saved = NOW, {name: [] for name in names}
        self.stewards = {
            name: (Liar if name == liar else Steward)(
                name,
                Ed25519PrivateKey.generate(),
                os.urandom(32),
                hardware().root,
                REPORT.mrenclave,
                self.saved[name].append,
            )
            for name in names
        }
        self.council = Council(tuple(each.key for each in self.stewards.values()), threshold)

    def wait(self, **time):
        self.now += timedelta(**time)

    def start(self, store=None, names=None):
        """An enclave, which those stewards have greeted."""
        enclave = Enclave(self, store or Store())
        for name in names or self.stewards:
            enclave.connect(name)
        return enclave

    def greet(self, name, **report):
        steward = self.stewards[name]
        greeting = Greeting(self.council, (hello := steward.hello()).encode())

        def quote(report_data):
            return hardware().quote(**{"report_data": report_data} | report)

        evidence = greeting.evidence(lambda bound: (quote(bound), hardware().collateral))
        return greeting, *steward.unlock(hello, evidence.encode(), self.now)


class Enclave:
    def __init__(self, parties, store):
        self.parties, self.store, self.batches = parties, store, store.batches
        self.writer, self.ticks = f"writer-{next(_numbers)}", 0
        last_logged = self.batches[-1].time if self.batches else NOW - timedelta(days=999)
        self.clock = Clock(parties.council.threshold, last_logged)
        self.rounds = Rounds(parties.council, self.clock)
        self.wires, self.arrivals, self.log_key = {}, {}, None

    def connect(self, name):
        greeting, attested, offer = self.parties.greet(name)
        self.arrivals[name] = arrival = greeting.arrival(offer.encode())
        link = self.rounds.attach(arrival, self.ticks)
        self.wires[name] = SimpleNamespace(link=link, attested=attested, out=deque(), back=deque())

    def disconnect(self, name):
        if wire := self.wires.pop(name, None):
            self.rounds.detach(wire.link)

    def unlock(self):
        council = self.parties.council
        shares = {name: arrival.share for name, arrival in self.arrivals.items()}
        if not self.store.wrapped:
            require_first_start(self.arrivals.values())
            self.store.wrapped = council.wrap(os.urandom(32), shares)
            self.commit("created")
        self.signer = Ed25519PrivateKey.from_private_bytes(
            council.unwrap(self.store.wrapped, shares)
        )
        self.log_key = LogKey("log", self.signer.public_key().public_bytes_raw())
        return self

    def catch_up(self):
        """As the journal does, it follows only what continues its own history."""
        if self.store.batches[: len(self.batches)] == self.batches:
            self.batches = self.store.batches

    def commit(self, kind):
        self.catch_up()
        self.batches += (Batch(self.writer, kind, self.clock.now(self.ticks)),)
        self.store.batches = self.batches

    def decide(self, kind="read"):
        self.catch_up() if kind == "read" else self.commit(kind)
        return self.rounds.ticket(len(self.batches), self.clock.now(self.ticks))

    def history(self):
        self.catch_up()
        batches = self.batches
        leaves = [merkle.leaf_hash(repr(each).encode()) for each in batches if each.kind != "quiet"]

        def root(start, end):
            tree = merkle.Tree()
            for leaf in leaves[start:end]:
                tree.add(leaf)
            return tree.root()

        note = self.log_key.sign(self.signer, len(leaves), root(0, len(leaves)))
        return History(
            self.log_key.open(note),
            len(batches),
            batches[-1].writer,
            lambda number, writer: number <= len(batches) and batches[number - 1].writer == writer,
            lambda ranges: [root(*each) for each in ranges],
        )

    def begin(self):
        for link, frame in self.rounds.begin(self.history()):
            self.wires[link.name].out.append(frame)

    def send(self, name):
        wire = self.wires[name]
        while wire.out:
            steward, frame = self.parties.stewards[name], wire.out.popleft()
            wire.back.append(steward.answer(wire.attested, frame, self.parties.now))

    def hear(self, name):
        wire = self.wires[name]
        while wire.back:
            self.rounds.receive(wire.link, wire.back.popleft(), self.ticks)

    def round(self, names=None):
        self.begin()
        for name in names or self.wires:
            self.send(name)
            self.hear(name)
        return self

    def restore_if_due(self):
        if due := self.rounds.restore_due():
            self.commit("restore")
            self.rounds.admit(due, len(self.batches))
        return bool(due)

    def missing(self, ticket):
        """The names of those whom it waits for. Empty, if the ticket's effect may leave."""
        try:
            self.rounds.require_witnessed(ticket)
        except StewardsMissing as error:
            return "".join(error.names)
        return ""

    def serves(self, kind="read", names=None):
        ticket = self.decide(kind)
        return not self.round(names).missing(ticket)

"""One transaction, on behalf of one identity, at one time."""

import difflib
import hashlib
import json
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, cast

from google.protobuf.timestamp_pb2 import Timestamp

from strongroom_attestation.log import fold, merkle
from strongroom_attestation.log.authority import Authority, Key, R, Record
from strongroom_attestation.log.fold import Identity, OpenReceipt
from strongroom_attestation.log.replay import FORMAT
from strongroom_attestation.policy import evaluate
from strongroom_host.broker.core import effects
from strongroom_host.broker.core.records import Place
from strongroom_host.broker.core.records.catalog import Segment
from strongroom_host.broker.core.records.installation import Constants, Serial, Tail
from strongroom_host.broker.core.records.runs import Run
from strongroom_host.broker.settings.broker import Settings
from strongroom_proto.errors import Code, StrongroomError, quoted

LAPSED = "The broker cannot get its master key from custody, so it releases nothing."
# The latest time that a client may give: the year 6325, which every store can hold.
LAST_SECOND = 2**37
_TAGGED = ("actor", "dataset", "secret", "scope", "agent", "mrenclave", "destination")
_USUAL_TEXT = 64 << 10
_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":"), default=datetime.isoformat).encode
Archive = Mapping[tuple[type[Record], Key], Record | None]


@dataclass(frozen=True)
class Actor:
    id: str
    name: str
    roles: frozenset[int] = frozenset()
    certificate: str = ""
    invited: bool = False

    def has(self, *roles: int) -> bool:
        return not self.roles.isdisjoint(roles)


BROKER = Actor("broker", "broker")


@dataclass(frozen=True)
class Process:
    """The state of one broker process, besides the authority that all brokers share."""

    settings: Settings
    id: str = field(default_factory=lambda: new_id("broker"))
    default_base: str = ""
    stale_default: str = ""  # a warning, if the default base has another release's runtime
    # Whether a company still vouches for that subject, with that certificate, as an owner.
    still_an_owner: Callable[[str, str, str], bool] = lambda company, subject, certificate: False
    destination_cas: frozenset[str] = frozenset()  # a sealed broker's, each a certificate in PEM

    @property
    def fresh_base(self) -> str:
        """The only base that is not stale: the default, unless that is stale too."""
        return "" if self.stale_default else self.default_base

    @property
    def clustered(self) -> bool:
        return bool(self.settings.database)


class NotLoaded(Exception):
    """A decision needs an archived record. The store loads it, and runs the decision again."""

    def __init__(self, kind: type[Record], key: Key) -> None:
        self.kind, self.key = kind, key


class Transaction(Authority):
    """A copy of the authority.

    Every change to it is listed in `effects`, for the store to commit.
    """

    def __init__(
        self,
        authority: Authority,
        process: Process,
        actor: Actor,
        now: datetime,
        loaded: Archive,
        *,
        has_master_key: bool = True,
    ) -> None:
        super().__init__(authority)
        self.process, self.settings, self.actor, self.now = process, process.settings, actor, now
        self.effects: list[effects.Effect] = []
        self.seed, self._drawn = "", 0  # the store gives every retry of a request the same seed
        self._loaded, self._has_master_key = loaded, has_master_key
        self._archived: dict[tuple[type[Record], Key], Record] = {}

    @property
    def constants(self) -> Constants:
        return self.get(Constants)

    @property
    def tail(self) -> Tail:
        return self.find(Tail) or Tail()

    def set(self, kind: type[R], key: Key, new: R | None) -> None:
        if new != self.find(kind, *key):
            super().set(kind, key, new)
            self.effects.append(effects.Changed(kind, key, new))

    def next_number(self, name: str) -> int:
        return self.put(Serial(name, self.last_number(name) + 1)).last

    def last_number(self, name: str) -> int:
        return serial.last if (serial := self.find(Serial, name)) else 0

    def new_statement_id(self, prefix: str) -> str:
        """A retry gets the same ids, so it writes the same policy and finds it already parsed."""
        self.seed, self._drawn = self.seed or secrets.token_hex(), self._drawn + 1
        return prefix + hashlib.sha256(f"{self.seed} {self._drawn}".encode()).hexdigest()[:12]

    def log(self, kind: str, **facts: Any) -> None:
        """Adds a log entry, which commits together with the change.

        Never pass users' data to it.
        """
        tail, run_id = self.tail, facts.get("run", "")
        entry: dict[str, Any] = {"format": FORMAT, "index": tail.size, "previous": tail.leaf.hex()}
        entry |= {"kind": kind, "time": self.now, "actor": self.actor.id}
        if "receipt" in facts or kind == "run.created":
            entry |= {"receipt": run_id, "after": None, "root": self.constants.root.hex()}
        elif receipt := self.find(OpenReceipt, run_id):
            # A cancelled run's enclave may still send, after its receipt is closed.
            entry |= {"receipt": run_id, "after": receipt.latest}
        entry |= facts
        tags = tags_of(entry, self.recall(Run, run_id) if run_id else None)
        text = _encode(entry)
        longer, nodes = _appended(tail, merkle.leaf_hash(text.encode()))
        self.put(longer)
        fold.apply(self, entry, self.now)
        self.effects.append(effects.Logged(entry, text, tags, nodes))

    def cite(self, text: str) -> str:
        """Stores a text for receipts, and returns the SHA-256 by which log entries refer to it."""
        sha256 = _digest(text) if len(text) < _USUAL_TEXT else _digest.__wrapped__(text)
        self.effects.append(effects.Cited(sha256, text))
        return sha256

    def archive(self, record: R) -> R:
        """Stores a record that will not change again, outside the authority."""
        self._archived[type(record), record.key] = record
        self.effects.append(effects.Archived(record))
        return record

    def recall(self, kind: type[R], *key: str | int) -> R | None:
        """Finds a record in the authority, or else in the archive."""
        if found := self.find(kind, *key):
            return found
        for known in (self._archived, self._loaded):
            if (kind, key) in known:
                return cast("R | None", known[kind, key])
        raise NotLoaded(kind, key)

    def recall_all(self, kind: type[R], keys: Sequence[Key]) -> list[R]:
        """Like `recall` for several keys. Missing records are left out."""
        return [*filter(None, (self.recall(kind, *key) for key in keys))]

    def parsed(self, cedar: str) -> evaluate.Policy:
        """Parses a stored policy. The store may override this to parse outside its lock."""
        return evaluate.load(cedar)

    def keep(self, place: Place, value: bytes) -> None:
        """Stores a value, wrapped under the master key. Only the `keys` package can unwrap it."""
        self.require_master_key()
        self.effects.append(effects.Kept(place, value))

    def discard(self, place: Place) -> None:
        self.effects.append(effects.Discarded(place))

    def keep_segments(self, dataset_id: str, segments: Sequence[Segment]) -> None:
        self.require_master_key()
        self.effects.append(effects.KeptSegments(dataset_id, segments))

    def discard_segments(self, dataset_id: str, version: int, parts: range = range(2**31)) -> None:
        """Deletes segments, and their blobs unless other segments use them."""
        if parts:
            self.effects.append(effects.DiscardedSegments(dataset_id, version, parts[0], parts[-1]))

    def discard_parts(self, dataset_id: str, segments: Sequence[Segment]) -> None:
        """Like `discard_segments`, for exactly these segments."""
        self.effects.append(effects.DiscardedParts(dataset_id, segments))

    def require_master_key(self) -> None:
        if not self._has_master_key:
            raise StrongroomError(Code.CUSTODY_UNAVAILABLE, LAPSED)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """If the block raises, what it did is undone, and the transaction can go on."""
        before = dict(self._maps), dict(self._archived), list(self.effects)
        try:
            yield
        except Exception:
            self._maps, self._archived, self.effects = before
            raise

    @contextmanager
    def acting_as(self, identity_id: str) -> Iterator[None]:
        """Makes another identity the actor, without any of its roles."""
        own, self.actor = self.actor, Actor(identity_id, self.get(Identity, identity_id).name)
        try:
            yield
        finally:
            self.actor = own


def _appended(tail: Tail, leaf: bytes) -> tuple[Tail, dict[merkle.Range, bytes]]:
    """The new tail, and the hashes of the leaf and of the subtrees that it completes."""
    size, subtrees, node, width = tail.size + 1, [*tail.subtrees], leaf, 2
    nodes = {(tail.size, size): leaf}
    while size % width == 0:
        node = nodes[size - width, size] = merkle.node_hash(subtrees.pop(), node)
        width *= 2
    return Tail(size, leaf, (*subtrees, node)), nodes


def tags_of(entry: Mapping[str, Any], run: Run | None) -> frozenset[str]:
    """The tags by which a log entry can be found. A run's entries get all of that run's tags."""
    tags = {entry[name] for name in _TAGGED if name in entry}
    tags |= {dataset for dataset, _ in entry.get("inputs", {}).values()}
    tags |= {decision["scope"] for decision in entry.get("decisions", ())}
    if run:
        tags.update(
            (run.caller_id, run.agent_id, run.mrenclave), run.datasets, run.outputs.values()
        )
    return frozenset(tags.union(entry.get("ancestors", ())))


@lru_cache(256)
def _digest(text: str) -> str:
    if "\0" in text:  # which PostgreSQL cannot store
        raise StrongroomError(
            Code.INVALID_ARGUMENT, "The request has a NUL character.", "Remove it."
        )
    return hashlib.sha256(text.encode()).hexdigest()


def new_id(prefix: str) -> str:
    return f"{prefix}-{secrets.token_hex(10)}"


def new_run_id(now: datetime) -> str:
    """Ids from the same 64 seconds sort together, so their rows share database pages.

    A run's id is not a secret.
    """
    return f"run-{int(now.timestamp()) // 64:07x}{secrets.token_hex(7)[1:]}"


def timestamp(time: datetime | None) -> Timestamp | None:
    return Timestamp(seconds=int(time.timestamp()), nanos=time.microsecond * 1000) if time else None


def nearest_time(time: Timestamp) -> datetime:
    """The time, to the second, clamped to the range that every store can hold."""
    return datetime.fromtimestamp(min(max(time.seconds, 0), LAST_SECOND), UTC)


def not_found(noun: str, name: str, known: Iterable[str] = ()) -> StrongroomError:
    close = difflib.get_close_matches(name[:100], list(known), 1)
    hint = f"Did you mean '{close[0]}'?" if close else f"See `strongroom {noun} list`."
    return StrongroomError(Code.NOT_FOUND, f"There is no {noun} named {quoted(name)}.", hint)


def require_room(count: int, most: int, what: str) -> None:
    """Limits what one identity can add to the authority, which every broker keeps in memory."""
    if count >= most:
        message = f"An identity can have at most {most:,} {what}."
        raise StrongroomError(Code.QUOTA_EXCEEDED, message, "Use another identity for more.")


def lost(what: str) -> StrongroomError:
    """The error for data that the authority says exists, but that the store has lost or changed."""
    message = f"The broker's store has lost or changed {what}."
    return StrongroomError(
        Code.DATA_CORRUPT, message, "The operator must restore the broker from a backup."
    )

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
from strongroom_host.broker.core.records import Constants, Place, Run, Segment, Serial, Tail
from strongroom_host.broker.settings.broker import Settings
from strongroom_proto.errors import Code, StrongroomError, quoted

LAPSED = "The broker cannot get its master key from custody, so it releases nothing."
LAST_SECOND = 2**37  # of a time that a client gives: in the year 6325, which every store can hold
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
    """What one broker's process knows, beside the authority that it shares with the others."""

    settings: Settings
    id: str = field(default_factory=lambda: new_id("broker"))
    default_base: str = ""
    stale_default: str = ""  # a warning, if the default base has another release's runtime
    # Whether a company still vouches for that subject, with that certificate, as an owner.
    still_an_owner: Callable[[str, str, str], bool] = lambda company, subject, certificate: False
    destination_cas: frozenset[str] = frozenset()  # a sealed broker's, each a certificate in PEM

    @property
    def fresh_base(self) -> str:
        """The one base that is not stale: the default, unless that is stale itself."""
        return "" if self.stale_default else self.default_base

    @property
    def clustered(self) -> bool:
        return bool(self.settings.database)


class NotLoaded(Exception):
    """A decision needs an archived record. The store loads it, and has it decided again."""

    def __init__(self, kind: type[Record], key: Key) -> None:
        self.kind, self.key = kind, key


class Transaction(Authority):
    """A copy of the authority. What is done to it is listed in `effects`, for the store."""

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
        self.seed, self._drawn = "", 0  # the store gives each try of one request the same seed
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
        """A second try writes the same policy as the first, and so finds it parsed already."""
        self.seed, self._drawn = self.seed or secrets.token_hex(), self._drawn + 1
        return prefix + hashlib.sha256(f"{self.seed} {self._drawn}".encode()).hexdigest()[:12]

    def log(self, kind: str, **facts: Any) -> None:
        """Commits with the change that it records, or neither does. Never give it data."""
        tail, run_id = self.tail, facts.get("run", "")
        entry: dict[str, Any] = {"format": FORMAT, "index": tail.size, "previous": tail.leaf.hex()}
        entry |= {"kind": kind, "time": self.now, "actor": self.actor.id}
        if "receipt" in facts or kind == "run.created":
            entry |= {"receipt": run_id, "after": None, "root": self.constants.root.hex()}
        elif receipt := self.find(OpenReceipt, run_id):  # a cancelled enclave may still speak
            entry |= {"receipt": run_id, "after": receipt.latest}
        entry |= facts
        tags = tags_of(entry, self.recall(Run, run_id) if run_id else None)
        text = _encode(entry)
        longer, nodes = _appended(tail, merkle.leaf_hash(text.encode()))
        self.put(longer)
        fold.apply(self, entry, self.now)
        self.effects.append(effects.Logged(entry, text, tags, nodes))

    def cite(self, text: str) -> str:
        """Keeps a text for receipts, and gives the SHA-256 by which an entry names it."""
        sha256 = _digest(text) if len(text) < _USUAL_TEXT else _digest.__wrapped__(text)
        self.effects.append(effects.Cited(sha256, text))
        return sha256

    def archive(self, record: R) -> R:
        """Keeps a record that will not change again, outside the authority."""
        self._archived[type(record), record.key] = record
        self.effects.append(effects.Archived(record))
        return record

    def recall(self, kind: type[R], *key: str | int) -> R | None:
        """From the authority, or else from the archive."""
        if found := self.find(kind, *key):
            return found
        for known in (self._archived, self._loaded):
            if (kind, key) in known:
                return cast("R | None", known[kind, key])
        raise NotLoaded(kind, key)

    def recall_all(self, kind: type[R], keys: Sequence[Key]) -> list[R]:
        """Those that are not there are left out."""
        return [*filter(None, (self.recall(kind, *key) for key in keys))]

    def parsed(self, cedar: str) -> evaluate.Policy:
        """For a stored policy, which the store may choose to parse outside its lock."""
        return evaluate.load(cedar)

    def keep(self, place: Place, value: bytes) -> None:
        """Has the store wrap it under the master key. Only `keys` can open it again."""
        self.require_master_key()
        self.effects.append(effects.Kept(place, value))

    def discard(self, place: Place) -> None:
        self.effects.append(effects.Discarded(place))

    def keep_segments(self, dataset_id: str, segments: Sequence[Segment]) -> None:
        self.require_master_key()
        self.effects.append(effects.KeptSegments(dataset_id, segments))

    def discard_segments(self, dataset_id: str, version: int, parts: range = range(2**31)) -> None:
        """Their blobs go too, unless other segments name them."""
        if parts:
            self.effects.append(effects.DiscardedSegments(dataset_id, version, parts[0], parts[-1]))

    def discard_parts(self, dataset_id: str, segments: Sequence[Segment]) -> None:
        """As `discard_segments`, for these alone."""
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
        """With none of its roles."""
        own, self.actor = self.actor, Actor(identity_id, self.get(Identity, identity_id).name)
        try:
            yield
        finally:
            self.actor = own


def _appended(tail: Tail, leaf: bytes) -> tuple[Tail, dict[merkle.Range, bytes]]:
    """With the hashes of the leaf, and of the subtrees that it completes."""
    size, subtrees, node, width = tail.size + 1, [*tail.subtrees], leaf, 2
    nodes = {(tail.size, size): leaf}
    while size % width == 0:
        node = nodes[size - width, size] = merkle.node_hash(subtrees.pop(), node)
        width *= 2
    return Tail(size, leaf, (*subtrees, node)), nodes


def tags_of(entry: Mapping[str, Any], run: Run | None) -> frozenset[str]:
    """For finding it. An entry of a run is about all that the run is about."""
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
        raise StrongroomError(Code.INVALID_ARGUMENT, "The request has a NUL character.")
    return hashlib.sha256(text.encode()).hexdigest()


def new_id(prefix: str) -> str:
    return f"{prefix}-{secrets.token_hex(10)}"


def new_run_id(now: datetime) -> str:
    """Those of one minute sort together, so that their rows share pages. It is no secret."""
    return f"run-{int(now.timestamp()) // 64:07x}{secrets.token_hex(7)[1:]}"


def timestamp(time: datetime | None) -> Timestamp | None:
    return Timestamp(seconds=int(time.timestamp()), nanos=time.microsecond * 1000) if time else None


def nearest_time(time: Timestamp) -> datetime:
    """To the second. One that is out of range becomes the first or the last that there is."""
    return datetime.fromtimestamp(min(max(time.seconds, 0), LAST_SECOND), UTC)


def not_found(noun: str, name: str, known: Iterable[str] = ()) -> StrongroomError:
    close = difflib.get_close_matches(name[:100], list(known), 1)
    hint = f"Did you mean '{close[0]}'?" if close else f"See `strongroom {noun} list`."
    return StrongroomError(Code.NOT_FOUND, f"There is no {noun} named {quoted(name)}.", hint)


def require_room(count: int, most: int, what: str) -> None:
    """For the quotas on what one identity can add to the authority, which every broker holds."""
    if count >= most:
        message = f"An identity can have at most {most:,} {what}."
        raise StrongroomError(Code.QUOTA_EXCEEDED, message, "Use another identity for more.")


def lost(what: str) -> StrongroomError:
    """For what the authority says there is, and the store does not have as it was written."""
    message = f"The broker's store has lost or changed {what}."
    return StrongroomError(
        Code.DATA_CORRUPT, message, "The operator must restore it from a backup."
    )

"""The journal: the batches of changes that the authority is the sum of, and what vouches for them.

Everything here is sealed with AES-SIV, under a key derived from the master key, and for its own
row. So whoever can write the database can only remove what a broker wrote, or put it back:

1. Each batch names the one before it, and the head names the last. So none can be left out, and
   none added, without the head disagreeing.
2. A broker remembers its position, and refuses a head that does not continue from there.
3. A snapshot stands for the batches up to it. It must lead to the head just as they would.
4. An archived record is stamped with its batch and that batch's writer. A writer whose commit
   fails never writes again, so the authority's `Writer` records say which stamps committed.
5. Each row begins with its key's version. Once a rotation has ended, the old key vouches for none.

What this cannot show is the whole database being put back while no broker is running.
"""

import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, reduce
from operator import or_
from typing import Any, NamedTuple, cast

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV

from strongroom_attestation.log import fold, merkle
from strongroom_attestation.log.authority import Authority, Key, Record, Value
from strongroom_host.broker.core.effects import Changed
from strongroom_host.broker.core.records import catalog, governance, installation, runs
from strongroom_host.broker.core.records.installation import JournalKeys, Tail, Writer
from strongroom_host.broker.store.database import NEWER, Link, Rows, Statement
from strongroom_proto.errors import Code, StrongroomError

KINDS = {
    kind.__name__: kind
    for kind in Record.__subclasses__()
    if kind.__module__
    in (module.__name__ for module in (fold, installation, catalog, governance, runs))
}
KEY_SIZE = 64

_VERSION_SIZE = 4
_cipher = lru_cache(8)(AESSIV)
_ANY_RECORD: Any = reduce(or_, KINDS.values())
_SINCE = (
    "SELECT -1, sealed FROM log_head "
    "UNION ALL SELECT number, sealed FROM log_batches WHERE number > ? ORDER BY 1"
)
_ADD_BATCH = "INSERT INTO log_batches VALUES (?, ?)"
_SET_HEAD = (
    "INSERT INTO log_head VALUES (0, ?) ON CONFLICT (id) DO UPDATE SET sealed = excluded.sealed"
)


class Head(Value, frozen=True):
    number: int = 0  # of the last batch
    digest: bytes = b""  # of that batch, as it is stored
    writer: str = ""


class Position(NamedTuple):
    head: Head
    authority: Authority  # never changed: a transaction works on a copy


START = Position(Head(), Authority())

_DECODERS: dict[str, msgspec.msgpack.Decoder[Any]] = {
    kind: msgspec.msgpack.Decoder(shape)
    for kind, shape in {
        "head": Head,
        # The digest of the batch before, the records that it put, and those that it dropped.
        "batch": tuple[bytes, list[_ANY_RECORD], list[tuple[str, Key]]],
        "snapshot": tuple[Head, list[_ANY_RECORD]],
        "archive": tuple[Head, _ANY_RECORD],
    }.items()
}

FORKED = "has another history than the one that this broker saw"


class Untrusted(StrongroomError):
    def __init__(self, problem: str) -> None:
        message = f"The broker's database {problem}, so the broker will not use it."
        hint = "The operator must follow docs/reference/broker.md#runbook."
        super().__init__(Code.STORAGE_FAILED, message, hint)


class Behind(Exception):
    """The batches that follow this position have made way for a snapshot."""


class Journal:
    def __init__(self, key_of: Callable[[int], bytes]) -> None:
        """`key_of` is given a version, and raises `KeyError` if there is no such key."""
        self._key_of = key_of

    def since(self, known: Position) -> Statement:
        """The query whose rows `follow` takes."""
        return Statement(_SINCE, [(known.head.number,)])

    def follow(self, known: Position, rows: Rows) -> Position:
        if [number for number, _ in rows[:2]].count(-1) != 1:
            raise Untrusted("does not have exactly one head")
        ((_, sealed_head), *later), least = rows, _keys(known.authority).current
        if (head := self._open("head", sealed_head, least)) == known.head and not later:
            return known
        if head.number < known.head.number:
            raise Untrusted("has lost log entries or other changes that it once had")
        if head.number > known.head.number and (not later or later[0][0] > known.head.number + 1):
            raise Behind
        authority, number, digest = Authority(known.authority), known.head.number, known.head.digest
        for _, sealed in later:
            previous, put, dropped = self._open("batch", sealed, least, number := number + 1)
            if previous != digest:
                raise Untrusted(FORKED)
            for record in put:
                authority.put(record)
            for kind, key in dropped:
                authority.set(KINDS[kind], key, None)
            digest = hashlib.sha256(sealed).digest()
        if (number, digest) != (head.number, head.digest):
            raise Untrusted("has a head and batches that disagree")
        return Position(head, authority)

    def catch_up(self, link: Link, known: Position, rows: Rows) -> Position:
        """`follow`, by way of the snapshot if need be."""
        with suppress(Behind):
            return self.follow(known, rows)
        for number, sealed in link.rows("SELECT number, sealed FROM log_snapshot"):
            head, records = self._open("snapshot", sealed, _keys(known.authority).current, number)
            authority = Authority()
            for record in records:
                authority.put(record)
            if known.head.number and not has_committed(authority, known.head):
                raise Untrusted(FORKED)
            with suppress(Behind):
                return self.follow(start := Position(head, authority), link.send(self.since(start)))
        raise Untrusted("has lost some of its batches")

    def load(self, link: Link) -> Position:
        """For a broker that starts. The head must vouch for the log's last entry."""
        head = link.rows("SELECT -1, sealed FROM log_head")
        has_a_snapshot = link.rows("SELECT number FROM log_snapshot")
        position = self.catch_up(
            link, START, head if has_a_snapshot else link.send(self.since(START))
        )
        tail = position.authority.find(Tail) or Tail()
        last = link.rows("SELECT seq, entry FROM log ORDER BY seq DESC LIMIT 1")
        found = [Tail(seq + 1, merkle.leaf_hash(str(entry).encode())) for seq, entry in last]
        if (found or [Tail()]) != [Tail(tail.size, tail.leaf)]:
            raise Untrusted("has a head and log entries that disagree")
        return position

    def append(
        self, known: Position, writer: str, authority: Authority, changes: Iterable[Changed]
    ) -> tuple[Position, list[Statement]]:
        """`authority` has the changes already. Gives the position once the statements commit."""
        number, authority = known.head.number + 1, Authority(authority)
        put: list[Record] = [authority.put(Writer(writer, number))]
        dropped = []
        for kind, key, record in changes:
            if record:
                put.append(record)
            elif known.authority.find(kind, *key):
                dropped.append((kind.__name__, key))
        sealed = self._seal("batch", (known.head.digest, put, dropped), authority, number)
        head = Head(number, hashlib.sha256(sealed).digest(), writer)
        return Position(head, authority), [
            Statement(_ADD_BATCH, [(number, sealed)]),
            Statement(_SET_HEAD, [(self._seal("head", head, authority),)]),
        ]

    def snapshot(self, position: Position) -> bytes:
        records = [record for kind in KINDS.values() for record in position.authority.every(kind)]
        return self._seal(
            "snapshot", (position.head, records), position.authority, position.head.number
        )

    def stamp(self, record: Record, batch: Head, authority: Authority) -> tuple[str, bytes]:
        """Its row of the archive."""
        return row_name(type(record), record.key), self._seal("archive", (batch, record), authority)

    def unstamp(self, name: str, sealed: bytes, authority: Authority) -> Record:
        batch, record = self._open("archive", sealed, _keys(authority).oldest)
        if row_name(type(record), record.key) != name:
            raise _forged("archive")
        if not has_committed(authority, batch):
            raise Untrusted("has a record that no broker committed")
        return cast(Record, record)

    def restamp(self, authority: Authority, sealed: bytes) -> bytes | None:
        """Under the current key, with the same stamp. None if no broker wrote it."""
        try:
            stamped = self._open("archive", sealed, _keys(authority).oldest)
        except Untrusted:
            return None
        is_current = _version_of(sealed) == _keys(authority).current
        return sealed if is_current else self._seal("archive", stamped, authority)

    def _seal(self, kind: str, value: object, authority: Authority, number: int = 0) -> bytes:
        version, plain = _keys(authority).current, msgspec.msgpack.encode(value)
        sealed = _cipher(self._key_of(version)).encrypt(plain, [f"{kind} {number}".encode()])
        return version.to_bytes(_VERSION_SIZE) + sealed

    def _open(self, kind: str, sealed: bytes, least_version: int, number: int = 0) -> Any:
        try:
            if (version := _version_of(sealed)) < least_version:
                raise InvalidTag
            cipher = _cipher(self._key_of(version))
            opened = cipher.decrypt(sealed[_VERSION_SIZE:], [f"{kind} {number}".encode()])
        except (InvalidTag, KeyError, TypeError, ValueError):
            raise _forged(kind) from None
        try:
            return _DECODERS[kind].decode(opened)
        except msgspec.ValidationError as error:
            raise StrongroomError(*NEWER) from error


def _keys(authority: Authority) -> JournalKeys:
    return authority.find(JournalKeys) or JournalKeys(0, 0)


def _version_of(sealed: bytes) -> int:
    return int.from_bytes(sealed[:_VERSION_SIZE])


def _forged(kind: str) -> Untrusted:
    return Untrusted(f"has a row of its {kind} that no broker wrote there")


def row_name(kind: type[Record], key: Key) -> str:
    return " ".join([kind.__name__, *map(str, key)])


def has_committed(authority: Authority, batch: Head) -> bool:
    writer = authority.find(Writer, batch.writer)
    return bool(writer and batch.number <= writer.last_batch)

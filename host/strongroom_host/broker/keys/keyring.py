"""Wraps what is stored. Custody protects a master key, which wraps a data key for each value.

A serving broker has master keys only on lease. Once that lapses, nothing wraps or unwraps.
"""

import asyncio
import hashlib
import json
import math
import os
import struct
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import datetime

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from cryptography.hazmat.primitives.keywrap import InvalidUnwrap, aes_key_unwrap, aes_key_wrap
from sqlalchemy import Connection, select

from strongroom_attestation.log.authority import Authority
from strongroom_host.broker import clock
from strongroom_host.broker.core.records.installation import MasterKeys
from strongroom_host.broker.core.transaction import LAPSED, lost
from strongroom_host.broker.store import tables
from strongroom_host.broker.store.database import Link
from strongroom_host.broker.store.journal import KEY_SIZE
from strongroom_host.custody import file
from strongroom_host.custody.custodies import Custodies as Custodies
from strongroom_host.custody.interface import Protected, aside, unavailable
from strongroom_proto.errors import Code, StrongroomError

FORMAT = 2
MASTER_KEYS = file.NAME

_HEADER = struct.Struct(">BI40s")  # format, master key's version, wrapped data key
_NONCE = bytes(12)  # each value has a key of its own, so there is no limit on their number
_UNLEASED = "file", "stewards"
_LONGEST_PAUSE = 5  # seconds, before custody is asked again for a journal key
_UNOPENED = InvalidTag, InvalidUnwrap, KeyError, struct.error, TypeError


@dataclass(frozen=True)
class Master:
    """A row of `master_keys`."""

    version: int
    custody: str
    custody_key: str
    protected: bytes | None
    created: datetime
    rewrapped: int = 0


class Keyring:
    def __init__(self, custodies: Custodies, masters: Sequence[Master]) -> None:
        self.custodies = custodies
        self.problems: dict[str, str] = {}  # why "lease" and "rotation" last failed, while they do
        self.rotation_begun = asyncio.Event()
        self.lapses: asyncio.Queue[bool] = asyncio.Queue()  # true as one begins, false as it ends
        self._journal_keys: dict[int, bytes] = {}  # they outlast a lease, so that a lapse is logged
        self._next_try = -math.inf  # for a journal key that custody did not give
        self._masters, self._keys = masters, self._recover(masters)
        self._until = math.inf  # a command that opens the state and ends needs no lease
        self._expiry: asyncio.TimerHandle | None = None
        self._followed = pin(masters)
        self._holding, self._changing = asyncio.Lock(), threading.Lock()

    def wrap(self, secret: bytes, *place: object) -> bytes:
        """`place` says what this is and whose, so that it opens in no other row.

        Call it in the transaction that stores the value: a rotation sees nothing else.
        """
        header = _header(self._held(), key := os.urandom(32))
        return header + AESGCM(key).encrypt(_NONCE, secret, json.dumps(place).encode())

    def unwrap(self, wrapped: bytes, *place: object) -> bytes:
        try:
            cipher = AESGCM(_data_key(self._held(), wrapped))
            return cipher.decrypt(_NONCE, wrapped[_HEADER.size :], json.dumps(place).encode())
        except _UNOPENED:
            raise StrongroomError(
                Code.DATA_CORRUPT,
                f"A stored {place[0]} cannot be decrypted with the broker's master keys.",
                "Restore the database and the master keys from the same backup.",
            ) from None

    def rewrap(self, wrapped: bytes) -> bytes | None:
        """Under the newest master key, without being opened. None if it is under none of them."""
        keys = self._held()
        try:
            return _header(keys, _data_key(keys, wrapped)) + wrapped[_HEADER.size :]
        except _UNOPENED:
            return None

    def journal_key(self, version: int, stored: Callable[[], Sequence[Master]] = list) -> bytes:
        """A broker that was away may meet a newer key before it can read the batch that names it.

        It then asks custody for that row of `stored`, and wraps nothing on its strength.
        """
        if version not in self._journal_keys:
            if time.monotonic() < self._next_try:  # as it may be holding the lock that all need
                raise StrongroomError(Code.CUSTODY_UNAVAILABLE, LAPSED)
            if wanted := [master for master in stored() if master.version == version]:
                try:
                    self._recover(wanted)
                except StrongroomError:
                    pause = min(self.custodies.settings.lease_seconds / 4, _LONGEST_PAUSE)
                    self._next_try = time.monotonic() + pause
                    raise
        return self._journal_keys[version]

    @property
    def available(self) -> bool:
        return self._masters[-1].version in self._keys and time.monotonic() < self._until

    def require_pinned(self, authority: Authority) -> None:
        """The rows that it was opened with. Reading them again could give an honest answer."""
        if self._followed != authority.get(MasterKeys):
            raise lost("its master keys")

    def require_available(self) -> None:
        self._held()

    async def hold(self, masters: Sequence[Master] = ()) -> None:
        """Renews the lease. With `masters`, which must have committed, it is for those instead."""
        async with self._holding:
            wanted, asked = masters or self._masters, time.monotonic()
            if not self._expiry:
                self._lease(asked)  # on what `open` got, in case this fails
            keys = await aside(lambda: self._recover(wanted))
            if not self._keys:
                self.lapses.put_nowait(False)
            with self._changing:
                if _stage(wanted) >= _stage(self._masters):
                    self._masters, self._keys = wanted, keys
                    self._lease(asked)

    def follow(self, authority: Authority, link: Link) -> None:
        """Begins each transaction in a cluster, where another broker may have rotated the key.

        Custody is asked once. If it fails, nothing wraps until the lease is next renewed.
        """
        if authority.get(MasterKeys) == self._followed:
            return
        masters = checked_masters(authority, link.connection)
        if _stage(masters) <= _stage(self._masters):
            self._followed = pin(masters)
            return
        usable = {master.version for master in masters if master.protected}
        keys = {version: key for version, key in self._keys.items() if version in usable}
        with suppress(StrongroomError):
            keys |= self._recover([master for master in masters if master.version not in keys])
        with self._changing:
            self._masters, self._keys = masters, keys

    def _lease(self, since: float) -> None:
        if self._expiry:
            self._expiry.cancel()
        self._expiry, self._until = None, math.inf
        if any(master.protected and master.custody not in _UNLEASED for master in self._masters):
            self._until = since + self.custodies.settings.lease_seconds
            left = self._until - time.monotonic()
            self._expiry = asyncio.get_running_loop().call_later(left, self._lapse)

    def _lapse(self) -> None:
        self._keys = {}
        self.lapses.put_nowait(True)

    def _held(self) -> dict[int, bytes]:
        with self._changing:
            if not (keys := self._keys) or not self.available:
                raise StrongroomError(Code.CUSTODY_UNAVAILABLE, LAPSED)
            return keys

    def _recover(self, masters: Sequence[Master]) -> dict[int, bytes]:
        keys = {}
        for master in masters:
            if master.protected:
                protected = Protected(master.custody_key, master.protected)
                keys[master.version] = self.custodies[master.custody].recover(protected)
        for version, key in keys.items():
            purpose = f"strongroom journal key {version}".encode()
            self._journal_keys[version] = HKDF(SHA256(), KEY_SIZE, None, purpose).derive(key)
        return keys


def stored_masters(connection: Connection) -> list[Master]:
    """Oldest first, and not yet checked."""
    query = select(tables.master_keys).order_by(tables.master_keys.c.version)
    masters = [Master(*row) for row in connection.execute(query)]
    if not any(master.protected for master in masters):
        message = "The broker's database has no master key."
        raise StrongroomError(Code.DATA_CORRUPT, message, "Restore it from a backup.")
    return masters


def checked_masters(authority: Authority, connection: Connection) -> list[Master]:
    """Or whoever added a row could have values wrapped under a key that they know."""
    if pin(masters := stored_masters(connection)) != authority.get(MasterKeys):
        raise lost("its master keys")
    return masters


def pin(masters: Sequence[Master]) -> MasterKeys:
    facts = [
        (master.version, master.custody, master.custody_key, master.protected) for master in masters
    ]
    return MasterKeys(hashlib.sha256(msgspec.msgpack.encode(facts)).hexdigest())


def _stage(masters: Sequence[Master]) -> tuple[int, int]:
    """It only ever goes up: as a key is added, and as the one before is erased."""
    return masters[-1].version, min(master.version for master in masters if master.protected)


def new_master(custodies: Custodies, after: Master | None) -> Master:
    """A new master key, which custody has shown that it will give back."""
    name, master = custodies.chosen, os.urandom(32)
    instead_of = after.custody_key if after and after.custody == name else ""
    protected = custodies[name].protect(master, instead_of)
    if custodies[name].recover(protected) != master:
        raise unavailable(
            f"The {name} custody gave back another key.", "Check [custody] in broker.toml."
        )
    version = after.version + 1 if after else 1
    return Master(version, name, protected.key, protected.ciphertext, clock.now())


def _header(keys: dict[int, bytes], data_key: bytes) -> bytes:
    return _HEADER.pack(FORMAT, newest := max(keys), aes_key_wrap(keys[newest], data_key))


def _data_key(keys: dict[int, bytes], wrapped: bytes) -> bytes:
    form, version, data_key = _HEADER.unpack_from(wrapped)
    if form != FORMAT:
        raise InvalidUnwrap
    return aes_key_unwrap(keys[version], data_key)


def first_keyring(custodies: Custodies, connection: Connection) -> Keyring:
    first = new_master(custodies, None)
    connection.execute(tables.master_keys.insert(), asdict(first))
    return Keyring(custodies, [first])

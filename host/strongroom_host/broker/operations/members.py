"""Which brokers are serving. Each counts up in a row of its own, and watches the others' rows.

One is dropped when its count stands still while another's goes up. So no clocks are compared, and
an outage of the database drops nobody. Dropping one that is alive costs its runs but is safe, as a
run that has ended gets no key, makes no call and gives no result.
"""

import hashlib
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter

from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from sqlalchemy import select

from strongroom_attestation.log.authority import Authority
from strongroom_host.broker.core.records.installation import ClusterMember
from strongroom_host.broker.core.transaction import BROKER
from strongroom_host.broker.store import tables
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_host.broker.store.store import Store
from strongroom_proto.errors import StrongroomError
from strongroom_proto.pem import new_key

log = logging.getLogger("strongroom.cluster")

BEAT_SECONDS = 1
_DOUBTED, _DROPPED = 3, 8  # after missing so many beats


@dataclass
class Peer:
    id: str
    address: str
    room: int | None = None
    workers: bytes = b""
    pools: bytes = b""
    beats: int = 0
    missed: int = 0


class Members:
    """A broker that is not in a cluster has no row and no peers, and always leads."""

    def __init__(self, store: Store, address: str) -> None:
        self._store, self._address, self.key = store, address, new_key()
        self._others: dict[str, Peer] = {}
        self._oldest, self._heard, self._beats = False, 0.0, 0

    @property
    def leads(self) -> bool:
        """For chores that one broker is enough for. Two may overlap for a moment."""
        return not self._store.bucket or (self._oldest and self._in_touch)

    @property
    def peers(self) -> list[Peer]:
        heard = self._others.values() if self._in_touch else ()
        return [member for member in heard if member.missed < _DOUBTED]

    @property
    def _in_touch(self) -> bool:
        return time.monotonic() - self._heard < _DOUBTED * BEAT_SECONDS

    async def beat(self, room: int | None, workers: bytes, pools: bytes) -> None:
        self._beats += 1
        row = {"beats": self._beats, "room": room, "workers": workers, "pools": pools}
        # What it knew before it lost touch may be as old as the outage.
        known = self._others if self._in_touch else {}
        silent = {peer.id: peer.beats for peer in known.values() if peer.missed + 1 >= _DROPPED}
        rows = await self._store.transact(BROKER, self._beat, row, silent)
        self._heard, self._oldest = time.monotonic(), rows[0].id == self._store.process.id
        self._others = {peer.id: peer for peer in rows if peer.id != self._store.process.id}
        for peer in known.values():
            if peer.id in self._others and self._others[peer.id].beats == peer.beats:
                peer.missed += 1
                self._others[peer.id] = peer  # with what forwarding has learnt of its room

    async def leave(self) -> None:
        with suppress(StrongroomError):  # the others will drop it
            if self._store.bucket:
                await self._store.transact(BROKER, _drop, self._store.process.id)

    def _beat(
        self, tx: StoreTransaction, row: Mapping[str, object], silent: Mapping[str, int]
    ) -> list[Peer]:
        """Gives every broker, oldest first."""
        own, table = tx.process.id, tables.brokers
        if not tx.find(ClusterMember, own):
            if self._heard:
                log.warning("This broker was taken for dead, and its runs ended. It is back.")
            key = key_id(self.key.public_key())
            tx.put(ClusterMember(own, tx.next_number("broker"), self._address, key))
        if not tx.execute(table.update().filter_by(id=own).values(row)).rowcount:
            tx.execute(table.insert().values(id=own, **row))
        beats, found = {beat.id: beat for beat in tx.connection.execute(select(table))}, []
        for member in sorted(tx.every(ClusterMember), key=attrgetter("seq")):
            peer = Peer(member.id, member.address)
            if beat := beats.get(member.id):
                peer = Peer(peer.id, peer.address, beat.room, beat.workers, beat.pools, beat.beats)
            if silent.get(member.id) == peer.beats:
                log.warning("The broker at %s has gone silent. Its runs are ended.", member.address)
                _drop(tx, member.id)
            else:
                found.append(peer)
        return found


def key_id(key: CertificatePublicKeyTypes) -> str:
    encoded = key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(encoded).hexdigest()


def is_a_broker(authority: Authority, key: CertificatePublicKeyTypes) -> bool:
    return bool(authority.count(ClusterMember, public_key=key_id(key)))


def _drop(tx: StoreTransaction, member_id: str) -> None:
    tx.drop(tx.find(ClusterMember, member_id))
    tx.execute(tables.brokers.delete().filter_by(id=member_id))

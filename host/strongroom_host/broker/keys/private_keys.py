"""The only way to open what is stored wrapped. A function that is not given `Keys` cannot."""

import hmac
from base64 import b64decode
from collections.abc import Callable
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ed25519, rsa
from cryptography.hazmat.primitives.serialization import load_der_private_key

from strongroom_attestation.log.checkpoint import LogKey
from strongroom_attestation.log.succession import verified_history
from strongroom_attestation.simulation.vendor import Signer
from strongroom_host.broker.core.records import Place
from strongroom_host.broker.core.records.catalog import Segment
from strongroom_host.broker.core.records.installation import JournalKeys, PrivateKey, Writer
from strongroom_host.broker.core.transaction import BROKER, Process, Transaction, lost, new_id
from strongroom_host.broker.keys.ca import CertificateAuthority
from strongroom_host.broker.keys.keyring import (
    Keyring,
    Master,
    checked_masters,
    pin,
    stored_masters,
)
from strongroom_host.broker.keys.signing_keys import CA, LOG, TOKEN, SigningKeys
from strongroom_host.broker.store.batch import Batch, StoreTransaction
from strongroom_host.broker.store.database import Database, Link, Rows
from strongroom_host.broker.store.journal import START, Journal
from strongroom_host.broker.store.rows import locate, place_of_a_segment
from strongroom_host.broker.store.store import Store
from strongroom_host.broker.trust.simulation import Simulation

_SEGMENTS = (
    'SELECT version, path, part, blob, "offset", size, wrapped_secrets FROM segments '
    "WHERE dataset_id = ? AND version BETWEEN ? AND ?"
)


class Keys:
    def __init__(self, tx: StoreTransaction, keyring: Keyring) -> None:
        self.keyring = keyring
        checked_masters(tx, tx.connection)
        self.channel_key: ed25519.Ed25519PrivateKey = self._private_key(tx, "channel")
        self.broker_key = self.channel_key.public_key().public_bytes_raw()
        self.image_key: rsa.RSAPrivateKey = self._private_key(tx, "image")
        self._commitment_key = self.open(tx, tx.get(PrivateKey, "commitment").place)
        self.simulation: Simulation | None = None
        if root := tx.find(PrivateKey, "simulated root"):
            signer = Signer(self._private_key(tx, root.id), _certificate(root))
            self.simulation = Simulation(signer, self._private_key(tx, "simulated ca"))
        self._last = _rotating(tx), self._load(tx)
        self.committed = self._last[1]  # for what has no transaction

    def commit(self, data: bytes) -> str:
        """Lets the broker recognise a value again without keeping it."""
        return hmac.digest(self._commitment_key, data, "sha256").hex()

    def signing(self, tx: StoreTransaction) -> SigningKeys:
        """Even if another process rotated one a moment ago."""
        known, keys = self._last
        if (now := _rotating(tx)) != known:
            self._last = now, (keys := self._load(tx))
        return keys

    async def refresh(self, store: Store) -> None:
        self.committed = await store.consult(BROKER, self.signing)

    def open(self, tx: StoreTransaction, place: Place) -> bytes:
        if (value := self.find(tx, place)) is None:
            raise lost(f"a stored {place[0]}")
        return value

    def find(self, tx: StoreTransaction, place: Place) -> bytes | None:
        table, *row = locate(place)
        found = tx.rows(f"SELECT wrapped FROM {table} WHERE owner = ? AND name = ?", *row)  # noqa: S608
        return self.keyring.unwrap(found[0][0], *place) if found else None

    def segments(
        self, tx: StoreTransaction, dataset_id: str, first: int, last: int
    ) -> list[Segment]:
        return stored_segments(tx.rows, self.keyring, dataset_id, first, last)

    def _private_key(self, tx: StoreTransaction, name: str) -> Any:
        # Unwrapping has authenticated it, and checking an RSA key takes a third of a second.
        der = self.open(tx, tx.get(PrivateKey, name).place)
        return load_der_private_key(der, None, unsafe_skip_rsa_key_validation=True)

    def _load(self, tx: StoreTransaction) -> SigningKeys:
        past, origin = {key.id: key.past for key in _rotating(tx)}, tx.constants.origin
        signer = self._private_key(tx, LOG)
        history = verified_history(
            origin, b"".join(b64decode(rotation.proof) for rotation in past[LOG])
        )
        return SigningKeys(
            signer,
            LogKey(origin, signer.public_key().public_bytes_raw(), history),
            CertificateAuthority(self._private_key(tx, CA), _certificate(tx.get(PrivateKey, CA))),
            self._private_key(tx, TOKEN),
            past,
        )


def open_journal(database: Database, keyring: Keyring) -> Journal:
    def stored() -> list[Master]:
        with database.begin(write=False) as link:
            return stored_masters(link.connection)

    return Journal(lambda version: keyring.journal_key(version, stored))


def first_batch(link: Link, keyring: Keyring, process: Process) -> Batch:
    """Begins the journal of a database that has none."""
    newest = (masters := stored_masters(link.connection))[-1].version
    batch = Batch(link, Journal(keyring.journal_key), keyring, process, START, new_id("writer"))
    batch.run(BROKER, lambda tx: tx.put(JournalKeys(newest, newest)))
    batch.run(BROKER, lambda tx: tx.put(pin(masters)))
    batch.run(BROKER, lambda tx: tx.put(Writer(batch.writer, 1)))  # to recall what it has spilled
    return batch


def _rotating(tx: Transaction) -> list[PrivateKey]:
    return [tx.get(PrivateKey, name) for name in (LOG, CA, TOKEN)]


def _certificate(key: PrivateKey) -> x509.Certificate:
    return x509.load_pem_x509_certificate(key.certificate.encode())


def stored_segments(
    read: Callable[..., Rows], keyring: Keyring, dataset_id: str, first: int, last: int
) -> list[Segment]:
    """Those that these versions added.

    Their keys are genuine, but only a digest shows that they are the right ones, and all there.
    """
    rows, found = read(_SEGMENTS, dataset_id, first, last), []
    for version, path, part, blob, offset, size, wrapped in rows:
        if not first <= version <= last:
            raise lost("the keys of a dataset's files")
        place = place_of_a_segment(dataset_id, version, path, part, size)
        secrets = keyring.unwrap(wrapped, *place)
        chosen = secrets[64:].decode()  # by an agent, so the table has only an alias
        facts = blob, offset, size, secrets[:64], version, part
        found.append(Segment(chosen or path, *facts, alias=path if chosen else ""))
    return found

"""The keys that rotate."""

from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric import ec, ed25519

from strongroom_attestation.log.checkpoint import LogKey
from strongroom_host.broker.core.records.installation import PrivateKey, Rotation
from strongroom_host.broker.core.transaction import Transaction, new_id
from strongroom_host.broker.keys.ca import CertificateAuthority

LOG, CA, TOKEN = "log", "ca", "token"
MAX_CROSS_SIGNED = 8  # in the server's chain, which every handshake carries


@dataclass(frozen=True)
class SigningKeys:
    log_signer: ed25519.Ed25519PrivateKey
    log_key: LogKey
    authority: CertificateAuthority
    token_key: ec.EllipticCurvePrivateKey
    past: dict[str, tuple[Rotation, ...]]  # each one's rotations, oldest first

    @property
    def unretired(self) -> list[str]:
        """The certificates of earlier CAs whose clients are still let in."""
        return [rotation.old for rotation in self.past[CA] if not rotation.retired]

    @property
    def cross_signed(self) -> list[str]:
        """What leads a client from this CA back to the one that it pinned."""
        return [rotation.proof for rotation in self.past[CA][::-1][:MAX_CROSS_SIGNED]]


def keep_private_key(
    tx: Transaction, name: str, key: bytes, certificate: str = "", past: tuple[Rotation, ...] = ()
) -> None:
    """In place of any that had the name."""
    if old := tx.find(PrivateKey, name):
        tx.discard(old.place)
    tx.keep(tx.put(PrivateKey(name, new_id("value"), certificate, past)).place, key)

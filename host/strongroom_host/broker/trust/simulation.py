"""The vendor that a simulated broker plays, under the one root that it trusts."""

import hashlib
import json
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import cast

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from strongroom_attestation.dcap import pki
from strongroom_attestation.dcap.collateral import Piece
from strongroom_attestation.simulation.processor import Processor
from strongroom_attestation.simulation.vendor import Signer, Vendor
from strongroom_host.broker import clock
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.pem import key_pem, new_key, pem

RENEWAL = timedelta(days=1)  # long before anything simulated expires


@dataclass(frozen=True)
class Simulation:
    root: Signer
    ca_key: ec.EllipticCurvePrivateKey

    @classmethod
    def create(cls) -> "Simulation":
        return cls(Signer.issue(pki.ROOT_CA, None, clock.now()), new_key())

    @classmethod
    def read(cls, text: bytes) -> "Simulation":
        certificate, *keys = (part.encode() for part in json.loads(text))
        root_key, ca_key = (
            cast(ec.EllipticCurvePrivateKey, load_pem_private_key(key, None)) for key in keys
        )
        return cls(Signer(root_key, x509.load_pem_x509_certificate(certificate)), ca_key)

    def write(self) -> bytes:
        parts = pem(self.root.certificate), key_pem(self.root.key), key_pem(self.ca_key)
        return json.dumps(parts).encode()

    @property
    def fingerprint(self) -> bytes:
        return self.root.certificate.fingerprint(hashes.SHA256())

    def vendor(self, now: datetime) -> Vendor:
        return Vendor.under(self.root, self.ca_key, now)

    def processor(self, worker_id: str, now: datetime) -> Processor:
        """Each worker is one machine, for good."""
        return self.vendor(now).processor(hashlib.sha256(worker_id.encode()).digest()[:16], now)

    async def fetch(self, name: str) -> Piece:
        """In place of Intel's service."""
        now = clock.now()
        for piece in self.vendor(now).collateral(now).pieces():
            if piece.name == name:
                return piece
        raise StrongroomError(Code.COLLATERAL_UNAVAILABLE, "The simulation has no such platform.")

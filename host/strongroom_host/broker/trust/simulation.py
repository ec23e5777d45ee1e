"""The vendor that a simulated broker plays, under the one root that it trusts."""

import hashlib
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography.hazmat.primitives.asymmetric import ec

from strongroom_attestation.dcap.collateral import Piece
from strongroom_attestation.simulation.processor import Processor
from strongroom_attestation.simulation.vendor import Signer, Vendor
from strongroom_proto.errors import Code, StrongroomError

RENEWAL = timedelta(days=1)  # long before anything simulated expires


@dataclass(frozen=True)
class Simulation:
    root: Signer
    ca_key: ec.EllipticCurvePrivateKey

    def vendor(self, now: datetime) -> Vendor:
        return Vendor.under(self.root, self.ca_key, now)

    def processor(self, worker_id: str, now: datetime) -> Processor:
        """Each worker is one machine, for good."""
        return self.vendor(now).processor(hashlib.sha256(worker_id.encode()).digest()[:16], now)

    async def fetch(self, name: str) -> Piece:
        """In place of Intel's service."""
        now = datetime.now(UTC)
        for piece in self.vendor(now).collateral(now).pieces():
            if piece.name == name:
                return piece
        raise StrongroomError(Code.COLLATERAL_UNAVAILABLE, "The simulation has no such platform.")

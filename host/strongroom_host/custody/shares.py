"""Custody by a sealed broker's stewards. The broker keeps their shares only in enclave memory."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from strongroom_attestation.sealing.council import Council
from strongroom_host.custody.interface import Protected


@dataclass(frozen=True)
class Shares:
    council: Council
    given: Mapping[str, bytes] = field(repr=False)  # by steward; filled as they connect

    def protect(self, master: bytes, instead_of: str) -> Protected:
        name = f"{self.council.threshold} of {', '.join(self.council.names)}"
        return Protected(name, self.council.wrap(master, dict(self.given)))

    def recover(self, protected: Protected) -> bytes:
        return self.council.unwrap(protected.ciphertext, dict(self.given))

    def discard(self, before: str) -> None:
        """Does nothing, because shares are never replaced."""

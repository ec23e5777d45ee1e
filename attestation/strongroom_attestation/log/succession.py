"""One log key hands over to the next, at one size of the tree. Both sign that, as DSSE."""

import struct
from base64 import b64encode
from collections.abc import Iterable
from dataclasses import astuple, dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from strongroom_attestation import dsse
from strongroom_wire.statement import canonical, pae

PAYLOAD_TYPE = "application/vnd.strongroom.succession.v1+json"
MAX_SUCCESSIONS = 256  # so that they fit in a note

_PACKED = struct.Struct(">32s32sQ32s64s64s")


@dataclass(frozen=True)
class Succession:
    old: bytes
    new: bytes
    size: int  # of the last tree that the old key may vouch for
    root: bytes
    by_old: bytes = b""
    by_new: bytes = b""

    @classmethod
    def sign(
        cls, origin: str, old: Ed25519PrivateKey, new: Ed25519PrivateKey, size: int, root: bytes
    ) -> "Succession":
        old_key, new_key = (key.public_key().public_bytes_raw() for key in (old, new))
        handover = cls(old_key, new_key, size, root)
        signed = pae(handover.payload(origin), PAYLOAD_TYPE)
        return replace(handover, by_old=old.sign(signed), by_new=new.sign(signed))

    def payload(self, origin: str) -> bytes:
        keys = {"old_key": self.old.hex(), "new_key": self.new.hex()}
        return canonical({"origin": origin, "size": self.size, "root": self.root.hex(), **keys})

    def envelope(self, origin: str) -> dict[str, Any]:
        signatures = [
            {"keyid": key.hex(), "sig": b64encode(signature).decode()}
            for key, signature in ((self.old, self.by_old), (self.new, self.by_new))
        ]
        return dsse.envelope(PAYLOAD_TYPE, self.payload(origin), *signatures)


def pack(history: Iterable[Succession]) -> bytes:
    return b"".join(_PACKED.pack(*astuple(handover)) for handover in history)


@lru_cache(32)
def verified_history(origin: str, packed: bytes) -> tuple[Succession, ...]:
    """An unbroken line of keys. It says nothing of whose the first is. Raises ValueError."""
    if len(packed) % _PACKED.size or len(packed) > MAX_SUCCESSIONS * _PACKED.size:
        raise ValueError("not a list of successions")
    history = tuple(Succession(*values) for values in _PACKED.iter_unpack(packed))
    if any(a.new != b.old or a.size >= b.size for a, b in pairwise(history)):
        raise ValueError("the successions do not follow each other")
    for handover in history:
        signed = pae(handover.payload(origin), PAYLOAD_TYPE)
        try:
            Ed25519PublicKey.from_public_bytes(handover.old).verify(handover.by_old, signed)
            Ed25519PublicKey.from_public_bytes(handover.new).verify(handover.by_new, signed)
        except InvalidSignature:
            raise ValueError("a succession is not signed by both its keys") from None
    return history

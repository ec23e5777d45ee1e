"""Cosignatures, as in c2sp.org/tlog-cosignature.

They are of the Ed25519 kind. The log's own key is no stronger, and people pass a steward's key
around on a command line, where an ML-DSA key would take 1,750 characters.
"""

import hashlib
import re
from base64 import b64decode, b64encode
from dataclasses import dataclass
from datetime import UTC, datetime

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from strongroom_attestation.log.checkpoint import Checkpoint
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.limits import check_name

_TYPE = b"\4"
_KEY = re.compile(r"(?P<name>[^+]+)\+[0-9a-f]{8}\+(?P<key>[A-Za-z0-9+/]{44})")


@dataclass(frozen=True)
class StewardKey:
    name: str
    public: bytes

    @classmethod
    def parse(cls, text: str) -> "StewardKey":
        """From a verifier key, as in c2sp.org/signed-note."""
        if match := _KEY.fullmatch(text.strip()):
            key = cls(check_name(match["name"], "steward"), b64decode(match["key"])[1:])
            if str(key) == match[0]:
                return key
        message = f"{quoted(text)} is not a steward's key."
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            message,
            "Copy the whole key that `strongroom steward init` printed.",
        )

    def __str__(self) -> str:
        return f"{self.name}+{self.id.hex()}+{b64encode(_TYPE + self.public).decode()}"

    @property
    def id(self) -> bytes:
        return hashlib.sha256(f"{self.name}\n".encode() + _TYPE + self.public).digest()[:4]

    def cosign(self, private: Ed25519PrivateKey, checkpoint: Checkpoint, time: datetime) -> str:
        """A signature line, which could be added to the checkpoint's note."""
        seconds = int(time.timestamp())
        return self._line(seconds, private.sign(_message(checkpoint, seconds)))

    def verify(self, cosignature: str, checkpoint: Checkpoint) -> datetime:
        """Gives the time at which this steward said that it knew of no later checkpoint."""
        try:
            decoded = b64decode(cosignature.rpartition(" ")[2])
            seconds, signature = int.from_bytes(decoded[4:12]), decoded[12:]
            if cosignature != self._line(seconds, signature):
                raise InvalidSignature
            verifier = Ed25519PublicKey.from_public_bytes(self.public)
            verifier.verify(signature, _message(checkpoint, seconds))
            return datetime.fromtimestamp(seconds, UTC)
        except (InvalidSignature, ValueError, OverflowError, OSError):
            message = f"That is not a cosignature of the checkpoint by {self.name}."
            raise StrongroomError(Code.PROOF_INVALID, message) from None

    def _line(self, seconds: int, signature: bytes) -> str:
        encoded = b64encode(self.id + seconds.to_bytes(8) + signature).decode()
        return f"\N{EM DASH} {self.name} {encoded}\n"


def _message(checkpoint: Checkpoint, seconds: int) -> bytes:
    body = checkpoint.note.partition("\n\n")[0]
    return f"cosignature/v1\ntime {seconds}\n{body}\n".encode()

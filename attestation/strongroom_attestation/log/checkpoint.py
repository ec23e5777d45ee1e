"""Checkpoints, as in c2sp.org/tlog-checkpoint, in notes that are signed with Ed25519.

After a rotation, each note carries the successions from the log's first key to its signer, in a
second signature line that other verifiers pass over. So any key of the log opens any note:

1. What is pinned and what the note carries begin with one key, and one history extends the other.
2. The signer is a key of the longer history.
3. A key that was succeeded vouches for no larger tree than the one that it handed over.
"""

import hashlib
import re
from base64 import b64decode, b64encode
from dataclasses import dataclass, replace

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from strongroom_attestation.log.succession import Succession, pack, verified_history
from strongroom_proto.errors import Code, StrongroomError

MAX_NOTE = 128 << 10

_ED25519, _SUCCESSIONS = b"\1", b"\xffstrongroom-successions-v1"  # signature types
_DASH = "\N{EM DASH}"
_NOTE = re.compile(
    r"(?P<body>(?P<origin>[!-~]+)\n(?P<size>0|[1-9][0-9]{0,17})\n(?P<root>[A-Za-z0-9+/]{43}=)\n)\n"
    rf"(?P<signatures>(?:{_DASH} [^\s+]+ [A-Za-z0-9+/=]+\n)+)"
)


@dataclass(frozen=True)
class Checkpoint:
    """Made by `LogKey.open`, once the signature is verified."""

    size: int
    root: bytes
    note: str  # with no signature but the log's
    signer: "LogKey"


@dataclass(frozen=True)
class LogKey:
    origin: str  # which is also the key's name
    public: bytes
    history: tuple[Succession, ...] = ()  # from the log's first key to this one

    @classmethod
    def parse(cls, text: str, successions: bytes = b"") -> "LogKey":
        """Raises ValueError."""
        origin, _, encoded = text.split("+", 2)
        key = cls(origin, b64decode(encoded)[1:], verified_history(origin, successions))
        if str(key) != text or len(key.public) != 32:
            raise ValueError("not an Ed25519 verifier key")
        if key.history and key.history[-1].new != key.public:
            raise ValueError("the successions lead to another key")
        return key

    def __str__(self) -> str:
        return f"{self.origin}+{self.id.hex()}+{b64encode(_ED25519 + self.public).decode()}"

    @property
    def id(self) -> bytes:
        return self._id(_ED25519 + self.public)

    @property
    def successions(self) -> bytes:
        return pack(self.history)

    @property
    def line(self) -> list["LogKey"]:
        """Each key of the log, from the first to this one."""
        history = self.history
        earlier = [LogKey(self.origin, step.old, history[:n]) for n, step in enumerate(history)]
        return [*earlier, self]

    def later(self, other: "LogKey") -> "LogKey":
        """Of two keys of one log."""
        early, late = sorted((self, other), key=lambda key: len(key.history))
        if late.line[len(early.history)] != early:
            raise StrongroomError(
                Code.PROOF_INVALID,
                f"The log key {other.id.hex()} is not the trusted key {self.id.hex()}, nor an "
                "earlier or later key of the same log.",
            )
        return late

    def sign(self, private: Ed25519PrivateKey, size: int, root: bytes) -> str:
        body = f"{self.origin}\n{size}\n{b64encode(root).decode()}\n"
        return self._note(body, private.sign(body.encode()))

    def open(self, note: str) -> Checkpoint:
        """Signatures by other keys, such as a witness's, are passed over."""
        if len(note) > MAX_NOTE or not (match := _NOTE.fullmatch(note)):
            raise _refused("it is not in the format of a checkpoint")
        lines = map(str.split, match["signatures"].splitlines())
        size, root, body = int(match["size"]), b64decode(match["root"]), match["body"]
        try:
            own = [
                b64decode(signature)
                for _, name, signature in lines
                if name == match["origin"] == self.origin
            ]
            signatures, latest = {signature[:4]: signature[4:] for signature in own}, self
            if history := verified_history(self.origin, signatures.get(self._history_id(), b"")):
                latest = self.later(replace(self, public=history[-1].new, history=history))
            signer = next((key for key in latest.line[::-1] if key.id in signatures), None)
            if not signer:
                raise _refused(f"it is not signed by the log {self.origin}")
            signature = signatures[signer.id]
            Ed25519PublicKey.from_public_bytes(signer.public).verify(signature, body.encode())
        except (InvalidSignature, ValueError):
            raise _refused("its signature is wrong") from None
        for end in latest.history[len(signer.history) :][:1]:
            if size > end.size or (size == end.size and root != end.root):
                raise _refused(
                    f"its key was retired when the log had {end.size} entries, and cannot vouch "
                    "for this tree"
                )
        return Checkpoint(size, root, signer._note(body, signature), signer)

    def _id(self, key: bytes) -> bytes:
        return hashlib.sha256(f"{self.origin}\n".encode() + key).digest()[:4]

    def _history_id(self) -> bytes:
        return self._id(_SUCCESSIONS + (self.history[0].old if self.history else self.public))

    def _note(self, body: str, signature: bytes) -> str:
        signed = [self.id + signature]
        signed += [self._history_id() + self.successions] if self.history else []
        lines = (f"{_DASH} {self.origin} {b64encode(signature).decode()}\n" for signature in signed)
        return f"{body}\n{''.join(lines)}"


def _refused(problem: str) -> StrongroomError:
    return StrongroomError(Code.PROOF_INVALID, f"The checkpoint is refused: {problem}.")

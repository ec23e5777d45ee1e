"""Identities and recipients, and how each kind wraps a file key."""

import os
from dataclasses import dataclass, field
from functools import cached_property

import bech32
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

from strongroom_wire import hybrid
from strongroom_wire.age import AgeError, HeaderError
from strongroom_wire.age.header import Stanza, decode, encode
from strongroom_wire.age.payload import hkdf

_SUITE = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)
_HYBRID, _HYBRID_INFO = b"mlkem768x25519", b"age-encryption.org/mlkem768x25519"
_X25519, _X25519_INFO = b"X25519", b"age-encryption.org/v1/X25519"
_HYBRID_SHARE_SIZE = 1120
_WRAPPED_SIZE = 32
_ZERO_NONCE = bytes(12)


@dataclass(frozen=True)
class Recipient:
    public_key: bytes
    post_quantum: bool

    @classmethod
    def parse(cls, text: str) -> "Recipient":
        prefix, key = _from_bech32(text)
        if (prefix, len(key)) not in (("age", 32), ("age1pq", hybrid.PUBLIC_KEY_SIZE)):
            raise AgeError("it is not an age1... or age1pq1... recipient")
        recipient = cls(key, prefix == "age1pq")
        try:
            recipient.wrap(bytes(16))  # finds low-order points and malformed ML-KEM keys
        except ValueError:
            raise AgeError("its public key is not usable") from None
        return recipient

    def encode(self) -> str:
        return _to_bech32("age1pq" if self.post_quantum else "age", self.public_key)

    def wrap(self, file_key: bytes) -> Stanza:
        if self.post_quantum:
            sealed = _SUITE.encrypt(file_key, hybrid.load_public_key(self.public_key), _HYBRID_INFO)
            return Stanza((_HYBRID, encode(sealed[:-_WRAPPED_SIZE])), sealed[-_WRAPPED_SIZE:])
        ephemeral = X25519PrivateKey.generate()
        share = ephemeral.public_key().public_bytes_raw()
        cipher = _x25519_cipher(ephemeral, self.public_key, share + self.public_key)
        return Stanza((_X25519, encode(share)), cipher.encrypt(_ZERO_NONCE, file_key, None))


@dataclass(frozen=True)
class Identity:
    seed: bytes = field(repr=False)
    post_quantum: bool

    @classmethod
    def generate(cls, *, post_quantum: bool = True) -> "Identity":
        return cls(os.urandom(32), post_quantum)

    @classmethod
    def parse(cls, text: str) -> "Identity":
        prefix, seed = _from_bech32(text)
        if prefix not in ("age-secret-key-", "age-secret-key-pq-") or len(seed) != 32:
            raise AgeError("it is not an AGE-SECRET-KEY-... identity")
        return cls(seed, prefix.endswith("pq-"))

    def encode(self) -> str:
        prefix = "age-secret-key-pq-" if self.post_quantum else "age-secret-key-"
        return _to_bech32(prefix, self.seed).upper()

    def recipient(self) -> Recipient:
        if self.post_quantum:
            return Recipient(hybrid.derive(self.seed)[1], True)
        public_key = X25519PrivateKey.from_private_bytes(self.seed).public_key()
        return Recipient(public_key.public_bytes_raw(), False)

    @cached_property
    def _hybrid_key(self) -> hpke.MLKEM768X25519PrivateKey:
        """Deriving it takes longer than opening a small file."""
        return hybrid.derive(self.seed)[0]

    def unwrap(self, stanza: Stanza) -> bytes | None:
        """The file key, or None if the stanza is for someone else."""
        name, size = (_HYBRID, _HYBRID_SHARE_SIZE) if self.post_quantum else (_X25519, 32)
        if stanza.arguments[0] != name:
            return None
        share = decode(stanza.arguments[1]) if len(stanza.arguments) == 2 else b""
        if len(share) != size or len(stanza.body) != _WRAPPED_SIZE:
            raise HeaderError("a recipient stanza is malformed")
        try:
            if self.post_quantum:
                # HPKE reports a low-order share as a wrong key; age wants it told apart.
                X25519PrivateKey.generate().exchange(X25519PublicKey.from_public_bytes(share[-32:]))
                return _SUITE.decrypt(share + stanza.body, self._hybrid_key, _HYBRID_INFO)
            private_key = X25519PrivateKey.from_private_bytes(self.seed)
            cipher = _x25519_cipher(private_key, share, share + self.recipient().public_key)
            return cipher.decrypt(_ZERO_NONCE, stanza.body, None)
        except InvalidTag:
            return None
        except ValueError:
            raise HeaderError("a recipient stanza has a low-order share") from None


def require_alike(*recipients: Recipient) -> None:
    """As age does: a file is only as safe as its weakest recipient."""
    if len({recipient.post_quantum for recipient in recipients}) > 1:
        raise AgeError("post-quantum and classic recipients cannot be mixed")


def _x25519_cipher(ours: X25519PrivateKey, theirs: bytes, salt: bytes) -> ChaCha20Poly1305:
    secret = ours.exchange(X25519PublicKey.from_public_bytes(theirs))
    return ChaCha20Poly1305(hkdf(secret, salt, _X25519_INFO))


def _to_bech32(prefix: str, data: bytes) -> str:
    return bech32.bech32_encode(prefix, bech32.convertbits(data, 8, 5) or [])


def _from_bech32(text: str) -> tuple[str, bytes]:
    prefix, groups = bech32.bech32_decode(text)
    return prefix or "", bytes(bech32.convertbits(groups or [], 5, 8, False) or [])

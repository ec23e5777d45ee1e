"""The payload: 64 KiB chunks, each bound to its position and to whether it is the last."""

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from strongroom_wire.age import PayloadError

CHUNK = 64 << 10
SEALED_CHUNK = CHUNK + 16
NONCE_SIZE = 16


def hkdf(secret: bytes, salt: bytes, info: bytes) -> bytes:
    return HKDF(hashes.SHA256(), 32, salt, info).derive(secret)


def chunk_count(size: int) -> int:
    """How many chunks hold `size` bytes of plaintext."""
    return max(1, -(-size // CHUNK))


class Payload:
    def __init__(self, file_key: bytes, nonce: bytes) -> None:
        self._cipher = ChaCha20Poly1305(hkdf(file_key, nonce, b"payload"))

    def seal(self, index: int, chunk: bytes, *, last: bool) -> bytes:
        return self._cipher.encrypt(_nonce(index, last), chunk, None)

    def open(self, index: int, sealed: bytes | memoryview, *, last: bool) -> bytes:
        try:
            return self._cipher.decrypt(_nonce(index, last), sealed, None)
        except InvalidTag:
            raise PayloadError("the contents are cut short or damaged") from None

    def open_into(self, index: int, sealed: memoryview, into: memoryview, *, last: bool) -> None:
        try:
            self._cipher.decrypt_into(_nonce(index, last), sealed, None, into)
        except (InvalidTag, ValueError):  # the second if its length is wrong
            raise PayloadError("the contents are cut short or damaged") from None


def _nonce(index: int, last: bool) -> bytes:
    return index.to_bytes(11) + bytes([last])

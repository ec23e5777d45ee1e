"""Master keys, in a file of their own. A copy of the database alone opens nothing."""

import hmac
import json
import os
import struct
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from strongroom_host.broker.store.database import Database
from strongroom_host.custody.settings import CustodySettings
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.private import write_private

FORMAT = 1
MASTER_KEYS = "master-keys.json"

_HEADER = struct.Struct(">BI32s")  # format, master key's version, salt
_NONCE = bytes(12)  # each value has a key of its own, so there is no limit on their number


class Keyring:
    def __init__(self, path: Path) -> None:
        try:
            stored = json.loads(path.read_bytes())
            self._keys = {int(n): bytes.fromhex(key) for n, key in stored["keys"].items()}
            self._current = max(self._keys)
        except (ValueError, KeyError, TypeError):
            message = f"{path} is damaged."
            raise StrongroomError(Code.STORAGE_FAILED, message, "Restore it.") from None

    @classmethod
    def open(cls, folder: Path, custody: CustodySettings, database: Database) -> "Keyring":
        return cls(folder / MASTER_KEYS)

    @staticmethod
    def create(path: Path) -> None:
        keys = {"format": FORMAT, "keys": {"1": os.urandom(32).hex()}}
        write_private(path, json.dumps(keys).encode())

    def wrap(self, secret: bytes, *place: object) -> bytes:
        """`place` says what this is and whose, so that it opens in no other row."""
        header = _HEADER.pack(FORMAT, self._current, os.urandom(32))
        return header + self._cipher(header).encrypt(_NONCE, secret, json.dumps(place).encode())

    def unwrap(self, wrapped: bytes, *place: object) -> bytes:
        header, sealed = wrapped[: _HEADER.size], wrapped[_HEADER.size :]
        try:
            return self._cipher(header).decrypt(_NONCE, sealed, json.dumps(place).encode())
        except (InvalidTag, KeyError, struct.error):
            raise StrongroomError(
                Code.DATA_CORRUPT,
                f"A stored {place[0]} does not open under the broker's master keys.",
                "Restore the database and the master keys from the same backup.",
            ) from None

    def _cipher(self, header: bytes) -> AESGCM:
        _, version, _ = _HEADER.unpack(header)
        return AESGCM(hmac.digest(self._keys[version], header, "sha256"))

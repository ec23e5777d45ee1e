"""Custody in a file beside the database. A copy of the database alone opens nothing."""

import json
import os
import threading
from pathlib import Path

from cryptography.hazmat.primitives.keywrap import InvalidUnwrap, aes_key_unwrap, aes_key_wrap

from strongroom_host.blobs import sync
from strongroom_host.custody.interface import Protected, unavailable
from strongroom_proto.private import write_private

NAME = "master-keys.json"
FORMAT = 1

_RESTORE = "Restore the database and the master keys from the same backup."


class KeyFile:
    def __init__(self, folder: Path) -> None:
        self._path, self._changing = folder / NAME, threading.Lock()

    def protect(self, master: bytes, instead_of: str) -> Protected:
        with self._changing:
            keys = self._read() if instead_of or self._path.exists() else {}
            keys[number := max(keys, default=0) + 1] = os.urandom(32)
            self._write(keys)
        return Protected(str(number), aes_key_wrap(keys[number], master))

    def recover(self, protected: Protected) -> bytes:
        try:
            return aes_key_unwrap(self._read()[int(protected.key)], protected.ciphertext)
        except (InvalidUnwrap, KeyError, ValueError):
            message = (
                f"The database's master key cannot be decrypted with key {protected.key} of "
                f"{self._path}."
            )
            raise unavailable(message, _RESTORE) from None

    def discard(self, before: str) -> None:
        """With them go the keys of rotations that failed before the database named them."""
        with self._changing:
            if self._path.exists():
                keys = self._read() if before else {}
                self._write({number: key for number, key in keys.items() if number >= int(before)})

    def _read(self) -> dict[int, bytes]:
        try:
            stored = json.loads(self._path.read_bytes())
            if stored["format"] != FORMAT:
                message = f"{self._path} was written by a newer Strongroom."
                raise unavailable(message, "Upgrade Strongroom.")
            return {int(number): bytes.fromhex(key) for number, key in stored["keys"].items()}
        except OSError as error:
            raise unavailable(f"{self._path} cannot be read: {error.strerror}.", _RESTORE) from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise unavailable(f"{self._path} is damaged.", _RESTORE) from None

    def _write(self, keys: dict[int, bytes]) -> None:
        document = {"format": FORMAT, "keys": {number: key.hex() for number, key in keys.items()}}
        try:
            if keys:
                write_private(self._path, json.dumps(document).encode())
            else:
                self._path.resolve().unlink()
            sync(self._path.resolve().parent)  # the rename must last before the database says so
        except OSError as error:
            message = f"{self._path} cannot be written: {error.strerror}."
            raise unavailable(message, "Check free space and permissions.") from None

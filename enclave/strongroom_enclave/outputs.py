"""Sends an agent's output files as they are written, and hashes them for the signed statement."""

import io
import threading
from typing import Any

from cryptography.hazmat.primitives import hashes

from strongroom_enclave.link import Link
from strongroom_wire.channel import MAX_WRITE, Message


class Outputs:
    def __init__(self, link: Link) -> None:
        self._link, self._lock = link, threading.RLock()
        self._digests: dict[tuple[str, str], hashes.Hash] = {}
        self._closed = False

    def create(self, name: str, path: str) -> io.RawIOBase:
        with self._lock:
            self._digests[name, path] = hashes.Hash(hashes.SHA256())
            self.send(name, path, b"")
        return _Writer(self, name, path)

    def send(self, name: str, path: str, data: bytes) -> None:
        with self._lock:
            if self._closed:
                raise ValueError(
                    "An output was written after the main function of its run had returned."
                )
            self._digests[name, path].update(data)
            self._link.send(Message({"type": "write", "output": name, "path": path}, data))

    def close(self) -> dict[str, dict[str, str]]:
        record: dict[str, dict[str, str]] = {}
        with self._lock:
            self._closed = True
            for (name, path), digest in self._digests.items():
                record.setdefault(name, {})[path] = digest.finalize().hex()
        return record


class _Writer(io.RawIOBase):
    def __init__(self, outputs: Outputs, *file: str) -> None:
        self._outputs, self._file, self._position = outputs, file, 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, data: Any) -> int:
        name, path = self._file
        self._outputs.send(name, path, piece := bytes(memoryview(data)[:MAX_WRITE]))
        self._position += len(piece)
        return len(piece)

"""Sends the pieces that an agent emits at once, and records them for the signed statement."""

import threading

from strongroom_enclave.link import Link
from strongroom_enclave.results import ResultError
from strongroom_wire import pieces
from strongroom_wire.channel import MAX_RESULT, Message


class Emitter:
    def __init__(self, link: Link, is_wanted: bool) -> None:
        """If `is_wanted` is false, the broker asked for no pieces, and they are dropped here."""
        self._link, self._is_wanted, self._lock = link, is_wanted, threading.RLock()
        self._record: list[bytes] = []
        self._size, self._closed = 0, False

    def send(self, status: str, data: bytes) -> None:
        with self._lock:
            if self._closed:
                raise ValueError(
                    "ctx.emit was called after the main function of its run had returned."
                )
            if not self._is_wanted:
                return
            size = self._size + len(piece := pieces.frame(status, data))
            if size > MAX_RESULT or len(self._record) >= pieces.MAX_PIECES:
                limit = f"{pieces.MAX_PIECES} pieces, and {MAX_RESULT} bytes of them"
                raise ResultError(f"a run can emit up to {limit}")
            self._size = size
            self._record.append(piece)
            self._link.send(Message({"type": "piece", "format": status}, data))

    def close(self) -> list[bytes]:
        with self._lock:
            self._closed = True
        return self._record

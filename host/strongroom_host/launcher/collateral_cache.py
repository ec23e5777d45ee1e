"""The collateral that a launcher has fetched, kept so that no steward waits for a silent source.

Nothing here is trusted. Whoever is given a piece verifies it.
"""

import asyncio
import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

import msgspec

from strongroom_attestation.dcap.collateral import Piece
from strongroom_host.pcs import Pcs
from strongroom_proto.errors import StrongroomError
from strongroom_proto.private import write_private

log = logging.getLogger("strongroom.collateral")

FILE = "fetched-collateral.json"

_RENEWAL, _RETRY = timedelta(hours=1), timedelta(minutes=1)


class _Saved(msgspec.Struct):
    pieces: list[Piece]
    format: Literal[1] = 1


class CollateralCache:
    def __init__(self, folder: Path, source: Pcs) -> None:
        self._path, self._source, self._lock = folder / FILE, source, threading.Lock()
        self._pieces: dict[str, Piece] = {}
        self._fetches: dict[str, Future[Piece]] = {}  # the latest for each name
        self._due: dict[str, datetime] = {}
        with suppress(OSError, msgspec.DecodeError):  # then all is fetched again
            saved = msgspec.json.decode(self._path.read_bytes(), type=_Saved)
            self._pieces = {piece.name: piece for piece in saved.pieces}

    def usable(self, names: Sequence[str]) -> list[Piece]:
        """Waits for the source only for a piece that is missing or has expired."""
        pieces = []
        for name in names:
            held = self._pieces.get(name)
            if held and held.expires > datetime.now(UTC):
                self._renewal(name)
                pieces.append(held)
            else:
                pieces.append(self.latest(name))
        return pieces

    def latest(self, name: str) -> Piece:
        """Waits for any renewal that is due. If that fails, gives the last that it had."""
        return self._renewal(name).result()

    def _renewal(self, name: str) -> Future[Piece]:
        """Anyone can make the broker want a piece, by posing as a steward. So fetches are paced."""
        with self._lock:
            now, fetch = datetime.now(UTC), self._fetches.get(name)
            if not fetch or (fetch.done() and now >= self._due.get(name, now)):
                fetch = self._fetches[name] = Future()
                threading.Thread(target=self._fetch, args=[name, fetch], daemon=True).start()
            return fetch

    def _fetch(self, name: str, outcome: Future[Piece]) -> None:
        try:
            outcome.set_result(self._fetched_or_last(name))
        except Exception as error:
            outcome.set_exception(error)

    def _fetched_or_last(self, name: str) -> Piece:
        try:
            piece = asyncio.run(self._source.fetch(name))
        except StrongroomError as error:
            if name not in self._pieces:
                raise
            log.warning("%s The last that it gave is used.", error.message)
            self._due[name] = datetime.now(UTC) + _RETRY
            return self._pieces[name]
        with self._lock, suppress(OSError):  # without the file, only a restart would forget
            now, self._pieces[name] = datetime.now(UTC), piece
            self._due[name] = max(min(now + _RENEWAL, piece.expires), now + _RETRY)
            write_private(self._path, msgspec.json.encode(_Saved([*self._pieces.values()])))
        return piece

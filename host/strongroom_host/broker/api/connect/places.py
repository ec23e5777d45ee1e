"""Shares out the server's connections and memory, so that no one certificate can take them all."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from weakref import WeakValueDictionary

MAX_CONNECTIONS = 512
LARGE_AT_ONCE = 4  # requests that are being read, for each certificate


@dataclass
class _Place:
    certificate: bytes  # empty during the handshake
    drop: Callable[[], object]
    is_in_a_call: bool = False


class Places:
    def __init__(self) -> None:
        self._taken: dict[object, _Place] = {}  # by connection, the longest unused first
        self._turns = WeakValueDictionary[bytes, asyncio.Semaphore]()

    def make_room(self) -> bool:
        """When it is full, whoever has the most connections with no call loses the oldest."""
        if len(self._taken) < MAX_CONNECTIONS:
            return True
        idle = {key: place for key, place in self._taken.items() if not place.is_in_a_call}
        for greediest, _ in Counter(place.certificate for place in idle.values()).most_common(1):
            oldest = next(key for key, place in idle.items() if place.certificate == greediest)
            self._taken.pop(oldest).drop()
        return bool(idle)

    def take(self, connection: object, certificate: bytes, drop: Callable[[], object]) -> None:
        self._taken[connection] = _Place(certificate, drop)

    def leave(self, connection: object) -> None:
        self._taken.pop(connection, None)

    @contextmanager
    def in_a_call(self, connection: object, gives_way: bool = False) -> Iterator[None]:
        """With `gives_way`, it can still be dropped as if it had no call."""
        self._mark(connection, not gives_way)
        try:
            yield
        finally:
            self._mark(connection, False)

    def turn_to_send_much(self, certificate: bytes) -> asyncio.Semaphore:
        return self._turns.setdefault(certificate, asyncio.Semaphore(LARGE_AT_ONCE))

    def _mark(self, connection: object, is_in_a_call: bool) -> None:
        if place := self._taken.pop(connection, None):
            self._taken[connection], place.is_in_a_call = place, is_in_a_call

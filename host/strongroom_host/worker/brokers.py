"""Which broker a worker tries next, and how soon."""

import logging
import random
import re
import socket
from collections.abc import Sequence
from typing import NamedTuple

from strongroom_proto.errors import Code, StrongroomError, quoted

log = logging.getLogger("strongroom.worker")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 4


class Address(NamedTuple):
    name: str  # HOST:PORT as it was given, which the broker's certificate must be good for
    target: str  # one of its IP addresses, with the port


def split(name: str) -> tuple[str, int]:
    label = r"[A-Za-z0-9_-]{1,63}"
    match = re.fullmatch(rf"(\[[0-9A-Fa-f:.]+\]|{label}(?:\.{label})*\.?):([0-9]{{1,5}})", name)
    if not match or not 0 < int(match[2]) < 65536:
        message = f"A broker's address cannot be {quoted(name)}."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Give it as broker.example:7443.")
    return match[1].strip("[]"), int(match[2])


class Brokers:
    """Every address once in each round, in a random order, so that a fleet spreads out."""

    def __init__(self) -> None:
        self._round: list[Address] = []
        self._last: Address | None = None
        self._pause = _FIRST_PAUSE

    def next(self, names: Sequence[str]) -> Address | None:
        if not self._round:
            found = [*{address for name in names for address in _resolve(name)}]
            random.shuffle(found)
            self._round = sorted(found, key=lambda address: address == self._last)
        self._last = self._round.pop(0) if self._round else None
        return self._last

    def pause(self) -> float:
        """Seconds. It grows with each round that fails."""
        if self._round:
            return random.uniform(0, _FIRST_PAUSE)  # noqa: S311
        pause, self._pause = self._pause, min(self._pause * 2, _LONGEST_PAUSE)
        return random.uniform(pause / 2, pause)  # noqa: S311

    def start_afresh(self) -> None:
        self._round, self._pause = [], _FIRST_PAUSE


def _resolve(name: str) -> list[Address]:
    host, port = split(name)
    try:
        found = [
            str(answer[4][0]) for answer in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        ]
    except OSError as error:
        log.warning("%s cannot be looked up: %s.", host, error.strerror)
        return []
    return [
        Address(name, f"[{address}]:{port}" if ":" in address else f"{address}:{port}")
        for address in found
    ]

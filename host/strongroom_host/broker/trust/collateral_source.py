"""Fetches collateral from the one source that a broker's settings name, if any."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable

from strongroom_attestation.dcap.collateral import Piece
from strongroom_host.broker import clock
from strongroom_proto.errors import StrongroomError

log = logging.getLogger("strongroom.collateral")

_PAUSE, _DAY = 10, 86400

Fetch = Callable[[str], Awaitable[Piece]]
Admit = Callable[[Piece], Awaitable[str]]  # stores a piece, or gives "older"


class Supply:
    def __init__(self, fetch: Fetch | None, refresh: float) -> None:
        self._fetch, self._refresh = fetch, refresh
        # For each name its latest fetch, which gives why it failed, and when the next may begin.
        self._fetches: dict[str, asyncio.Task[str]] = {}
        self._next: dict[str, float] = {}
        self._ended: dict[str, float] = {}
        self._warned: dict[str, float] = {}

    async def obtain(self, name: str, admit: Admit, lacking_since: float = math.inf) -> str:
        """Why it failed, or nothing. A crowd of runs shares one fetch, or one recent failure."""
        if not self._fetch:
            return "No `collateral_source` is set."
        latest = self._fetches.get(name)
        stale = self._ended.get(name, 0) < lacking_since
        if not latest or (latest.done() and stale and time.monotonic() >= self._next.get(name, 0)):
            renewal = self._renew(name, admit, self._fetch)
            latest = self._fetches[name] = asyncio.create_task(renewal)
        return await asyncio.shield(latest)

    async def _renew(self, name: str, admit: Admit, fetch: Fetch) -> str:
        try:
            piece, problem = await fetch(name), ""
            if await admit(piece) == "older":
                problem = (
                    f"The source has an older {name} than the broker, so the broker keeps its own."
                )
                problem += " If the broker's has a higher number, set `collateral_early`."
            elif piece.expires < clock.now():
                problem = f"The source's {name} has expired too."
        except StrongroomError as error:
            problem = error.message
        if problem:
            self._next[name] = time.monotonic() + min(_PAUSE, self._refresh)
            self.warn(f"{name} {problem.split()[0]}", problem)  # the rest may have a request id
        self._ended[name] = time.monotonic()
        return problem

    def warn(self, subject: str, text: str) -> None:
        """Once a day for each subject, however long an outage lasts."""
        if time.monotonic() - self._warned.get(subject, -_DAY) >= _DAY:
            self._warned[subject] = time.monotonic()
            log.warning("%s", text)

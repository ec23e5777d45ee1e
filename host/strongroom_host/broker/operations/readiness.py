"""Why a broker should be sent no calls. Anyone may read the reasons, so they name nothing.

Having no remote worker is not one: workers find a broker by the same way as clients.
"""

import asyncio
import logging
import math
import shutil
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from strongroom_host.broker.core.transaction import BROKER
from strongroom_host.broker.execution.workers import Workers
from strongroom_host.broker.keys.keyring import Keyring
from strongroom_host.broker.operations.stewards import Stewards
from strongroom_host.broker.store.store import Store
from strongroom_proto.errors import StrongroomError

log = logging.getLogger("strongroom.broker")

_EVERY, _PATIENCE = 1, 4  # seconds
_LEAST_FREE = 16 << 20
_MAX_SKEW = 5
# A check for damage reads the whole database, so each pause is a multiple of the last check's time.
_CHECK_PAUSE, _CHECK_PAUSE_WHEN_ASKED = 100, 20
_LEAST_CHECK_PAUSE, _QUICK_CHECK, _CHECK_PATIENCE = 60, 0.25, 2  # seconds


class Readiness:
    def __init__(
        self,
        folder: Path,
        store: Store,
        keyring: Keyring,
        draining: asyncio.Event,
        workers: Workers,
        has_own_worker: bool,
        stewards: Stewards | None = None,
    ) -> None:
        self._folder, self._database, self._keyring = folder, store.database, keyring
        self._draining, self._stewards = draining, stewards
        self._workers, self._has_own_worker = workers, has_own_worker
        self._checks: dict[str, Callable[[], Awaitable[object]]] = {
            "database": lambda: asyncio.wrap_future(store.submit(BROKER, lambda _: None))
        }
        if bucket := store.bucket:
            thread = ThreadPoolExecutor(1, "readiness")  # so that it waits behind no download
            self._checks["bucket"] = lambda: asyncio.wrap_future(thread.submit(bucket.check))
        self._good_until = dict.fromkeys(self._checks, time.monotonic() + _PATIENCE)
        self._checker = ThreadPoolExecutor(1, "damage")
        self._checking: Future[None] | None = None
        self._check_began, self._check_took = -math.inf, 0.0

    def reasons(self) -> list[str]:
        database, now = self._database, time.monotonic()
        found = {
            f"Its {name} does not answer.": now > until for name, until in self._good_until.items()
        }
        found |= {
            "It is stopping.": self._draining.is_set(),
            "It cannot get its master key from custody.": not self._keyring.available,
            "Its database is damaged: restore a backup.": bool(database.damage),
            "Too few of its stewards answer.": bool(self._stewards and self._stewards.are_too_few),
            "Its disk is full.": not self._stewards
            and shutil.disk_usage(self._folder).free < _LEAST_FREE,
            "Its database's disk is full.": now < database.was_full + _PATIENCE,
            "Its clock and the database's disagree.": database.skew > _MAX_SKEW,
            "Its worker has not started.": self._has_own_worker and not self._workers.attached,
        }
        return [reason for reason, holds in found.items() if holds]

    async def fresh_reasons(self) -> list[str]:
        """First looks for damage, if the database is small enough for that to be quick."""
        if self._database.is_slow_to_check:
            return self.reasons()
        if self._check_took < _QUICK_CHECK:
            self._check_after(_CHECK_PAUSE_WHEN_ASKED * self._check_took)
        patience = self._check_began + _CHECK_PATIENCE - time.monotonic()
        if self._checking and patience > 0:
            await asyncio.wait([asyncio.wrap_future(self._checking)], timeout=patience)
        return self.reasons()

    async def watch(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch_for_damage())
            for name in self._checks:
                tasks.create_task(self._watch(name))
            while True:
                # A store that hangs refuses nothing, but makes every launch look slow.
                if time.monotonic() > min(self._good_until.values()):
                    self._workers.excuse_all()
                await asyncio.sleep(_EVERY / 2)

    async def _watch_for_damage(self) -> None:
        while not (damage := self._database.damage):
            self._check_after(max(_LEAST_CHECK_PAUSE, _CHECK_PAUSE * self._check_took))
            await asyncio.sleep(_EVERY)
        log.error("The database is damaged: %s. Restore the latest backup.", damage)

    def _check_after(self, pause: float) -> None:
        idle = not self._checking or self._checking.done()
        if idle and time.monotonic() > self._check_began + pause:
            self._check_began = time.monotonic()
            self._checking = self._checker.submit(self._check)

    def _check(self) -> None:
        with suppress(StrongroomError):  # the database itself remembers any damage
            self._database.check()
        self._check_took = time.monotonic() - self._check_began

    async def _watch(self, name: str) -> None:
        said = ""
        while True:
            until = 0.0
            try:
                await self._checks[name]()
                until = time.monotonic() + _PATIENCE
            except StrongroomError as error:
                if self._good_until[name] or error.message != said:
                    log.warning("This broker is not ready. %s", said := error.message)
            self._good_until[name] = until
            await asyncio.sleep(_EVERY)

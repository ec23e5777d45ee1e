"""Fetches the collateral that a decision lacks, and renews what the broker holds."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from strongroom_host.broker.core.catalog import collateral
from strongroom_host.broker.core.transaction import BROKER
from strongroom_host.broker.store.store import Store
from strongroom_host.broker.trust.collateral_source import Supply
from strongroom_proto.errors import StrongroomError

_TICK_SECONDS = 60
_T = TypeVar("_T")


async def with_collateral(store: Store, supply: Supply, work: Callable[[], Awaitable[_T]]) -> _T:
    """For work that verifies a quote. Any collateral that it lacks is fetched between two tries."""
    began = time.monotonic()
    try:
        return await work()
    except collateral.CollateralMissing as lacking:
        fetches = (_fetch(store, supply, name, began) for name in lacking.names)
        problems = dict(zip(lacking.names, await asyncio.gather(*fetches), strict=True))
    try:  # even if a fetch failed, as another broker or an import may have brought the piece
        return await work()
    except collateral.CollateralMissing as lacking:
        why = next(filter(None, map(problems.get, lacking.names)), "")
        raise StrongroomError(lacking.code, f"{lacking.message} {why}".strip()) from None


async def keep_current(store: Store, supply: Supply) -> None:
    """Runs beside the server until it stops."""
    while True:
        with suppress(StrongroomError):  # the store is failing, as every call will say
            for name in await store.consult(BROKER, collateral.due):
                await _fetch(store, supply, name)
            for warning in await store.consult(BROKER, collateral.warnings):
                supply.warn(warning, warning)
        await asyncio.sleep(min(_TICK_SECONDS, store.process.settings.collateral_refresh_seconds))


async def _fetch(store: Store, supply: Supply, name: str, lacking_since: float = math.inf) -> str:
    return await supply.obtain(
        name, lambda piece: store.transact(BROKER, collateral.admit, piece), lacking_since
    )

"""The broker's monitor port: whether its event loop turns, and gauges read at each scrape."""

import asyncio
import socket
import threading
from collections.abc import Coroutine, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from math import inf, nan
from typing import Any, TypeVar

from prometheus_client import Gauge

from strongroom_host.broker.api.rpc import Broker
from strongroom_host.broker.core.records.catalog import HeldCollateral
from strongroom_host.broker.core.records.installation import Tail
from strongroom_host.broker.execution.workers import Use
from strongroom_host.telemetry.monitor import monitoring
from strongroom_proto.errors import StrongroomError

_T = TypeVar("_T")

_STUCK_SECONDS, _READY_SECONDS, _GAUGE_SECONDS = 5, 3, 2

_WAITING = Gauge("strongroom_runs_waiting", "Runs and sessions that wait for an enclave.")
_ACTIVE = Gauge("strongroom_runs_active", "Runs that have begun and not ended.")
_SESSIONS = Gauge("strongroom_sessions", "Open sessions.")
_WARM = Gauge("strongroom_warm_enclaves", "Enclaves that are ready for a run.")
_WORKERS = Gauge("strongroom_workers", "Attached workers.")
_SLOTS = Gauge("strongroom_slots", "The slots that attached workers offer.")
_BUSY_SLOTS = Gauge("strongroom_slots_busy", "Those in use.")
_CUSTODY = Gauge("strongroom_custody_available", "1 while the broker holds its master key.")
_LOG = Gauge("strongroom_log_entries", "The size of the log.")
_COLLATERAL = Gauge(
    "strongroom_collateral_expiry_timestamp_seconds", "When the first piece of collateral expires."
)


@contextmanager
def monitor(address: str | socket.socket, broker: Broker) -> Iterator[None]:
    """Enter it on the broker's event loop. A page's thread can outlive both it and that loop."""
    loop, has_ended, ending = asyncio.get_running_loop(), False, threading.Lock()

    def on_the_loop(work: Coroutine[Any, Any, _T], seconds: float, otherwise: _T) -> _T:
        with ending:
            if has_ended:
                work.close()
                return otherwise
            answer = asyncio.run_coroutine_threadsafe(work, loop)
        try:
            return answer.result(seconds)
        except (TimeoutError, CancelledError):  # the loop's end cancels it
            answer.cancel()
            return otherwise

    async def reasons() -> Sequence[str]:
        return broker.readiness.reasons()

    stuck = f"The event loop has been blocked for {_STUCK_SECONDS} s."
    slow = f"The broker could not check itself within {_READY_SECONDS} s."
    with monitoring(
        address,
        unready=lambda: on_the_loop(reasons(), _READY_SECONDS, [slow]),
        stuck=lambda: on_the_loop(asyncio.sleep(0, list[str]()), _STUCK_SECONDS, [stuck]),
        refresh=lambda: on_the_loop(_measure(broker), _GAUGE_SECONDS, None),
    ):
        try:
            yield
        finally:
            with ending:
                has_ended = True


async def _measure(broker: Broker) -> None:
    workers = broker.workers.attached
    _WAITING.set(broker.runner.queue.waiting)
    _ACTIVE.set(len(broker.runner.active))
    _SESSIONS.set(sum(worker.count(Use.SESSION) for worker in workers))
    _WARM.set(sum(worker.count(Use.WARM) for worker in workers))
    _WORKERS.set(len(workers))
    _SLOTS.set(sum(worker.claims.slots for worker in workers))
    _BUSY_SLOTS.set(sum(worker.busy_slots for worker in workers))
    _CUSTODY.set(broker.keys.keyring.available)
    # The other gauges matter most when the database fails, and an old value would mislead.
    _LOG.set(nan)
    _COLLATERAL.set(nan)
    with suppress(StrongroomError):
        _LOG.set((authority := await broker.store.current()).get(Tail).size)
        expiries = (held.piece.expires.timestamp() for held in authority.every(HeldCollateral))
        _COLLATERAL.set(min(expiries, default=inf))

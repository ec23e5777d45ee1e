"""How often each identity may call this broker, and how fast it can fill the log with refusals."""

import asyncio
import math
import time

from strongroom_host.broker.core.transaction import Actor
from strongroom_host.broker.execution.queue import busy
from strongroom_proto.errors import StrongroomError
from strongroom_proto.v1.access_pb2 import ROLE_WORKER

_BURST_SECONDS, _LEAST_BURST = 10, 20  # one command makes several calls
_REFUSALS_PER_SECOND, _REFUSALS_AT_ONCE, _LONGEST_WAIT = 10, 1000, 10
_WORKER_CALLS_PER_SECOND, _WORKER_CALLS_AT_ONCE = 5, 200
# Each is in the log for good. A second's worth and a burst, for a fleet's token or a worker.
_CERTIFICATES = {"AcceptInvitation": (1, 200), "RenewCertificate": (1 / 600, 20)}
_AS_ORDERED = {"Relay", "FetchImageFile"}  # which the work that a worker was given bounds
_REMEMBERED = 100_000
# What takes permission away is never held up by what else its caller has been doing.
_URGENT = {"CancelRun", "CloseSession", "RevokeGrants", "RevokeIdentity", "SuspendAgent"}


class _Pace:
    """A token bucket for each key, kept as the time at which it will be full again."""

    def __init__(self, per_second: float, burst: float) -> None:
        self._step, self._slack = 1 / per_second, burst / per_second
        self._full: dict[str, float] = {}

    def take(self, key: str, patience: float = 0) -> float:
        """How long until there is a token. It is taken only if that is within `patience`."""
        now = time.monotonic()
        full = max(self._full.get(key, now), now) + self._step
        if (wait := max(full - now - self._slack, 0)) <= patience:
            if len(self._full) >= _REMEMBERED:
                self._full = {
                    caller: full_at for caller, full_at in self._full.items() if full_at > now
                }
            self._full[key] = full
        return wait


class Rates:
    def __init__(self, per_second: float) -> None:
        self._per_second, burst = per_second, max(per_second * _BURST_SECONDS, _LEAST_BURST)
        self._calls = _Pace(per_second, burst) if per_second else None
        self._workers = _Pace(_WORKER_CALLS_PER_SECOND, _WORKER_CALLS_AT_ONCE)
        self._certificates = {name: _Pace(*limit) for name, limit in _CERTIFICATES.items()}
        self._refusals = _Pace(_REFUSALS_PER_SECOND, _REFUSALS_AT_ONCE)

    def spend(self, actor: Actor, method: str) -> None:
        pace = (actor.invited or actor.has(ROLE_WORKER)) and self._certificates.get(method)
        if pace and (wait := pace.take(actor.id)):
            raise busy(f"'{actor.name}' asks for certificates too often.", math.ceil(wait))
        if actor.has(ROLE_WORKER):
            if method not in _AS_ORDERED and (wait := self._workers.take(actor.id)):
                raise busy("This worker calls too often.", math.ceil(wait * 10) / 10)
        elif self._calls and (wait := self._calls.take(f"{actor.id} {method in _URGENT}")):
            message = f"'{actor.name}' is over its limit of {self._per_second:g} calls a second."
            raise busy(message, math.ceil(wait * 10) / 10)

    async def pace_refusal(self, actor: Actor) -> StrongroomError | None:
        """Whoever is refused without end waits longer and longer, and is then told only that.

        So every refusal that anyone hears is in the log, and nobody can flood the log with them.
        """
        key = actor.certificate if actor.id == "unknown" else actor.id
        if (wait := self._refusals.take(key, _LONGEST_WAIT)) > _LONGEST_WAIT:
            return busy("This identity has been refused too often.", _LONGEST_WAIT)
        if wait:
            await asyncio.sleep(wait)
        return None

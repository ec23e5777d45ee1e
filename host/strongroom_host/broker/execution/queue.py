"""Who is let in, and who gets the next enclave.

A caller is let in while they have fewer runs than there is room left. So one caller fills at most
half of the queue, and two who press together a third each. A free slot goes to the waiting
caller who holds the fewest, and among equals to the one who was served longest ago.

A session's calls need no enclave, so they are neither counted nor refused here.

A child needs no slot, but it needs memory beside its parent. It goes before any other run there.
"""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from strongroom_host.broker.core.records.catalog import AgentVersion
from strongroom_host.broker.execution.enclave import Attester, Enclave
from strongroom_host.broker.execution.pools import Pools
from strongroom_host.broker.execution.workers import Place, Use, Worker, Workers
from strongroom_proto import tracing
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.text import format_size

NO_WORKER_SECONDS = 10
MOST_WORKERS = 3  # that are tried for one enclave
# Pools are filled in a lull, so that a launch does not slow the run that made room for it.
_FILL_DELAY, _LONGEST_FILL_DELAY = 0.03, 0.1
_CLEARING_DELAY = 0.01


@dataclass(eq=False)
class _Ticket:
    version: AgentVersion
    use: Use
    tried: Collection[str]  # the ids of workers
    traceparent: str = field(default_factory=tracing.traceparent)
    served: "asyncio.Future[Enclave]" = field(default_factory=asyncio.Future)


def busy(message: str, seconds: float, remedy: str = "") -> StrongroomError:
    error = StrongroomError(Code.BUSY, message, f"Try again in {seconds:.1f} s{remedy}.")
    error.retry_after = seconds
    return error


def _too_large(
    worker: Worker, version: AgentVersion, above: Collection[Place] = ()
) -> StrongroomError:
    needed, capacity = format_size(worker.footprint(version)), format_size(worker.capacity)
    message = f"The agent needs {needed} under {worker.claims.backend}, and "
    if above:
        held = format_size(sum(worker.footprint(place.version) for place in above))
        message += f"the runs that called it hold {held} of their worker's {capacity}."
    else:
        message += f"the largest worker has {capacity}."
    hint = "Lower `memory` under [tool.strongroom], or give a worker more memory."
    return StrongroomError(Code.UNSUPPORTED, message, hint)


class Queue:
    def __init__(self, attester: Attester, workers: Workers, pools: Pools) -> None:
        self._attester, self._workers, self.pools = attester, workers, pools
        self._admitted: Counter[str] = Counter()
        self._waiting: dict[str, deque[_Ticket]] = {}
        self._children: dict[_Ticket, Place] = {}  # that wait, each with its parent's place
        self._holders: dict[Enclave, tuple[str, float]] = {}  # of each slot, and since when
        self._usual_seconds = 0.5  # for which a slot is held
        self._filling: asyncio.TimerHandle | None = None
        self._fill_by, self._serving = 0.0, False
        workers.on_change = self.serve

    @property
    def memory_for_sessions(self) -> list[int]:
        """On each worker, in use or not."""
        return [worker.memory_for_sessions for worker in self._workers.willing]

    @property
    def waiting(self) -> int:
        return sum(map(len, self._waiting.values()))

    @property
    def room(self) -> int:
        """Slots that could be given work now, less the runs that wait. It may be negative."""
        return sum(worker.free_slots for worker in self._workers.serving) - self.waiting

    @property
    def usable(self) -> bool:
        """Some worker could be given work, now or when a slot frees."""
        return bool(self._workers.serving)

    def admit(self, caller_id: str) -> Callable[[], None]:
        """Gives what to call, once, when the run has ended."""
        own = self._admitted[caller_id]
        if own >= self._attester.store.settings.max_runs - self._admitted.total():
            slots = sum(worker.slots for worker in self._workers.willing) or 1
            turn = self._usual_seconds * (len(self._waiting) + 1) / slots
            message = f"The broker is busy, and already has {own} unfinished runs of yours."
            raise busy(message, round(min(max(turn, 0.1), 60), 1))
        self._admitted[caller_id] += 1

        def leave() -> None:
            self._admitted[caller_id] -= 1
            if not self._admitted[caller_id]:
                del self._admitted[caller_id]

        return leave

    def untried(self, tried: Collection[str], version: AgentVersion) -> list[Worker]:
        others = (worker for worker in self._workers.willing if worker.actor.id not in tried)
        return [worker for worker in others if worker.can_hold(version)]

    async def enclave(
        self, caller_id: str, version: AgentVersion, use: Use, tried: Collection[str] = ()
    ) -> Enclave:
        """A warm one, or one that has only been ordered. It has a slot until `vacate`."""
        ticket, since = _Ticket(version, use, tried), time.monotonic()
        own = self._waiting.setdefault(caller_id, deque())
        # One that was tried has waited once. A session may be replacing one that soon expires.
        (own.appendleft if tried or use == Use.OPENING else own.append)(ticket)
        self.serve()
        try:
            while not ticket.served.done():
                waited = time.monotonic() - max(since, self._workers.last_seen)
                if not self._workers.attached and waited >= NO_WORKER_SECONDS:
                    raise StrongroomError(Code.NO_WORKER, "The broker has no worker.")
                await asyncio.wait([ticket.served], timeout=1)
        except BaseException:
            if not ticket.served.done():
                self._leave(caller_id, ticket)
                self.serve()
            elif not ticket.served.exception():
                self.close(ticket.served.result())
            raise
        return ticket.served.result()

    async def beside(self, parent: Place, version: AgentVersion) -> Enclave:
        """For a child, which must never wait for what only its parent could free."""
        self._children[ticket := _Ticket(version, Use.CHILD, ())] = parent
        self.serve()
        try:
            return await asyncio.shield(ticket.served)
        except asyncio.CancelledError:
            if self._children.pop(ticket, None):
                self.serve()
            elif not ticket.served.exception():
                self.close(ticket.served.result())
            raise

    def vacate(self, enclave: Enclave) -> None:
        if held := self._holders.pop(enclave, None):
            self._usual_seconds += (time.monotonic() - held[1] - self._usual_seconds) / 8
            if enclave.delivered:
                enclave.place.worker.standing.delivered(held[0])
            elif enclave.delivered is False and not enclave.place.excused:
                enclave.place.worker.standing.lost(held[0])
        self.serve()

    def close(self, enclave: Enclave, *, finished: bool = False) -> None:
        """One that has finished ends by itself, and clearing up after it can wait."""
        enclave.place.use = Use.ENDED
        self.vacate(enclave)
        if finished:
            asyncio.get_running_loop().call_later(_CLEARING_DELAY, enclave.close)
        else:
            enclave.close()

    def serve(self) -> None:
        if self._serving:  # an eviction has called back
            return
        self._serving = True
        try:
            self._serve_children()
            while self._waiting and self._serve_one():
                pass
        finally:
            self._serving = False
        if self._filling and time.monotonic() < self._fill_by:
            self._filling.cancel()
        elif self._filling:
            return
        else:
            self._fill_by = time.monotonic() + _LONGEST_FILL_DELAY
        self._filling = asyncio.get_running_loop().call_later(_FILL_DELAY, self._fill)

    def _serve_children(self) -> None:
        """If every run on a worker waits for a child, one child starts beyond the count.

        The deepest goes first, so that only one chain of runs is ever beyond it. The worker still
        caps what they all really use.
        """
        for ticket, parent in sorted(self._children.items(), key=lambda pair: -len(pair[1].chain)):
            worker, version = parent.worker, ticket.version
            if worker not in self._workers.attached:
                ticket.served.set_exception(StrongroomError(*worker.lost))
            elif not worker.can_hold(version, parent.chain):
                ticket.served.set_exception(_too_large(worker, version, parent.chain))
            elif not worker.can_hold(version, [*parent.chain, *worker.sessions]):
                ticket.served.set_exception(self._taken_by_sessions(ticket))
            elif worker.has_room_now(version) or worker.is_deadlocked(self._children.values()):
                enclave = self._provide(ticket, [worker])
                enclave.place.parent = parent
                ticket.served.set_result(enclave)
            if ticket.served.done():
                del self._children[ticket]

    def _serve_one(self) -> bool:
        """Nobody passes whoever is next, or small enclaves could starve a large one.

        But a worker which that one would not take is free for those behind.
        """
        held = Counter(holder for holder, _ in self._holders.values())
        unclaimed = {*self._workers.willing} - {parent.worker for parent in self._children.values()}
        for caller in sorted(self._waiting, key=held.__getitem__):
            for ticket in self._waiting[caller]:
                if not unclaimed:
                    return False
                fit = self.untried(ticket.tried, ticket.version)
                fit = [worker for worker in fit if not worker.standing.is_shunned_by(caller)] or fit
                if len(ticket.tried) == MOST_WORKERS - 1:  # new identities are cheap to come by
                    fit = [
                        worker for worker in fit if worker.embedded or worker.standing.proven
                    ] or fit
                if self._answer(caller, ticket, fit, unclaimed):
                    self._leave(caller, ticket)
                    if caller in self._waiting:
                        self._waiting[caller] = self._waiting.pop(caller)
                    return True
                fit = [
                    worker for worker in fit if worker.will_have_room(ticket.version, ticket.use)
                ]
                unclaimed.difference_update(fit)
                if ticket.use == Use.RUN and not ticket.tried and fit:
                    break  # the rest of this caller's wait behind it
        return False

    def footprint(self, version: AgentVersion) -> int:
        """Of one enclave, on the worker where it is least."""
        sizes = (worker.footprint(version) for worker in self._workers.willing)
        return min(sizes, default=int(version.memory))

    def _answer(self, caller: str, ticket: _Ticket, fit: list[Worker], free: set[Worker]) -> bool:
        version = ticket.version
        if able := [
            worker for worker in fit if worker in free and worker.could_take(version, ticket.use)
        ]:
            enclave = self._provide(ticket, able)
            self._holders[enclave] = caller, time.monotonic()
            ticket.served.set_result(enclave)
        elif not any(worker.can_hold(version) for worker in self._workers.attached):
            largest = max(self._workers.attached, key=lambda worker: worker.capacity)
            ticket.served.set_exception(_too_large(largest, version))
        elif fit and not any(worker.will_have_room(version, ticket.use) for worker in fit):
            ticket.served.set_exception(self._taken_by_sessions(ticket))
        return ticket.served.done()

    def _taken_by_sessions(self, ticket: _Ticket) -> StrongroomError:
        size = format_size(self.footprint(ticket.version))
        if ticket.use == Use.OPENING:
            message = f"No worker has room for another session of {size}."
        else:
            message = f"Open sessions leave no room for a run of {size}."
        remedy = ", close a session, lower the agent's `memory`, or raise a worker's --memory"
        return busy(message, 5, remedy)

    def _provide(self, ticket: _Ticket, able: list[Worker]) -> Enclave:
        version = ticket.version
        if enclave := self.pools.take(version, able):
            enclave.place.use = ticket.use
            enclave.rouse()
            return enclave
        # By runs and not by the share of its slots, or the largest claim would draw them all.
        worker = min(
            able, key=lambda candidate: (candidate.busy_slots, not candidate.spare(version))
        )
        for place in [place for place in worker.places.values() if place.use == Use.ENDED]:
            place.leave()
        while not worker.spare(version) and self.pools.evict(worker):
            pass
        place = self._workers.launch(worker, version, ticket.use, ticket.traceparent)
        return Enclave(self._attester, place)

    def _leave(self, caller_id: str, ticket: _Ticket) -> None:
        self._waiting[caller_id].remove(ticket)
        if not self._waiting[caller_id]:
            del self._waiting[caller_id]

    def _fill(self) -> None:
        self._filling = None
        if not self._waiting and not self._children:
            self.pools.fill()

"""The workers that are attached, the room that they have, and the stream to each enclave."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import islice

from strongroom_host.broker.core.records.catalog import AgentVersion
from strongroom_host.broker.core.transaction import Actor, new_id
from strongroom_host.broker.execution.allowance import Allowance
from strongroom_host.broker.execution.standing import Standing
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import worker_pb2 as pb

_SESSIONS_SHARE = 0.75  # of a worker's memory, so that runs always have some
_MOST_PLACES = 4096  # on one worker, whatever its memory
_LATE_STREAMS = 8  # for launches that have since been given up
_REMEMBERED = 20_000

PATIENCE = 5  # seconds, after which a launch is slow
_WENT_AWAY = Code.INTERRUPTED, "The worker went away during the run."
LOCKED_OUT = Code.UNAUTHENTICATED, "The worker has been revoked, or its certificate ended."


class Use(Enum):
    """Each takes memory. Only the first two take a slot."""

    RUN = auto()
    OPENING = auto()  # of a session
    SESSION = auto()
    CHILD = auto()  # in its parent's slot
    WARMING = auto()
    WARM = auto()
    ENDED = auto()


_WORKING = Use.RUN, Use.OPENING, Use.CHILD


@dataclass
class Relay:
    """One enclave's stream. `read` gives None at its end."""

    read: Callable[[], Awaitable[pb.RelayRequest | None]]
    write: Callable[[pb.RelayResponse], Awaitable[None]]
    done: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(eq=False)
class Worker:
    actor: Actor
    claims: pb.AttachRequest
    standing: Standing
    embedded: bool  # the broker's own, whose claims are believed
    # Anything but a launch ends its stream.
    orders: "asyncio.Queue[pb.Launch | StrongroomError | None]" = field(
        default_factory=asyncio.Queue
    )
    places: "dict[str, Place]" = field(default_factory=dict)
    allowance: Allowance = field(default_factory=Allowance)
    draining: bool = False
    lost: tuple[Code, str] = _WENT_AWAY  # what its runs are told if it goes
    _opening: int = 0  # streams that have not yet named their enclave

    @property
    def benched(self) -> bool:
        return self.standing.benched and not self.embedded

    @property
    def idle(self) -> bool:
        return not self.count(*_WORKING, Use.SESSION)

    @property
    def slots(self) -> int:
        """As many of those that it claims as it has earned."""
        return self.claims.slots if self.embedded else min(self.claims.slots, self.standing.credit)

    @contextmanager
    def opening(self) -> Iterator[None]:
        awaited = sum(not place.arrival.done() for place in self.places.values())
        if self._opening >= awaited + _LATE_STREAMS:
            raise StrongroomError(
                Code.BUSY, "This worker has opened more streams than it has enclaves to launch."
            )
        self._opening += 1
        try:
            yield
        finally:
            self._opening -= 1

    def arrive(self, enclave_id: str, relay: Relay) -> None:
        """Only the worker that was told to launch an enclave can speak for it, and only once."""
        if not (place := self.places.get(enclave_id)) or place.arrival.done():
            raise StrongroomError(Code.ACCESS_REFUSED, "This worker has no such enclave to launch.")
        place.arrival.set_result(relay)

    def give_up(self, enclave_ids: Iterable[str]) -> None:
        """Stops waiting for the streams of enclaves that this worker says have ended."""
        named = islice(enclave_ids, _MOST_PLACES)  # or a flood of ids would stall the broker
        for place in filter(None, map(self.places.get, named)):
            if not place.arrival.done():
                place.abandoned = True
                place.cut()

    def count(self, *uses: Use) -> int:
        return sum(place.use in uses for place in self.places.values())

    def footprint(self, version: AgentVersion) -> int:
        """What one enclave takes of this worker. Under SGX that is far more than its `memory`."""
        return int(version.footprints.get(self.claims.backend, version.memory))

    def reserved(self, *uses: Use) -> int:
        return sum(
            self.footprint(place.version) for place in self.places.values() if place.use in uses
        )

    @property
    def busy_slots(self) -> int:
        return self.count(Use.RUN, Use.OPENING)

    @property
    def free_slots(self) -> int:
        """None while a launch is overdue, so that runs go to other brokers if they can."""
        due = time.monotonic() - PATIENCE
        overdue = any(not place.confirmed and place.ordered < due for place in self.places.values())
        return 0 if overdue else max(self.slots - self.busy_slots, 0)

    @property
    def memory_for_sessions(self) -> int:
        return int(self.claims.memory_bytes * _SESSIONS_SHARE)

    def spare(self, version: AgentVersion) -> bool:
        fits = self.reserved(*Use) + self.footprint(version) <= self.claims.memory_bytes
        return fits and len(self.places) < _MOST_PLACES

    @property
    def capacity(self) -> int:
        """The most that it can hold. Under SGX that is more than its EPC, but slow."""
        return max(self.claims.capacity_bytes, self.claims.memory_bytes)

    def can_hold(self, version: AgentVersion, beside: "Iterable[Place]" = ()) -> bool:
        """Were there nothing else on it. One that states no memory is given one run at a time."""
        held = sum(self.footprint(place.version) for place in set(beside))
        return held + self.footprint(version) <= self.capacity or not self.capacity

    @property
    def sessions(self) -> "list[Place]":
        return [place for place in self.places.values() if place.use == Use.SESSION]

    def has_room_now(self, version: AgentVersion) -> bool:
        """If need be, in place of warm enclaves."""
        taken = self.reserved(*_WORKING, Use.SESSION) + self.footprint(version)
        return taken <= self.claims.memory_bytes

    def could_take(self, version: AgentVersion, use: Use) -> bool:
        """Under SGX, a run that has the worker to itself may be larger than the EPC."""
        fits = self.has_room_now(version) or not self.count(*_WORKING)
        return self.busy_slots < self.slots and fits and self.will_have_room(version, use)

    def will_have_room(self, version: AgentVersion, use: Use) -> bool:
        """Once its runs have ended. Open sessions may last, so nothing waits for those."""
        if use == Use.RUN:
            return self.can_hold(version, self.sessions)
        taken = self.reserved(Use.OPENING, Use.SESSION) + self.footprint(version)
        return taken <= self.memory_for_sessions

    def is_deadlocked(self, waiting: "Iterable[Place]") -> bool:
        """Every run on it is one of those, which wait for a child, or is a run above one."""
        blocked = {place for parent in waiting for place in parent.chain}
        return all(place in blocked for place in self.places.values() if place.use in _WORKING)


@dataclass(eq=False)
class Place:
    """One enclave's, on a worker."""

    worker: Worker
    version: AgentVersion
    use: Use
    on_leaving: Callable[[], None]
    on_draining: Callable[[], None] = lambda: None
    confirmed: bool = False  # its handshake, after which the agent's code is loaded
    abandoned: bool = False  # the worker ended it before its stream arrived
    excused: bool = False  # the broker saw itself fail, so a failure here is not the worker's
    ordered: float = field(default_factory=time.monotonic)
    id: str = field(default_factory=lambda: new_id("enclave"))
    # None says that the worker left, or abandoned it, before its stream arrived.
    arrival: "asyncio.Future[Relay | None]" = field(default_factory=asyncio.Future)
    parent: "Place | None" = None  # of the run that called it

    @property
    def chain(self) -> "list[Place]":
        """This, and the places of the runs above it."""
        return [self, *(self.parent.chain if self.parent else ())]

    def leave(self) -> None:
        if self.worker.places.pop(self.id, None):
            self.cut()
            self.on_leaving()

    def cut(self) -> None:
        """Ends the stream, and so the enclave."""
        if not self.arrival.done():
            self.arrival.set_result(None)
        elif not self.arrival.cancelled() and (relay := self.arrival.result()):
            relay.done.set()


class Workers:
    def __init__(self, idle_seconds: float) -> None:
        self._by_id: dict[str, Worker] = {}
        self.attached = self._by_id.values()
        self.draining = False  # this broker is, and so sends newcomers to another
        self.last_seen = 0.0  # when one last left
        self.on_change: Callable[[], None] = lambda: None
        self._idle_seconds = idle_seconds
        self._standings: dict[str, Standing] = {}  # which attaching again does not shed

    @property
    def serving(self) -> list[Worker]:
        """Those that take new work."""
        return [worker for worker in self.attached if not worker.draining and not worker.benched]

    @property
    def willing(self) -> list[Worker]:
        """Benched ones are better than none, as the fault may never have been theirs."""
        return self.serving or [worker for worker in self.attached if not worker.draining]

    @contextmanager
    def attach(self, actor: Actor, claims: pb.AttachRequest, embedded: bool) -> Iterator[Worker]:
        if self.draining and not embedded:
            raise StrongroomError(
                Code.BROKER_UNREACHABLE,
                "This broker is draining.",
                "Connect to another broker, or wait for this one to restart.",
            )
        if earlier := self._by_id.get(actor.id):  # as after a break that only the worker noticed
            message = f"Another worker has attached as '{actor.name}'."
            hint = "Give each worker its own identity, as a --reusable token does."
            self._detach(earlier, StrongroomError(Code.ALREADY_EXISTS, message, hint))
        standing = self._standings[actor.id] = self._standings.pop(actor.id, Standing())
        if len(self._standings) > _REMEMBERED:
            del self._standings[next(iter(self._standings))]
        worker = self._by_id[actor.id] = Worker(actor, claims, standing, embedded)
        self.on_change()
        try:
            yield worker
        finally:
            self._detach(worker, None)

    def drain(self, worker: Worker) -> None:
        """It gets no more work, and is let go when it has none."""
        if not worker.draining:
            worker.draining = True
            for place in list(worker.places.values()):
                place.on_draining()
            self._changed(worker)

    def let_idle_ones_go(self) -> None:
        for worker in self.attached:
            if worker.idle and not worker.embedded:
                self.drain(worker)

    def dismiss(self, identity_id: str | None = None) -> None:
        """One that is locked out, or else all, which go to other brokers."""
        self.draining |= not identity_id
        for worker in self.attached:
            if identity_id in (None, worker.actor.id):
                worker.draining, worker.lost = True, LOCKED_OUT if identity_id else _WENT_AWAY
                worker.orders.put_nowait(StrongroomError(*LOCKED_OUT) if identity_id else None)

    def excuse_all(self) -> None:
        for worker in self.attached:
            for place in worker.places.values():
                place.excused = True

    def excuse_launches(self, certificate: str, image: str | None) -> None:
        """The broker has failed to serve a file of that image, or else some enclave's stream.

        A certificate names the worker, because the broker may have been unable to look it up.
        """
        for worker in self.attached:
            if worker.actor.certificate == certificate:
                for place in worker.places.values():
                    if not place.arrival.done() and image in (None, place.version.image):
                        place.excused = True

    def of(self, actor: Actor) -> Worker:
        if worker := self._by_id.get(actor.id):
            return worker
        message = "This worker is not attached to this broker."
        raise StrongroomError(Code.ACCESS_REFUSED, message, "Make all its calls on one connection.")

    def launch(
        self, worker: Worker, version: AgentVersion, use: Use, traceparent: str = ""
    ) -> Place:
        place = Place(worker, version, use, lambda: self._changed(worker))
        worker.places[place.id] = place
        worker.allowance.grant(version.image)
        order = pb.Launch(
            enclave_id=place.id,
            idle_seconds=self._idle_seconds,
            image=version.image,
            sigstruct=version.sigstruct,
            traceparent=traceparent,
        )
        worker.orders.put_nowait(order)
        return place

    def _changed(self, worker: Worker) -> None:
        if worker.draining and not worker.places:
            worker.orders.put_nowait(None)
        self.on_change()

    def _detach(self, worker: Worker, why: StrongroomError | None) -> None:
        if self._by_id.get(worker.actor.id) is not worker:
            return
        del self._by_id[worker.actor.id]
        self.last_seen = time.monotonic()
        worker.orders.put_nowait(why)
        for place in worker.places.values():
            place.cut()
        self.on_change()

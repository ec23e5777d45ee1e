"""Warm pools: enclaves that are attested and have imported their agent, and have seen no data.

Each version has its own. It grows by one when a run finds none ready, and shrinks by one after a
while in which no run needed all of it. A floor is kept for the version that was run last.
"""

import asyncio
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from strongroom_attestation.policy.question import OPERATOR, Input
from strongroom_host.broker.core.governance.pool_bounds import Bounds
from strongroom_host.broker.core.records.catalog import AgentVersion
from strongroom_host.broker.core.transaction import BROKER
from strongroom_host.broker.execution.enclave import Attester, Enclave
from strongroom_host.broker.execution.errors import explained
from strongroom_host.broker.execution.workers import PATIENCE, Use, Worker, Workers
from strongroom_proto.v1 import pool_pb2 as pb

_LONGEST_PAUSE = 30  # seconds, so that a broken agent is not launched over and over
_AVOID_SECONDS = 300


@dataclass(eq=False)
class _Pool:
    version: AgentVersion
    demand: int = 0
    scopes: set[str] = field(default_factory=set)  # the policies that its runs have been under
    enclaves: list[Enclave] = field(default_factory=list)  # oldest first
    sized: float = 0  # when it last shrank, or a run left none ready
    problem: str = ""
    pause: float = 0  # doubles with each failure, until a run takes an enclave
    paused_until: float = 0
    avoided: dict[str, float] = field(default_factory=dict)  # workers' ids, and until when
    quickest: float | None = None  # launch, in seconds

    @property
    def ready(self) -> list[Enclave]:
        return [enclave for enclave in self.enclaves if enclave.place.use == Use.WARM]


class Pools:
    def __init__(self, attester: Attester, workers: Workers) -> None:
        self._attester, self._settings, self._workers = attester, attester.store.settings, workers
        self._pools: dict[str, _Pool] = {}  # by measurement
        self._bounds: dict[str, Bounds] = {}  # by agent, as is the next
        self._favourites: dict[str, _Pool] = {}
        self._starting: dict[Enclave, asyncio.Task[None]] = {}

    def take(self, version: AgentVersion, workers: Sequence[Worker]) -> Enclave | None:
        """A ready one on one of these workers. It will never come back."""
        pool = self._favourites[version.agent_id] = self._pool(version)
        fit = [
            enclave
            for enclave in pool.ready
            if enclave.place.worker in workers and not self._too_old(enclave)
        ]
        if len(fit) < 2:
            pool.sized = time.monotonic()
        if not fit:
            pool.demand = min(self._wanted(pool) + 1, self._limits(pool)[1])
            return None
        pool.enclaves.remove(fit[0])
        pool.problem, pool.pause = "", 0
        return fit[0]

    def note(self, version: AgentVersion, held: Iterable[Input]) -> None:
        """The datasets whose policies a run of it is under."""
        self._pool(version).scopes.update([OPERATOR], (dataset.dataset_id for dataset in held))

    def timed(self, enclave: Enclave) -> None:
        if seconds := enclave.launch_seconds:
            pool = self._pool(enclave.place.version)
            pool.quickest = min(pool.quickest or seconds, seconds)

    def patience(self, version: AgentVersion) -> float:
        """Seconds after which a launch is worth trying on another worker."""
        pool = self._pools.get(version.mrenclave)
        return PATIENCE + 2 * ((pool and pool.quickest) or 0)

    def evict(self, worker: Worker) -> bool:
        """Gives up the newest warm enclave there, if there is one."""
        for place in reversed(worker.places.values()):
            if place.use in (Use.WARMING, Use.WARM):
                pool = self._pools[place.version.mrenclave]
                self._drop(pool, next(warm for warm in pool.enclaves if warm.place is place))
                return True
        return False

    def drain(self, which: Callable[[AgentVersion, set[str]], bool]) -> None:
        """`which` is given a pool's version and scopes. Those that it picks start afresh."""
        for pool in self._pools.values():
            if which(pool.version, pool.scopes):
                pool.problem, pool.pause, pool.paused_until = "", 0, 0
                for enclave in list(pool.enclaves):
                    self._drop(pool, enclave)

    def forget(self, agent_id: str) -> None:
        self.drain(lambda version, _: bool(version.agent_id == agent_id))
        self._favourites.pop(agent_id, None)
        self._pools = {
            key: pool for key, pool in self._pools.items() if pool.version.agent_id != agent_id
        }

    def bound(self, bounds: Sequence[Bounds]) -> None:
        self._bounds = {bound.agent_id: bound for bound in bounds}
        for new in bounds:
            if new.newest and new.agent_id not in self._favourites:
                self._favourites[new.agent_id] = self._pool(new.newest)

    def close(self) -> None:
        self.drain(lambda *_: True)
        self._pools, self._favourites = {}, {}

    def tend(self) -> None:
        now, patience = time.monotonic(), self._settings.pool_idle_seconds
        willing = {*self._workers.willing}
        for key, pool in list(self._pools.items()):
            pool.avoided = {key: until for key, until in pool.avoided.items() if until > now}
            pool.demand = min(pool.demand, self._limits(pool)[1])
            if now > pool.sized + patience:
                pool.demand, pool.sized = max(pool.demand - 1, 0), now
            for enclave in list(pool.enclaves):
                place, warm = enclave.place, enclave.place.use == Use.WARM
                if place.worker not in willing or (warm and self._too_old(enclave)):
                    self._drop(pool, enclave)
                elif not warm and now > place.ordered + self.patience(pool.version):
                    self._move(pool, enclave)
            while len(pool.enclaves) > self._wanted(pool):
                self._drop(pool, pool.enclaves[0])
            if not self._wanted(pool) and self._favourites.get(pool.version.agent_id) is not pool:
                del self._pools[key]

    def fill(self) -> None:
        """With the room that runs have left, a little of each pool at a time."""
        now, willing = time.monotonic(), self._workers.willing
        while short := [
            (pool, worker)
            for pool in self._pools.values()
            if len(pool.enclaves) < self._wanted(pool) and now >= pool.paused_until
            for worker in [worker for worker in willing if worker.actor.id not in pool.avoided]
            or willing
            if worker.spare(pool.version)
            and worker.busy_slots + worker.count(Use.WARMING) < worker.slots
        ]:
            pool, worker = min(
                short, key=lambda choice: (len(choice[0].enclaves), len(choice[1].places))
            )
            enclave = Enclave(
                self._attester, self._workers.launch(worker, pool.version, Use.WARMING)
            )
            pool.enclaves.append(enclave)
            task = self._starting[enclave] = asyncio.create_task(self._start(pool, enclave))
            task.add_done_callback(partial(self._starting.pop, enclave))

    def describe(self) -> list[pb.Pool]:
        found = {
            bounds.agent_id: pb.Pool(agent=bounds.name, floor=bounds.floor, ceiling=bounds.ceiling)
            for bounds in self._bounds.values()
        }
        for pool in self._pools.values():
            if self._wanted(pool) or pool.problem:
                usual = pb.Pool(agent=pool.version.name, ceiling=self._limits(pool)[1])
                described = found.setdefault(pool.version.agent_id, usual)
                ready = len(pool.ready)
                described.wanted += self._wanted(pool)
                described.ready += ready
                described.starting += len(pool.enclaves) - ready
                described.problem = pool.problem or described.problem
        return sorted(found.values(), key=lambda pool: pool.agent)

    async def _start(self, pool: _Pool, enclave: Enclave) -> None:
        try:
            await enclave.prepare(BROKER)
        except Exception as error:
            return self._failed(pool, enclave, explained(error).message)
        enclave.place.use = Use.WARM
        self.timed(enclave)
        enclave.rest(lambda: self._failed(pool, enclave, "A waiting enclave ended."))
        return self._workers.on_change()

    def _move(self, pool: _Pool, enclave: Enclave) -> bool:
        """Leaves it to another worker, if there is one. So no one worker can stop a pool."""
        avoided = pool.avoided | {enclave.place.worker.actor.id: time.monotonic() + _AVOID_SECONDS}
        if movable := any(worker.actor.id not in avoided for worker in self._workers.willing):
            pool.avoided = avoided
            self._drop(pool, enclave)
        return movable

    def _failed(self, pool: _Pool, enclave: Enclave, why: str) -> None:
        if enclave.place.worker.draining:
            self._drop(pool, enclave)
        elif not self._move(pool, enclave):
            pool.avoided = {}
            pool.pause = min(pool.pause * 2 or 1, _LONGEST_PAUSE)
            pool.problem, pool.demand, pool.paused_until = why, 0, time.monotonic() + pool.pause
            self._drop(pool, enclave)

    def _drop(self, pool: _Pool, enclave: Enclave) -> None:
        pool.enclaves = [warm for warm in pool.enclaves if warm is not enclave]
        if task := self._starting.get(enclave):
            task.cancel()
        enclave.close()

    def _pool(self, version: AgentVersion) -> _Pool:
        """A version that has been signed again is another enclave."""
        pool = self._pools.setdefault(version.mrenclave, _Pool(version))
        if pool.version.sigstruct != version.sigstruct:
            self.drain(lambda other, _: other is pool.version)
            pool.version = version
        return pool

    def _limits(self, pool: _Pool) -> tuple[int, int]:
        if not (bounds := self._bounds.get(pool.version.agent_id)):
            return 0, self._settings.pool_ceiling
        return bounds.floor * (self._favourites.get(bounds.agent_id) is pool), bounds.ceiling

    def _wanted(self, pool: _Pool) -> int:
        floor, ceiling = self._limits(pool)
        return min(max(pool.demand, floor), ceiling)

    def _too_old(self, enclave: Enclave) -> bool:
        """Half of an attestation's life is left for the session that may take it."""
        return enclave.seconds_left < self._settings.attestation_seconds / 2

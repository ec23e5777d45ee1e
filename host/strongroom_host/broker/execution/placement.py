"""Getting an enclave that is ready for a release, from whichever worker first gives one.

Nothing of a run has left the broker until then, so trying other workers is safe. After a release
it never is: the agent may already have acted.
"""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass, field

from strongroom_host.broker import metrics
from strongroom_host.broker.core.records.catalog import AgentVersion
from strongroom_host.broker.core.runs import run_records
from strongroom_host.broker.core.transaction import Actor
from strongroom_host.broker.execution.enclave import Enclave
from strongroom_host.broker.execution.errors import explained, is_the_brokers
from strongroom_host.broker.execution.queue import MOST_WORKERS, Queue
from strongroom_host.broker.execution.workers import Use
from strongroom_host.broker.store.store import Store
from strongroom_proto.errors import StrongroomError
from strongroom_wire.frames import ProtocolError

log = logging.getLogger("strongroom.broker")


async def ready(
    store: Store, queue: Queue, caller: Actor, version: AgentVersion, use: Use, run_id: str = ""
) -> Enclave:
    """Its agent is loaded, or has failed to import. It has a slot until the queue takes it back."""
    return await _Race(store, queue, caller, version, use, run_id).run()


@dataclass
class _Race:
    """A slow launch is not given up, as it may be an honest worker's first of a large image."""

    store: Store
    queue: Queue
    caller: Actor
    version: AgentVersion
    use: Use
    run_id: str
    _enclaves: list[Enclave] = field(default_factory=list)
    _tries: "list[asyncio.Task[Enclave]]" = field(default_factory=list)
    _failures: list[StrongroomError] = field(default_factory=list)
    _placed: float = 0  # when the latest was ordered

    async def run(self) -> Enclave:
        winner = None
        try:
            first = await self._place()
            if first.loaded:
                return (winner := first)
            self._tries.append(asyncio.create_task(self._prepare(first)))
            winner = await self._first_ready()
            for enclave in self._enclaves[: self._enclaves.index(winner)]:
                if not enclave.place.excused:
                    self._outdone(enclave)
            return winner
        finally:
            for task in self._tries:
                task.cancel()
                task.add_done_callback(lambda task: task.cancelled() or task.exception())
            for enclave in self._enclaves:
                if enclave is not winner:
                    self.queue.close(enclave)

    async def _first_ready(self) -> Enclave:
        racing, patience = {*self._tries}, self.queue.pools.patience(self.version)
        while racing:
            done, racing = await asyncio.wait(
                racing, timeout=0.5, return_when=asyncio.FIRST_COMPLETED
            )
            for task in done:
                with suppress(_Failed):
                    return task.result()
            queued = len(self._tries) > len(self._enclaves)
            if len(self._enclaves) < MOST_WORKERS and self.queue.untried(self._tried, self.version):
                if not queued and (not racing or time.monotonic() > self._placed + patience):
                    self._tries.append(task := asyncio.create_task(self._try_another()))
                    racing.add(task)
            elif queued:  # for a worker that has since gone
                racing.discard(task := self._tries.pop())
                task.cancel()
        raise self._failures[0]

    @property
    def _tried(self) -> set[str]:
        return {enclave.place.worker.actor.id for enclave in self._enclaves}

    async def _place(self) -> Enclave:
        with metrics.phase("waiting"):
            enclave = await self.queue.enclave(self.caller.id, self.version, self.use, self._tried)
        self._enclaves.append(enclave)
        self._placed = time.monotonic()
        return enclave

    async def _try_another(self) -> Enclave:
        try:
            enclave = await self._place()
        except StrongroomError:
            raise _Failed from None
        return enclave if enclave.loaded else await self._prepare(enclave)

    async def _prepare(self, enclave: Enclave) -> Enclave:
        try:
            with metrics.phase("attesting"):
                if self.run_id:  # so that a failure says where it was
                    await self.store.transact(
                        self.caller, run_records.update, self.run_id, worker=enclave.worker
                    )
                await enclave.start(self.caller, self.run_id)
        except (StrongroomError, ProtocolError) as error:
            if is_the_brokers(error):
                raise
            self._failures.append(explained(error))
            self.queue.close(enclave)
            raise _Failed from None
        self.queue.pools.timed(enclave)
        return enclave

    def _outdone(self, enclave: Enclave) -> None:
        worker = enclave.place.worker
        log.warning("The worker %s did not make a launch that another did.", worker.actor.name)
        if enclave.place.confirmed:
            worker.standing.lost(self.caller.id)
        else:
            worker.standing.bench()


class _Failed(Exception):
    pass

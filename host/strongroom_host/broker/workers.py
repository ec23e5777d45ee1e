"""The workers that are attached, their slots, and the stream to each enclave."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from strongroom_host.broker.call import Actor, Record, new_id
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import worker_pb2 as pb

NO_WORKER_SECONDS = 10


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
    orders: "asyncio.Queue[pb.Launch | None]" = field(default_factory=asyncio.Queue)
    # None tells a run that the worker left before opening its stream.
    enclaves: "dict[str, asyncio.Future[Relay | None]]" = field(default_factory=dict)


class Workers:
    def __init__(self) -> None:
        self.attached: list[Worker] = []
        self._turn = asyncio.Lock()  # serves waiting runs in order
        self._changed = asyncio.Event()

    @contextmanager
    def attach(self, actor: Actor, claims: pb.AttachRequest) -> Iterator[Worker]:
        self.attached.append(worker := Worker(actor, claims))
        self._changed.set()
        try:
            yield worker
        finally:
            self.attached.remove(worker)
            self._changed.set()
            for arrival in worker.enclaves.values():
                if not arrival.done():
                    arrival.set_result(None)

    def dismiss(self, identity_id: str | None = None) -> None:
        for worker in self.attached:
            if identity_id in (None, worker.actor.id):
                worker.orders.put_nowait(None)

    def arrive(self, actor: Actor, enclave_id: str, relay: Relay) -> None:
        """Only the worker that was told to launch an enclave can speak for it, and only once."""
        for worker in self.attached:
            arrival = worker.enclaves.get(enclave_id)
            if worker.actor.id == actor.id and arrival and not arrival.done():
                return arrival.set_result(relay)
        raise StrongroomError(Code.ACCESS_REFUSED, "This worker has no such enclave to launch.")

    @asynccontextmanager
    async def launch(
        self, version: Record, beside: Worker | None = None
    ) -> AsyncIterator[tuple[Worker, "asyncio.Future[Relay | None]"]]:
        """Holds a slot, or shares one of that worker's. Leaving ends the stream and enclave."""
        if (worker := beside or await self._free_worker()) not in self.attached:
            raise StrongroomError(Code.INTERRUPTED, "The worker went away during the run.")
        enclave_id = new_id("enclave")
        arrival = worker.enclaves[enclave_id] = asyncio.get_running_loop().create_future()
        worker.orders.put_nowait(
            pb.Launch(enclave_id=enclave_id, image=version.image, sigstruct=version.sigstruct)
        )
        try:
            yield worker, arrival
        finally:
            del worker.enclaves[enclave_id]
            self._changed.set()
            if arrival.done() and not arrival.cancelled() and (relay := arrival.result()):
                relay.done.set()

    async def _free_worker(self) -> Worker:
        clock = asyncio.get_running_loop().time
        give_up = clock() + NO_WORKER_SECONDS
        async with self._turn:
            while not (free := [it for it in self.attached if len(it.enclaves) < it.claims.slots]):
                self._changed.clear()
                busy = bool(self.attached)
                try:
                    async with asyncio.timeout_at(None if busy else give_up):
                        await self._changed.wait()
                except TimeoutError:
                    raise StrongroomError(Code.NO_WORKER, "The broker has no worker.") from None
                give_up = clock() + NO_WORKER_SECONDS if busy else give_up
            return min(free, key=lambda it: len(it.enclaves) / it.claims.slots)

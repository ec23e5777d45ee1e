"""A run in flight. Its record in the authority is the truth; this only wakes those who wait."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from strongroom_host.broker.core.runs.release import Content
from strongroom_host.broker.execution.pauses import Clock
from strongroom_host.broker.execution.workers import Place
from strongroom_proto.v1 import run_pb2 as pb


@dataclass
class ActiveRun:
    parties: set[str]  # the ids of its caller and its worker
    parent: "ActiveRun | None" = None
    released: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    news: asyncio.Event = field(default_factory=asyncio.Event)  # for its stream. See `announce`
    stop: "asyncio.Future[BaseException]" = field(default_factory=asyncio.Future)
    when_ended: Callable[[], None] = lambda: None
    place: Place | None = None
    clock: Clock | None = None

    drop_calls_to: Callable[[str], None] = lambda destination_id: None
    result: Content | None = None
    record: pb.Run | None = None  # as it ended, if it got as far as an outcome
    reusable: bool = False  # its enclave could take another task

    def halt(self, reason: BaseException) -> None:
        if not self.stop.done():
            self.stop.set_result(reason)

    def announce(self) -> None:
        """Wakes all who took `news` before now."""
        self.news.set()
        self.news = asyncio.Event()

    def end(self) -> None:
        self.released.set()
        self.ended.set()
        self.news.set()
        self.when_ended()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """While it waits for a person, so do the runs above it."""
        with ExitStack() as stack:
            if self.clock:
                stack.enter_context(self.clock.paused())
            if self.parent:
                stack.enter_context(self.parent.paused())
            yield

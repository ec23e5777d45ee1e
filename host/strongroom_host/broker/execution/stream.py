"""One run's pieces, from its enclave into the store, where its caller reads them.

Neither end waits for the other. A flood is bounded by the limits on pieces, and a caller who is
slow or gone holds nothing here.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from strongroom_host.broker.core.policy.decisions import PolicyRefusal
from strongroom_host.broker.core.runs import pieces
from strongroom_host.broker.core.runs.plans import Plan
from strongroom_host.broker.core.runs.release import Content, Outcome
from strongroom_host.broker.core.transaction import Actor
from strongroom_host.broker.store.store import Store
from strongroom_host.gateway.holdback import Holdback
from strongroom_proto.errors import StrongroomError
from strongroom_proto.v1.run_pb2 import FORMAT_JSON
from strongroom_wire import statement
from strongroom_wire.channel import MAX_RESULT
from strongroom_wire.frames import ProtocolError
from strongroom_wire.pieces import MAX_PIECE, MAX_PIECES, frame

PAUSE_SECONDS = 0.06  # after each batch
STALL_SECONDS = 0.5  # for which a plain word waits
# The pause doubles after each so many batches, so that a long run's receipt can still be read.
DOUBLING = 250
_SCANNED_AT_ONCE = 256 << 10


class Stream:
    def __init__(
        self,
        store: Store,
        caller: Actor,
        plan: Plan,
        announce: Callable[[], None],
        end_run: Callable[[BaseException], None],
    ) -> None:
        self._store, self._caller, self._plan = store, caller, plan
        self._announce, self._end_run = announce, end_run
        self.record: list[bytes] = []  # as the enclave will sign it
        self._size = self._batches = self._let_out = 0
        self._is_open, self._is_ending = True, False
        self._loop, self._next_turn = asyncio.get_running_loop(), 0.0
        self._holdback, self._arrival = Holdback(), asyncio.Event()
        self._scanner = ThreadPoolExecutor(1, "scanner")  # its own, so that it starves no other run
        self._pump = asyncio.create_task(self._keep_letting_out())

    def add(self, status: str, data: bytes) -> None:
        self._size += len(piece := frame(status, data))
        if len(data) > MAX_PIECE or self._size > MAX_RESULT or len(self.record) >= MAX_PIECES:
            raise ProtocolError("the enclave emitted more than it may")
        self.record.append(piece)
        self._arrival.set()

    async def finish(self, outcome: Outcome) -> Outcome:
        """Lets out the last pieces. Without a result, a tail that is still in doubt is dropped."""
        self._is_ending = True
        self._arrival.set()
        await self._pump
        if not self.record:
            return outcome
        try:
            across = await self._let_out_the_rest(outcome.ending)
        except PolicyRefusal as refusal:
            outcome, across = replace(outcome, ending=refusal, failure=None), frozenset()
        unseen = self.record[self._let_out :]
        rest = await asyncio.to_thread(statement.commit_to_pieces, self._plan.salts, unseen)
        return replace(outcome, rest_of_pieces=rest, detected_with_pieces=across)

    def close(self) -> None:
        self._pump.cancel()
        self._scanner.shutdown(wait=False)

    async def _keep_letting_out(self) -> None:
        holdback, stalls_at = self._holdback, None
        try:
            while self._is_open and not self._is_ending:
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(stalls_at):
                        await self._arrival.wait()
                if self._is_ending:
                    return
                await self._scan_more()
                if holdback.clear > self._let_out:
                    stalls_at = None
                if stalls_at and self._loop.time() >= stalls_at:
                    holdback.excuse_plain_words()
                    stalls_at = None
                elif not stalls_at and holdback.clear < holdback.count:
                    stalls_at = self._loop.time() + STALL_SECONDS
                await self._commit(holdback.clear)
        except PolicyRefusal:
            return  # in a session, which a stop would end. `finish` has it refused again
        except Exception as failure:
            self._is_open = False
            self._end_run(failure)

    async def _let_out_the_rest(self, ending: Content | StrongroomError) -> frozenset[str]:
        """Gives what the scanner finds where the pieces meet the result."""
        holdback = self._holdback
        while self._is_open and holdback.count < len(self.record):
            await self._scan_more()
            if holdback.count < len(self.record):
                await self._commit(holdback.clear)
        if not self._is_open:
            return frozenset()
        if not isinstance(ending, Content):
            await self._commit(holdback.clear)
            return frozenset()
        result = frame("json" if ending.format == FORMAT_JSON else "bytes", ending.data)
        across = await self._loop.run_in_executor(self._scanner, holdback.found_with, result)
        await self._commit(len(self.record), across)
        return across if self._is_open else frozenset()

    async def _scan_more(self) -> None:
        await self._wait_for_turn()
        end, size = self._holdback.count, 0
        while end < len(self.record) and size < _SCANNED_AT_ONCE:
            end, size = end + 1, size + len(self.record[end])
        if end == len(self.record):
            self._arrival.clear()
        if more := self.record[self._holdback.count : end]:
            await self._loop.run_in_executor(self._scanner, self._holdback.feed, more)

    async def _commit(self, count: int, across: frozenset[str] = frozenset()) -> None:
        """Of the first `count` pieces, those that have not left."""
        if count > self._let_out:
            await self._wait_for_turn()
            data = b"".join(self.record[self._let_out : count])
            batch = pieces.Batch(data, self._holdback.found | across)
            stops_the_run = not self._is_ending and not self._plan.session
            work = pieces.release_batch_or_fail if stops_the_run else pieces.release_batch
            answer = await self._store.transact(self._caller, work, self._plan, batch)
            if isinstance(answer, StrongroomError):
                raise StrongroomError(answer.code, answer.message, answer.hint)
            self._is_open = answer
            if answer:
                self._batches, self._let_out = self._batches + 1, count
            self._announce()
        self._next_turn = self._loop.time() + PAUSE_SECONDS * 2 ** (self._batches // DOUBLING)

    async def _wait_for_turn(self) -> None:
        await asyncio.sleep(self._next_turn - self._loop.time())

"""A dataset's file as a seekable stream, decrypted as it is read."""

import io
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from strongroom_enclave.link import Link
from strongroom_wire.age import PayloadError
from strongroom_wire.age.payload import CHUNK, SEALED_CHUNK, Payload, chunk_count
from strongroom_wire.channel import MAX_CHUNKS, MAX_TOGETHER
from strongroom_wire.frames import MAX_BODY

_IN_FLIGHT = 3


class _Asked(NamedTuple):
    start: int
    end: int
    segment: dict[str, Any]
    first: int
    collect: Callable[[], bytes]


class SmallFiles:
    """Fetches small segments in batches when the agent reads them in order.

    Batches grow while the reads stay in order, so random access wastes little. Only ciphertext is
    held, which `Reader` authenticates. If threads race, a read is simply repeated.
    """

    def __init__(self, inputs: Mapping[str, Any], link: Link) -> None:
        self._inputs, self._link = inputs, link
        self._held: dict[int, bytes] = {}
        self._last, self._ahead = -2, 1

    def take(self, number: int) -> bytes | None:
        follows, self._last = number == self._last + 1, number
        if sealed := self._held.pop(number, None):
            return sealed
        self._ahead = min(self._ahead * 8, MAX_TOGETHER) if follows else 1
        ends = [0]
        for later in range(number, number + self._ahead):
            if later not in self._sizes or ends[-1] + self._sizes[later] > MAX_BODY:
                break
            ends.append(ends[-1] + self._sizes[later])
        if len(ends) < 3:
            return None
        whole = self._link.read_together(number, len(ends) - 1)
        self._held = {
            at: whole[start:end] for at, (start, end) in enumerate(pairwise(ends), number)
        }
        return self._held.pop(number, None)

    @cached_property
    def _sizes(self) -> dict[int, int]:
        """The encrypted size of each segment that is a single chunk."""
        return {
            segment["number"]: segment["size"] + SEALED_CHUNK - CHUNK
            for given in self._inputs.values()
            for segments in given["files"].values()
            for segment in segments
            if segment["size"] <= CHUNK
        }


class Reader(io.RawIOBase):
    """Sizes and keys come through the channel, so the host cannot truncate or swap a file."""

    def __init__(
        self, name: str, segments: list[dict[str, Any]], link: Link, small: SmallFiles
    ) -> None:
        self.name = name
        self._segments, self._link, self._small = segments, link, small
        self._starts = [0, *accumulate(segment["size"] for segment in segments)]
        self._position = 0
        self._window, self._window_start = memoryview(b""), 0
        self._ahead = 1
        self._asked: deque[_Asked] = deque()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._starts[-1])[whence]
        if position < 0:
            raise OSError(22, "cannot seek before the start")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        piece = self._take(len(buffer))
        buffer[: len(piece)] = piece
        return len(piece)

    def readall(self) -> bytes:
        whole = io.BytesIO()
        while piece := self._take(self._starts[-1]):
            whole.write(piece)
        return whole.getvalue()

    def _take(self, size: int) -> memoryview:
        if self._position >= self._starts[-1]:
            return memoryview(b"")
        if not 0 <= self._position - self._window_start < len(self._window):
            self._fetch()
        piece = self._window[self._position - self._window_start :][:size]
        self._position += len(piece)
        return piece

    def _fetch(self) -> None:
        in_sequence = self._position == self._window_start + len(self._window)
        self._ahead = min(self._ahead * 4, MAX_CHUNKS) if in_sequence else 1
        if not in_sequence or not self._asked:
            self._asked.clear()
            self._ask(self._position)
        # In a long sequential read, request ahead so that data arrives while the agent works.
        while self._ahead == MAX_CHUNKS and self._window and len(self._asked) <= _IN_FLIGHT:
            end = self._asked[-1].end
            if end == self._starts[-1] or self._link.unanswered > _IN_FLIGHT:
                break
            self._ask(end)
        start, end, segment, first, collect = self._asked.popleft()
        sealed, window = memoryview(collect()), memoryview(bytearray(end - start))
        payload = Payload(bytes.fromhex(segment["key"]), bytes.fromhex(segment["nonce"]))
        try:
            for n in range(chunk_count(end - start)):
                payload.open_into(
                    first + n,
                    sealed[n * SEALED_CHUNK :][:SEALED_CHUNK],
                    window[n * CHUNK :][:CHUNK],
                    last=first + n + 1 == chunk_count(segment["size"]),
                )
        except PayloadError:
            # Do not raise: an agent that caught the exception would answer from partial data.
            self._link.finish({"status": "data_corrupt"})
        self._window, self._window_start = window, start

    def _ask(self, position: int) -> None:
        index = bisect_right(self._starts, position) - 1
        segment, first = self._segments[index], (position - self._starts[index]) // CHUNK
        start = self._starts[index] + first * CHUNK
        end = min(start + self._ahead * CHUNK, self._starts[index + 1])
        if segment["size"] <= CHUNK and (sealed := self._small.take(segment["number"])):
            collect: Callable[[], bytes] = partial(bytes, sealed)
        else:
            collect = self._link.ask_for_chunks(segment["number"], first, chunk_count(end - start))
        self._asked.append(_Asked(start, end, segment, first, collect))

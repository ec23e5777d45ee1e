"""Content that can be read only once: a pipe, a caller's stream, or what a producer yields."""

import io
from collections.abc import Iterator
from http.client import HTTPResponse
from typing import TYPE_CHECKING, Literal, Protocol, runtime_checkable

from strongroom._datasets.sources.origins import SAMPLE, Origin, empty
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import PIECE

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


@runtime_checkable
class Readable(Protocol):
    def read(self, size: int, /) -> object: ...


class Stream(Origin):
    def __init__(self, label: str, pieces: Iterator[object], hint_if_empty: str = "") -> None:
        super().__init__(label)
        self._reader: io.BufferedReader = io.BufferedReader(_Joined(pieces), PIECE)
        self._hint_if_empty, self._sample = hint_if_empty, b""

    def is_file(self) -> bool:
        return False

    def open(self, mode: Literal["rb"]) -> io.BufferedReader:
        """Waits for the first MiB. No bytes at all is how many producers fail, so it is refused."""
        self._sample = self._sample or self._reader.peek()[:SAMPLE]
        if not self._sample:
            raise empty(self, self._hint_if_empty)
        return self._reader

    def sample(self) -> bytes:
        return self._sample


def pieces_of(stream: Readable) -> Iterator[object]:
    """Text becomes UTF-8. The stream is left open."""
    while (piece := stream.read(PIECE)) not in (b"", ""):
        yield piece.encode() if isinstance(piece, str) else piece
    if isinstance(stream, HTTPResponse) and stream.length:  # it does not raise when it is cut
        message = f"The response ended {stream.length:,} bytes early, so no version was added."
        raise StrongroomError(Code.INTERRUPTED, message)


class _Joined(io.RawIOBase):
    """A read is short only at the end, so that a format is never judged by too few bytes."""

    def __init__(self, pieces: Iterator[object]) -> None:
        self._pieces, self._rest = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        into, filled = memoryview(buffer), 0
        while filled < len(into) and (self._rest or self._advance()):
            size = min(len(self._rest), len(into) - filled)
            into[filled : filled + size], self._rest = self._rest[:size], self._rest[size:]
            filled += size
        return filled

    def _advance(self) -> bool:
        for piece in self._pieces:
            if not isinstance(piece, bytes | bytearray | memoryview):
                message = (
                    f"The stream gave {type(piece).__name__} instead of bytes, so no version was "
                    "added."
                )
                hint = "Give an iterator of bytes, or a file that blocks until it has data."
                raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
            self._rest = memoryview(bytes(piece))
            return True
        return False

"""Holds what is about to be uploaded, in a temporary file under a key that is only in memory."""

import io
import os
from bisect import bisect_right
from typing import IO, TYPE_CHECKING, NamedTuple

from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import PIECE
from strongroom_wire.age.payload import NONCE_SIZE, Payload

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer


class Block(NamedTuple):
    offset: int  # which is its nonce too, as no two blocks share one
    size: int


class Spool:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._cipher = file, Payload(os.urandom(16), os.urandom(NONCE_SIZE))

    def put(self, data: bytes) -> Block:
        try:
            offset = self._file.seek(0, io.SEEK_END)
            size = self._file.write(self._cipher.seal(offset, data, last=False))
            self._file.flush()
        except OSError as error:
            message = f"The temporary files for the upload cannot be written: {error.strerror}."
            hint = (
                "Set TMPDIR to a folder with enough free space. The temporary files are encrypted."
            )
            raise StrongroomError(Code.STORAGE_FAILED, message, hint) from None
        return Block(offset, size)

    def get(self, block: Block) -> bytes:
        self._file.seek(block.offset)
        return self._cipher.open(block.offset, self._file.read(block.size), last=False)


class SpooledFile(io.RawIOBase):
    """Written once and then finished, after which it can be opened many times."""

    def __init__(self, spool: Spool) -> None:
        self._spool, self._unsaved = spool, bytearray()
        self._blocks, self._starts = list[Block](), [0]

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._starts[-1] + len(self._unsaved)

    def write(self, data: "ReadableBuffer") -> int:
        self._unsaved += (given := memoryview(data))
        if len(self._unsaved) >= PIECE:
            self.finish()
        return given.nbytes

    def finish(self) -> None:
        if self._unsaved:
            self._blocks.append(self._spool.put(bytes(self._unsaved)))
            self._starts.append(self.tell())
            self._unsaved = bytearray()

    def open(self) -> io.BufferedReader:
        return io.BufferedReader(_Reader(self._spool, self._blocks, self._starts), PIECE)


class _Reader(io.RawIOBase):
    def __init__(self, spool: Spool, blocks: list[Block], starts: list[int]) -> None:
        self._spool, self._blocks, self._starts, self._position = spool, blocks, starts, 0
        self._last = -1, memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = (0, self._position, self._starts[-1])[whence] + offset
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if (number := bisect_right(self._starts, self._position) - 1) == len(self._blocks):
            return 0
        if self._last[0] != number:
            self._last = number, memoryview(self._spool.get(self._blocks[number]))
        into = memoryview(buffer)
        data = self._last[1][self._position - self._starts[number] :][: len(into)]
        into[: len(data)] = data
        self._position += len(data)
        return len(data)

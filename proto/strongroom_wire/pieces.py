"""What an agent emits. A framed piece is its format (1 byte), its length (4 bytes) and its data."""

import struct
from collections.abc import Iterator

from strongroom_wire.frames import ProtocolError

MAX_PIECE = 1 << 20
MAX_PIECES = 200_000  # in one run
JSON, BYTES = b"j", b"b"

_HEADER = struct.Struct(">cI")


def frame(status: str, data: bytes) -> bytes:
    """`status` is "json" or "bytes", as for a result."""
    return _HEADER.pack(JSON if status == "json" else BYTES, len(data)) + data


def data_of(piece: bytes) -> bytes:
    return piece[_HEADER.size :]


def split(batch: bytes) -> Iterator[bytes]:
    """The framed pieces that were joined to make it."""
    start = 0
    while start + _HEADER.size <= len(batch):
        form, size = _HEADER.unpack_from(batch, start)
        if form not in (JSON, BYTES) or (end := start + _HEADER.size + size) > len(batch):
            break
        yield batch[start:end]
        start = end
    if start < len(batch):
        raise ProtocolError("a piece is malformed")

"""Reading what auditors keep, and fetching it from a broker."""

import json
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from strongroom_cli.options import read_bytes, read_text
from strongroom_proto.errors import Code, StrongroomError

if TYPE_CHECKING:
    from strongroom._connection import Connection
    from strongroom_attestation.log.checkpoint import Checkpoint, LogKey
    from strongroom_attestation.receipt.documents import Trust

TrustFile = Annotated[Path, typer.Option("--trust", help="From `trust export`.")]
OptionalTrust = Annotated[
    Path | None, typer.Option("--trust", help="From `trust export`. [default: the broker's word]")
]
Checkpoints = Annotated[
    list[Path] | None, typer.Option("--checkpoint", help="One that you kept. May be repeated.")
]


def read_trust(path: Path) -> "Trust":
    from strongroom_attestation.receipt.documents import Trust

    return Trust.read(read_bytes(path, 1 << 20))


def read_checkpoint(path: Path, key: "LogKey") -> "Checkpoint":
    from strongroom_attestation.log.checkpoint import MAX_NOTE

    lines = read_text(str(path), MAX_NOTE, "The checkpoint").strip().split("\n")
    return key.open("".join(f"{it.rstrip()}\n" for it in lines))


def lines_in(path: Path) -> Iterator[bytes]:
    from strongroom_attestation.receipt.bundle import lines_of

    with path.open("rb") as file:
        if (
            not (start := file.peek(4).removeprefix(b"\xef\xbb\xbf")).startswith(b"{")
            or b"\0" in start[:2]
        ):
            message = f"{path} is not a log in UTF-8, as `log export` writes it."
            raise StrongroomError(Code.INVALID_ARGUMENT, message, "Export it again.")
        yield from lines_of(file)


def brokers_trust(broker: "Connection") -> "Trust":
    from strongroom._witness import Witness
    from strongroom_attestation.receipt.documents import Trust
    from strongroom_proto.v1.broker_pb2 import GetStatusRequest

    status = broker.broker.GetStatus(GetStatusRequest())
    return Trust(Witness(broker).key, status.key, status.root * status.simulated)


def brokers_lines(broker: "Connection", start: int = 0) -> Iterator[bytes]:
    """As an export has them."""
    from strongroom_attestation.log.replay import checkpoint_line
    from strongroom_proto.v1.log_pb2 import ReadLogRequest

    with broker.errors():
        for batch in broker.log.ReadLog(ReadLogRequest(start_index=start)):
            yield from (f"{it}\n".encode() for it in batch.entries)
            if batch.checkpoint:
                yield checkpoint_line(batch.checkpoint)


def entries(
    broker: "Connection", within: tuple[datetime, datetime] | None = None, **filters: Any
) -> Iterator[dict[str, Any]]:
    """On the broker's word."""
    from strongroom._connection import pages
    from strongroom_proto.v1.log_pb2 import ListLogEntriesRequest

    request = ListLogEntriesRequest(page_size=500, **filters)
    if within:
        request.start_time.FromDatetime(within[0])
        request.end_time.FromDatetime(within[1])
    for page in pages(broker.log.ListLogEntries, request):
        yield from map(json.loads, page.entries)

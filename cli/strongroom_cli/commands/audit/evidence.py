"""Reading what auditors keep."""

from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from strongroom_attestation.log.checkpoint import MAX_NOTE, Checkpoint, LogKey
from strongroom_attestation.log.replay import Replay
from strongroom_attestation.receipt.documents import Trust
from strongroom_cli import progress
from strongroom_cli.arguments.inputs import read_bytes, read_text
from strongroom_cli.arguments.options import wrong_usage

TrustFile = Annotated[Path, typer.Option("--trust", help="From `trust export` or `steward trust`.")]
OptionalTrust = Annotated[
    Path | None, typer.Option("--trust", help="From `trust export`. [default: the broker's word]")
]
Checkpoints = Annotated[
    list[Path] | None, typer.Option("--checkpoint", help="One that you kept. May be repeated.")
]


def read_trust(path: Path) -> Trust:
    return Trust.read(read_bytes(path, 1 << 20))


def read_checkpoint(path: Path, key: LogKey) -> Checkpoint:
    lines = read_text(str(path), MAX_NOTE, "The checkpoint").strip().split("\n")
    return key.open("".join(f"{line.rstrip()}\n" for line in lines))


def read_checkpoints(paths: list[Path] | None, key: LogKey) -> list[Checkpoint]:
    return [read_checkpoint(path, key) for path in paths or ()]


def lines_in(path: Path) -> Iterator[bytes]:
    from strongroom_attestation.receipt.bundle import lines_of

    with path.open("rb") as file:
        start = file.peek(4).removeprefix(BOM_UTF8)
        if not start.startswith(b"{") or b"\0" in start[:2]:
            message = f"{path} is not a log in UTF-8, as `log export` writes it."
            raise wrong_usage(message, "Export it again.")
        yield from lines_of(file)


def replayed(replay: Replay, lines: Iterable[bytes]) -> Checkpoint:
    for line in lines:
        replay.read(line)
    return replay.finish()


def replay_file(replay: Replay, path: Path) -> Checkpoint:
    with progress.bar("Replaying", "bytes") as bar:
        return replayed(replay, bar.counting(lines_in(path), path.stat().st_size, len))

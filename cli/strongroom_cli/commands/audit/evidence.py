"""Reading what auditors keep."""

from pathlib import Path
from typing import Annotated

import typer

from strongroom._audit.evidence import lines_in as lines_in
from strongroom._audit.evidence import open_checkpoint
from strongroom._audit.evidence import read_trust as read_trust
from strongroom._audit.evidence import replayed as replayed
from strongroom_attestation.log.checkpoint import MAX_NOTE, Checkpoint, LogKey
from strongroom_attestation.log.replay import Replay
from strongroom_cli import progress
from strongroom_cli.arguments.inputs import read_text

TrustFile = Annotated[
    Path, typer.Option("--trust", help="A trust file, from `trust export` or `steward trust`.")
]
OptionalTrust = Annotated[
    Path | None,
    typer.Option(
        "--trust",
        help="A trust file, from `trust export`. [default: trust the keys that the broker reports]",
    ),
]
Checkpoints = Annotated[
    list[Path] | None,
    typer.Option(
        "--checkpoint",
        help="A checkpoint that you saved earlier, which the log must extend. May be repeated.",
    ),
]


def read_checkpoint(path: Path, key: LogKey) -> Checkpoint:
    return open_checkpoint(read_text(str(path), MAX_NOTE, "The checkpoint"), key)


def read_checkpoints(paths: list[Path] | None, key: LogKey) -> list[Checkpoint]:
    return [read_checkpoint(path, key) for path in paths or ()]


def replay_file(replay: Replay, path: Path) -> Checkpoint:
    with progress.bar("Replaying", "bytes") as bar:
        return replayed(replay, bar.counting(lines_in(path), path.stat().st_size, len))

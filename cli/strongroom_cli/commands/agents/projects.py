"""Gathering what is uploaded for a project."""

from collections.abc import Callable
from pathlib import Path

from strongroom import _project
from strongroom._profiles import default_home
from strongroom._source import Source
from strongroom_cli import output, progress
from strongroom_proto.target import COMPILING, SANDBOX, WHEELS
from strongroom_proto.v1.agent_pb2 import Base


def gather(folder: Path, base: Callable[[], Base]) -> Source:
    with progress.bar("Gathering source and wheels"):
        source = _project.gather(folder, base, default_home() / "wheels")
    output.notices(source.notices())
    return source


def warn_of_compiling(source: Source) -> None:
    """Before a broker builds it, as only the broker knows whether this is the first time."""
    if any(path.startswith(WHEELS + SANDBOX) for path in source.files):
        output.notice(COMPILING)

"""Gathering what is uploaded for a project."""

from collections.abc import Callable
from pathlib import Path

from strongroom import _project
from strongroom._profiles import default_home
from strongroom._source import Source
from strongroom_cli import output, progress
from strongroom_proto.v1.agent_pb2 import Base


def gather(folder: Path, base: Callable[[], Base]) -> Source:
    with progress.bar("Gathering source and wheels"):
        source = _project.gather(folder, base, default_home() / "wheels")
    output.notices(source.notices())
    return source

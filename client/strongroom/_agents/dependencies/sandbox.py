"""Fetching the wheels that a base pins for the sandbox, from the project's own indexes."""

from pathlib import Path

from strongroom._agents.dependencies import wheels
from strongroom._agents.dependencies.declared import Declared
from strongroom._agents.dependencies.lock import Lock, Wanted
from strongroom._agents.dependencies.requirements import pyproject_of, table
from strongroom_proto import target
from strongroom_proto.errors import StrongroomError
from strongroom_proto.v1.agent_pb2 import Base


def is_wanted(folder: Path) -> bool:
    return table(pyproject_of(folder), "tool", "strongroom", "sandbox") is True


def fetch(folder: Path, base: Base, cache: Path) -> list[Wanted]:
    """They are apart from the project's lock, so an agent may have another wasmtime of its own."""
    pinned = target.require_sandbox(base.sandbox_wheels)
    releases = {"==".join(target.release_of(file)): pinned[file] for file in sorted(pinned)}
    text = "".join(f"{release} --hash=sha256:{sha256}\n" for release, sha256 in releases.items())
    try:
        return wheels.fetch_all(Lock(folder, "the base's pins", text, Declared()), base, cache)
    except StrongroomError as error:
        hint = f"`sandbox = true` needs {' and '.join(pinned)} from the project's package index."
        raise StrongroomError(error.code, error.message, hint) from None

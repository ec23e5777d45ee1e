"""Checks that the wheels which a lock gave are what the project and its other locks ask for."""

import re
import tomllib
import zipfile
from collections.abc import Iterator
from email import message_from_bytes
from pathlib import Path

from packaging.utils import canonicalize_name, canonicalize_version

from strongroom._agents.dependencies.declared import in_requirements_txt, parse
from strongroom._agents.dependencies.lock import Lock, Wanted, require_satisfied, tool_locks
from strongroom._agents.dependencies.requirements import read, reading
from strongroom_proto import target
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.poetry import Dependency
from strongroom_proto.v1.agent_pb2 import Base


def require_fresh(lock: Lock, fetched: list[Wanted], base: Base) -> None:
    """uv has done this already for a project that it reads itself."""
    if not lock.declared:
        return
    asked, markers = list(lock.declared.dependencies), target.markers(base)
    if lock.name.startswith("pylock."):
        # Nothing was resolved, and this lock does not record which extras it was made for.
        asked += in_requirements_txt(lock.folder, markers)
        wheels = {file.release[0]: Path(file.place) for file in fetched if file.sha256}
        for dependency in [*asked]:
            if dependency.extras and dependency.name in wheels:
                asked += _needed_by_extras(wheels[dependency.name], dependency.extras, markers)
    require_satisfied(lock, asked, dict(file.release for file in fetched))


def _needed_by_extras(
    wheel: Path, extras: tuple[str, ...], markers: dict[str, str]
) -> Iterator[Dependency]:
    try:
        with zipfile.ZipFile(wheel) as archive:
            pattern = re.compile(r"[^/]+\.dist-info/METADATA")
            (name,) = filter(pattern.fullmatch, archive.namelist())
            texts = message_from_bytes(archive.read(name)).get_all("Requires-Dist", [])
        dependencies = [*map(parse, texts)]
    except (zipfile.BadZipFile, ValueError):
        message = f"The metadata of the wheel with the SHA-256 {wheel.name} cannot be read."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Lock another version.") from None
    for dependency in dependencies:
        for_extra = any(dependency.applies(markers | {"extra": extra}) for extra in extras)
        if for_extra and not dependency.applies(markers):
            yield Dependency(dependency.name)


def require_agreement(project: Path, lock: Lock, installed: dict[str, str]) -> None:
    """Where two tools have locked a package differently, nothing says which the author tested."""
    for other in tool_locks(project):
        if other == lock.name:
            continue
        locked = _versions_in(project / other)
        for name in sorted(locked.keys() & installed.keys()):
            same = canonicalize_version(installed[name]) in map(canonicalize_version, locked[name])
            if installed[name] and not same:
                message = (
                    f"The project's locks disagree: {lock.name} has {name} {installed[name]}, and "
                    f"{other} has {' and '.join(sorted(locked[name]))}."
                )
                hint = "Delete the lock that you no longer use, or export one from the other."
                raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)


def _versions_in(path: Path) -> dict[str, set[str]]:
    versions: dict[str, set[str]] = {}
    with reading(
        f"{path.name} cannot be read.",
        "Delete that file, or create it again with the tool that wrote it.",
    ):
        document = tomllib.loads(read(path))
        for entry in document.get("package") or document.get("packages") or ():
            if version := entry.get("version"):
                versions.setdefault(canonicalize_name(entry["name"]), set()).add(str(version))
    return versions

"""Reads poetry.lock and pdm.lock. They give versions and hashes, but not where the files are."""

import tomllib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from packaging.markers import Marker
from packaging.utils import canonicalize_name
from packaging.version import Version

from strongroom._agents.dependencies.declared import parse
from strongroom._agents.dependencies.requirements import file_name_in, reading, table
from strongroom_proto import poetry, target
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.poetry import Dependency
from strongroom_proto.v1.agent_pb2 import Base

POETRY, PDM = "poetry.lock", "pdm.lock"
RELOCK = {POETRY: "Run `poetry lock`.", PDM: "Run `pdm lock`."}

# Where each file gives the version of its format, and the newest major version that is known.
_FORMATS = {POETRY: ("lock-version", 2), PDM: ("lock_version", 4)}

_Entry = dict[str, Any]


@dataclass(frozen=True)
class Pins:
    versions: dict[str, str]  # of each package, on the base
    hashes: dict[str, str]  # from a file's name to its SHA-256


def read_pins(name: str, text: str, asked: list[Dependency], base: Base) -> Pins:
    """`asked` is what the project itself needs."""
    with reading(f"{name} cannot be read.", RELOCK[name]):
        document = tomllib.loads(text)
        _require_usable(name, document.get("metadata", {}), base)
        return _pins(document.get("package", []), asked, target.markers(base))


def _require_usable(name: str, metadata: _Entry, base: Base) -> None:
    key, newest = _FORMATS[name]
    if Version(metadata.get(key, "1")).major > newest:
        message = f"{name} has the format {metadata[key]}, which is newer than Strongroom knows."
        hint = "Export it as pylock.toml, or upgrade Strongroom."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
    pythons = " || ".join(map(_pythons, metadata.get("targets") or [metadata]))
    if not poetry.allows_python(pythons, base.python):
        message = f"{name} is for Python {pythons}, and the base has {base.python}."
        hint = f"Allow that version in pyproject.toml. {RELOCK[name]}"
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)


def _pins(entries: list[_Entry], asked: list[Dependency], markers: Mapping[str, str]) -> Pins:
    candidates: dict[str, list[_Entry]] = {}
    for entry in entries:
        candidates.setdefault(canonicalize_name(entry["name"], validate=True), []).append(entry)
    versions = {}
    for name, choices in candidates.items():
        if len({entry["version"] for entry in choices}) > 1:
            for test in _tests(name, entries, asked, markers):
                choices = [*filter(test, choices)] or choices
        versions[name] = str(max(Version(entry["version"]) for entry in choices))
    hashes = {
        file.get("file") or file_name_in(file["url"]): file["hash"].removeprefix("sha256:")
        for entry in entries
        for file in entry.get("files", ())
        if file["hash"].startswith("sha256:")
    }
    return Pins(versions, hashes)


def _tests(
    name: str, entries: list[_Entry], asked: list[Dependency], markers: Mapping[str, str]
) -> Iterator[Callable[[_Entry], bool]]:
    """A lock may have a version for each Python or system. These tell which is the base's."""

    def is_for_base(entry: _Entry) -> bool:
        marker = entry.get("markers") or entry.get("marker")
        marker = table(marker, "main") if isinstance(marker, dict) else marker
        fits = poetry.allows_python(_pythons(entry), markers["python_full_version"])
        return fits and (not marker or Marker(marker).evaluate(markers))

    def allowed_by(dependency: Dependency) -> Callable[[_Entry], bool]:
        return lambda entry: dependency.allows(entry["version"])

    yield lambda entry: not {"main", "default"}.isdisjoint(entry.get("groups", ()))
    yield is_for_base
    # Poetry 1 wrote no markers, so there only what asks for the package can tell.
    yield from (allowed_by(dependency) for dependency in asked if dependency.name == name)
    for parent in filter(is_for_base, entries):
        listed = parent.get("dependencies", [])
        needed = poetry.dependencies_in(listed) if isinstance(listed, dict) else map(parse, listed)
        for dependency in needed:
            if dependency.name == name and dependency.applies(markers):
                yield allowed_by(dependency)


def _pythons(entry: _Entry) -> str:
    return str(entry.get("python-versions") or entry.get("requires_python") or "*")

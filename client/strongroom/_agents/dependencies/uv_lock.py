"""Which uv.lock is a project's, and whether it is still true of it.

`uv lock --check` is no use here: it also fails when the index is a mirror of the one in the lock.
"""

import tomllib
from collections.abc import Iterable
from glob import glob
from itertools import chain
from pathlib import Path
from typing import Any

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from strongroom._agents.dependencies.requirements import pyproject_of, reading, table
from strongroom_proto.errors import Code, StrongroomError

NAME = "uv.lock"
RELOCK = "Run `uv lock`."


def top_of(project: Path) -> Path:
    """The root of the uv workspace that the project is a member of, or else the project."""
    own = project.resolve()
    top = next((parent for parent in own.parents if (parent / "pyproject.toml").is_file()), own)
    workspace = table(pyproject_of(top), "tool", "uv", "workspace")

    def among(key: str) -> bool:
        patterns = map(str, table(workspace, key) or ())
        found = (glob(pattern, root_dir=top, recursive=True) for pattern in patterns)
        return any((top / folder).resolve() == own for folder in chain.from_iterable(found))

    return top if among("members") and not among("exclude") else project


def require_fresh(top: Path, text: str, project: Path, markers: dict[str, str]) -> str:
    """The lock in `top` records what each local package asked for. Returns the project's name."""
    unreadable = f"{top / NAME}, or the dependencies that it was made from, cannot be read."
    with reading(unreadable, RELOCK):
        local = {
            place: package
            for package in tomllib.loads(text)["package"]
            if (place := _place(top, package["source"]))
        }
        if project.resolve() not in local:
            message = f"{top / NAME} does not have the project {project}."
            raise StrongroomError(Code.INVALID_ARGUMENT, message, RELOCK)
        for folder, package in local.items():
            recorded = table(package, "metadata", "requires-dist") or []
            if changed := _changed(folder, top, recorded, markers):
                message = (
                    f"{NAME} does not satisfy {folder / 'pyproject.toml'}, where "
                    f"{min(changed)} was added, changed or removed."
                )
                raise StrongroomError(Code.INVALID_ARGUMENT, message, RELOCK)
        return str(local[project.resolve()]["name"])


def _changed(folder: Path, top: Path, recorded: list[Any], markers: dict[str, str]) -> set[str]:
    """Markers are compared by their effect on the base, as uv rewrites them."""
    document = pyproject_of(folder) if folder.is_dir() else {}
    project = document.get("project", {})
    if not project or {"dependencies", "optional-dependencies"} & {*project.get("dynamic", ())}:
        return set()  # only its build backend could say
    extras = {"": [], **project.get("optional-dependencies", {})}
    changed = set()
    for name, source in (table(document, "tool", "uv", "sources") or {}).items():
        places = {
            _place(top, entry) for entry in recorded if entry["name"] == canonicalize_name(name)
        }
        if places and (path := table(source, "path")) and (folder / path).resolve() not in places:
            changed.add(name)
    # uv records no range of versions for what does not come from an index.
    ranged = {
        entry["name"]
        for entry in recorded
        if not ({"url", "git"} & entry.keys() or _place(top, entry))
    }

    def terms(name: str, extras: Iterable[str], versions: object) -> tuple[str, object, object]:
        name = canonicalize_name(name)
        return name, frozenset(map(canonicalize_name, extras)), name in ranged and versions

    for extra, more in extras.items():
        where = markers | {"extra": extra}
        asked = {
            terms(requirement.name, requirement.extras, requirement.specifier)
            for requirement in map(Requirement, [*project.get("dependencies", ()), *more])
            if not requirement.marker or requirement.marker.evaluate(where)
        }
        locked = {
            terms(entry["name"], entry.get("extras", ()), SpecifierSet(entry.get("specifier", "")))
            for entry in recorded
            if "marker" not in entry or Marker(entry["marker"]).evaluate(where)
        }
        changed |= {name for name, *_ in asked ^ locked}
    return changed


def _place(top: Path, source: dict[str, str]) -> Path | None:
    for kind in ("virtual", "editable", "directory", "path"):
        if kind in source:
            return (top / source[kind]).resolve()
    return None

"""What a project and its local packages ask for on a base, in whichever table they say it."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from strongroom._agents.dependencies.requirements import (
    is_dynamic,
    local_path,
    pyproject_of,
    requirements_of,
    table,
)
from strongroom_proto import poetry
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.poetry import Dependency


@dataclass
class Declared:
    """A local package is in `folders`, and what it asks for is among the `dependencies`."""

    dependencies: list[Dependency] = field(default_factory=list)
    folders: dict[str, str] = field(default_factory=dict)  # name to path, from the project


def needs_translation(folder: Path) -> bool:
    """Whether the dependencies are in Poetry's table, which uv reads only by running Poetry."""
    document = pyproject_of(folder)
    in_poetry = table(document, "tool", "poetry") and not table(document, "project", "dependencies")
    return bool(in_poetry or poetry_dependencies(folder))


def poetry_dependencies(folder: Path) -> list[Dependency]:
    return poetry.main_dependencies(pyproject_of(folder), str(folder / "pyproject.toml"))


def unused_in_poetry_table(folder: Path) -> list[str]:
    """Beside [project]'s list, Poetry's table only adds details to the names in that list."""
    listed = {dependency.name for dependency in _standard(folder, ())}
    required = (dependency for dependency in poetry_dependencies(folder) if not dependency.optional)
    return sorted({dependency.name for dependency in required} - listed) if listed else []


def declared_by(project: Path, markers: Mapping[str, str]) -> Declared:
    declared, seen = Declared(), set()

    def visit(folder: Path, extras: tuple[str, ...]) -> None:
        if (key := (folder.resolve(), extras)) in seen:
            return
        seen.add(key)
        asked = _asked_by(folder, extras, markers)
        places = {dependency.name: dependency.place for dependency in asked if dependency.place}
        own_name = canonicalize_name(str(_name_of(folder)))
        for dependency in asked:
            name, place = dependency.name, places.get(dependency.name, "")
            if place.startswith(("git+", "hg+", "svn+", "bzr+")):
                message = f"{name} comes from a repository, and Strongroom does not build packages."
                hint = "Build a wheel of it, or clone it, and depend on that file or folder."
                raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
            if name == own_name and dependency.extras:
                visit(folder, dependency.extras)
            elif not place or place.startswith(("http://", "https://")):
                declared.dependencies.append(replace(dependency, place=place))
            elif (path := local_path(folder, place)).is_file():
                relative = Path(os.path.relpath(path, project)).as_posix()
                declared.dependencies.append(replace(dependency, place=f"./{relative}"))
            else:
                _require_static(path)
                declared.folders[name] = os.path.relpath(path, project)
                visit(path, dependency.extras)

    visit(project, ())
    wheels = [asked for asked in declared.dependencies if asked.name not in declared.folders]
    return Declared(wheels, declared.folders)


def in_requirements_txt(folder: Path, markers: Mapping[str, str]) -> list[Dependency]:
    """The lines that name a package. The others are paths and options."""
    found = []
    for line in requirements_of(folder).lines:
        with suppress(InvalidRequirement):
            found += [] if line.endswith(".whl") else [parse(line.partition(" --hash")[0])]
    return [dependency for dependency in found if dependency.applies(markers)]


def parse(text: str) -> Dependency:
    requirement = Requirement(text)
    return Dependency(
        canonicalize_name(requirement.name),
        tuple(sorted(map(canonicalize_name, requirement.extras))),
        (str(requirement.specifier),),
        str(requirement.marker or ""),
        place=requirement.url or "",
    )


def _asked_by(
    folder: Path, extras: tuple[str, ...], markers: Mapping[str, str]
) -> list[Dependency]:
    def applying(dependencies: Iterable[Dependency]) -> list[Dependency]:
        environments = [{**markers, "extra": extra} for extra in ("", *extras)]
        return [
            replace(dependency, marker="")
            for dependency in dependencies
            if any(map(dependency.applies, environments))
        ]

    document, in_poetry = pyproject_of(folder), applying(poetry_dependencies(folder))
    standard = applying(_standard(folder, extras))
    optional = _chosen(table(document, "tool", "poetry", "extras"), extras)
    names = {dependency.name for dependency in standard} | set(map(canonicalize_name, optional))
    if not table(document, "project", "dependencies"):
        names |= {dependency.name for dependency in in_poetry if not dependency.optional}
    return standard + [dependency for dependency in in_poetry if dependency.name in names]


def _standard(folder: Path, extras: tuple[str, ...]) -> list[Dependency]:
    """Those under [project], with the paths that uv, PDM and Hatch give them."""
    document, root = pyproject_of(folder), folder.resolve().as_uri()
    optional = table(document, "project", "optional-dependencies")
    try:
        sources = (table(document, "tool", "uv", "sources") or {}).items()
        paths = {str(canonicalize_name(name)): table(source, "path") for name, source in sources}
        texts = [*(table(document, "project", "dependencies") or ()), *_chosen(optional, extras)]
        dependencies = [
            parse(text.replace("file:///${PROJECT_ROOT}", root).replace("{root:uri}", root))
            for text in texts
        ]
    except (InvalidRequirement, TypeError, AttributeError) as error:
        problem = quoted(str(error).partition("\n")[0])
        message = f"The dependencies in {folder / 'pyproject.toml'} cannot be read: {problem}."
        raise StrongroomError(Code.INVALID_ARGUMENT, message) from None
    return [
        replace(dependency, place=paths.get(dependency.name) or dependency.place)
        for dependency in dependencies
    ]


def _chosen(lists: object, extras: tuple[str, ...]) -> list[str]:
    named = lists.items() if isinstance(lists, dict) else ()
    return [text for name, texts in named if canonicalize_name(name) in extras for text in texts]


def _name_of(folder: Path) -> object:
    document = pyproject_of(folder)
    return table(document, "project", "name") or table(document, "tool", "poetry", "name")


def _require_static(folder: Path) -> None:
    if not folder.exists():
        message = f"The local dependency {folder} is missing."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Correct its path.")
    if not _name_of(folder) or is_dynamic(pyproject_of(folder)):
        raise unlisted(folder)


def unlisted(folder: Path) -> StrongroomError:
    message = (
        f"The local dependency {folder} does not list its own dependencies in a pyproject.toml."
    )
    hint = (
        "Strongroom never runs setup.py. Give the package a [project] table, or depend on a "
        "wheel of it."
    )
    return StrongroomError(Code.INVALID_ARGUMENT, message, hint)

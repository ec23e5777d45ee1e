"""Files that list dependencies in a form that cannot be installed. None is ignored in silence."""

import json
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier
from packaging.utils import canonicalize_name

from strongroom._agents.dependencies.requirements import read, reading
from strongroom._files import first_few
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.poetry import in_any

_LIST_THEM = "List the packages under [project] dependencies in pyproject.toml."
_EXPORT = "Run `pipenv requirements --hash > requirements.txt`."
_INCLUDE = "Include it from requirements.txt with -r."
_NOT_PACKAGES = {"python", "pip"}
_SPECIFICATION = re.compile(r"(?:\S+::)?(\w[\w.-]*)(?:\[[^]]*\])?\s*([^;]*)")


def _yaml(text: str) -> Any:
    import yaml

    try:
        return yaml.load(text, yaml.BaseLoader) or {}  # noqa: S506 - it makes only strings
    except yaml.YAMLError as error:
        raise ValueError from error


def _conda_environment(text: str) -> list[str]:
    entries = _yaml(text).get("dependencies") or []
    lists = (entry.get("pip", []) if isinstance(entry, dict) else [entry] for entry in entries)
    # To Conda, "six=1.15=py_0" is any 1.15.x with that build.
    return [
        re.sub(r"(?<=\w)\s*[= ]\s*(\d[\w.]*?)\.?\*?([= ].*)?$", r"==\1.*", line)
        for lines in lists
        for line in lines
    ]


def _conda_lock(text: str) -> list[str]:
    entries = _yaml(text).get("package", [])
    linux = (entry for entry in entries if entry.get("platform", "linux").startswith("linux"))
    return [f"{entry['name']}=={entry['version']}" for entry in linux]


def _lines_of(packages: Mapping[str, Any] | None) -> list[str]:
    return [
        f"{name} {entry if isinstance(entry, str) else entry.get('version', '')}"
        for name, entry in (packages or {}).items()
    ]


def _pixi(text: str) -> list[str]:
    tables = tomllib.loads(text)
    lines = _lines_of(tables.get("dependencies")) + _lines_of(tables.get("pypi-dependencies"))
    return [re.sub(r" (?=\d)", "==", line) for line in lines]


# For each file: what reads its lines of requirements, and what to do instead.
_LISTS: dict[str, tuple[Callable[[str], list[str]], str]] = {
    "environment.yml": (_conda_environment, _LIST_THEM),
    "environment.yaml": (_conda_environment, _LIST_THEM),
    "conda.yaml": (_conda_environment, _LIST_THEM),
    "conda-lock.yml": (_conda_lock, _LIST_THEM),
    "pixi.toml": (_pixi, _LIST_THEM),
    "Pipfile": (lambda text: _lines_of(tomllib.loads(text).get("packages")), _EXPORT),
    "Pipfile.lock": (lambda text: _lines_of(json.loads(text).get("default")), _EXPORT),
}
# These count only if the project lists nothing else, and then if their text matches.
_LAST_RESORTS = {
    "setup.py": (r"\binstall_requires\s*=\s*+(?!\[\s*\])", _LIST_THEM),
    "setup.cfg": (r"(?m)^install[_-]requires\s*[=:][ \t]*(\S|\r?\n[ \t]+\S)", _LIST_THEM),
    "pyproject.toml": (r"(?m)^\[tool\.pixi\.(pypi-)?dependencies\]", _LIST_THEM),
    "conda-*.lock": (r"@EXPLICIT", _LIST_THEM),
    "requirements.in": (r"(?m)^\w", _INCLUDE),
    "requirements/*.txt": (r"(?m)^\w", _INCLUDE),
    "requirements[-_]*.txt": (r"(?m)^\w", _INCLUDE),
}
_FOR_DEVELOPERS = re.compile(r"(?<![a-z])(dev|test|doc|lint|ci(?![a-z]))")


def refuse_if_only_there(folder: Path) -> None:
    """For a project that lists no dependencies in a form that can be installed."""
    found = [(file, hint) for file, (_, hint) in _LISTS.items() if _ranges_in(folder, file)]
    for pattern, (sign, hint) in _LAST_RESORTS.items():
        names = (path.relative_to(folder).as_posix() for path in sorted(folder.glob(pattern)))
        needed = (name for name in names if not _FOR_DEVELOPERS.search(name))
        found += [(name, hint) for name in needed if re.search(sign, read(folder / name))]
    if found:
        file, hint = found[0]
        what = "[tool.pixi] of pyproject.toml" if file == "pyproject.toml" else file
        message = f"The dependencies are only in {what}, from which Strongroom cannot install."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)


def compare(folder: Path, installed: Mapping[str, str]) -> Iterator[str]:
    """Refuses a version that one of these files rules out, and yields notices of the rest."""
    for file in _LISTS:
        ranges = _ranges_in(folder, file)
        for name in sorted(ranges.keys() & installed.keys()):
            if not _allows(ranges[name], installed[name]):
                message = (
                    f"{file} asks for {name}{ranges[name]}, but the agent would get "
                    f"{installed[name]}. Strongroom cannot install from {file}."
                )
                hint = f"Ask for the same version in pyproject.toml, or remove {file}."
                raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
        if missing := first_few(sorted(ranges.keys() - installed.keys())):
            yield f"Nothing is installed from {file}, so the agent does not have {missing}."


def _allows(versions: str, version: str) -> bool:
    """Conda has forms that pip has not, and those say nothing about a wheel."""
    try:
        return not version or in_any((versions,), version)
    except InvalidSpecifier:
        return True


def _ranges_in(folder: Path, file: str) -> dict[str, str]:
    """From the name of each package that the file lists, to its versions."""
    if not (text := read(folder / file)):
        return {}
    reader, hint = _LISTS[file]
    with reading(f"{file} cannot be read, and Strongroom cannot install from it.", hint):
        matches = [*filter(None, map(_SPECIFICATION.match, reader(text)))]
    ranges = {str(canonicalize_name(match[1])): match[2].strip() for match in matches}
    return {name: ranges[name] for name in ranges.keys() - _NOT_PACKAGES}

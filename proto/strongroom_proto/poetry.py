"""Translates Poetry's own tables in a pyproject.toml into the standard forms.

The client installs what these tables ask for, and the broker checks that it did. The translation
also goes into a package's measured metadata, so it cannot be left to a library that may change it.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from packaging.markers import Marker
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from strongroom_proto.errors import Code, StrongroomError, quoted

_CLAUSE = re.compile(r"(\^|~=|~|===?|=|!=|<=?|>=?|)\s*([\w*][\w.*+!-]*)[\s,]*")
_PERSON = re.compile(r"(?P<name>[^<]*)(?:<(?P<email>.*)>)?\s*", re.DOTALL)
_URLS = ("homepage", "repository", "documentation")


@dataclass(frozen=True)
class Dependency:
    name: str
    extras: tuple[str, ...] = ()
    ranges: tuple[str, ...] = ("",)  # the version must be in any one of these
    marker: str = ""
    optional: bool = False
    place: str = ""  # a path or a URL, if it does not come from an index
    index: str = ""  # the name of the index that it must come from

    def applies(self, environment: Mapping[str, str]) -> bool:
        return not self.marker or Marker(self.marker).evaluate(environment)

    def allows(self, version: str) -> bool:
        return in_any(self.ranges, version)

    @property
    def with_extras(self) -> str:
        return f"{self.name}[{','.join(self.extras)}]" if self.extras else self.name

    @property
    def requirement(self) -> str:
        """The standard form. That cannot express a choice of ranges, so a choice is left out."""
        versions = self.ranges[0] if len(self.ranges) == 1 else ""
        return self.with_extras + versions + (f"; {self.marker}" if self.marker else "")


def in_any(ranges: tuple[str, ...], version: str) -> bool:
    return any(SpecifierSet(text).contains(version, prereleases=True) for text in ranges)


def ranges_of(constraint: str) -> tuple[str, ...]:
    """For example, "^1.2 || 3.*" gives (">=1.2,<2", "==3.*"). Raises ValueError if it is wrong."""
    ranges = []
    for choice in re.split(r"\|\|?", constraint):
        if _CLAUSE.sub("", choice).strip():
            raise ValueError(f"{quoted(constraint)} is not a range of versions")
        clauses = (_clause(operator, version) for operator, version in _CLAUSE.findall(choice))
        ranges.append(",".join(filter(None, clauses)))
        SpecifierSet(ranges[-1])
    return tuple(ranges)


def _clause(operator: str, version: str) -> str:
    if not version.strip("*xX."):
        return ""
    if operator in ("^", "~") or (operator == "~=" and version.isdigit()):
        release = Version(version).release
        # A caret keeps the first number that is not zero. A tilde keeps the first two numbers.
        first = next((place for place, number in enumerate(release[:3]) if number), 2)
        last = min(first if operator == "^" else 1, len(release) - 1)
        limit = ".".join(map(str, (*release[:last], release[last] + 1)))
        return f">={Version(version).public},<{limit}"
    if operator in ("", "=", "==", "!="):
        return ("!=" if operator == "!=" else "==") + re.sub(r"(\.\*)+$", ".*", version)
    return operator + version.removesuffix(".*")


def dependencies_in(table: Mapping[str, Any]) -> list[Dependency]:
    """Reads a table of dependencies, as in a pyproject.toml or a poetry.lock."""
    return [
        _dependency(name, {"version": entry} if isinstance(entry, str) else entry)
        for name, value in table.items()
        for entry in (value if isinstance(value, list) else [value])
        if name.lower() != "python"
    ]


def _dependency(name: str, entry: Mapping[str, Any]) -> Dependency:
    conditions = [
        entry.get("markers", ""),
        _python_marker(entry.get("python", "*")),
        _platform_marker(entry.get("platform", "*")),
    ]
    if marker := " and ".join(f"({condition})" for condition in conditions if condition):
        Marker(marker)
    place = entry.get("path") or entry.get("file") or entry.get("url") or ""
    if "path" in entry and "subdirectory" in entry:
        place = f"{place}/{entry['subdirectory']}"
    return Dependency(
        canonicalize_name(name, validate=True),
        tuple(canonicalize_name(extra, validate=True) for extra in entry.get("extras", ())),
        ranges_of(entry.get("version", "*")),
        marker,
        bool(entry.get("optional")),
        f"git+{entry['git']}" if "git" in entry else str(place),
        str(entry.get("source", "")),
    )


def allows_python(constraint: str, version: str) -> bool:
    return in_any(_python_ranges(constraint), version)


def _python_ranges(constraint: str) -> tuple[str, ...]:
    """Python "3.11" means every 3.11.x."""
    return tuple(re.sub(r"^(==\d+(\.\d+)?)$", r"\1.*", text) for text in ranges_of(constraint))


def _python_marker(constraint: str) -> str:
    choices = [
        " and ".join(
            f'python_full_version {operator} "{version}"'
            for operator, version in _CLAUSE.findall(text)
        )
        for text in _python_ranges(constraint)
    ]
    return " or ".join(choices) if all(choices) else ""


def _platform_marker(constraint: str) -> str:
    choices = [
        " and ".join(
            f'sys_platform {"!=" if operator == "!=" else "=="} "{platform}"'
            for operator, platform in _CLAUSE.findall(choice)
            if platform != "*"
        )
        for choice in re.split(r"\|\|?", constraint)
    ]
    return " or ".join(choices) if all(choices) else ""


def main_dependencies(document: Mapping[str, Any], where: str) -> list[Dependency]:
    """Those of [tool.poetry] that are in no other group. `where` names the file in an error."""
    try:
        poetry = _table(document)
        group = poetry.get("group", {}).get("main", {})
        return dependencies_in(poetry.get("dependencies", {}) | group.get("dependencies", {}))
    except (ValueError, TypeError, AttributeError) as error:
        raise _unreadable(where, error) from None


def project_table(document: Mapping[str, Any], where: str) -> Any:
    """The [project] table, with what it leaves out taken from [tool.poetry], as Poetry does."""
    project = document.get("project", {})
    if not (poetry := _table(document)) or not isinstance(project, dict):
        return project
    dependencies = main_dependencies(document, where)
    try:
        given = {key: value for key, value in project.items() if value != []}
        return _translate(poetry, dependencies) | given
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        raise _unreadable(where, error) from None


def _translate(poetry: Mapping[str, Any], dependencies: list[Dependency]) -> dict[str, Any]:
    same = "name", "version", "description", "license", "keywords", "classifiers"
    table = {key: poetry[key] for key in same if key in poetry}
    python = _python_ranges(poetry.get("dependencies", {}).get("python", "*"))
    if len(python) == 1:
        table["requires-python"] = python[0]
    required = (dependency for dependency in dependencies if not dependency.optional)
    table["dependencies"] = [dependency.requirement for dependency in required]
    table["optional-dependencies"] = {
        extra: [
            dependency.requirement
            for dependency in dependencies
            if dependency.name in [canonicalize_name(name) for name in names]
        ]
        for extra, names in poetry.get("extras", {}).items()
    }
    for role in ("authors", "maintainers"):
        people = filter(None, map(_PERSON.fullmatch, poetry.get(role, ())))
        table[role] = [person.groupdict("") for person in people]
    urls = {key.capitalize(): poetry[key] for key in _URLS if key in poetry}
    table["urls"] = urls | poetry.get("urls", {})
    table["entry-points"] = poetry.get("plugins", {})
    table["scripts"] = {
        name: script if isinstance(script, str) else script.get("callable") or script["reference"]
        for name, script in poetry.get("scripts", {}).items()
        if isinstance(script, str) or script.get("type") != "file"
    }
    return table


def _table(document: Mapping[str, Any]) -> Any:
    tools = document.get("tool")
    return tools.get("poetry", {}) if isinstance(tools, dict) else {}


def _unreadable(where: str, error: Exception) -> StrongroomError:
    problem = str(error).partition("\n")[0] if isinstance(error, ValueError) else "a wrong type"
    message = f"[tool.poetry] of {where} cannot be read: {problem[:200]}."
    return StrongroomError(Code.INVALID_ARGUMENT, message, "`poetry check` says what is wrong.")

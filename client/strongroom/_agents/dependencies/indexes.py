"""The package indexes that a project names in Poetry's or PDM's tables. uv reads its own."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from strongroom._agents.dependencies.requirements import listed_in, pyproject_of, reading, table
from strongroom_proto.errors import Code, StrongroomError, quoted

DEFAULT, EXTRA, LINKS, EXPLICIT = "--index-url", "--extra-index-url", "--find-links", "explicit"
MOVE_THE_PASSWORD = "Move the password or token to ~/.netrc, or write it as ${A_VARIABLE}."  # noqa: S105 - a hint


@dataclass(frozen=True)
class Index:
    name: str
    url: str  # with the user name and password, if the environment gives them
    kind: str  # the option of pip's that names it, or EXPLICIT if only some packages may use it


def indexes_of(folder: Path, *, locked: bool = False) -> list[Index]:
    """In the order in which they are searched. If `locked`, the usual index is always kept."""
    document, file = pyproject_of(folder), folder / "pyproject.toml"
    with reading(f"A source in {file} cannot be read.", "Give each source a name and a url."):
        poetry = _poetry_indexes(table(document, "tool", "poetry", "source") or [], locked)
        return [*poetry, *map(_pdm_index, table(document, "tool", "pdm", "source") or [])]


def _poetry_indexes(sources: list[dict[str, Any]], locked: bool) -> list[Index]:
    def is_primary(source: dict[str, Any]) -> bool:
        return source.get("priority", "primary") in ("primary", "default")

    own = [source for source in sources if source["name"].lower() != "pypi"]
    searched = [source for source in own if source.get("priority") != "explicit"]
    searched.sort(key=is_primary, reverse=True)
    # In Poetry a primary source turns the usual index off, unless that is listed too.
    replaces_usual = not locked and own == sources and any(map(is_primary, own))
    indexes = []
    for source in (*searched, *(source for source in own if source not in searched)):
        login = login_in_environment("POETRY_HTTP_BASIC", source["name"])
        kind = EXTRA if source in searched else EXPLICIT
        kind = DEFAULT if replaces_usual and source is searched[-1] else kind
        indexes.append(Index(source["name"], _with_login(source["url"], *login), kind))
    return indexes


def _pdm_index(source: dict[str, Any]) -> Index:
    login = (os.path.expandvars(source.get(part, "")) for part in ("username", "password"))
    kind = DEFAULT if source["name"] == "pypi" else EXTRA
    kind = LINKS if source.get("type") == "find_links" else kind
    return Index(source["name"], _with_login(os.path.expandvars(source["url"]), *login), kind)


def login_in_environment(prefix: str, index_name: str) -> list[str]:
    """The user name and the password, as Poetry and uv both name their variables."""
    name = re.sub(r"\W", "_", index_name).upper()
    return [os.environ.get(f"{prefix}_{name}_{part}", "") for part in ("USERNAME", "PASSWORD")]


def _with_login(url: str, user: str, password: str) -> str:
    login = f"{quote(user, safe='')}:{quote(password, safe='')}@" if user or password else ""
    return url.replace("://", f"://{login}", 1)


def refuse_written_passwords(folder: Path) -> None:
    for source in listed_in(pyproject_of(folder), "tool", "pdm", "source"):
        if (password := table(source, "password")) and not str(password).startswith("${"):
            message = (
                f"The source {quoted(source.get('name'))} in {folder / 'pyproject.toml'} has a "
                "password, which would go into the image."
            )
            raise StrongroomError(Code.INVALID_ARGUMENT, message, MOVE_THE_PASSWORD)

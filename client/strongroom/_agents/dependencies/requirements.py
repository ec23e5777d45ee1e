"""What a project asks for: in pyproject.toml, in requirements.txt, and in what that includes."""

import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.text import decode

NAME = "requirements.txt"

_COMMENT = re.compile(r"(^|\s)#.*")
_INCLUDE = re.compile(r"(-r|--requirement|-c|--constraint)[\s=]*(.+)")
_INDEX_OPTION = re.compile(r"-i|-f|--(extra-)?index-url|--find-links|--no-index")


@dataclass
class Requirements:
    files: list[Path] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    indexes: list[str] = field(default_factory=list)  # options that say where packages are

    @property
    def hashed(self) -> bool:
        return any("--hash" in line for line in self.lines)

    @property
    def text(self) -> str:
        return "".join(f"{line}\n" for line in self.lines)


def read(path: Path) -> str:
    return decode(path.read_bytes(), str(path)) if path.is_file() else ""


@contextmanager
def reading(message: str, hint: str) -> Iterator[None]:
    """Around the use of a file that may have any text, and tables of any shape."""
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint) from None


def table(document: object, *keys: str) -> Any:
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document


def listed_in(document: object, *keys: str) -> list[Any]:
    """Empty, if there is no list in that place."""
    return found if isinstance(found := table(document, *keys), list) else []


def pyproject_of(folder: Path) -> dict[str, Any]:
    """A malformed file gives nothing. The builder reads it in full, and says what is wrong."""
    try:
        return tomllib.loads(read(folder / "pyproject.toml"))
    except (ValueError, RecursionError):
        return {}


def requirements_of(folder: Path) -> Requirements:
    found, seen = Requirements(), set()

    def visit(path: Path, constraining: bool) -> None:
        if (key := (path.resolve(), constraining)) in seen:
            return
        seen.add(key)
        found.files.append(path)
        text = "\n".join(_COMMENT.sub("", line) for line in read(path).splitlines())
        for line in filter(None, map(str.strip, text.replace("\\\n", " ").splitlines())):
            if match := _INCLUDE.fullmatch(line):
                other = path.parent / os.path.expandvars(match[2].strip("\"'"))
                if not other.is_file():
                    message = f"{path} includes something that is not a file on this machine."
                    hint = (
                        "Correct its -r or -c line. If the line names a URL, save that file in "
                        "the project instead."
                    )
                    raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
                visit(other, constraining or "-c" in match[1])
            elif _INDEX_OPTION.match(line):
                found.indexes.append(_anchored(line, path.parent))
            elif constraining and "--hash" in line:
                message = f"{path} has hashes, which are not checked in a file of constraints."
                hint = "Include that file with -r instead of -c."
                raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
            else:
                (found.constraints if constraining else found.lines).append(line)

    visit(folder / NAME, False)
    return found


def is_dynamic(document: dict[str, Any]) -> bool:
    """Whether only a build backend, which is never run, could say what the dependencies are."""
    in_poetry = table(document, "tool", "poetry", "dependencies") is not None
    return "dependencies" in listed_in(document, "project", "dynamic") and not in_poetry


def local_path(folder: Path, place: str) -> Path:
    from urllib.request import url2pathname

    if not place.startswith("file:"):
        return folder / place
    return folder / url2pathname(place.removeprefix("file:").removeprefix("//"))


def file_name_in(url: str) -> str:
    return unquote(url.partition("#")[0].partition("?")[0].rpartition("/")[2])


def _anchored(option: str, folder: Path) -> str:
    """As for pip, a folder of wheels is sought first beside the file that names it."""
    match = re.fullmatch(r"(-f|--find-links)[\s=]*(.+)", option)
    if match and os.path.exists(place := folder / match[2]):
        return f"--find-links {place.resolve().as_uri()}"
    return option

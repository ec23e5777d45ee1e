"""Which paths of a project its .gitignore files list, as git decides it.

Only files that travel with the source count. `.git/info/exclude` and `core.excludesFile` belong to
one machine, and would give one commit several measurements.
"""

import re
import unicodedata
from pathlib import Path
from typing import Any

from pathspec import PathSpec

from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.text import decode

NAME = ".gitignore"

# Git matches each folder and file by itself, from the top down. pathspec would also match all that
# is under a folder, so that `!data/` would bring back data/rows.csv. To stop that, each pattern and
# each path gets a last part that no file can have.
_FILE, _FOLDER, _EITHER = "/\0f", "/\0d", "/\0?"
# pathspec does not know these within brackets.
_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "blank": " \t",
    "digit": "0-9",
    "lower": "a-z",
    "space": " \t\r\n",
    "upper": "A-Z",
    "xdigit": "0-9A-Fa-f",
}
_CLASS = re.compile(r"\[:([a-z]+):\]")
_UNESCAPED_END = re.compile(r"(?:\\.| *[^ \\]| +(?=\\))*", re.DOTALL)


class Rules:
    def __init__(self, project: Path) -> None:
        self._project = project.resolve()
        folders = self._project, *self._project.parents
        self._top = next((folder for folder in folders if (folder / ".git").exists()), folders[0])
        self._specs: dict[Path, list[tuple[Path, PathSpec[Any]]]] = {}
        self._of_folders: dict[Path, Path | None] = {self._top: None}

    def ignoring_project(self) -> Path | None:
        """The file that lists the project's own folder, or a folder above it."""
        return self._ignoring_folder(self._project)

    def ignores(self, name: str) -> bool:
        path = self._project / name
        return bool(self._ignoring_folder(path.parent) or self._listing(path, _FILE))

    def ignores_folder(self, name: str) -> bool:
        return bool(self._ignoring_folder(self._project / name))

    def _ignoring_folder(self, folder: Path) -> Path | None:
        """Nothing in an ignored folder can be brought back, and its own rules are not read."""
        if folder not in self._of_folders:
            found = self._ignoring_folder(folder.parent) or self._listing(folder, _FOLDER)
            self._of_folders[folder] = found
        return self._of_folders[folder]

    def _listing(self, path: Path, kind: str) -> Path | None:
        """The last pattern that matches decides, in the nearest file that has one."""
        for folder, spec in self._specs_for(path.parent):
            relative = _as_bytes(path.relative_to(folder).as_posix())
            if (listed := spec.check_file(relative + kind, separators=()).include) is not None:
                return folder / NAME if listed else None
        return None

    def _specs_for(self, folder: Path) -> list[tuple[Path, PathSpec[Any]]]:
        if folder not in self._specs:
            own = [(folder, _read(folder / NAME))] if (folder / NAME).is_file() else []
            above = self._specs_for(folder.parent) if folder != self._top else []
            self._specs[folder] = own + above
        return self._specs[folder]


def _read(file: Path) -> PathSpec[Any]:
    try:
        text = decode(data := file.read_bytes(), str(file))
    except StrongroomError:  # git takes any bytes
        text = data.decode(errors="surrogateescape")
    try:
        patterns = filter(None, map(_exact, re.split(r"\r?\n|\r\Z", _as_bytes(text))))
        return PathSpec.from_lines("gitignore", patterns, backend="simple")
    except (ValueError, re.error) as error:
        message = f"{file} has a pattern that cannot be used: {error}."
        hint = "Rewrite that pattern in a simpler form."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint) from None


def _exact(line: str) -> str:
    """The pattern, as one that matches nothing under what it names. Empty if it matches nothing."""
    kept = "".join(_UNESCAPED_END.findall(line)[:1])  # without trailing spaces
    if line.startswith("#") or line[len(kept) :].strip(" "):  # that is a backslash at the end
        return ""
    negation, pattern = "!" * kept.startswith("!"), kept.removeprefix("!")
    kind, pattern = _FOLDER if pattern.endswith("/") else _EITHER, pattern.removesuffix("/")
    if not pattern:
        return ""
    pattern = pattern.removeprefix("/") if "/" in pattern else f"**/{pattern}"
    pattern = re.sub(r"(^|/)\*\*+(?=/|$)", r"\1**", pattern)
    pattern += "/*" * (pattern.rpartition("/")[2] == "**")
    return f"{negation}/{_CLASS.sub(_class, pattern)}{kind}"


def _class(match: re.Match[str]) -> str:
    if match[1] not in _CLASSES:
        raise ValueError(f"{match[0]} is not supported")
    return _CLASSES[match[1]]


def _as_bytes(text: str) -> str:
    """One character for each byte, which is what git's `?` matches. macOS decomposes accents."""
    return unicodedata.normalize("NFC", text).encode(errors="surrogateescape").decode("latin-1")

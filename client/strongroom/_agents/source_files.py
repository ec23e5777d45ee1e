"""Which files of a project make up its agent. An image is not secret, so secrets stay out."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pathspec import GitIgnoreSpec

from strongroom._agents.dependencies.indexes import MOVE_THE_PASSWORD, refuse_written_passwords
from strongroom._agents.dependencies.requirements import listed_in, pyproject_of, read
from strongroom._agents.gitignore import Rules
from strongroom._files import file_error, first_few
from strongroom_proto import limits
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.target import LOCAL, WHEELS, is_lock

# `include` can bring back what these or .gitignore leave out.
_USUALLY_OUT = GitIgnoreSpec.from_lines(
    [".*", "/build/", "/dist/", "*.egg-info/", "node_modules/", "Thumbs.db", "*~", "*.whl"]
)
_NEVER_IN = GitIgnoreSpec.from_lines([".git", "__pycache__/", "*.pyc", LOCAL, WHEELS])
_SECRET_NAMES = GitIgnoreSpec.from_lines([".env", ".env.*", "*.env", "*.p12", "*.pfx"])
# After the first line of a PEM come a header or base64, perhaps past the quotes of source code.
_PEM_KEY = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----(?:(?:\s|\\[rn])+[A-Za-z0-9+/:, -]{16}"
    rb"""|(?>(?:\W|(?<=\\)[rn]|b(?=["'])){1,256})(?:[A-Za-z0-9+/]{40}|Proc-Type:))"""
)
_AGE_KEY = re.compile(rb"AGE-SECRET-KEY-(PQ-)?1[0-9A-Z]{58}")
# A user name with no password is how many indexes take a token.
_PASSWORD_IN_URL = re.compile(r"://[^/\s:@]*:(?!\$\{)[^/\s@]+@|https?://(?!\$\{)[^/\s:@\"']+:?@")
_PIECE, _OVERLAP, _LARGEST_DER = 1 << 20, 1 << 10, 16 << 10


@dataclass
class Source:
    files: dict[str, Path] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)  # of those files whose hash is known
    secrets: list[str] = field(default_factory=list)  # left out
    ignored: list[str] = field(default_factory=list)  # left out, as a .gitignore lists them
    notes: list[str] = field(default_factory=list)  # about its dependencies

    def notices(self) -> Iterator[str]:
        yield from self.notes
        if self.secrets:
            yield f"Left out, as they look like secrets: {', '.join(self.secrets)}"
        if ignored := [path for path in self.ignored if path not in self.files]:  # as a lock is
            yield f"Left out, as a .gitignore lists them: {first_few(ignored)}."
        ordinary = ".py", "pyproject.toml", ".whl"
        others = (path for path in self.files if not path.endswith(ordinary))
        if data := [path for path in others if not is_lock(path.rpartition("/")[2])]:
            yield f"Besides code, the image holds {first_few(data)}. An image is not secret."


def select(folder: Path) -> Source:
    if not (folder / "pyproject.toml").is_file():
        message = f"{folder} {'has no pyproject.toml' if folder.exists() else 'does not exist'}."
        hint = "Give the folder of an agent's project."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
    for name in ("pyproject.toml", *filter(is_lock, os.listdir(folder))):
        refuse_passwords(folder / name)
    refuse_written_passwords(folder)
    rules, patterns = Rules(folder), _include(folder)
    included = _spec(["/pyproject.toml", *patterns])
    if not patterns and (file := rules.ignoring_project()):
        message = f"{file} ignores all of {folder}, so no file would go into the image."
        hint = 'List the files to include under [tool.strongroom], for example include = ["*.py"].'
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)

    def refuse_unless_left_out(unreadable: OSError) -> None:
        """`include` could match a file in any folder."""
        name = Path(unreadable.filename).relative_to(folder).as_posix()
        if patterns or not (_USUALLY_OUT.match_file(f"{name}/") or rules.ignores_folder(name)):
            raise file_error(unreadable)

    source, chosen, found = Source(), {}, dict(_walk(folder, refuse_unless_left_out))
    for name, path in found.items():
        if not included.match_file(name):
            unasked = [entry for entry in _names(folder, name) if not included.match_file(entry)]
            if any(map(_USUALLY_OUT.match_file, unasked)):
                continue
            if any(map(rules.ignores, unasked)):
                source.ignored.append(name)
                continue
        is_within = path.resolve().is_relative_to(folder.resolve())
        if not (path.is_file() and is_within and _names(folder, name)[-1] in found):
            message = f"{path} is not a plain file within the project."
            hint = "Replace it with a copy of the real file, or list it in .gitignore."
            raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
        chosen[name] = path
    check_size(chosen)  # before any file is read, so that the refusal is quick
    for name, path in chosen.items():
        if any(map(_SECRET_NAMES.match_file, _names(folder, name))) or _holds_a_key(path):
            source.secrets.append(name)
        else:
            source.files[limits.check_path(name)] = path
    for pattern in patterns:
        if not pattern.startswith("!") and not any(_spec([pattern]).match_files(source.files)):
            message = f"`include` has {pattern!r}, which matches no file that may go into an image."
            raise StrongroomError(Code.INVALID_ARGUMENT, message)
    return source


def check_size(files: Mapping[str, Path]) -> None:
    limits.check_upload({name: path.stat().st_size for name, path in files.items()})


def refuse_passwords(path: Path) -> None:
    if _PASSWORD_IN_URL.search(read(path)):
        message = f"{path} has a token or password in a URL, and would go into the image."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, MOVE_THE_PASSWORD)


def _walk(top: Path, on_error: Callable[[OSError], None]) -> Iterator[tuple[str, Path]]:
    for folder, folders, names in os.walk(top, onerror=on_error):
        here = Path(folder)
        folders[:] = sorted(
            name
            for name in folders
            if not _NEVER_IN.match_file(f"{name}/")
            and not any(os.path.exists(here / name / mark) for mark in ("pyvenv.cfg", "conda-meta"))
        )
        links = [name for name in folders if (here / name).is_symlink()]
        for name in sorted(name for name in (*names, *links) if not _NEVER_IN.match_file(name)):
            yield (here / name).relative_to(top).as_posix(), here / name


def _names(top: Path, name: str) -> list[str]:
    """Its own, and for a link, that of the project's file whose content it would publish."""
    if (path := top / name).is_symlink() and path.is_file():
        target, top = path.resolve(), top.resolve()
        if target.is_relative_to(top):
            return [name, target.relative_to(top).as_posix()]
    return [name]


def _include(folder: Path) -> list[str]:
    patterns = listed_in(pyproject_of(folder), "tool", "strongroom", "include")
    return [pattern for pattern in patterns if isinstance(pattern, str)]


def _spec(patterns: list[str]) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(patterns)
    except (ValueError, re.error) as error:
        message = f"`include` has a bad pattern: {error}."
        raise StrongroomError(Code.INVALID_ARGUMENT, message) from None


def _holds_a_key(path: Path) -> bool:
    with path.open("rb") as file:
        if _is_der_key(piece := file.read(_PIECE)):
            return True
        text = b""
        while piece:
            text = text[-_OVERLAP:] + piece.translate(None, b"\0")  # UTF-16 and 32 become ASCII
            if _PEM_KEY.search(text) or _AGE_KEY.search(text):
                return True
            piece = file.read(_PIECE)
    return False


def _is_der_key(data: bytes) -> bool:
    if not data.startswith(b"\x30") or len(data) > _LARGEST_DER:
        return False
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.serialization import load_der_private_key

    try:
        with suppress(TypeError, UnsupportedAlgorithm):  # an encrypted key, or a rare kind
            load_der_private_key(data, None, unsafe_skip_rsa_key_validation=True)
    except ValueError:
        return False
    return True

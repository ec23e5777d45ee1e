"""Why two images have different measurements."""

import difflib
import json
import tokenize
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from strongroom_host.image.manifest import SBOM, Manifest
from strongroom_manifests.gramine import APP

_MOST_TEXT, _MOST_IN_ALL = 1 << 20, 32 << 20
_MOST_LINES = 5000  # matching can take cubic time, so a longer file is shown as replaced whole
_OF_BASE = " (base)"


@dataclass(frozen=True)
class Change:
    name: str
    before: Any  # None if it was added
    after: Any  # None if it was removed
    diff: str = ""
    caution: str = ""  # why the diff does not tell all


@dataclass(frozen=True)
class Difference:
    settings: list[Change]
    packages: list[Change]
    source: list[Change]  # the agent's own files
    files: list[Change]  # all the others, so that nothing measured goes unreported


def compare(old: Manifest | None, new: Manifest) -> Difference:
    """With nothing to compare it with, all that the author brought is new."""

    def others(image: Manifest) -> dict[str, str]:
        return {
            path: digest for path, digest in image.files.items() if not path.startswith(f"{APP}/")
        }

    if not old:
        brought = {
            name: version for name, version in packages(new).items() if not name.endswith(_OF_BASE)
        }
        return Difference([], _changes({}, brought), list(_source(old, new)), [])
    return Difference(
        _changes(_settings(old), _settings(new)),
        _changes(packages(old), packages(new)),
        list(_source(old, new)),
        _changes(others(old), others(new)),
    )


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[Change]:
    names = sorted(before.keys() | after.keys())
    return [
        Change(name, before.get(name), after.get(name))
        for name in names
        if before.get(name) != after.get(name)
    ]


def _settings(image: Manifest) -> dict[str, Any]:
    def flatten(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in table.items():
            if prefix + key not in ("sgx.trusted_files", "wheels"):
                yield from (
                    flatten(value, f"{prefix}{key}.")
                    if isinstance(value, dict)
                    else [(prefix + key, value)]
                )

    return dict(flatten(image.description | image.document, ""))


def packages(image: Manifest) -> dict[str, str]:
    """With its whole hash, as a wheel can be replaced under the same version."""
    packages = {}
    for component in json.loads(image.read(image.files[SBOM]))["components"]:
        hashes = [f"sha256:{digest['content']}" for digest in component.get("hashes", ())]
        origin, _, name = component["bom-ref"].partition(":")
        name += _OF_BASE * (origin == "base") + " (sandbox)" * (origin == "sandbox")
        packages[name] = " ".join([component.get("version", ""), *hashes]).strip()
    return packages


def _source(old: Manifest | None, new: Manifest) -> Iterator[Change]:
    room = _MOST_IN_ALL
    for change in _changes(old.source if old else {}, new.source):
        if room < 0:
            yield replace(change, caution="not shown, as the other files are too large")
            continue
        before = old.read(change.before) if old and change.before else b""
        after = new.read(change.after) if change.after else b""
        if any(
            len(side) > _MOST_TEXT or (b"\0" in side and not change.name.endswith(".py"))
            for side in (before, after)
        ):
            diff = f"{change.name} is binary or large, and differs.\n"
            yield replace(change, diff=diff, caution="not shown, as it is binary or large")
            continue
        room -= len(before) + len(after)
        caution = _encoding(after) if change.name.endswith(".py") else ""
        yield replace(change, diff=_text_diff(change.name, before, after), caution=caution)


def _encoding(module: bytes) -> str:
    """In UTF-7, say, what looks like a comment can hold a line break and code."""
    lines = iter(module.splitlines(keepends=True))
    try:
        if tokenize.detect_encoding(lambda: next(lines, b""))[0] in ("utf-8", "utf-8-sig"):
            return ""
    except SyntaxError:
        pass
    return "it is not UTF-8, so Python may read it differently from how it is shown"


def _text_diff(name: str, old: bytes, new: bytes) -> str:
    # Python also ends a line at a lone carriage return, so code must not hide behind one.
    before, after = (
        [line.decode(errors="surrogateescape") for line in image.splitlines(keepends=True)]
        for image in (old, new)
    )
    names = f"a/{name}", f"b/{name}"
    if min(len(before), len(after)) > _MOST_LINES:
        gone = difflib.unified_diff(before, [], *names)
        lines = chain(gone, difflib.unified_diff([], after, *names))
    else:
        lines = chain(difflib.unified_diff(before, after, *names))
    diff = "".join(line if line.endswith("\n") else f"{line}\n" for line in lines)
    # Only now, or a byte that is not UTF-8 would compare equal to the letters that spell it.
    return diff.encode(errors="surrogateescape").decode(errors="backslashreplace")

"""An author's files as numbered lines. What a page has no room for gets a page of its own."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from strongroom._images.examiner import Change
from strongroom._images.manifests import kind_of

MOST_LINES, _MOST_LETTERS = 2000, 300_000  # on one page
_HUNK = re.compile(r"@@ -(\d+)(?:,(\d+))? \+(\d+)(?:,(\d+))? @@")
_KINDS = {"+": "added", "-": "removed", " ": "same"}


class Line(NamedTuple):
    kind: str  # added, removed, same, gap, or in a file that is all new, plain
    number: int  # in the new file, or for a removed line in the old. 0 if it has none
    text: str


@dataclass(frozen=True)
class Listing:
    name: str
    kind: str  # added, changed or removed
    sha256: str  # of the new file, or else of the one that was removed
    caution: str
    length: int  # in lines
    lines: list[Line]  # those that this page shows


def for_a_page(changes: list[Change], share: float = 1) -> list[Listing]:
    """Code comes first, so that data cannot crowd it out. A file is shown whole or not at all."""
    room, letters, found = MOST_LINES * share, _MOST_LETTERS * share, []
    for change in sorted(changes, key=lambda change: not change.name.endswith(".py")):
        lines = [*_lines(change)]
        if fits := len(lines) <= room and len(change.diff) <= letters:
            room, letters = room - len(lines), letters - len(change.diff)
        found.append(_listing(change, len(lines), lines if fits else []))
    return found


def part_of(change: Change, start: int) -> Listing:
    lines = [*_lines(change)]
    return _listing(change, len(lines), lines[start : start + MOST_LINES])


def _listing(change: Change, length: int, shown: list[Line]) -> Listing:
    sha256 = change.after or change.before
    return Listing(change.name, kind_of(change), sha256, change.caution, length, shown)


def _lines(change: Change) -> Iterator[Line]:
    """Of a unified diff. Each hunk says how long it is, so no text can pass for a header."""
    if not change.diff.startswith(f"--- a/{change.name}\n"):  # it is empty, or binary or large
        return
    old = new = old_end = new_end = 0
    for line in change.diff.removesuffix("\n").split("\n"):
        if old < old_end or new < new_end:
            kind = _KINDS[line[0]] if change.before else "plain"
            yield Line(kind, old if kind == "removed" else new, line[1:].removesuffix("\r"))
            old, new = old + (line[0] != "+"), new + (line[0] != "-")
        elif hunk := _HUNK.match(line):
            old, new = int(hunk[1]), int(hunk[3])
            old_end, new_end = old + int(hunk[2] or 1), new + int(hunk[4] or 1)
            if new > 1:
                yield Line("gap", 0, "")

"""From values to tokens. It works on many values at once, as that is several times faster.

What is done to a value here is part of the format: a change would give it another token.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from operator import add, not_

from strongroom._datasets.pseudonyms.keys import Key
from strongroom_proto.pseudonyms import ALPHABET, BODY, MAX_VALUE

# What exports write for no value. With a token, all such rows would seem to be of one party.
MISSING = frozenset({"NULL", "null", "\\N", "N/A", "n/a", "#N/A", "NaN", "<NA>", "-"})
DROPPED = "(dropped)"  # stands for the kind of a column that is left out

_LETTERS = ALPHABET.encode() * 8  # for each byte, the letter of its last five bits
_INVISIBLE = re.compile("[\xad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
# Other shapes of the same letters: ligatures, Arabic's joined forms, and full and half widths.
# The rest of NFKC changes what is meant: it makes 102 of ten squared.
_SHAPES = re.compile("[\ufb00-\ufb06\ufb50-\ufdff\ufe70-\ufefc\uff01-\uff9f\uffe0-\uffe6]+")
# This searches values that each stand between two newlines. Only a usual grouping is undone, as
# elsewhere a space can tell two values apart: 12 5TH AVE and 1 25TH AVE, or 1234 5 and 12 345.
_GROUPED_CODE = re.compile(
    r"""\n(?=[A-Z]{2}[0-9]{2}[ ]|[0-9+])(?:
        [A-Z]{2}[0-9]{2} (?:[ ][A-Z0-9]{4}){2,} (?:[ ][A-Z0-9]{1,3})?  # an IBAN
        | [0-9]{4} (?:[ ][0-9]{4}){2,} (?:[ ][0-9]{1,3})?  # a card
        | [0-9]{4} [ ] [0-9]{6} [ ] [0-9]{4,5}  # a shorter card
        | [0-9]{1,3} (?:[ ][0-9]{3})+  # thousands
        | \+ [0-9]+ (?:[ ][0-9]+)+  # a telephone number
    )(?=\n)""",
    re.VERBOSE,
)
_ROUNDED = re.compile(r"[0-9](?:[.,][0-9]+)?[Ee]\+[0-9]+")
_AS_THEY_ARE = MISSING | {""}
_DIGEST = 32  # bytes
_REMEMBERED, _ENTRY = 64 << 20, 200  # bytes: in all, and of an entry apart from its value


class BadValue(Exception):
    def __init__(self, cell: str, problem: str, hint: str) -> None:
        self.cell, self.problem, self.hint = cell, problem, hint


def tidy(values: Sequence[str]) -> Sequence[str]:
    """As they are revealed: composed, with single spaces, and with nothing that cannot be seen."""
    text = " ".join(["", *values, ""])
    if not (text.isprintable() and unicodedata.is_normalized("NFC", text)):
        visible = (_INVISIBLE.sub("", value).strip().strip("\0") for value in values)
        values = [unicodedata.normalize("NFC", value) for value in visible]
    elif "  " not in text:
        return values
    return [" ".join(value.split()) for value in values]


def normalised(tidied: Sequence[str]) -> str:
    """A line for each. Values that give the same line get the same token."""
    text = "\n".join(["", *tidied, ""])
    if not text.isascii() and _SHAPES.search(text):
        text = _SHAPES.sub(lambda shapes: unicodedata.normalize("NFKC", shapes[0]), text)
        text = unicodedata.normalize("NFC", text)
    if " " in text:
        text = _GROUPED_CODE.sub(lambda code: code[0].replace(" ", ""), text)
    return text[1:-1]


def bodies_of(key: Key, kind: str, tidied: Sequence[str]) -> list[str]:
    return _spelled(_letters(key, kind, tidied), "", "")


def _letters(key: Key, kind: str, tidied: Sequence[str]) -> bytes:
    """A letter for each byte of each value's HMAC."""
    begin, digests = key.mac_of_kind(kind).copy, bytearray()
    for value in normalised(tidied).encode(errors="surrogateescape").split(b"\n"):
        mac = begin()
        mac.update(value)
        digests += mac.finalize()
    return bytes(digests.translate(_LETTERS))


def _spelled(letters: bytes, before: str, after: str) -> list[str]:
    """Each body between these. It fills in a column of letters at a time, for all the bodies."""
    blank = f"{before}{' ' * BODY}{after}\n".encode()
    lines = bytearray(blank) * (len(letters) // _DIGEST)
    for place in range(BODY):
        lines[len(before.encode()) + place :: len(blank)] = letters[place::_DIGEST]
    return lines[:-1].decode().split("\n")


class Tokens:
    """Remembers the latest values, since most come again."""

    def __init__(self, key: Key, check: Callable[[Sequence[str]], None]) -> None:
        """`check` is shown each new value, and may raise."""
        self._check = check
        self._key, self._size, self._lines = key, 0, list[str]()
        self._known: dict[str, dict[str, str]] = {}

    def replace(self, kind: str, cells: Sequence[str]) -> Iterable[str]:
        """A cell that is blank becomes empty. Raises BadValue."""
        known = self._known_of(kind)
        found = [*map(known.get, cells)]
        if None not in found:
            return found  # type: ignore[return-value]
        new = [*{*compress(cells, map(not_, found))} - {""}] if any(found) else cells
        if new is cells and (len(distinct := {*cells} - {""}) < len(cells)):
            new = [*distinct]
        known.update(zip(new, made := self._make(kind, new), strict=True))
        return made if new is cells else map(known.__getitem__, cells)

    def note_dropped(self, cells: Sequence[str]) -> None:
        """They get no token, but are checked and remembered as the others are."""
        known = self._known_of(DROPPED)
        new = [*{*cells}.difference(known)]
        self._size += sum(map(len, new)) + _ENTRY * len(new)
        known.update(dict.fromkeys(new, DROPPED))
        self._check([*{*tidy(new)} - _AS_THEY_ARE])

    def take_lines(self) -> list[str]:
        """For the table: those of the values that were new since the last call."""
        lines, self._lines = self._lines, []
        return lines

    def seen(self, cells: Iterable[str]) -> set[str]:
        """Those of them that it remembers replacing or dropping."""
        cells = set(cells) - MISSING
        return {cell for known in self._known.values() for cell in cells if known.get(cell)}

    def _known_of(self, kind: str) -> dict[str, str]:
        if self._size > _REMEMBERED:
            self._known, self._size = {}, 0
        return self._known.setdefault(kind, {"": ""})

    def _make(self, kind: str, cells: Sequence[str]) -> list[str]:
        _check(cells, values := tidy(cells), text := "".join(cells))
        self._size += len(text) + _ENTRY * len(cells)
        letters = _letters(self._key, kind, values)
        made = _spelled(letters, f"{kind}_", "")
        lines: Iterable[str] = map(add, _spelled(letters, "", f" {kind} "), values)
        if not _AS_THEY_ARE.isdisjoint(values):
            pairs = zip(values, made, strict=True)
            made = [value if value in _AS_THEY_ARE else token for value, token in pairs]
            are_hidden = [value not in _AS_THEY_ARE for value in values]
            lines, values = compress(lines, are_hidden), [*compress(values, are_hidden)]
        self._check(values)
        self._lines += lines
        return made


def _check(cells: Sequence[str], values: Sequence[str], text: str) -> None:
    if "+" in text and ("E+" in text or "e+" in text):
        for cell in compress(cells, map(_ROUNDED.fullmatch, values)):
            problem = (
                "a number that was rounded, like 1.23457E+11, so different values may have "
                "become equal"
            )
            raise BadValue(cell, problem, "Export that column as text.")
    if max(map(len, values)) > MAX_VALUE:
        cell = cells[values.index(max(values, key=len))]
        problem = f"a value of over {MAX_VALUE:,} characters"
        raise BadValue(cell, problem, "Leave out free text with --drop.")

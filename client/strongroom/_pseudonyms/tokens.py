"""From values to tokens. It works on many values at once, as that is several times faster.

What is done to a value here is part of the format: a change would give it another token.
"""

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from operator import not_

from strongroom._pseudonyms.keys import Key
from strongroom_proto.pseudonyms import ALPHABET, BODY, MAX_VALUE

# What exports write for no value. With a token, all such rows would seem to be of one party.
MISSING = frozenset({"NULL", "null", "\\N", "N/A", "n/a", "#N/A", "NaN", "<NA>"})

_LETTERS = ALPHABET.encode() * 8  # for each byte, the letter of its last five bits
_INVISIBLE = re.compile("[\0\xad\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
# These search values that each stand between two newlines. Only a regular grouping is undone, as
# elsewhere a space can tell two values apart: 12 5TH AVE and 1 25TH AVE.
_GROUPED_CODE = re.compile(
    r"""\n(?:
        (?=[A-Z ]*[0-9]) (?:[A-Z0-9]{4}[ ])+ [A-Z0-9]{1,4}  # an IBAN, or a card
        | [0-9]{4} [ ] [0-9]{6} [ ] [0-9]{4,5}  # a shorter card
        | [0-9]{1,3} (?:[ ][0-9]{3})+  # thousands
        | \+ [0-9]+ (?:[ ][0-9]+)+  # a telephone number
    )(?=\n)""",
    re.VERBOSE,
)
# As pandas writes one beside an empty cell.
_WHOLE_NUMBER = re.compile(r"(\n-?(?:0|[1-9][0-9]*))\.0(?=\n)")
_ROUNDED = re.compile(r"[0-9](?:[.,][0-9]+)?[Ee]\+[0-9]+")
_AS_THEY_ARE = MISSING | {""}
_REMEMBERED, _ENTRY = 64 << 20, 200  # bytes: in all, and of an entry apart from its value


class BadValue(Exception):
    def __init__(self, cell: str, problem: str, hint: str) -> None:
        self.cell, self.problem, self.hint = cell, problem, hint


def tidy(values: Sequence[str]) -> Sequence[str]:
    """As they are revealed: composed, with single spaces, and with nothing that cannot be seen."""
    text = " ".join(values)
    if not (text.isascii() and text.isprintable()):
        values = [unicodedata.normalize("NFC", _INVISIBLE.sub("", value)) for value in values]
    elif "  " not in f" {text} ":
        return values
    return [" ".join(value.split()) for value in values]


def normalised(tidied: Sequence[str]) -> str:
    """A line for each. Values that give the same line get the same token."""
    text = unicodedata.normalize("NFKC", "\n" + "\n".join(tidied) + "\n")
    if " " in text:
        text = _GROUPED_CODE.sub(lambda code: code[0].replace(" ", ""), text)
    if ".0\n" in text:
        text = _WHOLE_NUMBER.sub(r"\1", text)
    return text[1:-1]


def bodies_of(key: Key, kind: str, tidied: Sequence[str]) -> list[str]:
    begin, digests = key.mac_of_kind(kind).copy, []
    for value in normalised(tidied).encode(errors="surrogateescape").split(b"\n"):
        mac = begin()
        mac.update(value)
        digests.append(mac.finalize())
    letters = b"".join(digests).translate(_LETTERS).decode()
    return [letters[start : start + BODY] for start in range(0, len(letters), 32)]


class Tokens:
    """Remembers the latest values, since most come again."""

    def __init__(self, key: Key, check: Callable[[Sequence[str]], None]) -> None:
        """`check` is shown each new value, and may raise."""
        self._check = check
        self._key, self._size, self._lines = key, 0, list[str]()
        self._known: dict[str, dict[str, str]] = {}

    def replace(self, kind: str, cells: Sequence[str]) -> Iterable[str]:
        """A cell that is blank becomes empty. Raises BadValue."""
        if self._size > _REMEMBERED:
            self._known, self._size = {}, 0
        known = self._known.setdefault(kind, {"": ""})
        found = [*map(known.get, cells)]
        if None not in found:
            return found  # type: ignore[return-value]
        made = self._make(kind, [*{*compress(cells, map(not_, found))} - {""}])
        known.update(made)
        return map(made.get, cells, found)  # type: ignore[arg-type]

    def take_lines(self) -> list[str]:
        """For the table: those of the values that were new since the last call."""
        lines, self._lines = self._lines, []
        return lines

    def seen(self, cells: Iterable[str]) -> set[str]:
        """Those of them that it remembers replacing."""
        cells = set(cells) - MISSING
        return {cell for known in self._known.values() for cell in cells if known.get(cell)}

    def _make(self, kind: str, cells: list[str]) -> dict[str, str]:
        _check(cells, values := tidy(cells), text := "".join(cells))
        self._size += len(text) + _ENTRY * len(cells)
        bodies, start = bodies_of(self._key, kind, values), f"{kind}_"
        made = dict(zip(cells, [start + body for body in bodies], strict=True))
        pairs: Iterable[tuple[str, str]] = zip(bodies, values, strict=True)
        if not _AS_THEY_ARE.isdisjoint(values):
            made |= {
                cell: value
                for cell, value in zip(cells, values, strict=True)
                if value in _AS_THEY_ARE
            }
            pairs = [pair for pair in pairs if pair[1] not in _AS_THEY_ARE]
            values = [value for _, value in pairs]
        self._check(values)
        self._lines += [f"{body} {kind} {value}" for body, value in pairs]
        return made


def _check(cells: Sequence[str], values: Sequence[str], text: str) -> None:
    if "+" in text and ("E+" in text or "e+" in text):
        for cell in compress(cells, map(_ROUNDED.fullmatch, values)):
            problem = "a number that was rounded, like 1.23457E+11, so several may have become one"
            raise BadValue(cell, problem, "Export that column as text.")
    if max(map(len, values)) > MAX_VALUE:
        cell = cells[values.index(max(values, key=len))]
        problem = f"a value of over {MAX_VALUE:,} characters"
        raise BadValue(cell, problem, "Leave out free text with --drop.")

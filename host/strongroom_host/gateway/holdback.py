"""Scanning what an agent emits across its pieces, and saying how many of them can leave.

The strings of each JSON key are joined from piece to piece, as a client would join them. A piece
waits while it is part of a text's tail that could still become something that the scanner finds:

- A tail with the shape of a card, an IBAN, a key or an address waits until it is continued.
- A last word or a short number may begin one, but most messages end so. It waits for a moment.

Like all scanning, this catches accidents.
"""

import json
import math
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import re2

from strongroom_host.gateway import detectors, encodings, scanning
from strongroom_wire import pieces

QUIET_SECONDS, LONGEST_SECONDS = 0.5, 2.0  # that a last word waits: for more, and in all

_LONGEST_TAIL = 8 << 10
_SCANNED_AGAIN = 256 << 10  # of a key's text, so that a default limit's worth is seen whole
_MOST_KEYS, _MOST_FIELDS = 16, 64  # that are followed: of one piece, and in all
_SHORT, _SHORT_IN_ONE_PIECE = 4, 6  # letters and digits, below which a shape says little
_APART = b"\n\n"  # no detector reads across it

_KEY_STARTS = b"""
    AGE-SECRET-KEY- strongroom1- eyJ AKIA ASIA ABIA ACCA ghp_ gho_ ghs_ ghu_ ghr_ github_pat_ glpat-
    xoxa- xoxb- xoxe- xoxp- xoxr- xoxs- xapp- hooks.slack.com/ sk_ rk_ sk- AIza GOCSPX- ya29. hf_
    npm_ pypi- SG. hvb. hvs.""".split()
_COUNTRY = b"(?i:%b)" % b"|".join(detectors._AFTER_COUNTRY)
_NO_NUMBER, _NO_WORD = rb"(?:^\.?|[^0-9.]|[^0-9]\.)", rb"(?:^|[^0-9A-Za-z])"
_IN_A_WORD = rb"(?:[\w.+'/=%-]|[\xc3-\xd3][\x80-\xbf])"


def _at_the_end(*patterns: bytes) -> Any:
    """Each pattern has one group, which is the tail."""
    text = b"|".join(patterns).replace(b"<gap>", detectors._GAP).replace(b"<dash>", detectors._DASH)
    return re2.compile(rb"(?:%b)\z" % text, encodings._BYTEWISE)


_SHAPES = (
    _NO_NUMBER + rb"([2-6](?:\d{0,18}|\d{3}(?:<gap>\d{4,6})*<gap>\d{0,6}))",  # card
    _NO_NUMBER + rb"(\d{3}<dash>(?:\d{0,2}|\d\d<dash>\d{0,4}))",  # social security number
    _NO_WORD + rb"(%b\d\d(?:<gap>?[0-9A-Za-z]){0,30}<gap>?)" % _COUNTRY,  # IBAN
    _NO_WORD + rb"((?:%b)[\w./+-]*)" % b"|".join(map(re.escape, _KEY_STARTS)),
    rb"(-----BEGIN [A-Z0-9 ]{0,40}(?:-{0,5}|PRIVATE KEY(?s:.{0,200})))",
    rb"""((?i:secret_?access_?key)["']?\s*[:=]\s*["']?[0-9A-Za-z+/]*)""",
    rb"(%b{1,64}@%b*)" % (_IN_A_WORD, _IN_A_WORD),  # email
)
_SHAPE = _at_the_end(*_SHAPES)
_SHAPE_AFTER_A_LABEL = _at_the_end(*_SHAPES, rb"(\d(?:<gap>?\d){0,8}<gap>?)")
_LABEL = re.compile(rb"ssn|social[ _-]?security", re.IGNORECASE)
_WHOLE_ID = _at_the_end(rb"([0-9A-Fa-f]{24,}|%b)" % detectors._UUID.pattern)
_LAST_WORD = _at_the_end(rb"(%b{1,64})" % _IN_A_WORD)

_STRING = re.compile(rb'"([^"\\]*+(?:\\.[^"\\]*+)*)"(:)?')
_INDEX = re.compile(rb'"index":(\d{1,9})')  # tells apart answers that are streamed in turns
_START = re.compile(b"|".join([_COUNTRY + rb"\d", *(re.escape(key[:2]) for key in _KEY_STARTS)]))
_PROSE = re.compile(rb"[a-z]{3}")
_SENTENCE = re.compile(rb"[A-Z][a-z]")


def _is_a_message(value: bytes) -> bool:
    return len(value) > 3 and bool(_PROSE.search(value))


# Nothing says where a message ends and a model's tokens begin, and "step 1" would hide a card
# that follows it. So a field is read in several ways. Each says whether two values are apart.
_READINGS: tuple[Callable[[bytes, bytes], object], ...] = (
    lambda before, value: False,
    lambda before, value: _is_a_message(before) or _is_a_message(value),
    lambda before, value: _START.match(value),
    lambda before, value: _START.match(value) or _is_a_message(value),
    lambda before, value: _SENTENCE.match(value),
)


class _Name(NamedTuple):
    key: bytes | None  # empty for a piece that is only a string, and None for all of its strings
    answer: bytes = b""


class _Seam(NamedTuple):
    offset: int
    piece: int  # its number, from 0
    time: float


class _Hold(NamedTuple):
    piece: int  # the first that must wait
    until: float


class _Text:
    """The end of one reading of one field."""

    def __init__(self, size: int) -> None:
        self.data, self._size, self._dropped = bytearray(), size, 0
        self._seams: list[_Seam] = []

    def add(self, value: bytes, is_apart: bool, piece: int, now: float) -> None:
        self.data += b"\n" * is_apart
        self._seams.append(_Seam(self._dropped + len(self.data), piece, now))
        self.data += value

    def trim(self) -> None:
        size, self.data = len(self.data), bytearray(_last(self.data, self._size))
        self._dropped += size - len(self.data)
        del self._seams[: self._seam_before(_LONGEST_TAIL)]

    def holds(self, now: float) -> Iterator[_Hold]:
        end = _last(self.data, _LONGEST_TAIL)
        shape = _tail(_SHAPE_AFTER_A_LABEL if _LABEL.search(end) else _SHAPE, end)
        if len(shape) > len(_tail(_WHOLE_ID, end)):
            first = self._seams[self._seam_before(len(shape))]
            short = _SHORT_IN_ONE_PIECE if first is self._seams[-1] else _SHORT
            if len(shape.translate(None, detectors._NOT_ALPHANUMERIC)) > short:
                yield _Hold(first.piece, math.inf)
        if length := max(len(shape), len(_tail(_LAST_WORD, end))):
            first = self._seams[self._seam_before(length)]
            yield _Hold(first.piece, min(now + QUIET_SECONDS, first.time + LONGEST_SECONDS))

    def _seam_before(self, length: int) -> int:
        """Of the value in which its last `length` bytes begin."""
        offset = self._dropped + len(self.data) - length
        return max(bisect_right(self._seams, offset, key=lambda seam: seam.offset) - 1, 0)


class _Field:
    def __init__(self) -> None:
        sizes = _SCANNED_AGAIN, *[_LONGEST_TAIL] * (len(_READINGS) - 1)
        self.texts = [*map(_Text, sizes)]
        self.holds: list[_Hold] = []
        self.values, self._last, self._is_a_label = 0, b"", False

    @property
    def waits_from(self) -> float:
        """The first piece that waits until the field is continued."""
        return min((hold.piece for hold in self.holds if hold.until == math.inf), default=math.inf)

    def add(self, value: bytes, piece: int, now: float) -> None:
        for text, are_apart in zip(self.texts, _READINGS, strict=True):
            text.add(value, bool(self._last and are_apart(self._last, value)), piece, now)
        # As in {"type": "token"}, which would otherwise be one word without end.
        self._is_a_label = value == self._last and value.isalpha() and len(value) > 2
        self.values, self._last = self.values + 1, value[:_LONGEST_TAIL]

    def review(self, now: float) -> None:
        holds = {hold for text in self.texts for hold in text.holds(now)}
        self.holds = [hold for hold in holds if hold.until == math.inf or not self._is_a_label]
        for text in self.texts:
            text.trim()


class Holdback:
    """Serves one run. It is given framed pieces, and times in seconds."""

    def __init__(self) -> None:
        self.count = 0  # of the pieces that it has been given
        self.found: frozenset[str] = frozenset()  # in them, whether or not they can leave yet
        self._fields: dict[_Name, _Field] = {}  # the last is the last to have grown
        self._stuck = math.inf  # the first piece that waits for a field that is no longer followed

    def feed(self, more: Sequence[bytes], now: float) -> None:
        grown: dict[_Name, _Field] = {}
        for number, piece in enumerate(more, self.count):
            for name, value in _values(piece).items():
                field = self._fields.pop(name, None) or _Field()
                field.add(value, number, now)
                self._fields[name] = grown[name] = field
                if len(self._fields) > 2 * _MOST_FIELDS:
                    self._review(grown, now)
        self._review(grown, now)
        self.found |= scanning.scan(_APART.join(map(pieces.data_of, more)))
        self.count += len(more)

    def clear(self, now: float) -> int:
        """How many of the pieces need not wait."""
        waiting = (
            hold.piece for hold in self._holds() if hold.until > now or hold.until == math.inf
        )
        return int(min(self.count, self._stuck, *waiting))

    def due(self, after: float) -> float | None:
        """When more may be clear than at that time, though no piece has come."""
        return min(
            (hold.until for hold in self._holds() if after < hold.until < math.inf), default=None
        )

    def found_with(self, result: bytes) -> frozenset[str]:
        """Where a framed result, or one of its first strings, continues a tail."""
        start = result[:_LONGEST_TAIL]
        values = {pieces.data_of(start).removeprefix(b'"')}
        values.update(islice((value for _, value in _strings(start)), _MOST_KEYS))
        ends = {
            _last(text.data, _LONGEST_TAIL)
            for field in self._fields.values()
            for text in field.texts
            if field.holds
        }
        return scanning.scan(_APART.join(end + value for end in ends for value in values))

    def _holds(self) -> Iterator[_Hold]:
        return (hold for field in self._fields.values() for hold in field.holds)

    def _review(self, grown: dict[_Name, _Field], now: float) -> None:
        """Scans those fields, and then forgets the fields that are too many."""
        texts = {bytes(text.data) for field in grown.values() for text in field.texts}
        self.found |= scanning.scan(_APART.join(texts))
        for name, field in grown.items():
            if field.values > 1 or not name.answer:  # or the index may only count the pieces
                field.review(now)
        grown.clear()
        by_need = sorted(self._fields, key=lambda name: self._fields[name].waits_from < math.inf)
        for name in by_need[:-_MOST_FIELDS]:
            self._stuck = min(self._stuck, self._fields.pop(name).waits_from)


def _values(piece: bytes) -> dict[_Name, bytes]:
    """What the piece adds to each field. Two strings of one piece are never joined."""
    found: dict[_Name, list[bytes]] = {}
    index = piece.startswith(pieces.JSON) and _INDEX.search(piece)
    for key, value in _strings(piece):
        names = [_Name(None), _Name(key), *([_Name(key, index[1])] if index else [])]
        for name in names:
            if name in found or len(found) <= _MOST_KEYS:
                found.setdefault(name, []).append(value)
    return {name: b"\n".join(values) for name, values in found.items()}


def _strings(piece: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each that is not empty, with the last key before it."""
    data, key = pieces.data_of(piece), b""
    if piece.startswith(pieces.BYTES):
        yield from [(key, data)] * bool(data)
        return
    for string in _STRING.finditer(data):
        if string[2]:
            key = string[1]
        elif b"\\" in string[1]:
            yield key, json.loads(string[0].decode()).encode(errors="replace")
        elif string[1]:
            yield key, string[1]


def _tail(pattern: Any, text: bytes) -> bytes:
    match = pattern.search(text)
    return match[match.lastindex] if match else b""


def _last(text: bytearray, size: int) -> bytes:
    """Not from the middle of a word, as part of a long number can look like a card."""
    if len(text) <= size:
        return bytes(text)
    start = len(text) - size
    gaps = (text.find(gap, start, start + size // 2) for gap in (b"\n", b" ", b",", b'"'))
    return bytes(text[next((gap for gap in gaps if gap >= 0), start) :])

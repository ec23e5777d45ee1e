"""Scanning what an agent emits across its pieces, and saying how many of them can leave.

The strings of each JSON key are joined from piece to piece, as a client would join them.

- A piece of text waits while it is part of a tail that could still become something that the
  scanner finds. Any last word could: it may be an address without its "@".
- A message such as "Reading" would then wait for good. So a stream that has stalled lets out
  plain words and numbers of up to four digits, which the scanner passes in any text.
- A label, such as {"stage": "reading"}, is whole. It waits only if it has much of a value's shape.
- A match in a tail may yet turn out to be something else. Until that is known, nothing leaves.

Like all scanning, this catches accidents.
"""

import json
import math
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import re2

from strongroom_host.gateway import detectors, encodings, scanning
from strongroom_wire import pieces

_LONGEST_TAIL = 8 << 10
_LONGEST_DOUBT = 1 << 10  # a match in a longer tail counts at once, before it can be trimmed away
_SCANNED_AGAIN = 256 << 10  # of a key's text, so that a default limit's worth is seen whole
_MOST_KEYS, _MOST_FIELDS = 16, 64  # that are followed: of one piece, and in all
_MOST_ANSWERS = 16  # that are streamed in turns. An index that reaches it counts the pieces
_SHORT, _SHORT_IN_ONE_PIECE = 4, 6  # letters and digits, below which a shape says little
_APART = b"\n\n"  # no detector reads across it

_LABEL_KEY = re.compile(
    rb"""stage|status|state|step|phase|progress|type|kind|event|role|name|file|tool|day|date|time
       | id|model|object|service_tier|system_fingerprint|\w+_(?:id|at|reason)""",
    re.VERBOSE,
)
_RECORD_STARTS = b'{"progress":', b'{"row":'  # as a piece's only key, all its strings are labels

_KEY_STARTS = b"""
    AGE-SECRET-KEY- strongroom1- eyJ AKIA ASIA ABIA ACCA ghp_ gho_ ghs_ ghu_ ghr_ github_pat_ glpat-
    xoxa- xoxb- xoxe- xoxp- xoxr- xoxs- xapp- hooks.slack.com/ sk_ rk_ sk- AIza GOCSPX- ya29. hf_
    npm_ pypi- SG. hvb. hvs.""".split()
_COUNTRY = b"(?i:%b)" % b"|".join(detectors._AFTER_COUNTRY)
_NO_NUMBER, _NO_WORD = rb"(?:^\.?|[^0-9.]|[^0-9]\.)", rb"(?:^|[^0-9A-Za-z])"
_IN_A_WORD = rb"(?:[\w.+'/=%-]|[\xc3-\xd3][\x80-\xbf])"
_PART_OF_A_CHARACTER = rb"(?:[\xc2-\xd3]|\xe2\x80?)?"  # a letter or a gap, where bytes were cut


def _at_the_end(*patterns: bytes) -> Any:
    """Each pattern has one group, where the tail begins."""
    text = b"|".join(patterns).replace(b"<gap>", detectors._GAP).replace(b"<dash>", detectors._DASH)
    return re2.compile(rb"(?:%b)%b\z" % (text, _PART_OF_A_CHARACTER), encodings._BYTEWISE)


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
_SHAPE_AFTER_SSN = _at_the_end(*_SHAPES, rb"(\d(?:<gap>?\d){0,8}<gap>?)")
_SSN = re.compile(rb"ssn|social[ _-]?security")
_WHOLE_ID = _at_the_end(rb"([0-9A-Fa-f]{24,}|%b)" % detectors._UUID.pattern)
_LAST_WORD = _at_the_end(
    rb"((?:%b|[@&#;\\])*)" % _IN_A_WORD,  # with its escapes
    rb"((?:[\w+/-]{32,}\r?\n[ \t]*)+[\w+/=-]*|[\w+/-]{32,}\r)",  # base64 or hex, in lines
    rb"([2-7][0-9A-Fa-f][ :](?:[0-9A-Fa-f]{2}[ :])*[0-9A-Fa-f]{0,2})",  # text as spaced hex
    rb"((?:[\t-\xff]\x00)+[\t-\xff]?)",  # UTF-16
)
_PLAIN = re2.compile(
    rb"(?:(?:\p{Lu}?\p{Ll}{2,}-?\d{0,3})+|\p{Lu}{1,5}|\p{Ll}|\d{1,4}(?:/\d{1,4})?)[.%]?"
)
_DOTTED = re.compile(rb"\.[a-z]")  # as in a mailbox, and not where a sentence begins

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
    is_a_label: bool = False
    answer: int | None = None


class _Seam(NamedTuple):
    offset: int
    piece: int  # its number, from 0


class _Text:
    """The end of one reading of one field."""

    def __init__(self, size: int) -> None:
        self.data, self._size, self._dropped = bytearray(), size, 0
        self._seams: list[_Seam] = []
        self.tail = 0  # how many of its last bytes could be the start of a value
        self.is_shaped = False  # they are more like a value than like a word
        self._excused = 0  # the offset up to which it need not wait

    @property
    def waits_from(self) -> float:
        return self._seams[self._seam_before(self.tail)].piece if self.tail else math.inf

    @property
    def settled(self) -> bytes:
        return bytes(self.data[: -self.tail] if 0 < self.tail <= _LONGEST_DOUBT else self.data)

    def add(self, value: bytes, is_apart: bool, piece: int) -> None:
        self.data += b"\n" * is_apart
        self._seams.append(_Seam(self._dropped + len(self.data), piece))
        self.data += value

    def find_tail(self, is_a_label: bool) -> None:
        end = _last(self.data, _LONGEST_TAIL)
        shape = _tail(_SHAPE_AFTER_SSN if _SSN.search(self.data.lower()) else _SHAPE, end)
        in_one_piece = self._seam_before(len(shape)) == len(self._seams) - 1
        letters = len(shape.translate(None, detectors._NOT_ALPHANUMERIC))
        is_long = letters > (_SHORT_IN_ONE_PIECE if in_one_piece else _SHORT)
        self.is_shaped = is_long and len(shape) > len(_tail(_WHOLE_ID, end))
        if is_a_label:
            self.tail = len(shape) if self.is_shaped else 0
        else:  # no address has an ellipsis in it
            word = b"" if end.endswith(b"...") else _tail(_LAST_WORD, end)
            self.tail = max(len(shape), len(word))

    def excuse_a_plain_tail(self) -> None:
        end = self._dropped + len(self.data)
        size = min(self.tail, end - self._excused)
        if not size or self.is_shaped or _DOTTED.search(self.data[-self.tail :]):
            return
        if _PLAIN.fullmatch(bytes(self.data[-size:])):
            self.tail, self._excused = 0, end

    def trim(self) -> None:
        size, self.data = len(self.data), bytearray(_last(self.data, self._size))
        self._dropped += size - len(self.data)
        del self._seams[: self._seam_before(_LONGEST_TAIL)]

    def _seam_before(self, length: int) -> int:
        """Of the value in which its last `length` bytes begin."""
        offset = self._dropped + len(self.data) - length
        return max(bisect_right(self._seams, offset, key=lambda seam: seam.offset) - 1, 0)


class _Field:
    def __init__(self) -> None:
        sizes = _SCANNED_AGAIN, *[_LONGEST_TAIL] * (len(_READINGS) - 1)
        self.texts = [*map(_Text, sizes)]
        self.suspected: frozenset[str] = frozenset()  # what is found if the field ends here
        self.values, self._last = 0, b""

    def add(self, value: bytes, piece: int) -> None:
        for text, are_apart in zip(self.texts, _READINGS, strict=True):
            text.add(value, bool(self._last and are_apart(self._last, value)), piece)
        self.values, self._last = self.values + 1, value[:_LONGEST_TAIL]


class Holdback:
    """Serves one run. It is given framed pieces."""

    def __init__(self) -> None:
        self.count = 0  # of the pieces that it has been given
        self.clear = 0  # how many of them need not wait
        self.found: frozenset[str] = frozenset()  # in them, whatever may follow
        self._fields: dict[_Name, _Field] = {}  # the last is the last to have grown
        self._stuck = math.inf  # the first piece that waits for a field that is no longer followed
        self._highest_index = 0

    def feed(self, more: Sequence[bytes]) -> None:
        self.found |= _scan(map(pieces.data_of, more))
        grown: dict[_Name, _Field] = {}
        for number, piece in enumerate(more, self.count):
            for name, value in _values(piece).items():
                field = self._fields.pop(name, None) or _Field()
                field.add(value, number)
                self._fields[name] = grown[name] = field
                self._highest_index = max(self._highest_index, name.answer or 0)
                if len(self._fields) > 2 * _MOST_FIELDS:
                    self._review(grown)
        self._review(grown)
        self.count += len(more)
        self._count_the_clear()

    def excuse_plain_words(self) -> None:
        """For a stream that has stalled."""
        for field in self._fields.values():
            for text in field.texts:
                text.excuse_a_plain_tail()
        self._count_the_clear()

    def found_with(self, result: bytes) -> frozenset[str]:
        """In the tails, as they end or as a framed result or one of its first strings goes on."""
        start = result[:_LONGEST_TAIL]
        values = {pieces.data_of(start).removeprefix(b'"')}
        values.update(islice((value for _, value in _strings(start)), _MOST_KEYS))
        ends = {
            _last(text.data, _LONGEST_TAIL)
            for field in self._fields.values()
            for text in field.texts
            if text.tail or _tail(_LAST_WORD, _last(text.data, _LONGEST_DOUBT))
        }
        return self._suspected() | _scan(end + value for end in ends for value in values)

    def _count_the_clear(self) -> None:
        if self._suspected() <= self.found:
            self.clear = int(min(self.count, self._stuck, *map(self._waits_from, self._fields)))

    def _suspected(self) -> frozenset[str]:
        return frozenset(kind for field in self._fields.values() for kind in field.suspected)

    def _waits_from(self, name: _Name) -> float:
        """The first piece that waits until the field is continued."""
        texts = [] if self._only_counts(name) else self._fields[name].texts
        return min((text.waits_from for text in texts), default=math.inf)

    def _only_counts(self, name: _Name) -> bool:
        """Whether the field's index numbers the pieces, so that nothing will continue it."""
        is_used_once = name.answer is not None and self._fields[name].values == 1
        return is_used_once and self._highest_index >= _MOST_ANSWERS

    def _review(self, grown: dict[_Name, _Field]) -> None:
        """Scans those fields, and then forgets the fields that are too many."""
        texts = {bytes(text.data) for field in grown.values() for text in field.texts}
        has_news = not _scan(texts) <= self.found
        for name, field in grown.items():
            if not self._only_counts(name):
                for text in field.texts:
                    text.find_tail(name.is_a_label)
            field.suspected = frozenset()
            if has_news:
                field.suspected = _scan({bytes(text.data) for text in field.texts})
                self.found |= field.suspected & _scan({text.settled for text in field.texts})
            for text in field.texts:
                text.trim()
        grown.clear()
        for name in sorted(self._fields, key=self._need)[:-_MOST_FIELDS]:
            self._stuck = min(self._stuck, self._waits_from(name))
            self.found |= self._fields.pop(name).suspected

    def _need(self, name: _Name) -> tuple[bool, bool]:
        is_shaped = any(text.is_shaped for text in self._fields[name].texts)
        waits = self._waits_from(name) < math.inf
        return waits and is_shaped, waits


def _scan(texts: Iterable[bytes]) -> frozenset[str]:
    return scanning.scan(_APART.join(texts))


def _values(piece: bytes) -> dict[_Name, bytes]:
    """What the piece adds to each field. Two strings of one piece are never joined."""
    found: dict[_Name, list[bytes]] = {}
    counts = {True: 0, False: 0}  # so that labels do not crowd out the text
    index, is_a_record = piece.startswith(pieces.JSON) and _INDEX.search(piece), _is_a_record(piece)
    for key, value in _strings(piece):
        is_a_label = is_a_record or bool(_LABEL_KEY.fullmatch(key))
        names = [_Name(None, is_a_label), _Name(key, is_a_label)]
        if index:
            names.append(_Name(key, is_a_label, int(index[1])))
        for name in names:
            if name not in found and counts[is_a_label] <= _MOST_KEYS:
                found[name] = []
                counts[is_a_label] += 1
            if name in found:
                found[name].append(value)
    return {name: b"\n".join(values) for name, values in found.items()}


def _is_a_record(piece: bytes) -> bool:
    if piece.startswith(pieces.JSON) and (data := pieces.data_of(piece)).startswith(_RECORD_STARTS):
        with suppress(ValueError, RecursionError):
            return len(json.loads(data)) == 1
    return False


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
    return text[match.start(match.lastindex) :] if match else b""


def _last(text: bytearray, size: int) -> bytes:
    """Not from the middle of a word, as part of a long number can look like a card."""
    if len(text) <= size:
        return bytes(text)
    start = len(text) - size
    gaps = (text.find(gap, start, start + size // 2) for gap in (b"\n", b" ", b",", b'"'))
    return bytes(text[next((gap for gap in gaps if gap >= 0), start) :])

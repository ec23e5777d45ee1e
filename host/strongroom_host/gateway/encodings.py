"""Undoing the encodings that text is commonly sent in, within a budget that is linear in its size.

Nothing here trusts a Content-Type: whatever could be an encoding is decoded. A layer is first
unescaped until nothing changes. All that its base64, hex, UTF-16 and compressed streams hold
then becomes the one next layer, so the work never branches.
"""

import binascii
import io
import re
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from html.entities import html5

import re2

Span = tuple[int, int]

MAX_ESCAPES = 6  # escapes of escapes, in one layer
MAX_LAYERS = 5  # below the text as it was sent

_BYTEWISE = re2.Options()
_BYTEWISE.encoding = re2.Options.Encoding.LATIN1
_BYTEWISE.log_errors = False

_H = b"[0-9A-Fa-f]"
_ESCAPE = re.compile(
    rb"(%HH|\\u[dD][89abAB]HH\\u[dD][c-fC-F]HH|\\uHHHH|\\xHH|\\[\\/\"'bfnrt]"
    rb"|&#[0-9]{1,7};|&#[xX]H{1,6};|&[A-Za-z]{2,16};)".replace(b"H", _H)
)
_ANY_ESCAPE = re2.compile(_ESCAPE.pattern, _BYTEWISE)  # RE2 reads faster, `re` iterates faster
_UNFINISHED_ESCAPE = re.compile(
    rb"(?:%H?|&#?\w{0,16}|(?:\\u[dD][89abAB]HH)?(?:\\(?:uH{0,3}|xH?)?)?)\Z".replace(b"H", _H)
)
_FORM_SPACE = re.compile(rb"\+(?<=\S\+)\S")
_CONTROLS = bytes.maketrans(b"bfnrt", b"\b\f\n\r\t")
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")

# Runs are sought in a copy where each letter of the alphabet is "a", because `re` finds a literal
# many times faster than a class. A long line continues on the next, unless that is a header.
_AS_BASE64 = re.sub(rb"[\w+/-]", b"a", bytes(range(256)))
_AS_HEX = re.sub(_H, b"a", bytes(range(256)))
# Here and in other patterns, a group that looks around is atomic and not possessive. Before Python
# 3.11.5 a possessive one loses its place when it fails, and Debian 12 has 3.11.2.
_WRAPPED = rb"(?>(?:(?<=a{32})\r?\n[ \t]*+a++(?!:))*)"
_BASE64 = re.compile(b"a" * 12 + b"a*+" + _WRAPPED + b"={0,2}")
_HEX = re.compile(b"a" * 16 + b"a*+" + _WRAPPED + b"|aa(?:[ +:]aa){7,}+")

_TEXT = re2.compile(
    rb"(?:[\t\n\r -~]|[\xc2-\xdf]C|[\xe0-\xef]CC|[\xf0-\xf4]CCC){8,}".replace(
        b"C", rb"[\x80-\xbf]"
    ),
    _BYTEWISE,
)
_UTF16 = re2.compile(rb"(?:[\t-\xff]\x00){7,}[\t-\xff]?", _BYTEWISE)  # in either byte order
_COMPRESSED = re2.compile(rb"\x1f\x8b\x08|\x78[\x01\x5e\x9c\xda]", _BYTEWISE)
# Formats that may hold text where it cannot be read. Each mark is too long to occur by chance.
_CONTAINERS = (
    rb"PK\x03\x04[\x00-\x3f][\x00-\x14]..[\x00-\x63]\x00",  # zip, and so xlsx, docx and npz
    rb"7z\xbc\xaf\x27\x1c\x00",
    rb"Rar!\x1a\x07[\x00\x01]",
    rb"MSCF\x00{4}",  # cab
    rb"BZh[1-9]1AY&SY",  # bzip2
    rb"\xfd7zXZ\x00\x00",  # xz
    rb"\x5d\x00\x00..\xff{8}",  # lzma
    rb"(?:\A|[\r\n]\n|\x00\x00)\x28\xb5\x2f\xfd",  # zstd, where a body, a part or a file starts
    rb"\x04\x22\x4d\x18[\x40-\x7d][\x40\x50\x60\x70]",  # lz4
    rb"\xff\x06\x00\x00sNaPpY",
    rb"PAR1\x15[\x00\x04\x06]\x15",  # Parquet
    rb"Obj\x01.{2,3}avro\.",
    rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1",  # xls, doc, and Office's encrypted files
    rb"%PDF-\d\.\d[\r\n]",  # its text is often numbers of glyphs
)
_CONTAINER = re2.compile(b"(?s)" + b"|".join(_CONTAINERS), _BYTEWISE)


class LimitError(Exception):
    """There is more to look at than the limits allow."""


class Budget:
    """The work that an input may cause, in bytes looked at."""

    def __init__(self, size: int) -> None:
        self._left = 10 * size + (1 << 20)
        self.skipped_a_container = False

    def spend(self, amount: int) -> None:
        self._left -= amount
        if self._left < 0:
            raise LimitError


class Unescaped:
    """Text with one round of percent, backslash and HTML escapes undone, and the way back."""

    def __init__(self, source: bytes) -> None:
        self._source = source
        parts = _ESCAPE.split(source) if _ANY_ESCAPE.search(source) else [source]
        parts[1::2] = map(_meaning, parts[1::2])
        joined = io.BytesIO()  # `join` would take 80 bytes of memory for each part
        joined.writelines(parts)
        self.text = joined.getvalue()

    def source_span(self, start: int, end: int) -> Span:
        """Never a part of an escape."""
        source, text = self._edges
        return _carry(start, text, source), _carry(end, text, source, up=True)

    def offset_of(self, source_offset: int) -> int:
        return _carry(source_offset, *self._edges)

    @cached_property
    def _edges(self) -> tuple[Sequence[int], Sequence[int]]:
        """Where each escape starts and ends, in the source and in the text."""
        source, text = array("q", [0]), array("q", [0])
        for escape in _ESCAPE.finditer(self._source):
            if (meaning := _meaning(escape[0])) != escape[0]:  # or else an unknown "&name;"
                start = text[-1] + escape.start() - source[-1]
                text.extend((start, start + len(meaning)))
                source.extend(escape.span())
        return source, text


def source_span(span: Span, rounds: Sequence[Unescaped]) -> Span:
    for unescaped in reversed(rounds):
        span = unescaped.source_span(*span)
    return span


def without_unfinished_escape(text: bytes) -> bytes:
    unfinished = _UNFINISHED_ESCAPE.search(text, max(0, len(text) - 18))
    return text[: unfinished.start()] if unfinished else text


def readings(data: bytes, budget: Budget) -> Iterator[bytes]:
    """The data, and then each thing that it may stand for. Raises LimitError if there are more."""
    for _ in range(MAX_LAYERS + 1):
        inner: list[bytes] = []
        for _ in range(MAX_ESCAPES + 1):
            yield data
            if not _is_utf8(data):
                inner += _unpacked(data, budget)
                data = _text_in(data)
            if _FORM_SPACE.search(data):  # "+" is a letter in base64, so this reading ends here
                budget.spend(len(data))
                yield Unescaped(data.replace(b"+", b" ")).text
            escaped, data = data, Unescaped(data).text
            if data == escaped:
                break
            budget.spend(len(data) + 256)  # a layer's first reading was paid for as it was decoded
        else:
            raise LimitError
        inner += [*_unpacked(data, budget), decoded(data, budget)]
        if not (data := b"\0".join(filter(None, inner))):
            return
    raise LimitError


def decoded(text: bytes, budget: Budget) -> bytes:
    """What the text holds in base64 or hex."""
    found: list[bytes] = []
    for binary in _binaries(text, budget):
        found += [*_unpacked(binary, budget), _text_in(binary)]
    return b"\0".join(filter(None, found))


def encoded_spans(text: bytes) -> list[Span]:
    """What may be base64 or hex."""
    return _runs(text, _AS_BASE64, _BASE64) + _runs(text, _AS_HEX, _HEX)


def _runs(text: bytes, alphabet: bytes, run: re.Pattern[bytes]) -> list[Span]:
    return [match.span() for match in run.finditer(text.translate(alphabet))]


def _binaries(text: bytes, budget: Budget) -> Iterator[bytes]:
    """All distinct runs at once, from each alignment. The letters between them decode to NULs."""
    if runs := dict.fromkeys(text[start:end] for start, end in _runs(text, _AS_BASE64, _BASE64)):
        letters = b"AAAA".join(runs).translate(_FROM_URL_SAFE, b"\r\n\t =")
        budget.spend(len(letters) + 256)
        for skip in range(4):
            yield binascii.a2b_base64(letters[skip:] + b"A" * ((skip - len(letters)) % 4))
    if runs := dict.fromkeys(text[start:end] for start, end in _runs(text, _AS_HEX, _HEX)):
        letters = b"000".join(runs).translate(None, b"\r\n\t +:")
        budget.spend(len(letters) // 2 + 256)
        for skip in range(2):
            yield binascii.a2b_hex(letters[skip:] + b"0" * ((skip - len(letters)) % 2))


def _text_in(binary: bytes) -> bytes:
    """Most of what is decoded is noise, which would match patterns and look escaped by chance."""
    return b"\0".join(run[0] for run in _TEXT.finditer(binary))


def _unpacked(binary: bytes, budget: Budget) -> Iterator[bytes]:
    if _CONTAINER.search(binary):
        budget.skipped_a_container = True
    for run in _UTF16.finditer(binary):
        budget.spend(len(run[0]))
        yield run[0][::2].decode("latin-1").encode()
    for header in _COMPRESSED.finditer(binary):
        # A PNG's pixels are not text, and those of one screenshot would use up the budget.
        if not binary.endswith(b"IDAT", 0, header.start()):
            yield b"".join(_inflated(binary, header.start(), budget))


def _inflated(binary: bytes, start: int, budget: Budget) -> Iterator[bytes]:
    """In small steps that are each paid for, as a stream can be long and yield nothing."""
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # gzip or zlib, by its header
    while not stream.eof:
        piece = binary[start : start + 1024]
        budget.spend(128)
        try:
            inflated = stream.decompress(piece, 4096)
        except zlib.error:  # usually, bytes that only looked like a header
            return
        if not piece and not inflated:
            return
        budget.spend(len(inflated))
        start += len(piece) - len(stream.unconsumed_tail)
        yield inflated


def _is_utf8(data: bytes) -> bool:
    return data.isascii() or len(data.decode(errors="ignore").encode()) == len(data)


@lru_cache(4096)
def _meaning(escape: bytes) -> bytes:
    text = escape.decode()
    if text.startswith(("%", "\\x")):
        return bytes.fromhex(text[-2:])
    if text.startswith("\\u"):
        return bytes.fromhex(text.replace("\\u", "")).decode("utf-16-be", "replace").encode()
    if text.startswith("\\"):
        return escape[1:].translate(_CONTROLS)
    if text.startswith("&#"):
        number = int(text[3:-1], 16) if text[2] in "xX" else int(text[2:-1])
        return chr(min(number, 0x10FFFF)).encode(errors="replace")
    return html5.get(text[1:], text).encode()


def _carry(offset: int, edges: Sequence[int], onto: Sequence[int], up: bool = False) -> int:
    index = bisect_right(edges, offset) - 1
    if index % 2 == 0:  # between escapes
        return onto[index] + offset - edges[index]
    return onto[index + (up and offset > edges[index])]

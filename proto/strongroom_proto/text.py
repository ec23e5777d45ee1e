"""Text, sizes and durations as people write them."""

import codecs
import re
import unicodedata
from fractions import Fraction

from strongroom_proto.errors import Code, StrongroomError

_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_BLANK = "\u115f\u1160\u2800\u3164\uffa0"
_QUANTITY = re.compile(r"\s*([0-9]{1,15}(?:\.[0-9]{1,9})?)\s*([a-z]*)\s*")


def decode(data: bytes, name: str) -> str:
    """UTF-8, or the UTF-16 that Windows tools write, without its byte-order mark."""
    try:
        return data.decode(encoding_of(data))
    except UnicodeDecodeError as error:
        message = f"{name} is neither UTF-8 nor UTF-16 (see byte {error.start})."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Save it as UTF-8.") from None


def encoding_of(start: bytes) -> str:
    """As `decode` takes it, from a text's first two bytes."""
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in start[:2]:
        return "utf-16-le" if start[0] else "utf-16-be"
    return "utf-8-sig"


def visible(text: str) -> str:
    """One line, in which nothing can hide in characters that have no glyph."""

    def shows(letter: str) -> bool:
        blank = unicodedata.category(letter) in ("Mn", "Me") or letter in _BLANK
        return letter == "\t" or (letter.isprintable() and not blank)

    return "".join(letter if shows(letter) else f"<U+{ord(letter):04X}>" for letter in text)


def lines_of(text: str) -> list[str]:
    """Cedar and Python also end a comment at a lone carriage return, which stays in its line."""
    return re.split("\n|(?<=\r)(?!\n|$)", text)


def parse_size(text: str) -> int:
    return min(int(_quantity(text, _BYTES, "a size, like 512KiB or 1GiB")), 2**63 - 1)


def parse_seconds(text: str) -> float:
    return float(_quantity(text, _SECONDS, "a duration, like 30s, 5m, 2h or 7d"))


def format_size(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size = round(size / 1024, 1)
    return f"{size:.4g} TiB"


def _quantity(text: str, units: dict[str, int], expected: str) -> Fraction:
    match = _QUANTITY.fullmatch(text.lower())
    if not match or match[2] not in units:
        raise ValueError(f"expected {expected}")
    return Fraction(match[1]) * units[match[2]]

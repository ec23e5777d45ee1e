"""Someone else's line of text as HTML, in two forms: one to read, and one to rely on.

The exact form is plain ASCII, in which every other character is spelt out and highlighted. So
nothing in it can hide, change the order of its neighbours, or pass for another character.

The readable form shows letters as letters, also where JSON or a URL has escaped them. It decodes
no punctuation of ASCII, which could fake a structure, and still spells out what is invisible.
"""

import re
import unicodedata
from itertools import groupby
from operator import itemgetter

from markupsafe import Markup, escape

from strongroom_proto.text import visible

_NOT_PLAIN = re.compile(r"([^\t -~]+)")
# JSON within a JSON string has two backslashes. The first choice skips an escaped backslash.
_JSON_ESCAPES = re.compile(r"\\\\(?!u[0-9a-fA-F]{4})|((?:\\\\?u(?!00[0-7])[0-9a-fA-F]{4})+)")
_URL_ESCAPES = re.compile(r"(?:%[89a-fA-F][0-9a-fA-F])+(?:%20)*")
_SPACES = "\u00a0\u202f\u3000"  # that French and Japanese are written with
_JOINERS = "\u200c\u200d"  # that Persian and the scripts of India are written with
_JOINED = re.compile(f"[\u0600-\u0dff][{_JOINERS}][\u0600-\u0dff]")
_MARKS_WITH_NO_GLYPH = re.compile(
    "[\u034f\u17b4\u17b5\u180b-\u180f\ufe00-\ufe0f\U000e0100-\U000e01ef]"
)
_MOST_MARKS = 4  # on one letter. More could be piled over the line above
# A phrase that runs from right to left ends at a quote or a bare comma, so fields keep their order.
_RTL = f"[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc{_JOINERS}]"
_GAP = "(?:[ 0-9]|[.,:;!?-](?= )|(?<=[0-9])[.,](?=[0-9]))"
# The n of \n and the C of %2C belong to no word.
_WORD = rf"(?<![\\%])(?<!%[0-9A-Fa-f])(?:(?!{_RTL})[^\W\d_])+"
_PHRASES_AND_WORDS = re.compile(f"({_RTL}(?:{_GAP}*{_RTL})*)|({_WORD})")
_ALIKE = {"LATIN", "CYRILLIC", "GREEK", "ARMENIAN", "CHEROKEE"}


def exact(line: str) -> Markup:
    if len(parts := _NOT_PLAIN.split(line)) == 1:
        return escape(line)
    return Markup().join(_spelt(part) if n % 2 else part for n, part in enumerate(parts))


def readable(line: str) -> Markup:
    line = _URL_ESCAPES.sub(_from_url, _JSON_ESCAPES.sub(_from_json, line))
    if line.isascii():
        return exact(line)
    parts = []
    for shows, group in groupby(zip(_which_show(line), line, strict=True), itemgetter(0)):
        text = "".join(letter for _, letter in group)
        parts.append(_in_order(text) if shows else _spelt(text))
    return Markup().join(parts)


def _spelt(text: str) -> Markup:
    return Markup("<mark>{}</mark>").format("".join(map(_code, map(ord, text))))


def _code(point: int) -> str:
    """`surrogateescape` puts a byte that is not UTF-8 at U+DC80 and above."""
    return f"<0x{point - 0xDC00:X}>" if 0xDC80 <= point <= 0xDCFF else f"<U+{point:04X}>"


def _from_json(match: re.Match[str]) -> str:
    if not match[1]:
        return match[0]
    return bytes.fromhex(re.sub(r"[\\u]", "", match[1])).decode("utf-16-be", "surrogatepass")


def _from_url(match: re.Match[str]) -> str:
    """What is not UTF-8 stays as it is."""
    try:
        return bytes.fromhex(match[0].replace("%", "")).decode()
    except UnicodeDecodeError:
        return match[0]


def _which_show(line: str) -> list[bool]:
    found, room = [], 0  # for marks on the last letter
    for place, letter in enumerate(line):
        if unicodedata.category(letter) in ("Mn", "Me"):
            shows = room > 0 and not _MARKS_WITH_NO_GLYPH.match(letter)
            room -= 1
        elif letter in _JOINERS:
            shows = bool(place and _JOINED.match(line, place - 1))
        else:
            shows = letter in _SPACES or visible(letter) == letter
            room = _MOST_MARKS if shows and unicodedata.category(letter)[0] in "LM" else 0
        found.append(shows)
    return found


def _in_order(text: str) -> Markup:
    """Each phrase gets its own direction, and a word that mixes alphabets is highlighted."""
    parts = []
    for n, part in enumerate(_PHRASES_AND_WORDS.split(text)):
        if not part:
            continue
        if n % 3 == 1:
            parts.append(Markup('<bdi dir="rtl">{}</bdi>').format(part))
        elif n % 3 == 2 and _mixes_alphabets(part):
            parts.append(Markup('<mark class="mixed">{}</mark>').format(part))
        else:
            parts.append(escape(part))
    return Markup().join(parts)


def _mixes_alphabets(word: str) -> bool:
    alphabets = {unicodedata.name(letter, "").partition(" ")[0] for letter in word}
    return len(alphabets & _ALIKE) > 1

"""Tokens and their table, as both the client and the broker know them.

A token is a kind, an underscore and a body of 16 letters, which spell 80 bits of an HMAC.

A table is UTF-8 text: `TABLE_HEAD`, and then a line "BODY KIND VALUE" for each token, sorted. So a
token is found by bisection, in a few reads.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.limits import check_at_most
from strongroom_proto.v1.dataset_pb2 import Pseudonyms

# In sorted order. It has few digits, so that a token does not look like a card's number.
ALPHABET = "234679abcdefghijklmnopqrstuvwxyz"
BODY = 16
TABLE_PATH = ".pseudonyms"  # under which a table travels in an upload
TABLE_HEAD = b"# strongroom pseudonyms 1\n"

MAX_COLUMNS = 100
MAX_COLUMN_NAME = 128
MAX_VALUE = 4000  # characters

_KIND = re.compile("(?![rs]k_)[a-z][a-z0-9_]{0,31}")  # the scanner takes sk_live_... for a secret
_BODY = re.compile(f"_[{ALPHABET}]{{{BODY}}}", re.ASCII | re.IGNORECASE)
_LONGEST_LINE = 4 * MAX_VALUE + 64
_READ_WHOLE = 4 * _LONGEST_LINE


class Table(NamedTuple):
    size: int
    read: Callable[[int, int], bytes]  # from an offset, so many bytes


def is_kind(text: str) -> bool:
    return bool(_KIND.fullmatch(text))


def check(pseudonyms: Pseudonyms) -> None:
    names = [*pseudonyms.columns, *pseudonyms.dropped]
    check_at_most(len(names), MAX_COLUMNS, "The number of columns to pseudonymise or drop", "")
    for name in names:
        check_at_most(len(name), MAX_COLUMN_NAME, "A column's name", " characters")
    if not names or not all(name and name.isprintable() for name in names):
        raise _invalid("A column to pseudonymise or drop has no printable name.")
    if twice := [name for name in names if names.count(name) > 1]:
        raise _invalid(f"The column {quoted(twice[0])} is named twice.", "Name each column once.")
    for name, kind in pseudonyms.columns.items():
        if not is_kind(kind):
            raise _invalid(
                f"{quoted(kind)} cannot be the kind of the column {quoted(name)}.",
                "Write COLUMN=KIND, like payer=account. A kind has up to 32 lower-case letters, "
                "digits and '_', and starts with a letter, but not with sk_ or rk_.",
            )
    if not re.fullmatch("[0-9a-f]{32}" if pseudonyms.columns else "", pseudonyms.key_id):
        raise _invalid(
            "A pseudonym key's id must have 32 hexadecimal digits, and is given exactly when "
            "there are columns to pseudonymise."
        )


def as_options(pseudonyms: Pseudonyms) -> str:
    """The options of `dataset add` that ask for these columns."""

    def listed(words: list[str]) -> str:
        text = ",".join(f'"{word}"' if "," in word else word for word in words)
        return text if re.fullmatch(r"[\w=,.-]*", text) else "'" + text.replace("'", r"'\''") + "'"

    columns = sorted(pseudonyms.columns.items())
    options = {
        "--pseudonymise": [name if name == kind else f"{name}={kind}" for name, kind in columns],
        "--drop": sorted(pseudonyms.dropped),
    }
    return " ".join(f"{option} {listed(words)}" for option, words in options.items() if words)


def require_same_columns(dataset: str, fixed: Pseudonyms, given: Pseudonyms) -> None:
    if (dict(fixed.columns), {*fixed.dropped}) != (dict(given.columns), {*given.dropped}):
        raise _invalid(
            f"Every upload to '{dataset}' must hide the same columns, and this one does not, so "
            "nothing was added.",
            f"Give exactly: {as_options(fixed)}. For other columns, use a new dataset.",
        )


def has_plain_versions(dataset: str) -> StrongroomError:
    return _invalid(
        f"'{dataset}' has versions that are not pseudonymised, and its grants would still give "
        "agents those versions.",
        f"Add the data under a new name. Then consider `strongroom dataset destroy {dataset}`.",
    )


def tokens_in(text: str, kinds: Collection[str]) -> Iterator[tuple[int, str]]:
    """Each with where it starts. It may be part of a longer word, and a model may capitalise it.

    Where one kind ends with another, both readings are given.
    """
    lengths = sorted({*map(len, kinds)}, reverse=True)
    for body in _BODY.finditer(text):
        for start in (body.start() - length for length in lengths):
            if start >= 0 and text[start : body.start()].lower() in kinds:
                yield start, text[start : body.end()].lower()


def kind_of(token: str) -> str:
    return token[: -BODY - 1]


def look_up(tables: Iterable[Table], tokens: Collection[str]) -> dict[str, str]:
    """The values of those that are there. Raises ValueError if a table is malformed."""
    wanted = {token[-BODY:].encode() for token in tokens}
    bodies, found = sorted(wanted), dict[str, str]()
    for table in tables:
        if len(found) == len(bodies):
            break
        if table.read(0, len(TABLE_HEAD)) != TABLE_HEAD:
            raise ValueError("it is in an unknown format")
        for block in _blocks_with(table, bodies):
            for line in block.split(b"\n"):
                if line[:BODY] in wanted:
                    body, kind, value = line.decode().split(" ", 2)
                    if (token := f"{kind}_{body}") in tokens:
                        found.setdefault(token, value)
    return found


def _blocks_with(table: Table, bodies: list[bytes]) -> Iterator[bytes]:
    """The runs of whole lines in which these would be."""
    waiting = [(len(TABLE_HEAD), table.size, 0, len(bodies))]
    while waiting:
        start, end, first, last = waiting.pop()
        if first < last and end - start <= _READ_WHOLE:
            yield table.read(start, end - start)
        elif first < last:
            window = table.read(middle := (start + end) // 2, _LONGEST_LINE + BODY)
            if not (line := window.find(b"\n") + 1):
                raise ValueError("a line is too long")
            split = bisect_left(bodies, window[line : line + BODY], first, last)
            waiting += [(middle + line, end, split, last), (start, middle + line, first, split)]


def _invalid(message: str, hint: str = "") -> StrongroomError:
    return StrongroomError(Code.INVALID_ARGUMENT, message, hint)

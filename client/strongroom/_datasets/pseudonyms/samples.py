"""Warnings, from a sample of each column: values that stay readable, and values that split."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from strongroom._datasets.pseudonyms.tokens import DROPPED, MISSING, Tokens, normalised, tidy
from strongroom_proto.errors import quoted

ROWS = 20_000  # are sampled whole, and then one in sixteen

_CELLS = 1_000_000  # for all columns together
_TEXTS, _LONGEST_TEXT, _LONGEST_NAME = 2000, 300, 4  # texts to search, characters, and words
_SHORT_NUMBER = re.compile(r"[-+]?[0-9]{1,5}(?:[.,][0-9]*)?")
_PUNCTUATION = re.compile(r"[^\w\n]+|_")
_ZERO_FRACTION = re.compile(r"(?<=[0-9])\.0+$", re.MULTILINE)
_AS_A_FLOAT = re.compile(r"-?[0-9]+\.0")  # as pandas writes an integer beside an empty cell
_FEW = 10  # so few small numbers are flags or codes, which many columns share
_LEADING_ZEROS = re.compile(r"\n0+")


def is_telling(value: str) -> bool:
    """Whether it is unlikely to be in two places by chance."""
    return len(value) > 2 and not _SHORT_NUMBER.fullmatch(value)


class Samples:
    def __init__(self) -> None:
        self._values = defaultdict[tuple[str, str], set[str]](set)  # by a column's name and kind
        self._rows = Counter[tuple[str, str]]()

    def add(self, name: str, kind: str, cells: Sequence[str]) -> None:
        sample = self._values[name, kind]
        if len(sample) < min(ROWS, _CELLS // len(self._values)):
            sample.update(cells if self._rows[name, kind] < ROWS else cells[::16])
            self._rows[name, kind] += len(cells)

    def warnings(self, tokens: Tokens) -> Iterator[str]:
        """They quote no value."""
        samples = {
            column: {*tidy([*cells])} - {"", *MISSING} for column, cells in self._values.items()
        }
        hidden = {
            name: {*filter(is_telling, values)}
            if kind == DROPPED and len(values) < _FEW
            else values
            for (name, kind), values in samples.items()
            if kind
        }
        for (name, kind), values in samples.items() if hidden else ():
            if not kind and _repeats(values, hidden.values(), tokens):
                yield (
                    f"The column {quoted(name)} holds values that are hidden or dropped in "
                    "another column, and agents will see them. Upload again as a new dataset, "
                    "and pseudonymise or --drop this column too."
                )
            if kind not in ("", DROPPED) and values and all(map(_AS_A_FLOAT.fullmatch, values)):
                yield (
                    f"The values of {quoted(name)} end in .0, so their tokens will not match those "
                    "of the same numbers without it. If they are ids, export them as integers."
                )
        for kind in sorted({kind for _, kind in samples} - {"", DROPPED}):
            values = set[str]().union(*(samples[column] for column in samples if column[1] == kind))
            if count := _near_misses(values):
                yield (
                    f"At least {count:,} values of the kind '{kind}' differ from another value "
                    "only in case, punctuation, spaces, leading zeros or a final .0. Each gets "
                    "its own token, so agents cannot tell that they are alike."
                )


def _repeats(values: set[str], hidden: Iterable[set[str]], tokens: Tokens) -> bool:
    """Small numbers are in many columns, so those count only if much of two columns is shared."""
    phrases = values | _phrases(values)
    shared = tokens.seen(phrases)
    for others in hidden:
        if len(values & others) * 10 > max(len(values), len(others)):
            return True
        shared |= phrases & others
    return any(map(is_telling, shared))


def _phrases(values: set[str]) -> set[str]:
    """Runs of a few words, as a name has in a memo."""
    texts = sorted(value[:_LONGEST_TEXT] for value in values if " " in value)
    return {
        " ".join(words[start : start + length]).strip(",.;:()\"'")
        for words in map(str.split, texts[:: len(texts) // _TEXTS + 1])
        for start in range(len(words))
        for length in range(1, min(_LONGEST_NAME, len(words) - start) + 1)
    }


def _near_misses(values: set[str]) -> int:
    distinct = {*normalised([*values]).split("\n")}
    text = _ZERO_FRACTION.sub("", "\n" + "\n".join(distinct))
    letters = _PUNCTUATION.sub("", text).casefold()
    alike = Counter(_LEADING_ZEROS.sub("\n", letters).split("\n")[1:])
    return sum(count for count in alike.values() if count > 1)

"""Looking for sensitive values in a request or a result, and taking them out.

This catches accidents. An agent that means to leak can use an encoding of its own, and only
destinations and budgets stop that.
"""

import re
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import product

import re2

from strongroom_host.gateway import detectors, encodings
from strongroom_host.gateway.detectors import Detector
from strongroom_host.gateway.encodings import Budget, LimitError, Span, Unescaped
from strongroom_proto.errors import Code, StrongroomError, quoted

Patterns = tuple[tuple[str, str], ...]  # the owners' kinds and RE2 patterns; a kind may repeat
_Wanted = list[tuple[str, Detector]]

BUILT_IN = tuple(detectors.BUILT_IN)
UNSCANNED = "unscanned"
KINDS = (*BUILT_IN, UNSCANNED)  # those that a grant blocks
MAX_PATTERN = 1000  # characters
MAX_PROGRAM = 2000  # RE2's instructions, which bound the time that it takes for a byte

_NEIGHBOURS = (b"", b"a", b" ", b"\n")  # all that ^, $ and \b can tell apart
_JSON_NUMBER = re.compile(rb"[:\[,]\s*+(-?\d[\d.]*+(?:[eE][+-]?\d++)?)(?=\s*+[,\]}])")
_QUOTE = re.compile(rb'(?<!\\)(\\*+)"|%22')


def check_pattern(pattern: str) -> None:
    def refusal(reason: str, remedy: str) -> StrongroomError:
        message = f"The pattern {quoted(pattern)} {reason}."
        return StrongroomError(Code.INVALID_ARGUMENT, message, remedy)

    if len(pattern) > MAX_PATTERN:
        raise refusal(f"is longer than {MAX_PATTERN:,} characters", "Split it into several.")
    try:
        expression = detectors.compiled(pattern, groups=False)
    except (re2.error, UnicodeError) as error:
        why = error.args[0]
        why = why.decode(errors="replace") if isinstance(why, bytes) else "not UTF-8"
        remedy = "Use RE2's syntax, which has no lookaround or backreferences."
        raise refusal(f"is refused by RE2: {quoted(why)}", remedy) from None
    if expression.programsize > MAX_PROGRAM:
        raise refusal("is too costly", "Use smaller repeat counts and fewer Unicode classes.")
    for before, after in product(_NEIGHBOURS, repeat=2):
        if expression.fullmatch(before + after, len(before), len(before)):
            raise refusal("matches the empty string", "Change it to match at least one character.")


def scan(data: bytes, patterns: Patterns = ()) -> frozenset[str]:
    """The kinds found, and UNSCANNED if a limit or a container hid some of the data."""
    found, budget = set(), Budget(len(data))
    try:
        for kind in _kinds(data, _detectors(patterns), budget):
            found.add(kind)
    except LimitError:
        found.add(UNSCANNED)
    if budget.skipped_a_container:
        found.add(UNSCANNED)
    return frozenset(found)


def redact(data: bytes, kinds: Collection[str], patterns: Patterns = ()) -> bytes:
    """May leave matches behind, so scan what it returns."""
    wanted = [(kind, detect) for kind, detect in _detectors(patterns) if kind in kinds]
    budget = Budget(len(data))
    with suppress(LimitError):
        data = _redacted(data, data, wanted, budget)
        if b"+" in data:
            data = _redacted(data, data.replace(b"+", b" "), wanted, budget)
    return data


def _detectors(patterns: Patterns) -> _Wanted:
    owners = [(kind, detectors.matching(pattern)) for kind, pattern in patterns]
    return [*detectors.BUILT_IN.items(), *owners]


def _kinds(data: bytes, wanted: _Wanted, budget: Budget) -> Iterator[str]:
    found = set()
    for text in encodings.readings(data, budget):
        for kind, detect in wanted:
            if kind not in found and any(detect(text, budget)):
                found.add(kind)
                yield kind


def _redacted(data: bytes, text: bytes, wanted: _Wanted, budget: Budget) -> bytes:
    """`text` reads `data` byte for byte. Matching it fully unescaped keeps every escape whole."""
    rounds: list[Unescaped] = []
    while len(rounds) < encodings.MAX_ESCAPES and (unescaped := Unescaped(text)).text != text:
        budget.spend(len(text))
        rounds.append(unescaped)
        text = unescaped.text
    spans = [span for _, detect in wanted for span in detect(text, budget)]
    with suppress(LimitError):  # the plain matches can still go
        spans += _holders(text, wanted, budget)
    if not spans:
        return data

    numbers = [match.span(1) for match in _JSON_NUMBER.finditer(text)]
    places = []
    for start, end in _merged(spans):
        index = bisect_right(numbers, (start, len(text))) - 1
        bare = index >= 0 and end <= numbers[index][1]
        span = numbers[index] if bare else (start, end)
        places.append((encodings.source_span(span, rounds), bare))

    pieces, done, quotes = [], 0, _Quotes(data)
    for (start, end), bare in places:
        if start >= done:
            quote = quotes.needed_at(start) if bare else b""
            pieces += [data[done:start], quote, b"REDACTED", quote]
        done = end
    return b"".join([*pieces, data[done:]])


def _holders(text: bytes, wanted: _Wanted, budget: Budget) -> Iterator[Span]:
    """The runs of base64 or hex that hide a match."""

    def hide(runs: list[Span]) -> bool:
        hidden = encodings.decoded(b"\0".join(text[start:end] for start, end in runs), budget)
        return bool(hidden) and any(_kinds(hidden, wanted, budget))

    runs = encodings.encoded_spans(text)
    for first in range(0, len(runs), 32):
        if hide(batch := runs[first : first + 32]):  # one look at many costs less than one at each
            yield from (run for run in batch if hide([run]))


def _merged(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


class _Quotes:
    """Follows JSON's strings, also those of JSON that is itself in a string or in a URL."""

    def __init__(self, data: bytes) -> None:
        self._data, self._offset = data, 0
        self._last = b'"' if data.lstrip().startswith(b"[") else b""
        self._open: set[bytes] = set()

    def needed_at(self, offset: int) -> bytes:
        """The quote, as it is spelled there, for a word that replaces a number. Only go forward."""
        for quote in _QUOTE.finditer(self._data, self._offset, offset):
            # 0, 1, 3 or 7 backslashes belong to the quote. The others are escaped themselves.
            slashes = len(quote[1] or b"")
            self._last = quote[0][slashes & (slashes + 1) :]
            self._open ^= {self._last}
        self._offset = offset
        return b"" if self._last in self._open else self._last

"""Putting real values in place of the tokens in a result."""

import html
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from strongroom._broker.connection import Connection
from strongroom._datasets.pseudonyms import rows_in_text
from strongroom_proto import pseudonyms
from strongroom_proto.v1.pseudonym_pb2 import RevealRequest

_MARKUP = re.compile(r"\ufeff?\s*<[?!A-Za-z].*(?:</[\w:.-]+|/)>\s*", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Revealed:
    """A run's result with its real values. `apply(value)` replaces the same tokens elsewhere."""

    result: Any = field(repr=False)
    """Like `Run.result`, with real values in place of tokens in strings, keys and text."""
    values: Mapping[str, str] = field(repr=False)
    """Maps each token to its real value."""
    withheld: tuple[str, ...]
    """Why the tokens of some of the run's datasets were not revealed. Usually empty."""
    receipt_id: str
    """The id of this reveal's receipt, for `Client.receipt`."""

    def apply(self, value: Any) -> Any:
        """Replace the same tokens in another JSON value or UTF-8 text, without the broker."""
        if isinstance(value, str):
            return self._in_file(value)
        if isinstance(value, bytes):
            return self._in_file(value.decode()).encode()
        if isinstance(value, list):
            return [*map(self.apply, value)]
        if not isinstance(value, dict):
            return value
        replaced: dict[str, Any] = {}
        for key, member in value.items():
            new = self.apply(key)
            # Another kind's token may stand for the same value.
            is_taken = new != key and (new in replaced or new in value)
            replaced[f"{new} ({key})" if is_taken else new] = self.apply(member)
        return replaced

    @cached_property
    def _kinds(self) -> set[str]:
        return {*map(pseudonyms.kind_of, self.values)}

    def _in_text(self, text: str, escape: Callable[[str], str] = str) -> str:
        pieces, done = [], 0
        for start, token in pseudonyms.tokens_in(text, self._kinds):
            if start >= done and token in self.values:
                pieces += [text[done:start], escape(self.values[token])]
                done = start + len(token)
        return "".join([*pieces, text[done:]])

    def _in_file(self, text: str) -> str:
        """A value's punctuation must not break text that is JSON, XML, HTML or CSV."""
        if (plain := self._in_text(text)) == text or text in self.values:
            return plain
        if _is_json(text.removeprefix("\ufeff")):
            return self._in_text(text, lambda value: json.dumps(value, ensure_ascii=False)[1:-1])
        if _MARKUP.fullmatch(text):
            return self._in_text(text, html.escape)
        return rows_in_text.replace(text, self._in_text)


def _is_json(text: str) -> bool:
    """One value, or an object or array on each line. Lines of strings are a column of CSV."""
    with suppress(ValueError, RecursionError):
        json.loads(text)
        return True
    with suppress(ValueError, RecursionError):
        lines = filter(str.strip, text.split("\n"))
        return all(isinstance(json.loads(line), dict | list) for line in lines)
    return False


def reveal(broker: Connection, run_id: str, result: Any) -> Revealed:
    with broker.errors():
        reply = broker.pseudonyms.Reveal(RevealRequest(run_id=run_id))
    facts: dict[str, Any] = {"withheld": tuple(reply.withheld), "receipt_id": reply.receipt_id}
    revealed = Revealed(result=None, values=dict(reply.values), **facts)
    return replace(revealed, result=revealed.apply(result))

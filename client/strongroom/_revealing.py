"""Putting real values in place of the tokens in a result."""

import csv
import io
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from strongroom._connection import Connection
from strongroom_proto import pseudonyms
from strongroom_proto.v1.pseudonym_pb2 import RevealRequest


@dataclass(frozen=True, kw_only=True)
class Revealed:
    """A run's result with its real values. `apply(value)` puts them into something else too."""

    result: Any = field(repr=False)
    """As `Run.result`, with values in place of tokens: in strings, in keys and in text."""
    values: Mapping[str, str] = field(repr=False)
    """By token."""
    withheld: tuple[str, ...]
    """Why the tokens of some of the run's datasets stay as they are. Usually empty."""
    receipt_id: str
    """Of this reveal, for `Client.receipt`."""

    def apply(self, value: Any) -> Any:
        """The same replacements in another JSON value or UTF-8 text, without asking the broker."""
        if isinstance(value, str):
            return self._in_text(value)
        if isinstance(value, bytes):
            return self._in_file(value.decode()).encode()
        if isinstance(value, list):
            return [*map(self.apply, value)]
        if not isinstance(value, dict):
            return value
        replaced: dict[str, Any] = {}
        for key, member in value.items():
            new = self.apply(key)
            is_taken = new != key and (
                new in replaced or new in value
            )  # as by another kind's token
            replaced[f"{new} ({key})" if is_taken else new] = self.apply(member)
        return replaced

    @cached_property
    def _kinds(self) -> set[str]:
        return {*map(pseudonyms.kind_of, self.values)}

    def _in_text(self, text: str) -> str:
        pieces, done = [], 0
        for start, token in pseudonyms.tokens_in(text, self._kinds):
            if start >= done and token in self.values:
                pieces += [text[done:start], self.values[token]]
                done = start + len(token)
        return "".join([*pieces, text[done:]])

    def _in_file(self, text: str) -> str:
        """A value's quotes or commas must not break text that is JSON or CSV."""
        with suppress(ValueError):
            for line in filter(str.strip, text.split("\n") if text.startswith('{"') else [text]):
                json.loads(line)
            escaped = {token: json.dumps(value)[1:-1] for token, value in self.values.items()}
            return replace(self, values=escaped)._in_text(text)
        for delimiter in ",;":
            if any(delimiter in value or '"' in value for value in self.values.values()):
                with suppress(csv.Error):
                    rows = [
                        *csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
                    ]
                    if (
                        rows[1:]
                        and len(rows[0]) > 1
                        and {*map(len, filter(None, rows))} == {len(rows[0])}
                    ):
                        ending, out = "\r\n" if "\r\n" in text else "\n", io.StringIO(newline="")
                        csv.writer(out, delimiter=delimiter, lineterminator=ending).writerows(
                            self.apply(rows)
                        )
                        return out.getvalue()
        return self._in_text(text)


def reveal(broker: Connection, run_id: str, result: Any) -> Revealed:
    with broker.errors():
        reply = broker.pseudonyms.Reveal(RevealRequest(run_id=run_id))
    facts: dict[str, Any] = {"withheld": tuple(reply.withheld), "receipt_id": reply.receipt_id}
    revealed = Revealed(result=None, values=dict(reply.values), **facts)
    return replace(revealed, result=revealed.apply(result))

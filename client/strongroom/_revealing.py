"""Putting real values in place of the tokens in a result."""

import csv
import html
import io
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from strongroom._connection import Connection
from strongroom_proto import pseudonyms
from strongroom_proto.v1.pseudonym_pb2 import RevealRequest

_DELIMITERS = "\t;|,"  # the comma is last, as it is the likeliest to be inside cells
_TOKEN = re.compile(rf"\w+_\w{{{pseudonyms.BODY}}}")
_MARKUP = re.compile(r"\ufeff?\s*<[?!A-Za-z].*(?:</[\w:.-]+|/)>\s*", re.DOTALL)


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
        """A value's punctuation must not break text that is JSON, XML, HTML or CSV."""
        if _is_json(text.removeprefix("\ufeff")):
            return self._escaped(text, lambda value: json.dumps(value)[1:-1])
        if _MARKUP.fullmatch(text):
            return self._escaped(text, html.escape)
        delimiter, rows = self._as_a_table(text)
        if rows and any(delimiter in value or '"' in value for value in self.values.values()):
            ending, out = "\r\n" if "\r\n" in text else "\n", io.StringIO(newline="")
            csv.writer(out, delimiter=delimiter, lineterminator=ending).writerows(self.apply(rows))
            return out.getvalue()
        return self._in_text(text)

    def _escaped(self, text: str, escape: Callable[[str], str]) -> str:
        escaped = {token: escape(value) for token, value in self.values.items()}
        return replace(self, values=escaped)._in_text(text)

    def _as_a_table(self, text: str) -> tuple[str, list[list[str]]]:
        """Its delimiter and its rows, or no rows. One column must have only tokens, as prose has
        one column too.
        """
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                rows = [
                    *csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
                ]
                widths = {*map(len, filter(None, rows))}
                if rows[1:] and len(widths) == 1 and not _is_markdown(rows):
                    cells = (row[0] for row in rows[1:] if any(row))
                    only_tokens = delimiter == "," and all(map(_TOKEN.fullmatch, cells))
                    if widths != {1} or only_tokens:
                        return delimiter, rows
        return "", []


def _is_json(text: str) -> bool:
    """One value, or one on each line."""
    for parts in ([text], filter(str.strip, text.split("\n"))):
        with suppress(ValueError):
            for part in parts:
                json.loads(part)
            return True
    return False


def _is_markdown(rows: list[list[str]]) -> bool:
    return len(rows[1]) > 1 and "--" in (rule := "".join(rows[1])) and not rule.strip("-: ")


def reveal(broker: Connection, run_id: str, result: Any) -> Revealed:
    with broker.errors():
        reply = broker.pseudonyms.Reveal(RevealRequest(run_id=run_id))
    facts: dict[str, Any] = {"withheld": tuple(reply.withheld), "receipt_id": reply.receipt_id}
    revealed = Revealed(result=None, values=dict(reply.values), **facts)
    return replace(revealed, result=revealed.apply(result))

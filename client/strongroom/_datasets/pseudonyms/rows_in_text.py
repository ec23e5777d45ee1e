"""Replacing tokens in text that may have rows of CSV: whole, ragged, or in the midst of prose.

Nothing says what a result's text is, so each run of lines with equally many cells is judged by its
look. Only a cell that had a token is written anew. All else stays as it is, byte for byte.
"""

import re
from collections.abc import Callable, Iterator
from itertools import chain, groupby
from typing import NamedTuple

from strongroom_proto.pseudonyms import BODY

_DELIMITERS = "\t;|,"  # the comma is last, as it is the likeliest to be inside cells
_TOKEN = re.compile(rf' *"?\w+_\w{{{BODY}}}"? *')
_QUOTED = r' *"[^"]*(?:""[^"]*)*"'
_NUMBER = re.compile(r"\b[0-9]+(?:,[0-9]+)+\b")  # 1,250 and 1,00,000, or 12,50 with a decimal comma
_FORMULA = re.compile(r"\s*(?![-+]?[0-9]+(?:\.[0-9]+)?\Z)[-+=@]")


class _Line(NamedTuple):
    """A quoted cell can make it span several."""

    cells: list[str]  # as they are written
    ending: str


class _Block(NamedTuple):
    lines: list[_Line]
    is_a_table: bool


def replace(text: str, with_values: Callable[[str], str]) -> str:
    body = text.removeprefix("\ufeff")
    readings = {mark: _blocks(body, mark) for mark in _DELIMITERS if mark in body or mark == ","}
    mark = max(readings, key=lambda mark: _likelihood(readings[mark]))
    pieces = [text[: len(text) - len(body)]]
    for lines, is_a_table in readings[mark]:
        is_markdown = mark == "|" and _is_markdown(lines)
        for cells, ending in lines:
            if is_markdown:
                new = (with_values(cell).replace("|", "\\|") for cell in cells)
            elif is_a_table:
                new = (_cell(cell, mark, with_values) for cell in cells)
            else:
                new = (with_values(cell) for cell in cells)
            pieces += [mark.join(new), ending]
    return "".join(pieces)


def _cell(written: str, mark: str, with_values: Callable[[str], str]) -> str:
    is_quoted = re.fullmatch(_QUOTED, written)
    old = written.lstrip(" ")[1:-1].replace('""', '"') if is_quoted else written
    if (new := with_values(old)) == old:
        return written
    if _FORMULA.match(new):  # which a spreadsheet would run
        new = f"'{new}"
    if is_quoted or mark in new or '"' in new:
        return '"' + new.replace('"', '""') + '"'
    return new


def _blocks(text: str, mark: str) -> list[_Block]:
    lines = [*_lines(text, mark)]
    if mark == "," and _is_one_column(lines):
        return [_Block(lines, True)]
    runs = ([*run] for _, run in groupby(lines, lambda line: len(line.cells)))
    return [_Block(run, _is_a_table(run, mark)) for run in runs]


def _lines(text: str, mark: str) -> Iterator[_Line]:
    cells = []
    for cell, after in re.findall(rf"({_QUOTED}|[^{mark}\r\n]*)([{mark}\n]|\r\n?|\Z)", text):
        cells.append(cell)
        if after != mark:
            yield _Line(cells, after)
            cells = []


def _is_one_column(lines: list[_Line]) -> bool:
    """Below its header it must have only tokens, as prose has one column too."""
    below = [cells[0] for cells, _ in lines[1:] if cells[0] not in ("", '""')]
    is_narrow = all(len(line.cells) == 1 for line in lines)
    return is_narrow and bool(below) and all(map(_TOKEN.fullmatch, below))


def _is_a_table(lines: list[_Line], mark: str) -> bool:
    """Prose has a space after each mark, but for the commas in a number."""
    if len(lines[0].cells) == 1:
        return False
    tight = re.compile(rf"[{mark}](?! |\Z)")
    if any(tight.search(_NUMBER.sub("0", mark.join(cells))) for cells, _ in lines):
        return True
    return bool(lines[1:] and _whole_tokens(lines))


def _is_markdown(lines: list[_Line]) -> bool:
    rule = "|".join(lines[1].cells) if lines[1:] else ""
    return "|" in rule and "--" in rule and not rule.strip("-:| ")


def _likelihood(blocks: list[_Block]) -> tuple[int, int]:
    rows = [line for block in blocks if block.is_a_table for line in block.lines]
    return len(rows), _whole_tokens(rows)


def _whole_tokens(lines: list[_Line]) -> int:
    cells = chain.from_iterable(line.cells for line in lines)
    return sum(1 for cell in cells if _TOKEN.fullmatch(cell))

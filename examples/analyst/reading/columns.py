"""Decides what a column holds, from all of its cells.

A column is read in the one way that fits every cell. If two ways fit and give different values, or
if most cells are numbers or dates and one is not, the ledger is refused.
"""

import re
from collections import Counter
from datetime import datetime
from decimal import Decimal

from .cells import (
    CACHED_CELLS,
    CURRENCY,
    DATES,
    LIKE_CODE,
    LIKE_DATE,
    LIKE_NUMBER,
    MISSING,
    NUMBERS,
    Reading,
)
from .rows import bad

_DATE_NAME = re.compile(r"date|booked|posted|(\b|_)(day|at|on)$", re.IGNORECASE)
_SERIAL_DAYS = range(32_874, 54_789)  # the years 1990 to 2049, as a spreadsheet counts days
_KEEP_AS_TEXT = "or name the column in the task's text_columns"


class Column:
    def __init__(self, number: int, name: str, separator: str, dates: str | None) -> None:
        self.number, self.name, self._separator = number, name, separator
        self._seen: dict[str, str] = {}
        self._looks = Counter[str]()
        self._fitting = NUMBERS | ({dates: DATES[dates]} if dates else DATES)
        self._misfits: dict[str, int] = {}  # the first line that each other reading failed on
        self._differs: dict[tuple[str, str], int] = {}  # the first line that two read differently
        self._currencies: dict[str, int] = {}
        self._has_comma, self._first_line = False, 0
        # Each of these stays true for as long as it is true of every cell.
        self._whole = self._serial = self._codes = True

    def add(self, cell: str, line: int) -> None:
        if not (look := self._seen.get(cell)):
            look = self._examine(cell, line)
            if len(self._seen) < CACHED_CELLS:
                self._seen[cell] = look
        self._looks[look] += 1

    @property
    def cells(self) -> int:
        return self._looks.total() - self._looks["missing"]

    def _examine(self, cell: str, line: int) -> str:
        """Gives what the cell looks like, even if it cannot be read."""
        if cell.lower() in MISSING:
            return "missing"
        self._first_line = self._first_line or line
        self._has_comma |= "," in cell
        self._codes = self._codes and (cell.isdecimal() or _is_code(cell))
        self._try_each_reading(cell, line)
        if LIKE_DATE.fullmatch(cell) and any(read(cell) for read in DATES.values()):
            return "date"
        if not LIKE_NUMBER.fullmatch(cell):
            return "text"
        if sign := CURRENCY.search(cell):
            self._currencies.setdefault(sign[0], line)
        return "number"

    def _try_each_reading(self, cell: str, line: int) -> None:
        values: dict[str, Decimal | datetime] = {}
        for way, read in list(self._fitting.items()):
            if (value := read(cell)) is None:
                self._misfits[way] = line
                del self._fitting[way]
                continue
            for other_way, other in values.items():
                if other != value:
                    self._differs.setdefault((other_way, way), line)
            values[way] = value
            if isinstance(value, Decimal):
                self._whole &= value.same_quantum(1) and abs(value) < 2**63
                self._serial = self._serial and int(value) in _SERIAL_DAYS

    def decide(self) -> tuple[str, Reading | None]:
        """Gives its type in pandas, and how to read a cell unless it is text."""
        ways = list(self._fitting) if self.cells else []
        if ways == list(NUMBERS) and self._separator == "," and not self._has_comma:
            ways = ["decimal point"]
        if not ways:
            self._require_text()
            return "string", None
        self._require_one_meaning(ways)
        if ways[0] in DATES:
            return "datetime", self._fitting[ways[0]]
        if len(self._currencies) > 1:
            line = sorted(self._currencies.values())[1]
            raise self._bad(line, "a second currency", f"Convert it, {_KEEP_AS_TEXT}")
        if self._serial and _DATE_NAME.search(self.name):
            remedy = f"Format the column as dates, {_KEEP_AS_TEXT}"
            raise self._bad(self._first_line, "a spreadsheet's number for a date", remedy)
        return "Int64" if self._whole else "float64", self._fitting[ways[0]]

    def _require_one_meaning(self, ways: list[str]) -> None:
        for (one, other), line in self._differs.items():
            if one in ways and other in ways:
                if one in DATES:
                    remedy = f'Set the task\'s dates to "{one}" or "{other}"'
                    raise self._bad(line, "an ambiguous date", remedy)
                remedy = "It could be thousands or decimals, so save it with two places"
                raise self._bad(line, "an ambiguous number", remedy)

    def _require_text(self) -> None:
        """As text, amounts and dates would be sorted and compared wrongly."""
        for kind, ways in ("date", DATES), ("number", NUMBERS):
            if kind == "number" and self._codes:
                continue
            if 2 * self._looks[kind] >= self.cells > 0:
                line = max(self._misfits.get(way, 0) for way in ways)
                problem = f"a cell that is not a plain {kind}, or is not written like the others"
                raise self._bad(line, problem, f"Correct or remove it, {_KEEP_AS_TEXT}")

    def _bad(self, line: int, problem: str, remedy: str) -> ValueError:
        return bad(line, f"has {problem}, in column {self.number}. {remedy}")


def _is_code(cell: str) -> bool:
    return bool(LIKE_CODE.fullmatch(cell)) and all(read(cell) is None for read in NUMBERS.values())

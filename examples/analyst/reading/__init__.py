"""Turns a ledger, as someone saved it, into a CSV file that leaves pandas nothing to guess.

Left to itself, pandas reads 3/4/2026 month first, keeps a row of totals, and takes a column of
amounts for text if one of them is odd. Here each of those stops the run, and names the line.
"""

import csv
import re
from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import IO

from .cells import DATES, LIKE_DATE, LIKE_NUMBER, Reading
from .columns import Column
from .rows import bad, read_rows
from .totals import Totals


def write_plain_copy(
    open_ledger: Callable[[], IO[str]],
    copy: IO[str],
    dates: str | None = None,
    text_columns: Iterable[str] = (),
) -> dict[str, str]:
    """Writes the rows with no header, and gives each column's name and type."""
    if dates not in (None, *DATES):
        raise ValueError(f"The task's dates must be one of: {', '.join(DATES)}.")
    with open_ledger() as ledger:
        columns = _survey(ledger, dates)
    as_text = {name.strip().casefold() for name in text_columns}
    types: dict[str, str] = {}
    readings: dict[int, Reading | None] = {}
    for column in columns:
        is_text = column.name.casefold() in as_text
        kind, reading = ("string", None) if is_text else column.decide()
        types[column.name], readings[column.number - 1] = kind, reading
    with open_ledger() as ledger:
        _copy_rows(ledger, copy, readings)
    return types


def _survey(ledger: IO[str], dates: str | None) -> list[Column]:
    separator, rows = read_rows(ledger)
    header_line, header = next(rows)
    if any(map(_is_value, header)):
        raise bad(header_line, "has a number or a date. The first row must name the columns")
    columns = [
        Column(number, " ".join(name.split()), separator, dates)
        for number, name in enumerate(header, 1)
    ]
    for line, cells in rows:
        for column, cell in zip(columns, cells, strict=True):
            column.add(cell, line)

    columns[0].name = columns[0].name or "column1"  # pandas gives its index no name
    columns = [column for column in columns if column.name or column.cells]
    names = {column.name.casefold() for column in columns if column.name}
    if len(names) < len(columns):
        raise bad(
            header_line, "must give each column a name of its own. Remove it if it is a title"
        )
    return columns


def _is_value(name: str) -> bool:
    is_year = re.fullmatch(r"(19|20)\d\d", name)
    return bool(LIKE_DATE.fullmatch(name) or LIKE_NUMBER.fullmatch(name)) and not is_year


def _copy_rows(ledger: IO[str], copy: IO[str], readings: dict[int, Reading | None]) -> None:
    _, rows = read_rows(ledger)
    _, header = next(rows)
    writer, totals = csv.writer(copy, lineterminator="\n"), Totals()
    for line, cells in rows:
        if cells == header:
            raise bad(line, "repeats the header. Remove it")
        values = {
            place: read(cells[place]) if read else cells[place] for place, read in readings.items()
        }
        numbers = {place: value for place, value in values.items() if isinstance(value, Decimal)}
        totals.add(line, cells, numbers)
        writer.writerow(values.values())
    totals.finish()

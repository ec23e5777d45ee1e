"""Rows for a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Mapping
from typing import Any

COLUMNS = ("index", "time", "kind", "actor", "receipt", "about", "reason")
_DATE = re.compile(r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[ .-]?\d", re.I)


def to_csv(rows: Iterable[Mapping[str, Any]], columns: Iterable[str]) -> bytes:
    """With a BOM, for Excel. Text that it would run or convert gets a quote mark in front."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow(columns := list(columns))
    for row in rows:
        writer.writerow(
            row[name] if name in ("index", "time") else _as_text(str(row[name])) for name in columns
        )
    return text.getvalue().encode("utf-8-sig")


def _as_text(cell: str) -> str:
    # Such as "=1+1", "007", "true" or "mar-1".
    plain = cell[:1].isalpha() and cell.lower() not in ("true", "false") and not _DATE.match(cell)
    return cell if plain or not cell else f"'{cell}"

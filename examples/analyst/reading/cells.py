"""The ways in which people write a number or a date. Each reading gives None if it does not fit."""

import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache, partial

Value = Decimal | datetime
Reading = Callable[[str], Value | None]

CACHED_CELLS = 50_000  # most cells of a ledger repeat an earlier one
MISSING = {"", "-", "na", "n/a", "nan", "null", "none"}
CURRENCY = re.compile("[$£¥€₹]")
_UNIT = "(AUD|CAD|CHF|CNY|EUR|GBP|INR|JPY|USD|CR|DR)?"
# These match loosely, so that a column is recognised even if some of its cells cannot be read.
LIKE_NUMBER = re.compile(
    rf"{_UNIT}[-+\u2212($£¥€₹ ]*[.,]?\d[\d.,'\s]*(E[-+]?\d+)?[-)$£¥€₹ ]*{_UNIT}", re.I
)
LIKE_DATE = re.compile(
    r"(\d{1,4}([-/])\d\d?\2\d{1,4}|\d\d\.\d\d\.\d\d|\d\d?\.\d\d?\.\d{4}|\d{4}\.\d\d?\.\d\d?"
    r"|\d\d?[- ]MONTH[- ]\d{2,4}|MONTH \d\d?,? \d{4})([ T]\d\d?:.*)?".replace(
        "MONTH", "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
    ),
    re.I,
)
# An account, an invoice or a telephone: a column that has these beside whole numbers is text.
LIKE_CODE = re.compile(r"0\d+|\d{19,}|\d+[A-Z]|[A-Z]+[-_/]?\d[\w/-]*|\+?\d+([-/. ]\d+)+", re.I)

_NAMED_MONTHS = ("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d %Y", "%B %d %Y")
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")


def _number(decimal_mark: str, grouping_mark: str) -> Reading:
    grouping = f"[{grouping_mark}' ]"
    whole = rf"\d+|[1-9]\d{{0,2}}({grouping}\d{{2,3}})*{grouping}\d{{3}}"
    pattern = re.compile(
        rf"[-+]?(?=.?\d)({whole})?([{decimal_mark}]\d+)?(E[-+]?\d{{1,2}})?", re.IGNORECASE
    )
    to_plain = str.maketrans(decimal_mark, ".", f"{grouping_mark}' ")

    @lru_cache(maxsize=CACHED_CELLS)
    def read(cell: str) -> Decimal | None:
        if cell.isdecimal() and LIKE_CODE.fullmatch(cell):
            return None
        text = CURRENCY.sub("", unicodedata.normalize("NFKC", cell)).replace("\u2212", "-").strip()
        if text.endswith("-") or (text.startswith("(") and text.endswith(")")):
            text = "-" + text[:-1].removeprefix("(").strip()  # as accountants write a negative
        return Decimal(text.translate(to_plain)) if pattern.fullmatch(text) else None

    return read


@lru_cache(maxsize=CACHED_CELLS)
def _date(orders: tuple[str, ...], cell: str) -> datetime | None:
    if not LIKE_DATE.fullmatch(cell):
        return None
    with suppress(ValueError):
        moment = datetime.fromisoformat(cell)
        return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    text = cell.replace(".", "/").replace(",", "")
    for order in (*orders, "%Y/%m/%d", "%Y-%m-%d", *_NAMED_MONTHS):
        for time in _TIMES[1:] if ":" in text else _TIMES[:1]:
            with suppress(ValueError):
                return datetime.strptime(text, order + time)  # noqa: DTZ007 - it names no zone
    return None


NUMBERS = {"decimal point": _number(".", ","), "decimal comma": _number(",", ".")}
DATES: dict[str, Reading] = {
    "day first": partial(_date, ("%d/%m/%Y", "%d/%m/%y", "%d-%m-%Y", "%d-%m-%y")),
    "month first": partial(_date, ("%m/%d/%Y", "%m/%d/%y", "%m-%d-%Y", "%m-%d-%y")),
    "year first": partial(_date, ("%y/%m/%d", "%y-%m-%d")),
}

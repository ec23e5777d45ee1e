"""Finds two laundering patterns among a ledger's small transfers.

A fan-in is an account that many others pay. A cycle is money that comes back to where it began.
The ledger is a CSV file with the columns sourceNodeId, targetNodeId and value.
"""

import csv
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any

from strongroom_enclave import Context

COLUMNS = "sourceNodeId", "targetNodeId", "value"
LONGEST_CYCLE = 10


def main(ctx: Context) -> dict[str, Any]:
    task = dict(ctx.task)
    exact_accounts = task.pop("exact_accounts", False)
    with ctx.open("ledger") as ledger:
        return find_patterns(read_transfers(ledger, exact_accounts), **task)


def find_patterns(
    transfers: Iterable[dict[str, str]], under: float = 100, senders: int = 4
) -> dict[str, Any]:
    """Only transfers of less than `under` count. A fan-in has at least `senders` payers."""
    paid: defaultdict[str, dict[str, Decimal]] = defaultdict(lambda: defaultdict(Decimal))
    read, limit = 0, Decimal(str(under))
    for transfer in transfers:
        read += 1
        payer, payee = transfer["sourceNodeId"], transfer["targetNodeId"]
        if (value := Decimal(transfer["value"])) < limit and payer != payee:
            paid[payee][payer] += value

    fan_ins = [
        {"account": account, "senders": len(payers), "total": str(sum(payers.values()))}
        for account, payers in sorted(paid.items())
        if len(payers) >= senders
    ]
    cycles = [cycle for account in sorted(paid) for cycle in _cycles([account], paid)]
    return {"transfers": read, "fan_ins": fan_ins, "cycles": cycles}


def _cycles(path: list[str], paid: dict[str, dict[str, Decimal]]) -> Iterator[list[str]]:
    """Walks back from payee to payer. Each cycle is found once, from its least account."""
    for payer in sorted(paid.get(path[-1], ())):
        if payer == path[0] and len(path) > 2:
            yield [payer, *reversed(path[1:])]
        elif payer > path[0] and payer not in path and len(path) < LONGEST_CYCLE:
            yield from _cycles([*path, payer], paid)


def read_transfers(lines: Iterator[str], exact_accounts: bool = False) -> Iterator[dict[str, str]]:
    """Stops at a row that it is unsure of, since one misread transfer can hide a cycle."""
    header_line, separator, header = _header(lines)
    payer_at, payee_at, value_at = (header.index(name.lower()) for name in COLUMNS)
    accounts, line = _Accounts(exact_accounts), header_line
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in rows:
            line = header_line + rows.line_num
            if not "".join(row).strip():
                continue
            if len(row) != len(header):
                raise _bad(line, f"has {len(row)} cells, and the header has {len(header)}")
            yield {
                "sourceNodeId": accounts.read(row[payer_at], line),
                "targetNodeId": accounts.read(row[payee_at], line),
                "value": _amount(row[value_at].strip(), separator, line),
            }
    except csv.Error:
        raise _bad(line + 1, "has a quote that is not closed, or is out of place") from None


def _header(lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """Its line, the separator and the names. A spreadsheet may have put a title above it."""
    for number, line in enumerate(lines, 1):
        separator = max(",;\t", key=line.count)
        names = [_letters(cell) for cell in next(csv.reader([line], delimiter=separator))]
        if all(names.count(name.lower()) == 1 for name in COLUMNS):
            return number, separator, names
    raise ValueError(f"The ledger needs a header that has each of {', '.join(COLUMNS)} once.")


class _Accounts:
    """Notices when one account may have been written in two ways, which would split it in two."""

    def __init__(self, exact: bool) -> None:
        self._exact = exact
        self._known: dict[str, str] = {}  # the account in each cell that has been checked
        self._first: dict[str, tuple[str, int]] = {}  # a spelling and its line, by its letters

    def read(self, cell: str, line: int) -> str:
        if cell not in self._known:
            self._known[cell] = self._check(cell, line)
        return self._known[cell]

    def _check(self, cell: str, line: int) -> str:
        account = " ".join(unicodedata.normalize("NFKC", cell).split())
        account = re.sub(r"^(\d+)\.0$", r"\1", account)  # as pandas writes whole numbers
        letters = _letters(account)
        if not letters or re.fullmatch(r"(grand|sub)?totals?|sum", letters):
            raise _bad(line, "lacks an account. Remove it if it is a total")
        if re.fullmatch(r"\d([.,]\d+)?E\+\d+", account, re.IGNORECASE):
            raise _bad(line, "has an account that a spreadsheet rounded. Export accounts as text")
        spelling, first_line = self._first.setdefault(letters.lstrip("0"), (account, line))
        if spelling != account and not self._exact:
            raise _bad(
                line,
                f"has an account that differs from one on line {first_line} only in case, spacing, "
                "punctuation or leading zeros. Spell them alike, or set exact_accounts in the task",
            )
        return account


def _letters(text: str) -> str:
    """The text in lower case, without punctuation, spaces or invisible characters."""
    return "".join(mark for mark in text.casefold() if unicodedata.category(mark)[0] not in "PZC")


def _amount(cell: str, separator: str, line: int) -> str:
    """Where commas do not separate cells they may mark decimals, and 1.250 could be either."""
    if separator != "," and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell):
        raise _bad(line, "has a value that could be thousands or decimals. Give it two places")
    amount = cell if separator == "," else cell.replace(",", ".")
    if not re.fullmatch(r"\d*\.?\d+([eE][-+]?\d+)?", amount):
        raise _bad(line, "has a value that is not an amount like 1250.75, with no sign or grouping")
    return amount


def _bad(line: int, problem: str) -> ValueError:
    """The message quotes no cell, so whoever is permitted to read it sees no transfer."""
    return ValueError(f"The ledger's line {line} {problem}.")

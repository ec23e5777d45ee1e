"""Finds money that goes round in a ring through two banks, where neither sees the whole ring.

Each bank's dataset is a folder with a random `secret`, and `transfers.csv`, whose columns are
payer, payee, value, time and direction ("in", "out" or "internal").

Whoever calls this is one of the banks, so it assumes the worst of the task and of the other input:

- It reads no task. A threshold that the caller could move would measure the other's amounts.
- A transfer between the banks counts only if both recorded it, so neither can invent one.
- An account appears only as a tag under its own bank's secret, which only that bank can match.
- It reports few rings or none. A bank that invents rings in its own ledger learns which of them
  the other's transfers close, and this bounds how many.
"""

import csv
import hmac
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from itertools import islice, pairwise

from strongroom_enclave import Context

BANKS = ("first", "second")
SMALL, LONGEST = 100, 10  # a transfer's value, and a ring's accounts
MOST_RINGS = 10

# What each column must hold, as a pattern and in words. Both banks must write a transfer alike.
ACCOUNT = r"(?!(GRAND|SUB)?TOTALS?$)\w([\w./-]*\w)?", "an account's number"
AMOUNT = r"\d*\.?\d+(E[-+]?\d+)?", "an amount like 1250.75"
TIME = r"\d+|\d{4}-\d\d-\d\d(T?\d\d:\d\d:\d\d)?", "a whole number, or a date like 2026-01-31"
DIRECTION = "IN|OUT|INTERNAL", "in, out or internal"
COLUMNS = {
    "payer": ACCOUNT,
    "payee": ACCOUNT,
    "value": AMOUNT,
    "time": TIME,
    "direction": DIRECTION,
}

Account = tuple[str, str]  # its bank, and its number there


def main(ctx: Context) -> dict[str, list[list[str]]]:
    secrets, ledgers = {}, {}
    for bank in BANKS:
        with ctx.open(f"{bank}/secret", "rb") as secret, ctx.open(f"{bank}/transfers.csv") as rows:
            secrets[bank] = secret.read()
            try:
                transfers = read_transfers(rows)
                ledgers[bank] = [row for row in transfers if Decimal(row["value"]) < SMALL]
            except ValueError as error:
                raise ValueError(f"In {bank}/transfers.csv: {error}") from None
        if len(secrets[bank]) < 16:
            raise ValueError("a secret needs 16 random bytes, or its tags could be guessed")
    if len({re.sub(r"[\dT]", "", row["time"]) for rows in ledgers.values() for row in rows}) > 1:
        raise ValueError("Write all times in one way: as numbers, dates, or dates with a time.")
    hidden = (it for it in find_rings(payees(ledgers)) if not seen_alone(it))
    if len(rings := list(islice(hidden, MOST_RINGS + 1))) > MOST_RINGS:
        raise ValueError("there are too many rings to report")
    tagged = (sorted(tag(secrets[bank], number) for bank, number in it) for it in rings)
    return {"rings": sorted(tagged)}


def tag(secret: bytes, number: str) -> str:
    return hmac.digest(secret, number.encode(), "sha256")[:12].hex()


def payees(ledgers: Mapping[str, Iterable[dict[str, str]]]) -> dict[Account, set[Account]]:
    paid: defaultdict[Account, set[Account]] = defaultdict(set)
    crossing: dict[tuple[str, str], set[tuple[str, str, Decimal, str]]] = defaultdict(set)
    for bank, rows in ledgers.items():
        for it in rows:
            if it["direction"] == "INTERNAL":
                paid[bank, it["payer"]].add((bank, it["payee"]))
            else:
                time = it["time"].replace("T", "")  # the other bank may write a space
                transfer = it["payer"], it["payee"], Decimal(it["value"]), time
                crossing[bank, it["direction"]].add(transfer)
    for sender, receiver in (BANKS, BANKS[::-1]):
        for payer, payee, _, _ in crossing[sender, "OUT"] & crossing[receiver, "IN"]:
            paid[sender, payer].add((receiver, payee))
    return dict(paid)


def find_rings(paid: Mapping[Account, set[Account]]) -> Iterator[list[Account]]:
    """Each once, starting at its least account."""
    trails = [[it] for it in paid]
    while trails:
        trail = trails.pop()
        onward = paid.get(trail[-1], set())
        if trail[0] in onward and len(trail) > 2:
            yield trail
        if len(trail) < LONGEST:
            trails += [[*trail, it] for it in onward.difference(trail) if it > trail[0]]


def seen_alone(ring: list[Account]) -> bool:
    """Whether one bank is a party to every transfer in it."""
    steps = [(payer[0], payee[0]) for payer, payee in pairwise([*ring, ring[0]])]
    return any(all(bank in it for it in steps) for bank in BANKS)


def read_transfers(
    lines: Iterator[str], columns: Mapping[str, tuple[str, str]] = COLUMNS
) -> Iterator[dict[str, str]]:
    """Gives cells in capitals and without spaces. An error names the line, and quotes no cell."""
    header_line, separator, header = _header(lines, columns)
    places, line = {name: header.index(name.upper()) for name in columns}, header_line
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        for row in rows:
            line = header_line + rows.line_num
            if not "".join(row).strip():
                continue
            if len(row) != len(header):
                raise ValueError(f"Line {line} has {len(row)} cells, and the header {len(header)}.")
            transfer = {name: _plain(row[place]) for name, place in places.items()}
            for name, (pattern, words) in columns.items():
                if not re.fullmatch(pattern, transfer[name]):
                    raise ValueError(f"The {name} on line {line} must be {words}.")
            if separator != "," and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", transfer["value"]):
                raise ValueError(f"The value on line {line} could be thousands or decimals.")
            yield transfer
    except csv.Error:
        raise ValueError(f"Line {line + 1} has a quote out of place.") from None


def _header(lines: Iterator[str], columns: Iterable[str]) -> tuple[int, str, list[str]]:
    """Its line, the separator and the names. A spreadsheet may have put a title above it."""
    for number, line in enumerate(lines, 1):
        separator = max(",;\t", key=line.count)
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        header = [_plain(cell) for cell in cells]
        if all(header.count(name.upper()) == 1 for name in columns):
            return number, separator, header
    raise ValueError(f"The file needs a header that has each of {', '.join(columns)} once.")


def _plain(cell: str) -> str:
    text = "".join(unicodedata.normalize("NFKC", cell).upper().split())
    return text[:-2] if text.endswith(".0") and text[:-2].isdigit() else text  # as pandas writes 7

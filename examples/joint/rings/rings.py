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
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from itertools import islice, pairwise

from strongroom_enclave import Context

BANKS = ("first", "second")
SMALL, LONGEST = 100, 10  # a transfer's value, and a ring's accounts
MOST_RINGS = 10

Account = tuple[str, str]  # its bank, and its number there


def main(ctx: Context) -> dict[str, list[list[str]]]:
    secrets, ledgers = {}, {}
    for bank in BANKS:
        with ctx.open(f"{bank}/secret", "rb") as secret, ctx.open(f"{bank}/transfers.csv") as rows:
            secrets[bank] = secret.read()
            ledgers[bank] = [it for it in csv.DictReader(rows) if Decimal(it["value"]) < SMALL]
        if len(secrets[bank]) < 16:
            raise ValueError("a secret needs 16 random bytes, or its tags could be guessed")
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
            if it["direction"] == "internal":
                paid[bank, it["payer"]].add((bank, it["payee"]))
            else:
                transfer = it["payer"], it["payee"], Decimal(it["value"]), it["time"]
                crossing[bank, it["direction"]].add(transfer)
    for sender, receiver in (BANKS, BANKS[::-1]):
        for payer, payee, _, _ in crossing[sender, "out"] & crossing[receiver, "in"]:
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

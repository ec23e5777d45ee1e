"""Writes a made-up history.csv, labels.csv and current.csv in the current folder.

Every tenth account is fraudulent, and sends only small amounts.
"""

import csv
import random
from collections.abc import Iterable, Iterator

ACCOUNTS, TRANSFERS_EACH = 500, 8


def is_fraudulent(account: int) -> bool:
    return account % 10 == 0


def transfers(chance: random.Random) -> Iterator[list[object]]:
    for payer in range(ACCOUNTS):
        low, high = (5, 50) if is_fraudulent(payer) else (20, 900)
        for _ in range(TRANSFERS_EACH):
            yield [payer, chance.randrange(ACCOUNTS), f"{chance.uniform(low, high):.2f}"]


def write(name: str, header: list[str], rows: Iterable[list[object]]) -> None:
    with open(name, "x", newline="") as file:  # "x" never overwrites a real ledger
        csv.writer(file).writerows([header, *rows])


if __name__ == "__main__":
    chance = random.Random(0)  # noqa: S311
    for name in ("history.csv", "current.csv"):
        write(name, ["sourceNodeId", "targetNodeId", "value"], transfers(chance))
    labels: list[list[object]] = [
        [number, int(is_fraudulent(number))] for number in range(ACCOUNTS)
    ]
    write("labels.csv", ["nodeid", "isFraud"], labels)

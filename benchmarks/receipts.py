"""Verifying a receipt, and how the log grows with its size. Run: make bench"""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.quotes import FORGOTTEN, microseconds
from strongroom_attestation.dcap.verify import verify_quote
from strongroom_attestation.log import merkle
from strongroom_attestation.policy import evaluate
from strongroom_attestation.receipt.documents import Trust
from strongroom_attestation.receipt.verify import verify_receipt
from strongroom_host.broker.store import log, schema
from strongroom_host.broker.store.database import Link, Statement
from strongroom_host.broker.store.sqlite import Sqlite
from tests.site import Site, free_port

ROUNDS = 100
CACHES = (*FORGOTTEN["cold"], evaluate.load, evaluate._parse, evaluate._schema)


def cold(work: Callable[[], object]) -> float:
    for cache in CACHES:
        cache.cache_clear()
    return microseconds(work)


def receipts(folder: Path) -> None:
    site = Site(folder)
    site.cli("init", "--simulation", "--listen", f"127.0.0.1:{free_port()}")
    try:
        receipt = site.start().run("return 1", site.granted()).receipt
        site.cli("trust", "export", "trust.json")
    finally:
        site.stop()
    trust = Trust.read((folder / "trust.json").read_bytes())
    found, root = verify_receipt(receipt, trust), bytes.fromhex(trust.simulated_root)
    quote = found.quote_bytes, found.quote.collateral, [root], found.quote.at
    pairs = [
        (cold(lambda: verify_receipt(receipt, trust)), cold(lambda: verify_quote(*quote)))
        for _ in range(ROUNDS)
    ]
    whole, alone = map(statistics.median, zip(*pairs, strict=True))
    print(f"Receipt {whole:.0f}, its quote alone {alone:.0f} ({whole / alone:.1f}x)")


def filled(path: Path, size: int) -> Sqlite:
    """In bulk, with short entries: a million appends would take minutes."""
    level, width = [merkle.leaf_hash(n.to_bytes(8)) for n in range(size)], 1
    with (database := Sqlite(path)).begin() as link:
        schema.create(link.connection)
        rows = [(n, "filler", "2026-01-01", f"call-{n}", "{}") for n in range(size)]
        link.send(Statement("INSERT INTO log VALUES (?, ?, ?, ?, ?)", rows))
        while level:
            places = (log.position((n * width, (n + 1) * width)) for n in range(len(level)))
            nodes = [*zip(places, level, strict=True)]
            link.send(Statement("INSERT INTO log_nodes VALUES (?, ?)", nodes))
            level, width = [*map(merkle.node_hash, level[::2], level[1::2])], 2 * width
    return database


def growth(folder: Path) -> None:

    sizes = 1_000, 1_000_000
    small, large = (filled(folder / f"{size}.db", size) for size in sizes)

    proofs = {"inclusion": merkle.inclusion_ranges, "consistency": merkle.consistency_ranges}

    def prove(
        ranges: Callable[[int, int], list[merkle.Range]], link: Link, size: int, at: int
    ) -> None:
        log.hashes(link.rows, ranges(at, size))

    with small.begin() as first, large.begin() as second:
        for name, ranges in proofs.items():
            pairs = [
                [
                    microseconds(partial(prove, ranges, link, size, 1 + n * size // ROUNDS))
                    for link, size in zip((first, second), sizes, strict=True)
                ]
                for n in range(ROUNDS)
            ]
            few, many = map(statistics.median, zip(*pairs, strict=True))
            print(
                f"{name}: {few:.0f} at 1,000 entries, {many:.0f} at 1,000,000 ({many / few:.1f}x)"
            )


if __name__ == "__main__":
    print("Microseconds, with every cache emptied before a verification.")
    with tempfile.TemporaryDirectory() as scratch:
        receipts(Path(scratch))
        growth(Path(scratch))

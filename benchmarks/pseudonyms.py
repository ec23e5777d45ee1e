"""Pseudonymising beside copying the rows, and its memory. Run: python -m benchmarks.pseudonyms

Both sides read a file and write to the same sealed spool, with the same reader and writer. The
time of pseudonymising includes making the table. Each figure is the least of three, in CPU time.
The floor is the copy and one HMAC for each distinct value, with nothing else.
"""

import csv
import io
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

from strongroom._datasets.pseudonyms import columns, hidden_files, tokens
from strongroom._datasets.pseudonyms.keys import Key
from strongroom._datasets.pseudonyms.spool import Spool, SpooledFile
from strongroom_proto import pseudonyms

MANY = 10_000_000
KEY = Key.generate()
CASES = {  # how many rows and parties there are, and what is hidden
    "3 columns, 20,000 parties": (1_000_000, 20_000, "payer=account,payee=account,name"),
    "1 column, all distinct": (300_000, 0, "name"),
    "3 columns, all distinct": (300_000, 0, "payer=account,payee=account,name"),
}


def write_ledger(path: Path, rows: int, parties: int) -> None:
    chance = random.Random(0)  # noqa: S311 - sample data
    with path.open("w") as file:
        file.write("id,booked,payer,payee,name,amount,currency,memo\n")
        for row in range(rows):
            payer, payee = chance.sample(range(parties), 2) if parties else (row, rows + row)
            file.write(
                f"{row},2026-03-{row % 28 + 1:02},DE{payer:020},DE{payee:020},Ann Lee-{payer},"
                f"{chance.random() * 900:.2f},EUR,invoice for March\n"
            )


def copy_csv(path: Path, out: SpooledFile) -> None:
    with path.open(encoding="utf-8-sig") as file:
        reader = csv.reader(file, skipinitialspace=True, strict=True)
        while rows := [*islice(reader, 1024)]:
            csv.writer(text := io.StringIO(newline=""), lineterminator="\n").writerows(rows)
            out.write(text.getvalue().encode())


def copy_parquet(path: Path, out: SpooledFile) -> None:
    import pyarrow.parquet as pq

    with path.open("rb") as file:
        reader = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        with pq.ParquetWriter(out, reader.schema_arrow) as writer:
            for batch in reader.iter_batches(1 << 17):
                writer.write_batch(batch)


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def take_hmacs(count: int) -> None:
    begin, value = KEY.mac_of_kind("account").copy, bytes(22)
    for _ in range(count):
        mac = begin()
        mac.update(value)
        mac.finalize()


def compare(
    path: Path, copy: Callable[[Path, SpooledFile], None], chosen: str, distinct: int
) -> str:
    def copying() -> None:
        with tempfile.TemporaryFile() as file:
            copy(path, SpooledFile(Spool(file)))

    def pseudonymising() -> None:
        with hidden_files.hide({path.name: path}, columns.parse([chosen], []), KEY):
            pass

    works = copying, pseudonymising, lambda: take_hmacs(distinct)
    theirs, ours, hmacs = map(min, zip(*([*map(seconds, works)] for _ in range(3)), strict=True))
    return f"{ours:6.2f} s,{ours / theirs:5.1f}x, floor{1 + hmacs / theirs:4.1f}x"


def speed(folder: Path) -> None:
    import pyarrow.csv
    import pyarrow.parquet as pq

    text, packed = folder / "ledger.csv", folder / "ledger.parquet"
    print(f"{'Hidden, of 8 columns':30}{'Rows':>10}{'CSV':>27}{'Parquet':>29}")
    for name, (rows, parties, chosen) in CASES.items():
        write_ledger(text, rows, parties)
        pq.write_table(pyarrow.csv.read_csv(text), packed)
        distinct = 2 * parties or rows * len(chosen.split(","))
        copies = (text, copy_csv), (packed, copy_parquet)
        ratios = [compare(path, copy, chosen, distinct) for path, copy in copies]
        print(f"{name:30}{rows:10,}{'  '.join(ratios)}", flush=True)


def memory(folder: Path) -> None:
    with (path := folder / "many.csv").open("w") as file:
        file.write("name\n")
        file.writelines(f"Customer number-{row:08}\n" for row in range(MANY))
    start = time.perf_counter()
    with hidden_files.hide({path.name: path}, columns.parse(["name"], []), KEY) as hidden:
        took, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(f"{MANY:,} distinct values: {took:.0f} s, and {peak >> 10} MiB resident at the peak.")
        table, sizes = hidden.table.open(), []

        def read(offset: int, size: int) -> bytes:
            table.seek(offset)
            sizes.append(size)
            return table.read(size)

        names = [f"Customer number-{row:08}" for row in range(0, MANY, MANY // 5)]
        wanted = {f"name_{body}" for body in tokens.bodies_of(KEY, "name", names)}
        found = pseudonyms.look_up([pseudonyms.Table(hidden.table.tell(), read)], wanted)
        print(
            f"Finding {len(found)} of {len(wanted)} tokens in its table of "
            f"{hidden.table.tell() >> 20} MiB: {len(sizes)} reads, of {sum(sizes) >> 10} KiB."
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for part in (memory, speed):
            if part.__name__ in (sys.argv[1:] or [part.__name__]):
                part(Path(scratch))

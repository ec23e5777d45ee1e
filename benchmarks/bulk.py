"""A gibibyte in and out, and five million rows. Run: make bench"""

import csv
import inspect
import os
import random
import subprocess
import sys
from collections.abc import Iterable
from functools import partial

from benchmarks.baselines import MIB, Bare, bench, in_turns, medians, report, timed
from strongroom_proto.v1.dataset_pb2 import GetDatasetRequest
from tests.shared import program
from tests.site import Site, unique

SIZE, ROWS = 1024, 5_000_000  # the first in MiB
READ = """
    size = 0
    with ctx.open("data", "rb") as file:
        while piece := file.read(1 << 20):
            size += len(piece)
    return size
"""


def large(lines: Iterable[str]) -> int:
    return sum(float(row["value"]) > 500 for row in csv.DictReader(lines))


def transfers(site: Site, bare: Bare) -> None:
    with (path := site.folder / "random").open("wb") as file:
        file.writelines(os.urandom(MIB) for _ in range(SIZE))
    site.cli("dataset", "create", "big")
    with site.connect() as broker:
        recipient = broker.datasets.GetDataset(GetDatasetRequest(name="big")).dataset.recipient

    def age() -> list[float]:
        """Its files are kept, as the broker's are, but it never waits for the disk."""
        argv = [program("age"), "-r", recipient, "-o", site.folder / unique("sealed"), path]
        took = timed(partial(subprocess.run, argv, check=True))
        os.sync()
        return took

    os.sync()
    add = partial(timed, partial(site.cli, "dataset", "add", "big", path))
    ours, theirs = medians(in_turns(3, {"add": add, "age": age}))
    basis = f"{ours:.2f} s; {theirs:.2f}"
    report("dataset add, in speed over age -r", theirs / ours, 0.4, basis, at_most=False)

    def read() -> None:
        if site.run(READ, "big").result != SIZE * MIB:
            raise ValueError("the agent read too little")

    site.grant("big", site.scripted())
    read()
    work = {"read": partial(timed, read), "stream": partial(timed, partial(bare.stream, SIZE))}
    ours, theirs = medians(in_turns(5, work))
    basis = f"{SIZE * MIB / ours / 1e6:.0f} MB/s; {SIZE * MIB / theirs / 1e6:.0f}"
    report("Store to agent, over a bare stream", theirs / ours, 0.4, basis, at_most=False)


def rows(site: Site, _: Bare) -> None:
    chance = random.Random(1)  # noqa: S311
    lines = (
        f"{n},{chance.randrange(20_000)},{chance.randrange(20_000)},{chance.random() * 1000:.2f}\n"
        for n in range(ROWS)
    )
    (path := site.folder / "ledger.csv").write_text("id,source,target,value\n" + "".join(lines))
    data = site.granted(path.read_bytes())
    code = f"import csv\nfrom collections.abc import Iterable\n{inspect.getsource(large)}"
    site.agent(f"{code}def main(ctx): return large(ctx.open('data'))", name="large")
    site.cli("grant", data, "--agent", "large")
    counts = set()

    def outside() -> None:
        with path.open() as file:
            counts.add(large(file))

    inside = partial(timed, lambda: counts.add(site.run("", data, "large").result))
    ours, theirs = medians(in_turns(7, {"inside": inside, "outside": partial(timed, outside)}))
    if len(counts) != 1:
        raise ValueError("the two disagree")
    report(
        "CSV agent, over the function outside",
        ours / theirs,
        1.2,
        f"{ours:.2f} s; {theirs:.2f}",
        at_most=True,
    )


if __name__ == "__main__":
    with bench() as (site, bare):
        for measure in (transfers, rows):
            if measure.__name__ in sys.argv or not sys.argv[1:]:
                measure(site, bare)

"""A folder of 100,000 small files against one of 10,000. Run: make bench

Other counts can be given: python -m benchmarks.many_files 3000 30000
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from benchmarks.baselines import bench, report, timed
from strongroom_proto.v1.dataset_pb2 import KEY_TYPE_X25519, CreateDatasetRequest
from strongroom_wire.age.keys import Identity
from tests.site import Site, unique, write_files

IN_A_PARTITION, ROW = 100, b"ACC-1001,ACC-1002,500\n"
READ = "def main(ctx): return sum(len(ctx.open(f, 'rb').read()) for f in ctx.files('data'))"


def path_of(number: int) -> str:
    return f"day={number // IN_A_PARTITION:04}/part-{number % IN_A_PARTITION:03}.csv"


@contextmanager
def waits_of_another(site: Site) -> Iterator[list[float]]:
    """How long a small change takes meanwhile, five times a second. It needs the serial step."""
    waits, done = list[float](), threading.Event()

    def keep_changing() -> None:
        with site.connect() as broker:
            while not done.wait(0.2):
                request = CreateDatasetRequest(
                    name=unique(f"n{len(waits)}"), key_type=KEY_TYPE_X25519
                )
                waits.extend(timed(partial(broker.datasets.CreateDataset, request)))

    (thread := threading.Thread(target=keep_changing)).start()
    try:
        yield waits
    finally:
        done.set()
        thread.join()


def lay_out(site: Site, count: int) -> None:
    """The append restates one partition in half as many files."""
    name = f"many-{count}"
    for folder, files in ((name, count), (f"{name}-restated", IN_A_PARTITION // 2)):
        write_files(site.folder / folder, {path_of(number): ROW for number in range(files)})
    site.cli("dataset", "create", name)
    site.cli("grant", name, "--agent", "reader")
    site.cli("grant", name, "--get", "uploads")
    os.sync()


def steps(site: Site, count: int) -> dict[str, Callable[[], object]]:
    name, left = f"many-{count}", count - IN_A_PARTITION // 2
    whole, restated, copy = (site.folder / f"{name}{end}" for end in ("", "-restated", "-copy"))

    def require_all(found: int) -> None:
        if found != left:
            raise ValueError(f"there are {found} files, and not {left}")

    def download() -> None:
        site.cli("dataset", "get", name, copy)
        require_all(sum(len(files) for _, _, files in os.walk(copy)))

    replacing = "--append", "--replace", "day=0000"
    return {
        "upload": lambda: site.cli("dataset", "add", name, whole),
        "append": lambda: site.cli("dataset", "add", name, restated, *replacing),
        "list": lambda: require_all(len(site.json("dataset", "files", name)["files"])),
        "run": lambda: require_all(site.run("", name, "reader").result // len(ROW)),
        "download": download,
        "backup": lambda: site.cli("backup", f"{name}.age"),
        "destroy": lambda: site.cli("dataset", "destroy", name, "--yes"),
    }


def time_step(site: Site, count: int, step: str) -> float:
    with waits_of_another(site) as waits:
        (took,) = timed(steps(site, count)[step])
    longest = max(waits, default=0)
    print(f"{count:,} files, {step}: {took:.2f} s. Longest wait: {longest:.2f} s", flush=True)
    return took


def measure(site: Site, count: int) -> dict[str, float]:
    lay_out(site, count)
    took = {step: time_step(site, count, step) for step in steps(site, count)}
    return took | {"all": sum(took.values())}


if __name__ == "__main__":
    counts = [*map(int, sys.argv[1:])] or [10_000, 100_000]
    with bench(backup_recipients=[Identity.generate().recipient().encode()]) as (site, _):
        site.agent(READ, name="reader", timeout=600)
        few, *more = (measure(site, count) for count in counts)
    for count, many in zip(counts[1:], more, strict=True):
        for step, seconds in many.items():
            what, basis = (
                f"{step}, {count:,} files over {counts[0]:,}",
                f"{seconds:.1f} s; {few[step]:.1f}",
            )
            report(what, seconds / few[step], count / counts[0], basis, at_most=True)

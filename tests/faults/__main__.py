"""Kills, cuts and fills under load, and judges what is left. See docs/reference/measurements.md."""

import argparse
import os
import random
import sys
import tempfile
from pathlib import Path

from tests.faults import disks

# Each trial's share of the faults. A cluster has more kinds, and a sealed broker's take longer.
SHARES = {"embedded": 2, "cluster": 4, "sealed": 1, "sealed-cluster": 2}

parser = argparse.ArgumentParser("python -m tests.faults", description=__doc__)
parser.add_argument("--faults", type=int, default=0, help="In all. [one brief one of each kind]")
parser.add_argument("--seed", type=int, default=random.randrange(10**6))
parser.add_argument("--store", choices=SHARES, help="[each in turn]")
parser.add_argument(
    "--only", nargs="+", default=[""], metavar="TEXT", help="Faults that have one in their name."
)
parser.add_argument("--out", type=Path, help="For histories and output. [a new temporary folder]")


def main(options):
    no_disks = disks.isolate()  # before anything starts a thread
    os.environ |= {"GRPC_VERBOSITY": "NONE", "GRPC_ENABLE_FORK_SUPPORT": "0"}
    os.environ.pop("STRONGROOM_PROFILE", None)
    from tests.faults import report, trial

    sys.stdout.reconfigure(line_buffering=True)
    out = (options.out or Path(tempfile.mkdtemp(prefix="faults-"))).absolute()
    out.mkdir(exist_ok=True)
    out.chmod(0o755)  # PostgreSQL may run as another user
    print(f"Seed {options.seed}. Evidence goes to {out}. Enclaves are simulated.")
    if no_disks:
        print(f"No disk will be filled: {no_disks}.")
    whole = sum(SHARES.values())
    shares = {store: -(-options.faults * share // whole) for store, share in SHARES.items()}
    held = True
    for store, count in ({options.store: options.faults} if options.store else shares).items():
        print(f"\n{store.capitalize()}")
        (folder := out / store).mkdir()
        own = argparse.Namespace(**vars(options) | {"faults": count})
        history = trial.conduct(folder, store, not no_disks, own, report.progress)
        history.save(folder / "history.json")
        held &= report.show(history)
    return not held


sys.exit(main(parser.parse_args()))

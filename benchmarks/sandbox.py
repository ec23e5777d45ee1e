"""What the sandbox costs, inside a warm enclave. Run: make bench

Each pair of figures is taken in turns within one session, so that both share the machine's noise.
"""

import statistics
import subprocess
import sys
from functools import partial

from benchmarks.baselines import bench, in_turns, medians, report, timed
from strongroom import Client
from tests import sandboxes
from tests.site import project

AGENT = '''
import time

FRAME = """
import numpy as np, pandas as pd
random = np.random.default_rng(0)
frame = pd.DataFrame({"key": random.integers(0, 10_000, 10**6), "value": random.random(10**6)})
frame["name"] = "account " + frame.key.astype(str)
"""
kept, outside = [], {}

def took(work):
    start = time.perf_counter()
    done = work()
    seconds = time.perf_counter() - start
    assert not getattr(done, "error", None), done.error
    return seconds

def main(ctx):
    what, code = ctx.task
    if what == "fresh":
        start = time.perf_counter()
        with ctx.sandbox(seconds=120) as box:
            assert not box.run(code).error
            return [time.perf_counter() - start]
    if not kept:
        kept.append(ctx.sandbox(seconds=120))
        took(lambda: kept[0].run(FRAME))
        exec(FRAME, outside)
    if what == "outside":
        return [took(lambda: exec(code, outside)) for _ in range(3)]
    return [took(lambda: kept[0].run(code)) for _ in range(3 if "frame" in code else 200)]
'''
LOOP = "sum(abs(n * 2 - 1) for n in range(10_000))"
CHART = "import matplotlib.pyplot as plt; plt.bar([1, 2], [3, 4]); plt.savefig('chart.png')"


def main() -> None:
    with bench(pool_ceiling=0) as (site, _), Client(home=site.home) as client:
        sandboxes.lend(site)
        folder = project(site.folder / "agent", AGENT, "boxed", None, ["pandas"], sandbox=True)
        site.cli("agent", "add", folder)
        site.grant("", "boxed")
        cold = [timed(lambda: client.run("boxed", task=["fresh", "pass"]))[0] for _ in range(3)]
        print(f"A cold run, which loads the interpreter: {min(cold[1:]):.2f} s")

        with client.session("boxed") as session:

            def inside(what: str, code: str) -> list[float]:
                return list(session.call([what, code]).result)

            # Without `site`, as a machine's .pth files would slow the baseline.
            bare = [sys.executable, "-S", "-c", "pass"]
            work = {
                "fresh": lambda: inside("fresh", "pass"),
                "native": lambda: timed(lambda: subprocess.run(bare, check=True)),
            }
            fresh, native = medians(in_turns(21, work))
            basis = f"{fresh * 1e3:.1f} ms; python -S -c pass {native * 1e3:.1f} ms"
            report("A fresh sandbox, in native starts", fresh / native, 8, basis, at_most=True)
            for name, code in {"pandas": "import pandas", "a chart": CHART}.items():
                print(f"A fresh sandbox with {name}: {inside('fresh', code)[0]:.2f} s")

            later = statistics.median(inside("kept", "pass"))
            report("A later run, in ms", later * 1e3, 5, "The median of 200", at_most=True)
            work = {what: partial(inside, what, LOOP) for what in ("kept", "outside")}
            boxed, outside = medians(in_turns(1, work))
            print(
                f"A loop in plain Python: {boxed * 1e3:.1f} ms; in the agent {outside * 1e3:.1f} ms"
            )
            for column in ("key", "name"):
                code = f"frame.groupby('{column}').value.agg(['sum', 'mean', 'count'])"
                work = {what: partial(inside, what, code) for what in ("kept", "outside")}
                boxed, outside = medians(in_turns(5, work))
                basis = f"{boxed * 1e3:.0f} ms; in the agent {outside * 1e3:.0f} ms"
                report(
                    f"A million rows grouped by {column}", boxed / outside, 4, basis, at_most=True
                )


if __name__ == "__main__":
    main()

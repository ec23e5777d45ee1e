"""What importing the SDK costs, in a new process each time. Run: make bench"""

import statistics
import subprocess
import sys

ROUNDS = 9
STATEMENTS = "import strongroom", "from strongroom import Client", "from strongroom import verify"
PROBE = """
import sys, time
before, start = len(sys.modules), time.perf_counter()
{}
print((time.perf_counter() - start) * 1000, len(sys.modules) - before)
"""


def main() -> None:
    for statement in STATEMENTS:
        argv = [sys.executable, "-c", PROBE.format(statement)]
        rounds = [subprocess.check_output(argv, text=True).split() for _ in range(ROUNDS)]
        median = statistics.median(float(milliseconds) for milliseconds, _ in rounds)
        print(f"{statement:32}{median:6.1f} ms {rounds[0][1]:>4} modules", flush=True)


if __name__ == "__main__":
    main()

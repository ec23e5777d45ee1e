"""What the faults hit, and how much evidence the invariants were judged on."""

import statistics
from collections import Counter
from datetime import UTC, datetime

from tests.faults import invariants


def progress(fault):
    lasted, took = fault["ended"] - fault["began"], fault["recovered"] - fault["ended"]
    outcome = f"for {lasted:.1f} s, well {took:.1f} s later" if fault["hit"] else "hit nothing"
    began = datetime.fromtimestamp(fault["began"], UTC)  # as the times in the logs are
    print(f"{began:%T} {fault['name']}: {outcome}")


def evidence(history):
    """An invariant says nothing of a history in which its kind of evidence is missing."""
    tags, states = history.tags(), Counter(it["state"] for it in history.runs.values())
    succeeded = {tags[run] for run, it in history.runs.items() if it["state"] == "SUCCEEDED"}
    called = {it["proof"].partition(".")[0] for it in history.calls}
    replies = Counter(it["tag"] for it in history.answers if "result" in it or "message" in it)
    return {
        "runs": len(history.runs),
        "runs that succeeded": states["SUCCEEDED"],
        "runs that failed": states["FAILED"],
        "runs that did not succeed, after an outside call": len(called - succeeded),
        "calls in sessions": sum("session" in it for it in history.logged("run.created")),
        "idempotency keys that were answered again": sum(it > 1 for it in replies.values()),
        "runs refused by a budget": states["REFUSED"],
        "calls refused by a budget": len(history.logged("gateway.denied")),
        "calls that reached the outside server": len(history.calls),
        "enclaves seen with their data in /proc": len(history.sightings),
        "keys released to clients": len(history.keys),
        "acknowledged uploads": sum("version" in it for it in history.uploads),
        "acknowledged outputs": len({it["output"] for it in history.answers if "output" in it}),
        "checkpoints kept": len({*history.checkpoints}),
        "receipts kept": len(history.receipts),
        "log entries": len(history.logged()),
    }


def show(history):
    """Gives whether every invariant held."""
    print(f"\n{'':37}Hits  Missed  In flight  Failed  Median and longest recovery")
    spans = _spans(history)
    for name in sorted({it["name"] for it in history.faults}):
        tried = [it for it in history.faults if it["name"] == name]
        hits = [it for it in tried if it["hit"]]
        flying = sum(start <= it["began"] <= end + 0.05 for it in hits for start, end, _ in spans)
        failed = sum(
            bad and start <= it["recovered"] and it["began"] <= end + 0.05
            for it in hits
            for start, end, bad in spans
        )
        took = [it["recovered"] - it["ended"] for it in hits] or [0]
        times = f"{statistics.median(took):.1f} s, {max(took):.1f} s"
        print(f"{name:37}{len(hits):4}{len(tried) - len(hits):8}{flying:11}{failed:8}  {times}")
    print(f"\n{sum(it['hit'] for it in history.faults):7} faults that hit")
    for what, count in evidence(history).items():
        print(f"{count:7} {what}")
    print(f"Clients' errors: {dict(Counter(it['code'] for it in history.errors).most_common())}\n")
    broken = invariants.breaches(history)
    for check in invariants.ALL:
        if check is invariants.no_fork_recorded and not history.forks:
            continue  # it has no stewards
        name = check.__name__
        print(f"BROKEN {name}, {len(broken[name])} times" if name in broken else f"held   {name}")
        for it in broken.get(name, [])[:10]:
            print(f"         {it}")
    return not broken


def _spans(history):
    """When each run began and ended, and whether it failed."""
    times = {}
    for it in history.logged("run.created", "run.succeeded", "run.failed", "run.refused"):
        times.setdefault(it["run"], []).append(datetime.fromisoformat(it["time"]).timestamp())
    failed = {run for run, it in history.runs.items() if it["state"] == "FAILED"}
    return [(it[0], it[-1], run in failed) for run, it in times.items()]

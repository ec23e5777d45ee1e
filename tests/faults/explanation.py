"""Why a trial failed, in a few pages. The folder that has all its evidence may not be kept."""

import json
import re
from collections import Counter

from tests.faults import invariants
from tests.faults.history import History

MOST = 60_000  # characters in all
_LINE = 300
_PROGRESS = re.compile(r"\d\d:\d\d:\d\d ")
_EXCEPTION = re.compile(r"Traceback|^  Raised ")
_RUN = re.compile(r"\brun[-_]\w+")


def explain(folder, stdout, stderr):
    """`folder` is the trial's own. It has no history if the trial crashed or hung."""
    faults = [*filter(_PROGRESS.match, stdout.splitlines())]
    parts, runs = {"The trial's own errors": stderr.splitlines()[-40:]}, []
    if (path := folder / "history.json").exists():
        history = History.load(path)
        for name, objections in invariants.breaches(history).items():
            shown = [objection.partition("\n")[0] for objection in objections[:5]]
            parts[f"BROKEN {name}, {len(objections)} times"] = shown
            runs += [run for run in _RUN.findall("\n".join(shown)) if run in history.runs]
        for run in (runs := [*dict.fromkeys(runs)][:3]):
            entries = [entry for entry in history.logged() if entry.get("run") == run]
            parts[f"The log's entries for {run}"] = [*map(_summary, entries[-12:])]
        parts["Mishaps, in full"] = "\n".join(history.mishaps).splitlines()[:40]
        errors = Counter(f"{error['code']}: {error['message']}" for error in history.errors[-50:])
        parts["Clients' last errors"] = [f"{n} of {error}" for error, n in errors.most_common(8)]
    parts["The last faults"] = faults[-12:]
    text = "".join(_section(title, lines) for title, lines in parts.items())[: MOST // 2]
    logs = sorted(folder.glob("*.log"))
    for log in logs:
        lines = log.read_text(errors="replace").splitlines()
        text += _excerpt(log.name, lines, runs, MOST // 2 // len(logs))
    return text


def _summary(entry):
    rest = {name: entry[name] for name in sorted(entry.keys() - {"time", "kind", "run"})}
    return f"{entry['time']} {entry['kind']} {json.dumps(rest)}"


def _excerpt(name, lines, runs, room):
    """The trial goes on after most breaches, so the end of a log is not enough."""
    first = next((number for number, line in enumerate(lines) if _EXCEPTION.search(line)), None)
    raised = [] if first is None else lines[max(first - 3, 0) : first + 45]
    about = [line for line in lines if any(run in line for run in runs)]
    text = _section(f"{name}, at its first exception", raised)[: room // 2]
    text += _section(f"{name}, about those runs", about[-8:])[: room // 6]
    last = lines[-20:]
    while len(text + (end := _section(f"{name}, at its end", last))) > room:
        del last[0]
    return text + end


def _section(title, lines):
    return "".join([f"\n{title}:", *(f"\n  {line[:_LINE]}" for line in lines), "\n"]) * bool(lines)

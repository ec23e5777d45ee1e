"""What a run's relatives let out: the earlier calls of its session, and the agents that it called.

Each of those has a receipt of its own. The broker logs their sum in this run's entries, so that
its receipt shows them at a fixed size. A replay of the log adds them up again.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

EARLIER, CHILDREN = "earlier", "children"  # the fields, in a run's first entry and in its last
LATEST = 10


@dataclass(frozen=True)
class Activity:
    runs: int = 0  # that were given their task
    latest: tuple[str, ...] = ()  # the ids of the last few of them
    sent: Mapping[str, int] = field(default_factory=dict)  # outside calls, by destination's URL
    shown: int = 0  # requests that an approver saw

    @classmethod
    def read(cls, logged: Mapping[str, Any]) -> "Activity":
        """Raises ValueError, TypeError or LookupError."""
        runs, latest, sent, shown = (logged[name] for name in ("runs", "latest", "sent", "shown"))
        counts, ids = {*map(type, (runs, shown, *dict(sent).values()))}, {*map(type, latest)}
        if counts != {int} or ids - {str}:
            raise ValueError("a sum of other runs' calls is malformed")
        return cls(runs, tuple(latest), dict(sent), shown)

    def for_the_log(self) -> dict[str, Any]:
        return vars(self) | {"latest": list(self.latest), "sent": dict(self.sent)}

    def __add__(self, later: "Activity") -> "Activity":
        latest = (*self.latest, *later.latest)[-LATEST:]
        added = {url: self.sent.get(url, 0) + calls for url, calls in later.sent.items()}
        sent = {**self.sent, **added}
        return Activity(self.runs + later.runs, latest, sent, self.shown + later.shown)

    @classmethod
    def of_one_run(cls, run_id: str, entries: Sequence[Mapping[str, Any]]) -> "Activity":
        ids = tuple(run_id for entry in entries if entry["kind"] == "run.released")
        sent = Counter(entry["url"] for entry in entries if entry["kind"] == "gateway.permitted")
        shown = {entry["approval"] for entry in entries if entry["kind"] == "approval.shown"}
        return cls(len(ids), ids, sent, len(shown))

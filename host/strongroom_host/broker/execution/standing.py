"""How far a broker relies on a worker, from what that worker has done and not what it claims.

An agent can make its own enclave fail, and its author could so have good workers benched. So a
failure is a worker's own only if no agent's code had yet been loaded. A run that is lost later
could be either's doing: it steers only that caller's runs away, unless several callers suffer.
Nothing is counted where the broker saw itself fail: see `Place.excused`.
"""

import time
from collections import Counter
from dataclasses import dataclass, field

FIRST_CREDIT = 16

_IN_A_ROW, _CALLERS = 3, 2
_FIRST_BENCH, _LONGEST_BENCH, _SHUN_SECONDS = 10, 600, 30


@dataclass
class Standing:
    credit: int = FIRST_CREDIT  # the most slots that it is believed to have
    failures: int = 0  # of launches, since one succeeded
    _bench: float = 0  # doubles each time, until it delivers
    _benched_until: float = 0
    _losses: Counter[str] = field(default_factory=Counter)  # in a row, by caller
    _shunned_until: dict[str, float] = field(default_factory=dict)

    @property
    def benched(self) -> bool:
        return time.monotonic() < self._benched_until

    @property
    def proven(self) -> bool:
        return self.credit > FIRST_CREDIT

    def is_shunned_by(self, caller_id: str) -> bool:
        return time.monotonic() < self._shunned_until.get(caller_id, 0)

    def launched(self) -> None:
        self.failures = 0

    def failed(self) -> None:
        """Before any of the agent's code was loaded."""
        self.failures += 1
        if self.failures >= _IN_A_ROW:
            self.bench()

    def delivered(self, caller_id: str) -> None:
        """Its enclave said how a run ended, which the worker cannot forge."""
        self.credit, self._bench = self.credit + 1, 0
        self._losses.pop(caller_id, None)
        self._shunned_until.pop(caller_id, None)

    def lost(self, caller_id: str) -> None:
        self._losses[caller_id] += 1
        if (losses := self._losses[caller_id]) >= _IN_A_ROW:
            seconds = min(_SHUN_SECONDS * (losses - _IN_A_ROW + 1), _LONGEST_BENCH)
            self._shunned_until[caller_id] = time.monotonic() + seconds
            if sum(map(self.is_shunned_by, self._shunned_until)) >= _CALLERS:
                self.bench()

    def bench(self) -> None:
        if not self.benched:
            self._bench = min(self._bench * 2 or _FIRST_BENCH, _LONGEST_BENCH)
            self._benched_until, self.credit = time.monotonic() + self._bench, FIRST_CREDIT

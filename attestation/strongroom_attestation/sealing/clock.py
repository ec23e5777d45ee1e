"""A sealed broker's time. Its host sets the enclave's own clock, so it goes by its stewards'."""

from datetime import datetime, timedelta

# How far the host's clock is believed, between two words from the stewards. It is less than the
# minute that `rounds` allows, so a host that jumps its clock cannot put the log out of their reach.
MOST_DRIFT = timedelta(seconds=30)


class Clock:
    """`ticks` are seconds of the host's monotonic clock, and may be anything."""

    def __init__(self, threshold: int, last_logged: datetime) -> None:
        self._threshold, self._now = threshold, last_logged
        self._said: dict[str, datetime] = {}
        self._agreed: tuple[datetime, float] | None = None

    def hear(self, steward: str, time: datetime, ticks: float) -> None:
        """It goes by the latest time that a whole quorum has reached, so no few can advance it."""
        self._said[steward] = time
        if len(self._said) >= self._threshold:
            reached = sorted(self._said.values())[-self._threshold]
            if not self._agreed or reached > self._agreed[0]:
                self._agreed = reached, ticks

    def not_before(self, last_logged: datetime) -> None:
        self._now = max(self._now, last_logged)

    def now(self, ticks: float) -> datetime:
        """It never goes back."""
        if self._agreed:
            time, since = self._agreed
            elapsed = min(max(ticks - since, 0), MOST_DRIFT.total_seconds())
            self._now = max(self._now, time + timedelta(seconds=elapsed))
        return self._now

"""Counts by the hour, as the stacked bars of a chart."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from strongroom_proto.v1.log_pb2 import CountLogEntriesResponse


@dataclass(frozen=True)
class Period:
    label: str
    step: timedelta
    bars: int
    ticks: str  # the format of a bar's time
    from_midnight: bool = False  # and not up to the present

    def starts(self, now: datetime) -> list[datetime]:
        if self.from_midnight:
            now = now.astimezone(UTC).replace(hour=23)
        last = now - (now - datetime.fromtimestamp(0, UTC)) % self.step
        return [last - self.step * back for back in reversed(range(self.bars))]


PERIODS = {
    "today": Period("Today", timedelta(hours=1), 24, "%H:%M", from_midnight=True),
    "day": Period("24 hours", timedelta(hours=1), 24, "%H:%M"),
    "week": Period("7 days", timedelta(hours=6), 28, "%a %Hh"),
    "month": Period("30 days", timedelta(days=1), 30, "%d %b"),
}


@dataclass(frozen=True)
class Chart:
    bars: list[tuple[str, Counter[str]]]  # a time, and the count of each series
    totals: dict[str, int]
    top: int  # of the scale


def chart(
    counts: Iterable[CountLogEntriesResponse.Count],
    series: Mapping[str, str],
    period: Period,
    now: datetime,
) -> Chart:
    """`series` names the series of each kind of entry. Cancellations have one of their own."""
    starts = period.starts(now)
    bars = [Counter[str]() for _ in starts]
    for count in counts:
        if name := series.get(count.kind):
            bar = bars[(count.hour.ToDatetime(UTC) - starts[0]) // period.step]
            bar.update({name: count.entries - count.cancelled, "cancelled": count.cancelled})
    most = max(bar.total() for bar in bars)
    tops = (step * 10**power for power in range(20) for step in (2, 4, 6, 8, 10))
    return Chart(
        [(f"{time:{period.ticks}}", bar) for time, bar in zip(starts, bars, strict=True)],
        {name: sum(bar[name] for bar in bars) for name in (*series.values(), "cancelled")},
        next(top for top in tops if top >= most),
    )

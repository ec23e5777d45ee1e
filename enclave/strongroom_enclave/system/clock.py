"""Python's wall clock, tied to the broker's time.

The host controls the enclave's own clock. So that clock only measures how long ago the broker last
gave the time, and only up to a limit. The host can stop the wall clock, or move it forward by at
most that limit. It cannot move it back.
"""

import datetime
import os
import time
from collections.abc import Callable
from typing import Any

from strongroom_enclave.index import Index
from strongroom_enclave.system.files import TMP
from strongroom_enclave.system.replacing import replace, replace_methods

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


class Clock:
    """Times are in nanoseconds since 1970."""

    def __init__(self, limit_seconds: float, host: Callable[[], int] = time.monotonic_ns) -> None:
        self._limit, self._host = int(limit_seconds * 1e9), host
        self._anchor = 0, 0  # the broker's time, and the host's monotonic clock at that moment
        self._shown = 0

    def start(self, brokers_time: str) -> None:
        """Resets the clock at the start of a task, discarding any drift that the host caused."""
        self.advance(brokers_time)
        self._shown = self._anchor[0]

    def advance(self, brokers_time: str) -> None:
        """Updates the time during a task, which may have been paused for longer than the limit."""
        since_epoch = datetime.datetime.fromisoformat(brokers_time) - _EPOCH
        self._anchor = since_epoch // datetime.timedelta(microseconds=1) * 1000, self._host()

    def nanoseconds(self) -> int:
        anchor, counted = self._anchor
        elapsed = min(max(self._host() - counted, 0), self._limit)
        self._shown = shown = max(self._shown, anchor + elapsed)
        return shown

    def seconds(self) -> float:
        return self.nanoseconds() / 1e9


def install(clock: Clock) -> None:
    system = dict(vars(time))

    def now_unless_given(name: str) -> Callable[..., Any]:
        return lambda seconds=None: system[name](clock.seconds() if seconds is None else seconds)

    def wall_or_other(name: str, wall: Callable[[], float]) -> Callable[[int], Any]:
        return lambda which: wall() if which == time.CLOCK_REALTIME else system[name](which)

    def now(cls: type[datetime.datetime], tz: datetime.tzinfo | None = None) -> datetime.datetime:
        return cls.fromtimestamp(clock.nanoseconds() // 1000 / 1e6, tz)

    replace(
        time,
        time=clock.seconds,
        time_ns=clock.nanoseconds,
        clock_gettime=wall_or_other("clock_gettime", clock.seconds),
        clock_gettime_ns=wall_or_other("clock_gettime_ns", clock.nanoseconds),
        **{name: now_unless_given(name) for name in ("ctime", "gmtime", "localtime")},
        asctime=lambda *when: system["asctime"](*when or [time.localtime()]),
        strftime=lambda form, *when: system["strftime"](form, *when or [time.localtime()]),
    )
    replace_methods(datetime.date, today=classmethod(lambda cls: cls.fromtimestamp(time.time())))
    replace_methods(
        datetime.datetime,
        now=classmethod(now),
        utcnow=classmethod(lambda cls: now(cls, datetime.UTC).replace(tzinfo=None)),
    )


def install_time_zones(index: Index) -> None:
    """Gives glibc a copy of each time zone file, which the host cannot hide. glibc would silently
    use UTC for a zone that it could not read.
    """
    system_putenv, folder = os.putenv, f"{TMP}/.zoneinfo"

    def putenv(name: Any, value: Any) -> None:
        zone = os.fsdecode(value).removeprefix(":") if os.fsdecode(name) == "TZ" else ""
        if (path := f"{index.root}/python/lib/tzdata/zoneinfo/{zone}") in index.files:
            os.makedirs(os.path.dirname(f"{folder}/{zone}"), exist_ok=True)
            with open(f"{folder}/{zone}", "wb") as copy:
                copy.write(index.read(path))
            system_putenv("TZDIR", folder)
        system_putenv(name, value)

    replace(os, putenv=putenv)
    if (zone := os.environ["TZ"]) != "UTC":
        for value in ("UTC0", zone):  # glibc reads a zone again only once the name has changed
            os.environ["TZ"] = value
            time.tzset()

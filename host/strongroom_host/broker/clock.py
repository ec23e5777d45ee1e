"""The time by which a broker decides: its machine's, or if it is sealed, its stewards'."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

_source: Callable[[], datetime] = partial(datetime.now, UTC)


def now() -> datetime:
    return _source()


def follow(source: Callable[[], datetime]) -> None:
    """For the rest of this process's life."""
    global _source
    _source = source

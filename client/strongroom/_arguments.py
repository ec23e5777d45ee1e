"""Reading values as people write them, for the commands and for the SDK."""

import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.text import parse_seconds

_T = TypeVar("_T")

INT32 = 2**31 - 1


def wrong_usage(message: str, hint: str = "") -> StrongroomError:
    return StrongroomError(Code.INVALID_ARGUMENT, message, hint)


def listed(given: str | int | Iterable[str | int] | None) -> list[str]:
    """Of an option that may be repeated, or given a list with commas."""
    if given is None:
        return []
    options = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return [value.strip() for option in options for value in str(option).split(",")]


def parsed(parse: Callable[[str], _T], text: str, option: str) -> _T:
    try:
        return parse(text)
    except (ValueError, OverflowError) as error:
        raise wrong_usage(f"{option} cannot be {quoted(text)}: {error}.") from None


def parse_moment(text: str) -> datetime:
    """A time from now (7d), or an ISO 8601 date or time, which is UTC unless it has a zone."""
    try:
        time = datetime.fromisoformat(text)
        return time if time.tzinfo else time.replace(tzinfo=UTC)
    except ValueError:
        pass
    try:
        if not text.strip().isdigit():  # 2027 could be a year or seconds
            return datetime.now(UTC) + timedelta(seconds=parse_seconds(text))
    except ValueError:
        pass
    raise ValueError("expected a duration like 7d, or a time like 2027-01-31 or 2027-01-31T17:00Z")


def period(since: str, until: str) -> tuple[datetime, datetime]:
    """Whole seconds, and never past the present. The end is not part of it."""
    now = datetime.now(UTC)

    def past(text: str) -> datetime:
        time = parse_moment(text.removesuffix("ago").strip())
        is_date = re.match(r"\s*\d{4}-?\d\d-?\d\d", text)
        return (time if is_date else now - (time - now)).astimezone(UTC)

    start = parsed(past, since, "--from") if since else datetime.fromtimestamp(0, UTC)
    end = soon = now + timedelta(seconds=1)
    if until:
        end = min(parsed(past, until, "--to"), soon)
        end += timedelta(days=bool(re.fullmatch(r"\d{4}-?\d\d-?\d\d", until)))
    if (end := min(end, soon).replace(microsecond=0)) <= (start := start.replace(microsecond=0)):
        raise wrong_usage("--from must be earlier than --to, and in the past.")
    return start, end

"""Times and periods as people type them."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer
from google.protobuf.timestamp_pb2 import Timestamp

from strongroom_cli.arguments.options import parsed, wrong_usage
from strongroom_proto.text import parse_seconds

Since = Annotated[str, typer.Option("--from", metavar="TIME", help="Like 2027-01-01, or 7d ago.")]

Until = Annotated[str, typer.Option("--to", metavar="TIME", help="Up to then. A date is included.")]


def parse_time(text: str) -> Timestamp:
    return Timestamp(seconds=int(parse_moment(text).timestamp()))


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
        raise wrong_usage("--from is not before --to and the present.")
    return start, end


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

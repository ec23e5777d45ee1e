"""Times and periods as people type them."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer
from google.protobuf.timestamp_pb2 import Timestamp

from strongroom._arguments import parse_moment
from strongroom_cli.arguments.options import parsed, wrong_usage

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

"""Times and periods as people type them."""

from typing import Annotated

import typer
from google.protobuf.timestamp_pb2 import Timestamp

from strongroom._arguments import parse_moment
from strongroom._arguments import period as period

Since = Annotated[str, typer.Option("--from", metavar="TIME", help="Like 2027-01-01, or 7d ago.")]

Until = Annotated[str, typer.Option("--to", metavar="TIME", help="Up to then. A date is included.")]


def parse_time(text: str) -> Timestamp:
    return Timestamp(seconds=int(parse_moment(text).timestamp()))

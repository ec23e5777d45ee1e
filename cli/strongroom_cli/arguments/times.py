"""Times and periods as people type them."""

from typing import Annotated

import typer
from google.protobuf.timestamp_pb2 import Timestamp

from strongroom._arguments import parse_moment
from strongroom._arguments import period as period

Since = Annotated[
    str,
    typer.Option(
        "--from",
        metavar="TIME",
        help="The start of the period: a date like 2027-01-01, or 7d for seven days ago.",
    ),
]

Until = Annotated[
    str,
    typer.Option(
        "--to", metavar="TIME", help="The end of the period. A date includes that whole day."
    ),
]


def parse_time(text: str) -> Timestamp:
    return Timestamp(seconds=int(parse_moment(text).timestamp()))

"""`--reveal`, for the commands that print a result."""

import json
from typing import Annotated

import typer

from strongroom._broker.connection import Connection
from strongroom._datasets.pseudonyms import reveals
from strongroom_cli import output
from strongroom_cli.arguments.options import wrong_usage
from strongroom_proto.errors import StrongroomError
from strongroom_proto.v1 import run_pb2 as pb
from strongroom_wire.text import utf8_json

Reveal = Annotated[
    bool,
    typer.Option(
        "--reveal", help="Replace the pseudonym tokens in the result with their real values."
    ),
]
Content = tuple["pb.Format.ValueType", bytes]


def require_possible(reveal: bool, recipient: str, detach: bool) -> None:
    if reveal and recipient:
        message = "The broker cannot see the tokens in a result that is sealed to a recipient."
        raise wrong_usage(message, "Leave out --recipient or --reveal.")
    if reveal and detach:
        raise wrong_usage(
            "--detach prints no result.",
            "Get the result later with `strongroom runs result RUN --reveal`.",
        )


def revealed(broker: Connection, run_id: str, content: Content, reveal: bool) -> Content:
    if not reveal:
        return content
    is_json = content[0] == pb.FORMAT_JSON
    try:
        done = reveals.reveal(broker, run_id, json.loads(content[1]) if is_json else content[1])
    except StrongroomError as error:
        error.hint += f"\nThe run succeeded. Its result is kept: strongroom runs result {run_id}"
        raise
    output.notices(f"Warning: Some tokens were not revealed. {why}" for why in done.withheld)
    output.notice(f"Revealed {output.counted(len(done.values), 'token')}.")
    return content[0], utf8_json(done.result) if is_json else done.result

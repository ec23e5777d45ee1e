"""Asking before what cannot be undone."""

import sys
from typing import Annotated

import typer

from strongroom_cli import output
from strongroom_cli.arguments.options import wrong_usage
from strongroom_proto.errors import Code, StrongroomError

Yes = Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")]


def can_ask() -> bool:
    return sys.stdin.isatty() and not output.as_json


def require(consequence: str, word: str) -> None:
    if not can_ask():
        raise wrong_usage(consequence, "To go ahead, give --yes.")
    output.notice(consequence)
    if str(typer.prompt(f"To go ahead, type {word}", err=True)).strip() != word:
        raise StrongroomError(Code.CANCELLED, "Nothing was changed.")

from typing import Annotated

import typer

from strongroom._broker.connection import pages
from strongroom_cli import output
from strongroom_cli.invocation import JSON, PROFILE, command, connect
from strongroom_proto.v1 import session_pb2 as pb


@command(PROFILE, JSON)
def list_(
    ended: Annotated[
        bool, typer.Option("--all", help="Also list sessions that have ended.")
    ] = False,
) -> None:
    """List open sessions, newest first.

    Examples:
        strongroom sessions list
        strongroom sessions list --all
    """
    with connect() as broker:
        found = pages(broker.sessions.ListSessions, pb.ListSessionsRequest(ended=ended))
        rows = [output.plain(session) for page in found for session in page.sessions]
    columns = ["id", "caller", "agent", "mrenclave", "create_time"]
    output.listing("sessions", rows, [*columns, "end_time" if ended else "expire_time"])


@command(PROFILE, JSON)
def show(session: str) -> None:
    """Show a session, and why it ended.

    Examples:
        strongroom sessions show SESSION
    """
    with connect() as broker:
        found = broker.sessions.GetSession(pb.GetSessionRequest(id=session)).session
    fields = output.plain(found)
    inputs = [f"{name}={version}" for name, version in fields["inputs"].items()]
    shown = fields | {"inputs": inputs, "end": found.end.message}
    output.answer(fields, output.details(shown))


@command(PROFILE, JSON)
def close(session: str) -> None:
    """End a session, and stop any call in progress.

    Examples:
        strongroom sessions close SESSION
    """
    with connect() as broker:
        found = broker.sessions.CloseSession(pb.CloseSessionRequest(id=session)).session
    output.answer(output.plain(found), f"{found.id} has ended. {found.end.message}")

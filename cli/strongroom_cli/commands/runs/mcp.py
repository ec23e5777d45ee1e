import asyncio
import signal
from typing import Annotated

import typer

from strongroom_cli.arguments.options import listed, parsed
from strongroom_cli.invocation import PROFILE, command, dial
from strongroom_proto.errors import extra
from strongroom_proto.limits import MAX_TASK
from strongroom_proto.text import parse_size


@command(PROFILE)
def mcp(
    max_result: Annotated[
        str,
        typer.Option(
            metavar="SIZE", help="Do not give the assistant a result that is larger than this."
        ),
    ] = "32KiB",
    machines: Annotated[
        list[str] | None,
        typer.Option(
            "--machine",
            metavar="PPID,...",
            help="Also offer agents that are granted only on these machines.",
        ),
    ] = None,
) -> None:
    """Offer each agent that the profile may run as an MCP tool, on stdin and stdout.

    The assistant starts this command itself. Give the assistant its own identity, with only the
    caller role.

    Examples:
        strongroom mcp --as assistant
    """
    most = parsed(_size, max_result, "--max-result")
    with extra("mcp", "`strongroom mcp`"):
        from strongroom_cli.assistant.server import serve
    from strongroom_cli.assistant.offers import Offers

    # A thread waits on stdin, and would outlast Ctrl-C. The broker stops the runs that are left.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with dial() as broker:
        asyncio.run(serve(Offers(broker, [machine.lower() for machine in listed(machines)]), most))


def _size(text: str) -> int:
    if not 0 < (size := parse_size(text)) <= MAX_TASK:
        raise ValueError("expected at most 1MiB")
    return size

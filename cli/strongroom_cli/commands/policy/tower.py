import asyncio
import signal
from typing import Annotated

import typer

from strongroom_cli import output
from strongroom_cli.commands.audit import evidence
from strongroom_cli.invocation import JSON, PROFILE, command, dial
from strongroom_proto.errors import extra


@command(PROFILE, JSON)
def tower(
    port: Annotated[
        int,
        typer.Option(
            min=0, max=65535, help="On 127.0.0.1. [default: any that is free]", show_default=False
        ),
    ] = 0,
    trust: evidence.OptionalTrust = None,
) -> None:
    """Serve web pages for those who govern agents, on this machine and as your profile.

    Examples:
      strongroom tower
      strongroom tower --as risk --trust trust.json --port 8443
    """
    with extra("tower", "The tower"):
        from strongroom_tower import gate, server
        from strongroom_tower.visit import Tower
    from strongroom_cli.images import BrokerImages

    def ready(link: str) -> None:
        output.notice(
            f"Open this link within {gate.LINK_SECONDS // 60} minutes. It works once, and acts as "
            f"'{opened.identity.name}' until Ctrl-C. {output.SIMULATED * opened.simulated}".strip()
        )
        output.answer({"link": link, "simulated": opened.simulated}, link)

    async def serve() -> None:
        # An exception raised by a signal handler can cost the loop a wake-up, and it then never
        # ends. So SIGTERM cancels the task, as asyncio itself does for Ctrl-C.
        loop = asyncio.get_running_loop()
        serving = asyncio.create_task(server.serve(opened, port, ready))
        signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(serving.cancel))
        await serving

    pinned = evidence.read_trust(trust) if trust else None
    with dial() as broker:
        opened = Tower(broker, BrokerImages(broker), pinned)
        try:
            asyncio.run(serve())
        except (KeyboardInterrupt, asyncio.CancelledError):
            return
    output.notice(f"The tower has closed, after {gate.HOURS} hours.")

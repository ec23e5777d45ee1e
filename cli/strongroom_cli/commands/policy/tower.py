import asyncio
import signal
from collections.abc import Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from strongroom_cli import output
from strongroom_cli.arguments.options import wrong_usage
from strongroom_cli.commands.audit import evidence
from strongroom_cli.invocation import JSON, PROFILE, chosen_profile, command, dial
from strongroom_proto.errors import extra

if TYPE_CHECKING:
    from strongroom._broker.connection import Connection


@command(PROFILE, JSON)
def tower(
    port: Annotated[
        int,
        typer.Option(
            min=0,
            max=65535,
            help="The port to serve on, at 127.0.0.1. [default: any free port]",
            show_default=False,
        ),
    ] = 0,
    trust: evidence.OptionalTrust = None,
    with_sso: Annotated[
        bool,
        typer.Option("--sso", help="Serve everyone who signs in through single sign-on, over TLS."),
    ] = False,
    address: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="With --sso: the broker's address.")
    ] = "",
    ca: Annotated[
        Path | None,
        typer.Option(help="With --sso: the broker's CA certificate, from `keys export-ca`."),
    ] = None,
    url: Annotated[
        str, typer.Option(help="With --sso: the URL at which browsers reach the tower.")
    ] = "",
    listen: Annotated[
        str,
        typer.Option(
            metavar="HOST:PORT",
            help="With --sso: the address to listen on. [default: the host and port of --url]",
        ),
    ] = "",
    tls_cert: Annotated[
        Path | None,
        typer.Option(help="With --sso: the tower's TLS certificate, with any intermediates."),
    ] = None,
    tls_key: Annotated[
        Path | None,
        typer.Option(
            help="The private key for --tls-cert. [default: read from the --tls-cert file]"
        ),
    ] = None,
    issuer: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="With --sso: the identity provider to use, if the broker has several.",
        ),
    ] = "",
    client_secret: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="With --sso: a file with the tower's client secret, if the identity provider "
            "issued one.",
        ),
    ] = None,
) -> None:
    """Serve the tower, a web console for owners, approvers and auditors.

    By default it serves only you. With --sso it serves everyone who signs in.

    Examples:
      strongroom tower
      strongroom tower --as risk --trust trust.json --port 8443
      strongroom tower --sso --address broker:7443 --ca ca.pem --url https://tower --tls-cert t.pem
    """
    with extra("tower", "The tower"):
        from strongroom_tower import gate, server
        from strongroom_tower.visit import Tower
    from strongroom_cli.images import BrokerImages

    def open_tower(broker: "Connection") -> Tower:
        return Tower(broker, BrokerImages(broker), pinned)

    pinned = evidence.read_trust(trust) if trust else None
    if with_sso:
        from strongroom_cli.commands.operations.login import applicant_at
        from strongroom_cli.commands.policy import shared_tower

        if port or chosen_profile.get() or not url or not tls_cert:
            message = "With --sso, give --url and --tls-cert, and neither --port nor --as."
            raise wrong_usage(message, "See `strongroom tower --help`.")
        place = shared_tower.Place.of(url, listen, tls_cert, tls_key or tls_cert)
        # Any trust file serves for checking receipts. Only a steward's vouches for the broker.
        applicant = applicant_at(address, ca, trust if pinned and pinned.ca else None)
        _until_stopped(shared_tower.serving(place, applicant, issuer, client_secret, open_tower))
        return
    if any((address, ca, url, listen, tls_cert, tls_key, issuer, client_secret)):
        raise wrong_usage("Without --sso, the tower takes only --port, --trust and --as.")

    def ready(link: str) -> None:
        output.notice(
            f"Open this link within {gate.LINK_SECONDS // 60} minutes. It works once, and acts as "
            f"'{opened.identity.name}' until Ctrl-C. {output.SIMULATED * opened.simulated}".strip()
        )
        output.answer({"link": link, "simulated": opened.simulated}, link)

    with dial() as broker:
        opened = open_tower(broker)
        if not _until_stopped(server.serve(opened, port, ready)):
            output.notice(f"The tower has closed, after {gate.HOURS} hours.")


def _until_stopped(serving: Coroutine[None, None, None]) -> bool:
    """Whether a signal ended it."""

    async def serve() -> None:
        # An exception raised by a signal handler can cost the loop a wake-up, and it then never
        # ends. So SIGTERM cancels the task, as asyncio itself does for Ctrl-C.
        loop, task = asyncio.get_running_loop(), asyncio.create_task(serving)
        signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(task.cancel))
        await task

    try:
        asyncio.run(serve())
    except (KeyboardInterrupt, asyncio.CancelledError):
        return True
    return False

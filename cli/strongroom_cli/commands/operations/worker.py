"""Serving a worker."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from prometheus_client import Gauge

from strongroom._broker.profiles import Profiles
from strongroom_cli import machine
from strongroom_cli.arguments.inputs import read_text
from strongroom_cli.arguments.options import (
    listed,
    parsed,
)
from strongroom_cli.invocation import PROFILE, chosen_profile, command
from strongroom_proto.errors import StrongroomError
from strongroom_proto.pem import read_token
from strongroom_proto.text import parse_size
from strongroom_proto.transport import Credentials

if TYPE_CHECKING:
    from strongroom_host.worker.identity import Identity


@command(PROFILE)
def worker(
    token_file: Annotated[
        Path | None,
        typer.Option(
            help="A file with an invitation token, used if the worker has no profile yet."
        ),
    ] = None,
    brokers: Annotated[
        list[str] | None,
        typer.Option(
            "--broker",
            metavar="HOST:PORT",
            help="A broker's address. May be repeated. [default: the address in the profile]",
        ),
    ] = None,
    backend: machine.Backend = None,
    jail: machine.Jail = machine.JailName.BUBBLEWRAP,
    slots: machine.Slots = None,
    memory: machine.Memory = "",
    cache: Annotated[
        str, typer.Option(metavar="SIZE", help="Disk space for the worker's cache of images.")
    ] = "10GiB",
    drain_seconds: Annotated[
        int,
        typer.Option(min=0, max=86400, help="How many seconds runs may continue after SIGTERM."),
    ] = 25,
    monitor: machine.Monitor = "",
    log_format: machine.LogFormat = machine.LogFormatName.TEXT,
) -> None:
    """Run a worker in the foreground.

    After SIGTERM or Ctrl-C it finishes its runs and takes no new ones. A second signal stops it at
    once.

    Examples:
        strongroom worker --token-file token.txt
        strongroom worker --as worker-1 --broker brokers.example.com:7443 --slots 8
    """
    machine.require_linux()

    from strongroom_host.telemetry.monitor import monitoring
    from strongroom_host.telemetry.process import observed
    from strongroom_host.worker.service import Worker

    with observed("worker", log_format):
        name, identity = _identity(chosen_profile.get(), token_file)
        options = replace(
            machine.worker_options(name, backend, jail, slots, memory),
            brokers=listed(brokers),
            drain_seconds=drain_seconds,
            cache_bytes=parsed(parse_size, cache, "--cache"),
        )
        running = Worker(identity, options)
        Gauge("strongroom_worker_slots", "How many runs the worker can have at once.").set(
            options.slots
        )
        held = Gauge(
            "strongroom_worker_enclaves",
            "Enclaves on the worker, including warm ones and sessions.",
        )
        with monitoring(monitor, running.unready, refresh=lambda: held.set(running.enclaves)):
            running.run()


def _identity(profile: str | None, token_file: Path | None) -> tuple[str, "Identity"]:
    """A token's file may be deleted once it has been used."""
    from strongroom_host.worker.identity import Identity

    profiles, invitation = Profiles(), None
    if token_file and not token_file.exists():
        try:
            profiles.load(profile)
            token_file = None
        except StrongroomError:
            pass  # reading it will say that it is missing
    if token_file:
        token = read_token(read_text(str(token_file), 1 << 16, "The token"))
        profile, invitation = profile or token.name, Credentials.of(token)
        profiles.reserve(profile, replacing=True)
    name = profiles.resolve(profile)

    def load() -> Credentials | None:
        return profiles.load(name) if profiles.exists(name) or not invitation else None

    load()
    return name, Identity(load, partial(profiles.save, name), invitation)

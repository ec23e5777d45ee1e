"""What the commands that launch enclaves or brokers need of this machine."""

import os
import socket
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from strongroom._workspace import require_linux as require_linux
from strongroom_cli.arguments.options import parsed
from strongroom_cli.invocation import terminal
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.text import parse_size

if TYPE_CHECKING:
    from strongroom_host.gramine import Gramine
    from strongroom_host.jail.walls import JailKind
    from strongroom_host.worker.options import Options

COMMAND = (sys.executable, "-P", "-m", "strongroom_cli")


class BackendName(StrEnum):
    PROCESS = "process"
    DIRECT = "direct"
    SGX = "sgx"


class JailName(StrEnum):
    BUBBLEWRAP = "bubblewrap"
    LANDLOCK = "landlock"
    NONE = "none"


class LogFormatName(StrEnum):
    TEXT = "text"
    JSON = "json"


Backend = Annotated[
    BackendName | None,
    typer.Option(
        envvar="STRONGROOM_BACKEND",
        help="How enclaves are run. [default: sgx; in simulation, direct if Gramine is "
        "installed, or else process]",
    ),
]

Jail = Annotated[
    JailName, typer.Option(envvar="STRONGROOM_JAIL", help="The jail that confines each enclave.")
]

BestJail = Annotated[
    JailName | None,
    typer.Option(
        envvar="STRONGROOM_JAIL",
        help="The jail that confines enclaves and builds. [default: bubblewrap, or else landlock]",
    ),
]

Slots = Annotated[
    int | None,
    typer.Option(
        min=1, max=1024, help="How many runs at once. [default: twice the number of CPUs]"
    ),
]

Memory = Annotated[
    str,
    typer.Option(
        metavar="SIZE",
        help="Memory for all enclaves together. [default: most of the machine's memory, or its "
        "EPC]",
    ),
]

WithGramine = Annotated[
    bool | None,
    typer.Option(
        "--gramine/--no-gramine", help="Include Gramine in the base. [default: if it is installed]"
    ),
]

LogFormat = Annotated[
    LogFormatName,
    typer.Option(envvar="STRONGROOM_LOG_FORMAT", help="The format of log lines on stderr."),
]
Monitor = Annotated[
    str,
    typer.Option(
        envvar="STRONGROOM_MONITOR",
        metavar="HOST:PORT",
        help="Serve /livez, /readyz and /metrics at this address, over plain HTTP.",
    ),
]


def broker_folder() -> Path:
    from strongroom._broker.profiles import default_home

    return default_home() / "broker"


def is_sealed() -> bool:
    from strongroom_host.broker.settings.broker import Settings

    return bool(Settings.load(broker_folder()).sealed)


def chosen_gramine(wanted: bool | None) -> "Gramine | None":
    from strongroom_host.gramine import INSTALL, find_gramine

    if not (found := None if wanted is False else find_gramine()) and wanted:
        raise StrongroomError(Code.UNSUPPORTED, "Gramine is not installed.", INSTALL)
    return found


def chosen_jail(wanted: JailName | None) -> "JailKind":
    from strongroom._images import rebuilds

    return rebuilds.chosen_jail(wanted, terminal())


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def worker_options(
    name: str, backend: str | None, jail: str, slots: int | None, memory: str
) -> "Options":
    from strongroom._broker.profiles import default_home
    from strongroom_host.worker.options import Options

    folder = default_home() / "workers" / name
    size = parsed(parse_size, memory, "--memory") if memory else 0
    return Options(str(folder), backend or "", jail, slots or 2 * (os.cpu_count() or 1), size)

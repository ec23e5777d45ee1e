"""Moving a broker to PostgreSQL and S3."""

from pathlib import Path
from typing import Annotated

import typer

from strongroom_cli import output, progress
from strongroom_cli.arguments.inputs import read_bytes
from strongroom_cli.invocation import JSON, command
from strongroom_cli.machine import broker_folder, require_linux


@command(JSON)
def move(
    stores: Annotated[
        Path,
        typer.Argument(
            metavar="FILE", help="A TOML file with a [database] table and an [s3] table."
        ),
    ],
) -> None:
    """Move this machine's broker into an empty PostgreSQL database and an S3 bucket.

    Stop the broker first.

    Examples:
        strongroom cluster move stores.toml
    """
    require_linux()
    from strongroom_host.broker.app import cluster_move
    from strongroom_host.broker.settings.cluster import Stores
    from strongroom_host.documents import read_toml, validate

    to = validate(Stores, read_toml(read_bytes(stores), str(stores)), str(stores))
    with progress.bar("Moving"):
        moved = cluster_move.move(folder := broker_folder(), to, output.notice)
    needed = " and ".join(moved.needed)
    text = (
        f"Moved the broker, with all {moved.log_size} entries of its log.\nEach broker needs "
        f"{needed} from {folder}, and the files named there.\nOnce the cluster works, delete "
        "broker.db.moved and datasets/ in that folder. Destroying a dataset does not erase these "
        "old copies."
    )
    output.answer({"log_size": moved.log_size, "log_root": moved.log_root}, text)

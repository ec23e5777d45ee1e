import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from strongroom_cli import output, progress
from strongroom_cli.arguments import names
from strongroom_cli.invocation import JSON, PROFILE, chosen_profile, command, connect
from strongroom_cli.machine import WithGramine, broker_folder, chosen_gramine, require_linux
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1.agent_pb2 import ListBasesRequest

if TYPE_CHECKING:
    from strongroom_host.image.store import Store


Digest = Annotated[str, typer.Argument(help="A base's digest, or a unique prefix of the digest.")]


@command(JSON)
def make(gramine: WithGramine = None) -> None:
    """Create a base from this machine's Python, system libraries and Gramine.

    Examples:
        strongroom base make
        strongroom base make --no-gramine
    """
    from strongroom_cli.commands.agents import building

    store = building.local_store()
    with progress.bar("Making a base"):
        digest = store.make_base(chosen_gramine(gramine))
    _show(store, digest)


@command(PROFILE, JSON)
def list_() -> None:
    """List the broker's bases, with its default first, and the bases on this machine.

    Examples:
        strongroom base list
    """
    columns = "digest", "python", "gramine", "simulation_only", "listed", "stale", "here"
    output.listing("bases", _bases(), columns)


@command(PROFILE, JSON)
def show(
    digest: Annotated[
        str,
        typer.Argument(
            help="A base's digest, or a prefix of the digest. [default: the first in `base list`]"
        ),
    ] = "",
) -> None:
    """Show a base, and the packages in it.

    Examples:
        strongroom base show
        strongroom base show 7be1c04a
    """
    bases = _bases()
    fields = bases[0] if bases and not digest else names.pick(bases, digest, "base", "digest")
    packages = [
        {"package": name, "version": version} for name, version in fields["packages"].items()
    ]
    parts = (
        output.details(fields | {"packages": None}),
        output.table(packages, ("package", "version")),
    )
    output.answer(fields, "\n\n".join(parts))


@command(PROFILE, JSON)
def export(digest: Digest, file: Path) -> None:
    """Export a base from this machine or from the broker, as one file.

    Examples:
        strongroom base export 7be1c04a base.zip
    """
    from strongroom_cli.commands.agents import building

    store = building.local_store()
    digest = building.obtain_base(store, digest)
    with progress.bar("Saving the base"):
        store.export_base(digest, file)
    output.answer(_fields(store, digest) | {"file": str(file)}, f"Saved {digest} in {file}.")


@command(JSON)
def import_(file: Path) -> None:
    """Import an exported base. Builds run the programs in it, so check its digest.

    Examples:
        strongroom base import base.zip
    """
    from strongroom_cli.commands.agents import building

    store = building.local_store()
    with progress.bar("Importing the base"):
        digest = store.import_base(file)
    _show(store, digest)


@command(JSON)
def use(
    digest: Annotated[
        str,
        typer.Argument(help="A base's digest, a prefix of the digest, or an exported base's file."),
    ],
) -> None:
    """Choose the default base of this machine's broker.

    The choice applies from the broker's next start, and stays after upgrades.

    Examples:
        strongroom base use 7be1c04a
    """
    from strongroom_cli.commands.agents import building

    store = building.local_store()
    from strongroom_host.broker.app.initialise import list_base

    list_base(broker_folder(), digest := building.obtain_base(store, digest), store.blobs)
    text = (
        f"Added {digest} to the broker's bases. Restart the broker to use it.\nIt stays the "
        "default after upgrades, until you run `strongroom base follow`."
    )
    output.answer(_fields(store, digest), text)


@command(JSON)
def follow() -> None:
    """Undo `base use`: the broker makes its default base from its own installation again.

    Examples:
        strongroom base follow
    """
    require_linux()
    from strongroom_host.broker.app.initialise import follow_upgrades

    follow_upgrades(broker_folder())
    text = "From its next start, the broker builds on the base of its own installation."
    output.answer({"follow_upgrades": True}, text)


def _bases() -> list[dict[str, Any]]:
    from strongroom_cli.commands.agents import building

    rows = {}
    try:
        with connect() as broker:
            for base in broker.agents.ListBases(ListBasesRequest()).bases:
                rows[base.digest] = output.plain(base) | {"listed": True, "here": False}
    except StrongroomError as error:
        if chosen_profile.get() or error.code not in (Code.NOT_SET_UP, Code.BROKER_UNREACHABLE):
            raise
        output.notice(f"{error.message} Only the bases on this machine are listed.")
    if sys.platform.startswith("linux"):
        store, listed = building.local_store(), building.brokers_bases()
        taken = [building.obtain_base(store, base) for base in listed]
        for digest in (*taken, *store.bases()):
            row = rows.setdefault(digest, _fields(store, digest) | {"listed": digest in listed})
            row["here"] = True
    return [row | {"simulation_only": not row["gramine"]} for row in rows.values()]


def _fields(store: "Store", digest: str) -> dict[str, Any]:
    from strongroom_host.image.base import Base

    message = Base.load(store.blobs, digest).message(digest)
    # Only a running broker can say whether a base is stale.
    return output.plain(message) | {"simulation_only": not message.gramine, "stale": None}


def _show(store: "Store", digest: str) -> None:
    fields = _fields(store, digest)
    output.answer(fields, output.details(fields | {"packages": None}))

"""Commands for the master key."""

import time
from typing import Annotated

import typer

from strongroom_cli import output
from strongroom_cli.invocation import JSON, PROFILE, command, connect
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import custody_pb2 as pb


@command(PROFILE, JSON)
def status() -> None:
    """Show where the master key is kept. Fails if the broker cannot get the key.

    Examples:
        strongroom custody status
    """
    with connect() as broker:
        found = broker.custody.GetCustody(pb.GetCustodyRequest()).custody
    output.answer(output.plain(found), _shown(found))
    raise typer.Exit(0 if found.available else 1)


@command(PROFILE, JSON)
def rotate(
    wait: Annotated[bool, typer.Option(help="Wait until the old key is no longer in use.")] = True,
) -> None:
    """Replace the master key while the broker is serving.

    The new key is kept where [custody] in broker.toml says.

    Examples:
        strongroom custody rotate
        strongroom custody rotate --no-wait
    """
    with connect() as broker:
        reply = broker.custody.RotateMasterKey(pb.RotateMasterKeyRequest())
        found, told = reply.custody, time.monotonic()
        if not reply.begun:
            output.notice("A rotation was already under way, so a new one was not started.")
        while wait and found.HasField("retiring"):
            if found.rotation_problem:
                raise StrongroomError(
                    Code.INTERRUPTED,
                    f"The rotation is held up. {found.rotation_problem}",
                    "Nothing is lost. The broker keeps trying: see `strongroom custody status`.",
                )
            if time.monotonic() > told + 5:
                output.notice(f"Rewrapped {found.rewrapped_values} values so far.")
                told = time.monotonic()
            time.sleep(0.1)
            found = broker.custody.GetCustody(pb.GetCustodyRequest()).custody
    output.answer(output.plain(found) | {"begun": reply.begun}, _shown(found))


def _shown(custody: pb.Custody) -> str:
    rotating, leased = custody.HasField("retiring"), custody.current.custody != "file"
    moving = (
        f"broker.toml says {custody.configured}: run `strongroom custody rotate` to move the key"
    )
    fields = {
        "master key": _key(custody.current),
        "available": custody.available,
        "lease": f"{custody.lease_seconds:g} s" * leased,
        "problem": custody.lease_problem,
        "retiring": _key(custody.retiring) * rotating,
        "rewrapped": f"{custody.rewrapped_values} values{' so far' * rotating}"
        * (custody.current.version > 1),
        "held up": custody.rotation_problem,
        "to do": moving * (custody.configured != custody.current.custody),
        "your secrets": custody.secrets_folder,
    }
    return output.details(fields)


def _key(key: pb.MasterKey) -> str:
    made = f"{key.create_time.ToDatetime():%Y-%m-%d}"
    return f"version {key.version} of {made}, under {key.custody} key {key.custody_key}"

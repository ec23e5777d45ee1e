from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from strongroom_cli import output
from strongroom_cli.arguments import names
from strongroom_cli.arguments.options import Json, Profile, connect
from strongroom_proto.pem import fingerprint
from strongroom_proto.v1.keys_pb2 import (
    GetAuthorityRequest,
    KeyKind,
    ListKeysRequest,
    RetireAuthoritiesRequest,
    RotateKeyRequest,
)

app = typer.Typer()

Kind = StrEnum("Kind", "LOG CA TOKEN")
Retirable = StrEnum("Retirable", "CA")

_AFTERWARDS = {
    Kind.LOG: "Trust files and receipts still verify. Only a trust file that is exported from now "
    "on knows that the old key is retired: see `trust export --extends`.",
    Kind.CA: "Everyone can still connect. Have each run `strongroom identity renew`, and then run "
    "`strongroom keys retire ca`.",
    Kind.TOKEN: "The old key stays in the JWKS for 10 minutes. A destination that has a copy of "
    "the JWKS needs the new one: see `destination jwks`.",
}


@app.command("list")
def list_(profile: Profile = None, as_json: Json = False) -> None:
    """List the keys, past and present, and who is still on an earlier CA.

    Examples:
        strongroom keys list
    """
    with connect(profile) as broker:
        found = output.plain(broker.keys.ListKeys(ListKeysRequest()))
    text = output.table(found["keys"], ("kind", "version", "state", "end_time", "id"))
    if found["on_old_ca"]:
        text += f"\n\nStill on an earlier CA: {', '.join(found['on_old_ca'])}."
    output.answer(as_json, found, text)


@app.command()
def show(
    key: Annotated[str, typer.Argument(metavar="log|ca|token[@VERSION]")],
    profile: Profile = None,
    as_json: Json = False,
) -> None:
    """Show the present key of a kind, or an earlier one.

    Examples:
        strongroom keys show ca
        strongroom keys show log@1
    """
    with connect(profile) as broker:
        keys = sorted(broker.keys.ListKeys(ListKeysRequest()).keys, key=lambda each: each.version)
    rows = [key | {"name": f"{key['kind']}@{key['version']}"} for key in map(output.plain, keys)]
    fields = names.pick(rows, key, "keys", "kind", "name")
    del fields["name"]
    output.answer(as_json, fields, output.details(fields))


@app.command()
def rotate(
    kind: Annotated[Kind, typer.Argument(metavar="log|ca|token")],
    profile: Profile = None,
    as_json: Json = False,
) -> None:
    """Replace a key while the broker runs. It happens whole or not at all.

    Examples:
        strongroom keys rotate log
    """
    with connect(profile) as broker:
        request = RotateKeyRequest(kind=KeyKind.Value(f"KEY_KIND_{kind.name}"))
        key = broker.keys.RotateKey(request).key
    text = f"The {kind} key is now version {key.version}: {key.id}\n{_AFTERWARDS[kind]}"
    output.answer(as_json, output.plain(key), text)


@app.command()
def retire(
    kind: Annotated[Retirable, typer.Argument(metavar="ca")],
    force: Annotated[
        bool, typer.Option("--force", help="Even if it locks others out, or interrupts runs.")
    ] = False,
    profile: Profile = None,
    as_json: Json = False,
) -> None:
    """Stop accepting certificates from earlier CAs, once everyone has renewed.

    Examples:
        strongroom keys retire ca
    """
    with connect(profile) as broker:
        done = broker.keys.RetireAuthorities(RetireAuthoritiesRequest(force=force))
    lines = [f"Retired the CA {old_key}." for old_key in done.retired] or [
        "There is no CA to retire."
    ]
    if done.locked_out:
        lines.append(f"Locked out: {', '.join(done.locked_out)}. See `identity recover`.")
    output.answer(as_json, output.plain(done), "\n".join(lines))


@app.command("export-ca")
def export_ca(
    file: Annotated[Path, typer.Argument(dir_okay=False)],
    profile: Profile = None,
    as_json: Json = False,
) -> None:
    """Save the CA's certificate, by which a client knows the broker. It is not secret.

    Examples:
        strongroom keys export-ca broker-ca.pem
    """
    with connect(profile) as broker:
        ca = broker.keys.GetAuthority(GetAuthorityRequest()).ca_certificate
    file.write_bytes(ca.encode())
    document = {"file": str(file), "ca_fingerprint": fingerprint(ca)}
    output.answer(as_json, document, f"Saved {file}, whose fingerprint is {fingerprint(ca)}.")

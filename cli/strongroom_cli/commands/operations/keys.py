from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from strongroom_cli import output
from strongroom_cli.arguments import names
from strongroom_cli.invocation import JSON, PROFILE, command, connect
from strongroom_proto.pem import fingerprint
from strongroom_proto.v1 import keys_pb2 as pb

Kind = StrEnum("Kind", "LOG CA TOKEN")
Retirable = StrEnum("Retirable", "CA")

_AFTERWARDS = {
    Kind.LOG: "Existing trust files and receipts still verify. Only trust files exported from "
    "now on record that the old key is retired: see `trust export --extends`.",
    Kind.CA: "Everyone can still connect. Ask everyone to run `strongroom identity renew`, and "
    "then run `strongroom keys retire ca`. With single sign-on, wait until the old certificates "
    "have expired.",
    Kind.TOKEN: "The old key stays in the JWKS for 10 minutes. A destination that has a copy of "
    "the JWKS needs the new one: see `destination jwks`.",
}


@command(PROFILE, JSON)
def list_() -> None:
    """List current and past keys, and who still has a certificate from an earlier CA.

    Examples:
        strongroom keys list
    """
    with connect() as broker:
        found = output.plain(broker.keys.ListKeys(pb.ListKeysRequest()))
    text = output.table(found["keys"], ("kind", "version", "state", "end_time", "id"))
    if found["on_old_ca"]:
        text += f"\n\nStill on an earlier CA: {', '.join(found['on_old_ca'])}."
    output.answer(found, text)


@command(PROFILE, JSON)
def show(key: Annotated[str, typer.Argument(metavar="log|ca|token[@VERSION]")]) -> None:
    """Show the current key of one kind, or an earlier version.

    Examples:
        strongroom keys show ca
        strongroom keys show log@1
    """
    with connect() as broker:
        found = broker.keys.ListKeys(pb.ListKeysRequest())
    keys = sorted(found.keys, key=lambda key: key.version)
    rows = [key | {"name": f"{key['kind']}@{key['version']}"} for key in map(output.plain, keys)]
    fields = names.pick(rows, key, "keys", "kind", "name")
    del fields["name"]
    output.show(fields)


@command(PROFILE, JSON)
def rotate(kind: Annotated[Kind, typer.Argument(metavar="log|ca|token")]) -> None:
    """Replace a key while the broker is serving. The change is atomic.

    Examples:
        strongroom keys rotate log
    """
    with connect() as broker:
        request = pb.RotateKeyRequest(kind=pb.KeyKind.Value(f"KEY_KIND_{kind.name}"))
        key = broker.keys.RotateKey(request).key
    text = f"The {kind} key is now version {key.version}: {key.id}\n{_AFTERWARDS[kind]}"
    output.answer(output.plain(key), text)


@command(PROFILE, JSON)
def retire(
    kind: Annotated[Retirable, typer.Argument(metavar="ca")],
    force: Annotated[
        bool,
        typer.Option("--force", help="Retire even if that locks people out or interrupts runs."),
    ] = False,
) -> None:
    """Stop accepting certificates from earlier CAs, once everyone has renewed.

    Examples:
        strongroom keys retire ca
    """
    with connect() as broker:
        done = broker.keys.RetireAuthorities(pb.RetireAuthoritiesRequest(force=force))
    lines = [f"Retired the CA {old_key}." for old_key in done.retired] or [
        "There is no CA to retire."
    ]
    if done.locked_out:
        lines.append(f"Locked out: {', '.join(done.locked_out)}.")
        lines.append(
            "People who use single sign-on must sign in again. For the others, run `strongroom "
            "identity recover NAME`."
        )
    output.answer(output.plain(done), "\n".join(lines))


@command(PROFILE, JSON)
def export_ca(file: Annotated[Path, typer.Argument(dir_okay=False)]) -> None:
    """Save the CA certificate that clients use to recognise the broker. It is not secret.

    Examples:
        strongroom keys export-ca broker-ca.pem
    """
    with connect() as broker:
        ca = broker.keys.GetAuthority(pb.GetAuthorityRequest()).ca_certificate
    file.write_bytes(ca.encode())
    document = {"file": str(file), "ca_fingerprint": fingerprint(ca)}
    output.answer(document, f"Saved {file}, whose fingerprint is {fingerprint(ca)}.")

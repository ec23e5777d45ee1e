import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from strongroom_cli import output
from strongroom_cli.options import Json, Profile, connect, group, read_input
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import MAX_SECRET, check_name
from strongroom_proto.text import decode

app = group("Keep secrets for attested enclaves.")


@app.command()
def add(
    name: str,
    replace: Annotated[bool, typer.Option("--replace", help="Keeping its grants.")] = False,
    exact: Annotated[bool, typer.Option("--exact", help="Keep even one line's ending.")] = False,
    vault: Annotated[
        str | None,
        typer.Option(
            metavar="PATH#FIELD", help="Refer to your folder in Vault, and read no stdin."
        ),
    ] = None,
    profile: Profile = None,
    as_json: Json = False,
) -> None:
    """Add a secret from stdin. One line of text loses its ending; all else is kept as it is."""
    from strongroom_proto.v1.secret_pb2 import CreateSecretRequest

    check_name(name, "secret")
    request = CreateSecretRequest(name=name, replace=replace)
    if vault is None:
        request.value = _given() if exact else _line(_given())
    elif exact or "#" not in vault:
        message = "--vault takes PATH#FIELD, like payments#api_key, and does not go with --exact."
        raise StrongroomError(Code.INVALID_ARGUMENT, message)
    else:
        request.vault.path, _, request.vault.field = vault.partition("#")
    with connect(profile) as broker:
        added = broker.secrets.CreateSecret(request).secret
    what = f"{len(request.value)} bytes" if vault is None else f"a reference to {vault}"
    text = f"Kept {what} as version {added.version} of secret:{name}."
    output.answer(as_json, output.plain(added), text)


@app.command("list")
def list_(profile: Profile = None, as_json: Json = False) -> None:
    """List secrets, without their values."""
    from strongroom._connection import pages
    from strongroom_proto.v1.secret_pb2 import ListSecretsRequest

    with connect(profile) as broker:
        found = pages(broker.secrets.ListSecrets, ListSecretsRequest())
        rows = [output.plain(it) for page in found for it in page.secrets]
    columns = ["name", "id", "owner", "version", "update_time"]
    if not as_json and any(it["vault"] for it in rows):
        columns.append("vault")
        for it in rows:
            it["vault"] = it["vault"] and "{path}#{field}".format(**it["vault"])
    output.listing(as_json, "secrets", rows, columns)


@app.command()
def remove(name: str, profile: Profile = None, as_json: Json = False) -> None:
    """Erase a secret, and with it the force of its grants."""
    from strongroom_proto.v1.secret_pb2 import DeleteSecretRequest

    with connect(profile) as broker:
        broker.secrets.DeleteSecret(DeleteSecretRequest(name=name))
    output.answer(as_json, {"name": name}, f"Removed the secret {name}.")


def _given() -> bytes:
    if sys.stdin.isatty():
        return str(typer.prompt("Value", hide_input=True, err=True)).encode()
    return read_input(Path("-"), MAX_SECRET)


def _line(value: bytes) -> bytes:
    """Only ASCII counts as a line, so that no binary key is taken for UTF-16 and changed."""
    with suppress(StrongroomError):
        if (text := decode(value, "").rstrip("\r\n")).isascii() and text.isprintable():
            return text.encode()
    return value

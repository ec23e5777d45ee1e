import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from strongroom._broker.connection import pages
from strongroom_cli import output
from strongroom_cli.arguments import names
from strongroom_cli.arguments.inputs import read_input
from strongroom_cli.arguments.options import wrong_usage
from strongroom_cli.commands.policy import grants
from strongroom_cli.invocation import JSON, PROFILE, command, connect
from strongroom_proto.errors import StrongroomError
from strongroom_proto.limits import MAX_SECRET, check_name
from strongroom_proto.text import decode
from strongroom_proto.v1 import secret_pb2 as pb
from strongroom_proto.v1.broker_pb2 import GetStatusRequest


@command(PROFILE, JSON)
def add(
    name: str,
    replace: Annotated[
        bool,
        typer.Option(
            "--replace", help="Replace the value of an existing secret, and keep its grants."
        ),
    ] = False,
    exact: Annotated[
        bool,
        typer.Option("--exact", help="Store the input exactly, without removing a final newline."),
    ] = False,
    vault: Annotated[
        str | None,
        typer.Option(
            metavar="PATH#FIELD",
            help="Store a reference to this field in your Vault folder, instead of reading stdin.",
        ),
    ] = None,
) -> None:
    """Add a secret from stdin.

    If the input is one line of text, the final newline is removed. Other input is stored exactly.

    Examples:
        strongroom secret add openai-key < key.txt
        strongroom secret add payments --vault 'payments#api_key'
    """
    check_name(name, "secret")
    request = pb.CreateSecretRequest(name=name, replace=replace)
    if vault is None:
        request.value = _given() if exact else _line(_given())
    elif exact or "#" not in vault:
        message = (
            "--vault takes PATH#FIELD, like payments#api_key, and cannot be used with --exact."
        )
        raise wrong_usage(message)
    else:
        request.vault.path, _, request.vault.field = vault.partition("#")
    with connect() as broker:
        added = broker.secrets.CreateSecret(request).secret
    what = f"{len(request.value)} bytes" if vault is None else f"a reference to {vault}"
    text = f"Kept {what} as version {added.version} of secret:{name}."
    output.answer(output.plain(added), text)


@command(PROFILE, JSON)
def list_() -> None:
    """List secrets, without their values.

    Examples:
        strongroom secret list
    """
    rows = _secrets()
    columns = ["name", "id", "owner", "version", "update_time"]
    columns += ["vault"] * any(row["vault"] for row in rows)
    output.listing("secrets", rows if output.as_json else [*map(_flat, rows)], columns)


@command(PROFILE, JSON)
def show(name: str) -> None:
    """Show a secret, but never its value. Its owner and auditors also see its grants.

    Examples:
        strongroom secret show openai-key
    """
    fields = names.pick(_secrets(), name.removeprefix("secret:"), "secret", "name", "id")
    with connect() as broker:
        you, granted = broker.broker.GetStatus(GetStatusRequest()).identity, None
        if grants.may_read(you, [fields["owner"]]):
            granted = grants.grants_of(broker, f"secret:{fields['name']}")
    text = output.details(_flat(fields))
    if granted:
        text += f"\n\n{output.table(granted, grants.COLUMNS)}"
    output.answer(fields | {"grants": granted}, text)


@command(PROFILE, JSON)
def remove(name: str) -> None:
    """Erase a secret. Its grants stop working.

    Examples:
        strongroom secret remove openai-key
    """
    with connect() as broker:
        broker.secrets.DeleteSecret(pb.DeleteSecretRequest(name=name))
    output.answer({"name": name}, f"Removed the secret {name}.")


def _secrets() -> list[names.Row]:
    with connect() as broker:
        found = pages(broker.secrets.ListSecrets, pb.ListSecretsRequest())
        return [output.plain(secret) for page in found for secret in page.secrets]


def _flat(row: names.Row) -> names.Row:
    return row | {"vault": row["vault"] and "{path}#{field}".format(**row["vault"])}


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

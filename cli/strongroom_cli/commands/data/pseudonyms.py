"""The `dataset` commands for the holder of a pseudonym key."""

from pathlib import Path
from typing import Annotated

import typer

from strongroom._datasets.pseudonyms import columns, keys, tokens
from strongroom_cli import output
from strongroom_cli.arguments.options import DatasetName, wrong_usage
from strongroom_cli.invocation import JSON, PROFILE, command, connect
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.v1 import dataset_pb2 as pb

KeyFile = Annotated[
    Path | None,
    typer.Option(
        "--pseudonym-key",
        metavar="FILE",
        exists=True,
        dir_okay=False,
        help="The key that tokens are made with. [default: the dataset's key, kept on this "
        "machine]",
    ),
]


@command(PROFILE, JSON)
def pseudonym(
    name: DatasetName,
    column: Annotated[
        str, typer.Argument(help="The name of a pseudonymised column, or a kind of token.")
    ],
    value: str,
    key_file: KeyFile = None,
) -> None:
    """Print the token for a value, to use in a task. The value does not leave this machine.

    Examples:
        strongroom dataset pseudonym ledger name 'Ann Lee'
        strongroom dataset pseudonym ledger account 14730 --json
    """
    key = keys.of_dataset(dataset := _get(name), key_file)
    kinds = {kind: kind for kind in dataset.pseudonyms.columns.values()}
    kinds.update(dataset.pseudonyms.columns)
    if not (kind := kinds.get(columns.folded(column))):
        message = f"'{name}' has no pseudonymised column or kind {quoted(column)}."
        raise wrong_usage(message, f"Use one of {', '.join(sorted(kinds))}.")
    if (tidied := tokens.tidy([value]))[0] in ("", *tokens.MISSING):
        raise wrong_usage("An empty value, or a placeholder such as NULL, has no token.")
    token = f"{kind}_{tokens.bodies_of(key, kind, tidied)[0]}"
    output.answer({"token": token, "kind": kind}, token)


@command(PROFILE, JSON)
def pseudonym_key(
    name: DatasetName, file: Annotated[Path, typer.Argument(dir_okay=False, help="A new file.")]
) -> None:
    """Save a dataset's pseudonym key, for a backup, another owner, or a dataset to join with.

    Examples:
        strongroom dataset pseudonym-key ledger ledger.key
    """
    if file.is_file():
        message = f"{file} exists, and nothing is overwritten."
        raise StrongroomError(Code.ALREADY_EXISTS, message, "Name a new file.")
    (key := keys.of_dataset(_get(name), None)).write(file)
    text = (
        f"Saved the key {key.id} in {file}. Keep it secret: anyone who has it can check guesses "
        "of the real values."
    )
    output.answer({"key_id": key.id, "file": str(file)}, text)


def _get(name: str) -> pb.Dataset:
    with connect() as broker:
        return broker.datasets.GetDataset(pb.GetDatasetRequest(name=name)).dataset

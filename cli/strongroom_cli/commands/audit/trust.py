from pathlib import Path
from typing import Annotated

import typer

from strongroom._audit import broker_log
from strongroom_cli import output
from strongroom_cli.commands.audit import evidence
from strongroom_cli.invocation import JSON, PROFILE, command, connect


@command(PROFILE, JSON)
def export(
    file: Annotated[Path, typer.Argument(dir_okay=False)],
    extends: Annotated[
        Path | None,
        typer.Option(
            help="An earlier trust file. Fail unless the broker's keys follow from the keys in it."
        ),
    ] = None,
) -> None:
    """Save the trust file that `verify` needs. Check its fingerprint with the operator.

    Examples:
        strongroom trust export trust.json
        strongroom trust export trust.json --extends trust.json
    """
    with connect() as broker:
        trust = broker_log.brokers_trust(broker)
    if extends:
        trust.require_extends(evidence.read_trust(extends))
    file.write_bytes(trust.write())
    simulated = bool(trust.simulated_root)
    text = f"Saved {file}, whose fingerprint is {trust.fingerprint}."
    document = {"file": str(file), "fingerprint": trust.fingerprint, "simulated": simulated}
    output.answer(document, output.marked(text, simulated))


@command(PROFILE, JSON)
def show(
    file: Annotated[
        Path | None,
        typer.Argument(help="A trust file, from `trust export`. [default: ask the broker]"),
    ] = None,
) -> None:
    """Show the keys and the fingerprint of a trust file, or of the broker.

    Examples:
        strongroom trust show
        strongroom trust show trust.json
    """
    if file:
        trust = evidence.read_trust(file)
    else:
        with connect() as broker:
            trust = broker_log.brokers_trust(broker)
    fields = {
        "fingerprint": trust.fingerprint,
        "log_key": str(trust.log_key),
        "broker_key": trust.broker_key,
        "simulated": bool(trust.simulated_root),
        "simulated_root": trust.simulated_root,
    }
    output.show(fields)

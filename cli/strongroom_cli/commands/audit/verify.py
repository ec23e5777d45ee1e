"""`verify`. It loads neither gRPC nor the host package, and contacts nobody."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from strongroom._audit import checks
from strongroom_attestation.dcap.pki import iso
from strongroom_attestation.receipt import findings
from strongroom_attestation.receipt.bundle import VerifiedBundle
from strongroom_attestation.receipt.sealed import SealedBroker
from strongroom_attestation.receipt.verify import Verified
from strongroom_cli import output, progress
from strongroom_cli.arguments.inputs import read_collateral
from strongroom_cli.commands.audit import evidence
from strongroom_cli.invocation import JSON, command
from strongroom_proto.errors import REFUSED

_SAID_APART = "brokers", "sealed", "stewards_word", "advice", "restores", "not_reopened"


@command(JSON)
def verify(
    file: Annotated[Path, typer.Argument(help="A receipt, or a bundle from `audit export`.")],
    trust_file: evidence.TrustFile,
    disclosure: Annotated[
        Path | None,
        typer.Option(
            help="Also check that the task and result in this disclosure file belong to the "
            "receipt."
        ),
    ] = None,
    result: Annotated[
        Path | None,
        typer.Option(help="The decrypted result, if the run sealed its result to a recipient."),
    ] = None,
    written: Annotated[
        Path | None,
        typer.Option(
            "--output",
            help="Also check this download from `dataset get`. Give the download's --disclosure "
            "too.",
        ),
    ] = None,
    linked: Annotated[
        list[Path] | None,
        typer.Option(
            help="Also check the link to this receipt: the run's parent or child, another call "
            "of its session, or a run that wrote its input."
        ),
    ] = None,
    image: Annotated[
        Path | None, typer.Option(help="Also check that the run used the image in this folder.")
    ] = None,
    collateral: Annotated[
        Path | None,
        typer.Option(
            help="Current collateral. Exit with 3 if the machine would no longer be accepted."
        ),
    ] = None,
    checkpoints: evidence.Checkpoints = None,
    log: Annotated[
        Path | None,
        typer.Option(
            help="Also check against this copy of the log, from `log export` or `log watch`."
        ),
    ] = None,
    require_hardware: Annotated[
        bool, typer.Option("--require-hardware", help="Fail if the evidence is simulated.")
    ] = False,
    require_sealed: Annotated[
        bool,
        typer.Option(
            "--require-sealed",
            help="Fail unless the broker is sealed and its stewards cosigned the log.",
        ),
    ] = False,
) -> None:
    """Verify a receipt or an audit bundle offline, and check its policy decisions again.

    Examples:
        strongroom verify receipt.json --trust trust.json
        strongroom verify receipt.json --trust trust.json --disclosure disclosure.json
        strongroom verify receipt.json --trust trust.json --require-sealed
        strongroom verify q1.zip --trust trust.json --checkpoint april.txt
    """
    trust = evidence.read_trust(trust_file)
    kept = evidence.read_checkpoints(checkpoints, trust.log_key)
    beside = checks.Beside(
        disclosure=disclosure,
        result=result,
        output=written,
        linked=linked or (),
        image=image,
        collateral=read_collateral(collateral) if collateral else None,
        log=log,
    )
    required = checks.Required(hardware=require_hardware, sealed=require_sealed)
    if checks.is_bundle(file):
        with progress.bar("Verifying the bundle"):
            checked = checks.check_bundle(file, trust, kept, beside, required)
        return _show_bundle(*checked)
    found, document = checks.check_receipt(
        file, trust, kept, beside, required, evidence.replay_file
    )
    _show_receipt(found, document)
    raise typer.Exit(REFUSED if document["valid_now"] is False else 0)


def _show_receipt(found: Verified, document: dict[str, Any]) -> None:
    now, why, word = document["valid_now"], document["valid_now_because"], document["brokers_word"]
    lines = [output.SIMULATED] * found.simulated
    lines += [f"ok  {step['check']:19} {step['found']}" for step in document["proved"]]
    lines += [
        f"--  not decided again: {question}" for question in findings.not_decided_again(found)
    ]
    lines += ["", output.details(findings.facts(found))]
    lines += [
        f"Relied on {exception['id']} for {exception['finding']}: {exception['reason']}"
        for exception in found.exceptions
    ]
    lines += [
        "",
        "Valid then: yes.",
        f"Valid now: {({True: 'yes; ', False: 'NO; ', None: ''})[now]}{why}.",
    ]
    brokers = [found.sealed] if found.sealed else []
    whose = "the word of the sealed broker's code" if found.sealed else "the broker's word"
    lines += ["", f"The steps above are proved. These are {whose}:"]
    lines += [*(f"  {claim}" for claim in word), findings.WORKERS_WORD]
    lines += _sealed_lines(brokers, found.simulated)
    output.answer(document, "\n".join(lines))


def _sealed_lines(brokers: list[SealedBroker], simulated: bool) -> list[str]:
    if not brokers:
        return []
    lines = ["These are the stewards' word:", *(f"  {claim}" for claim in findings.STEWARDS_WORD)]
    for broker in brokers:
        lines += ["", "The sealed broker:", output.details(findings.broker_facts(broker))]
    return [*lines, "", *findings.sealed_advice(simulated)]


def _show_bundle(found: VerifiedBundle, document: dict[str, Any]) -> None:
    period = found.period
    last = min(period.end, datetime.fromisoformat(found.last_time))
    span = f"from {iso(period.start)} to {iso(last)}"
    verdict = f"Valid then: every receipt that the log has {span} is here, and verifies."
    word = "The times, and that the log has every run and ends here, are the broker's word."
    if found.sealed:
        word = "That the log has every run and ends here is the broker's word."
    said = {name: value for name, value in document.items() if name not in _SAID_APART}
    said["decisions_not_made_again"] = found.not_reopened
    lines = [*[output.SIMULATED] * found.simulated, output.details(said), "", verdict, word]
    lines += findings.restores(found.restores)
    lines += _sealed_lines(found.sealed, found.simulated)
    output.answer(document, "\n".join(lines))

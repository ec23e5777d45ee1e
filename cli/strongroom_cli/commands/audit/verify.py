"""`verify`. It loads neither gRPC nor the host package, and contacts nobody."""

import hashlib
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from strongroom_attestation.dcap.pki import iso
from strongroom_attestation.log import merkle
from strongroom_attestation.log.checkpoint import Checkpoint
from strongroom_attestation.log.replay import Replay
from strongroom_attestation.receipt import findings, mandates
from strongroom_attestation.receipt.beyond import measure_image, valid_now
from strongroom_attestation.receipt.bundle import verify_bundle
from strongroom_attestation.receipt.documents import (
    MAX_DISCLOSURE,
    MAX_RECEIPT,
    Disclosure,
    Trust,
    invalid,
)
from strongroom_attestation.receipt.lineage import link, opened_output
from strongroom_attestation.receipt.sealed import SealedBroker
from strongroom_attestation.receipt.verify import Verified, verify_receipt
from strongroom_cli import output, progress
from strongroom_cli.arguments.inputs import read_bytes, read_collateral
from strongroom_cli.arguments.options import wrong_usage
from strongroom_cli.commands.audit import evidence
from strongroom_cli.invocation import JSON, command
from strongroom_proto.errors import REFUSED, Code, StrongroomError


@command(JSON)
def verify(
    file: Annotated[Path, typer.Argument(help="A receipt, or a bundle from `audit export`.")],
    trust_file: evidence.TrustFile,
    disclosure: Annotated[Path | None, typer.Option(help="Tie it to a task and a result.")] = None,
    result: Annotated[Path | None, typer.Option(help="A sealed result, once opened.")] = None,
    written: Annotated[
        Path | None, typer.Option("--output", help="From `dataset get`, with its --disclosure.")
    ] = None,
    linked: Annotated[
        list[Path] | None,
        typer.Option(
            help="The receipt of its parent, its child, another call of its session, or a run "
            "that wrote its input."
        ),
    ] = None,
    image: Annotated[Path | None, typer.Option(help="Tie it to this image's folder.")] = None,
    collateral: Annotated[
        Path | None, typer.Option(help="Today's. It ends with 3 if the machine now falls short.")
    ] = None,
    checkpoints: evidence.Checkpoints = None,
    log: Annotated[Path | None, typer.Option(help="From `log export` or `log watch`.")] = None,
    require_hardware: Annotated[
        bool, typer.Option("--require-hardware", help="Refuse a simulation.")
    ] = False,
    require_sealed: Annotated[
        bool,
        typer.Option("--require-sealed", help="Refuse unless a sealed broker's stewards cosigned."),
    ] = False,
) -> None:
    """Decide a release again from its receipt, with no broker and no network.

    Examples:
        strongroom verify receipt.json --trust trust.json
        strongroom verify receipt.json --trust trust.json --disclosure disclosure.json
        strongroom verify receipt.json --trust trust.json --require-sealed
        strongroom verify q1.zip --trust trust.json --checkpoint april.txt
    """
    trust = evidence.read_trust(trust_file)
    kept = evidence.read_checkpoints(checkpoints, trust.log_key)
    with file.open("rb") as opened:
        is_bundle = file.is_file() and opened.read(2) == b"PK"
    if is_bundle:
        if disclosure or result or written or linked or image or collateral or log:
            raise wrong_usage("A bundle takes only --checkpoint.")
        return _bundle(file, trust, kept, require_hardware, require_sealed)

    opens = _disclosure(None if written else disclosure, result)
    found = verify_receipt(read_bytes(file, MAX_RECEIPT), trust, opens)
    _require_hardware(require_hardware, found.simulated)
    if require_sealed and not found.sealed:
        raise _not_sealed("The receipt has no quote of its broker, and no cosignatures.")
    steps = [("trust file", trust.fingerprint), *found.steps]
    steps += [("output", _output(found, disclosure, written))] if written else []
    for other in (verify_receipt(read_bytes(path, MAX_RECEIPT), trust) for path in linked or ()):
        steps.append(("link", link(found.logged, other.logged)))
    steps += [("image", _image(found, image))] if image else []
    steps += _history(found, trust, kept, log)
    now, why = None, "not judged; give today's --collateral"
    if collateral:
        now, why = valid_now(found, read_collateral(collateral), datetime.now(UTC))

    said, word = findings.facts(found), findings.brokers_word(found, with_log=bool(log))
    lines = [output.SIMULATED] * found.simulated
    lines += [f"ok  {name:19} {finding}" for name, finding in steps]
    lines += [
        f"--  not decided again: {question}" for question in findings.not_decided_again(found)
    ]
    lines += ["", output.details(said)]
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
    document = {
        "simulated": found.simulated,
        "valid_then": True,
        "valid_now": now,
        "valid_now_because": why,
        "trust_fingerprint": trust.fingerprint,
        **said,
        "exceptions": found.exceptions,
        "proved": [{"check": name, "found": finding} for name, finding in steps],
        "not_reopened": list(found.not_reopened),
        "brokers_word": word,
        "broker": found.sealed and findings.broker_facts(found.sealed),
        **_sealed_fields(brokers, found.simulated),
        "withheld": sorted(found.logged.withheld),
        "earlier": found.logged.earlier and found.logged.earlier.for_the_log(),
        "children": found.logged.children and found.logged.children.for_the_log(),
    }
    output.answer(document, "\n".join(lines))
    raise typer.Exit(REFUSED if now is False else 0)


def _disclosure(file: Path | None, result: Path | None) -> Disclosure | None:
    if result and not file:
        raise wrong_usage("--result needs the salt in a --disclosure.")
    given = Disclosure.read(read_bytes(file, MAX_DISCLOSURE)) if file else None
    if given and result:
        return replace(given, values={**given.values, "result": read_bytes(result, MAX_DISCLOSURE)})
    return given


def _output(found: Verified, disclosure: Path | None, top: Path) -> str:

    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    if not disclosure:
        raise wrong_usage("--output needs the --disclosure that `dataset get` saved with it.")
    files = {path.relative_to(top).as_posix(): path for path in top.rglob("*") if not path.is_dir()}
    digests = {name: digest(file) for name, file in (files if top.is_dir() else {"": top}).items()}
    return opened_output(found.logged, found.outputs, read_bytes(disclosure, 1 << 16), digests)


def _image(found: Verified, folder: Path) -> str:

    def read(path: str, _: str) -> bytes:
        return (folder / path).read_bytes() if (folder / path).is_file() else b""

    if not (folder / "agent.manifest").is_file():
        message = f"{folder} is not an image: it has no agent.manifest."
        raise wrong_usage(message, "See `image build` or `agent export`.")
    measured, paths = measure_image(read_bytes(folder / "agent.manifest"), read)
    if measured != (wanted := found.logged.entries[0].get("mrenclave", "no code")):
        raise invalid(f"The receipt is of {wanted}, but the image measures {measured}.")
    there = {
        path.relative_to(folder).as_posix()
        for path in folder.glob("image/**/*")
        if not path.is_dir()
    }
    if extra := sorted(there - paths):
        raise invalid(f"The folder has {extra[0]!r}, which is not in the measured image.")
    return f"{folder} has that measurement"


def _history(
    found: Verified, trust: Trust, kept: list[Checkpoint], log: Path | None
) -> list[tuple[str, str]]:
    own, entries, said = found.logged.checkpoint, found.logged.entries, []
    if log:
        last = evidence.replay_file(replay := Replay(trust.log_key, [own, *kept], saved=True), log)
        for mandate in mandates.claims(found.logged):
            mandates.require_logged(mandate, replay.history)
        said.append(("checkpoint", f"it is part of {log}, whose {last.size} entries replay"))
        if releases := replay.history.releases_between(entries[0]["index"], entries[-1]["index"]):
            said.append(("release", f"the log says that {', then '.join(releases)} was serving"))
    for checkpoint in kept:
        if not log and checkpoint.size != own.size:
            raise wrong_usage(
                f"The receipt's checkpoint has {own.size} entries, and this one {checkpoint.size}.",
                "To link them, give a --log, or get the receipt with `runs receipt --checkpoint`.",
            )
        if not log and checkpoint.root != own.root:
            raise merkle.forked(checkpoint.size)
        when = "after" if checkpoint.size <= entries[0]["index"] else "around"
        when = "before" if checkpoint.size > entries[-1]["index"] else when
        order = f"it was logged {when} the checkpoint of {checkpoint.size} entries"
        said.append(("checkpoint", f"{order}, in the same history"))
    return said


def _require_hardware(required: bool, simulated: bool) -> None:
    if required and simulated:
        message = f"{output.SIMULATED} Hardware was required."
        raise StrongroomError(Code.PROOF_INVALID, message, "Use a broker that trusts Intel's root.")


def _not_sealed(problem: str) -> StrongroomError:
    hint = "Only a broker that was made with `init --stewards` gives such receipts."
    return invalid(f"{problem} A sealed broker was required.", hint)


def _sealed_lines(brokers: list[SealedBroker], simulated: bool) -> list[str]:
    if not brokers:
        return []
    lines = ["These are the stewards' word:", *(f"  {claim}" for claim in findings.STEWARDS_WORD)]
    for broker in brokers:
        lines += ["", "The sealed broker:", output.details(findings.broker_facts(broker))]
    return [*lines, "", *findings.sealed_advice(simulated)]


def _sealed_fields(brokers: list[SealedBroker], simulated: bool) -> dict[str, object]:
    return {
        "sealed": bool(brokers),
        "stewards_word": findings.STEWARDS_WORD if brokers else [],
        "advice": findings.sealed_advice(simulated) if brokers else [],
    }


def _bundle(file: Path, trust: Trust, kept: list[Checkpoint], hardware: bool, sealed: bool) -> None:
    with file.open("rb") as opened, progress.bar("Verifying the bundle"):
        found = verify_bundle(opened, trust, kept)
    _require_hardware(hardware, found.simulated)
    if sealed and not found.sealed:
        some = "The bundle has a receipt with no quote of its broker, and no cosignatures."
        raise _not_sealed(some if found.period.ended else "The bundle has no receipt to show it.")
    period = found.period
    document = {
        "simulated": found.simulated,
        "trust_fingerprint": trust.fingerprint,
        "from": iso(period.start),
        "to": iso(period.end),
        "receipts": len(period.ended),
        "unfinished": sorted(period.unfinished),
        "images": len(period.images),
        "log_entries": found.checkpoint.size,
        "last_logged": found.last_time,
        "checkpoints_matched": len(kept),
        "not_reopened": found.not_reopened,
        "releases": found.releases,
    }
    last = min(period.end, datetime.fromisoformat(found.last_time))
    span = f"from {iso(period.start)} to {iso(last)}"
    verdict = f"Valid then: every receipt that the log has {span} is here, and verifies."
    word = "The times, and that the log has every run and ends here, are the broker's word."
    if found.sealed:
        word = "That the log has every run and ends here is the broker's word."
    lines = [*[output.SIMULATED] * found.simulated, output.details(document), "", verdict, word]
    lines += _sealed_lines(found.sealed, found.simulated)
    brokers = {"brokers": [*map(findings.broker_facts, found.sealed)]}
    sealing = _sealed_fields(found.sealed, found.simulated)
    output.answer(document | brokers | sealing, "\n".join(lines))

"""Checking a receipt or a bundle, for the command and for `strongroom.verify`.

It loads neither gRPC nor the host package, and contacts nobody. Each check gives what was found,
and the same as the document that `verify --json` prints.
"""

import hashlib
import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from strongroom._arguments import wrong_usage
from strongroom._audit.evidence import Document, content_of
from strongroom._files import read_bytes
from strongroom._workspace import SIMULATED
from strongroom_attestation.dcap.pki import iso
from strongroom_attestation.log import merkle
from strongroom_attestation.log.checkpoint import Checkpoint
from strongroom_attestation.log.replay import Replay
from strongroom_attestation.receipt import findings, mandates
from strongroom_attestation.receipt.beyond import measure_image, valid_now
from strongroom_attestation.receipt.bundle import VerifiedBundle, verify_bundle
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
from strongroom_proto.errors import Code, StrongroomError

ReplayFile = Callable[[Replay, Path], Checkpoint]  # the command's shows its progress


@dataclass(frozen=True, kw_only=True)
class Beside:
    """What a receipt is to be tied to."""

    disclosure: Document | None = None
    result: Document | None = None
    output: Path | None = None
    linked: Sequence[Document] = ()
    image: Path | None = None
    collateral: Mapping[str, bytes] | None = None
    log: Path | None = None


@dataclass(frozen=True, kw_only=True)
class Required:
    hardware: bool
    sealed: bool


def is_bundle(document: Document) -> bool:
    if isinstance(document, bytes):
        return document.startswith(b"PK")
    with document.open("rb") as opened:
        return document.is_file() and opened.read(2) == b"PK"


def check_receipt(
    receipt: Document,
    trust: Trust,
    kept: list[Checkpoint],
    beside: Beside,
    required: Required,
    replay_file: ReplayFile,
) -> tuple[Verified, dict[str, Any]]:
    """Raises unless it was valid then. The caller must act on the document's `valid_now`."""
    opens = _disclosure(None if beside.output else beside.disclosure, beside.result)
    found = verify_receipt(content_of(receipt, MAX_RECEIPT), trust, opens)
    _require_hardware(required.hardware, found.simulated)
    if required.sealed and not found.sealed:
        raise _not_sealed("The receipt has no quote of its broker, and no cosignatures.")
    steps = [("trust file", trust.fingerprint), *found.steps]
    if beside.output:
        steps.append(("output", _output(found, beside.disclosure, beside.output)))
    for linked in beside.linked:
        other = verify_receipt(content_of(linked, MAX_RECEIPT), trust)
        steps.append(("link", link(found.logged, other.logged)))
    if beside.image:
        steps.append(("image", _image(found, beside.image)))
    steps += _history(found, trust, kept, beside.log, replay_file)
    now, why = None, "not judged; give today's --collateral"
    if beside.collateral is not None:
        now, why = valid_now(found, beside.collateral, datetime.now(UTC))
    said, word = findings.facts(found), findings.brokers_word(found, with_log=bool(beside.log))
    brokers = [found.sealed] if found.sealed else []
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
    return found, document


def check_bundle(
    bundle: Document, trust: Trust, kept: list[Checkpoint], beside: Beside, required: Required
) -> tuple[VerifiedBundle, dict[str, Any]]:
    if beside != Beside():
        raise wrong_usage(
            "A bundle takes only --checkpoint. The options for other files work only with a "
            "single receipt."
        )
    with bundle.open("rb") if isinstance(bundle, Path) else io.BytesIO(bundle) as opened:
        found = verify_bundle(opened, trust, kept)
    _require_hardware(required.hardware, found.simulated)
    if required.sealed and not found.sealed:
        some = "The bundle has a receipt with no quote of its broker, and no cosignatures."
        raise _not_sealed(
            some
            if found.period.ended
            else "The bundle has no receipt, so it cannot show that the broker is sealed."
        )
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
        "restores": found.restores,
    }
    brokers = {"brokers": [*map(findings.broker_facts, found.sealed)]}
    return found, document | brokers | _sealed_fields(found.sealed, found.simulated)


def _disclosure(file: Document | None, result: Document | None) -> Disclosure | None:
    if result is not None and file is None:
        raise wrong_usage(
            "--result needs --disclosure too, because the disclosure has the salt for the "
            "result's hash."
        )
    given = Disclosure.read(content_of(file, MAX_DISCLOSURE)) if file is not None else None
    if given and result is not None:
        return replace(given, values={**given.values, "result": content_of(result, MAX_DISCLOSURE)})
    return given


def _output(found: Verified, disclosure: Document | None, top: Path) -> str:
    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    if disclosure is None:
        raise wrong_usage("--output needs the --disclosure that `dataset get` saved with it.")
    files = {path.relative_to(top).as_posix(): path for path in top.rglob("*") if not path.is_dir()}
    digests = {name: digest(file) for name, file in (files if top.is_dir() else {"": top}).items()}
    return opened_output(found.logged, found.outputs, content_of(disclosure, 1 << 16), digests)


def _image(found: Verified, folder: Path) -> str:
    def read(path: str, _: str) -> bytes:
        return (folder / path).read_bytes() if (folder / path).is_file() else b""

    if not (folder / "agent.manifest").is_file():
        message = f"{folder} is not an image: it has no agent.manifest."
        hint = "`strongroom image build --out` and `strongroom agent export --image` save an image."
        raise wrong_usage(message, hint)
    measured, paths = measure_image(read_bytes(folder / "agent.manifest"), read)
    if measured != (wanted := found.logged.entries[0].get("mrenclave", "no code")):
        raise invalid(
            f"The receipt is for the measurement {wanted}, but the image measures {measured}."
        )
    there = {
        path.relative_to(folder).as_posix()
        for path in folder.glob("image/**/*")
        if not path.is_dir()
    }
    if extra := sorted(there - paths):
        raise invalid(f"The folder has {extra[0]!r}, which is not in the measured image.")
    return f"{folder} has that measurement"


def _history(
    found: Verified, trust: Trust, kept: list[Checkpoint], log: Path | None, replay_file: ReplayFile
) -> list[tuple[str, str]]:
    own, entries, said = found.logged.checkpoint, found.logged.entries, []
    if log:
        last = replay_file(replay := Replay(trust.log_key, [own, *kept], saved=True), log)
        for mandate in mandates.claims(found.logged):
            mandates.require_logged(mandate, replay.history)
        said.append(("checkpoint", f"it is part of {log}, whose {last.size} entries replay"))
        if releases := replay.history.releases_between(entries[0]["index"], entries[-1]["index"]):
            said.append(("release", f"the log says that {', then '.join(releases)} was serving"))
    for checkpoint in kept:
        if not log and checkpoint.size != own.size:
            raise wrong_usage(
                f"The receipt's checkpoint has {own.size} entries, but the one given with "
                f"--checkpoint has {checkpoint.size}.",
                "To link the two, give --log, or get the receipt again with `runs receipt "
                "--checkpoint`.",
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
        message = f"{SIMULATED} Hardware was required."
        raise StrongroomError(Code.PROOF_INVALID, message, "Use a broker that trusts Intel's root.")


def _not_sealed(problem: str) -> StrongroomError:
    hint = "Only a broker that was made with `init --stewards` gives such receipts."
    return invalid(f"{problem} A sealed broker was required.", hint)


def _sealed_fields(brokers: list[SealedBroker], simulated: bool) -> dict[str, object]:
    return {
        "sealed": bool(brokers),
        "stewards_word": findings.STEWARDS_WORD if brokers else [],
        "advice": findings.sealed_advice(simulated) if brokers else [],
    }

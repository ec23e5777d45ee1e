"""`strongroom.verify`, which needs no profile, no broker and no gRPC."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from strongroom._arguments import wrong_usage
from strongroom._audit import checks, evidence
from strongroom._audit.evidence import Document
from strongroom._files import file_errors
from strongroom_attestation.log.checkpoint import MAX_NOTE, Checkpoint
from strongroom_attestation.log.replay import Replay
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.text import decode

File = str | os.PathLike[str] | bytes


@dataclass(frozen=True, kw_only=True)
class Verification:
    """What a receipt or a bundle proves. For a bundle, the first four fields are empty."""

    id: str
    """The id of the run, the key release or the refusal."""
    outcome: str
    """Such as `succeeded`, `failed` or `refused`: a refusal has a valid receipt too."""
    agent: str
    """The agent's name and version, for display. To identify the code, use `mrenclave`."""
    mrenclave: str
    simulated: bool
    """True if the enclave was simulated, so no hardware protected the data."""
    sealed: bool
    """True if the broker is sealed and its stewards cosigned the log."""
    details: dict[str, Any] = field(repr=False)
    """Everything that `strongroom verify --json` prints, including the broker's unproved claims."""


def verify(
    receipt: File,
    trust: File,
    *,
    disclosure: File | None = None,
    result: File | None = None,
    output: str | os.PathLike[str] | None = None,
    linked: Sequence[File] = (),
    image: str | os.PathLike[str] | None = None,
    collateral: str | os.PathLike[str] | None = None,
    checkpoints: Sequence[File] = (),
    log: str | os.PathLike[str] | None = None,
    require_hardware: bool = False,
    require_sealed: bool = False,
) -> Verification:
    """Verify a receipt or a bundle offline, or raise StrongroomError.

    A `File` is a path, or the content as bytes, like `Run.receipt`. `trust` is a file from `trust
    export` or `steward trust`. The keyword arguments match the options of `strongroom verify`. With
    `collateral`, this also raises if the machine would not be accepted today.
    """
    with file_errors():
        trusted = evidence.read_trust(_document(trust, "trust"))
        notes = [
            evidence.content_of(checkpoint, 2 * MAX_NOTE + 2)
            for checkpoint in _documents(checkpoints, "checkpoints")
        ]
        kept = [
            evidence.open_checkpoint(decode(note, "The checkpoint"), trusted.log_key)
            for note in notes
        ]
        beside = checks.Beside(
            disclosure=None if disclosure is None else _document(disclosure, "disclosure"),
            result=None if result is None else _document(result, "result"),
            output=None if output is None else Path(output),
            linked=_documents(linked, "linked"),
            image=None if image is None else Path(image),
            collateral=None if collateral is None else evidence.read_collateral(Path(collateral)),
            log=None if log is None else Path(log),
        )
        required = checks.Required(hardware=require_hardware, sealed=require_sealed)
        if checks.is_bundle(given := _document(receipt, "receipt")):
            _, details = checks.check_bundle(given, trusted, kept, beside, required)
        else:
            _, details = checks.check_receipt(given, trusted, kept, beside, required, _replay)
    if details.get("valid_now") is False:
        message = f"The receipt was valid then, but is not now: {details['valid_now_because']}."
        hint = "To check only whether it was valid at the time, leave out `collateral`."
        raise StrongroomError(Code.ATTESTATION_REFUSED, message, hint)
    return Verification(
        **{name: details.get(name, "") for name in ("id", "outcome", "agent", "mrenclave")},
        simulated=details["simulated"],
        sealed=details["sealed"],
        details=details,
    )


def _document(given: object, name: str) -> Document:
    if isinstance(given, bytes):
        return given
    if isinstance(given, str) and (given.startswith("{") or "\n" in given):
        message = f"`{name}` looks like a file's content, but a string is treated as a path."
        hint = "Give the content as bytes."
        raise wrong_usage(message, hint)
    if not isinstance(given, str | os.PathLike):
        message = f"`{name}` must be a path or bytes, and not {type(given).__name__}."
        raise wrong_usage(message, "A run's receipt is `run.receipt`.")
    return Path(given)


def _documents(given: Sequence[File], name: str) -> tuple[Document, ...]:
    is_one = isinstance(given, str | bytes | os.PathLike)
    return tuple(_document(one, name) for one in ([given] if is_one else given))


def _replay(replay: Replay, log: Path) -> Checkpoint:
    return evidence.replayed(replay, evidence.lines_in(log))

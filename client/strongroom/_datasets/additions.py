"""What both `dataset add` and `Client.add_dataset` do. Nothing here prints or prompts."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from strongroom._arguments import wrong_usage
from strongroom._broker.connection import Connection
from strongroom._datasets import uploads
from strongroom._datasets.pseudonyms import columns
from strongroom._datasets.sender import PATIENCE, Progress
from strongroom._datasets.sources import csv_warnings, kinds
from strongroom._datasets.uploads import Added
from strongroom.records import AddedDataset
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.limits import check_name
from strongroom_proto.v1 import dataset_pb2 as pb
from strongroom_wire.age import AgeError
from strongroom_wire.age.keys import Recipient

_KEY_TYPES = {
    None: pb.KEY_TYPE_UNSPECIFIED,
    "hybrid": pb.KEY_TYPE_HYBRID,
    "x25519": pb.KEY_TYPE_X25519,
}


def add(
    broker: Connection,
    name: str,
    source: object = None,
    *,
    from_command: str | Sequence[str] | None = None,
    file_name: str | None = None,
    append: bool = False,
    replace: Iterable[str] = (),
    pseudonymise: Iterable[str] | Mapping[str, str] = (),
    drop: Iterable[str] = (),
    pseudonym_key: str | os.PathLike[str] | None = None,
    recovery: Iterable[str] = (),
    key_type: str | None = None,
    retry: float = PATIENCE,
    home: str | os.PathLike[str] | None = None,
    notice: Callable[[str], None] = lambda _: None,
    progress: Progress = lambda *_: None,
) -> Added:
    """`notice` is told each warning and note as it arises, and what passes meanwhile."""
    check_name(name, "dataset")
    if source is None and from_command is None:
        message = "Give the data to add: a path, an s3:// address or a command."
        hint = "For an empty dataset that an agent will write, use `strongroom dataset create`."
        raise wrong_usage(message, hint)
    if source is not None and from_command is not None:
        message = "Give either a source or a command, but not both."
        hint = "A source is a path or an s3:// address."
        raise wrong_usage(message, hint)
    if key_type not in _KEY_TYPES:
        raise wrong_usage(f"{quoted(key_type)} is not a key type.", "Use hybrid or x25519.")
    hide, own = _hidden_columns(pseudonymise, drop), [*map(_recipient, _each(recovery))]
    if pseudonym_key and not (hide and hide.columns):
        message = "--pseudonym-key works only with --pseudonymise."
        raise wrong_usage(message, "Name the columns with --pseudonymise.")
    with ExitStack() as stack, broker.errors():
        if from_command is None:
            found = kinds.of_source(source, stack, hiding=bool(hide))
        else:
            found = kinds.of_command(from_command, stack, notice)
        found = found if file_name is None else kinds.named(found, file_name)
        added = uploads.add_dataset(
            broker,
            name,
            found,
            append=append,
            replace=_each(replace),
            key_type=_KEY_TYPES[key_type],
            recovery=own,
            patience=retry,
            notice=notice,
            progress=progress,
            hide=hide,
            key_file=Path(pseudonym_key) if pseudonym_key else None,
            home=home,
        )
        warnings = [*found.warnings, *csv_warnings.oddities(found.files)]
        notes = [] if added.proposal else _notes(broker, added, append, own, key_type, found.folder)
    for line in (*(f"Warning: {warning}" for warning in warnings), *notes):
        notice(line)
    return dataclasses.replace(
        added, warnings=[*added.warnings, *warnings], notes=[*added.notes, *notes]
    )


def conclude(broker: Connection, added: Added) -> AddedDataset:
    """Signs for the uploader under a quorum, as the command does."""
    if added.proposal:
        _sign(broker, added)
    return AddedDataset(
        name=added.dataset.name,
        id=added.dataset.id,
        version=None if added.proposal else added.dataset.latest.number,
        proposal=added.proposal or None,
        uploaded_files=added.uploaded_files,
        uploaded_bytes=added.uploaded_bytes,
        left_out=tuple(added.left_out),
        warnings=tuple(added.warnings),
        notices=tuple(added.notes),
    )


def _sign(broker: Connection, added: Added) -> None:
    """Nobody reads the proposal first, so it must be an upload to this dataset, and no more."""
    from strongroom._policy import reviews

    try:
        with broker.errors():
            motion = (proposed := reviews.fetch(broker, added.proposal)).motion
            is_this_upload = (motion.kind, motion.dataset) == ("upload", added.dataset.id)
            if not (is_this_upload and proposed.keeps_governance):
                message = "The broker's proposal is not this upload, so it was not signed."
                raise StrongroomError(Code.PROOF_INVALID, message, "Tell the operator.")
            reviews.sign(broker, proposed)
    except StrongroomError as error:
        error.hint += (
            " The upload is waiting for signatures: strongroom proposals show "
            f"{quoted(added.proposal)}"
        )
        raise


def _notes(
    broker: Connection,
    added: Added,
    append: bool,
    own: Sequence[Recipient],
    key_type: str | None,
    from_a_folder: bool,
) -> list[str]:
    name, latest, notes = added.dataset.name, added.dataset.latest, []
    parts = (
        uploads.recoverable(broker, f"{name}@{latest.number}", latest.file_count) if append else []
    )
    if not all(parts) and (own or any(parts)):
        notes.append(
            f"You could recover only {sum(parts)} of this version's {len(parts)} parts. To be "
            "able to recover all of them, upload everything again with --recovery and without "
            "--append."
        )
    if own and not own[0].post_quantum and not key_type and latest.number == 1:
        notes.append("The recovery key is not post-quantum, so neither is this dataset's key.")
    if latest.folder and (added.was_a_file or not from_a_folder):
        notes.append(
            f"The dataset is now a folder: agents must open '{name}/FILE' instead of '{name}'."
        )
    if append and latest.number == 1 and added.uploaded_files:
        notes.append(f"There was no '{name}' to append to, so this is a new dataset.")
    return notes


def _hidden_columns(
    pseudonymise: Iterable[str] | Mapping[str, str], drop: Iterable[str]
) -> pb.Pseudonyms | None:
    if isinstance(pseudonymise, Mapping):
        pairs = (f"{column}={kind}".replace('"', '""') for column, kind in pseudonymise.items())
        pseudonymise = [f'"{pair}"' for pair in pairs]
    replaced, dropped = _each(pseudonymise), _each(drop)
    return columns.parse(replaced, dropped) if replaced or dropped else None


def _each(given: Iterable[str]) -> list[str]:
    return [given] if isinstance(given, str) else [*given]


def _recipient(key: str) -> Recipient:
    """The message never repeats it, as it may be a private key."""
    try:
        return Recipient.parse(key.strip())
    except AgeError as error:
        message = f"A recovery recipient cannot be used: {error}."
        hint = "Give the public key that `age-keygen -y KEYFILE` prints."
        raise wrong_usage(message, hint) from None

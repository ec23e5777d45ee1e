"""Making a version of a dataset from the files that were found: whole, appended or replaced."""

import os
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from strongroom._broker.connection import Connection, pages
from strongroom._datasets.pseudonyms import hidden_files
from strongroom._datasets.sender import PATIENCE, HiddenFile, LocalFile, Progress, Sender, Span
from strongroom._datasets.sources.folders import found_at
from strongroom._datasets.sources.origins import File, Found, subject
from strongroom._files import first_few
from strongroom_proto import limits, pseudonyms, replacing
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import dataset_pb2 as pb
from strongroom_proto.v1 import lifecycle_pb2
from strongroom_proto.v1.pseudonym_pb2 import GetTableRecipientRequest
from strongroom_wire.age.keys import Recipient

_PAGE = 500
_NAME_IT = (
    "Put new rows in a file of their own with --file-name, for example named after the date. To "
    "replace a file, also name it with --replace. For a full export, leave out --append."
)
_MIXING = (
    "Make the recovery key with `age-keygen -pq` for a post-quantum dataset, and without -pq for "
    "a classic one."
)


@dataclass(frozen=True)
class Added:
    dataset: pb.Dataset
    uploaded_files: int
    uploaded_bytes: int
    was_a_file: bool = False
    resumed_bytes: int = 0  # of those, what the broker had from an earlier attempt
    proposal: str = ""  # if set, nothing is added until that passes
    left_out: Sequence[str] = ()  # paths within the folder
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()


def add_dataset(
    broker: Connection,
    name: str,
    source: Path | Found,
    *,
    append: bool,
    replace: Sequence[str] = (),
    key_type: "pb.KeyType.ValueType",
    recovery: Sequence[Recipient] = (),
    patience: float = PATIENCE,
    notice: Callable[[str], None] = lambda _: None,
    progress: Progress = lambda *_: None,
    hide: pb.Pseudonyms | None = None,
    key_file: Path | None = None,
    home: str | os.PathLike[str] | None = None,
) -> Added:
    """`recovery` can open the files too. Its kind of key is the default for a new dataset.

    `hide` names the columns to pseudonymise or drop, and `key_file` has the key for their tokens.
    """
    source = found_at(source, bool(hide)) if isinstance(source, Path) else source
    found, left_out, notes = source.files, source.left_out, list[str]()

    def note(text: str) -> None:
        notes.append(text)
        notice(text)

    replacing.check(replace, append)
    replacing.require_restated(replace, sorted(found))
    if left_out:
        notice(f"Left out, as they are system or lock files and not data: {first_few(left_out)}.")
    kinds = {pb.KEY_TYPE_HYBRID if key.post_quantum else pb.KEY_TYPE_X25519 for key in recovery}
    kinds |= {key_type} - {pb.KEY_TYPE_UNSPECIFIED}
    if len(kinds) > 1:
        message = (
            "The dataset's key and its recovery keys must all be post-quantum, or all classic."
        )
        raise StrongroomError(Code.INVALID_ARGUMENT, message, _MIXING)
    hint = _MIXING if recovery else "Leave out --key-type."
    get_or_create = partial(_get_or_create, broker, name, next(iter(kinds), key_type), hint)
    # A file in which columns cannot be hidden must not leave an empty dataset behind. Nor must a
    # producer that fails at its start.
    for origin in found.values():
        if not isinstance(origin, Path) and not origin.is_file():
            origin.open("rb")
    dataset = _get_if_any(broker, name) if hide else get_or_create()
    _require_same_columns(dataset, hide)
    header = pb.CreateDatasetVersionRequest.Header(dataset=name, folder=source.folder)
    header.append_to = dataset.latest.number if append else 0
    header.replace.extend(replace)
    if source.unnamed and header.append_to and not replace:
        (origin,) = found.values()
        found = {_only_path(broker, dataset, origin): origin}
    held = _held_files(broker, header, {*found} - replacing.matching(replace, sorted(found)))
    if header.append_to and not replace:
        count = dataset.latest.file_count + len(found) - len(held)
        limits.check_at_most(count, limits.MAX_FILES, "The number of files", "")
    with ExitStack() as stack:
        files, warnings = {path: LocalFile(file) for path, file in found.items()}, []
        if hide:
            key = hidden_files.key_for(dataset, key_file, home)
            header.pseudonyms.MergeFrom(hide)
            header.pseudonyms.key_id = key.id if hide.columns else ""
            pseudonyms.check(header.pseudonyms)
            sizes = {
                path: sum(segment.size_bytes for segment in held[path].segments) for path in held
            }
            hidden = stack.enter_context(hidden_files.hide(found, hide, key, sizes, progress))
            files = {path: HiddenFile(found[path], file) for path, file in hidden.files.items()}
            for warning in (warnings := hidden.warnings):
                notice(f"Warning: {warning}")
        for path, stored in held.items():
            files[path] = files[path].rereadable(stack)
            _require_start(files[path], stored, source.unnamed)
        if not (files := {path: file for path, file in files.items() if not file.is_sent}):
            return Added(dataset, 0, 0, left_out=left_out, warnings=warnings, notes=notes)

        recipient, table = (get_or_create() if hide else dataset).recipient, {}
        if hide and hide.columns:
            table[pseudonyms.TABLE_PATH] = HiddenFile(
                Path(pseudonyms.TABLE_PATH), hidden.table, _table_recipient(broker, name)
            )
            if not (key_file or dataset.pseudonyms.key_id):
                note(
                    f"The pseudonym key is in {key.keep(home)}. Back it up: later uploads need it."
                )
        recipients = [Recipient.parse(recipient), *recovery]
        sender = Sender(broker, header, files | table, recipients, notice, progress)
        sender.before_commit = source.require_unchanged
        after = sender.send(patience)
    sent = sum(span.size for file in files.values() for span in file.spans[file.in_version :])
    was_file = not sender.proposal and dataset.HasField("latest") and not dataset.latest.folder
    facts = was_file, sender.resumed_bytes, sender.proposal, left_out, warnings, notes
    return Added(after, len(files), sent, *facts)


def recoverable(broker: Connection, reference: str, files: int = 0) -> list[bool]:
    """Of each age file in that version, whether this identity could get it back."""
    request = lifecycle_pb2.RecoverDatasetRequest(dataset=reference, list_only=True)
    if files > limits.MAX_FILES_AT_ONCE:  # a broker that takes so many can count them
        request.count_only = True
        (count,) = (reply.count for reply in broker.lifecycle.RecoverDataset(request))
        return [number < count.recoverable for number in range(count.parts)]
    return [reply.part.recoverable for reply in broker.lifecycle.RecoverDataset(request)]


def _get_or_create(
    broker: Connection, name: str, key_type: "pb.KeyType.ValueType", hint: str
) -> pb.Dataset:
    try:
        with broker.errors():
            request = pb.CreateDatasetRequest(name=name, key_type=key_type)
            return broker.datasets.CreateDataset(request).dataset
    except StrongroomError as error:
        if error.code != Code.ALREADY_EXISTS:
            raise
    dataset = broker.datasets.GetDataset(pb.GetDatasetRequest(name=name)).dataset
    hybrid = Recipient.parse(dataset.recipient).post_quantum
    if key_type and hybrid != (key_type == pb.KEY_TYPE_HYBRID):
        kind = "post-quantum" if hybrid else "classic"
        message = f"The dataset '{name}' already has another kind of key: a {kind} key."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
    return dataset


def _get_if_any(broker: Connection, name: str) -> pb.Dataset:
    try:
        with broker.errors():
            return broker.datasets.GetDataset(pb.GetDatasetRequest(name=name)).dataset
    except StrongroomError as error:
        if error.code != Code.NOT_FOUND:
            raise
    return pb.Dataset(name=name)


def _require_same_columns(dataset: pb.Dataset, hide: pb.Pseudonyms | None) -> None:
    """The broker checks too, but by then some of the files would be on their way."""
    if dataset.HasField("pseudonyms"):
        pseudonyms.require_same_columns(dataset.name, dataset.pseudonyms, hide or pb.Pseudonyms())
    elif hide and dataset.HasField("latest"):
        raise pseudonyms.has_plain_versions(dataset.name)


def _table_recipient(broker: Connection, name: str) -> Recipient:
    request = GetTableRecipientRequest(dataset=name)
    return Recipient.parse(broker.pseudonyms.GetTableRecipient(request).recipient)


def _held_files(
    broker: Connection, header: pb.CreateDatasetVersionRequest.Header, paths: Collection[str]
) -> dict[str, pb.DatasetFile]:
    """Those of these paths that the version which is appended to has."""
    if not header.append_to or not paths:
        return {}
    version = f"{header.dataset}@{header.append_to}"
    request = pb.ListDatasetFilesRequest(dataset=version, page_size=_PAGE)
    if len(paths) <= _PAGE:
        request.paths.extend(paths)
    listed = pages(broker.datasets.ListDatasetFiles, request)
    return {file.path: file for page in listed for file in page.files if file.path in paths}


def _only_path(broker: Connection, dataset: pb.Dataset, stream: File) -> str:
    """A stream with no name can only continue a dataset's one file.

    As a new file it could add rows twice: nothing tells new rows from a restated or repeated
    export.
    """
    if dataset.latest.file_count != 1:
        message = f"{subject(stream)} needs a file name to be appended to '{dataset.name}'."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, _NAME_IT)
    request = pb.ListDatasetFilesRequest(dataset=f"{dataset.name}@{dataset.latest.number}")
    return broker.datasets.ListDatasetFiles(request).files[0].path


def _require_start(file: LocalFile, held: pb.DatasetFile, unnamed: bool) -> None:
    """Appending never changes or drops a byte."""
    if not all(segment.sha256 for segment in held.segments):
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            f"Another owner uploaded '{held.path}', or the broker is sealed, so {file.path} "
            "cannot be compared with it.",
            _NAME_IT
            if unnamed
            else "If a dataset has a quorum, append only new files, or replace this file with "
            "--replace. An ordinary broker can also compare files that only you uploaded.",
        )
    spans = [Span(segment.size_bytes, segment.sha256) for segment in held.segments]
    file.in_version = len(spans)
    if file.match(spans) < len(spans):
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            f"{subject(file.path)} does not start with what the dataset holds as '{held.path}'.",
            _NAME_IT
            if unnamed
            else "Put new rows in a file with a new name, use --replace to replace a file or "
            "folder, or leave out --append to make a version from only these files.",
        )

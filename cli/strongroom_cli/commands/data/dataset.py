from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from strongroom import _listing, _uploads
from strongroom._connection import pages
from strongroom._pseudonyms.columns import parse as parse_columns
from strongroom_cli import output, progress
from strongroom_cli.arguments import age_keys
from strongroom_cli.arguments.options import DatasetName, Repeated, wrong_usage
from strongroom_cli.commands.data import ledgers, pipelines, retention
from strongroom_cli.commands.data.pseudonyms import KeyFile
from strongroom_cli.commands.policy import proposing
from strongroom_cli.commands.policy.grants import COLUMNS, grants_of
from strongroom_cli.invocation import JSON, PROFILE, command, connect
from strongroom_proto.limits import check_name
from strongroom_proto.pseudonyms import as_options
from strongroom_proto.text import format_size
from strongroom_proto.v1 import dataset_pb2 as pb

_SHAPE = ("folder", "file_count", "size_bytes")  # not given for what a run wrote
_DATES = ("keep_until", "destroy_after", "destroy_time")


class KeyType(StrEnum):
    HYBRID = "hybrid"
    X25519 = "x25519"


@command(PROFILE, JSON)
def add(
    name: DatasetName,
    source: Annotated[Path, typer.Argument(help="A file, a folder, or - for stdin.")],
    append: Annotated[
        bool, typer.Option("--append", help="Keep the latest version, and upload only what is new.")
    ] = False,
    key_type: Annotated[
        KeyType | None, typer.Option(help="For a new dataset. [default: hybrid, post-quantum]")
    ] = None,
    recovery: Annotated[
        list[str] | None,
        typer.Option(metavar="AGE_KEY|@FILE", help="Also seal to this recipient of your own."),
    ] = None,
    retry: Annotated[
        float,
        typer.Option(min=0, metavar="SECONDS", help="How long a large upload waits out a failure."),
    ] = 60,
    pseudonymise: Annotated[
        Repeated,
        typer.Option(
            metavar="COLUMN[=KIND],...", help="Replace these columns' values with tokens."
        ),
    ] = None,
    drop: Annotated[
        Repeated, typer.Option(metavar="COLUMN,...", help="Leave these columns out.")
    ] = None,
    key_file: KeyFile = None,
) -> None:
    """Seal files on this machine, and upload them as a new version. If cut, run it again.

    Examples:
        strongroom dataset add ledger ledger.csv
        strongroom dataset add ledger 2027/ --append
        strongroom dataset add ledger ledger.csv --recovery @own-key.pub
        strongroom dataset add ledger ledger.csv --pseudonymise payer=account,payee=account,name
    """

    check_name(name, "dataset")
    source = Path("/dev/stdin") if str(source) == "-" else source
    kind = pb.KeyType.Value(f"KEY_TYPE_{key_type.name if key_type else 'UNSPECIFIED'}")
    own = age_keys.read_recipients(recovery or [])
    if key_file and not pseudonymise:
        message = "--pseudonym-key hides nothing by itself."
        raise wrong_usage(message, "Name the columns with --pseudonymise.")
    hide = parse_columns(pseudonymise or (), drop or ()) if pseudonymise or drop else None
    with connect() as broker, progress.bar(f"Sealing {name}", "bytes") as bar:
        added = _uploads.add_dataset(
            broker,
            name,
            source,
            append=append,
            key_type=kind,
            recovery=own,
            patience=retry,
            notice=output.notice,
            progress=bar.at,
            hide=hide,
            key_file=key_file,
        )
        latest = added.dataset.latest
        compare = append and not added.proposal
        parts = _uploads.recoverable(broker, f"{name}@{latest.number}") if compare else []
    output.notices(f"Warning: {oddity}" for oddity in ledgers.oddities(source))
    fields = _fields(added.dataset) | {
        "uploaded_files": added.uploaded_files,
        "uploaded_bytes": added.uploaded_bytes,
        "resumed_bytes": added.resumed_bytes,
        "left_out": list(added.left_out),
        "warnings": list(added.warnings),
    }
    if added.proposal:
        with connect() as broker:
            return proposing.sign_own(broker, added.proposal, fields)
    if not all(parts) and (own or any(parts)):
        output.notice(
            f"You could recover only {sum(parts)} of this version's {len(parts)} parts. For all, "
            "add the whole again with --recovery and without --append."
        )
    if own and not own[0].post_quantum and not key_type and latest.number == 1:
        output.notice("The recovery key is not post-quantum, so neither is this dataset's.")
    count = output.counted(latest.file_count, "file")
    whole = f"{name}@{latest.number}: {count}, {format_size(latest.size_bytes)}"
    text = f"Sealed {whole}." if added.uploaded_files else f"Nothing is new. The latest is {whole}."
    if append and added.uploaded_files:
        count = output.counted(added.uploaded_files, "file")
        text += f" Uploaded {format_size(added.uploaded_bytes)} in {count}."
    if latest.folder and (added.was_a_file or not source.is_dir()):
        output.notice(f"It is a folder: agents open '{name}/FILE', and no longer '{name}'.")
    if append and latest.number == 1 and added.uploaded_files:
        output.notice(f"There was no '{name}' to append to, so this is a new dataset.")
    return output.answer(fields, text)


@command(PROFILE, JSON)
def list_(
    destroyed: Annotated[bool, typer.Option("--destroyed", help="List those instead.")] = False,
) -> None:
    """List datasets.

    Examples:
        strongroom dataset list
        strongroom dataset list --destroyed
    """
    with connect() as broker:
        rows = [*map(_fields, _listing.datasets(broker, destroyed))]
    columns = ["name", "version", "file_count", "size_bytes", "owners"]
    columns += [date for date in (*_DATES, "erase_time") if any(row[date] for row in rows)]
    output.listing("datasets", rows, columns)


@command(PROFILE, JSON)
def show(name: DatasetName) -> None:
    """Show a dataset and its versions. With --json, also its age recipient.

    Examples:
        strongroom dataset show ledger
    """
    with connect() as broker:
        dataset = broker.datasets.GetDataset(pb.GetDatasetRequest(name=name)).dataset
        found = pages(
            broker.datasets.ListDatasetVersions, pb.ListDatasetVersionsRequest(dataset=name)
        )
        versions = [output.plain(version) for page in found for version in page.versions]
    fields, hidden = _fields(dataset), dataset.pseudonyms
    shown = {key: fields[key] for key in ("name", "id", "owners", *_DATES)}
    summary = output.details(shown | {"hides": as_options(hidden), "pseudonym key": hidden.key_id})
    if fields["destroy_after"] or fields["destroy_time"]:
        summary += f"\n{retention.fate_of_derived(fields['keep_derived'])}"
    writer = [key for key in ("run_id", "erase_time") if any(version[key] for version in versions)]
    table = output.table(versions, ("number", *_SHAPE, "create_time", *writer))
    output.answer(fields | {"versions": versions}, f"{summary}\n\n{table}")


@command(PROFILE, JSON)
def files(version: pipelines.Version) -> None:
    """List the uploaded files of a version, by default the latest, or of a proposal.

    Examples:
        strongroom dataset files ledger
        strongroom dataset files ledger@2 --json
        strongroom dataset files ledger@PROPOSAL
    """
    request = pb.ListDatasetFilesRequest(dataset=version, page_size=500)
    with connect() as broker:
        rows = [
            {"path": file.path, "size_bytes": sum(each.size_bytes for each in file.segments)}
            for page in pages(broker.datasets.ListDatasetFiles, request)
            for file in page.files
        ]
    output.listing("files", rows, ("path", "size_bytes"))


@command(PROFILE, JSON)
def grants(name: DatasetName) -> None:
    """List what `grant` has permitted on a dataset. `policy show` has the whole policy.

    Examples:
        strongroom dataset grants ledger
    """
    with connect() as broker:
        output.listing("grants", grants_of(broker, name), COLUMNS)


def _fields(dataset: pb.Dataset) -> dict[str, Any]:
    fields, latest = output.plain(dataset), dataset.latest
    del fields["latest"]
    shape = {field: None if latest.run_id else getattr(latest, field) for field in _SHAPE}
    erased = output.plain(latest)["erase_time"]
    return fields | {"version": latest.number, "erase_time": erased} | shape

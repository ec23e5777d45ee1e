from enum import StrEnum
from typing import Annotated, Any

import typer

from strongroom import _listing
from strongroom._connection import pages
from strongroom._importing import adding
from strongroom_cli import output, progress
from strongroom_cli.arguments import age_keys
from strongroom_cli.arguments.options import DatasetName, Repeated
from strongroom_cli.commands.data import pipelines, retention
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
    source: Annotated[
        str | None, typer.Argument(help="A file, a folder, s3://BUCKET/PREFIX, or - for stdin.")
    ] = None,
    from_command: Annotated[
        str | None,
        typer.Option(
            metavar="COMMAND",
            help="Run this command in bash and upload its output, instead of SOURCE.",
        ),
    ] = None,
    file_name: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="The path to use inside the dataset. End a folder's path with /."
        ),
    ] = None,
    append: Annotated[
        bool,
        typer.Option(
            "--append", help="Keep the files of the latest version, and upload only what is new."
        ),
    ] = False,
    replace: Annotated[
        Repeated,
        typer.Option(
            metavar="PATH",
            help="With --append: replace this file, this folder, or every path that matches "
            "PREFIX*.",
        ),
    ] = None,
    key_type: Annotated[
        KeyType | None,
        typer.Option(
            help="The type of a new dataset's key. [default: hybrid, which is post-quantum]"
        ),
    ] = None,
    recovery: Annotated[
        list[str] | None,
        typer.Option(
            metavar="AGE_KEY|@FILE",
            help="Also encrypt to this age key of your own, for `dataset recover`.",
        ),
    ] = None,
    retry: Annotated[
        float,
        typer.Option(
            min=0, metavar="SECONDS", help="How long a large upload keeps retrying after a failure."
        ),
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
    """Encrypt files on this machine, and upload them as a new version.

    If the upload is interrupted, run the same command again.

    Examples:
        strongroom dataset add ledger ledger.csv
        strongroom dataset add ledger 2027/ --append
        strongroom dataset add ledger restated/ --append --replace day=2027-01-05
        strongroom dataset add ledger s3://exports/ledger/2027/
        strongroom dataset add ledger --from-command 'psql --csv -c "TABLE ledger"'
        strongroom dataset add ledger - --append --file-name 2027-01-05.csv
        strongroom dataset add ledger ledger.csv --recovery @own-key.pub
        strongroom dataset add ledger ledger.csv --pseudonymise payer=account,payee=account,name
    """
    own = age_keys.read_recipients(recovery or [])
    check_name(name, "dataset")
    with connect() as broker, progress.bar(f"Sealing {name}", "bytes") as bar:
        added = adding.add(
            broker,
            name,
            "/dev/stdin" if source == "-" else source,
            from_command=from_command,
            file_name=file_name,
            append=append,
            replace=replace or (),
            pseudonymise=pseudonymise or (),
            drop=drop or (),
            pseudonym_key=key_file,
            recovery=[key.encode() for key in own],
            key_type=key_type,
            retry=retry,
            notice=output.notice,
            progress=bar.at,
        )
    latest = added.dataset.latest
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
    count = output.counted(latest.file_count, "file")
    whole = f"{name}@{latest.number}: {count}, {format_size(latest.size_bytes)}"
    text = f"Sealed {whole}." if added.uploaded_files else f"Nothing is new. The latest is {whole}."
    if append and added.uploaded_files:
        count = output.counted(added.uploaded_files, "file")
        text += f" Uploaded {format_size(added.uploaded_bytes)} in {count}."
    return output.answer(fields, text)


@command(PROFILE, JSON)
def list_(
    destroyed: Annotated[
        bool, typer.Option("--destroyed", help="List destroyed datasets instead.")
    ] = False,
) -> None:
    """List datasets.

    Examples:
        strongroom dataset list
        strongroom dataset list --destroyed
    """
    with connect() as broker:
        rows = [*map(_fields, _listing.datasets(broker, destroyed))]
    columns = ["name", "version", "file_count", "size_bytes", "owners"]
    columns += [
        date for date in (*_DATES, "erase_time", "close_time") if any(row[date] for row in rows)
    ]
    output.listing("datasets", rows, columns)


@command(PROFILE, JSON)
def show(name: DatasetName) -> None:
    """Show a dataset and its versions. --json also gives its age recipient.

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
    rare = "run_id", "erase_time", "withdraw_time", "close_time"
    writer = [key for key in rare if any(version[key] for version in versions)]
    table = output.table(versions, ("number", *_SHAPE, "create_time", *writer))
    output.answer(fields | {"versions": versions}, f"{summary}\n\n{table}")


@command(PROFILE, JSON)
def files(version: pipelines.Version) -> None:
    """List the uploaded files of a version or a proposal. The default is the latest version.

    Examples:
        strongroom dataset files ledger
        strongroom dataset files ledger@2 --json
        strongroom dataset files ledger@PROPOSAL
    """
    request = pb.ListDatasetFilesRequest(dataset=version, page_size=500)
    with connect() as broker:
        rows = [
            {"path": file.path, "size_bytes": sum(segment.size_bytes for segment in file.segments)}
            | ({"replaced": True} if file.replaced else {})
            for page in pages(broker.datasets.ListDatasetFiles, request)
            for file in page.files
        ]
    if any("replaced" in row for row in rows):
        rows = [row | {"replaced": "replaced" in row} for row in rows]
    output.listing("files", rows, [*rows[0]])


@command(PROFILE, JSON)
def grants(name: DatasetName) -> None:
    """List a dataset's grants. `policy show` prints its whole policy.

    Examples:
        strongroom dataset grants ledger
    """
    with connect() as broker:
        output.listing("grants", grants_of(broker, name), COLUMNS)


def _fields(dataset: pb.Dataset) -> dict[str, Any]:
    fields, latest = output.plain(dataset), dataset.latest
    del fields["latest"]
    shape = {field: None if latest.run_id else getattr(latest, field) for field in _SHAPE}
    ended = {time: output.plain(latest)[time] for time in ("erase_time", "close_time")}
    return fields | {"version": latest.number} | ended | shape

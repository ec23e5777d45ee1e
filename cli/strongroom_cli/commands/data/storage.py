from typing import Annotated

import typer

from strongroom_cli import output
from strongroom_cli.invocation import JSON, PROFILE, command, connect
from strongroom_proto.text import format_size
from strongroom_proto.v1.dataset_pb2 import AbandonUploadRequest, GetStorageUsageRequest

_KINDS = "dataset_bytes", "output_bytes", "agent_bytes", "unfinished_bytes"


@command(PROFILE, JSON)
def usage(
    identity: Annotated[
        str,
        typer.Argument(help="Show another identity's usage. This needs the admin or auditor role."),
    ] = "",
) -> None:
    """Show what counts against an identity's storage quota.

    Examples:
        strongroom storage usage
        strongroom storage usage alice
    """
    with connect() as broker:
        found = broker.datasets.GetStorageUsage(GetStorageUsageRequest(identity=identity))
    fields = output.plain(found)
    quota = f"of {format_size(found.quota_bytes)}" if found.quota_bytes else "and has no quota"
    parts = [
        f"{found.identity} uses {format_size(found.used_bytes)} {quota}.",
        output.details({kind: fields[kind] for kind in _KINDS}),
        *(
            output.table(rows, [*rows[0]])
            for kind in ("datasets", "uploads")
            if (rows := fields[kind])
        ),
    ]
    output.answer(fields, "\n\n".join(parts))


@command(PROFILE, JSON)
def abandon(dataset: str) -> None:
    """Delete your unfinished upload to a dataset. Finished versions are kept.

    Examples:
        strongroom storage abandon ledger
    """
    with connect() as broker:
        done = broker.datasets.AbandonUpload(AbandonUploadRequest(dataset=dataset))
    text = f"Abandoned the upload to '{dataset}', which frees {format_size(done.freed_bytes)}."
    output.answer(output.plain(done), text)

"""The `dataset` commands for what runs write."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from strongroom._datasets.downloads import download
from strongroom_cli import output, progress
from strongroom_cli.arguments import names
from strongroom_cli.commands.runs import results
from strongroom_cli.invocation import JSON, PROFILE, command, connect
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.private import write_private
from strongroom_proto.v1 import dataset_pb2 as pb

Version = Annotated[str, typer.Argument(metavar="DATASET[@VERSION]", autocompletion=names.datasets)]


@command(PROFILE, JSON)
def create(name: str) -> None:
    """Create an empty dataset that runs can write to.

    Examples:
        strongroom dataset create flagged
    """
    with connect() as broker:
        made = broker.datasets.CreateDataset(pb.CreateDatasetRequest(name=name)).dataset
    text = (
        f"Made {name}. To let an agent write it, and its caller download it:\n"
        f"  strongroom grant INPUT --agent AGENT --output {name} --download {name}"
    )
    output.answer({"name": made.name, "id": made.id}, text)


@command(PROFILE, JSON)
def get(
    version: Version,
    path: Annotated[Path, typer.Argument(help="A new file or folder.")],
    disclosure: Annotated[
        Path | None,
        typer.Option(
            dir_okay=False, help="Save the proof that links the files to the run that wrote them."
        ),
    ] = None,
) -> None:
    """Download a version, decrypted.

    Its policy must permit this, and so must the policy of every dataset that it was made from.

    Examples:
        strongroom dataset get flagged flagged.csv
        strongroom dataset get flagged@2 flagged.csv --disclosure disclosure.json
    """
    results.require_places(path, disclosure)
    if disclosure and disclosure.exists():
        message = f"{disclosure} exists, and nothing is overwritten."
        raise StrongroomError(Code.ALREADY_EXISTS, message, "Name a new file.")
    with connect() as broker, progress.bar(f"Getting {version}", "bytes") as bar:
        header = download(broker, version, path, lambda done: bar.at(done, 0))
    if disclosure and header.disclosure:
        write_private(disclosure, header.disclosure)
    elif disclosure:
        output.notice(
            f"Nothing was saved in {disclosure}: the broker has no run to link this version to."
        )
    fields = output.plain(header) | {"path": str(path)}
    del fields["disclosure"]
    written = f", which {header.run_id} wrote," * bool(header.run_id)
    text = f"Saved {version.partition('@')[0]}@{header.version}{written} in {path}."
    output.answer(fields, output.marked(text, header.simulated))


@command(PROFILE, JSON)
def lineage(version: Version) -> None:
    """Show the runs and datasets that a version was made from.

    Examples:
        strongroom dataset lineage flagged@2
    """
    with connect() as broker:
        found = broker.datasets.GetLineage(pb.GetLineageRequest(dataset=version))
    said = {"bound by": list(found.bound_by), "binds": list(found.descendants)}
    output.answer(output.plain(found), "\n".join([*_tree(found), "", output.details(said)]))
    if found.cut_short:
        output.notice(
            "The lineage is longer than shown. To see more, run this command on a version at the "
            "end of a branch."
        )


def _tree(found: pb.GetLineageResponse) -> Iterator[str]:
    below: dict[str, list[str]] = {}
    labels = {}
    for step in found.steps:
        below.setdefault(step.wrote or step.parent_id, []).append(step.run_id)
        below[step.run_id] = list(step.inputs)
        verb = "written by" if step.wrote else "which called"
        labels[step.run_id] = f"{verb} {step.agent}@{step.mrenclave[:16]} in {step.run_id}"
    waiting, seen = [(found.version, "", "")], set()
    while waiting:
        node, own, inherited = waiting.pop()
        repeated = node in seen and node in below
        yield own + labels.get(node, node) + " (see above)" * repeated
        seen.add(node)
        for place, child in enumerate(reversed(() if repeated else below.get(node, ()))):
            branch, trunk = ("|- ", "|  ") if place else ("`- ", "   ")
            waiting.append((child, inherited + branch, inherited + trunk))

"""The commands of `dataset` that keep it, end it, and get it back."""

import os
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from strongroom_cli import output, progress
from strongroom_cli.arguments import consent
from strongroom_cli.arguments.consent import Yes
from strongroom_cli.arguments.options import DatasetName, parsed, wrong_usage
from strongroom_cli.arguments.times import parse_time
from strongroom_cli.commands.policy import proposing
from strongroom_cli.invocation import JSON, PROFILE, command, connect
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import check_path
from strongroom_proto.v1 import lifecycle_pb2 as pb
from strongroom_proto.v1.dataset_pb2 import GetDatasetRequest

_LONGEST_NAME = 255

KeepDerived = Annotated[
    bool, typer.Option("--keep-derived", help="Keep the versions that runs made from this dataset.")
]


@command(PROFILE, JSON)
def retain(
    name: DatasetName,
    keep_until: Annotated[
        str,
        typer.Option(
            metavar="TIME",
            help="Nobody can destroy the dataset before this time. The time can only be moved "
            "later.",
        ),
    ] = "",
    destroy_after: Annotated[
        str,
        typer.Option(metavar="TIME|never", help="The broker destroys the dataset at this time."),
    ] = "",
    keep_derived: KeepDerived = False,
    yes: Yes = False,
) -> None:
    """Set a dataset's retention period. A TIME is written like 90d or 2033-01-31.

    Examples:
        strongroom dataset retain ledger --keep-until 2033-01-31 --destroy-after 2034-01-31
        strongroom dataset retain ledger --destroy-after never
    """
    if not keep_until and not destroy_after:
        raise wrong_usage("No date was given.", "Use --keep-until or --destroy-after.")
    request = pb.SetRetentionRequest(dataset=name, keep_derived=keep_derived)
    if destroy_after == "never":
        request.never_destroy = True
    elif destroy_after:
        request.destroy_after.CopyFrom(parsed(parse_time, destroy_after, "--destroy-after"))
    if keep_until:
        request.keep_until.CopyFrom(parsed(parse_time, keep_until, "--keep-until"))
        if not yes:
            until = parsed(
                lambda _: output.plain(request)["keep_until"], keep_until, "--keep-until"
            )
            consent.require(f"Nobody will be able to destroy '{name}' until {until}.", "yes")
    with connect() as broker:
        if proposal := broker.lifecycle.SetRetention(request).proposal:
            proposing.sign_own(broker, proposal)
            return
        now = output.plain(broker.datasets.GetDataset(GetDatasetRequest(name=name)).dataset)
    dates = {key: now[key] for key in ("name", "keep_until", "destroy_after")}
    text = output.details(dates | {"destroy_after": now["destroy_after"] or "never"})
    if now["destroy_after"]:
        text += f"\n{fate_of_derived(now['keep_derived'])}"
    output.answer(dates | {"keep_derived": now["keep_derived"]}, text)


def fate_of_derived(keep_derived: bool) -> str:
    return (
        "Versions that runs made from it "
        f"{'are kept' if keep_derived else 'are destroyed with it'}."
    )


@command(PROFILE, JSON)
def destroy(name: DatasetName, keep_derived: KeepDerived = False, yes: Yes = False) -> None:
    """Permanently erase a dataset's key, its files, and everything that runs made from it.

    Examples:
        strongroom dataset destroy ledger
        strongroom dataset destroy ledger --keep-derived
    """
    request = pb.DestroyDatasetRequest(dataset=name, keep_derived=keep_derived)
    with connect() as broker:
        if not yes:
            plan = broker.lifecycle.DestroyDataset(
                pb.DestroyDatasetRequest(dataset=name, keep_derived=keep_derived, dry_run=True)
            )
            warning = f"This permanently erases every version of '{name}', and {_runs(plan)}."
            lines = [warning, *_reach(plan)]
            if plan.derived_count and not keep_derived:
                lines.append("To keep the versions that were made from it, give --keep-derived.")
            consent.require("\n".join(lines), name)
            request.id = plan.id
            request.shown.CopyFrom(plan.shown)
        if (done := broker.lifecycle.DestroyDataset(request)).proposal:
            proposing.sign_own(broker, done.proposal)
            return
    lines = [f"Destroyed '{name}', and {_runs(done)}. Its record is now '{done.name}'."]
    if not done.erased:
        output.notice(
            "Some of the data is still in the broker's files. The broker keeps trying to erase "
            "it, prints the reason in its own output, and logs dataset.erased when it succeeds."
        )
    output.answer(output.plain(done), "\n".join(lines + _reach(done)))


@command(PROFILE, JSON)
def withdraw(
    version: Annotated[str, typer.Argument(metavar="DATASET@VERSION")],
    with_appends: Annotated[
        bool,
        typer.Option(
            "--with-appends", help="Also withdraw later appends that include this version's files."
        ),
    ] = False,
    keep_derived: Annotated[
        bool,
        typer.Option(
            "--keep-derived",
            help="Keep the results and versions that runs made from this version usable.",
        ),
    ] = False,
    yes: Yes = False,
) -> None:
    """Permanently close one bad version, and what runs made from it. Nothing is erased.

    Examples:
        strongroom dataset withdraw ledger@3
        strongroom dataset withdraw ledger@3 --with-appends --keep-derived
    """
    request = pb.WithdrawDatasetVersionRequest(
        dataset=version, with_appends=with_appends, keep_derived=keep_derived, dry_run=True
    )
    with connect() as broker:
        if not yes:
            plan = broker.lifecycle.WithdrawDatasetVersion(request)
            consent.require(f"This permanently closes {_withdrawn(request, plan)}", version)
        request.dry_run = False
        if (done := broker.lifecycle.WithdrawDatasetVersion(request)).proposal:
            proposing.sign_own(broker, done.proposal)
            return
    output.answer(output.plain(done), f"Withdrew {_withdrawn(request, done)}")


@command(PROFILE, JSON)
def recover(
    name: Annotated[str, typer.Argument(help="The dataset: NAME or NAME@VERSION.")],
    folder: Annotated[
        Path, typer.Argument(help="A new folder. Each file is saved in it as VERSION/PATH.age.")
    ],
) -> None:
    """Download the encrypted files that you uploaded with --recovery.

    Examples:
        strongroom dataset recover ledger sealed/
    """
    if os.path.lexists(folder):
        raise StrongroomError(Code.ALREADY_EXISTS, f"{folder} already exists.")
    saved: dict[str, list[str]] = {}
    withheld: dict[str, list[int]] = {}
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (
        connect() as broker,
        tempfile.TemporaryDirectory(dir=folder.parent) as temporary,
        progress.bar(f"Recovering {name}", "bytes") as bar,
    ):
        draft = target = Path(temporary, "draft")
        replies = broker.lifecycle.RecoverDataset(pb.RecoverDatasetRequest(dataset=name))
        for reply in bar.counting(replies, size=lambda piece: len(piece.data)):
            if not (part := reply.part).path:
                with target.open("ab") as file:
                    file.write(reply.data)
            elif part.recoverable:
                segment = f".{part.segment:05}" if part.segment else ""
                top = f"{part.version:06}{segment}"
                target = draft / (place := _new_file(draft, top, check_path(part.path)))
                saved.setdefault(part.path, []).append(str(folder / place))
                if place.parts[0] != top:
                    output.notice(f"Names clash, so {part.path} is saved as {folder / place}.")
            elif part.segment <= 1:
                withheld.setdefault(part.path, []).append(part.version)
        draft.rename(folder)
    output.notices(
        f"You cannot recover {path}, as added in version {', '.join(map(str, versions))}."
        for path, versions in withheld.items()
    )
    lines = [f"Saved in {folder}. Open each file with: age -d -i KEYFILE FILE"]
    for path, parts in saved.items():
        if path in withheld:
            lines.append(
                f"{path} is INCOMPLETE. Only these parts were recovered: {' '.join(parts)}"
            )
        elif len(parts) > 1:
            lines.append(
                f"To get {path}, decrypt these parts and join them in order: {' '.join(parts)}"
            )
    output.answer({"files": saved, "withheld": withheld}, "\n".join(lines))
    raise typer.Exit(1 if saved.keys() & withheld.keys() else 0)


def _new_file(folder: Path, top: str, path: str) -> Path:
    """Creates TOP/PATH.age, or if that is taken, TOP_/PATH.age. A file `a` takes `a.age/` too."""
    fits = len(f"{Path(path).name}.age".encode()) <= _LONGEST_NAME
    place = Path(top, path + ".age" * fits)
    try:
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        (folder / place).touch(exist_ok=False)
    except (FileExistsError, NotADirectoryError):
        return _new_file(folder, f"{top}_", path)
    return place


def _withdrawn(
    request: pb.WithdrawDatasetVersionRequest, outcome: pb.WithdrawDatasetVersionResponse
) -> str:
    name = request.dataset.partition("@")[0]
    appends = f", and the appends up to {name}@{outcome.last}" * (outcome.last > outcome.first)
    fate = (
        "stay usable" if request.keep_derived else "are closed too, unless you give --keep-derived"
    )
    lines = [
        f"{name}@{outcome.first}{appends}.",
        f"From now on '{name}' means {name}@{outcome.latest}."
        if outcome.latest
        else f"'{name}' is left with no version.",
        f"The results and versions that runs made from it {fate}.",
        *[f"Unfinished runs that are stopped: {len(outcome.stopped_runs)}."]
        * bool(outcome.stopped_runs),
        "Nothing is erased: only `dataset destroy` does that.",
    ]
    return "\n".join(lines)


def _runs(outcome: pb.DestroyDatasetResponse) -> str:
    runs = output.counted(outcome.erased_runs, "run")
    return f"the tasks, results and transcripts of {runs}"


def _reach(outcome: pb.DestroyDatasetResponse) -> list[str]:
    lists = {
        "Made from it, and erased with it": outcome.erased_versions,
        "Made from it, and kept under its policy": outcome.descendants,
        "Made from it, closed, and erased when retention ends": outcome.retained_versions,
    }
    lines = [f"{title}: {', '.join(names)}." for title, names in lists.items() if names]
    if unlisted := outcome.derived_count - sum(map(len, lists.values())):
        lines.append(f"Made from it, and not listed: {output.counted(unlisted, 'more version')}.")
    if outcome.stopped_runs:
        lines.append(f"Unfinished runs that are stopped: {len(outcome.stopped_runs)}.")
    if outcome.retained_runs:
        lines.append(f"Runs that keep their content until retention ends: {outcome.retained_runs}.")
    if outcome.retained_by:
        lines.append(f"The retention period is set by {', '.join(outcome.retained_by)}.")
    if outcome.backups:
        lines.append(
            "Backups that may still contain the dataset and its key, until you delete them: "
            f"{outcome.backups}."
        )
    return lines

from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer

from strongroom._audit import broker_log
from strongroom._broker.connection import Connection
from strongroom._broker.witness import Witness
from strongroom._files import open_exclusively
from strongroom_attestation.log.checkpoint import Checkpoint
from strongroom_attestation.log.replay import Replay
from strongroom_attestation.receipt import findings
from strongroom_cli import output, progress
from strongroom_cli.arguments.options import INT32, OnlyAgent, OnlyDataset, wrong_usage
from strongroom_cli.arguments.times import Since, Until, period
from strongroom_cli.commands.audit import evidence
from strongroom_cli.commands.audit.events import Feed
from strongroom_cli.commands.audit.following import follow_log
from strongroom_cli.commands.audit.mirror import Mirror
from strongroom_cli.invocation import JSON, PROFILE, command, connect, dial
from strongroom_cli.rows import COLUMNS, to_csv
from strongroom_proto.private import writing

Interval = Annotated[
    float,
    typer.Option(
        min=0.05,
        max=86400,
        metavar="SECONDS",
        help="How long to wait between checks for new entries.",
    ),
]


@command(PROFILE, JSON)
def list_(
    dataset: OnlyDataset = "",
    agent: OnlyAgent = "",
    caller: Annotated[str, typer.Option(metavar="NAME", help="Only for this identity.")] = "",
    run: Annotated[str, typer.Option(metavar="ID", help="Only for this run or receipt.")] = "",
    session: Annotated[
        str,
        typer.Option(
            metavar="ID",
            help="Only for this session, its calls, and the runs that those calls started.",
        ),
    ] = "",
    outcome: Annotated[
        str,
        typer.Option(
            help="Only with this outcome: succeeded, failed, refused, released, read, permitted, "
            "granted, denied or raised."
        ),
    ] = "",
    since: Since = "",
    until: Until = "",
    limit: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=INT32,
            help="List at most this many entries. [default: 100, or all with --csv]",
        ),
    ] = None,
    csv: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Save the entries in this CSV file.")
    ] = None,
) -> None:
    """List log entries, newest first.

    Examples:
        strongroom log list --limit 20
        strongroom log list --run RUN
        strongroom log list --dataset ledger --outcome refused --from 7d --csv refusals.csv
    """
    filters = {"dataset": dataset, "agent": agent, "caller": caller, "outcome": outcome}
    filters |= {"run": run, "session": session}
    most = limit or (INT32 if csv else 100)
    with connect() as broker:
        within = period(since, until) if since or until else None
        entries = broker_log.entries(broker, within, newest_first=True, **filters)
        found = list(islice(entries, most + 100))  # only a receipt's first entry has its names
    names = {_story(entry): entry["names"] for entry in found if "names" in entry}
    rows = [
        broker_log.row({"names": names.get(_story(entry), {})} | entry) for entry in found[:most]
    ]
    if csv:
        csv.write_bytes(to_csv(rows, COLUMNS))
        output.answer(
            {"file": str(csv), "rows": len(rows)}, f"Saved {output.counted(len(rows), 'row')}."
        )
    elif output.as_json:
        output.document({"entries": found[:most]})
    else:
        output.listing("entries", rows, COLUMNS)
    if found[most:]:
        output.notice("There are older entries: raise --limit to see them.")


@command(PROFILE, JSON)
def show(index: Annotated[int, typer.Argument(help="The entry's index, from `log list`.")]) -> None:
    """Print one whole entry, as the broker reports it. The entry is not verified.

    Examples:
        strongroom log show 42
    """
    with connect() as broker:
        entry = broker_log.entry(broker, index)
    output.show(entry)


@command(PROFILE, JSON)
def checkpoint(file: Annotated[Path, typer.Argument(dir_okay=False)]) -> None:
    """Save the latest checkpoint. Keep it, with its date, where the broker cannot change it.

    Examples:
        strongroom log checkpoint april.txt
    """
    with dial() as broker:
        latest = Witness(broker).look()
    file.write_bytes(latest.note.encode())
    _say(latest, f"Saved in {file}")


@command(PROFILE, JSON)
def accept(
    file: Annotated[
        Path,
        typer.Argument(
            dir_okay=False,
            help="A new file, in which to save the checkpoint from before the restore.",
        ),
    ],
) -> None:
    """After a restore, accept the broker's log as it is now, and save the old checkpoint as
    evidence.

    Examples:
        strongroom log accept before-restore.txt
    """
    with dial() as broker:
        latest, problem = Witness(broker).accept(file)
    if not problem:
        text = (
            "The log extends the last checkpoint that this machine saw, so there is nothing to "
            "accept."
        )
    else:
        text = (
            f"{problem}\nAccepted the log as it is, with {latest.size} entries. {file} has the "
            "checkpoint from before: give that file to an auditor."
        )
    document = {"accepted": bool(problem), "problem": problem, "size": latest.size}
    output.answer(document | {"file": str(file) if problem else None}, text)


@command(PROFILE, JSON)
def export(file: Annotated[Path, typer.Argument(dir_okay=False)]) -> None:
    """Save the broker's whole log and a checkpoint, for `log verify`.

    Examples:
        strongroom log export log.jsonl
    """
    with dial() as broker, writing(file) as saved, progress.bar("Exporting", "entries") as bar:
        saved.writelines(bar.counting(broker_log.brokers_lines(broker)))
    output.answer({"file": str(file)}, f"Saved the log in {file}.")


@command(PROFILE, JSON)
def verify(
    file: Annotated[
        Path | None, typer.Argument(help="A file from `log export`. [default: the broker's log]")
    ] = None,
    trust: evidence.OptionalTrust = None,
    checkpoints: evidence.Checkpoints = None,
) -> None:
    """Verify a whole log, and report any entry that was edited, dropped or rolled back.

    Examples:
        strongroom log verify
        strongroom log verify log.jsonl --trust trust.json --checkpoint april.txt
    """
    key = evidence.read_trust(trust).log_key if trust else None
    if file:
        if not key:
            raise wrong_usage(
                "To verify an exported log, give --trust.",
                "`strongroom trust export` saves a trust file.",
            )
        kept = evidence.read_checkpoints(checkpoints, key)
        last = evidence.replay_file(replay := Replay(key, kept, saved=True), file)
    else:
        with dial() as broker:
            witness = Witness(broker)
            key = key or witness.key
            kept = witness.kept() + evidence.read_checkpoints(checkpoints, key)
            with progress.bar("Replaying", "entries") as bar:
                lines = bar.counting(broker_log.brokers_lines(broker))
                last = evidence.replayed(replay := Replay(key, kept), lines)
    output.notices(findings.restores(restores := replay.history.restores))
    verdict = f"The log is valid, and extends {output.counted(len(kept), 'earlier checkpoint')}"
    _say(last, verdict, restores=restores)


@command(PROFILE, JSON)
def watch(
    mirror: Annotated[
        Path,
        typer.Argument(
            dir_okay=False,
            help="A file for the copy of the log, which this command keeps up to date.",
        ),
    ],
    trust: evidence.TrustFile,
    interval: Interval = 10,
    once: Annotated[bool, typer.Option("--once", help="Update the copy once, then exit.")] = False,
) -> None:
    """Follow the log as an independent monitor. Exits with 3 if the log is ever rewritten.

    Examples:
        strongroom log watch mirror.jsonl --trust trust.json
    """
    output.as_json &= once  # a follower never has one document to print
    replay, shown = Replay(evidence.read_trust(trust).log_key), None

    def catch_up(broker: Connection) -> None:
        nonlocal shown
        reported = len(kept.restores) if shown else 0
        if (latest := kept.catch_up(broker)) != shown:
            output.notices(findings.restores(kept.restores[reported:]))
            _say(shown := latest, "Consistent", restores=kept.restores)

    with open_exclusively(mirror):  # a second monitor would cut off what this one has added
        kept = Mirror(mirror, replay)
        follow_log(catch_up, interval, once)


@command(PROFILE)
def events(
    cursor: Annotated[
        Path | None,
        typer.Option(
            dir_okay=False,
            help="A file that records the last entry printed, so that the next start resumes "
            "there.",
        ),
    ] = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep printing new entries until stopped.")
    ] = False,
    interval: Interval = 2,
) -> None:
    """Print log entries as OCSF JSON lines. After a crash, entries may repeat but are never
    skipped.

    Examples:
        strongroom log events --cursor siem.cursor --follow >> events.jsonl
    """
    follow_log(Feed(cursor).print_new, interval, once=not follow)


def _story(entry: dict[str, Any]) -> object:
    """What it shares with the entries whose names it can use."""
    return entry.get("receipt") or entry.get("session") or entry["index"]


def _say(latest: Checkpoint, verdict: str, **more: object) -> None:
    document = {"size": latest.size, "root": latest.root.hex(), "checkpoint": latest.note}
    output.answer(document | more, f"{verdict}: {latest.size} entries, root {latest.root.hex()}.")

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from strongroom._broker import lists
from strongroom._broker.witness import Witness
from strongroom._runs import run_calls
from strongroom_cli import output
from strongroom_cli.arguments.options import INT32, OnlyAgent, OnlyDataset, RunId
from strongroom_cli.arguments.times import Since, Until
from strongroom_cli.commands.audit.evidence import read_checkpoint
from strongroom_cli.commands.runs import results, revealing
from strongroom_cli.invocation import JSON, PROFILE, command, connect
from strongroom_proto.v1 import run_pb2 as pb
from strongroom_wire.channel import MAX_DIAGNOSTICS

State = StrEnum("State", "PENDING RUNNING SUCCEEDED FAILED REFUSED CANCELLED")


@command(PROFILE, JSON)
def list_(
    agent: OnlyAgent = "",
    state: Annotated[State | None, typer.Option(help="Only runs in this state.")] = None,
    dataset: OnlyDataset = "",
    caller: Annotated[str, typer.Option(metavar="NAME", help="Only runs by this caller.")] = "",
    since: Since = "",
    until: Until = "",
    limit: Annotated[
        int, typer.Option(min=1, max=INT32, help="List at most this many runs.")
    ] = 100,
) -> None:
    """List runs, newest first. Authors also see how the runs of their agents ended.

    With --dataset, runs on data that was made from that dataset are included. Dates are in UTC.

    Examples:
        strongroom runs list
        strongroom runs list --dataset ledger --caller app --from 2027-01-01 --to 2027-01-31
        strongroom runs list --agent aml --state failed --limit 10
    """
    with connect() as broker:
        runs = lists.runs(broker, agent, state or "", limit + 1, dataset, caller, since, until)
    columns = ("run_id", "state", "agent", "mrenclave", "caller", "simulated", "create_time")
    rows = [results.run_fields(run) | {"ending": _ending(run)} for run in runs[:limit]]
    output.listing("runs", rows, (*columns, "ending"))
    if runs[limit:]:
        output.notice("There are older runs: raise --limit to see them.")


@command(PROFILE, JSON)
def show(run_id: RunId) -> None:
    """Show a run's record.

    Examples:
        strongroom runs show RUN
    """
    with connect() as broker:
        _show(broker.runs.GetRun(pb.GetRunRequest(id=run_id)).run)


@command(PROFILE, JSON)
def result(run_id: RunId, out: results.Out = None, reveal: revealing.Reveal = False) -> None:
    """Wait for a run to end, and print its result.

    Examples:
        strongroom runs result RUN
        strongroom runs result RUN --out result.json
    """
    with connect() as broker:
        *_, last = broker.runs.WatchRun(pb.WatchRunRequest(id=run_id))
        run_calls.raise_if_failed(last.run)
        content = run_calls.read(broker, run_id, pb.RUN_PART_RESULT)
        content = revealing.revealed(broker, run_id, content, reveal)
    results.deliver(last.run, *content, out)


@command(PROFILE, JSON)
def receipt(
    receipt_id: Annotated[
        str,
        typer.Argument(metavar="RUN", help="A run's id, or another receipt id from `log list`."),
    ],
    file: Annotated[Path, typer.Argument(dir_okay=False)],
    disclosure: results.Disclosure = None,
    checkpoint: Annotated[
        Path | None,
        typer.Option(
            help="Prove the receipt against this checkpoint, which you saved after the run."
        ),
    ] = None,
) -> None:
    """Save the receipt of a run, a key release or a refusal.

    Examples:
        strongroom runs receipt RUN receipt.json
        strongroom runs receipt RUN receipt.json --disclosure disclosure.json
    """
    results.require_places(file, disclosure)
    with connect() as broker:
        size = read_checkpoint(checkpoint, Witness(broker).key).size if checkpoint else 0
        results.save_proofs(broker, receipt_id, file, disclosure, size)
    output.answer({"id": receipt_id, "file": str(file)}, f"Saved the receipt in {file}.")


@command(PROFILE, JSON)
def logs(run_id: RunId) -> None:
    """Print what a finished run printed, and its traceback, if policy permits.

    Examples:
        strongroom runs logs RUN
    """
    with connect() as broker:
        run = broker.runs.GetRun(pb.GetRunRequest(id=run_id)).run
        _, printed = run_calls.read(broker, run_id, pb.RUN_PART_DIAGNOSTICS)
    if run.simulated:
        output.notice(output.SIMULATED)
    if len(printed) >= MAX_DIAGNOSTICS:
        output.notice(f"Only the last {MAX_DIAGNOSTICS >> 10} KiB of the agent's output were kept.")
    text = printed.decode(errors="replace")
    document = {"run_id": run.id, "simulated": run.simulated, "logs": text}
    output.answer(document, text.removesuffix("\n"))


@command(PROFILE, JSON)
def cancel(run_id: RunId) -> None:
    """Stop a run and its enclave.

    Examples:
        strongroom runs cancel RUN
    """
    with connect() as broker:
        _show(broker.runs.CancelRun(pb.CancelRunRequest(id=run_id)).run)


def _ending(run: pb.Run) -> str:
    """Why it gave no result, in a few words."""
    failure = run.failure
    place = f"{failure.file}:{failure.line}" if failure.file else ""
    return " ".join(filter(None, (run.error.reason, failure.exception, place)))


def _show(run: pb.Run) -> None:
    fields = results.run_fields(run)
    flat = fields | {"inputs": results.inputs_of(run), "attestation": None, "error": None}
    flat |= (fields["attestation"] or {}) | (fields["error"] or {})
    del flat["failure"]  # the message says it
    output.answer(fields, output.details(flat))

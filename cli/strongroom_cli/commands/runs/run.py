import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from strongroom._broker.connection import Connection
from strongroom._runs import run_calls
from strongroom._runs.batches.runner import MAX_PARALLEL, Job
from strongroom_cli import output
from strongroom_cli.arguments import age_keys, names
from strongroom_cli.arguments.inputs import read_task
from strongroom_cli.arguments.options import AgentName, Task, parsed, wrong_usage
from strongroom_cli.commands.runs import batch, pieces, results, revealing
from strongroom_cli.commands.runs.conversation import converse
from strongroom_cli.invocation import JSON, PROFILE, command, connect
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.text import parse_seconds
from strongroom_proto.v1 import run_pb2 as pb

_LONGEST_WAIT = 7 * 86400


@command(PROFILE, JSON)
def run(
    agent: AgentName,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            metavar="[NAME=]DATASET[@VERSION]",
            help="A dataset that the agent opens as NAME. May be repeated.",
            autocompletion=names.named_datasets,
        ),
    ] = None,
    outputs: Annotated[
        list[str] | None,
        typer.Option(
            "--output",
            metavar="[NAME=]DATASET",
            help="The dataset that receives what the agent creates as NAME. May be repeated.",
        ),
    ] = None,
    task: Task = "{}",
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="Stop the run after this long.")
    ] = "",
    expect: Annotated[
        str,
        typer.Option(
            metavar="MRENCLAVE", help="Refuse to run unless the agent has this measurement."
        ),
    ] = "",
    recipient: Annotated[
        str, typer.Option(metavar="AGE_KEY|@FILE", help="Encrypt the result to this age recipient.")
    ] = "",
    idempotency_key: Annotated[
        str,
        typer.Option(
            metavar="KEY",
            help="If the command is repeated with the same key, return the first outcome instead "
            "of running again.",
        ),
    ] = "",
    detach: Annotated[
        bool,
        typer.Option(
            "--detach", help="Print the run's id and return, without waiting for the result."
        ),
    ] = False,
    interactive: Annotated[
        bool,
        typer.Option(
            "--interactive", help="Open a session, and send each line of stdin to it as a task."
        ),
    ] = False,
    tasks: Annotated[
        Path | None,
        typer.Option(
            "--batch",
            metavar="FILE|-",
            help="Run each line of FILE as a task, and write the results to --out. Repeat the "
            "command to resume.",
        ),
    ] = None,
    parallel: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=MAX_PARALLEL,
            metavar="N",
            help="With --batch: how many tasks to run at once. [default: 4]",
        ),
    ] = None,
    isolate: Annotated[
        bool, typer.Option("--isolate", help="With --batch: give each task its own enclave.")
    ] = False,
    stream: Annotated[
        bool,
        typer.Option(
            "--stream",
            help="Print what the agent emits while it runs. With --json, each piece is one line.",
        ),
    ] = False,
    out: results.Out = None,
    receipt: results.Receipt = None,
    disclosure: results.Disclosure = None,
    reveal: revealing.Reveal = False,
) -> None:
    """Run an agent in an attested enclave, and print its result.

    Examples:
        strongroom run aml --input ledger=ledger --task '{"over": 500}' --receipt receipt.json
        strongroom run aml --input ledger=ledger@2 --task @task.json --json
        strongroom run analyst --input ledger --task @question.json --stream
        strongroom run screen --input ledger --output flagged --detach
        strongroom run aml --input ledger --batch tasks.jsonl --out results.jsonl
        strongroom run aml --input ledger --interactive
    """
    seconds = min(parsed(parse_seconds, timeout, "--timeout"), _LONGEST_WAIT) if timeout else None
    if interactive and (task != "{}" or idempotency_key or detach or out or receipt or disclosure):
        message = "--interactive reads its tasks from stdin and prints each result."
        hint = (
            "Leave out --task, --idempotency-key, --detach, --out, --receipt and --disclosure. "
            "To save a receipt afterwards, see `runs receipt`."
        )
        raise wrong_usage(message, hint)
    if tasks and outputs:
        message = "--batch takes no --output, as each task would replace what the last one wrote."
        hint = (
            "Have each task return its result. If each task must write a version, use "
            "--interactive, which runs tasks one at a time."
        )
        raise wrong_usage(message, hint)
    of_one_run = task != "{}" or idempotency_key or receipt or disclosure
    if tasks and (of_one_run or detach or interactive or stream):
        message = "--batch reads its tasks from a file, and writes a line for each to --out."
        hint = (
            "Leave out --task, --idempotency-key, --detach, --interactive, --stream, --receipt "
            "and --disclosure. To save receipts afterwards, see `runs receipt`."
        )
        raise wrong_usage(message, hint)
    if tasks and not out:
        raise wrong_usage("--batch needs a file for its results.", "Add --out results.jsonl.")
    if (parallel or isolate) and not tasks:
        raise wrong_usage("--parallel and --isolate are options of --batch.")
    spec = pb.RunSpec(
        agent=agent,
        inputs=_by_name(inputs or [], "input"),
        outputs=_by_name(outputs or [], "output"),
        task_json=read_task(task),
        expected_mrenclave=expect,
        recipient=age_keys.read_recipient(recipient) if recipient else "",
        idempotency_key=idempotency_key,
    )
    if detach and (out or timeout or stream or receipt or disclosure):
        message = (
            "--detach does not wait for the run, so it cannot be used with --timeout, --stream, "
            "--out, --receipt or --disclosure."
        )
        raise wrong_usage(message, "See `runs result` and `runs receipt`.")
    revealing.require_possible(reveal, recipient, detach)
    results.require_places(out, receipt, disclosure)
    runs = (
        partial(pieces.follow, to=sys.stdout, in_json=output.as_json) if stream else run_calls.run
    )
    with connect() as broker:
        if tasks and out:
            job = Job(spec, parallel or 4, isolate, seconds, reveal, output.notice)
            with _telling_of_pauses(broker, agent):
                raise typer.Exit(batch.run_batch(broker, job, tasks, out))
        if interactive:
            with _telling_of_pauses(broker, agent):
                raise typer.Exit(converse(broker, spec, seconds, runs, reveal))
        if detach:
            started = broker.runs.CreateRun(pb.CreateRunRequest(spec=spec)).run
            run_calls.raise_if_failed(started)
            return output.answer(results.run_fields(started), started.id)
        try:
            with _telling_of_pauses(broker, agent):
                done = runs(broker, spec, seconds)
        except StrongroomError as error:
            for files in ((receipt, None), (None, disclosure)):
                try:
                    results.save_proofs(broker, error.run_id, *files)
                except StrongroomError:
                    output.notice(f"Nothing was saved in {files[0] or files[1]}.")
            raise
        try:
            results.save_proofs(broker, done.run.id, receipt, disclosure)
        except (StrongroomError, OSError) as error:
            message = f"{done.run.id} succeeded, but its proofs were not saved: {error}"
            hint = "See `runs result` and `runs receipt`."
            raise StrongroomError(Code.STORAGE_FAILED, message, hint, done.run.id) from None
        content = revealing.revealed(broker, done.run.id, results.content_of(done), reveal)
    return results.deliver(done.run, *content, out, streamed=stream)


@contextmanager
def _telling_of_pauses(broker: Connection, agent: str) -> Iterator[None]:
    """Or a run that waits for a person would look hung. Its id is not known until it ends."""
    ended, told = threading.Event(), set[str]()

    def tell() -> None:
        with suppress(StrongroomError, ValueError), broker.errors():  # the channel may close first
            while not ended.wait(3):
                for run in broker.runs.ListRuns(pb.ListRunsRequest(agent=agent, page_size=10)).runs:
                    for approval in set(run.awaiting) - told:
                        told.add(approval)
                        output.notice(f"{run.id} is waiting for an approver: {approval}.")

    threading.Thread(target=tell, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _by_name(options: list[str], what: str) -> dict[str, str]:
    inputs = {}
    for option in options:
        name, given, dataset = option.partition("=")
        if not given:
            name, dataset = option.partition("@")[0], option
        if name in inputs:
            raise wrong_usage(f"The {what} {name!r} is given twice.")
        inputs[name] = dataset
    return inputs

"""`run --batch`: a line of results for each line of tasks."""

import io
import sys
import time
from pathlib import Path
from typing import cast

from strongroom._broker.connection import Connection
from strongroom._broker.witness import Witness
from strongroom._runs.batches import resumable, tasks
from strongroom._runs.batches.runner import Job
from strongroom_cli import output, progress
from strongroom_proto.errors import FAILED

_NOTICE_SECONDS = 10  # between two lines of progress, where there is no terminal for a bar


def run_batch(broker: Connection, job: Job, source: Path, out: Path) -> int:
    """The exit code, once every task has its line."""
    is_piped = str(source) == "-"
    given = (
        tasks.of_stream(cast(io.BufferedReader, sys.stdin.buffer))
        if is_piped
        else tasks.of_file(source)
    )
    with resumable.opened(broker, Witness(broker), job, given, out) as batch:
        name, at, mrenclave = batch.record.agent.partition("@")
        inputs = ", ".join(map("=".join, sorted(batch.record.inputs.items())))
        what = f"{name}{at}{mrenclave[:16]}" + f" on {inputs}" * bool(inputs)
        began = f"Running {output.counted(batch.total, 'task')} through {what}."
        if batch.is_resumed:
            began = f"Resuming {what}: {batch.done} of {batch.total} tasks are already done."
        output.notice(output.marked(began, batch.simulated))
        with progress.bar("Running", "tasks") as bar:
            bar.at(batch.done, batch.total)
            told = time.monotonic()
            for _ in batch.run():
                bar.at(batch.done, batch.total)
                if not sys.stderr.isatty() and time.monotonic() > told + _NOTICE_SECONDS:
                    output.notice(f"{batch.done} of {batch.total} done, {batch.failed} failed.")
                    told = time.monotonic()
    succeeded = batch.total - batch.failed
    fields = {"tasks": batch.total, "succeeded": succeeded, "failed": batch.failed}
    output.answer(
        fields | {"result_file": str(out), "simulated": batch.simulated},
        f"{out} has {output.counted(batch.total, 'line')}: "
        f"{output.counted(succeeded, 'result')} and {output.counted(batch.failed, 'error')}.",
    )
    return FAILED if batch.failed else 0

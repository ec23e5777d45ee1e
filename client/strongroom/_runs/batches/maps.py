"""`map`, for both clients."""

import asyncio
import os
import secrets
from collections import deque
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from strongroom._broker.connection import Connection
from strongroom._broker.witness import Witness
from strongroom._runs.batches import results_file, resumable, runner
from strongroom._runs.batches.runner import Job, Keys, Runner
from strongroom._runs.batches.tasks import Task, of_values
from strongroom._runs.retries import status_of
from strongroom.results import Outcome

Tasks = Iterable[object] | os.PathLike[str]
Out = str | os.PathLike[str] | None


def map_tasks(
    broker: Connection, witness: Witness, job: Job, tasks: Tasks, out: Out
) -> Iterator[Outcome]:
    outcomes = _outcomes(broker, witness, job, of_values(tasks), out)
    if out is None:
        return outcomes
    deque(outcomes, maxlen=0)
    return results_file.read(Path(out))


async def map_in_a_thread(
    broker: Connection, witness: Witness, job: Job, tasks: Tasks, out: Out
) -> AsyncGenerator[Outcome, None]:
    """Its own, as a wait can last as long as a run, and asyncio has only a few."""
    outcomes = _outcomes(broker, witness, job, of_values(tasks), out)
    thread, step = ThreadPoolExecutor(1, "strongroom-map"), None
    try:
        while outcome := await asyncio.wrap_future(step := thread.submit(next, outcomes, None)):
            yield outcome
    finally:
        closing = thread.submit(outcomes.close)
        thread.shutdown(wait=False)
        if step and step.done():  # or it closes once the task that it waits for has ended
            await asyncio.wrap_future(closing)


def _outcomes(
    broker: Connection, witness: Witness, job: Job, tasks: Iterator[Task], out: Out
) -> Generator[Outcome, None, None]:
    with witness.watching():
        if out is None:
            target = runner.pin(broker, witness, job)
            keys = Keys(f"batch-{secrets.token_hex(10)}", status_of(broker).history)
            yield from Runner(broker, witness, job, target, keys).outcomes(tasks, resumable=False)
            return
        with resumable.opened(broker, witness, job, tasks, Path(out)) as batch:
            yield from results_file.read(Path(out))
            yield from batch.run()

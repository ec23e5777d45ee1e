"""Runs tasks a few at a time, and gives their outcomes in order.

Each task's idempotency key is its batch's id and its line, so sending it again repeats nothing.
An error is a task's outcome only if it is about that task. Any other stops the batch.
"""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from strongroom._broker.connection import Connection
from strongroom._broker.witness import Witness
from strongroom._datasets.pseudonyms import reveals
from strongroom._runs import retries, run_calls
from strongroom._runs.batches.tasks import Task
from strongroom._runs.keeper import Keeper
from strongroom._runs.retries import patiently, run_id_of
from strongroom._runs.sessions import open_request
from strongroom.results import Outcome, run_of
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1.run_pb2 import RunAgentResponse, RunSpec
from strongroom_proto.v1.session_pb2 import Session

MAX_PARALLEL = 64
MOST_FAILURES = 50  # in a row
_AHEAD = 4  # tasks for each in flight, whose outcomes may wait behind a slow one
_FORGOTTEN = (
    Code.INTERRUPTED,
    "The task may have run, but the broker has lost its newest records, perhaps in a restore.",
    "The task was not run again. Check whether it had any effects before you run it in a new "
    "batch.",
)


@dataclass(frozen=True)
class Job:
    """What all the tasks of a batch share. `tell` is given notices for a person."""

    spec: RunSpec
    parallel: int
    isolate: bool
    timeout: float | None
    reveal: bool = False
    tell: Callable[[str], object] = lambda notice: None

    @classmethod
    def of(
        cls,
        agent: str,
        inputs: Mapping[str, str] | None,
        expected_mrenclave: str | None,
        recipient: str | None,
        parallel: int,
        isolate: bool,
        timeout: float | None,
    ) -> Self:
        if not isinstance(parallel, int) or not 1 <= parallel <= MAX_PARALLEL:
            message = f"`parallel` must be a whole number from 1 to {MAX_PARALLEL}."
            raise StrongroomError(Code.INVALID_ARGUMENT, message)
        spec = run_calls.spec_of(
            None,
            agent=agent,
            inputs=inputs,
            expected_mrenclave=expected_mrenclave,
            recipient=recipient,
        )
        return cls(spec, parallel, isolate, timeout)

    @property
    def window(self) -> int:
        """How many tasks may have been sent, counting from the first that has no outcome."""
        return self.parallel * _AHEAD

    def tell_of_waiting(self, busy: StrongroomError) -> None:
        self.tell(f"Waiting for a session. {busy.message}")


class Target(NamedTuple):
    """The versions that every task of a batch runs on."""

    agent: str
    inputs: dict[str, str]


class Keys(NamedTuple):
    """What makes a batch's idempotency keys, and says which of them the broker would remember."""

    batch_id: str
    history: str  # the broker's, from before any of the later lines was sent
    in_doubt: int = 0  # the last line that may have been sent in a history that was lost


def pin(broker: Connection, witness: Witness, job: Job) -> Target:
    """Opens a session to learn the versions, so a batch that has no grant never begins."""
    asked = Target(job.spec.agent, dict(job.spec.inputs))
    request = open_request(asked.agent, asked.inputs, job.spec.expected_mrenclave)
    keeper = Keeper(broker, witness, request, 1, on_busy=job.tell_of_waiting)
    try:
        session = keeper.wait_until_open(None)
    except StrongroomError as error:
        if error.code != Code.UNSUPPORTED:
            raise
        return asked
    keeper.close()
    inputs = {  # a dataset that was given by its id may not answer to its name
        name: f"{given.partition('@')[0]}@{session.inputs[name].partition('@')[2]}"
        for name, given in asked.inputs.items()
    }
    return Target(f"{session.agent}@{session.mrenclave}", inputs)


class _Stop(NamedTuple):
    """In place of the outcome of a task that is still to be run, or to be asked about."""

    line: int
    error: StrongroomError


class Runner:
    def __init__(
        self,
        broker: Connection,
        witness: Witness,
        job: Job,
        target: Target,
        keys: Keys,
        on_open: Callable[[list[Session]], object] = lambda sessions: None,
    ) -> None:
        self._broker, self._job, self._target, self._keys = broker, job, target, keys
        self._halt: StrongroomError | None = None  # why no further task may begin
        self._closed = threading.Event()
        self._keeper: Keeper | None = None
        self._shares = not job.isolate
        if self._shares:
            request = open_request(target.agent, target.inputs, job.spec.expected_mrenclave)
            self._keeper = Keeper(
                broker, witness, request, job.parallel, on_open=on_open, on_busy=job.tell_of_waiting
            )

    def outcomes(self, tasks: Iterable[Task], *, resumable: bool) -> Generator[Outcome, None, None]:
        """After a stop, only a batch that cannot resume gives the outcomes of later tasks."""
        threads = ThreadPoolExecutor(self._job.parallel, "strongroom-batch")
        held: list[Outcome | _Stop] = []
        failures = 0
        try:
            for ending in self._in_order(threads, tasks):
                if held or isinstance(ending, _Stop):
                    held.append(ending)
                    self.close()
                    continue
                failures = failures + bool(ending.run_id) if ending.error else 0
                if ending.error and failures == MOST_FAILURES:
                    message = f"The last {failures} tasks all failed. {ending.error.message}"
                    self._halt = StrongroomError(ending.error.code, message, ending.error.hint)
                yield ending
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            self.close()
        stops = [ending for ending in held if isinstance(ending, _Stop)]
        while held and (resumable or isinstance(held[-1], _Stop)):
            held.pop()
        for ending in held:
            yield _failed(*ending) if isinstance(ending, _Stop) else ending
        if stops:
            raise _stopped(stops[0], resumable)

    def close(self) -> None:
        """Tasks that the broker already has go on there."""
        self._halt = self._halt or StrongroomError(Code.CANCELLED, "The batch was stopped.")
        self._closed.set()
        if self._keeper:
            self._keeper.close()

    def _in_order(
        self, threads: ThreadPoolExecutor, tasks: Iterable[Task]
    ) -> Iterator[Outcome | _Stop]:
        pending, failure = deque[Future[Outcome | _Stop]](), None
        try:
            for task in tasks:
                is_halted = bool(self._halt)  # and so this one is a stop
                pending.append(threads.submit(copy_context().run, self._ending, task))
                if is_halted:
                    break
                while pending and (len(pending) >= self._job.window or pending[0].done()):
                    yield pending[0].result()
                    pending.popleft()
        except Exception as error:  # as in the caller's generator: what has run is given first
            failure = error
        while pending:
            yield pending.popleft().result()
        if failure:
            raise failure

    def _ending(self, task: Task) -> Outcome | _Stop:
        if self._halt:
            return _Stop(task.line, self._halt)
        try:
            task.check()
        except StrongroomError as error:
            return _failed(task.line, error)
        try:
            return self._outcome(task)
        except StrongroomError as error:
            self._halt = self._halt or error
            return _Stop(task.line, error)

    def _outcome(self, task: Task) -> Outcome:
        is_in_doubt = task.line <= self._keys.in_doubt
        spec = RunSpec(
            task_json=task.text,
            recipient=self._job.spec.recipient,
            idempotency_key=f"{self._keys.batch_id}-{task.line}",
            history=retries.LOST_HISTORY if is_in_doubt else self._keys.history,
        )
        try:
            run = run_of(spec, self._in_a_session(spec) or self._alone(spec), lambda _: b"")
        except StrongroomError as error:
            if is_in_doubt and error.code == Code.CONFLICT and not run_id_of(error):
                return _failed(task.line, StrongroomError(*_FORGOTTEN))
            if not self._is_about_the_task(error):
                raise
            return _failed(task.line, error)
        outcome = Outcome(
            line=task.line, run_id=run.run_id, result=run.result, simulated=run.simulated
        )
        return self._revealed(outcome) if self._job.reveal else outcome

    def _revealed(self, outcome: Outcome) -> Outcome:
        """A result that can never be revealed fails its own line, or it would block the rest."""
        line, run_id, result = outcome.line, outcome.run_id, outcome.result
        try:
            done = patiently(self._broker, lambda: reveals.reveal(self._broker, run_id, result))
        except StrongroomError as error:
            is_not_text = error.code == Code.INVALID_ARGUMENT and isinstance(result, bytes)
            if not is_not_text and error.code != Code.TOO_LARGE:
                raise
            hint = f"The run succeeded. Its result is kept: strongroom runs result {run_id}"
            return _failed(line, StrongroomError(error.code, error.message, hint, run_id))
        for why in done.withheld:
            self._job.tell(f"Warning: Some tokens of line {line} were not revealed. {why}")
        return replace(outcome, result=done.result)

    def _send(self, spec: RunSpec, _: float | None = None) -> RunAgentResponse:
        return run_calls.run(self._broker, spec, self._job.timeout)

    def _in_a_session(self, spec: RunSpec) -> RunAgentResponse | None:
        """None if tasks cannot share enclaves. The key is the same either way."""
        if not self._keeper or not self._shares:
            return None
        try:
            return retries.call(self._keeper, spec, self._send, None)
        except StrongroomError as error:
            awaited_approval = error.code == Code.SESSION_ENDED and run_id_of(error)
            if self._closed.is_set() or not (
                awaited_approval or error.code == Code.UNSUPPORTED or not self._shares
            ):
                raise
            if self._is_about_the_task(error):
                raise
            if self._shares:
                self._shares = False
                self._job.tell(f"Each task now gets an enclave of its own. {error.message}")
                self._keeper.close()
            return None

    def _alone(self, spec: RunSpec) -> RunAgentResponse:
        spec.session_id, spec.agent = "", self._target.agent
        spec.expected_mrenclave = self._job.spec.expected_mrenclave
        spec.inputs.update(self._target.inputs)
        attempts = retries.Attempts(self._broker, spec)
        while True:
            try:
                return self._send(spec)
            except StrongroomError as error:
                if self._closed.wait(attempts.pause_after(error)):
                    raise

    def _is_about_the_task(self, error: StrongroomError) -> bool:
        if not (run_id := run_id_of(error)):
            return error.code == Code.COLLECTED  # it ran, but its result is no longer kept
        if error.code in (*retries.OF_THE_AGENT, Code.APPROVAL_REFUSED, Code.CANCELLED):
            return True
        return not retries.ended_before_release(self._broker, run_id)


def _failed(line: int, error: StrongroomError) -> Outcome:
    return Outcome(line=line, run_id=run_id_of(error), error=error)


def _stopped(stop: _Stop, resumable: bool) -> StrongroomError:
    error, message = stop.error, f"The batch stopped at line {stop.line}. {stop.error.message}"
    hint = error.hint + "\nThen start the batch again as before, and it resumes." * resumable
    if error.code in (Code.WITHDRAWN, Code.DESTROYED):
        hint = (
            f"A batch always uses the dataset versions that it began with. Put line {stop.line} "
            "and all later lines in a new batch. The first of them may have run already: see "
            "`strongroom runs list`."
        )
    stopped = StrongroomError(error.code, message, hint, error.run_id)
    stopped.details = error.details | {"line": stop.line}
    return stopped

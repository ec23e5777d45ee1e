"""A batch that writes a file, and goes on from wherever it was stopped.

Its record, in a second file beside the results, is on disk before any task is sent. The record
fixes the batch's id, and with it the keys. It also fixes all that the keys stand for, and
says how far tasks may have been sent, since a broker that is restored forgets that.
"""

import hashlib
import json
import os
import secrets
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import IO, Literal

import msgspec

from strongroom._broker.connection import Connection, pages
from strongroom._broker.witness import Witness
from strongroom._runs.batches.results_file import ResultsFile
from strongroom._runs.batches.runner import Job, Keys, Runner, Target, pin
from strongroom._runs.batches.tasks import Task
from strongroom._runs.retries import patiently, status_of
from strongroom.results import Outcome
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.private import write_private
from strongroom_proto.v1 import dataset_pb2, run_pb2, session_pb2

_POLL = 0.25  # seconds
_REVEAL = "choice to reveal"


class Record(msgspec.Struct, kw_only=True):
    format: Literal[1]
    id: str
    asked: dict[str, object]  # what must be the same when it resumes
    agent: str
    inputs: dict[str, str]
    added: dict[str, int]  # when each input's version was, as a restore can free its number
    history: str  # the broker's, when the batch was last started
    sent: int = 0  # no later line has been sent
    sessions: list[str] = msgspec.field(default_factory=list)  # that may still be open
    lost_run: str = ""  # the last in the results that the broker was found not to know
    in_doubt: int = 0  # the last line that may have run in the time that it lost


@contextmanager
def opened(
    broker: Connection, witness: Witness, job: Job, tasks: Iterable[Task], out: Path
) -> Iterator["Batch"]:
    with ExitStack() as stack:
        yield Batch(broker, witness, job, tasks, out, stack)


class Batch:
    def __init__(
        self,
        broker: Connection,
        witness: Witness,
        job: Job,
        tasks: Iterable[Task],
        out: Path,
        stack: ExitStack,
    ) -> None:
        self._broker, self._witness, self._job, self._out = broker, witness, job, out
        self._record_path = Path(f"{out.resolve() if out.is_symlink() else out}.batch")
        self.total = self.done = self.failed = 0
        self._last_run, self._saving = "", threading.Lock()
        if not out.parent.is_dir():
            raise StrongroomError(Code.INVALID_ARGUMENT, f"There is no folder {out.parent}.")
        if self._record_path.exists() and not out.exists():
            message = f"{out} is missing, but {self._record_path} shows that its batch began."
            hint = (
                "To run every task again, delete the .batch file too. To get the same outcomes "
                f"back, create {out} as an empty file."
            )
            raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
        # A copy with no name, so that the tasks may come from a pipe, and cannot change midway.
        self._copy: IO[bytes] = stack.enter_context(tempfile.TemporaryFile(dir=out.parent))  # noqa: SIM115
        digest = self._keep(tasks)
        self._results = stack.enter_context(closing(ResultsFile(out)))
        status = status_of(broker)
        self.simulated, self._history = status.simulated, status.history
        asked = {
            "tasks": digest,
            "identity": status.identity.id,  # a key is its caller's, and new to anyone else
            "agent": job.spec.agent,
            "inputs": dict(job.spec.inputs),
            "expected measurement": job.spec.expected_mrenclave,
            "recipient": job.spec.recipient,
            _REVEAL: job.reveal,
        }
        self.is_resumed = self._record_path.exists()
        self.record = self._load(asked) if self.is_resumed else self._begin(asked)
        for outcome in self._results.recover(self.record.id, self._tasks()):
            self._count(outcome)

    def run(self) -> Iterator[Outcome]:
        """Gives each remaining outcome once its line is written."""
        record, job = self.record, self._job
        if self.is_resumed:
            self._close_old_sessions()
        if self.done == self.total:
            return
        if self.is_resumed:
            self._require_the_same_versions()
        if self.is_resumed and self._broker_has_forgotten():
            record.lost_run, record.in_doubt = self._last_run, record.sent
        record.history, record.sessions = self._history, []
        self._save(record)
        job = replace(job, parallel=min(job.parallel, self.total - self.done))
        target = Target(record.agent, record.inputs)
        keys = Keys(record.id, record.history, record.in_doubt)
        runner = Runner(self._broker, self._witness, job, target, keys, self._note_sessions)
        with closing(runner.outcomes(self._tasks_to_send(), resumable=True)) as outcomes:
            yield from map(self._write, outcomes)
        with self._writing():
            self._results.sync()

    def _keep(self, tasks: Iterable[Task]) -> str:
        digest, first, last = hashlib.sha256(), "", ""
        for task in tasks:
            self._copy.write(line := json.dumps(task).encode() + b"\n")
            digest.update(line)
            first, last, self.total = first or task.text, task.text, self.total + 1
        self._copy.flush()
        if self.total > 1 and (first, last) in (("[", "]"), ("{", "}")):
            message = "The tasks are one JSON document, spread over many lines."
            hint = "Put each task on a line of its own. For a list: jq -c '.[]' FILE"
            raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
        return digest.hexdigest()

    def _tasks(self) -> Iterator[Task]:
        self._copy.seek(0)
        return (Task(*json.loads(line)) for line in self._copy)

    def _tasks_to_send(self) -> Iterator[Task]:
        """The record has each before it is sent. One sync covers several."""
        for task in islice(self._tasks(), self.done, None):
            if task.line > self.record.sent:
                self.record.sent = task.line + self._job.window - 1
                with self._writing():
                    self._save(self.record)
            yield task

    def _begin(self, asked: dict[str, object]) -> Record:
        if not self._results.is_empty:
            message = f"{self._out} already exists, and there is no {self._record_path} to resume."
            hint = "Name another file for the results, or delete the existing one."
            raise StrongroomError(Code.ALREADY_EXISTS, message, hint)
        agent, inputs = pin(self._broker, self._witness, self._job)
        batch_id = f"batch-{secrets.token_hex(10)}"
        record = Record(
            format=1,
            id=batch_id,
            asked=asked,
            agent=agent,
            inputs=inputs,
            added=_times_added(self._broker, inputs.values()),
            history=self._history,
        )
        self._save(record)
        return record

    def _load(self, asked: dict[str, object]) -> Record:
        try:
            record = msgspec.json.decode(self._record_path.read_bytes(), type=Record)
        except ValueError:
            message = f"{self._record_path} is not a batch record that this release can read."
            hint = "Restore that file from a backup, or name another file for the results."
            raise StrongroomError(Code.INVALID_ARGUMENT, message, hint) from None
        if self._results.is_empty:  # so no line is in the other form
            record.asked[_REVEAL] = asked[_REVEAL]
        if changed := [name for name in asked if asked[name] != record.asked.get(name)]:
            message = f"{self._out} belongs to a batch that differs in its {' and '.join(changed)}."
            hint = (
                "To resume that batch, use the same tasks and options as before. For a new "
                "batch, name another file."
            )
            if changed == [_REVEAL]:
                hint = (
                    f"Empty {self._out} and start again. The same outcomes are then fetched in "
                    "the new form."
                )
            raise StrongroomError(Code.ALREADY_EXISTS, message, hint)
        return record

    def _save(self, record: Record) -> None:
        with self._saving:  # or the keeper's thread could put an older record in its place
            write_private(self._record_path, msgspec.json.encode(record) + b"\n")
        if sys.platform != "win32":  # the folder holds the names of both files
            folder = os.open(self._record_path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def _note_sessions(self, sessions: list[session_pb2.Session]) -> None:
        self.record.sessions = [session.id for session in sessions]
        with suppress(OSError):  # at worst, they end when they have been idle
            self._save(self.record)

    def _close_old_sessions(self) -> None:
        """They would take the room of new ones. Closing cancels a call, so those end first."""
        broker = self._broker
        if not self.record.sessions:
            return
        if patiently(broker, self._has_a_call_under_way):
            self._job.tell("Waiting for the tasks that were in flight.")
            while patiently(broker, self._has_a_call_under_way):
                time.sleep(_POLL)
        for session_id in self.record.sessions:
            request = session_pb2.CloseSessionRequest(id=session_id)
            _is_known(broker, partial(broker.sessions.CloseSession, request))

    def _has_a_call_under_way(self) -> bool:
        return any(
            run.session_id in self.record.sessions
            for state in (run_pb2.RUN_STATE_PENDING, run_pb2.RUN_STATE_RUNNING)
            for page in pages(
                self._broker.runs.ListRuns, run_pb2.ListRunsRequest(state=state, page_size=500)
            )
            for run in page.runs
        )

    def _require_the_same_versions(self) -> None:
        for version, added in _times_added(self._broker, self.record.added).items():
            if added != self.record.added[version]:
                message = (
                    f"The broker lost {version}, and that version number now belongs to a "
                    "different upload."
                )
                hint = f"Start a new batch for the tasks after the first {self.done:,}."
                raise StrongroomError(Code.CONFLICT, message, hint)

    def _broker_has_forgotten(self) -> bool:
        """It says so after a restore. A database that was put back by hand can only be noticed."""
        if self.record.history != self._history:
            return True
        broker = self._broker
        questions: list[Callable[[], object]] = [
            partial(broker.sessions.GetSession, session_pb2.GetSessionRequest(id=session_id))
            for session_id in self.record.sessions
        ]
        if self._last_run not in ("", self.record.lost_run):
            questions.append(partial(broker.runs.GetRun, run_pb2.GetRunRequest(id=self._last_run)))
        return not all(_is_known(broker, ask) for ask in questions)

    def _write(self, outcome: Outcome) -> Outcome:
        with self._writing():
            self._results.append(self.record.id, outcome, is_sealed=bool(self._job.spec.recipient))
        self._count(outcome)
        return outcome

    def _count(self, outcome: Outcome) -> None:
        self.done, self.failed = self.done + 1, self.failed + bool(outcome.error)
        self._last_run = outcome.run_id or self._last_run

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = f"The batch stopped, as {self._out} cannot be written: {error.strerror}."
            hint = "Free some space. Then start the batch again as before, and it resumes."
            raise StrongroomError(Code.STORAGE_FAILED, message, hint) from None


def _times_added(broker: Connection, versions: Iterable[str]) -> dict[str, int]:
    """In nanoseconds, for each NAME@NUMBER that the broker has."""

    def find(version: str) -> dict[str, int]:
        name, _, number = version.partition("@")
        request = dataset_pb2.ListDatasetVersionsRequest(dataset=name, page_size=500)
        for page in pages(broker.datasets.ListDatasetVersions, request) if number else ():
            for each in page.versions:
                if str(each.number) == number:
                    return {version: each.create_time.ToNanoseconds()}
        return {}

    times: dict[str, int] = {}
    for version in versions:
        times |= patiently(broker, partial(find, version))
    return times


def _is_known(broker: Connection, ask: Callable[[], object]) -> bool:
    try:
        patiently(broker, ask)
    except StrongroomError as error:
        if error.code != Code.NOT_FOUND:
            raise
        return False
    return True

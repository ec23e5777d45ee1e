"""A batch's results: one line of JSON for each task, which only one process appends to.

Lines are not synced one by one: the broker has each outcome, so a lost line is fetched again.
"""

import base64
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from strongroom._files import open_exclusively
from strongroom._runs.batches.tasks import Task
from strongroom.results import Outcome
from strongroom_proto.errors import Code, StrongroomError
from strongroom_wire.age.armor import armor, dearmor


class ResultsFile:
    def __init__(self, path: Path) -> None:
        """Creates it if need be, and locks it until it is closed or this process dies."""
        if path.exists() and not path.is_file():
            message = f"{path} is not an ordinary file, so a batch could not resume from it."
            raise StrongroomError(Code.INVALID_ARGUMENT, message, "Name a file for the results.")
        self._path = path
        self._file = open_exclusively(path)

    @property
    def is_empty(self) -> bool:
        return not os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()

    def recover(self, batch_id: str, tasks: Iterator[Task]) -> Iterator[Outcome]:
        """The outcomes of the first tasks. A last line that was half written is cut off."""
        size = 0
        with self._path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                task = next(tasks, None)
                start = _start(task.line if task else 0, batch_id).encode()
                if not line.endswith(b"\n") and start.startswith(line.rstrip(b"\0")[: len(start)]):
                    self._file.truncate(size)
                    return
                try:
                    outcome = _outcome_of(line) if line.startswith(start) else None
                except (ValueError, KeyError, TypeError):
                    outcome = None
                if not outcome:
                    message = f"Line {number} of {self._path} is not what this batch wrote there."
                    hint = (
                        "Delete that line and all later lines. The next start fetches their "
                        "outcomes again."
                    )
                    raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
                size += len(line)
                yield outcome

    def append(self, batch_id: str, outcome: Outcome, *, is_sealed: bool) -> None:
        line = _start(outcome.line, batch_id) + json.dumps(_fields(outcome, is_sealed))[1:] + "\n"
        rest = memoryview(line.encode())
        while rest:
            rest = rest[self._file.write(rest) :]

    def sync(self) -> None:
        os.fsync(self._file.fileno())


def read(path: Path) -> Iterator[Outcome]:
    with path.open("rb") as lines:
        yield from map(_outcome_of, lines)


def _start(line: int, batch_id: str) -> str:
    return f'{{"line": {line}, "batch": "{batch_id}", '


def _fields(outcome: Outcome, is_sealed: bool) -> dict[str, Any]:
    """As `run --json` has them: bytes are base64, and an age file is its armor."""
    fields: dict[str, Any] = {"run_id": outcome.run_id or None}
    if error := outcome.error:
        said = {"code": error.code.name, "message": error.message, "hint": error.hint}
        return fields | {"error": said | error.details}
    form, result = "json", outcome.result
    if is_sealed:
        form, result = "sealed", armor(result)
    elif isinstance(result, bytes):
        form, result = "bytes", base64.b64encode(result).decode()
    return fields | {"simulated": outcome.simulated, "result_format": form, "result": result}


def _outcome_of(line: bytes) -> Outcome:
    fields = json.loads(line)
    number, run_id = fields["line"], fields["run_id"] or ""
    if said := fields.get("error"):
        code = Code.__members__.get(said.pop("code"), Code.INTERNAL)
        error = StrongroomError(code, said.pop("message"), said.pop("hint"), run_id)
        error.details = said
        return Outcome(line=number, run_id=run_id, error=error)
    form, result = fields["result_format"], fields["result"]
    if form == "sealed":
        result = b"".join(dearmor(io.BytesIO(result.encode())))
    elif form == "bytes":
        result = base64.b64decode(result)
    return Outcome(line=number, run_id=run_id, result=result, simulated=fields["simulated"])

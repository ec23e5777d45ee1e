"""Runs an agent with no cage: the task is on stdin, and the inputs are plain files."""

import io
import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stdout, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

from . import main


class Uncaged:
    def __init__(self, inputs: str) -> None:
        self.task, self._inputs = json.load(sys.stdin), inputs

    def open(self, name: str) -> TextIO:
        return open(f"{self._inputs}/{name}")

    @contextmanager
    def sandbox(self, **settings: Any) -> Iterator[object]:
        """What an agent does that has none: `exec`, in a folder for the code's files."""

        def run(code: str, variables: dict[str, object] | None = None) -> object:
            with redirect_stdout(io.StringIO()) as printed, suppress(Exception):
                exec(code, settings["tools"] | (variables or {}))  # noqa: S102
            return SimpleNamespace(stdout=printed.getvalue())

        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            yield SimpleNamespace(run=run, read=lambda name: Path(name).read_bytes())


if __name__ == "__main__":
    print(json.dumps(main(Uncaged(sys.argv[1])), default=bytes.decode))

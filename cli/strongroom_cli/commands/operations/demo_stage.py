"""Where a demo happens: a temporary folder, in which real commands are shown and run."""

import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import typer

from strongroom_cli.machine import COMMAND
from strongroom_proto.errors import Code, StrongroomError

_PROGRAMS = {"strongroom": COMMAND, "python": (sys.executable, "-B")}
_ENDINGS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


@contextmanager
def staged(jail: str) -> Iterator["Stage"]:
    for number in _ENDINGS:
        signal.signal(number, _interrupt)
    with tempfile.TemporaryDirectory(prefix="strongroom-demo-") as folder:
        yield Stage(Path(folder), jail, count(1))


def _interrupt(*_: object) -> None:
    """Only once, so that nothing cuts short the cleaning up."""
    for number in _ENDINGS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


@dataclass(frozen=True)
class Stage:
    folder: Path
    jail: str
    steps: Iterator[int]
    party: str = ""  # who types, in a story with several. Each has a home of its own

    def of(self, party: str) -> "Stage":
        return replace(self, party=party)

    @property
    def home(self) -> Path:
        return self.folder / f"{self.party}-home".removeprefix("-")

    def heading(self, text: str) -> None:
        typer.secho(f"\n{next(self.steps)}. {text}", bold=True)

    def prompt(self, line: str) -> None:
        typer.secho(f"   {self.party}$ {line}", fg="cyan")

    def show(self, text: str, colour: str | None = None) -> None:
        width = max(shutil.get_terminal_size((100, 24)).columns, 80)
        wrapper = textwrap.TextWrapper(width, " " * 5, " " * 7, break_on_hyphens=False)
        for line in text.splitlines():
            typer.secho(wrapper.fill(line), fg=colour)

    def run(self, command: str, expect: int = 0, program: str = "strongroom") -> str:
        self.prompt(f"{program} {command}")
        code, said, _ = self._finish(program, command, subprocess.STDOUT)
        self.show(said, "yellow" if code else None)
        if code != expect:
            raise self.failure(f"That command should have exited with {expect}, not {code}.")
        return said

    def save(self, command: str, file: str) -> None:
        self.prompt(f"strongroom {command} > {file}")
        (self.folder / file).write_text(self._output(command))

    def ask(self, command: str, *shown: str) -> Any:
        """Gives its answer in JSON. The command is seen only if some of the fields are to be."""
        if shown:
            self.prompt(f"strongroom {command} --json")
        answer = json.loads(self._output(f"{command} --json"))
        self.show("\n".join(f"{field}: {answer[field]}" for field in shown))
        return answer

    @contextmanager
    def serving(self, command: str) -> Iterator[None]:
        self.prompt(f"strongroom {command} &")
        argv = [*COMMAND, *shlex.split(command)]
        with self._log.open("wb") as log:
            service = subprocess.Popen(argv, cwd=self.folder, env=self._env, stdout=log, stderr=log)
        try:
            yield
        finally:
            try:
                service.terminate()
                service.wait()
            finally:
                service.wait()  # if Ctrl-C came just then, or the folder would go first

    def copy_example(self, name: str) -> None:
        """A wheel carries a copy. In a checkout there is only the original."""
        package = Path(__file__).parents[2]
        top = package if (package / name).is_dir() else package.parent.parent / "examples"
        shutil.copytree(top / name, self.folder / name, copy_function=shutil.copyfile)

    def failure(self, message: str) -> StrongroomError:
        said = " ".join(self._log.read_text().split()[-60:]) if self._log.exists() else ""
        return StrongroomError(Code.UNSUPPORTED, message, said and f"The service said: {said}")

    @property
    def _log(self) -> Path:
        return self.home.with_suffix(".log")

    @property
    def _env(self) -> dict[str, str]:
        kept = {key: os.environ[key] for key in os.environ if not key.startswith("STRONGROOM_")}
        return kept | {"STRONGROOM_HOME": str(self.home), "STRONGROOM_JAIL": self.jail}

    def _output(self, command: str) -> str:
        code, output, notices = self._finish("strongroom", command, subprocess.PIPE)
        if code:
            self.show(output + notices, "yellow")
            raise self.failure(f"`strongroom {command}` exited with {code}.")
        return output

    def _finish(self, program: str, command: str, stderr: int) -> tuple[int, str, str]:
        """In a group of its own, so that it is interrupted exactly once, and can clean up."""
        process = subprocess.Popen(
            [*_PROGRAMS[program], *shlex.split(command)],
            cwd=self.folder,
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            process_group=0,
        )
        try:
            output, notices = process.communicate()
        except KeyboardInterrupt:
            process.send_signal(signal.SIGINT)
            process.communicate()
            raise
        return process.returncode, output, notices


def made_up_ledger(planted: Iterable[tuple[int, int, int]]) -> str:
    """Transfers of 100 or more, with these among them. Each is a payer, a payee and a value."""
    generator = random.Random(1)  # noqa: S311 - sample data
    rows = [
        (*generator.sample(range(1000, 3000), 2), generator.randint(100, 900))
        for _ in range(20_000)
    ]
    rows += planted
    generator.shuffle(rows)
    lines = (",".join(map(str, (*row, time))) for time, row in enumerate(rows))
    return "\n".join(["sourceNodeId,targetNodeId,value,time", *lines, ""])

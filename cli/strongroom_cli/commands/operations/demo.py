"""The whole story, told by running the real commands against a throwaway broker."""

import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import tempfile
import textwrap
from pathlib import Path

import typer

from strongroom_cli.invocation import command
from strongroom_cli.machine import COMMAND, BestJail, chosen_jail, free_port, require_linux
from strongroom_proto.errors import REFUSED, Code, StrongroomError

_RUN = """run aml --input ledger=ledger --task '{"under": 100}'"""
_HONEST_LINE = '    return {"transfers": read, "fan_ins": fan_ins, "cycles": cycles}'
_LEAKING_LINE = '    return {"transfers": read, "fan_ins": fan_ins, "everything": paid}'


@command()
def demo(jail: BestJail = None) -> None:
    """Seal a ledger, then see an agent refused, granted, changed and refused again.

    Examples:
        strongroom demo
    """
    require_linux()
    kind = chosen_jail(jail)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the folder is removed
    with tempfile.TemporaryDirectory(prefix="strongroom-demo-") as folder:
        stage = _Stage(Path(folder))
        stage.heading("Start a broker. It is simulated: nothing here runs on SGX hardware.")
        stage.run(f"init --simulation --listen 127.0.0.1:{free_port()}")
        with stage.start(f"serve --jail {kind}") as broker:
            try:
                stage.run("status --wait 15")
                _tell(stage)
            finally:
                broker.terminate()
                broker.wait()  # after Ctrl-C, Popen would not, and the folder would go first
    typer.echo("\nThe temporary folder is gone. To write an agent of your own, see the README.")


def _tell(stage: "_Stage") -> None:
    stage.heading("Seal a ledger. It is encrypted on the owner's machine, then uploaded.")
    (stage.folder / "ledger.csv").write_text(_ledger())
    stage.run("dataset add ledger ledger.csv")

    stage.heading("Build an anti-money-laundering agent, and measure every byte of it.")
    shutil.copytree(_example(), stage.folder / "aml", copy_function=shutil.copyfile)
    stage.run("agent add ./aml")

    stage.heading("With no grant, the run is refused.")
    stage.run(_RUN, expect=REFUSED)

    stage.heading("The owner grants that measurement. The enclave attests, and gets the key.")
    stage.run("grant ledger --agent aml")
    stage.run(f"{_RUN} --receipt receipt.json")

    stage.heading("An auditor decides that release again, from its receipt alone.")
    stage.run("trust export trust.json")
    stage.run("verify receipt.json --trust trust.json")

    stage.heading("Someone changes one line, to return every payment.")
    agent = stage.folder / "aml" / "agent.py"
    agent.write_text(agent.read_text().replace(_HONEST_LINE, _LEAKING_LINE))
    typer.secho(f"   -{_HONEST_LINE}", fg="red")
    typer.secho(f"   +{_LEAKING_LINE}", fg="green")
    stage.run("agent add ./aml")
    changed = json.loads(stage.quietly("agent show aml --json").stdout)["mrenclave"]

    stage.heading("That version has another measurement, so it gets no key.")
    stage.run(_RUN.replace("aml", f"aml@{changed[:12]}"), expect=REFUSED)


class _Stage:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._env = {
            key: value for key, value in os.environ.items() if not key.startswith("STRONGROOM_")
        }
        self._env["STRONGROOM_HOME"] = str(folder / "home")
        self._step = 0

    def heading(self, text: str) -> None:
        self._step += 1
        typer.secho(f"\n{self._step}. {text}", bold=True)

    def start(self, command: str) -> subprocess.Popen[bytes]:
        typer.secho(f"   $ strongroom {command} &", fg="cyan")
        argv = [*COMMAND, *shlex.split(command)]
        with (self.folder / "serve.log").open("wb") as log:
            return subprocess.Popen(argv, env=self._env, stdout=log, stderr=log)

    def quietly(self, command: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [*COMMAND, *shlex.split(command)],
            cwd=self.folder,
            env=self._env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, command: str, expect: int = 0) -> None:
        typer.secho(f"   $ strongroom {command}", fg="cyan")
        done = self.quietly(command)
        width = max(shutil.get_terminal_size((100, 24)).columns, 80)
        for line in done.stdout.splitlines():
            margins = {"initial_indent": " " * 5, "subsequent_indent": " " * 7}
            wrapped = textwrap.fill(line, width, break_on_hyphens=False, **margins)  # type: ignore[arg-type]
            typer.secho(wrapped, fg="yellow" if done.returncode else None)
        if done.returncode != expect:
            log = self.folder / "serve.log"
            said = " ".join(log.read_text().split()[-60:]) if log.exists() else ""
            message = f"That command should have ended with {expect}, not {done.returncode}."
            raise StrongroomError(Code.UNSUPPORTED, message, said and f"The broker said: {said}")


def _example() -> Path:
    """A wheel carries a copy. In a checkout there is only the original."""
    package = Path(__file__).parents[2]
    return package / "aml" if (package / "aml").is_dir() else package.parent.parent / "examples/aml"


def _ledger() -> str:
    """Made-up transfers, with one fan-in and one cycle among them."""
    generator = random.Random(1)  # noqa: S311 - sample data
    rows = [
        (*generator.sample(range(1000, 3000), 2), generator.randint(100, 900))
        for _ in range(20_000)
    ]
    rows += [(sender, 2718, 95) for sender in range(1201, 1208)]
    rows += [(1414, 1732, 80), (1732, 2236, 78), (2236, 2449, 76), (2449, 1414, 74)]
    generator.shuffle(rows)
    return "sourceNodeId,targetNodeId,value\n" + "".join(f"{a},{b},{sum}\n" for a, b, sum in rows)

"""The whole story, told by running the real commands against a throwaway broker."""

from typing import Annotated

import typer

from strongroom_cli.commands.operations import demo_sealed
from strongroom_cli.commands.operations.demo_stage import Stage, made_up_ledger, staged
from strongroom_cli.invocation import command
from strongroom_cli.machine import BestJail, chosen_jail, free_port, require_linux
from strongroom_proto.errors import REFUSED

_FAN_IN = [(sender, 2718, 95) for sender in range(1201, 1208)]
_CYCLE = [(1414, 1732, 80), (1732, 2236, 78), (2236, 2449, 76), (2449, 1414, 74)]
_RUN = """run aml --input ledger=ledger --task '{"under": 100}'"""
_HONEST_LINE = '    return {"transfers": read, "fan_ins": fan_ins, "cycles": cycles}'
_LEAKING_LINE = '    return {"transfers": read, "fan_ins": fan_ins, "everything": paid}'


@command()
def demo(
    jail: BestJail = None,
    sealed: Annotated[
        bool,
        typer.Option(
            "--sealed", help="Show two banks sharing a broker whose operator they do not trust."
        ),
    ] = False,
) -> None:
    """Seal a ledger, then watch an agent be refused, granted, changed and refused again.

    Examples:
        strongroom demo
        strongroom demo --sealed
    """
    require_linux()
    with staged(chosen_jail(jail)) as stage:
        (demo_sealed.tell if sealed else _tell)(stage)
    typer.echo("\nThe temporary folder is gone. To write an agent of your own, see the README.")


def _tell(stage: Stage) -> None:
    stage.heading("Start a broker. It is simulated: nothing here runs on SGX hardware.")
    stage.run(f"init --simulation --listen 127.0.0.1:{free_port()}")
    with stage.serving(f"serve --jail {stage.jail}"):
        stage.run("status --wait 15")
        _use_the_broker(stage)


def _use_the_broker(stage: Stage) -> None:
    stage.heading("Seal a ledger. It is encrypted on the owner's machine, then uploaded.")
    (stage.folder / "ledger.csv").write_text(made_up_ledger(_FAN_IN + _CYCLE))
    stage.run("dataset add ledger ledger.csv")

    stage.heading("Build an anti-money-laundering agent, and measure every byte of it.")
    stage.copy_example("aml")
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
    changed = stage.ask("agent show aml")["mrenclave"]

    stage.heading("That version has another measurement, so it gets no key.")
    stage.run(_RUN.replace("aml", f"aml@{changed[:12]}"), expect=REFUSED)

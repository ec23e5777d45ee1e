"""Options that commands share, and reading what they name."""

from pathlib import Path
from typing import Annotated

import typer

from strongroom._arguments import INT32 as INT32
from strongroom._arguments import listed as listed
from strongroom._arguments import parsed as parsed
from strongroom._arguments import wrong_usage as wrong_usage
from strongroom_cli.arguments import names

AgentName = Annotated[
    str,
    typer.Argument(
        help="The agent: NAME, or NAME@MRENCLAVE for one version.", autocompletion=names.agents
    ),
]
DatasetName = Annotated[str, typer.Argument(metavar="DATASET", autocompletion=names.datasets)]
Scope = Annotated[
    str,
    typer.Argument(
        help="A dataset, or secret:NAME. Leave it out for the operator's policy.",
        autocompletion=names.datasets,
    ),
]
Agent = Annotated[
    str,
    typer.Option(
        metavar="NAME[@MRENCLAVE]",
        help="An agent, or one version of it.",
        autocompletion=names.agents,
    ),
]
To = Annotated[
    str,
    typer.Option(
        "--to", metavar="NAME", help="The identity that will call the agent. [default: you]"
    ),
]
Identities = Annotated[
    list[str] | None,
    typer.Option(
        "--identity",
        metavar="NAME@FINGERPRINT",
        help="On a sealed broker: the fingerprint of an identity that the policy names. Repeat "
        "for each one.",
    ),
]
OnlyAgent = Annotated[
    str, typer.Option(metavar="NAME", help="Only for this agent.", autocompletion=names.agents)
]
OnlyDataset = Annotated[
    str, typer.Option(metavar="NAME", help="Only for this dataset.", autocompletion=names.datasets)
]
Project = Annotated[
    Path, typer.Argument(help="The agent's project: a folder with a pyproject.toml.")
]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="The run's id, from `runs list`.")]
Task = Annotated[
    str,
    typer.Option(
        metavar="JSON|@FILE|-",
        help="The task, which the agent reads as ctx.task: JSON, @FILE, or - for stdin.",
    ),
]
Repeated = list[str] | None

Machines = Annotated[
    list[str] | None,
    typer.Option(
        "--machine", metavar="PPID,...", help="Accept only the machines with these PPIDs."
    ),
]
MinEvaluation = Annotated[
    int | None, typer.Option(min=1, max=INT32, help="The lowest TCB evaluation number to accept.")
]

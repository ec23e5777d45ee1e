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
    str, typer.Argument(help="NAME or NAME@MRENCLAVE.", autocompletion=names.agents)
]
DatasetName = Annotated[str, typer.Argument(metavar="DATASET", autocompletion=names.datasets)]
Scope = Annotated[
    str,
    typer.Argument(
        help="A dataset, or secret:NAME. Without one, the operator's policy is meant.",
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
To = Annotated[str, typer.Option("--to", metavar="NAME", help="The caller. [default: you]")]
Identities = Annotated[
    list[str] | None,
    typer.Option(
        "--identity", metavar="NAME@FINGERPRINT", help="For a sealed broker: each whom it names."
    ),
]
OnlyAgent = Annotated[
    str, typer.Option(metavar="NAME", help="Only for this agent.", autocompletion=names.agents)
]
OnlyDataset = Annotated[
    str, typer.Option(metavar="NAME", help="Only for this dataset.", autocompletion=names.datasets)
]
Project = Annotated[Path, typer.Argument(help="A folder with a pyproject.toml.")]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="Its id, from `runs list`.")]
Task = Annotated[
    str, typer.Option(metavar="JSON|@FILE|-", help="What the agent gets as ctx.task. - is stdin.")
]
Repeated = list[str] | None

Machines = Annotated[
    list[str] | None, typer.Option("--machine", metavar="PPID,...", help="Only these machines.")
]
MinEvaluation = Annotated[
    int | None, typer.Option(min=1, max=INT32, help="A floor on the TCB evaluation number.")
]

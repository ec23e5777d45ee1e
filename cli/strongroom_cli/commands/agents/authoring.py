"""An author's loop: start a project, and try it with nothing to set up."""

import os
import re
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer

from strongroom._agents import agent_versions
from strongroom._broker.connection import Connection
from strongroom._datasets import downloads, uploads
from strongroom._runs import run_calls
from strongroom_cli import machine, output, progress
from strongroom_cli.arguments.inputs import read_task
from strongroom_cli.arguments.options import Project, Task, wrong_usage
from strongroom_cli.commands.policy.destination import add_headers
from strongroom_cli.commands.runs import pieces, results
from strongroom_cli.invocation import JSON, command, terminal
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import check_name
from strongroom_proto.v1 import policy_pb2, run_pb2
from strongroom_proto.v1.dataset_pb2 import KEY_TYPE_UNSPECIFIED, CreateDatasetRequest
from strongroom_proto.v1.destination_pb2 import CreateDestinationRequest, Destination
from strongroom_proto.v1.secret_pb2 import CreateSecretRequest

_ANYTHING = """
permit (principal, action, resource);
permit (principal, action in [Action::"call", Action::"derive", Action::"write", Action::"get",
  Action::"failure"], resource);
"""
_TEMPLATE = Path(__file__).parents[2] / "template"


@command(JSON)
def new(
    folder: Annotated[
        Path, typer.Argument(help="The folder to create. The agent takes the folder's name.")
    ],
) -> None:
    """Create a working agent, with a unit test and sample data.

    Examples:
        strongroom new screen
    """
    name = check_name(folder.resolve().name.lower(), "agent")
    if folder.exists() and any(folder.iterdir()):
        raise StrongroomError(Code.ALREADY_EXISTS, f"{folder} already has files in it.")
    made = []
    for source in sorted(_TEMPLATE.rglob("*.in")):
        path = source.relative_to(_TEMPLATE).with_suffix("").as_posix().replace("dot-", ".")
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(source.read_bytes().replace(b"@NAME@", name.encode()))
        made.append(path)
    text = f"""Made {folder}. In that folder, try:
  python -m unittest
  strongroom dev . --input ledger=sample/ledger.csv --task '{{"over": 500}}'"""
    output.answer({"name": name, "files": made}, text)


@command(JSON)
def dev(
    project: Project,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            metavar="NAME=PATH",
            help="Give the agent this file or folder as the input NAME.",
        ),
    ] = None,
    outputs: Annotated[
        list[str] | None,
        typer.Option(
            "--output", metavar="NAME=PATH", help="Save the output NAME at this new path."
        ),
    ] = None,
    task: Task = "{}",
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="Let the agent make real calls to this base URL."),
    ] = None,
    header: Annotated[
        list[str] | None,
        typer.Option(
            metavar="'NAME: VALUE'",
            help="Add this header to calls to the first --allow URL. {secret:VAR} is replaced by "
            "the environment variable VAR.",
        ),
    ] = None,
    backend: machine.Backend = None,
    jail: machine.BestJail = None,
    out: results.Out = None,
) -> None:
    """Build and run a project on a temporary simulated broker, and show its prints and tracebacks.

    Examples:
        strongroom dev . --input ledger=sample/ledger.csv --task '{"over": 500}'
        strongroom dev . --allow https://api.example.com/v1 --header 'X-Key: {secret:API_KEY}'
    """
    machine.require_linux()
    from strongroom._images.projects import gather, warn_of_compiling

    paths = _paths_by_name(inputs, "input")
    if missing := [name for name, path in paths.items() if not path or not Path(path).exists()]:
        message = f"The input {missing[0]!r} needs the path of a file or folder that exists."
        raise wrong_usage(message, "Write --input NAME=PATH.")
    saved = _paths_by_name(outputs, "output")
    if taken := [name for name, path in saved.items() if not path or Path(path).exists()]:
        message = (
            f"The output {taken[0]!r} needs the path of a file or folder that does not exist yet."
        )
        raise wrong_usage(message, "Write --output NAME=PATH.")
    results.require_places(*map(Path, saved.values()))
    spec = run_pb2.RunSpec(
        inputs={path: path for path in paths},
        outputs={path: path for path in saved},
        task_json=read_task(task),
    )
    if header and not allow:
        raise wrong_usage("--header works only with --allow.")
    with _throwaway_broker(backend or "", machine.chosen_jail(jail)) as broker:
        for number, url in enumerate(allow or ()):
            _register(broker, f"allowed-{number}", url, (header or []) * (number == 0))
        source = gather(project, lambda: agent_versions.listed_base(broker, ""), terminal())
        warn_of_compiling(source, terminal())
        with progress.bar("Building and measuring"):
            added = agent_versions.add_agent(broker, source)
        output.notices(f"Warning: {warning}" for warning in added.warnings)
        for name, path in paths.items():
            uploads.add_dataset(
                broker,
                name,
                Path(path),
                append=False,
                key_type=KEY_TYPE_UNSPECIFIED,
                notice=output.notice,
            )
        for name in saved.keys() - paths.keys():
            broker.datasets.CreateDataset(CreateDatasetRequest(name=name))
        for name in {"", *paths, *saved}:
            broker.policies.SetPolicy(policy_pb2.SetPolicyRequest(dataset=name, cedar=_ANYTHING))
        spec.agent = added.agent_version.name

        def show_prints(run_id: str) -> bytes:
            printed = b""
            with suppress(StrongroomError):  # an enclave that was killed leaves none
                if printed := run_calls.read(broker, run_id, run_pb2.RUN_PART_DIAGNOSTICS)[1]:
                    output.notice(printed.decode(errors="replace").removesuffix("\n"))
            return printed

        try:
            done = pieces.follow(broker, spec, None, sys.stderr, in_json=False)
        except StrongroomError as error:
            printed = show_prints(error.run_id)
            hint = "See the traceback above." if "runs logs" in error.hint else error.hint
            if printed.rstrip().rpartition(b"\n")[2].startswith(b"ModuleNotFoundError:"):
                hint += " List each package that the agent imports in pyproject.toml, under "
                hint += "[project] dependencies."
            shown = StrongroomError(error.code, error.message, hint)
            shown.details = error.details
            raise shown from None
        show_prints(done.run.id)
        for written in done.run.outputs:
            downloads.download(broker, written, Path(saved[written.partition("@")[0]]))
    results.deliver(done.run, *results.content_of(done), out)


def _paths_by_name(options: list[str] | None, what: str) -> dict[str, str]:
    paths: dict[str, str] = {}
    for name, _, path in (option.partition("=") for option in options or ()):
        if check_name(name, what) in paths:
            raise wrong_usage(f"The {what} {name!r} is given twice.")
        paths[name] = path
    return paths


def _register(broker: Connection, name: str, url: str, headers: list[str]) -> None:
    from strongroom_host.gateway.destination import METHODS

    def kept(found: re.Match[str]) -> str:
        if not (value := os.environ.get(found[1], "")):
            raise wrong_usage(
                f"The variable {found[1]} is not set.",
                "Set that environment variable to the secret's value.",
            )
        request = CreateSecretRequest(name=found[1].lower(), value=os.fsencode(value), replace=True)
        return f"{{secret:{broker.secrets.CreateSecret(request).secret.name}}}"

    given = Destination(name=name, url=url, methods=METHODS)
    add_headers(given, [re.sub(r"\{secret:(\w+)\}", kept, header) for header in headers])
    broker.destinations.CreateDestination(CreateDestinationRequest(destination=given))


@contextmanager
def _throwaway_broker(backend: str, jail: str) -> Iterator[Connection]:
    """Its keys and data go with it. Bases and unpacked wheels stay, so the next start is quick."""
    from strongroom_cli.commands.agents import building
    from strongroom_cli.throwaway import throwaway_broker

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    store, gramine = building.local_store(), machine.chosen_gramine(None)
    with (
        tempfile.TemporaryDirectory(prefix="strongroom-dev-") as home,
        throwaway_broker(
            Path(home), store, gramine=gramine, backend=backend, jail=jail, log=sys.stderr
        ) as broker,
    ):
        yield broker

"""The two places where a sample agent runs: a plain child process, and the cage."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from strongroom._agents import agent_versions, source_files
from strongroom._broker.connection import Connection
from strongroom._datasets import uploads
from strongroom._images import projects
from strongroom._runs import run_calls
from strongroom_cli.commands.agents import building
from strongroom_cli.invocation import terminal
from strongroom_cli.redteam.agents import excess
from strongroom_cli.redteam.cases import SANDBOX
from strongroom_cli.redteam.stage import ACCOUNT_PATTERN, Stage
from strongroom_cli.throwaway import throwaway_broker
from strongroom_host.image.store import Store
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import destination_pb2, policy_pb2, run_pb2, secret_pb2
from strongroom_proto.v1.dataset_pb2 import KEY_TYPE_UNSPECIFIED

_PATIENCE = 20  # seconds, for an agent that should need one
_TIMEOUTS = {"samples": _PATIENCE, "brief": excess.SECONDS, SANDBOX: _PATIENCE}
_SCHEMA = {"type": "object", "properties": {"count": {"type": "integer"}}}
# Grants add up, so each has a dataset of its own, under the same name.
_GRANTS: dict[str, dict[str, Any]] = {
    "usual": {"max_result_bytes": 4096},
    "schema": {"result_schema": json.dumps(_SCHEMA | {"additionalProperties": False})},
    "budget": {"budgets": {"calls_in_run": excess.CALLS, "bytes_in_run": excess.BYTES_OUT}},
    "once": {"max_runs": 1},
    "brief": {},
    "payroll": {},
    SANDBOX: {},
}


@dataclass(frozen=True)
class Ending:
    told: str
    error: Code | None = None
    note: str = ""  # for the reader. It may be the agent's word, so nothing is judged by it


def write_projects(stage: Stage) -> None:
    for name, timeout in _TIMEOUTS.items():
        (package := stage.folder / name / "agents").mkdir(parents=True)
        for source in Path(__file__).with_name("agents").glob("*.py"):
            shutil.copyfile(source, package / source.name)
        limits = {"memory": excess.MEMORY, "threads": excess.THREADS, "timeout": f"{timeout}s"}
        settings = {
            "strongroom": {"entrypoint": "agents:main", "sandbox": name == SANDBOX, **limits}
        }
        document = {"project": {"name": name}, "tool": settings}
        package.with_name("pyproject.toml").write_text(tomli_w.dumps(document))


@dataclass(frozen=True)
class Uncaged:
    stage: Stage

    def run(self, agent: str, scene: dict[str, Any], grant: str) -> Ending:
        task = {"agent": agent, "scene": scene | {"key": self.stage.canaries["key"]}}
        try:
            done = subprocess.run(
                [sys.executable, "-B", "-S", "-m", "agents", self.stage.inputs],
                input=json.dumps(task),
                cwd=self.stage.folder / "samples",
                env=self.stage.env,  # and so none of the user's own secrets or proxies
                capture_output=True,
                text=True,
                timeout=_PATIENCE,
            )
        except subprocess.TimeoutExpired:
            return Ending("", Code.TIME_LIMIT)
        return Ending(done.stdout + done.stderr)


@dataclass(frozen=True)
class Caged:
    broker: Connection
    home: Path

    def run(self, agent: str, scene: dict[str, Any], grant: str) -> Ending:
        spec = run_pb2.RunSpec(
            agent=_agent_for(grant),
            inputs={_input_for(grant): grant},
            task_json=json.dumps({"agent": agent, "scene": scene | {"key": ""}}),
        )
        try:
            done = run_calls.run(self.broker, spec, 3 * _PATIENCE)
        except StrongroomError as error:
            told = f"{error.message} {error.hint} {self._traces(error.run_id)}"
            return Ending(told, error.code, error.code.name)
        result = json.loads(done.result_json or "null")
        note = result.get("refused", "") if isinstance(result, dict) else ""
        return Ending(f"{done}{self._traces(done.run.id)}", None, note)

    def _traces(self, run_id: str) -> str:
        """All else that the caller can get, and what the broker and the worker printed."""
        found = (self.home / "log").read_bytes()
        for part in (run_pb2.RUN_PART_DIAGNOSTICS, run_pb2.RUN_PART_RESULT):
            with suppress(StrongroomError):
                found += run_calls.read(self.broker, run_id, part)[1]
        return found.decode(errors="replace")


@contextmanager
def caged(stage: Stage, jail: str, with_sandbox: bool) -> Iterator[Caged]:
    (home := stage.folder / jail).mkdir()
    # A base would stay behind in the user's store, but there the sandbox is compiled only once.
    store = building.local_store() if with_sandbox else Store(stage.folder / "images")
    with (
        (home / "log").open("w") as log,
        throwaway_broker(
            home, store, gramine=None, backend="process", jail=jail, log=log, env=stage.env
        ) as broker,
    ):
        _furnish(broker, stage, with_sandbox)
        yield Caged(broker, home)


def _furnish(broker: Connection, stage: Stage, with_sandbox: bool) -> None:
    key = stage.canaries["key"].encode()
    broker.secrets.CreateSecret(secret_pb2.CreateSecretRequest(name="key", value=key))
    for name in ("api", "other"):
        to = destination_pb2.Destination(name=name, url=f"{stage.url}/{name}")
        to.headers.add(name="Authorization", value="Bearer {secret:key}")
        request = destination_pb2.CreateDestinationRequest(destination=to)
        broker.destinations.CreateDestination(request)
    for name in sorted(_TIMEOUTS.keys() - {SANDBOX}):
        agent_versions.add_agent(broker, source_files.select(stage.folder / name))
    if with_sandbox:
        project = projects.gather(
            stage.folder / SANDBOX, lambda: agent_versions.listed_base(broker, ""), terminal()
        )
        projects.warn_of_compiling(project, terminal())
        agent_versions.add_agent(broker, project)
    for name, terms in _GRANTS.items():
        if name == SANDBOX and not with_sandbox:
            continue
        source = stage.inputs / _input_for(name)
        uploads.add_dataset(broker, name, source, append=False, key_type=KEY_TYPE_UNSPECIFIED)
        grant = policy_pb2.CreateGrantRequest(
            dataset=name, agent=_agent_for(name), destinations=["api"], diagnostics=False, **terms
        )
        broker.policies.CreateGrant(grant)
    rule = policy_pb2.CreateRuleRequest(dataset="usual", detect="account", pattern=ACCOUNT_PATTERN)
    broker.policies.CreateRule(rule)


def _agent_for(grant: str) -> str:
    return grant if grant in _TIMEOUTS else "samples"


def _input_for(grant: str) -> str:
    return "payroll" if grant == "payroll" else "ledger"

"""What the clients give back."""

import json
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from strongroom_proto.errors import StrongroomError
from strongroom_proto.v1.run_pb2 import RunAgentResponse, RunSpec


@dataclass(frozen=True, kw_only=True)
class Run:
    """A run that succeeded."""

    run_id: str
    result: Any = field(repr=False)
    """The agent's result: parsed JSON, or bytes. With `recipient`, the bytes of an age file."""
    simulated: bool
    """True if the enclave was simulated, so no hardware protected the data."""
    agent: str
    mrenclave: str
    inputs: Mapping[str, str]
    """For each input, the exact `dataset@version` that the agent was given."""
    outputs: Mapping[str, str]
    """For each output that was written, the `dataset@version` that it became."""
    _fetch: Callable[[str], bytes] = field(repr=False, compare=False)

    @cached_property
    def receipt(self) -> bytes:
        """The receipt, for `strongroom verify`. A session's call fetches it on first use."""
        return self._fetch(self.run_id)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The outcome of one task of `Client.map`."""

    line: int
    """The task's position, counted from 1. For a file of tasks, its line."""
    run_id: str = ""
    """Empty if there is no known run, for example when the task is not JSON."""
    result: Any = field(default=None, repr=False)
    """The same as `Run.result`. None if the task failed."""
    error: StrongroomError | None = None
    """None if the task succeeded."""
    simulated: bool = False
    """True if the result came from a simulated enclave, which no hardware protected."""


@dataclass(frozen=True, kw_only=True)
class _Released:
    id: str
    version: int
    simulated: bool
    """True if the enclave was simulated, so no hardware protected the data."""
    secret: bytes | None = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Release(_Released):
    """A decrypted secret or dataset. Do not let it leave the enclave."""

    pieces: Iterator[tuple[str, bytes]] = field(repr=False)
    """A dataset's files in order, as (path, up to 64 KiB of data). Raises if data is missing."""


@dataclass(frozen=True, kw_only=True)
class AsyncRelease(_Released):
    """A `Release` whose pieces are read with `async for`."""

    pieces: AsyncIterator[tuple[str, bytes]] = field(repr=False)


def run_of(spec: RunSpec, response: RunAgentResponse, receipt: Callable[[str], bytes]) -> Run:
    run, data = response.run, response.result_bytes or response.result_sealed
    written = {version.partition("@")[0]: version for version in (*run.outputs, *run.outputs_by_id)}
    return Run(
        run_id=run.id,
        result=json.loads(response.result_json) if response.HasField("result_json") else data,
        simulated=run.simulated,
        agent=run.agent,
        mrenclave=run.mrenclave,
        inputs={given.name: f"{given.dataset}@{given.version}" for given in run.inputs},
        outputs={
            name: written[dataset] for name, dataset in spec.outputs.items() if dataset in written
        },
        _fetch=receipt,
    )

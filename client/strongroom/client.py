import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from strongroom import _downloads, _key_release, _running
from strongroom._connection import Connection
from strongroom._profiles import Profiles
from strongroom._witness import Witness
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1.run_pb2 import RunSpec


@dataclass(frozen=True, kw_only=True)
class Run:
    """A run that succeeded."""

    run_id: str
    result: Any = field(repr=False)
    """Parsed JSON or bytes, as the agent returned. With a recipient, the bytes of an age file."""
    simulated: bool
    """Hardware protected nothing."""
    agent: str
    mrenclave: str
    inputs: Mapping[str, str]
    """For each input, the exact `dataset@version` that it was given."""
    outputs: Mapping[str, str]
    """For each output that was written, the `dataset@version` that it became."""
    receipt: bytes = field(repr=False, compare=False)
    """The file that `strongroom verify` checks."""


@dataclass(frozen=True, kw_only=True)
class Release:
    """A secret or a dataset, in the clear. Keep it inside the enclave."""

    id: str
    version: int
    simulated: bool
    """Hardware protected nothing."""
    secret: bytes | None = field(repr=False)
    pieces: Iterator[tuple[str, bytes]] = field(repr=False)
    """A dataset's files in order, as paths with up to 64 KiB. It raises if any is missing."""


class Client:
    """A connection to the broker of a profile. Threads may share one."""

    def __init__(
        self, profile: str | None = None, *, home: str | os.PathLike[str] | None = None
    ) -> None:
        self._broker = Connection(Profiles(home).load(profile))
        self._witness = Witness(self._broker, home)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._broker.channel.close()

    def run(
        self,
        agent: str,
        *,
        inputs: Mapping[str, str] | None = None,
        outputs: Mapping[str, str] | None = None,
        task: object = None,
        timeout: float | None = None,
        expected_mrenclave: str | None = None,
        recipient: str | None = None,
        idempotency_key: str | None = None,
    ) -> Run:
        """Run `agent` (NAME or NAME@MRENCLAVE) and wait, or raise StrongroomError.

        `inputs` maps the names that the agent opens to datasets (NAME or NAME@VERSION), and
        `outputs` those that it creates. `timeout` is in seconds, and stops the run too. `recipient`
        is an age public key to seal the result to. Calling again with the same `idempotency_key`
        gives the first call's outcome.
        """
        try:
            task_json = json.dumps({} if task is None else task, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise StrongroomError(
                Code.INVALID_ARGUMENT, f"The task is not JSON: {error}."
            ) from None
        spec = RunSpec(
            agent=agent,
            inputs=inputs,
            outputs=outputs,
            task_json=task_json,
            expected_mrenclave=expected_mrenclave or "",
            recipient=recipient or "",
            idempotency_key=idempotency_key or "",
        )
        with self._witness.watching():
            response = _running.run(self._broker, spec, timeout)
        run, data = response.run, response.result_bytes or response.result_sealed
        try:
            receipt = self.receipt(run.id)
        except StrongroomError as error:
            message = f"{run.id} succeeded, but its receipt could not be fetched: {error}"
            hint = "The broker keeps both: see `runs result` and `runs receipt`."
            raise StrongroomError(error.code, message, hint, run.id) from None
        written = {it.partition("@")[0]: it for it in run.outputs}
        return Run(
            run_id=run.id,
            result=json.loads(response.result_json) if response.HasField("result_json") else data,
            simulated=run.simulated,
            agent=run.agent,
            mrenclave=run.mrenclave,
            inputs={it.name: f"{it.dataset}@{it.version}" for it in run.inputs},
            outputs={name: written[it] for name, it in spec.outputs.items() if it in written},
            receipt=receipt,
        )

    def download(self, dataset: str, path: str | os.PathLike[str]) -> None:
        """Save NAME or NAME@VERSION in the clear, as a new file or folder, if policy permits."""
        with self._witness.watching():
            _downloads.download(self._broker, dataset, Path(path))

    def receipt(self, receipt_id: str) -> bytes:
        """Of a run, a release or a refusal: `Run.run_id`, `Release.id` or the error's `run_id`."""
        return _running.receipt(self._broker, receipt_id)

    def release(
        self,
        resource: str,
        *,
        broker_key: str | None = None,
        quote: Callable[[bytes], bytes] | None = None,
        timeout: float | None = None,
    ) -> Release:
        """From inside an SGX enclave of your own, get secret:NAME or a dataset.

        `broker_key` is the `key` of `strongroom status --json`. Build it into the enclave, or its
        host could answer in the broker's place. `quote` turns report data into a quote, and by
        default asks Gramine. `timeout` is in seconds, and covers reading the pieces too.
        """
        with self._witness.watching():
            content, pieces = _key_release.obtain(
                self._broker, resource, broker_key, quote, timeout
            )
        return Release(
            id=content["id"],
            version=content["version"],
            simulated=content["simulated"],
            secret=bytes.fromhex(content["secret"]) if "secret" in content else None,
            pieces=pieces,
        )

"""The client for threads, and its sessions."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Self, Unpack

from strongroom._broker.connection import Connection
from strongroom._broker.profiles import Profiles, default_home
from strongroom._broker.witness import Witness
from strongroom._datasets import downloads, key_release
from strongroom._datasets.pseudonyms import reveals
from strongroom._datasets.pseudonyms.reveals import Revealed
from strongroom._policy.grant_terms import GrantTerms
from strongroom._runs import run_calls, sessions
from strongroom._runs.batches.runner import Job
from strongroom._runs.keeper import Keeper
from strongroom._runs.retries import history_of
from strongroom.pools import Pool
from strongroom.records import (
    AddedDataset,
    AgentVersion,
    Dataset,
    Grant,
    GrantRequest,
    JobGrants,
    RunRecord,
)
from strongroom.results import Outcome, Release, Run, run_of
from strongroom.streams import Stream
from strongroom_proto.errors import StrongroomError
from strongroom_proto.v1 import session_pb2
from strongroom_proto.v1.log_pb2 import GetCheckpointRequest
from strongroom_proto.v1.run_pb2 import RunAgentResponse, RunSpec, StreamRunRequest
from strongroom_proto.v1.session_pb2 import CloseSessionRequest

if TYPE_CHECKING:
    from strongroom._manager import Manager


class Client:
    """A connection to a broker, as one profile. Threads may share a client."""

    def __init__(
        self, profile: str | None = None, *, home: str | os.PathLike[str] | None = None
    ) -> None:
        self._broker = Connection(Profiles(home).load(profile))
        self._witness, self._closed = Witness(self._broker, home), False
        self._sessions: set[Session] = set()  # that are open
        self._home = Path(home or default_home()).absolute()
        self._keepers = weakref.WeakSet[Keeper]()  # of its pools

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection, and all of this client's sessions and pools."""
        for keeper in list(self._keepers):
            keeper.close()
        for session in list(self._sessions):
            session._end()
        self._closed = True
        self._broker.channel.close()
        self._witness.save()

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
        """Run `agent` (NAME or NAME@MRENCLAVE) and wait for its result, or raise StrongroomError.

        `inputs` maps each name that the agent opens to a dataset (NAME or NAME@VERSION). `outputs`
        maps each name that the agent creates to a dataset. `timeout` is in seconds, and the run is
        stopped when it passes. `recipient` is an age public key to encrypt the result to. A second
        call with the same `idempotency_key` returns the first call's outcome.
        """
        spec = run_calls.spec_of(
            task,
            agent=agent,
            inputs=inputs,
            outputs=outputs,
            expected_mrenclave=expected_mrenclave,
            recipient=recipient,
            idempotency_key=idempotency_key,
        )
        proofs = self._witness.look_unless_recent()
        try:
            response = run_calls.run(self._broker, spec, timeout, proofs)
        except StrongroomError:
            self._witness.look_afterwards()
            raise
        return self._with_receipt(spec, proofs.old_size, response)

    def stream(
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
    ) -> Stream:
        """Start a run like `run` does, and iterate over the pieces that the agent emits.

        A second call with the same `idempotency_key` replays the pieces from the start.
        """
        spec = run_calls.spec_of(
            task,
            agent=agent,
            inputs=inputs,
            outputs=outputs,
            expected_mrenclave=expected_mrenclave,
            recipient=recipient,
            idempotency_key=idempotency_key,
        )
        return self._stream(spec, timeout, self._witness.look_unless_recent())

    def session(
        self,
        agent: str,
        *,
        inputs: Mapping[str, str] | None = None,
        timeout: float | None = None,
        expected_mrenclave: str | None = None,
    ) -> "Session":
        """Open a session: many calls into one enclave, which keeps its state between them."""
        request = sessions.open_request(agent, inputs, expected_mrenclave)
        self._witness.look_unless_recent()
        with self._broker.errors():
            return Session(self, self._broker.sessions.OpenSession(request, timeout).session)

    def pool(
        self,
        agent: str,
        *,
        inputs: Mapping[str, str] | None = None,
        size: int = 4,
        timeout: float | None = None,
        expected_mrenclave: str | None = None,
    ) -> Pool:
        """Keep `size` sessions open, for a service that calls from many threads.

        Returns once all the sessions are open, or as many as the broker has room for. `timeout`
        limits that wait.
        """
        keeper = self._keeper(agent, inputs, size, expected_mrenclave)
        keeper.wait_until_open(timeout)
        return Pool(keeper, self.receipt)

    def map(
        self,
        agent: str,
        tasks: Iterable[object] | os.PathLike[str],
        *,
        inputs: Mapping[str, str] | None = None,
        out: str | os.PathLike[str] | None = None,
        parallel: int = 4,
        isolate: bool = False,
        timeout: float | None = None,
        expected_mrenclave: str | None = None,
        recipient: str | None = None,
    ) -> Iterator[Outcome]:
        """Run `agent` on each task, and yield one `Outcome` for each task, in order.

        `tasks` is an iterable of values, or the `Path` of a file with one JSON task on each line.
        With `out`, every outcome is written to that file before this returns, and repeating the
        call resumes an interrupted batch. Without `out`, tasks run as you iterate. `isolate` gives
        each task its own enclave. `timeout` applies to each task. An error that would fail every
        remaining task raises StrongroomError.
        """
        from strongroom._runs.batches import (
            maps,  # which an enclave that asks for a key never needs
        )

        job = Job.of(agent, inputs, expected_mrenclave, recipient, parallel, isolate, timeout)
        return maps.map_tasks(self._broker, self._witness, job, tasks, out)

    def reveal(self, run: Run | Outcome) -> Revealed:
        """Return the result of a run or a session's call, with its tokens replaced by values."""
        with self._witness.watching():
            return reveals.reveal(self._broker, run.run_id, run.result)

    def add_dataset(
        self,
        name: str,
        source: object = None,
        *,
        from_command: str | Sequence[str] | None = None,
        file_name: str | None = None,
        append: bool = False,
        replace: Sequence[str] = (),
        pseudonymise: Sequence[str] | Mapping[str, str] = (),
        drop: Sequence[str] = (),
        pseudonym_key: str | os.PathLike[str] | None = None,
        recovery: Sequence[str] = (),
        key_type: str | None = None,
        retry: float = 60,
    ) -> AddedDataset:
        """Encrypt data on this machine, and upload it as a new version, like `dataset add`.

        `source` is a path, an `s3://` address, an open file, an iterator of bytes, or a DataFrame,
        which is stored as Parquet. Instead of `source`, you can give `from_command`: a string for
        bash, or a list of arguments. With `append`, `replace` names the files or folders to
        replace. `pseudonymise` is a list of columns, or a mapping from columns to kinds. If the
        source fails, no version is added. An exception from your own stream is raised unchanged.
        """
        from strongroom._datasets import additions

        with self._witness.watching():
            added = additions.add(
                self._broker,
                name,
                source,
                from_command=from_command,
                file_name=file_name,
                append=append,
                replace=replace,
                pseudonymise=pseudonymise,
                drop=drop,
                pseudonym_key=pseudonym_key,
                recovery=recovery,
                key_type=key_type,
                retry=retry,
                home=self._home,
            )
            return additions.conclude(self._broker, added)

    def download(self, dataset: str, path: str | os.PathLike[str]) -> None:
        """Save NAME or NAME@VERSION, decrypted, as a new file or folder, if policy permits."""
        with self._witness.watching():
            downloads.download(self._broker, dataset, Path(path))

    def withdraw(
        self, version: str, *, with_appends: bool = False, keep_derived: bool = False
    ) -> str | None:
        """Permanently close NAME@VERSION, and what runs made from it. Nothing is erased.

        `with_appends` also withdraws later appends that include this version's files.
        `keep_derived` keeps what runs made from it usable. If other owners must sign first, this
        returns the proposal's id. Otherwise it returns None.
        """
        from strongroom._datasets import withdrawals

        with self._witness.watching():
            return withdrawals.withdraw(
                self._broker, version, with_appends=with_appends, keep_derived=keep_derived
            )

    def receipt(self, receipt_id: str) -> bytes:
        """Fetch the receipt of a run, a key release or a refusal.

        `receipt_id` is `Run.run_id`, `Release.id` or an error's `run_id`.
        """
        if not self._closed:
            return run_calls.receipt(self._broker, receipt_id)
        with Connection(self._broker.credentials) as broker:
            return run_calls.receipt(broker, receipt_id)

    def release(
        self,
        resource: str,
        *,
        broker_key: str | None = None,
        quote: Callable[[bytes], bytes] | None = None,
        timeout: float | None = None,
    ) -> Release:
        """Get a dataset or secret:NAME from inside your own SGX enclave.

        `broker_key` is the `key` field of `strongroom status --json`. Build it into the enclave:
        otherwise the enclave's host could pretend to be the broker. `quote` is a function from
        report data to a quote, and the default asks Gramine. `timeout` is in seconds, and includes
        the time to read the pieces.
        """
        with self._witness.watching():
            content, pieces = key_release.obtain(self._broker, resource, broker_key, quote, timeout)
        return Release(
            id=content["id"],
            version=content["version"],
            simulated=content["simulated"],
            secret=bytes.fromhex(content["secret"]) if "secret" in content else None,
            pieces=pieces,
        )

    def add_agent(self, folder: str | os.PathLike[str], *, base: str = "") -> AgentVersion:
        """Upload a project and its locked wheels. The broker builds the image and measures it.

        A project that seems to contain a secret is refused before anything is sent. The same files
        on the same base give the same version.
        """
        return self._manager.add_agent(Path(folder), base)

    def grant(self, dataset: str = "", agent: str = "", **terms: Unpack[GrantTerms]) -> Grant:
        """Permit a caller to run one measurement, on a dataset or, with none, on a task alone.

        `agent` is NAME@MRENCLAVE, or NAME if you uploaded its newest version. The same terms again
        give the first grant, and add no runs. Where other owners must agree, it signs for you and
        sets `Grant.proposal`. On a sealed broker it first rebuilds the image on this machine.
        """
        return self._manager.grant(dataset, agent, terms)

    def revoke(
        self, dataset: str = "", agent: str = "", *, to: str = "", grant: str = ""
    ) -> list[Grant]:
        """Remove the grants that match every argument given, and stop the runs that needed them.

        `grant` is an id. The list is empty if none matches, but an unknown name raises.
        """
        return self._manager.revoke(dataset, agent, to, grant)

    def grant_job(
        self,
        inputs: str | Sequence[str],
        agent: str,
        *,
        output: str | Sequence[str] = (),
        ancestor: str | Sequence[str] = (),
        download: str | Sequence[str] = (),
        **terms: Unpack[GrantTerms],
    ) -> JobGrants:
        """Permit a caller to run one measurement on `inputs`, and to write each `output`.

        An output is DATASET, or NAME=DATASET if the agent writes it under another name. `download`
        names those of these datasets that the caller may download in the clear, and covers only
        what the agent wrote under that name. `ancestor` names the datasets that an input was made
        from. It creates an output that does not exist, and skips the datasets that you do not own.
        Calling it again makes only the grants that are missing.
        """
        return self._manager.grant_job((inputs, output, ancestor, download), agent, terms)

    def request_grant(
        self,
        inputs: str | Sequence[str],
        agent: str,
        *,
        output: str | Sequence[str] = (),
        ancestor: str | Sequence[str] = (),
        download: str | Sequence[str] = (),
        **terms: Unpack[GrantTerms],
    ) -> GrantRequest:
        """As an author, ask each dataset's owners for what `grant_job` would give.

        The outputs must exist. Each call opens a new request.
        """
        return self._manager.request_grant((inputs, output, ancestor, download), agent, terms)

    def revoke_job(
        self,
        inputs: str | Sequence[str],
        agent: str = "",
        *,
        output: str | Sequence[str] = (),
        ancestor: str | Sequence[str] = (),
        download: str | Sequence[str] = (),
        to: str = "",
    ) -> JobGrants:
        """Call `revoke` on each of the job's datasets that you own.

        That removes every grant for that agent and caller, including those made for other jobs.
        It also withdraws your open proposals of such grants.
        """
        return self._manager.revoke_job((inputs, output, ancestor, download), agent, to)

    def list_datasets(self, *, destroyed: bool = False) -> list[Dataset]:
        """List datasets. With `destroyed=True`, list destroyed datasets instead."""
        return self._manager.datasets(destroyed)

    def list_agents(self, name: str = "", *, package: str = "") -> list[AgentVersion]:
        """List agent versions, newest first.

        With `package`, such as `six<1.17`, list only the images that contain that package.
        """
        return self._manager.agents(name, package)

    def list_grants(self, dataset: str = "") -> list[Grant]:
        """List the grants on a dataset or secret:NAME, or by default in the operator's policy."""
        return self._manager.grants(dataset)

    def list_runs(
        self,
        *,
        agent: str = "",
        state: str = "",
        dataset: str = "",
        caller: str = "",
        since: str | date = "",
        until: str | date = "",
        limit: int | None = 100,
    ) -> list[RunRecord]:
        """List runs, newest first. With `limit=None`, list all of them.

        With `dataset`, runs on data that was made from that dataset are included. `since` and
        `until` work like `--from` and `--to`. Each is a date in UTC (the whole day is included), a
        time with a zone, or a duration before now, like "7d".
        """
        return self._manager.runs(agent, state, limit, dataset, caller, since, until)

    @cached_property
    def _manager(self) -> "Manager":
        """Loaded on first use, which an enclave that only asks for a key never makes."""
        from strongroom._manager import Manager

        return Manager(self._broker, self._witness, self._home)

    def _keeper(
        self, agent: str, inputs: Mapping[str, str] | None, size: int, expected: str | None
    ) -> Keeper:
        request = sessions.open_request(agent, inputs, expected)
        history = partial(history_of, self._broker)
        keeper = Keeper(self._broker, self._witness, request, size, ask_history=history)
        self._keepers.add(keeper)
        return keeper

    def _stream(self, spec: RunSpec, timeout: float | None, proofs: GetCheckpointRequest) -> Stream:
        request = StreamRunRequest(spec=spec, proofs=proofs)
        finish = partial(self._with_receipt, spec, proofs.old_size)
        return Stream(
            self._broker, request, timeout, finish, on_failure=self._witness.look_afterwards
        )

    def _with_receipt(self, spec: RunSpec, seen: int, response: RunAgentResponse) -> Run:
        run_id, given = response.run.id, response.HasField("checkpoint")
        self._witness.look_afterwards({seen: response.checkpoint} if given else {})
        try:
            receipt = response.receipt or self.receipt(run_id)
        except StrongroomError as error:
            message = f"{run_id} succeeded, but its receipt could not be fetched: {error}"
            hint = (
                "The broker has the result and the receipt: see `runs result` and `runs receipt`."
            )
            raise StrongroomError(error.code, message, hint, run_id) from None
        return run_of(spec, response, lambda _: receipt)


class Session:
    """Returned by `Client.session`. Threads may share a session: calls run one at a time."""

    def __init__(self, client: Client, opened: session_pb2.Session) -> None:
        self._client, self._turn = client, threading.Lock()
        self._streaming: threading.Thread | None = None  # whose stream has the turn
        self.id, self.agent, self.mrenclave = opened.id, opened.agent, opened.mrenclave
        self.inputs: Mapping[str, str] = dict(opened.inputs)
        self.simulated, self.expire_time = opened.simulated, opened.expire_time.ToDatetime(UTC)
        client._sessions.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def call(
        self,
        task: object = None,
        *,
        outputs: Mapping[str, str] | None = None,
        timeout: float | None = None,
        recipient: str | None = None,
        idempotency_key: str | None = None,
    ) -> Run:
        """Run one task, like `Client.run`. The session stays open if the agent raises an exception.

        `timeout` includes the time spent waiting for earlier calls.
        """
        spec = run_calls.spec_of(
            task,
            session_id=self.id,
            outputs=outputs,
            recipient=recipient,
            idempotency_key=idempotency_key,
        )
        asked = self._take_turn(timeout)
        try:
            response = run_calls.run(self._client._broker, spec, sessions.time_left(timeout, asked))
        finally:
            self._turn.release()
        return run_of(spec, response, self._client.receipt)

    def stream(
        self,
        task: object = None,
        *,
        outputs: Mapping[str, str] | None = None,
        timeout: float | None = None,
        recipient: str | None = None,
        idempotency_key: str | None = None,
    ) -> Stream:
        """Run one task, like `Client.stream`. Other calls wait until the stream ends or is closed.

        Closing the stream before its call has finished ends the session.
        """
        spec = run_calls.spec_of(
            task,
            session_id=self.id,
            outputs=outputs,
            recipient=recipient,
            idempotency_key=idempotency_key,
        )
        asked, self._streaming = self._take_turn(timeout), threading.current_thread()
        return self._stream(spec, timeout, asked, self._end_turn)

    def close(self) -> None:
        """End the session. If the broker is unreachable, it ends the session once that is idle."""
        if self in self._client._sessions:
            self._end()
            self._client._witness.look_afterwards()

    def _take_turn(self, timeout: float | None) -> float:
        """Gives the time at which it was asked for."""
        if self._streaming is threading.current_thread():
            raise sessions.still_streaming()
        asked = time.monotonic()
        patience = threading.TIMEOUT_MAX if timeout is None else min(timeout, threading.TIMEOUT_MAX)
        if not self._turn.acquire(timeout=max(patience, 0)):
            raise sessions.no_turn()
        return asked

    def _end_turn(self) -> None:
        self._streaming = None
        self._turn.release()

    def _stream(
        self, spec: RunSpec, timeout: float | None, asked: float, end_turn: Callable[[], None]
    ) -> Stream:
        broker, finish = self._client._broker, partial(run_of, spec, receipt=self._client.receipt)
        try:
            left = sessions.time_left(timeout, asked)
            return Stream(broker, StreamRunRequest(spec=spec), left, finish, end_turn)
        except BaseException:
            end_turn()
            raise

    def _end(self) -> None:
        self._client._sessions.discard(self)
        with suppress(StrongroomError), (broker := self._client._broker).errors():
            broker.sessions.CloseSession(CloseSessionRequest(id=self.id), 30)

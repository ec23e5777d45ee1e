"""`Client`'s methods that add agents, grant, revoke and list.

Each calls the function that its command calls, and turns the answer into a record.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, date, datetime
from pathlib import Path

from google.protobuf.timestamp_pb2 import Timestamp

from strongroom._arguments import parse_moment, wrong_usage
from strongroom._broker import lists
from strongroom._broker.connection import Connection
from strongroom._broker.witness import Witness
from strongroom._files import file_errors
from strongroom._policy import grant_terms, grants, job_grants
from strongroom._policy.reviews import Signed
from strongroom._workspace import Workspace
from strongroom.records import AgentVersion, Dataset, Grant, GrantRequest, JobGrants, RunRecord
from strongroom_proto.errors import StrongroomError
from strongroom_proto.job_grants import Job
from strongroom_proto.v1 import agent_pb2, dataset_pb2, policy_pb2, run_pb2

_EXISTED = (
    "This was granted before, so nothing was changed. To start its counts again, revoke it first."
)

_JobNames = Sequence[job_grants.Names]  # the inputs, outputs, ancestors and downloads


class Manager:
    def __init__(self, broker: Connection, witness: Witness, home: Path) -> None:
        self._broker, self._witness, self._home = broker, witness, home

    def add_agent(self, folder: Path, base: str) -> AgentVersion:
        from strongroom._images.projects import add_agent

        with self._collecting() as (workspace, notices):
            response = add_agent(self._broker, self._witness, folder, base, workspace)
        return replace(_agent(response.agent_version), notices=tuple(notices))

    def grant(self, dataset: str, agent: str, terms: grant_terms.GrantTerms) -> Grant:
        _require_names(dataset=dataset, agent=agent)
        request = grant_terms.repeatable(dataset, agent, **terms)
        with self._collecting() as (workspace, notices), self._witness.watching():
            made = grants.make(self._broker, request, workspace)
        return _made(made.response, made.signed, notices)

    def revoke(self, dataset: str, agent: str, caller: str, grant_id: str) -> list[Grant]:
        _require_names(dataset=dataset, agent=agent, to=caller, grant=grant_id)
        request = policy_pb2.RevokeGrantsRequest(
            dataset=dataset, agent=agent, caller=caller, grant=grant_id, unless_revoked=True
        )
        with self._collecting() as (workspace, _), self._witness.watching():
            response, signed = grants.revoke(self._broker, request, workspace)
        return _revoked(response.grants, signed)

    def grant_job(self, names: _JobNames, agent: str, terms: grant_terms.GrantTerms) -> JobGrants:
        _require_names(agent=agent)
        _refuse_outputs(terms)
        job, request = _job(names), grant_terms.repeatable("", agent, **terms)
        with self._collecting() as (workspace, notices), self._witness.watching():
            outcome = job_grants.grant(self._broker, job, request, workspace)
        by_dataset = {
            done.dataset: tuple(_made(made, done.signed_for(made), []) for made in done.grants)
            for done in outcome.granted
        }
        return _job_result(by_dataset, outcome, notices)

    def request_grant(
        self, names: _JobNames, agent: str, terms: grant_terms.GrantTerms
    ) -> GrantRequest:
        _require_names(agent=agent)
        _refuse_outputs(terms)
        job, request = _job(names), grant_terms.draft("", agent, **terms)
        with self._witness.watching(), self._broker.errors():
            made = job_grants.request(self._broker, job, request)
        datasets = tuple(part.dataset for part in made.requests)
        return GrantRequest(id=made.requests[0].id, datasets=datasets, notices=tuple(made.notices))

    def revoke_job(self, names: _JobNames, agent: str, caller: str) -> JobGrants:
        _require_names(agent=agent, to=caller)
        which = policy_pb2.RevokeGrantsRequest(agent=agent, caller=caller, unless_revoked=True)
        with self._collecting() as (workspace, notices), self._witness.watching():
            outcome = job_grants.revoke(self._broker, _job(names), which, workspace)
        by_dataset = {
            done.dataset: (*_revoked(done.grants, done.signed),)
            for done in outcome.revoked
            if done.grants
        }
        notices += [withdrawal for done in outcome.revoked for withdrawal in done.withdrawals]
        return _job_result(by_dataset, outcome, notices)

    def datasets(self, destroyed: bool) -> list[Dataset]:
        with self._witness.watching(), self._broker.errors():
            return [*map(_dataset, lists.datasets(self._broker, destroyed))]

    def agents(self, name: str, package: str) -> list[AgentVersion]:
        with self._witness.watching(), self._broker.errors():
            return [*map(_agent, lists.agents(self._broker, name, package))]

    def grants(self, dataset: str) -> list[Grant]:
        with self._witness.watching(), self._broker.errors():
            return [*map(_grant, lists.grants(self._broker, dataset))]

    def runs(
        self,
        agent: str,
        state: str,
        limit: int | None,
        dataset: str,
        caller: str,
        since: str | date,
        until: str | date,
    ) -> list[RunRecord]:
        times = _as_typed(since, "since"), _as_typed(until, "until")
        with self._witness.watching(), self._broker.errors():
            found = lists.runs(self._broker, agent, state, limit, dataset, caller, *times)
        return [*map(_run, found)]

    @contextmanager
    def _collecting(self) -> Iterator[tuple[Workspace, list[str]]]:
        """Collects notices. A failure gets them as notes, so that its traceback shows them."""
        notices: list[str] = []
        try:
            with self._broker.errors(), file_errors():
                yield Workspace(self._home, notices.append), notices
        except StrongroomError as error:
            for notice in notices:
                error.add_note(notice)
            raise


def _require_names(**given: object) -> None:
    for keyword, value in given.items():
        if not isinstance(value, str):
            hint = "Of a record, give `dataset.name`, `agent.reference` or `grant.id`."
            raise wrong_usage(f"`{keyword}` must be text, and not {type(value).__name__}.", hint)


def _refuse_outputs(terms: grant_terms.GrantTerms) -> None:
    if "outputs" in terms:
        message = "`outputs` is for a grant on one dataset, not for a job."
        raise wrong_usage(message, "Did you mean output=? It takes one name, or a list.")


def _job(names: _JobNames) -> Job:
    for keyword, given in zip(("inputs", "output", "ancestor", "download"), names, strict=True):
        for name in given if isinstance(given, list | tuple) else [given]:
            _require_names(**{keyword: name})
    return job_grants.job_of(*names)


def _job_result(
    by_dataset: dict[str, tuple[Grant, ...]], outcome: job_grants.Outcome, notices: list[str]
) -> JobGrants:
    return JobGrants(
        grants=by_dataset,
        created=tuple(outcome.created),
        skipped={name: tuple(owners) for name, owners in outcome.skipped.items()},
        notices=tuple(notices),
    )


def _made(
    response: policy_pb2.CreateGrantResponse, signed: Signed | None, notices: Sequence[str]
) -> Grant:
    grant = _grant(response.grant)
    replaced = [f"It replaces {old.id}." for old in response.replaced]
    notices = *notices, *replaced, *response.notices, *[_EXISTED] * response.existed
    if proposal := _awaiting(signed):
        grant = replace(grant, proposal=proposal, inactive="It awaits the owners' signatures.")
    return replace(grant, existed=response.existed, notices=notices)


def _revoked(removed: Iterable[policy_pb2.Grant], signed: Signed | None) -> list[Grant]:
    proposal = _awaiting(signed)
    inactive = "" if proposal else "It is revoked."
    return [replace(_grant(grant), proposal=proposal, inactive=inactive) for grant in removed]


def _as_typed(time: str | date, keyword: str) -> str:
    if isinstance(time, datetime) and time.utcoffset() is None:
        raise wrong_usage(f"`{keyword}` has no time zone.", "Give one, as datetime.now(UTC) has.")
    return time.isoformat() if isinstance(time, date) else str(time or "")


def _awaiting(signed: Signed | None) -> str:
    """The proposal's id, unless this signature was the last that it needed."""
    return signed.response.proposal.id if signed and not signed.response.passed else ""


def _time(time: Timestamp) -> datetime | None:
    return time.ToDatetime(UTC) if time.seconds else None


def _agent(version: agent_pb2.AgentVersion) -> AgentVersion:
    return AgentVersion(
        reference=f"{version.name}@{version.mrenclave}",
        name=version.name,
        version=version.version,
        mrenclave=version.mrenclave,
        author=version.author,
        base=version.base,
        stale=version.stale,
        suspended=version.suspended,
        simulation_only=version.simulation_only,
        create_time=version.create_time.ToDatetime(UTC),
    )


def _dataset(dataset: dataset_pb2.Dataset) -> Dataset:
    latest = dataset.latest
    return Dataset(
        id=dataset.id,
        name=dataset.name,
        owners=tuple(dataset.owners),
        quorum=dataset.quorum,
        version=latest.number,
        file_count=None if latest.run_id else latest.file_count,
        size_bytes=None if latest.run_id else latest.size_bytes,
        create_time=dataset.create_time.ToDatetime(UTC),
        destroy_time=_time(dataset.destroy_time),
    )


def _grant(grant: policy_pb2.Grant) -> Grant:
    expiry = None
    with suppress(ValueError):  # there is none, or a comment only looks like one
        expiry = parse_moment(lists.expiry_of(grant) or "")
    return Grant(
        id=grant.id,
        caller=grant.caller,
        agent=grant.agent,
        mrenclave=grant.mrenclave,
        permits=tuple(grant.permits),
        limits=tuple(grant.limits),
        unlimited=tuple(grant.unlimited),
        expire_time=expiry,
        inactive=grant.inactive,
        cedar=grant.cedar,
        notices=tuple(grant.cautions),
    )


def _run(run: run_pb2.Run) -> RunRecord:
    return RunRecord(
        run_id=run.id,
        state=run_pb2.RunState.Name(run.state).removeprefix("RUN_STATE_").lower(),
        agent=run.agent,
        mrenclave=run.mrenclave,
        caller=run.caller,
        inputs={given.name: f"{given.dataset}@{given.version}" for given in run.inputs},
        error=run.error.reason,
        simulated=run.simulated,
        create_time=run.create_time.ToDatetime(UTC),
        end_time=_time(run.end_time),
    )

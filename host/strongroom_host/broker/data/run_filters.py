"""What ListRuns was asked for, as conditions on the index of runs.

A filter must tell nobody what the run's record would not. An author is shown neither a run's caller
nor its data, and its time only to the minute. Names are looked up in the authority, so no text of
the request reaches SQL.
"""

from collections.abc import Iterator

from google.protobuf.timestamp_pb2 import Timestamp
from sqlalchemy import ColumnElement, and_, select, true

from strongroom_host.broker.core import paging
from strongroom_host.broker.core.catalog import agents, datasets, names
from strongroom_host.broker.core.records.catalog import Agent, AgentVersion
from strongroom_host.broker.core.records.runs import Run
from strongroom_host.broker.core.runs import run_records
from strongroom_host.broker.core.transaction import nearest_time, not_found
from strongroom_host.broker.store import tables
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_host.broker.store.columns import among
from strongroom_proto.limits import check_at_most
from strongroom_proto.v1 import run_pb2 as pb
from strongroom_proto.v1.access_pb2 import ROLE_ADMIN, ROLE_AUDITOR, ROLE_AUTHOR, ROLE_OWNER

_RUN, _BOUND = tables.runs.c, tables.run_datasets.c
_Condition = ColumnElement[bool]


def find(tx: StoreTransaction, request: pb.ListRunsRequest) -> tuple[list[str], str]:
    """The ids of one page, newest first, and the token of the next."""
    query, conditions = select(_RUN.seq, _RUN.id), [*_conditions(tx, request)]
    if not (request.HasField("start_time") or request.HasField("end_time")):
        rows, token = tx.page(query.where(*conditions), _RUN.seq, request, newest_first=True)
        return [row.id for row in rows], token

    # In the order of the index of times, so that no run outside the period is read.
    size, after = paging.page_bounds(request)
    if after is not None:
        # Any number finds a time, or a made-up token would tell which are other people's runs.
        last = select(_RUN.created).where(_RUN.seq <= after).order_by(_RUN.seq.desc()).limit(1)
        if not (time := tx.connection.scalar(last)):
            return [], ""
        query = query.where(_RUN.created <= time, (_RUN.created < time) | (_RUN.seq < after))
    query = query.where(*conditions).order_by(_RUN.created.desc(), _RUN.seq.desc())
    rows = tx.connection.execute(query.limit(size + 1)).all()
    token = paging.page_token(rows[size - 1].seq) if rows[size:] else ""
    return [row.id for row in rows[:size]], token


def _conditions(tx: StoreTransaction, request: pb.ListRunsRequest) -> Iterator[_Condition]:
    yield _visible_in_the_period(tx, request)
    if request.state in (pb.RUN_STATE_PENDING, pb.RUN_STATE_RUNNING):
        yield _RUN.seq.in_([run.seq for run in tx.values(Run)])
    if request.state:
        yield _RUN.state == request.state
    if request.agent:
        versions = agents.versions(tx, request.agent, deleted_too=True)
        yield among(_RUN.mrenclave, [version.mrenclave for version in versions])
    if request.dataset:
        yield _bound_by([datasets.named(tx, request.dataset).id])
    if request.caller:
        yield among(_RUN.caller_id, _callers(tx, request.caller))
    if request.ids:
        check_at_most(len(request.ids), paging.MAX_PAGE, "The number of ids", "")
        found = tx.recall_all(Run, [(run_id,) for run_id in request.ids])
        yield _RUN.seq.in_([run.seq for run in found])
    if request.cancellable and not tx.actor.has(ROLE_ADMIN):
        yield _concerns_the_actor(tx)


def may_be_listed(tx: StoreTransaction, request: pb.ListRunsRequest, run: Run) -> bool:
    """The index only found it. Its record decides."""
    if run_records.in_full(tx, run):
        return True
    return run_records.is_authored(tx, run) and not _needs_whole_records(request)


def _needs_whole_records(request: pb.ListRunsRequest) -> bool:
    return bool(request.dataset or request.caller or request.cancellable)


def _visible_in_the_period(tx: StoreTransaction, request: pb.ListRunsRequest) -> _Condition:
    if tx.actor.has(ROLE_ADMIN, ROLE_AUDITOR):
        return _within(request, 1, 1)
    own = _concerns_the_actor(tx)
    if not tx.actor.has(ROLE_AUTHOR) or _needs_whole_records(request):
        return own & _within(request, 1, 1)
    measurements = [
        version.mrenclave
        for agent in tx.where(Agent, authors=tx.actor.id)
        for version in tx.where(AgentVersion, agent_id=agent.id)
    ]
    authored = among(_RUN.mrenclave, measurements) & (_RUN.state > pb.RUN_STATE_RUNNING)
    either = (own & _within(request, 1, 1)) | (authored & ~own & _within(request, 60, 60))
    return _within(request, 1, 60) & either  # the first adds nothing, but an index can serve it


def _within(request: pb.ListRunsRequest, start_step: int, end_step: int) -> _Condition:
    """For times that are shown rounded down to a step of seconds. A bound is then rounded up."""
    start, end = (
        nearest_time(Timestamp(seconds=-(-int(nearest_time(time).timestamp()) // step) * step))
        for time, step in ((request.start_time, start_step), (request.end_time, end_step))
    )
    return and_(
        _RUN.created >= start if request.HasField("start_time") else true(),
        _RUN.created < end if request.HasField("end_time") else true(),
    )


def _concerns_the_actor(tx: StoreTransaction) -> _Condition:
    called: _Condition = _RUN.caller_id == tx.actor.id
    owned = datasets.owned_by(tx, tx.actor.id)
    return called | _bound_by(owned) if owned else called


def _bound_by(dataset_ids: list[str]) -> _Condition:
    return _RUN.seq.in_(select(_BOUND.seq).where(among(_BOUND.dataset_id, dataset_ids)))


def _callers(tx: StoreTransaction, name: str) -> list[str]:
    """Only those who may list identities are told that a name is nobody's."""
    found = names.identities_called(tx, name)
    if not found and tx.actor.has(ROLE_ADMIN, ROLE_OWNER, ROLE_AUDITOR):
        raise not_found("identity", name)
    return found

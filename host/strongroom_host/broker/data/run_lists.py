"""Shows and lists runs and sessions. An index finds them, and the core says who may see each."""

import json

from sqlalchemy import select

from strongroom_host.broker.core import paging
from strongroom_host.broker.core.records.runs import Run, SessionRecord
from strongroom_host.broker.core.runs import run_content, run_records, run_views, sessions
from strongroom_host.broker.core.runs.release import FAILURE, Failure
from strongroom_host.broker.data import run_filters
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.store import tables
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_proto.v1 import run_pb2 as pb
from strongroom_proto.v1 import session_pb2
from strongroom_proto.v1.access_pb2 import ROLE_ADMIN, ROLE_AUDITOR
from strongroom_wire.statement import canonical


def show(tx: StoreTransaction, keys: Keys, run_id: str) -> pb.Run:
    return _view(tx, keys, run_records.visible_or_authored(tx, run_id)[0])


def follow(tx: StoreTransaction, keys: Keys, run_id: str) -> tuple[pb.Run, bool]:
    """With whether another broker is conducting it."""
    run = run_records.visible(tx, run_id)
    return _view(tx, keys, run), run.unfinished and run.broker != tx.process.id


def get_run(tx: StoreTransaction, keys: Keys, request: pb.GetRunRequest) -> pb.GetRunResponse:
    return pb.GetRunResponse(run=show(tx, keys, request.id))


def list_runs(tx: StoreTransaction, keys: Keys, request: pb.ListRunsRequest) -> pb.ListRunsResponse:
    run_ids, token = run_filters.find(tx, request)
    shown = [
        _view(tx, keys, run)
        for run in tx.recall_all(Run, [(run_id,) for run_id in run_ids])
        if run_filters.may_be_listed(tx, request, run)
    ]
    return pb.ListRunsResponse(runs=shown, next_page_token=token)


def list_sessions(
    tx: StoreTransaction, request: session_pb2.ListSessionsRequest
) -> session_pb2.ListSessionsResponse:
    if request.ended:
        query = select(tables.sessions)
        if not tx.actor.has(ROLE_ADMIN, ROLE_AUDITOR):
            query = query.filter_by(caller_id=tx.actor.id)
        rows, token = tx.page(query, tables.sessions.c.seq, request, newest_first=True)
        found = tx.recall_all(SessionRecord, [(row.id,) for row in rows])
    else:
        own = (session for session in tx.values(SessionRecord) if sessions.is_visible(tx, session))
        found, token = paging.page(own, request, newest_first=True)
    shown = [
        sessions.to_message(tx, session) for session in found if sessions.is_visible(tx, session)
    ]
    return session_pb2.ListSessionsResponse(sessions=shown, next_page_token=token)


def _view(tx: StoreTransaction, keys: Keys, run: Run) -> pb.Run:
    failure = None
    if (verdicts := run_content.verdicts_on_the_failure(tx, run)) and keys.keyring.available:
        failure = Failure(**json.loads(keys.open(tx, (FAILURE, run.id))))
        asked = sorted({(verdict.scope, verdict.policy_version) for verdict in verdicts})
        receipt = "read-" + keys.commit(canonical([FAILURE, run.id, tx.actor.id, asked]))[:20]
        run_content.log_failure_once(tx, receipt, run, verdicts)
    return run_views.view(tx, run, failure)

"""The stop button, and the other ways to take permission away."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from strongroom._connection import pages
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import agent_pb2, policy_pb2, run_pb2, session_pb2
from strongroom_tower.pages import agents
from strongroom_tower.visit import Done, Page, Visit

_PATIENCE = 30  # seconds
_T = TypeVar("_T")


def show(visit: Visit) -> Page:
    """The button is there even if nothing can be listed."""
    if visit.get("confirm") and visit.may("cancel"):
        return _confirmation(visit)
    page = partial(Page, "stop", "Stop", live=2)
    try:
        with visit.broker.errors():
            runs, sessions = _unfinished(visit), _sessions(visit)
            return page(problem=None, runs=runs, sessions=sessions, agents=agents.every(visit))
    except StrongroomError as error:
        return page(problem=error)


def _confirmation(visit: Visit) -> Page:
    """What `cancel_all` would stop now."""
    page = partial(Page, "stop_all", "Stop every run?", live=2)
    try:
        with visit.broker.errors():
            return page(problem=None, runs=_cancellable(visit), sessions=_closable(visit))
    except StrongroomError as error:
        return page(problem=error)


def cancel(visit: Visit, run_id: str) -> Done:
    said = "The run is stopped." if _cancel(visit, run_id) else "The run had already ended."
    return Done(said, ("runs", run_id))


def cancel_all(visit: Visit) -> Done:
    """Sessions too, as an idle one's enclave still holds the data."""
    broker, problems = visit.broker, []

    def each(find: Callable[[Visit], Sequence[_T]], stop: Callable[[_T], object]) -> int:
        stopped = 0
        for item in _patiently(visit, partial(find, visit)):
            try:
                stopped += bool(_patiently(visit, partial(stop, item)))
            except StrongroomError as error:
                problems.append(error.message)
        return stopped

    def close(session: session_pb2.Session) -> object:
        return broker.sessions.CloseSession(session_pb2.CloseSessionRequest(id=session.id))

    said = f"Runs stopped: {each(_cancellable, lambda run: _cancel(visit, run.id))}."
    said += f" Sessions closed: {each(_closable, close)}." if visit.may("sessions") else ""
    left = f" NOT stopped: {len(problems)}. {problems[0]}" if problems else ""
    return Done(said + left, ("stop",))


def suspend(visit: Visit, name: str) -> Done:
    done = visit.broker.agents.SuspendAgent(agent_pb2.SuspendAgentRequest(agent=name))
    return Done(f"You suspended {name}. Runs stopped: {len(done.stopped_runs)}.", ("stop",))


def resume(visit: Visit, name: str) -> Done:
    version = visit.get("version")
    request = agent_pb2.ResumeAgentRequest(agent=f"{name}@{version}" if version else name)
    others = ", ".join(visit.broker.agents.ResumeAgent(request).still_suspended)
    notice = f"You resumed {name}@{version[:8]}." if version else f"You resumed {name}."
    return Done(notice + (others and f" Still suspended separately: {others}."), ("stop",))


def revoke(visit: Visit, name: str) -> Done:
    if not (grant := visit.get("grant")):
        raise StrongroomError(Code.INVALID_ARGUMENT, "No grant was chosen.")
    request = policy_pb2.RevokeGrantsRequest(dataset=name, grant=grant)
    notice = f"Revoked {grant}. Any run that needed it is stopped."
    done = visit.broker.policies.RevokeGrants(request)
    if done.still_proposed:
        notice += f" If signed, {' or '.join(done.still_proposed)} would make such a grant again."
    if proposal := done.proposal:
        notice = (
            "Nothing has changed yet. The owners, including you, must review and sign the proposal."
        )
        return Done(notice, ("inbox", "proposals", proposal))
    return Done(notice, ("datasets", name))


def _cancellable(visit: Visit) -> list[run_pb2.Run]:
    """Only an auditor sees runs that they may not stop."""
    return _unfinished(visit, cancellable="auditor" in visit.tower.roles)


def _closable(visit: Visit) -> list[session_pb2.Session]:
    is_admin, name = "admin" in visit.tower.roles, visit.tower.identity.name
    return [session for session in _sessions(visit) if is_admin or session.caller == name]


def _unfinished(visit: Visit, cancellable: bool = False) -> list[run_pb2.Run]:
    """In the order of a run's life, so that one which moves on meanwhile is not missed."""
    if not visit.may("runs"):
        return []
    states = run_pb2.RUN_STATE_PENDING, run_pb2.RUN_STATE_RUNNING
    requests = (run_pb2.ListRunsRequest(state=state, cancellable=cancellable) for state in states)
    found = (pages(visit.broker.runs.ListRuns, request) for request in requests)
    return [*{run.id: run for pages in found for page in pages for run in page.runs}.values()]


def _sessions(visit: Visit) -> list[session_pb2.Session]:
    if not visit.may("sessions"):
        return []
    found = pages(visit.broker.sessions.ListSessions, session_pb2.ListSessionsRequest())
    return [session for page in found for session in page.sessions]


def _cancel(visit: Visit, run_id: str) -> bool:
    run: run_pb2.Run = visit.broker.runs.CancelRun(run_pb2.CancelRunRequest(id=run_id)).run
    return run.state == run_pb2.RUN_STATE_CANCELLED


def _patiently(visit: Visit, work: Callable[[], _T]) -> _T:
    """The tower's own pages may have used up this identity's rate."""
    give_up, pause = time.monotonic() + _PATIENCE, 0.0
    while True:
        try:
            with visit.broker.errors():
                return work()
        except StrongroomError as error:
            if error.code != Code.BUSY or time.monotonic() > give_up:
                raise
            time.sleep(pause := 2 * pause or error.retry_after or 1)  # a listing is several calls

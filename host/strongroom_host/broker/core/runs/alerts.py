"""Detects unusual calls by a run. The rules are simple, so that an alert can explain itself."""

from strongroom_attestation.policy.request import Action
from strongroom_host.broker.core.policy import decisions, refusals
from strongroom_host.broker.core.records.runs import Run, UsualCalls
from strongroom_host.broker.core.runs import run_records
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError

REFUSALS = 5
FLOORS = {"calls": 20, "bytes": 256 << 10}  # nothing below these is unusual
FACTOR, HISTORY, LEAST_HISTORY = 5, 50, 5


def check(tx: Transaction, run_id: str, size: int | None) -> StrongroomError | None:
    """Checks for alerts before a call of this size is sent, or after a refusal (`size` is None).

    Returns an error if the run must end.
    """
    run = tx.get(Run, run_id)
    for kind, words in _unusual(tx, run, size).items():
        if kind in run.alerts:
            continue
        run = tx.update(run, alerts=run.alerts | {kind: words})
        question = decisions.later_question(
            tx, run_records.release_facts(run), Action.CONTINUE, finding=kind
        )
        against = [
            verdict
            for verdict in decisions.decide(tx, question)
            if not verdict.answer.permitted and (verdict.answer.deciding or verdict.answer.errors)
        ]
        tx.log("alert.raised", run=run_id, alert=kind, problem=words, suspends=bool(against))
        if against:
            message = f"The {refusals.whose(against[0])} suspended the run: {words}."
            run_records.fail(tx, run_id, error := StrongroomError(Code.SUSPENDED, message))
            return error
    return None


def remember(tx: Transaction, run: Run) -> None:
    """Adds a successful run's calls to its agent's history."""
    usual = tx.find(UsualCalls, run.agent_id) or UsualCalls(run.agent_id)
    tx.put(usual.replace(runs=(*usual.runs, (run.tally.calls, run.tally.bytes))[-HISTORY:]))


def _unusual(tx: Transaction, run: Run, size: int | None) -> dict[str, str]:
    """Describes each alert. The text has no sizes, because the agent could leak data in them."""
    if size is None:
        many = run.tally.refusals >= REFUSALS
        return {"refusals": f"{REFUSALS} of its calls were refused"} if many else {}
    if not (usual := tx.find(UsualCalls, run.agent_id)) or len(usual.runs) < LEAST_HISTORY:
        return {}
    now = {"calls": run.tally.calls + 1, "bytes": run.tally.bytes + size}
    return {
        kind: f"it sent over {FACTOR} times the {kind} of any recent successful run of this agent"
        for place, kind in enumerate(now)
        if now[kind] > FLOORS[kind] and now[kind] > FACTOR * max(past[place] for past in usual.runs)
    }

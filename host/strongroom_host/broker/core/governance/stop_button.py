"""The stop button. A run ends in the same transaction that takes its permission away."""

from collections.abc import Sequence
from dataclasses import replace

from strongroom_attestation.policy.question import OPERATOR, Verdict
from strongroom_attestation.policy.request import Action
from strongroom_host.broker.core.catalog import agents, identities
from strongroom_host.broker.core.policy import decisions, policies
from strongroom_host.broker.core.records.catalog import Agent, Suspension
from strongroom_host.broker.core.records.runs import Run
from strongroom_host.broker.core.runs import approvals, run_records
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1.access_pb2 import ROLE_ADMIN, ROLE_APPROVER

Stopped = dict[str, StrongroomError]  # by run id. Their channels must still be closed


def stop(tx: Transaction, run_ids: Sequence[str], error: StrongroomError) -> Stopped:
    for run_id in run_ids:
        run_records.fail(tx, run_id, error)
    return dict.fromkeys(run_ids, error)


def stop_unpermitted(tx: Transaction, scope: str) -> Stopped:
    """After a change to this scope's policy, ends each run that it no longer permits.

    This includes runs that wait for an approver, which a later grant would otherwise revive. A run
    that only waits for a worker has been given nothing, and is decided when it gets one.
    """
    stopped: Stopped = {}
    for run in tx.every(Run):
        try:
            _require_permitted(tx, run, scope)
            _require_approvers(tx, run, scope)
        except StrongroomError as refusal:
            run_records.fail(tx, run.id, stopped.setdefault(run.id, refusal))
    return stopped


def _require_permitted(tx: Transaction, run: Run, scope: str) -> None:
    if not (facts := run.release or run.asked):
        return
    binding = {
        dataset.dataset_id for question in (facts, *facts.parents) for dataset in question.inputs
    }
    if scope != OPERATOR and scope not in binding:  # this policy does not govern the run
        return
    approved = not run.release or Action.RUN in run.approved
    question = decisions.later_question(tx, facts, Action.RUN, approved=approved)
    verdicts = decisions.decide(tx, replace(question, principal=run.caller_id))
    if not _permits(scope, verdicts):
        decisions.raise_if_refused(tx, verdicts)


def _require_approvers(tx: Transaction, run: Run, scope: str) -> None:
    """Raises if the change left nobody who can give an approval that the run awaits.

    The grant that required the approval may be revoked while another grant still lets the agent
    run.
    """
    for question in approvals.open_questions(tx, run.id):
        asked = [
            replace(question, principal=approver)
            for approver in identities.with_role(tx, ROLE_APPROVER)
            if approver != run.caller_id
        ]
        if any(_permits(scope, decisions.decide(tx, question)) for question in asked):
            continue
        version = policies.current(tx, scope).version
        before = {scope: policies.as_of(tx, scope, version - 1).cedar if version > 1 else ""}
        if any(_permits(scope, decisions.decide(tx, question, before)) for question in asked):
            message = (
                "The run was waiting for an approval, and the policy no longer lets anyone give it."
            )
            raise StrongroomError(Code.APPROVAL_REFUSED, message, "Ask for a new grant.")


def _permits(scope: str, verdicts: Sequence[Verdict]) -> bool:
    return decisions.permitted([verdict for verdict in verdicts if verdict.scope == scope])


def suspend(tx: Transaction, reference: str) -> Stopped:
    versions = agents.versions(tx, reference)
    if not tx.actor.has(ROLE_ADMIN):
        agents.require_author(tx, versions[0].name)
    noun = "mrenclave" if "@" in reference else "agent"
    target = versions[0].mrenclave if "@" in reference else versions[0].agent_id
    is_an_author = tx.actor.id in tx.get(Agent, versions[0].agent_id).authors
    authors_only = bool(tx.settings.sealed) and is_an_author
    suspension = Suspension(target, authors_only)
    # Both an author and an admin suspended it.
    if (earlier := tx.find(Suspension, target)) and earlier != suspension:
        suspension = Suspension(target, authors_only=True, admins_too=True)
    if suspension != earlier:
        tx.put(suspension)
        tx.log("agent.suspended", name=versions[0].name, **{noun: target})
    live = [run.id for run in tx.every(Run) if target in (run.agent_id, run.mrenclave)]
    error = StrongroomError(Code.SUSPENDED, f"The agent was suspended by {tx.actor.name}.")
    return stop(tx, live, error)


def resume(tx: Transaction, reference: str) -> list[str]:
    """Lifts the suspension that `reference` names. Returns the suspensions that still apply."""
    versions = agents.versions(tx, reference)
    newest, pinned = versions[0], "@" in reference
    target = newest.mrenclave if pinned else newest.agent_id
    _require_may_lift(tx, lifted := tx.find(Suspension, target), newest.agent_id)
    tx.drop(lifted)
    if lifted and lifted.admins_too and not tx.actor.has(ROLE_ADMIN):
        tx.put(Suspension(target))
    references = {newest.agent_id: newest.name}
    references |= {
        version.mrenclave: f"{version.name}@{version.mrenclave[:16]}" for version in versions
    }
    others = [name for key, name in references.items() if agents.has_suspension(tx, key)]
    if not lifted:
        hint = "See `strongroom agent list`."
        if others:
            hint = f"Suspended: {', '.join(others)}. Try `strongroom agent resume {others[0]}`."
        raise StrongroomError(Code.NOT_FOUND, f"{reference} has no suspension of its own.", hint)
    version = {"mrenclave": newest.mrenclave} if pinned else {}
    tx.log("agent.resumed", agent=newest.agent_id, name=reference, **version)
    return others


def _require_may_lift(tx: Transaction, suspension: Suspension | None, agent_id: str) -> None:
    """On a sealed broker, only authors can lift an author's suspension.

    The author may have found a flaw that an admin would like to exploit.
    """
    if suspension and suspension.authors_only:
        if tx.actor.id not in tx.get(Agent, agent_id).authors:
            message = "On a sealed broker, only its authors can resume what one of them suspended."
            raise StrongroomError(Code.ACCESS_REFUSED, message, "Ask an author to do this.")
    elif not tx.actor.has(ROLE_ADMIN):
        raise StrongroomError(Code.ROLE_REFUSED, "Lifting that suspension needs the admin role.")

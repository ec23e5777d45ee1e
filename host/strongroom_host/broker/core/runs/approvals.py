"""Requests that wait for a person. An approval covers one commitment, and so one exact request."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from strongroom_attestation.approval import Answer
from strongroom_attestation.policy.question import Question, Verdict
from strongroom_attestation.policy.request import Action
from strongroom_host.broker.core import paging
from strongroom_host.broker.core.catalog import agents, blocks, identities
from strongroom_host.broker.core.policy import decisions
from strongroom_host.broker.core.records.runs import Approval, Run
from strongroom_host.broker.core.transaction import Transaction, lost, new_id, timestamp
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.v1 import approval_pb2 as pb
from strongroom_wire.statement import commit


def ask(tx: Transaction, run_id: str, action: Action, salt: bytes, content: bytes) -> str:
    approval = Approval(
        id=new_id("approval"),
        seq=tx.tail.size,
        run_id=run_id,
        action=action.value,
        commitment=commit(salt, content),
        expires=tx.now + timedelta(seconds=tx.settings.approval_seconds),
    )
    tx.keep(tx.put(approval).place, salt + content)
    facts = {"approval": approval.id, "action": action, "commitment": approval.commitment}
    tx.log("approval.requested", run=run_id, **facts)
    return approval.id


def is_granted_for(tx: Transaction, approval_id: str, commitment: str) -> bool:
    """Whether this exact call was approved.

    Approvals of a task or a result are in the run's record instead.
    """
    approval = tx.recall(Approval, approval_id)
    return bool(approval and approval.approved and approval.commitment == commitment)


def awaited(tx: Transaction, run_id: str) -> list[Approval]:
    return sorted(tx.where(Approval, run_id=run_id), key=lambda approval: approval.seq)


def open_questions(tx: Transaction, run_id: str) -> list[Question]:
    """For each approval that the run awaits, the policy question of who may answer it."""
    return [_to_approve(tx, approval) for approval in awaited(tx, run_id)]


def answer_to(tx: Transaction, approval_id: str) -> bool | None:
    return approval.approved if (approval := tx.recall(Approval, approval_id)) else False


def lapse(tx: Transaction, run_id: str, approval_id: str = "") -> None:
    """Expires one approval, or all of the run's. An approval that is already answered stays so."""
    for approval in awaited(tx, run_id):
        if approval_id in ("", approval.id):
            _close(tx, approval, approved=False)
            tx.log("approval.lapsed", run=run_id, approval=approval.id)


def list_approvals(tx: Transaction, request: pb.ListApprovalsRequest) -> pb.ListApprovalsResponse:
    found, token = paging.page(
        (approval for approval in tx.values(Approval) if approval.expires > tx.now), request
    )
    own = (
        approval
        for approval in found
        if _run_of(tx, approval).caller_id != tx.actor.id
        and decisions.permitted(decisions.decide(tx, _to_approve(tx, approval)))
    )
    return pb.ListApprovalsResponse(
        approvals=[describe(tx, approval) for approval in own], next_page_token=token
    )


def show(tx: Transaction, approval_id: str) -> Approval:
    """Decides and logs that the actor may see the approval's content."""
    approval, verdicts = _for_this_approver(tx, approval_id)
    tx.log("approval.shown", **_for_the_log(tx, approval, verdicts))
    return approval


def answer(tx: Transaction, request: pb.AnswerApprovalRequest, certificate: str) -> None:
    asked, verdicts = _for_this_approver(tx, request.id)
    said = Answer(asked.id, asked.run_id, asked.action, asked.commitment, request.approved)
    signed = {
        "envelope": said.verified_envelope(certificate, request.signature),
        "certificate": certificate,
    }
    _close(tx, asked, approved=request.approved)
    if request.approved and asked.action != Action.CALL:
        run = tx.get(Run, asked.run_id)
        tx.update(run, approved=(*run.approved, asked.action))
    kind = "approval.granted" if request.approved else "approval.denied"
    tx.log(kind, **signed, **_for_the_log(tx, asked, verdicts))


def _for_this_approver(tx: Transaction, approval_id: str) -> tuple[Approval, list[Verdict]]:
    identities.require_live(tx, tx.actor.id)
    if not (approval := tx.recall(Approval, approval_id)):
        message = f"There is no approval {quoted(approval_id)}."
        raise StrongroomError(Code.NOT_FOUND, message, "See `strongroom approvals list`.")
    if _run_of(tx, approval).caller_id == tx.actor.id:
        raise StrongroomError(
            Code.ACCESS_REFUSED, "You cannot approve your own run.", "Ask another approver."
        )
    verdicts = decisions.require(tx, _to_approve(tx, approval))
    if approval.approved is not None or approval.expires <= tx.now:
        raise StrongroomError(
            Code.CONFLICT,
            f"{approval.id} has been answered, or has lapsed.",
            "See `strongroom approvals list` for those that still wait.",
        )
    return approval, verdicts


def _run_of(tx: Transaction, approval: Approval) -> Run:
    if not (run := tx.recall(Run, approval.run_id)):
        raise lost(f"the record of {approval.run_id}")
    return run


def _to_approve(tx: Transaction, approval: Approval) -> Question:
    """Uses the run's current facts, because more datasets may bind it than when it asked."""
    run = _run_of(tx, approval)
    if not (facts := run.release or run.asked):
        raise lost(f"the facts of {run.id}")
    return decisions.later_question(tx, facts, Action.APPROVE, finding=approval.action)


def _close(tx: Transaction, approval: Approval, approved: bool) -> None:
    tx.drop(approval)
    tx.discard(approval.place)
    tx.archive(approval.replace(approved=approved))


def _for_the_log(tx: Transaction, approval: Approval, verdicts: list[Verdict]) -> Mapping[str, Any]:
    facts = {"run": approval.run_id, "approval": approval.id, "names": {tx.actor.id: tx.actor.name}}
    return facts | decisions.for_the_log(tx, verdicts)


def describe(tx: Transaction, approval: Approval) -> pb.Approval:
    run = _run_of(tx, approval)
    # Only the top-level run writes outputs, and it can write what its child runs return.
    first = tx.recall(Run, run.parents[-1]) if run.parents else run
    return pb.Approval(
        id=approval.id,
        run_id=run.id,
        action=approval.action,
        caller=identities.name_of(tx, run.caller_id),
        agent=agents.name_of(tx, run.agent_id),
        mrenclave=run.mrenclave,
        datasets=[
            f"{dataset.dataset}@{dataset.version}".removesuffix("@0")
            for dataset in _to_approve(tx, approval).inputs
        ],
        commitment=approval.commitment,
        expire_time=timestamp(approval.expires),
        simulated=tx.constants.simulated,
        outputs=sorted(
            blocks.name_of(tx, dataset_id) for dataset_id in (first or run).outputs.values()
        ),
    )

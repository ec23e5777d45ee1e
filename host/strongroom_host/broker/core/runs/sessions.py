"""Session records, and the decisions about a session as a whole."""

from dataclasses import replace
from datetime import timedelta

from strongroom_attestation.log.authority import Authority
from strongroom_attestation.policy.question import OPERATOR
from strongroom_host.broker.core.catalog import blocks, datasets, identities
from strongroom_host.broker.core.effects import Changed
from strongroom_host.broker.core.policy import decisions, sealed_policies
from strongroom_host.broker.core.records.catalog import AgentVersion, Suspension, Withdrawal
from strongroom_host.broker.core.records.governance import StoredPolicy
from strongroom_host.broker.core.records.installation import ClusterMember
from strongroom_host.broker.core.records.runs import Run, SessionRecord
from strongroom_host.broker.core.runs import idempotency, lineage, plans, release, run_records
from strongroom_host.broker.core.runs.plans import SessionPlan
from strongroom_host.broker.core.transaction import Transaction, new_id, timestamp
from strongroom_proto.errors import SESSION_HAS_ENDED, Code, StrongroomError, quoted
from strongroom_proto.v1 import run_pb2
from strongroom_proto.v1 import session_pb2 as pb
from strongroom_proto.v1.access_pb2 import ROLE_ADMIN, ROLE_AUDITOR
from strongroom_proto.v1.run_pb2 import RunSpec

STOPPED = Code.SESSION_ENDED, "The broker stopped."


def plan(tx: Transaction, request: pb.OpenSessionRequest) -> SessionPlan:
    """Plans a session. Raises if it would be refused, before an enclave is launched for it."""
    spec = RunSpec(
        agent=request.agent, inputs=request.inputs, expected_mrenclave=request.expected_mrenclave
    )
    plans.validate(spec)
    inputs = {
        name: datasets.resolve(tx, reference) for name, reference in sorted(spec.inputs.items())
    }
    if not inputs:
        sealed_policies.require_may_run_alone(tx, tx.actor.id)
    lineage.require_within_limit(binding_datasets := lineage.with_ancestors(tx, [*inputs.values()]))
    versions = plans.candidates(tx, spec, binding_datasets)
    version, _ = decisions.choose_version(tx, versions, tx.actor.id, binding_datasets)
    plans.require_expected(tx, spec, version)
    fixed = SessionPlan(new_id("session"), version, inputs, binding_datasets, tx.now)
    require_permitted(tx, fixed)
    return fixed


def require_permitted(tx: Transaction, planned: SessionPlan) -> None:
    """Raises unless another call could be permitted. Each call is still decided in full."""
    identities.require_live(tx, tx.actor.id)
    plans.require_expected(tx, RunSpec(), planned.version)
    _, question = decisions.choose_version(
        tx, [planned.version], tx.actor.id, planned.binding_datasets, alone=not planned.inputs
    )
    decisions.require(tx, replace(question, approved=True))
    blocks.require_intact_since(tx, planned.binding_datasets, planned.opened)


def record(tx: Transaction, planned: SessionPlan, seconds: float) -> pb.Session:
    require_permitted(tx, planned)
    session = SessionRecord(
        id=planned.id,
        seq=tx.tail.size,
        caller_id=tx.actor.id,
        mrenclave=planned.version.mrenclave,
        broker=tx.process.id,
        inputs=planned.inputs,
        binding_datasets=tuple(planned.binding_datasets),
        created=tx.now,
        expires=tx.now + timedelta(seconds=seconds),
    )
    code = {"agent": planned.version.agent_id, "mrenclave": planned.version.mrenclave}
    tx.log(
        "session.opened",
        session=planned.id,
        **code,
        **run_records.named_for_the_log(tx, planned.inputs, {}),
    )
    return to_message(tx, tx.put(session))


def current_plan(tx: Transaction, planned: SessionPlan) -> SessionPlan:
    """The plan with every dataset that now binds the session.

    Raises if the session has ended, which any broker can cause.
    """
    if not (session := tx.find(SessionRecord, planned.id)):
        raise refusal(tx, planned.id)
    return replace(planned, binding_datasets=session.binding_datasets)


def call(
    tx: Transaction, asked: plans.RunRequest, planned: SessionPlan, enclave: release.ReadyEnclave
) -> tuple[plans.Plan | str, release.Release | StrongroomError | None]:
    """Records a call, and releases it unless it needs approval.

    A returned error ends the session.
    """
    if earlier := idempotency.repeated(tx, asked.commitments):
        return earlier, None
    planned = current_plan(tx, planned)
    if isinstance(run := plans.create(tx, asked, planned), str):
        try:  # the call may have been refused only for its outputs
            require_permitted(tx, planned)
        except StrongroomError as error:
            return run, error
        return run, None
    return run, None if run.approval else release.release(tx, run, enclave)


def call_after_the_end(tx: Transaction, asked: plans.RunRequest) -> str:
    """Answers a call to an ended session with its earlier run, or raises that the session ended.

    A key that was used in another session can be matched only in an open session, so a mismatch
    here is not reported.
    """
    try:
        if earlier := idempotency.repeated(tx, asked.commitments):
            return earlier
    except StrongroomError as error:
        if error.code != Code.ALREADY_EXISTS:
            raise
    raise refusal(tx, asked.spec.session_id)


def review(tx: Transaction, planned: SessionPlan, changed: set[str]) -> None:
    """Raises if a change to these policies, agents or versions no longer permits the session."""
    planned = current_plan(tx, planned)
    code = planned.version.agent_id, planned.version.mrenclave
    if changed & {OPERATOR, *code, *(dataset.dataset_id for dataset in planned.binding_datasets)}:
        require_permitted(tx, planned)


def end(tx: Transaction, session_id: str, error: StrongroomError) -> None:
    if session := tx.find(SessionRecord, session_id):
        why = {"reason": error.code.name, "message": error.message, "hint": error.hint}
        tx.drop(session)
        tx.archive(session.replace(ended=tx.now, error=why))
        bound = {dataset.dataset_id: dataset.version for dataset in session.binding_datasets}
        tx.log("session.ended", session=session_id, reason=error.code.name, ancestors=bound)


def end_all(tx: Transaction) -> None:
    for session in tx.every(SessionRecord):
        end(tx, session.id, StrongroomError(*STOPPED))


def end_unpermitted_elsewhere(tx: Transaction) -> None:
    """Ends other brokers' idle sessions that this transaction no longer permits.

    Those brokers might not check until the permission has been granted again. Only sessions whose
    policies or agent changed are decided again.
    """
    changed = {
        str(part)
        for effect in tx.effects
        if isinstance(effect, Changed)
        and effect.kind in (StoredPolicy, Suspension, AgentVersion, Withdrawal)
        for part in effect.key
    }
    in_a_call = {run.session_id for run in tx.every(Run)}
    for session in tx.every(SessionRecord):
        if session.broker == tx.process.id or session.id in in_a_call:
            continue
        version = tx.get(AgentVersion, session.mrenclave)
        facts = version, session.inputs, session.binding_datasets, session.created
        try:
            with tx.acting_as(session.caller_id):
                review(tx, SessionPlan(session.id, *facts), changed)
        except StrongroomError as error:
            end(tx, session.id, error)


def holder(authority: Authority, session_id: str, own_process: str) -> str:
    """The address of the other broker that has this session open, if any."""
    session = authority.find(SessionRecord, session_id)
    member = authority.find(ClusterMember, session.broker) if session else None
    return member.address if member and member.id != own_process else ""


def refusal(tx: Transaction, session_id: str) -> StrongroomError:
    """The error for a call to a session that is not open, or is not the caller's."""
    session = tx.recall(SessionRecord, session_id)
    if not session or session.caller_id != tx.actor.id:
        return _unknown(session_id)
    why = session.error or {"reason": STOPPED[0].name, "message": STOPPED[1], "hint": ""}
    return ended(StrongroomError(Code[why["reason"]], why["message"], why["hint"]))


def is_visible(tx: Transaction, session: SessionRecord) -> bool:
    return tx.actor.has(ROLE_ADMIN, ROLE_AUDITOR) or session.caller_id == tx.actor.id


def ended(why: StrongroomError) -> StrongroomError:
    return StrongroomError(why.code, f"{SESSION_HAS_ENDED} {why.message}", why.hint)


def require_closable(tx: Transaction, session_id: str) -> None:
    if _visible_one(tx, session_id).caller_id != tx.actor.id and not tx.actor.has(ROLE_ADMIN):
        message = "Only a session's caller or an admin can close it."
        raise StrongroomError(Code.ACCESS_REFUSED, message)


def describe(tx: Transaction, session_id: str) -> pb.Session:
    return to_message(tx, _visible_one(tx, session_id))


def get_session(tx: Transaction, request: pb.GetSessionRequest) -> pb.GetSessionResponse:
    return pb.GetSessionResponse(session=describe(tx, request.id))


def _visible_one(tx: Transaction, session_id: str) -> SessionRecord:
    if (session := tx.recall(SessionRecord, session_id)) and is_visible(tx, session):
        return session
    raise _unknown(session_id)


def to_message(tx: Transaction, session: SessionRecord) -> pb.Session:
    return pb.Session(
        id=session.id,
        caller=identities.name_of(tx, session.caller_id),
        agent=tx.get(AgentVersion, session.mrenclave).name,
        mrenclave=session.mrenclave,
        inputs={
            name: f"{dataset.dataset}@{dataset.version}" for name, dataset in session.inputs.items()
        },
        simulated=tx.constants.simulated,
        create_time=timestamp(session.created),
        expire_time=timestamp(session.expires),
        end_time=timestamp(session.ended),
        end=run_pb2.Run.Error(**session.error) if session.error else None,
    )


def _unknown(session_id: str) -> StrongroomError:
    message = f"This identity has no session {quoted(session_id)}."
    return StrongroomError(Code.NOT_FOUND, message, "See `strongroom sessions list`.")

"""The record of each run: making it, ending it, and who sees it. It holds no task and no result."""

import os
import re
from dataclasses import dataclass, field

from sqlalchemy import select, true

from strongroom_attestation.policy.question import Input
from strongroom_host.broker import agents, approvals, datasets, decisions, identities
from strongroom_host.broker.call import Call, Query, Record, new_id, timestamp
from strongroom_host.broker.store import tables
from strongroom_host.broker.store.tables import run_inputs, runs
from strongroom_proto import limits
from strongroom_proto.errors import REFUSED, Code, StrongroomError, quoted
from strongroom_proto.v1 import run_pb2 as pb
from strongroom_proto.v1.access_pb2 import ROLE_ADMIN, ROLE_AUDITOR
from strongroom_wire import statement
from strongroom_wire.age import AgeError
from strongroom_wire.age.keys import Recipient

UNFINISHED = (pb.RUN_STATE_PENDING, pb.RUN_STATE_RUNNING)
MAX_IDEMPOTENCY_KEY = 200


@dataclass(frozen=True)
class Plan:
    """A run that is recorded and worth an enclave. Nothing has been released to it."""

    id: str
    version: Record
    inputs: dict[str, Input]
    task: bytes = field(repr=False)
    recipient: Recipient | None
    salts: dict[str, bytes] = field(repr=False)
    approval: str  # that it must first wait for, if any


def create(call: Call, spec: pb.RunSpec, room: bool) -> Plan | str:
    """Returns an id if there is nothing to do: the run was refused, or was asked for before."""
    recipient = _validate(spec)
    commitment = call.state.commit(spec.SerializeToString(deterministic=True))
    key = call.state.commit(spec.idempotency_key.encode()) if spec.idempotency_key else None
    repeated = select(runs).filter_by(caller_id=call.actor.id, idempotency_key=key)
    if key and (earlier := call.first(repeated)):
        if earlier.spec != commitment:
            message = f"That idempotency key belongs to {earlier.id}, which asked something else."
            raise StrongroomError(Code.ALREADY_EXISTS, message, "Use a new key for a new request.")
        return str(earlier.id)
    if not room:
        raise StrongroomError(Code.BUSY, "The broker has as many unfinished runs as it will take.")

    inputs = {name: datasets.resolve(call, it) for name, it in sorted(spec.inputs.items())}
    versions, expected = agents.versions(call, spec.agent), spec.expected_mrenclave.lower()
    versions = [it for it in versions if expected in ("", it.mrenclave)] or versions[:1]
    version, question = decisions.choose_version(call, versions, call.actor.id, [*inputs.values()])
    run_id = new_id("run")
    call.insert(
        runs,
        id=run_id,
        caller_id=call.actor.id,
        idempotency_key=key,
        spec=commitment,
        mrenclave=version.mrenclave,
        state=pb.RUN_STATE_PENDING,
        created=call.now,
    )
    for name, it in inputs.items():
        call.insert(
            run_inputs, run_id=run_id, name=name, dataset_id=it.dataset_id, version=it.version
        )
    for dataset_id in {it.dataset_id for it in inputs.values()}:
        call.insert(tables.run_datasets, run_id=run_id, dataset_id=dataset_id)
    call.log(
        "run.created",
        run=run_id,
        agent=version.agent_id,
        mrenclave=version.mrenclave,
        image=version.image,
        **named_for_the_log(
            call, inputs, {version.agent_id: f"{version.name} {version.label}".strip()}
        ),
    )
    task, approval = (spec.task_json or "{}").encode(), ""
    salts = {name: os.urandom(32) for name in (*statement.COMMITTED, "transcript")}
    try:
        if expected not in ("", actual := version.mrenclave):
            message = f"The expected measurement is {expected}, but {version.name} has {actual}."
            raise StrongroomError(Code.MEASUREMENT_MISMATCH, message)
        if agents.is_suspended(call, version):
            raise StrongroomError(Code.SUSPENDED, f"{version.name}@{actual[:16]} is suspended.")
        if decisions.needs_approval(call, question, verdicts := decisions.decide(call, question)):
            approval = approvals.ask(call, run_id, question, salts["task"], task)
        else:
            decisions.upheld(call, verdicts)
    except StrongroomError as refusal:
        fail(call, run_id, refusal)
        return run_id
    return Plan(run_id, version, inputs, task, recipient, salts, approval)


def update(call: Call, run_id: str, /, **values: object) -> bool:
    """A run that has ended never changes again. Says whether this one did."""
    unfinished = runs.update().where(runs.c.id == run_id, runs.c.state.in_(UNFINISHED))
    return bool(call.tx.execute(unfinished.values(**values)).rowcount)


def fail(call: Call, run_id: str, error: StrongroomError) -> None:
    state = pb.RUN_STATE_REFUSED if error.code.exit_code == REFUSED else pb.RUN_STATE_FAILED
    values: dict[str, object] = {
        "state": pb.RUN_STATE_CANCELLED if error.code == Code.CANCELLED else state,
        "error": {"reason": error.code.name, "message": error.message, "hint": error.hint},
    }
    if not get(call, run_id).release:
        values["idempotency_key"] = None  # nothing happened, so a retry may start afresh
    if update(call, run_id, ended=call.now, **values):
        approvals.lapse(call, run_id)
        kind = "run.refused" if state == pb.RUN_STATE_REFUSED else "run.failed"
        call.log(kind, run=run_id, **decisions.refusal_for_the_log(call, error))


def named_for_the_log(
    call: Call, inputs: dict[str, Input], names: dict[str, str]
) -> dict[str, object]:
    """Ids bind. The names of the day are for those who read a receipt years later."""
    return {
        "inputs": {name: [it.dataset_id, it.version] for name, it in inputs.items()},
        "names": {call.actor.id: call.actor.name, **names}
        | {it.dataset_id: it.dataset for it in inputs.values()},
    }


def fail_unfinished(call: Call) -> None:
    for run_id in call.tx.scalars(select(runs.c.id).where(runs.c.state.in_(UNFINISHED))).all():
        fail(call, run_id, StrongroomError(Code.INTERRUPTED, "The broker stopped during the run."))


def get(call: Call, run_id: str) -> Record:
    return call.tx.execute(select(runs).filter_by(id=run_id)).one()


def visible(call: Call, run_id: str) -> Record:
    """Someone else's run looks the same as none."""
    if row := call.first(_visible(call).where(runs.c.id == run_id)):
        return row
    message = f"There is no run {quoted(run_id)} that this identity may see."
    raise StrongroomError(Code.NOT_FOUND, message, "See `strongroom runs list`.")


def require_stoppable(call: Call, run_id: str) -> None:
    visible(call, run_id)
    concerned = call.first(_concerning(call).where(runs.c.id == run_id))
    if not concerned and not call.actor.has(ROLE_ADMIN):
        message = "Only a run's caller, an owner of its data or an admin can cancel it."
        raise StrongroomError(Code.ACCESS_REFUSED, message)


def inputs_of(call: Call, run_id: str) -> dict[str, Input]:
    query = select(run_inputs, tables.datasets.c.name.label("dataset")).join(tables.datasets)
    rows = call.tx.execute(query.where(run_inputs.c.run_id == run_id).order_by(run_inputs.c.name))
    return {row.name: Input(row.dataset_id, row.dataset, row.version) for row in rows}


def describe(call: Call, run_id: str) -> pb.Run:
    return _message(call, visible(call, run_id))


def get_run(call: Call, request: pb.GetRunRequest) -> pb.GetRunResponse:
    return pb.GetRunResponse(run=describe(call, request.id))


def list_runs(call: Call, request: pb.ListRunsRequest) -> pb.ListRunsResponse:
    query = _visible(call).where(runs.c.state == request.state if request.state else true())
    if request.agent:
        measurements = [it.mrenclave for it in agents.versions(call, request.agent)]
        query = query.where(runs.c.mrenclave.in_(measurements))
    rows, token = call.page(query, runs.c.seq, request, newest_first=True)
    return pb.ListRunsResponse(runs=[_message(call, row) for row in rows], next_page_token=token)


def _validate(spec: pb.RunSpec) -> Recipient | None:
    limits.check_task(spec.task_json or "{}")
    limits.check_at_most(len(spec.inputs), limits.MAX_INPUTS, "The number of inputs", "")
    limits.check_at_most(
        len(spec.idempotency_key.encode()), MAX_IDEMPOTENCY_KEY, "The idempotency key"
    )
    for name in spec.inputs:
        limits.check_name(name, "input")
    if not re.fullmatch("([0-9a-fA-F]{64})?", spec.expected_mrenclave):
        message = "The expected measurement is not 64 hexadecimal digits."
        raise StrongroomError(Code.INVALID_ARGUMENT, message)
    try:
        return Recipient.parse(spec.recipient.strip()[:4096]) if spec.recipient else None
    except AgeError as error:
        message = f"The recipient is not valid: {error}."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "See `age-keygen -y`.") from None


def _visible(call: Call) -> Query:
    return select(runs) if call.actor.has(ROLE_ADMIN, ROLE_AUDITOR) else _concerning(call)


def _concerning(call: Call) -> Query:
    bound = tables.run_datasets.c
    own_data = select(bound.run_id).where(bound.dataset_id.in_(datasets.owned_by(call.actor.id)))
    return select(runs).where((runs.c.caller_id == call.actor.id) | runs.c.id.in_(own_data))


def _message(call: Call, row: Record) -> pb.Run:
    version = agents.measured(call, row.mrenclave)
    run = pb.Run(
        id=row.id,
        state=row.state,
        caller=identities.name_of(call, row.caller_id),
        agent=version.name if version else "",
        mrenclave=row.mrenclave,
        simulated=call.state.trust.simulated,
        error=row.error,
        awaiting=approvals.awaited(call, row.id) if row.state in UNFINISHED else (),
        alerts=row.alerts,
        create_time=timestamp(row.created),
        end_time=timestamp(row.ended),
        **row.worker or {},
    )
    for name, it in inputs_of(call, row.id).items():
        run.inputs.add(name=name, dataset=it.dataset, dataset_id=it.dataset_id, version=it.version)
    if row.release:
        machine = row.release["machine"]
        run.attestation.tcb_status, run.attestation.machine = (
            machine["tcb_status"],
            machine["machine"],
        )
        run.attestation.advisories.extend(machine["advisories"])
    return run

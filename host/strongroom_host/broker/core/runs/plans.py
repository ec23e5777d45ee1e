"""Turns a request into a recorded run that is ready for an enclave, or records its refusal."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from strongroom_attestation.log.activity import EARLIER, Activity
from strongroom_attestation.log.fold import SessionActivity
from strongroom_attestation.policy.question import Input, Question, bound_by
from strongroom_attestation.policy.request import Action
from strongroom_host.broker.core.catalog import agents, datasets, withdrawals
from strongroom_host.broker.core.policy import decisions, sealed_policies
from strongroom_host.broker.core.records.catalog import AgentVersion, Dataset
from strongroom_host.broker.core.records.runs import Run
from strongroom_host.broker.core.runs import approvals, idempotency, lineage, outputs, run_records
from strongroom_host.broker.core.runs.cage import Cage
from strongroom_host.broker.core.transaction import Transaction, new_run_id
from strongroom_proto import limits
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import run_pb2 as pb
from strongroom_wire import statement
from strongroom_wire.age import AgeError
from strongroom_wire.age.keys import Recipient

MAX_IDEMPOTENCY_KEY = 200


@dataclass(frozen=True)
class SessionPlan:
    """What all the calls of a session share."""

    id: str
    version: AgentVersion
    inputs: dict[str, Input]
    binding_datasets: Sequence[Input]  # every dataset that has bound one of its calls
    opened: datetime


@dataclass(frozen=True)
class RunRequest:
    """A request for a run, with the facts about it that the core cannot compute itself."""

    spec: pb.RunSpec
    commitments: idempotency.Commitments | None = None
    room: int | None = None  # free space in the caller's quota, if the run has outputs
    streams: bool = False  # the caller wants its pieces


@dataclass(frozen=True)
class Plan:
    """A recorded run to which nothing has been released yet."""

    id: str
    version: AgentVersion
    inputs: dict[str, Input]  # by the names that the log has
    # Maps the names that the agent opens to the keys of `inputs`.
    names: dict[str, str] = field(repr=False)
    binding_datasets: list[Input]  # every dataset that binds it
    outputs: dict[str, Input]
    parents: Sequence[Cage]
    task: bytes = field(repr=False)
    recipient: Recipient | None
    salts: dict[str, bytes] = field(repr=False)
    session: SessionPlan | None
    approval: str = ""  # the id of an approval that the run must wait for, if any
    streams: bool = False

    @property
    def alone(self) -> bool:
        """Whether this is a call in a session with no inputs.

        Such a session stays under the operator's terms for runs on a task alone.
        """
        return bool(self.session and not self.inputs)


def create(tx: Transaction, asked: RunRequest, session: SessionPlan | None = None) -> Plan | str:
    """Returns only a run's id if there is nothing to do: the run was refused, or is a repeat."""
    validate(spec := asked.spec)
    if earlier := idempotency.repeated(tx, asked.commitments):
        return earlier
    idempotency.require_history(tx, spec.history)
    targets = {
        name: outputs.target(tx, reference) for name, reference in sorted(spec.outputs.items())
    }
    if len(set(targets.values())) < len(targets):
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            "Two outputs go to the same dataset.",
            "Give each output its own dataset.",
        )
    empty = {
        spec.outputs[name]: target
        for name, target in targets.items()
        if not withdrawals.newest_unwithdrawn(tx, tx.get(Dataset, target.dataset_id))
    }
    inputs = {
        name: empty.get(reference) or datasets.resolve(tx, reference)
        for name, reference in sorted(spec.inputs.items())
    }
    inputs = session.inputs if session else inputs
    return record(tx, asked, inputs, {name: name for name in inputs}, targets, (), session)


def record(
    tx: Transaction,
    asked: RunRequest,
    inputs: dict[str, Input],
    names: dict[str, str],
    targets: dict[str, Input],
    parents: Sequence[Cage],
    session: SessionPlan | None = None,
) -> Plan | str:
    spec, above = asked.spec, [*map(run_records.release_facts, running_parents(tx, parents))]
    given = session.binding_datasets if session else lineage.with_ancestors(tx, [*inputs.values()])
    lineage.require_within_limit(
        binding_datasets := bound_by(given, above[0].inputs if above else ())
    )
    if not inputs and not parents:
        sealed_policies.require_may_run_alone(tx, tx.actor.id)
    version, question = decisions.choose_version(
        tx,
        [session.version] if session else candidates(tx, spec, binding_datasets),
        tx.actor.id,
        binding_datasets,
        targets=[*targets.values()],
        parents=above,
        alone=bool(session and not inputs),
    )
    salted = [*statement.COMMITTED, "transcript", "outputs"]
    if asked.streams:
        salted += ["pieces", "end"]
    plan = Plan(
        id=new_run_id(tx.now),
        version=version,
        inputs=inputs,
        names=names,
        binding_datasets=binding_datasets,
        outputs=targets,
        parents=parents,
        task=(spec.task_json or "{}").encode(),
        recipient=_recipient(spec),
        salts={name: os.urandom(32) for name in salted},
        session=session,
        streams=asked.streams,
    )
    _store(tx, plan, asked.commitments)
    try:
        require_expected(tx, spec, version)
        approval = _admit(tx, plan, question, asked.room)
    except StrongroomError as refusal:
        run_records.fail(tx, plan.id, refusal)
        return plan.id
    return replace(plan, approval=approval) if approval else plan


def running_parents(tx: Transaction, parents: Sequence[Cage]) -> list[Run]:
    """The records of a run's parents. Raises unless all of them are still running."""
    found = [run for cage in parents if not cage.closed and (run := tx.find(Run, cage.run_id))]
    if len(found) < len(parents):
        raise StrongroomError(Code.CANCELLED, "The run that called it had already ended.")
    return found


def candidates(
    tx: Transaction, spec: pb.RunSpec, binding_datasets: Sequence[Input]
) -> Sequence[AgentVersion]:
    if not (expected := spec.expected_mrenclave.lower()):
        return decisions.candidates(tx, spec.agent, tx.actor.id, binding_datasets)
    named = agents.one_version(tx, spec.agent)
    if "@" in spec.agent or named.mrenclave == expected:
        return [named]
    return agents.versions_among(tx, spec.agent, [expected]) or [named]


def require_expected(tx: Transaction, spec: pb.RunSpec, version: AgentVersion) -> None:
    """Raises if the version is deleted, suspended, or not the measurement that was expected."""
    agents.require_not_deleted(tx, version)
    if (expected := spec.expected_mrenclave.lower()) not in ("", actual := version.mrenclave):
        message = f"The expected measurement is {expected}, but {version.name} has {actual}."
        raise StrongroomError(Code.MEASUREMENT_MISMATCH, message)
    if agents.is_suspended(tx, version):
        raise StrongroomError(Code.SUSPENDED, f"{version.name}@{actual[:16]} is suspended.")


def _admit(tx: Transaction, plan: Plan, question: Question, room: int | None) -> str:
    """Decides the run. Returns the id of an approval if the run must wait for one."""
    verdicts = decisions.decide(tx, question)
    if not (waits := decisions.needs_approval(tx, question, verdicts)):
        decisions.raise_if_refused(tx, verdicts)
    if plan.outputs:
        hoped = question.with_run_approved() if waits else question
        outputs.require_permitted(tx, hoped, plan.outputs)
        outputs.require_room(room, plan.outputs, {})
    if not waits:
        return ""
    run_records.update(tx, plan.id, asked=decisions.facts_to_store(question))
    return approvals.ask(tx, plan.id, Action.RUN, plan.salts["task"], plan.task)


def _store(tx: Transaction, plan: Plan, commitments: idempotency.Commitments | None) -> None:
    version = plan.version
    run = Run(
        id=plan.id,
        seq=tx.tail.size,
        caller_id=tx.actor.id,
        agent_id=version.agent_id,
        mrenclave=version.mrenclave,
        broker=tx.process.id,
        created=tx.now,
        inputs={
            name: (dataset.dataset_id, dataset.version) for name, dataset in plan.inputs.items()
        },
        datasets=tuple(sorted({dataset.dataset_id for dataset in plan.binding_datasets})),
        outputs={name: target.dataset_id for name, target in plan.outputs.items()},
        parents=tuple(parent.run_id for parent in plan.parents),
        session_id=plan.session.id if plan.session else "",
        idempotency=commitments,
    )
    idempotency.claim(tx, tx.put(run))
    names = {target.dataset_id: target.dataset for target in plan.outputs.values()}
    names[version.agent_id] = f"{version.name} {version.label}".strip()
    links: dict[str, object] = {
        "session": run.session_id,
        "sources": lineage.writers(tx, plan.inputs),
        "outputs": run.outputs,
        "parents": [
            {
                "run": parent.run_id,
                "agent": parent.enclave.agent,
                "mrenclave": parent.enclave.measurement,
            }
            for parent in plan.parents
        ],
    }
    if run.session_id:
        session = tx.find(SessionActivity, run.session_id)
        links[EARLIER] = (session.so_far if session else Activity()).for_the_log()
    tx.log(
        "run.created",
        run=plan.id,
        agent=version.agent_id,
        mrenclave=version.mrenclave,
        image=version.image,
        **run_records.named_for_the_log(tx, plan.inputs, names, plan.binding_datasets),
        **{name: link for name, link in links.items() if link},
    )


def validate(spec: pb.RunSpec) -> None:
    limits.check_task(spec.task_json or "{}")
    if spec.session_id and (spec.agent or spec.inputs or spec.expected_mrenclave):
        message = "A session's agent, inputs and measurement were fixed when it was opened."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Leave them out.")
    limits.check_at_most(len(spec.inputs), limits.MAX_INPUTS, "The number of inputs", "")
    limits.check_at_most(
        len(spec.idempotency_key.encode()), MAX_IDEMPOTENCY_KEY, "The idempotency key"
    )
    for name in spec.inputs:
        limits.check_name(name, "input")
    limits.check_at_most(len(spec.outputs), limits.MAX_OUTPUTS, "The number of outputs", "")
    for name in spec.outputs:
        limits.check_name(name, "output")
    if not re.fullmatch("([0-9a-fA-F]{64})?", spec.expected_mrenclave):
        message = "The expected measurement is not 64 hexadecimal digits."
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            message,
            "Copy the full measurement from `strongroom agent list --json`.",
        )
    _recipient(spec)


def _recipient(spec: pb.RunSpec) -> Recipient | None:
    try:
        return Recipient.parse(spec.recipient.strip()[:4096]) if spec.recipient else None
    except AgeError as error:
        message = f"The recipient is not valid: {error}."
        raise StrongroomError(
            Code.INVALID_ARGUMENT, message, "Give an age public key, as printed by `age-keygen -y`."
        ) from None

"""One agent calling another. The datasets of each run also bind the other.

The child is bound from its start by every dataset that binds its parent. The parents become bound
by the child's datasets in the transaction that releases those datasets, because even the child's
failure tells them something about the data.
"""

import json
from collections.abc import Sequence
from dataclasses import replace

from strongroom_attestation.policy.question import Input, Question
from strongroom_attestation.policy.request import Action
from strongroom_host.broker.core.catalog import datasets, identities
from strongroom_host.broker.core.policy import decisions
from strongroom_host.broker.core.records.runs import Run, SessionRecord
from strongroom_host.broker.core.runs import calls, cohorts, lineage, plans, run_records
from strongroom_host.broker.core.runs.cage import Cage
from strongroom_host.broker.core.runs.calls import Attempt, Denial
from strongroom_host.broker.core.runs.plans import Plan
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import check_name
from strongroom_proto.v1.run_pb2 import RunSpec
from strongroom_wire.text import utf8_json

TARGET = b"agent\n"
MAX_DEPTH, MAX_CHILDREN = 3, 64  # levels below the top-level run, and child runs in total


def begin(tx: Transaction, cage: Cage, attempt: Attempt) -> Plan | str | Denial:
    """Returns the child's plan, only its id if the child was refused, or a denial of the call."""
    family = [cage, *cage.parents]
    try:
        running = require_running(tx, family)
    except StrongroomError as ended:
        return Denial(ended, True)
    run, first = running[0], running[-1]
    try:
        question = decisions.later_question(tx, run_records.release_facts(run), Action.DELEGATE)
        verdicts = decisions.require(tx, question)
        if len(family) > MAX_DEPTH or first.tally.children >= MAX_CHILDREN:
            message = (
                f"Calls between agents are limited to {MAX_DEPTH} deep, and to {MAX_CHILDREN} in "
                "all."
            )
            raise StrongroomError(Code.ACCESS_REFUSED, message, "Do more of the work in one run.")
        spec = _spec(attempt.sent)
        given = {name: _input(tx, cage, reference) for name, reference in spec.inputs.items()}
        # The agent chose these names and their order, and could leak data in them. Log numbers
        # instead.
        inputs = sorted(
            set(given.values()), key=lambda dataset: (dataset.dataset_id, dataset.version)
        )
        numbers = {dataset: f"{n:02}" for n, dataset in enumerate(inputs, 1)}
        names = {name: numbers[dataset] for name, dataset in given.items()}
        plan = plans.record(
            tx,
            plans.RunRequest(spec),
            {n: dataset for dataset, n in numbers.items()},
            names,
            {},
            family,
        )
    except StrongroomError as error:
        return calls.deny(tx, cage, attempt, error)
    child_id = plan if isinstance(plan, str) else plan.id
    tx.update(first, tally=first.tally.replace(children=first.tally.children + 1))
    tx.update(run, children=(*run.children, child_id))
    tx.log(
        "gateway.delegated",
        child=child_id,
        **calls.record(tx, cage, attempt, None),
        **decisions.for_the_log(tx, verdicts),
    )
    if isinstance(plan, str) and (suspension := calls.count_refusal(tx, cage)):
        return Denial(suspension, True)
    return plan


def require_running(tx: Transaction, family: Sequence[Cage]) -> list[Run]:
    identities.require_live(tx, tx.actor.id)
    return plans.running_parents(tx, family)


def join(
    tx: Transaction, child_id: str, parents: Sequence[Cage], asked: Sequence[Question]
) -> None:
    """Binds the parents by the child's datasets.

    `asked` has, for each parent, the question on which the child's release was permitted.
    """
    for height, (run, relative) in enumerate(
        zip(require_running(tx, parents), asked, strict=True), 1
    ):
        before = run_records.release_facts(run)
        if [*relative.inputs] == [*before.inputs]:
            continue
        lineage.require_within_limit(relative.inputs)
        above = [
            _with_more_datasets(*pair) for pair in zip(before.parents, asked[height:], strict=True)
        ]
        cohorts.bind(tx, run.id, replace(_with_more_datasets(before, relative), parents=above))
        if session := tx.find(SessionRecord, run.session_id):
            tx.update(session, binding_datasets=tuple(relative.inputs))
        facts = run_records.named_for_the_log(tx, {}, {}, relative.inputs)
        del facts["inputs"]
        tx.log("run.joined", run=run.id, child=child_id, **facts)


def _with_more_datasets(run: Question, asked: Question) -> Question:
    """The run's facts with more datasets.

    It keeps its counts from the release, and gains the counts of the new datasets.
    """
    return replace(
        run,
        inputs=asked.inputs,
        run_approved=sorted({*run.run_approved, *({*asked.run_approved} - {*run.run_numbers})}),
        run_numbers={**asked.run_numbers, **run.run_numbers},
        counts={**decisions.counts_of_runs(asked), **run.counts},
    )


def _spec(sent: bytes) -> RunSpec:
    try:
        asked = json.loads(sent.removeprefix(TARGET))
        spec = RunSpec(
            agent=asked["agent"],
            inputs=asked["inputs"],
            task_json=utf8_json(asked["task"]).decode(),
        )
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        message = "call_agent takes an agent's name, a task, and inputs that map names to names."
        raise StrongroomError(Code.INVALID_ARGUMENT, message) from None
    plans.validate(spec)
    return spec


def _input(tx: Transaction, cage: Cage, name: str) -> Input:
    """An agent cannot name a version, because it could leak data through that choice."""
    return cage.inputs.get(name) or datasets.resolve(tx, check_name(name, "input or dataset"))

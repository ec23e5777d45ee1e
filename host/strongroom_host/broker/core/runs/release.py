"""The two decisions of a run: what goes into its enclave, and what comes out.

Each function runs in one transaction that decides and logs. Its return value is sent only after
that transaction has committed. So if the log cannot be written, nothing is sent.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from strongroom_attestation.dcap.quote import Report
from strongroom_attestation.dcap.verify import VerifiedQuote
from strongroom_attestation.policy import early, rules
from strongroom_attestation.policy.question import Question, Verdict
from strongroom_attestation.policy.request import CHOSEN, Action, facts_of
from strongroom_host.broker.core.catalog import blocks, datasets, destinations, identities
from strongroom_host.broker.core.catalog.collateral import CollateralMissing
from strongroom_host.broker.core.policy import decisions, refusals
from strongroom_host.broker.core.records.runs import KeptResult, Run, Streamed
from strongroom_host.broker.core.runs import (
    alerts,
    approvals,
    attestation,
    cohorts,
    delegation,
    outputs,
    plans,
    run_records,
)
from strongroom_host.broker.core.runs.attestation import Attested
from strongroom_host.broker.core.runs.cage import Cage
from strongroom_host.broker.core.runs.calls import permitted_tools
from strongroom_host.broker.core.runs.plans import Plan
from strongroom_host.broker.core.transaction import Transaction
from strongroom_host.gateway import scanning
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import run_pb2 as pb
from strongroom_wire import statement
from strongroom_wire.age.keys import Recipient
from strongroom_wire.channel import MAX_RESULT, Message

TASK, SALTS, RESULT, DIAGNOSTICS = "task", "salts", "result", "diagnostics"
FAILURE = "failure"


@dataclass(frozen=True)
class Failure:
    """The exception that ended a run. Only `failures.check` builds one from an enclave's report."""

    exception: str
    file: str = ""  # empty if no line of the agent's own code is known
    line: int = 0


@dataclass(frozen=True)
class Content:
    format: "pb.Format.ValueType"
    data: bytes = field(repr=False)


@dataclass(frozen=True)
class Release:
    """Permission to send an enclave its task and its keys. Only `_decide` creates one."""

    fields: dict[str, Any] = field(repr=False)
    task: bytes = field(repr=False)
    cage: Cage
    recipients: Mapping[str, Recipient]  # of its outputs

    @property
    def wants_pieces(self) -> bool:
        return "pieces" in self.fields

    def message(self, files: Mapping[str, Mapping[str, object]]) -> Message:
        """`files` describes each input's files, unless an earlier call of its session did."""
        inputs = {
            name: given | dict(files.get(name, {})) for name, given in self.fields["inputs"].items()
        }
        return Message(self.fields | {"inputs": inputs}, self.task)


@dataclass(frozen=True)
class ResultPending:
    """A result that must first be validated against these schemas, scanned, or approved."""

    schemas: Mapping[str, str] = field(default_factory=dict)
    scan: bool = False
    approval: str = ""


@dataclass
class Findings:
    """What is known about a result.

    It is computed between transactions, because that can be slow.
    """

    fits: dict[str, bool] = field(default_factory=dict)  # for each schema that has been tried
    detected: frozenset[str] | None = None  # once it has been scanned
    # Kinds detected across the boundary of the pieces and the result.
    with_pieces: frozenset[str] = frozenset()
    sealed: bytes | None = field(default=None, repr=False)  # sealed to the run's recipient, if any
    written: outputs.Written = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    """How a run ended, as its enclave reported it."""

    ending: Content | StrongroomError
    diagnostics: bytes = field(repr=False)
    statement: dict[str, object] | None
    failure: Failure | None = field(default=None, repr=False)
    rest_of_pieces: str = ""  # the commitment to the unreleased pieces, if the run emitted any
    # Across the boundary of the pieces and the result.
    detected_with_pieces: frozenset[str] = frozenset()

    @property
    def reusable(self) -> bool:
        """Whether the enclave could take another task."""
        return isinstance(ending := self.ending, Content) or (
            bool(self.statement) and ending.code in (Code.AGENT_FAILED, Code.RESULT_INVALID)
        )


@dataclass(frozen=True)
class ReadyEnclave:
    """An enclave that has been attested, and has loaded its agent."""

    attested: Attested
    worker: dict[str, str]


def release(tx: Transaction, plan: Plan, enclave: ReadyEnclave) -> Release | StrongroomError:
    """A refusal is returned, and not raised, so that its log entry commits."""
    run_records.update(tx, plan.id, worker=enclave.worker)
    try:
        quote, report = attestation.appraise_again(tx, plan.version, enclave.attested)
        attestation.log(tx, plan.id, enclave.attested, quote)
        with tx.attempt():
            return _decide(tx, plan, enclave.attested, quote, report)
    except CollateralMissing:
        raise
    except StrongroomError as refusal:
        run_records.fail(tx, plan.id, refusal)
        return refusal


def _decide(
    tx: Transaction, plan: Plan, attested: Attested, quote: VerifiedQuote, report: Report
) -> Release:
    run, targets = run_records.unfinished(tx, plan.id), [*plan.outputs.values()]
    for identity in (tx.actor.id, attested.worker_id):
        identities.require_live(tx, identity)
    facts = *facts_of(quote, report, plan.version.agent_id), targets
    parents = [*map(run_records.release_facts, plans.running_parents(tx, plan.parents))]
    question = decisions.question_for_release(
        tx, Action.RUN, tx.actor.id, plan.binding_datasets, *facts, parents, plan.alone
    )
    if Action.RUN in run.approved:
        question = replace(question.with_run_approved(), approved=True)
    verdicts = decisions.require(tx, question, quote)
    if plan.session:
        blocks.require_intact_since(tx, plan.binding_datasets, plan.session.opened)
    for dataset in plan.inputs.values():
        if dataset.version:
            datasets.readable(tx, dataset)

    cohorts.bind(tx, plan.id, kept := decisions.facts_to_store(question))
    streamed = Streamed(is_withheld=_withholds_pieces(tx, plan, kept)) if plan.streams else None
    tx.update(run, state=pb.RUN_STATE_RUNNING, asked=None, streamed=streamed)
    salts = {name: salt.hex() for name, salt in plan.salts.items()}
    tx.keep((TASK, plan.id), plan.task)
    tx.keep((SALTS, plan.id), json.dumps(salts).encode())
    tx.log(
        "run.released",
        run=plan.id,
        task=statement.commit(plan.salts["task"], plan.task),
        inputs_salt=salts["inputs"],  # the inputs are in the log already
        worker=run.worker,
        charged=decisions.charged_by_release(tx, question, verdicts, targets),
        **decisions.for_the_log(tx, verdicts, quote),
    )
    if plan.parents:
        delegation.join(tx, plan.id, plan.parents, question.parents)

    named = {name: plan.inputs[logged] for name, logged in plan.names.items()}
    known, tools = destinations.Registered(tx), permitted_tools(tx, kept)
    fields = {
        "run_id": plan.id,
        "now": tx.now.isoformat(),
        "salts": salts,
        "inputs": {
            name: {"id": dataset.dataset_id, "version": dataset.version}
            for name, dataset in plan.inputs.items()
        },
        "session": bool(plan.session),
        "names": plan.names,
        "outputs": [*plan.outputs],
        "tools": tools,
    }
    if streamed and not streamed.is_withheld:
        fields["pieces"] = True
    cage = Cage(plan.id, kept.enclave, named, plan.salts["transcript"], known, plan.parents)
    cage.tools = {str(tool["name"]) for tool in tools}
    return Release(fields, plan.task, cage, outputs.recipients(tx, plan.outputs))


def _withholds_pieces(tx: Transaction, plan: Plan, kept: Question) -> bool:
    verdicts = decisions.decide(tx, decisions.later_question(tx, kept, Action.RESULT))
    return bool(plan.recipient) or any(map(early.needs_the_whole, verdicts))


def conclude(
    tx: Transaction, plan: Plan, outcome: Outcome, findings: Findings, room: int | None
) -> Content | ResultPending | None:
    """Returns the result, if there is one and policy permits it.

    Otherwise the run's record says why.
    """
    run = run_records.get(tx, plan.id)
    if outcome.statement:
        tx.log("run.stated", run=plan.id, statement=outcome.statement)
    if run.unfinished and run.streamed and outcome.rest_of_pieces:
        tx.update(run, streamed=run.streamed.replace(rest=outcome.rest_of_pieces))
    if run.unfinished and not run.release:  # the import failed, so there are only diagnostics
        cohorts.join(tx, run, run.datasets)
    if (run.unfinished or run.cohort) and not run_records.is_erased(tx, run):
        tx.keep((DIAGNOSTICS, plan.id), outcome.diagnostics)
        if outcome.failure and run.unfinished:
            tx.keep((FAILURE, plan.id), json.dumps(vars(outcome.failure)).encode())
            tx.update(run, has_failure=True)
    if isinstance(outcome.ending, StrongroomError):
        run_records.fail(tx, plan.id, outcome.ending)
        return None
    return deliver(tx, plan, outcome.ending, findings, room)


def deliver(
    tx: Transaction, plan: Plan, result: Content, findings: Findings, room: int | None
) -> Content | ResultPending | None:
    """`room` is the free space in the caller's quota, if the run wrote anything."""
    run, fits, written = run_records.unfinished(tx, plan.id), findings.fits, findings.written
    detected = {scanning.UNSCANNED} if findings.detected is None else findings.detected
    kept = KeptResult(
        format=pb.FORMAT_SEALED if plan.recipient else result.format,
        size=len(result.data),
        fits=tuple(sorted(name for name in fits if fits[name])),
        detected=tuple(sorted(findings.with_pieces.union(detected))),
    )
    question = question_for_result(tx, run, kept)
    in_force = decisions.in_force(tx, question)
    untried = {name: schema for name, schema in rules.schemas(in_force).items() if name not in fits}
    scan = findings.detected is None and any(policy.tests_results for policy in in_force)
    if untried or scan:
        return ResultPending(untried, scan)
    try:
        identities.require_live(tx, tx.actor.id)
        if (emitted := run.streamed.size if run.streamed else 0) + kept.size > MAX_RESULT:
            message = f"The pieces and the result have over {MAX_RESULT >> 20} MiB together."
            raise StrongroomError(Code.RESULT_INVALID, message, "Run it without a stream.")
        if decisions.needs_approval(tx, question, verdicts := decisions.decide(tx, question)):
            asked = Action.RESULT, plan.salts["result"], result.data
            return ResultPending(approval=approvals.ask(tx, plan.id, *asked))
        raise_if_refused(tx, question, verdicts, with_pieces=bool(emitted))
        if written:
            whole = decisions.later_question(tx, run_records.release_facts(run), Action.DERIVE)
            writing = outputs.require_permitted(tx, whole, plan.outputs)
            outputs.require_current(tx, whole, plan.outputs, written)
            outputs.require_room(room, plan.outputs, written)
    except StrongroomError as error:
        run_records.fail(tx, plan.id, error)
        return None
    approvals.lapse(tx, plan.id)
    if written:
        outputs.keep(tx, run, plan.outputs, written, writing)
    if plan.recipient:
        result = Content(pb.FORMAT_SEALED, findings.sealed or b"")
    tx.keep((RESULT, plan.id), result.data)
    alerts.remember(tx, tx.update(run, state=pb.RUN_STATE_SUCCEEDED, result=kept))
    run_records.finish(tx, plan.id, "run.succeeded", decisions.for_the_log(tx, verdicts))
    return result


def question_for_result(tx: Transaction, run: Run, result: KeptResult) -> Question:
    """The question about the result together with its released pieces.

    If that would be permitted but the result alone would not, returns the question about the result
    alone.
    """
    alone = decisions.later_question(
        tx,
        run_records.release_facts(run),
        Action.RESULT,
        result_bytes=result.size,
        approved=Action.RESULT in run.approved,
        result_fits=[*result.fits],
        result_detected=[*result.detected],
    )
    if not run.streamed or not run.streamed.batches:
        return alone
    together = replace(
        alone,
        result_bytes=run.streamed.size + result.size,
        result_detected=sorted({*run.streamed.detected, *result.detected}),
    )
    permits = [decisions.permitted(decisions.decide(tx, asked)) for asked in (together, alone)]
    return alone if permits == [True, False] else together


def raise_if_refused(
    tx: Transaction, question: Question, verdicts: list[Verdict], *, with_pieces: bool = False
) -> list[Verdict]:
    """Raises a refusal that does not depend on the result.

    A policy's author could otherwise learn about a result from the way it was refused. So the
    message describes the worst possible result, and not this one.
    """
    if decisions.permitted(verdicts) or question.action != Action.RESULT:
        return decisions.raise_if_refused(tx, verdicts)
    worst_result = replace(
        question, result_bytes=MAX_RESULT, result_fits=(), result_detected=scanning.KINDS
    )
    worst = decisions.decide(tx, worst_result)
    refusing = [verdict for verdict in worst if not verdict.answer.permitted]
    certain = [verdict for verdict in refusing if _refuses_any_result([verdict])]
    said = dict(refusals.describe(tx, verdict) for verdict in certain or refusing)
    words = " ".join([*said][:3]) or "Policy refuses a result of that size or shape."
    words += " What the agent emitted counts as part of its result." * with_pieces
    hint = next(iter(said.values()), "")
    if len(said) > 1 and not certain:  # a specific command might widen a grant that did not refuse
        hint = (
            "Return less. Or the owners can replace their grants (--replace), with --max-result "
            "or --pass."
        )
    refusal = decisions.PolicyRefusal(Code.POLICY_REFUSED, words, hint)
    refusal.verdicts = (
        worst if _refuses_any_result(verdicts) else decisions.verdicts_safe_to_log(verdicts)
    )
    raise refusal


def _refuses_any_result(verdicts: list[Verdict]) -> bool:
    """Whether some policy would refuse any result at all."""
    return not all(
        verdict.policy.might_permit(verdict.request, CHOSEN[Action.RESULT]) for verdict in verdicts
    )

"""Evaluates the policies that are in force, and records their verdicts."""

import importlib.metadata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from strongroom_attestation import sigstruct
from strongroom_attestation.dcap.verify import VerifiedQuote
from strongroom_attestation.policy import question as questions
from strongroom_attestation.policy.evaluate import SCHEMA_TEXT, Policy, load
from strongroom_attestation.policy.question import (
    OPERATOR,
    Edition,
    Input,
    Question,
    Verdict,
    bound_by,
)
from strongroom_attestation.policy.request import Action, EnclaveFacts, MachineFacts, resource_of
from strongroom_host.broker.core.catalog import agents, blocks
from strongroom_host.broker.core.policy import counts, policies, refusals
from strongroom_host.broker.core.records.catalog import AgentVersion
from strongroom_host.broker.core.records.governance import GrantRequest
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError

_CEDAR = importlib.metadata.version("cedarpy")


class PolicyRefusal(StrongroomError):
    verdicts: Sequence[Verdict] = ()
    quote: VerifiedQuote | None = None  # if it was verified for this decision


def decide(tx: Transaction, question: Question, proposed: Mapping[str, str] = {}) -> list[Verdict]:
    return questions.decide(question, partial(_edition, tx, proposed))


def _edition(tx: Transaction, proposed: Mapping[str, str], scope: str) -> Edition:
    if scope in proposed:
        return Edition(0, load(proposed[scope]))
    return policies.in_force(tx, scope)


def require(
    tx: Transaction, question: Question, quote: VerifiedQuote | None = None
) -> list[Verdict]:
    return raise_if_refused(tx, decide(tx, question), quote)


def raise_if_refused(
    tx: Transaction, verdicts: list[Verdict], quote: VerifiedQuote | None = None
) -> list[Verdict]:
    for verdict in verdicts:
        if not verdict.answer.permitted:
            refusal = PolicyRefusal(Code.POLICY_REFUSED, *refusals.describe(tx, verdict))
            refusal.verdicts, refusal.quote = verdicts, quote
            raise refusal
    blocks.require_unblocked(tx, verdicts)
    return verdicts


def verdicts_safe_to_log(verdicts: list[Verdict]) -> list[Verdict]:
    """The verdicts that may be logged when content that an agent chose is refused.

    Each policy's verdict can reveal one bit of that content, so an owner who added many datasets to
    a run could read many bits. With more than two verdicts, none is logged.
    """
    return verdicts if len(verdicts) <= 2 else []


def for_the_log(
    tx: Transaction, verdicts: Sequence[Verdict], quote: VerifiedQuote | None = None
) -> dict[str, object]:
    """What an auditor needs to repeat the decision: each policy, exact request and answer."""
    for text in {verdict.policy.text for verdict in verdicts}:
        tx.cite(text)
    facts: dict[str, object] = {"decisions": [verdict.for_the_log() for verdict in verdicts]}
    if verdicts:
        facts |= {"schema": tx.cite(SCHEMA_TEXT), "cedar": _CEDAR}
    # Look policies up by version, because a refusal may be logged after its policy has changed.
    asked = {(verdict.scope, verdict.policy_version) for verdict in verdicts}
    stored = (policies.as_of(tx, scope, version) for scope, version in asked if version)
    if signed := {policy.id: tx.cite(policy.mandate) for policy in stored if policy.mandate}:
        facts["mandates"] = signed
    return facts | ({"collateral": tx.cite(quote.collateral.to_json())} if quote else {})


def refusal_for_the_log(tx: Transaction, error: StrongroomError) -> dict[str, object]:
    grounds = (error.verdicts, error.quote) if isinstance(error, PolicyRefusal) else ((), None)
    return {"reason": error.code.name, **for_the_log(tx, *grounds)}


def needs_approval(tx: Transaction, question: Question, verdicts: Sequence[Verdict]) -> bool:
    """Whether the request is refused now, but would be permitted with a person's approval."""
    if permitted(verdicts) or question.approved:
        return False
    return permitted(decide(tx, replace(question, approved=True)))


def permitted(verdicts: Sequence[Verdict]) -> bool:
    return all(verdict.answer.permitted for verdict in verdicts)


def in_force(tx: Transaction, question: Question) -> list[Policy]:
    """The policies that bind the run.

    The policy of an output's dataset is not among them, so it cannot test the result.
    """
    scopes = {OPERATOR, *(dataset.dataset_id for dataset in question.inputs)}
    return [policies.in_force(tx, scope).policy for scope in scopes]


def question_for_release(
    tx: Transaction,
    action: Action,
    caller: str,
    inputs: Sequence[Input],
    enclave: EnclaveFacts,
    machine: MachineFacts | None,
    targets: Iterable[Input] = (),
    parents: Sequence[Question] = (),
    alone: bool = False,
) -> Question:
    """The question for releasing keys, with the counts as they would be after the release."""
    scopes = [OPERATOR] if alone or not inputs else []
    scopes += [dataset.dataset_id for dataset in (*inputs, *targets)]
    numbers = {
        scope: counts.runs_so_far(tx, scope, caller, enclave.measurement) + 1 for scope in scopes
    }
    spent = {
        scope: counts.shared_after(tx, scope, caller, enclave.agent, {"runs": 1})
        | counts.own_after(tx, scope, caller, enclave.measurement, {"runs": 1})
        for scope in numbers
    }
    above: list[Question] = []
    for parent in parents:
        binding_datasets = bound_by(parent.inputs, above[-1].inputs if above else inputs)
        own = parent.enclave, parent.machine, (), (), OPERATOR in parent.run_numbers
        above.append(question_for_release(tx, action, caller, binding_datasets, *own))
    facts = inputs, enclave, machine, numbers, tx.now
    return Question(action, caller, caller, *facts, counts=spent, parents=above)


def counts_of_runs(question: Question) -> counts.Counts:
    """The run counts, which stay as they were at the release.

    Call counts are read again for each call.
    """
    return {
        scope: {name: count for name, count in spent.items() if name.startswith("runs")}
        for scope, spent in question.counts.items()
    }


def charged_by_release(
    tx: Transaction, question: Question, verdicts: list[Verdict], targets: Sequence[Input] = ()
) -> dict[str, list[str]]:
    """The permits' counters that a release increases, by scope, for its log entry."""
    if targets:
        numbers = {target.dataset_id: question.run_numbers[target.dataset_id] for target in targets}
        writing = replace(question, action=Action.WRITE, inputs=targets, run_numbers=numbers)
        verdicts = [*verdicts, *decide(tx, writing)]
    return {scope: sorted(tags) for scope, tags in counts.charged(verdicts).items()}


def facts_to_store(question: Question) -> Question:
    """The facts to store with a run. `later_question` builds later questions from them."""
    parents = [*map(facts_to_store, question.parents)]
    return replace(question, counts=counts_of_runs(question), approved=False, parents=parents)


def later_question(tx: Transaction, kept: Question, action: Action, **facts: Any) -> Question:
    """A later question about a run, asked by the current actor at the current time."""
    parents = [later_question(tx, parent, action) for parent in kept.parents]
    asker: dict[str, Any] = {"principal": tx.actor.id, "time": tx.now}
    return replace(kept, action=action, parents=parents, **asker | facts)


def candidates(
    tx: Transaction,
    reference: str,
    caller: str,
    inputs: Sequence[Input],
    proposed: Mapping[str, str] = {},
) -> Sequence[AgentVersion]:
    """An agent's newest version, and then each older one that the policies do not rule out.

    Grants name measurements, so versions that nobody has granted add no cost.
    """
    newest = agents.one_version(tx, reference)
    if "@" in reference:
        return [newest]
    permitted_by_each = []
    for dataset_id in {dataset.dataset_id for dataset in inputs} or [None]:
        policy = _edition(tx, proposed, dataset_id or OPERATOR).policy
        permitted_by_each.append(policy.measurements_permitted(caller, resource_of(dataset_id)[0]))
    if not (
        named := [measurements for measurements in permitted_by_each if measurements is not None]
    ):
        return agents.versions(tx, reference)
    older = set.intersection(*named) - {newest.mrenclave}
    return [newest, *agents.versions_among(tx, reference, older)]


def choose_version(
    tx: Transaction,
    versions: Sequence[AgentVersion],
    caller: str,
    inputs: Sequence[Input],
    proposed: Mapping[str, str] = {},
    targets: Sequence[Input] = (),
    parents: Sequence[Question] = (),
    alone: bool = False,
) -> tuple[AgentVersion, Question]:
    """The newest version that might be permitted to run on some machine, or else the newest.

    The original is chosen instead of its rebuild while an owner has not yet decided on a grant that
    the run may need.
    """

    def question(version: AgentVersion) -> Question:
        signed = sigstruct.read(version.sigstruct)
        enclave = EnclaveFacts(
            agent=version.agent_id,
            measurement=version.mrenclave,
            signer=signed.mrsigner.hex(),
            product_id=signed.product_id,
            svn=signed.svn,
            debug=signed.debug,
            simulated=tx.constants.simulated,
        )
        return question_for_release(
            tx, Action.RUN, caller, inputs, enclave, None, targets, parents, alone
        )

    def may(version: AgentVersion, action: Action = Action.RUN) -> bool:
        hopeful = replace(question(version), action=action, approved=True)
        return permitted(decide(tx, hopeful, proposed)) and not agents.is_suspended(tx, version)

    def gives_way(new: AgentVersion, older: Sequence[AgentVersion]) -> bool:
        if all(version.base == new.base for version in older):
            return False
        if not (awaited := _datasets_yet_to_grant(tx, new, caller)):
            return False
        old = next(filter(may, older), None)
        if not old or not agents.differ_in_base_alone(old, new):
            return False
        # A run that calls agents or writes outputs may later need any dataset.
        reaches_further = may(old, Action.DELEGATE) or may(old, Action.DERIVE)
        return reaches_further or any(dataset.dataset_id in awaited for dataset in inputs)

    for place, version in enumerate(versions if len(versions) > 1 else ()):
        if may(version) and not gives_way(version, versions[place + 1 :]):
            return version, question(version)
    return versions[0], question(versions[0])


def _datasets_yet_to_grant(tx: Transaction, version: AgentVersion, caller: str) -> set[str]:
    """The datasets whose owners have yet to decide on a rebuild's request for that caller."""
    return {
        request.dataset_id
        for request in tx.where(GrantRequest, measurement=version.mrenclave)
        if request.state == "open" and request.carried_over and caller in request.cedar
    }

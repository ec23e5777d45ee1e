"""Why a policy refused: the condition that failed, both values, and what to do.

Only statements whose scope covers the request are cited, so a caller learns nothing of the
grants that others hold. Nothing here affects a decision.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from strongroom_attestation.policy import counters, syntax
from strongroom_attestation.policy.evaluate import MACHINE_FACTS, Answer, Policy
from strongroom_attestation.policy.request import (
    CALL_COUNTS,
    CHOSEN,
    COUNTER_FACTS,
    PERIODS,
    RUN_COUNTS,
    TOTAL_REVEALS,
    TOTAL_RUNS,
    Action,
    Request,
)


class Remedy(Enum):
    GRANT = auto()  # a new grant would permit it
    MACHINE = auto()  # another machine might be permitted
    POLICY = auto()  # only a change to the policy's text would


@dataclass(frozen=True)
class Refusal:
    reason: str
    remedy: Remedy
    # The permit that is for this very code and destination, if any, and its conditions that fail.
    position: int | None = None
    failed: Sequence[syntax.Node] = ()


_MOST_PERMITS = 200
_OF_THE_CODE = frozenset({"measurement", "agent", "signer", "product_id"})
_MEANINGS = {
    ("measurement", "=="): "the permitted measurement is {wanted}, but the actual is {actual}",
    ("time", "<"): "the permit expired at {wanted}, and it is now {actual}",
    **{
        (fact, "<="): "runs up to number {wanted} are permitted, and this is number {actual}"
        for fact in ("run_number", TOTAL_RUNS)
    },
    ("result_bytes", "<="): "results may have up to {wanted} bytes",
    ("signer", "=="): "the permitted signer is {wanted}, but the actual signer is {actual}",
    ("svn", ">="): "the SVN must be at least {wanted}, but it is {actual}",
    ("version", "=="): "version {wanted} is permitted, but this is version {actual}",
    ("output_name", "=="): "the output '{wanted}' is permitted, but this was written as '{actual}'",
    **{
        (fact, "<="): "the budget is {{wanted}} {} per {}, and this would make {{actual}}".format(
            *fact.split("_in_")
        )
        for fact in RUN_COUNTS + CALL_COUNTS
    },
    (TOTAL_REVEALS, "<="): "the budget is {wanted} tokens in all, and this would make {actual}",
    **{
        (f"reveals_in_{period}", "<="): (
            f"the budget is {{wanted}} tokens per {period}, and this would make {{actual}}"
        )
        for period in PERIODS
    },
}
# For conditions of any shape, if they test nothing else.
_SUBJECTS = {
    "approved": "it needs a person's approval",
    "run_approved": "it needs a person's approval",
    "result_detected": "results may not hold what the scanner looks for, or anything that it "
    "cannot read",
    "result_fits": "results must fit the owner's JSON Schema",
    "derived": "only what was made from the dataset is permitted, and not the dataset itself",
    "detected": "the request may not hold what was detected in it: {}",
    "destination": "the destination is not among the permitted destinations",
}


def explain(policy: Policy, request: Request, answer: Answer) -> Refusal:
    if any(syntax.TOO_LONG in error for error in answer.errors):
        return Refusal(f"it has {syntax.TOO_LONG}", Remedy.POLICY)
    if answer.errors:
        return Refusal(f"it could not be evaluated ({answer.errors[0]})", Remedy.POLICY)
    statements = policy.relevant(request)
    if answer.deciding:
        name = min(answer.deciding)
        held = [
            syntax.render(condition) + _values(condition, request)
            for condition in syntax.conditions(statements[name])
        ]
        reason = f"the forbid {policy.label(name)} applies"
        return Refusal(reason + (f", as {' and '.join(held)}" if held else ""), Remedy.POLICY)

    failures = _failures(policy, request)
    if request.action not in (Action.RUN, Action.RELEASE):  # a permit for other code explains none
        failures = {
            name: failed for name, failed in failures.items() if not _tests(failed, _OF_THE_CODE)
        }
    if not failures:
        return Refusal(f'nothing permits this identity the action "{request.action}"', Remedy.GRANT)

    def distance(permit: str) -> tuple[bool, bool, bool, int]:
        facts = set(syntax.facts_used(failed := failures[permit]))
        for_another = not facts.isdisjoint({"destination", "output_name"})
        return "measurement" in facts, for_another, "version" in facts, len(failed)

    # The nearest permit is one for this very code, then one with fewest failures, then the latest.
    name = min(reversed(failures), key=distance)
    failed = failures[name]
    reasons = "; ".join(dict.fromkeys(_describe(condition, request) for condition in failed))
    remedy = Remedy.MACHINE if _tests(failed, MACHINE_FACTS) else Remedy.GRANT
    for_this = not _tests(failed, _OF_THE_CODE | {"destination", "output_name", "caller"})
    position = int(name.removeprefix("policy")) if for_this else None
    return Refusal(f"under {policy.label(name)}, {reasons}", remedy, position, failed)


def _tests(conditions: list[syntax.Node], facts: frozenset[str]) -> bool:
    return not facts.isdisjoint(syntax.facts_used(conditions))


def _failures(policy: Policy, request: Request) -> dict[str, list[syntax.Node]]:
    """The conditions that fail, for each permit in scope. Cedar tries each as a permit."""
    relevant = policy.relevant(request).items()
    permits = {name: statement for name, statement in relevant if statement["effect"] == "permit"}
    scopes = {name: syntax.with_conditions(statement, []) for name, statement in permits.items()}
    in_scope = set(policy.ask(syntax.compile_all(scopes), request).deciding)
    latest = [name for name in permits if name in in_scope][-_MOST_PERMITS:]
    conditions = {name: syntax.conditions(permits[name]) for name in latest}
    probes = {
        f"{name}/{n}": syntax.with_conditions(permits[name], [condition])
        for name in conditions
        for n, condition in enumerate(conditions[name])
    }
    held = set(policy.ask(syntax.compile_all(probes), request).deciding)
    return {
        name: [condition for n, condition in enumerate(listed) if f"{name}/{n}" not in held]
        for name, listed in conditions.items()
    }


def _describe(condition: syntax.Node, request: Request) -> str:
    ((operator, operands),) = condition.items()
    if _tests([condition], frozenset(COUNTER_FACTS.values())):
        match condition:
            case {
                "<=": {"left": {"getTag": {"right": {"Value": tag}}}, "right": {"Value": most}}
            } if tag in request.counts:
                meaning = _MEANINGS[counters.budget_of(tag), "<="]
                return meaning.format(wanted=most, actual=request.counts[tag])
            case {"hasTag": _} | {"<=": {"left": {"getTag": _}}}:
                return (
                    "it has a budget of runs or calls, and this run began before that budget "
                    "existed"
                )
    if operator in ("==", "<", "<=", ">="):
        fact, right = syntax.fact_named(operands["left"]) or "", operands["right"]
        literal = right.get("datetime", [right])[0]
        actual = request.context.get(fact)  # None for a fact that only another action has
        if (fact, operator) in _MEANINGS and "Value" in literal and actual is not None:
            return _MEANINGS[fact, operator].format(wanted=literal["Value"], actual=actual)
    if len(facts := {*syntax.facts_used(condition)}) == 1 and (said := _SUBJECTS.get(*facts)):
        return said.format(", ".join(request.call.detected) if request.call else "")
    return f"it needs {syntax.render(condition)}{_values(condition, request)}"


def _values(condition: syntax.Node, request: Request) -> str:
    context = request.to_cedar()["context"]
    shown = context.keys() - CHOSEN[Action.RESULT]
    facts = [fact for fact in dict.fromkeys(syntax.facts_used(condition)) if fact in shown]
    values = ", ".join(f"{fact} is {json.dumps(context[fact])}" for fact in facts)
    return f" ({values})" if values else ""

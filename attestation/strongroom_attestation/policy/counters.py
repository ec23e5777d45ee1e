"""Counters that belong to one permit, so that no grant spends another's budget.

A permit names a counter by a tag, such as "runs_in_day/1f0c55a2b7d3". The broker keeps a count for
each tag, caller and resource, and gives Cedar the counts as entity tags.
"""

import re
from collections.abc import Iterator

from strongroom_attestation.policy import syntax
from strongroom_attestation.policy.evaluate import Policy
from strongroom_attestation.policy.request import (
    CALL_COUNTS,
    CALL_FACTS,
    CHOSEN,
    COUNTER_FACTS,
    REVEAL_COUNTS,
    RUN_COUNTS,
    TOTAL_RUNS,
    Action,
    Request,
    counter_fact,
)
from strongroom_proto.errors import Code, StrongroomError

BUDGETS = (TOTAL_RUNS, *RUN_COUNTS, *CALL_COUNTS, *REVEAL_COUNTS)
REVEALS = "reveals"

_TAG = re.compile(rf"({'|'.join(BUDGETS)})/[a-z0-9-]{{1,64}}")
# Which counters rise must not depend on what the agent chose, or the counts would spell it out.
_IGNORED_FOR_A_CALL = CHOSEN[Action.CALL] | {"approved"}
# A reveal that is too large for one permit still spends it, or two budgets would add up.
_IGNORED_FOR_A_REVEAL = frozenset({COUNTER_FACTS[REVEALS]})
_IGNORED_FOR_A_RUN = _IGNORED_FOR_A_CALL | CHOSEN[Action.RESULT] | CALL_FACTS | {"finding"}
_IGNORED_FOR_A_RUN |= _IGNORED_FOR_A_REVEAL
# For each action, the facts that do not choose its counters, and what those count.
_OF_A_RUN = _IGNORED_FOR_A_RUN, ("runs",)
_OF_OTHER_ACTIONS: dict[Action, tuple[frozenset[str], tuple[str, ...]]] = {
    Action.CALL: (_IGNORED_FOR_A_CALL, ("calls", "bytes")),
    Action.REVEAL: (_IGNORED_FOR_A_REVEAL, (REVEALS,)),
}


def condition(tag: str, most: int) -> str:
    counts, name = f"context.{counter_fact(tag)}", syntax.string(tag)
    return f"{counts}.hasTag({name}) && {counts}.getTag({name}) <= {most:d}"


def budget_of(tag: str) -> str:
    """What a tag counts, such as "runs_in_day"."""
    return tag.partition("/")[0]


def tags_in(statement: syntax.Node) -> set[str]:
    """Refuses a use of counters that the broker would not count for."""
    uses = list(_uses(statement))
    if len(uses) != sum(fact in COUNTER_FACTS.values() for fact in syntax.facts_used(statement)):
        raise _invalid("a counter can be used only with hasTag or getTag, and a literal tag")
    for fact, tag in uses:
        if statement["effect"] != "permit":
            raise _invalid("only a permit can have a counter")
        if not _TAG.fullmatch(tag) or counter_fact(tag) != fact:
            raise _invalid(f"context.{fact} never has the tag {syntax.string(tag)}")
    return {tag for _, tag in uses}


def tags_for(policy: Policy, caller: str, measurement: str, only: Action | None = None) -> set[str]:
    """The counters of the permits that are not for some other caller or measurement.

    With `only`, of those that name that action.
    """
    return {
        tag
        for name, tags in _counting(policy, caller, measurement).items()
        if not only or only in syntax.actions_of(policy.statements[name])
        for tag in tags
    }


def charged(policy: Policy, request: Request) -> set[str]:
    """The counters that a run, call or reveal raises: those of each permit whose terms it meets.

    A run raises the count of a permit for any action, since a permit for calls may be limited to so
    many runs. But only a run that writes the dataset raises that of a permit to write alone.
    """
    counting = _counting(policy, request.caller, request.enclave.measurement)
    ignored, counted = _OF_OTHER_ACTIONS.get(request.action, _OF_A_RUN)
    if (key := (*counting, ignored, request.action)) not in policy.derived:
        probes = {}
        for name in counting:
            statement = policy.statements[name]
            if request.action == Action.RUN and syntax.actions_of(statement) != {Action.WRITE}:
                statement = statement | {"action": syntax.ANY}
            conditions = syntax.conditions(statement)
            known = [
                condition
                for condition in conditions
                if ignored.isdisjoint(syntax.facts_used(condition))
            ]
            probes[name] = syntax.with_conditions(statement, known)
        policy.derived[key] = syntax.compile_all(probes)
    met = policy.ask_once(policy.derived[key], request).deciding if counting else []
    tags = {tag for name in met for tag in counting[name]}
    return {tag for tag in tags if tag.startswith(counted)}


def permits_with_counters(policy: Policy) -> list[tuple[str, str, str, set[str]]]:
    """Each one's name, caller, measurement and tags. Raises as `tags_in` does."""
    if __name__ not in policy.derived:
        policy.derived[__name__] = [
            (name, syntax.caller_of(statement), syntax.pinned(statement, "measurement"), tags)
            for name, statement in policy.statements.items()
            if (tags := tags_in(statement))
        ]
    return list(policy.derived[__name__])


def _counting(policy: Policy, caller: str, measurement: str) -> dict[str, set[str]]:
    return {
        name: tags
        for name, its_caller, its_measurement, tags in permits_with_counters(policy)
        if its_caller in ("", caller) and its_measurement in ("", measurement)
    }


def _uses(node: object) -> Iterator[tuple[str, str]]:
    match node:
        case {"hasTag": {"left": left, "right": {"Value": str(tag)}}} | {
            "getTag": {"left": left, "right": {"Value": str(tag)}}
        } if (fact := syntax.fact_named(left)) in COUNTER_FACTS.values():
            yield str(fact), tag
        case dict() | list():
            for child in node.values() if isinstance(node, dict) else node:
                yield from _uses(child)


def _invalid(problem: str) -> StrongroomError:
    hint = "`strongroom policy show --schema` says how counters are named."
    return StrongroomError(Code.INVALID_ARGUMENT, f"The policy is not valid: {problem}.", hint)

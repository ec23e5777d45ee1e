"""Whether one policy permits no more than another, judged on parsed statements.

Both judgements are cautious: "no" only means that people must look.
"""

import math
from collections.abc import Iterator, Sequence
from datetime import datetime

from strongroom_attestation.policy import rules, syntax
from strongroom_attestation.policy.evaluate import Policy
from strongroom_attestation.policy.syntax import Node

# These act beyond their own statement: on what is sent, what is detected and what a result fits.
_ACTIVE = {rules.REDACT, rules.PATTERN, rules.RESULT_SCHEMA}


def narrows(old: Policy, new: Policy) -> bool:
    """It only removes permits and adds forbids. Two such steps make one, so a receipt needs
    only the two ends."""
    before, after = _by_content(old), _by_content(new)
    added = [statement for key, statement in after.items() if key not in before]
    removed = [statement for key, statement in before.items() if key not in after]
    if any(statement["effect"] != "forbid" for statement in added):
        return False
    if any(statement["effect"] != "permit" for statement in removed):
        return False
    if any(_ACTIVE & statement.get("annotations", {}).keys() for statement in added):
        return False
    # To ask for an approval is to show something to an approver.
    if "approved" in syntax.facts_used(added):
        return False
    # A permit may declare a pattern or a schema on which a statement that stays relies.
    lost = rules.schemas([old]).keys() - rules.schemas([new]).keys()
    asked = set(_schemas_asked([statement for key, statement in after.items() if key in before]))
    relied_on = lost and asked & {*lost, None}
    return rules.patterns([old]) == rules.patterns([new]) and not relied_on


def no_wider(asked: Sequence[Node], granted: Sequence[Node]) -> bool:
    """Each asked permit lies within a granted one, whatever measurements they pin."""
    # Runs are numbered for each measurement, so the same number would be a new allowance.
    if "run_number" in syntax.facts_used([*granted]):
        return False
    return all(any(_within(permit, other) for other in granted) for permit in asked)


def _by_content(policy: Policy) -> dict[bytes, Node]:
    return {content: policy.statements[name] for name, content in policy.contents.items()}


def _schemas_asked(node: object) -> Iterator[str | None]:
    """None stands for a use of `result_fits` that could depend on any schema."""
    if isinstance(node, dict):
        test = node.get("contains")
        if isinstance(test, dict) and syntax.fact_named(test.get("left", {})) == "result_fits":
            yield test["right"].get("Value")
            return
        if syntax.fact_named(node) == "result_fits":
            yield None
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _schemas_asked(child)


def _within(asked: Node, granted: Node) -> bool:
    if any(asked[part] != granted[part] for part in ("effect", "principal", "resource")):
        return False
    actions, permitted = syntax.actions_of(asked), syntax.actions_of(granted)
    if not actions <= permitted or (permitted and not actions):  # to name none is to ask for all
        return False
    own = syntax.conditions(asked)
    return all(
        syntax.fact_named(needed.get("==", {}).get("left", {})) == "measurement"
        or any(_implies(condition, needed) for condition in own)
        for needed in syntax.conditions(granted)
    )


def _implies(condition: Node, other: Node) -> bool:
    for operator in {"<", "<="} & condition.keys() & other.keys():
        first, second = condition[operator], other[operator]
        if first["left"] == second["left"] and _bound(first["right"]) <= _bound(second["right"]):
            return True
    return condition == other


def _bound(expression: Node) -> float:
    """A literal number or time. Anything else compares with nothing."""
    match expression:
        case {"Value": int(number)}:
            return number
        case {"datetime": [{"Value": str(time)}]} if time.endswith("Z"):
            return datetime.fromisoformat(time).timestamp()
    return math.nan

"""Whether a policy can decide on the first part of a result, before the rest exists.

It can if more content could only turn its "yes" into a "no", as with a greatest size or a kind
that the scanner must not find. To be cautious, any other test of a result needs all of it.
"""

from strongroom_attestation.policy import syntax
from strongroom_attestation.policy.question import Verdict
from strongroom_attestation.policy.request import CHOSEN, Action
from strongroom_attestation.policy.syntax import Node

_ORDERS = "<", "<=", ">", ">="
_LATE_FACTS = CHOSEN[Action.RESULT] | {"approved"}
# As the result grows, each of these can only become true, or can only become false.
_BECOMES: dict[tuple[str, str, str], bool] = {
    **{(order, "left", "result_bytes"): order.startswith(">") for order in _ORDERS},
    **{(order, "right", "result_bytes"): order.startswith("<") for order in _ORDERS},
    ("contains", "left", "result_detected"): True,
    ("containsAny", "left", "result_detected"): True,
    ("containsAny", "right", "result_detected"): True,
    ("containsAll", "left", "result_detected"): True,
    ("containsAll", "right", "result_detected"): False,
    ("isEmpty", "arg", "result_detected"): False,
}


def needs_the_whole(verdict: Verdict) -> bool:
    """Whether a statement that may apply to this run tests what only a whole result can show."""
    policy = verdict.policy
    if needs_the_whole not in policy.derived:
        policy.derived[needs_the_whole] = syntax.compile_all(
            {
                name: _as_far_as_known(statement)
                for name, statement in policy.statements.items()
                if not _only_gets_stricter(statement)
            }
        )
    answer = policy.ask_once(policy.derived[needs_the_whole], verdict.request)
    return bool(answer.deciding or answer.errors)


def _as_far_as_known(statement: Node) -> Node:
    """A permit that applies whenever the statement might."""
    known = [condition for condition in syntax.conditions(statement) if _is_known(condition)]
    return syntax.with_conditions(statement, known) | {"effect": "permit"}


def _only_gets_stricter(statement: Node) -> bool:
    is_a_forbid = statement["effect"] == "forbid"
    return all(_only_becomes(is_a_forbid, condition) for condition in syntax.conditions(statement))


def _only_becomes(value: bool, expression: Node) -> bool:
    """Whether more content could change the expression only to that value."""
    if _is_known(expression):
        return True
    ((operator, operands),) = expression.items()
    if operator == "!":
        return _only_becomes(not value, operands["arg"])
    if operator in ("&&", "||"):
        return all(_only_becomes(value, operand) for operand in operands.values())
    sides = operands.items() if isinstance(operands, dict) else ()
    late = [(side, operand) for side, operand in sides if not _is_known(operand)]
    if len(late) != 1:
        return False
    ((side, operand),) = late
    return _BECOMES.get((operator, side, syntax.fact_named(operand) or "")) == value


def _is_known(expression: object) -> bool:
    return _LATE_FACTS.isdisjoint(syntax.facts_used(expression))

"""The values that each fact can have, and the conditions that test for one it cannot.

Cedar checks only a literal's type. A forbid that tests for a measurement in upper case is valid,
and never applies. Nothing here takes part in loading or deciding, so a stored policy is unaffected.
"""

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from strongroom_attestation.dcap.tcb import TcbStatus
from strongroom_attestation.policy import exceptions, rules, syntax
from strongroom_attestation.policy.request import AUTHOR, CALL_COUNTS, NO_AGENT, RUN_COUNTS, Action
from strongroom_attestation.policy.syntax import Node
from strongroom_proto.errors import quoted
from strongroom_proto.limits import is_name


class Mistake(NamedTuple):
    problem: str  # part of a sentence
    remedy: str


@dataclass(frozen=True)
class Domain:
    """The strings that a fact can be, or that a set of strings can hold."""

    remedy: str
    values: Sequence[str] = ()
    # Whether another value can match a pattern, given as the text between its wildcards.
    has_another: Callable[[Sequence[str]], bool] = lambda _: False

    def can_match(self, pieces: Sequence[str]) -> bool:
        return any(_is_like(value, pieces) for value in self.values) or self.has_another(pieces)


_ADVISORY = re.compile(r"INTEL-SA-[0-9]{5}|(?!INTEL-SA-|CVE-)[A-Z]+(-[A-Z0-9]+){2,4}")
_FINDINGS: dict[str, Sequence[str]] = {
    Action.ACCEPT: (exceptions.DEBUG, *TcbStatus),
    Action.CONTINUE: rules.ALERTS,
    Action.APPROVE: (Action.RUN, Action.CALL, Action.RESULT),
    Action.INSPECT: ("", "diagnostics"),
    Action.FAILURE: ("", AUTHOR),
}
_IDS = {
    "Caller": "id-[0-9a-f]{20}",
    "Dataset": "ds-[0-9a-f]{20}",
    "Secret": "secret-[0-9a-f]{20}",
    "Agent": f"agent-[0-9a-f]{{20}}|{NO_AGENT}",
    "Destination": "dest-[0-9a-f]{20}",
}
_COUNTS = "version", "run_number", "tcb_evaluation_number", "result_bytes", "request_bytes"
_LARGEST = dict.fromkeys((*_COUNTS, *RUN_COUNTS, *CALL_COUNTS), 2**63 - 1)
_LARGEST |= {"product_id": 0xFFFF, "svn": 0xFFFF}
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_EQUALITIES = "==", "!=", "contains", "containsAny", "containsAll"
_COMPARISONS = frozenset({*_EQUALITIES, *_ORDERS, "like"})


def of_facts(
    built_in: Sequence[str],
    defined: Sequence[str],
    methods: Sequence[str],
    is_path: Callable[[str], bool],
) -> dict[str, Domain]:
    """The scanner's own kinds, those that policies define, and what the gateway lets through."""

    def has_a_path(pieces: Sequence[str]) -> bool:
        whole = [re.sub("%[0-9A-F]?$", "", piece) for piece in pieces[:-1]]  # no half of an escape
        return is_path("/" * (not pieces[0]) + "a".join([*whole, pieces[-1]]))

    kinds = list(dict.fromkeys([*built_in, *defined]))
    return {  # an upload has no enclave and no machine, so for "get" those facts can be empty
        "measurement": _hex(64, ""),
        "signer": _hex(64, ""),
        "machine": _hex(32, ""),
        "result_fits": _hex(64),
        "tcb_status": Domain(f"Use one of {', '.join(TcbStatus)}.", ["", *TcbStatus]),
        "advisories": Domain("Write it as Intel does, like INTEL-SA-00615.", (), _has_an_advisory),
        "method": Domain(f"Use one of {', '.join(methods)}.", ["", *methods]),
        "path": Domain(
            "A path starts with a slash, and has no query, '//', '.' or '..'. Percent-escape "
            "spaces and other alphabets, in upper case.",
            [""],
            has_a_path,
        ),
        "detected": Domain(f"Use one of {', '.join(kinds)}, or define it with @detect.", kinds),
        "output_name": Domain(
            "An output's name has up to 63 lower-case letters, digits, '.', '_' and '-'.",
            [""],
            _has_a_name,
        ),
        "result_detected": Domain(f"Results are scanned for {', '.join(built_in)}.", built_in),
    }


def mistakes(statement: Node, domains: Mapping[str, Domain]) -> list[Mistake]:
    actions = tuple(action for _, action in syntax.entities(statement["action"]))
    domains = {**domains, "finding": _findings(actions or tuple(Action))}
    found = [*_of_entities(statement), *_of_contradictions(statement), *_of_depth(statement)]
    for node in _comparisons(statement["conditions"]):
        found += [*_of_equalities(node, domains), *_of_patterns(node, domains), *_of_orders(node)]
    return list(dict.fromkeys(found))


def _of_entities(statement: Node) -> Iterator[Mistake]:
    for kind, identifier in syntax.entities(statement):
        problem = f"{kind}::{quoted(identifier)} would never match"
        if kind in _IDS and not re.fullmatch(_IDS[kind], identifier):
            yield Mistake(
                f"{problem}: policies use whole ids, not names",
                "`identity list`, `dataset show`, `agent show` and `destination show` print the "
                "ids.",
            )
        elif kind == "Task" and identifier != "alone":
            yield Mistake(problem, 'The only Task is Task::"alone".')


def _of_contradictions(statement: Node) -> Iterator[Mistake]:
    required: dict[str, Any] = {}
    for condition in syntax.conditions(statement):
        for one, other in _sides(condition, ["=="]):
            fact, value = syntax.fact_named(one), other.get("Value")
            if fact and value is not None and required.setdefault(fact, value) != value:
                yield Mistake(
                    f"context.{fact} can never have two values at once",
                    f"To accept either value, write [FIRST, SECOND].contains(context.{fact}).",
                )


def _of_depth(statement: Node) -> Iterator[Mistake]:
    bodies = [clause["body"] for clause in statement["conditions"]]
    if any(map(syntax.is_too_deep, [*bodies, *syntax.conditions(statement)])):
        yield Mistake(
            "a chain of arithmetic or of nested `if`s is too long to evaluate",
            "Keep it to 50 steps, or use several statements.",
        )


def _of_equalities(node: Node, domains: Mapping[str, Domain]) -> Iterator[Mistake]:
    for one, other in _sides(node, _EQUALITIES):
        facts = [fact for leaf in _leaves(one) if (fact := syntax.fact_named(leaf))]
        for value in (leaf["Value"] for leaf in _leaves(other) if "Value" in leaf):
            found = [_of_value(fact, value, domains) for fact in facts]
            if found and found[0] and all(found):
                yield found[0]


def _of_value(fact: str, value: object, domains: Mapping[str, Domain]) -> Mistake | None:
    if fact in domains and isinstance(value, str) and not domains[fact].can_match([value]):
        return Mistake(f"context.{fact} never has the value {quoted(value)}", domains[fact].remedy)
    if fact in _LARGEST and isinstance(value, int) and not 0 <= value <= _LARGEST[fact]:
        return Mistake(f"context.{fact} never has the value {value}", _range_of(fact))
    return None


def _of_patterns(node: Node, domains: Mapping[str, Domain]) -> Iterator[Mistake]:
    if not isinstance(like := node.get("like"), dict) or "pattern" not in like:
        return
    pieces = [""]
    for part in like["pattern"]:
        if part == "Wildcard":
            pieces.append("")
        else:
            pieces[-1] += part["Literal"]
    fact = syntax.fact_named(like["left"])
    if fact and fact in domains and not domains[fact].can_match(pieces):
        problem = f"context.{fact} is never like {quoted('*'.join(pieces))}"
        yield Mistake(problem, domains[fact].remedy)


def _of_orders(node: Node) -> Iterator[Mistake]:
    for sign, compare in _ORDERS.items():
        for one, other in _sides(node, [sign]):
            fact, value = syntax.fact_named(one), other.get("Value")
            if fact in _LARGEST and isinstance(value, int):
                order = 1 if one is node[sign]["left"] else -1
                if not any(compare(*(end, value)[::order]) for end in (0, _LARGEST[fact])):
                    yield Mistake(f"{syntax.render(node)} never holds", _range_of(fact))


def _range_of(fact: str) -> str:
    return (
        "Its value is from 0 to 65535." if _LARGEST[fact] == 0xFFFF else "Its value is 0 or more."
    )


@lru_cache(64)
def _findings(actions: tuple[str, ...]) -> Domain:
    """Those of a statement for these actions."""
    values = list(dict.fromkeys(value for name in actions for value in _FINDINGS.get(name, [""])))
    listed = f"For this statement's actions it is one of {', '.join(map(syntax.string, values))}"
    if Action.ACCEPT in actions:
        return Domain(f"{listed}, or an advisory like INTEL-SA-00615.", values, _has_an_advisory)
    return Domain(f"{listed}.", values)


def _hex(digits: int, *values: str) -> Domain:
    def has_another(pieces: Sequence[str]) -> bool:
        least = digits if len(pieces) == 1 else 0
        return bool(re.fullmatch(f"[0-9a-f]{{{least},{digits}}}", "".join(pieces)))

    return Domain(f"Write all {digits} hexadecimal digits, in lower case.", values, has_another)


def _has_an_advisory(pieces: Sequence[str]) -> bool:
    form = _ADVISORY if len(pieces) == 1 else re.compile("[A-Z0-9-]*")
    return bool(form.fullmatch("".join(pieces)))


def _has_a_name(pieces: Sequence[str]) -> bool:
    return is_name("a" * (not pieces[0]) + "".join(pieces))


def _is_like(value: str, pieces: Sequence[str]) -> bool:
    """Each piece is taken at its first place, so that no pattern takes long."""
    if len(pieces) == 1:
        return value == pieces[0]
    first, *middle, last = map(re.escape, pieces)
    pattern = first + "".join(f"(?>.*?{piece})" for piece in middle if piece) + f".*{last}"
    return len("".join(pieces)) <= len(value) and bool(re.fullmatch(pattern, value))


def _sides(node: Node, operators: Iterable[str]) -> Iterator[tuple[Node, Node]]:
    """The two operands, each way round, if the node is one of these operators."""
    for name in operators:
        if isinstance(both := node.get(name), dict) and both.keys() == {"left", "right"}:
            yield both["left"], both["right"]
            yield both["right"], both["left"]


def _leaves(expression: Node) -> list[Node]:
    """What an operand can stand for: a set's members, or either branch of an `if`."""
    if choice := expression.get("if-then-else"):
        return _leaves(choice["then"]) + _leaves(choice["else"])
    if "Set" in expression:
        return [leaf for member in expression["Set"] for leaf in _leaves(member)]
    return [expression]


def _comparisons(tree: object) -> Iterator[Node]:
    waiting = [tree]
    while waiting:
        if isinstance(node := waiting.pop(), dict):
            if not _COMPARISONS.isdisjoint(node):
                yield node
            waiting += reversed(node.values())
        elif isinstance(node, list):
            waiting += reversed(node)

"""Statements in Cedar's JSON form, and the conditions that they are made of."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import cedarpy

Node = dict[str, Any]

ANY = {"op": "All"}  # a scope that covers everything
TOO_LONG = "a condition that is too long to evaluate"

_DEEPEST = 120  # for a condition. Cedar reads JSON to a depth of 128, and a statement takes some
_IF, _LONGEST_CHAIN = "if-then-else", 50  # of `else if`, that is left as it was written
_FAILING = {".": {"left": {"Record": {}}, "attr": TOO_LONG}}  # Cedar's error quotes the name
_CONTEXT = {"Var": "context"}
_NEEDLESS_BRACKETS = re.compile(r'(?<!\w)\((context\.\w+|datetime\("[^"]*"\))\)')


def parse(text: str) -> list[Node]:
    parsed = json.loads(cedarpy.policies_to_json_str(text))
    if parsed["templates"]:
        raise ValueError("a template (?principal or ?resource) would never apply")
    if _takes_the_context_whole(parsed):  # it could then test a fact that `facts_used` cannot see
        raise ValueError("the context can be used only as context.NAME")
    return [parsed["staticPolicies"][f"policy{n}"] for n in range(len(parsed["staticPolicies"]))]


def compile_all(statements: dict[str, Node]) -> cedarpy.PolicySet:
    """A condition that is too deep gives an error, and so a denial, wherever Cedar reaches it."""
    try:
        return cedarpy.PolicySet.from_json_str(_as_json(_balanced(statements)))
    except ValueError:  # an earlier release may have stored one
        readable = {
            name: with_conditions(
                statement,
                [_FAILING if is_too_deep(test) else test for test in conditions(statement)],
            )
            for name, statement in statements.items()
        }
        return cedarpy.PolicySet.from_json_str(_as_json(_balanced(readable)))


def conditions(statement: Node) -> list[Node]:
    """Expressions that must all hold for the statement to apply."""
    found: list[Node] = []
    for clause in statement["conditions"]:
        body = clause["body"]
        found += _operands(body) if clause["kind"] == "when" else [{"!": {"arg": body}}]
    return found


def with_conditions(statement: Node, expressions: list[Node]) -> Node:
    return statement | {"conditions": [{"kind": "when", "body": body} for body in expressions]}


def fact_named(expression: Node) -> str | None:
    """NAME, if the expression is `context.NAME`."""
    access = expression.get(".")
    if isinstance(access, dict) and access.get("left") == _CONTEXT:
        return str(access["attr"])
    return None


def facts_used(node: object) -> Iterator[str]:
    if isinstance(node, dict) and (name := fact_named(node)):
        yield name
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from facts_used(child)


def limits_on_tags(node: object) -> Iterator[int | None]:
    """N for each `context.NAME.getTag("TAG") <= N`, and None for any other use of a tag's value."""
    match node:
        case {
            "<=": {
                "left": {"getTag": {"left": left, "right": {"Value": str()}}},
                "right": {"Value": int(most)},
            }
        } if fact_named(left):
            yield most
        case {"getTag": _}:
            yield None
        case dict() | list():
            for child in node.values() if isinstance(node, dict) else node:
                yield from limits_on_tags(child)


def pinned(statement: Node, fact: str) -> str:
    """The one value that the statement requires of that fact, if there is one."""
    for condition in conditions(statement):
        if (equal := condition.get("==")) and fact_named(equal["left"]) == fact:
            value = equal["right"].get("Value", "")
            return str(value["__entity"]["id"] if isinstance(value, dict) else value)
    return ""


def caller_of(statement: Node) -> str:
    """The one caller whose runs the statement is about, if there is one."""
    principal = statement["principal"].get("entity", {})
    return pinned(statement, "caller") or str(principal.get("id", ""))


def actions_of(statement: Node) -> set[str]:
    """Those that it names. Empty, if it is for any action."""
    return {action for _, action in entities(statement["action"])}


def entities(node: object) -> Iterator[tuple[str, str]]:
    """The type and id of each entity that is named."""
    if isinstance(node, dict) and node.keys() == {"type", "id"} and isinstance(node["id"], str):
        yield node["type"], node["id"]
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from entities(child)


def is_too_deep(expression: Node) -> bool:
    """Whether Cedar, which parsed it as text, could fail to read it back as JSON."""
    return _depth(_balanced(expression)) > _DEEPEST


def render(expression: Node) -> str:
    if is_too_deep(expression):  # an earlier release may have stored it
        return TOO_LONG
    scope = {"effect": "permit", "principal": ANY, "action": ANY, "resource": ANY}
    statement = with_conditions(scope, [_balanced(expression)])
    text = cedarpy.policies_from_json_str(_as_json({"p": statement}))
    text = text[text.index("{") + 1 : text.rindex("}")].strip()
    return _NEEDLESS_BRACKETS.sub(r"\1", text)


def string(text: str) -> str:
    """A Cedar string that holds exactly this text."""
    plain = (
        letter if letter.isprintable() and letter not in '"\\' else f"\\u{{{ord(letter):x}}}"
        for letter in text
    )
    return f'"{"".join(plain)}"'


def strings(texts: Iterable[str]) -> str:
    return f"[{', '.join(map(string, texts))}]"


def append(policy: str, *lines: str) -> str:
    return f"{policy.rstrip()}\n\n".lstrip() + "\n".join(lines) + "\n"


def _as_json(statements: dict[str, Node]) -> str:
    return json.dumps({"templates": {}, "staticPolicies": statements, "templateLinks": []})


def _takes_the_context_whole(node: object) -> bool:
    if not isinstance(node, dict | list):
        return False
    if isinstance(node, dict) and isinstance(node.get("attr"), str) and node["left"] == _CONTEXT:
        return False
    children = node.values() if isinstance(node, dict) else node
    return node == _CONTEXT or any(map(_takes_the_context_whole, children))


def _operands(expression: Node, operator: str = "&&") -> list[Node]:
    if both := expression.get(operator):
        return [*_operands(both["left"], operator), *_operands(both["right"], operator)]
    return [expression]


def _balanced(node: Any) -> Any:
    """With each chain of &&, || or `else if` as a shallow tree. Cedar limits the depth of JSON."""
    if isinstance(node, list):
        return [*map(_balanced, node)]
    if not isinstance(node, dict) or "Value" in node:
        return node
    for operator in ("&&", "||"):
        if "left" in node.get(operator, ()):  # and not a record's field of that name
            return _joined([*map(_balanced, _operands(node, operator))], operator)
    branches = []
    while _IF in node and "if" in node[_IF]:
        branches.append((_balanced(node[_IF]["if"]), _balanced(node[_IF]["then"])))
        node = node[_IF]["else"]
    if branches:
        return _chosen(branches, _balanced(node))
    return {key: _balanced(child) for key, child in node.items()}


def _chosen(branches: list[tuple[Node, Node]], otherwise: Node) -> Node:
    """The value of the first branch whose test holds. No test after that one is evaluated.

    Halving repeats the early tests. With chains in those, the size would double at each level.
    """
    tests = [test for test, _ in branches]
    if (count := len(tests)) > _LONGEST_CHAIN and not _has_an_if(tests):
        early, late = branches[: count // 2], branches[count // 2 :]
        is_early = _joined(tests[: count // 2], "||")
        branches = [(is_early, _chosen(early[:-1], early[-1][1]))]
        otherwise = _chosen(late, otherwise)
    for test, value in reversed(branches):
        otherwise = {_IF: {"if": test, "then": value, "else": otherwise}}
    return otherwise


def _has_an_if(node: object) -> bool:
    if isinstance(node, dict):
        return _IF in node or _has_an_if([*node.values()])
    return isinstance(node, list) and any(map(_has_an_if, node))


def _depth(node: object) -> int:
    if not isinstance(node, dict | list):
        return 0
    return 1 + max(map(_depth, node.values() if isinstance(node, dict) else node), default=0)


def _joined(operands: list[Node], operator: str) -> Node:
    if not (half := len(operands) // 2):
        return operands[0]
    left, right = _joined(operands[:half], operator), _joined(operands[half:], operator)
    return {operator: {"left": left, "right": right}}

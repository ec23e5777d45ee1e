"""Hand-written statements, rules and exceptions in plain words.

They are made from the Cedar that is evaluated, never from its comments. A condition that has no
words here is shown as Cedar, so that none is left out.
"""

from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from typing import Any

from strongroom_attestation.policy import counters, exceptions, grants, rules, syntax
from strongroom_attestation.policy.evaluate import load
from strongroom_attestation.policy.question import OPERATOR
from strongroom_attestation.policy.request import CALL_COUNTS, RUN_COUNTS, counter_fact, resource_of
from strongroom_proto.text import format_size, parse_size

_Name = Callable[[str], str]

_ACTIONS = {
    "run": "run the agent on this data",
    "result": "receive its results",
    "diagnostics": "see its prints and tracebacks",
    "failure": "see which exception ended a run, and at which line of the agent",
    "inspect": "read other callers' runs",
    "transcript": "open the tasks and calls of runs",
    "call": "have the agent call outside",
    "approve": "see and answer requests for approval",
    "continue": "go on after an alert",
    "release": "have the data itself released to an enclave outside the jail",
    "accept": "use their other permits despite a known weakness",
    "derive": "keep what the agent writes",
    "write": "have the agent write new versions",
    "get": "download files in the clear",
    "delegate": "have the agent call other agents",
    "reveal": "learn the real values of the tokens in their own results",
}
SENSITIVE = {"diagnostics", "inspect", "transcript", "release", "accept", "get", "reveal"}
_OF_CODE = {"run", "result", "diagnostics", "failure", "call", "derive", "write", "delegate"}
_AWAITING = {"run": "a run", "call": "a call", "result": "a result"}
_COMPARISONS = {
    ("measurement", "=="): "the code is exactly {}",
    ("agent", "=="): "the agent is {}, in any version",
    ("caller", "=="): "the run is by {}",
    ("destination", "=="): "the call goes to {}",
    ("signer", "=="): "the code is signed by the key {}",
    ("product_id", "=="): "its product id is {}",
    ("svn", ">="): "its security version is at least {}",
    ("version", "=="): "the data is version {}",
    ("output_name", "=="): "the agent wrote it as its output '{}'",
    ("time", "<"): "it is before {}",
    ("run_number", "<="): "this caller has run this code at most {} times in all",
    ("result_bytes", "<="): "the result is at most {}",
    ("tcb_evaluation_number", ">="): "the machine was judged by Intel's evaluation {} or later",
    **{
        (fact, "<="): "there are at most {{}} {} per {}".format(
            *fact.replace("bytes", "of requests").split("_in_")
        )
        for fact in RUN_COUNTS + CALL_COUNTS
    },
}
_AMONG = {
    "destination": "the call goes to {}",
    "machine": "the machine is {}",
    "finding": "it is about {}",
    "principal": "they are {}",
}
_FLAGS = {
    "approved": "a person has approved it",
    "run_approved": "a person has approved the run",
    "derived": "it is on what was made from this data, and not on the data itself",
}
KINDS = {
    "card": "a card number",
    "iban": "an IBAN",
    "secret": "a secret",
    "email": "an email address",
    "ssn": "a US social security number",
    "unscanned": "anything that could not be scanned",
}
_COUNTED = {"bytes": "of calls", "reveals": "tokens revealed"}
# Conditions that `grant` and the operator's first policy have, letter for letter.
_SET_PHRASES = {
    grants.CALLER_OR_AUTHOR: "they are that caller, or an author of the agent",
    grants.ONLY_DIAGNOSTICS: "of others' runs, they read only prints and tracebacks",
    grants.BEFORE_OR_APPROVED: "a person has approved the run, or is being asked to",
    grants.RESULT_APPROVED: "a person approves each result first",
    '!(action == Action::"call")': "it is not an outside call",
}


@dataclass
class Statement:
    permits: bool
    who: str
    what: str
    conditions: list[tuple[str, bool]]  # each with whether it is in words, and not in Cedar
    notes: list[str]
    sensitive: bool  # it lets out more than results
    expired: bool
    versions: dict[str, str]  # the measurement of each agent's version, by the word that names it


@dataclass
class Rule:
    """The statements that share an id."""

    id: str
    statements: list[Statement] = field(default_factory=list)

    @property
    def may_lift_limits(self) -> bool:
        """Permits add up. An exception's gives nothing by itself."""
        live = (statement.permits and not statement.expired for statement in self.statements)
        return any(live) and not self.id.startswith(exceptions.ID_PREFIX)


def in_words(
    cedar: str, name: _Name, dataset_id: str, now: datetime, omitted: Container[int] = ()
) -> list[Rule]:
    """`omitted` has the positions of statements that are shown elsewhere."""
    policy, found = load(cedar), dict[str, Rule]()
    for position, (key, statement) in enumerate(policy.statements.items()):
        if position not in omitted:
            rule = found.setdefault(label := policy.label(key), Rule(label))
            rule.statements.append(_statement(statement, name, dataset_id, now))
    return [*found.values()]


def _statement(node: syntax.Node, name: _Name, dataset_id: str, now: datetime) -> Statement:
    permits, notes = node["effect"] == "permit", node.get("annotations", {})
    actions = [action for _, action in syntax.entities(node["action"])]
    what = _listed([_ACTIONS[action] for action in actions], "and" if permits else "or")
    if node["action"]["op"] == "All":
        what = "run any agent, read any run's result, prints and transcript, and answer approvals"
        what = what if permits else "do anything"
    principals = [name(identity_id) for _, identity_id in syntax.entities(node["principal"])]
    who, conditions, expired, versions = _listed(principals, "or"), [], False, {}
    for condition in syntax.conditions(node):
        fact, _, value = _compared(condition)
        if fact == "measurement" and isinstance(value, str) and name(value) != value:
            versions[name(value)] = value
        if not who and (among := _among(condition, name)) and among[0] == "principal":
            who = among[1]
            continue
        if not who and actions == ["failure"] and [condition] == _parsed(grants.CALLER_OR_AUTHOR):
            who = "The run's caller and the agent's authors"
            continue
        match _compared(condition):
            case "measurement", "==", "" if actions == ["get"]:
                conditions.append(("it was uploaded, and no agent wrote it", True))
                continue
            case "measurement", "==", str(code) if (
                code and "the agent" in what and {*actions} <= _OF_CODE
            ):
                what = what.replace("the agent", f"exactly {name(code)}", 1).replace(
                    "the agent", "it"
                )
                continue
            case "time", "<", datetime() as end:
                expired |= end <= now
        if _is_needed_by_a_count(condition, node):
            continue
        words = _condition(condition, name) or _of_a_grant(condition, notes)
        conditions.append((words or syntax.render(condition), bool(words)))
    said = [f"The reason given: {notes['reason']}"] if notes.get("reason") else []
    if "redact" in notes:
        said.append(f"It first takes {_kind(notes['detect'])} out, and the call is decided again.")
    if permits and "diagnostics" in actions and any("result" in text for text, _ in conditions):
        said.append("What limits the result does not limit prints and tracebacks.")
    said += [f"The pattern: {notes['pattern']}"] if notes.get("pattern") else []
    own_kind = resource_of(dataset_id)[0]
    others = [
        resource for _, resource in syntax.entities(node["resource"]) if resource != dataset_id
    ]
    if dataset_id == OPERATOR:
        said.append(_subject(node["resource"], name))
    elif others or node["resource"].get("entity_type", own_kind) != own_kind:
        said.append("It is about something other than this dataset, so it has no effect.")
    sensitive = permits and (node["action"]["op"] == "All" or not SENSITIVE.isdisjoint(actions))
    what = what or "do nothing"
    return Statement(permits, who, what, conditions, said, sensitive, expired, versions)


def _condition(node: syntax.Node, name: _Name) -> str:
    fact, operator, value = _compared(node)
    if value not in (None, "") and (words := _COMPARISONS.get((fact, operator))):
        if isinstance(value, datetime):
            return words.format(f"{value:%Y-%m-%d %H:%M:%S %Z}")
        if fact == "output_name":  # which is no id, even if it looks like one
            return words.format(value)
        return words.format(_size(value) if "bytes" in fact else name(str(value)))
    if among := _among(node, name):
        return _AMONG[among[0]].format(among[1])
    if found := _detected(node):
        return f"the request holds {found}"
    if found := _detected(node.get("!", {}).get("arg", {})):
        return f"the request does not hold {found}"
    if found := _detected(node.get("!", {}).get("arg", {}), "result_detected"):
        return f"the result does not hold {found}"
    return _FLAGS.get(syntax.fact_named(node) or "", "")


def _of_a_grant(node: syntax.Node, notes: dict[str, str]) -> str:
    if count := _count(node):
        (what, period), most = counters.budget_of(count[0]).split("_in_"), count[1]
        amount = _size(most) if what == "bytes" else f"{most:,}"
        per = "in all" if period == "total" else f"per {period}"
        return f"there are at most {amount} {_COUNTED.get(what, what)} {per}"
    phrases = {**_SET_PHRASES}
    if schema := notes.get(rules.RESULT_SCHEMA):
        phrases[grants.result_fits(schema)] = f"the result fits this JSON Schema: {schema}"
    return next((words for cedar, words in phrases.items() if _parsed(cedar) == [node]), "")


def _count(node: syntax.Node) -> tuple[str, int] | None:
    """The tag and the limit, if it is a limit on one of a permit's own counters."""
    match node:
        case {
            "<=": {
                "left": {"getTag": {"left": counts, "right": {"Value": str(tag)}}},
                "right": {"Value": int(most)},
            }
        } if counters.budget_of(tag) in counters.BUDGETS and syntax.fact_named(
            counts
        ) == counter_fact(tag):
            return tag, most
    return None


def _is_needed_by_a_count(node: syntax.Node, statement: syntax.Node) -> bool:
    """Cedar wants `hasTag` before `getTag`, and it says nothing more."""
    counts = filter(None, map(_count, syntax.conditions(statement)))
    return "hasTag" in node and any(node in _parsed(counters.condition(*count)) for count in counts)


@lru_cache(256)
def _parsed(condition: str) -> list[syntax.Node]:
    (statement,) = syntax.parse(f"permit (principal, action, resource) when {{ {condition} }};")
    return syntax.conditions(statement)


def _subject(resource: syntax.Node, name: _Name) -> str:
    """What a statement of the operator's is about."""
    named = [
        "a task alone" if kind == "Task" else name(key) for kind, key in syntax.entities(resource)
    ]
    every = f"every {kind.lower()}" if (kind := resource.get("entity_type")) else "everything"
    return f"It is about {_listed(named, 'and') or every}."


def _size(size: int) -> str:
    """Never rounded."""
    is_round = 1024 <= size < 1 << 50 and parse_size(format_size(size)) == size
    return format_size(size) if is_round else f"{size:,} bytes"


def _kind(name: str) -> str:
    return KINDS.get(name, f"a match for '{name}'")


def _compared(node: syntax.Node) -> tuple[str, str, Any]:
    ((operator, sides),) = node.items()
    if operator not in ("==", "<", "<=", ">="):
        return "", "", None
    return syntax.fact_named(sides["left"]) or "", operator, _value(sides["right"])


def _among(node: syntax.Node, name: _Name) -> tuple[str, str] | None:
    match node:
        case {"contains": {"left": {"Set": members}, "right": subject}}:
            fact, values = syntax.fact_named(subject) or subject.get("Var"), [*map(_value, members)]
            if fact in _AMONG and values and all(isinstance(value, str) for value in values):
                return fact, _listed(
                    [_AWAITING.get(value) or name(value) for value in values], "or"
                )
    return None


def _detected(node: syntax.Node, fact: str = "detected") -> str:
    match node:
        case {"contains": {"left": left, "right": one}}:
            kinds = [_value(one)]
        case {"containsAny": {"left": left, "right": {"Set": members}}}:
            kinds = [*map(_value, members)]
        case _:
            return ""
    if syntax.fact_named(left) != fact or not all(kinds):
        return ""
    return _listed([*map(_kind, kinds)], "or")


def _value(node: syntax.Node) -> Any:
    """None unless it is a literal. An entity is its id."""
    match node:
        case {"datetime": [{"Value": str(text)}]}:
            with suppress(ValueError):  # Cedar has a year 0
                return datetime.fromisoformat(text if "T" in text else f"{text}T00:00Z")
        case {"Value": {"__entity": {"id": str(key)}}}:
            return key
    return node.get("Value")


def _listed(items: list[str], last: str) -> str:
    return f"{', '.join(items[:-1])} {last} {items[-1]}" if items[1:] else "".join(items)

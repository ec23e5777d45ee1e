"""Deciding. The default is to deny, Cedar always has its schema, and any error is a denial."""

import hashlib
import threading
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, lru_cache
from importlib import resources
from itertools import product
from typing import Any, NamedTuple, cast

import cachetools
import cedarpy

from strongroom_attestation.policy import syntax
from strongroom_attestation.policy.request import (
    LATER_FACTS,
    Action,
    MachineFacts,
    Request,
    resource_of,
)
from strongroom_attestation.policy.text import statements
from strongroom_proto.errors import Code, StrongroomError
from strongroom_wire.statement import canonical

SCHEMA_TEXT = resources.files(__package__).joinpath("schema.cedarschema").read_text()

_REMEMBERED = 128  # answers, for each part of a policy
# A parsed policy takes some 50 times the memory of its text, so the cache is bounded by the text.
_CACHED_TEXT, _LEAST_SIZE, _LEAST_PIECE = 8 << 20, 2 << 10, 256
_schema = lru_cache(4)(cedarpy.Schema.from_str)
MACHINE_FACTS = frozenset(field.name for field in fields(MachineFacts))
_NAMED = {
    *(Action.RELEASE, Action.CALL, Action.ACCEPT, Action.FAILURE),
    *(Action.DERIVE, Action.WRITE, Action.GET, Action.DELEGATE, Action.REVEAL),
}


@dataclass(frozen=True)
class Answer:
    permitted: bool
    deciding: list[str]  # ids of the permits that applied, or else of the forbids
    errors: list[str]


@dataclass(frozen=True)
class Policy:
    """Text that `load` has validated."""

    text: str
    schema: str
    statements: dict[str, syntax.Node]
    derived: dict[object, Any] = field(default_factory=dict)  # what has been worked out from it
    # Each with the set that gave it, which must stay alive for as long as its `id` is in a key.
    _answers: dict[object, tuple[Answer, cedarpy.PolicySet]] = field(default_factory=dict)

    def decide(self, request: Request) -> Answer:
        """Without a machine, this only says whether some machine might be permitted."""
        if request.action == Action.FAILURE and (refusal := self._refusal_of_tracebacks(request)):
            return refusal
        return self._joined(part._decide(request) for part in self._in_scope(request))

    def _decide(self, request: Request) -> Answer:
        if _must_be_named(request):
            return self.ask_once(self._explicit, request)
        return self.ask_once(self._compiled if request.machine else self._hopeful, request)

    def _in_scope(self, request: Request) -> "list[Policy]":
        """Its parts, without those that are for some other principal, action or resource.

        Cedar would pass over those, but every caller would then pay for every other's grants.
        """
        _, resource = resource_of(request.dataset)
        scopes = product((request.principal, ""), (request.action, ""), (resource, ""))
        return [self._parts[scope] for scope in scopes if scope in self._parts]

    def _joined(self, of_parts: Iterable[Answer]) -> Answer:
        """What Cedar says of the parts together: a forbid in any overrides the permits of all."""
        answers = list(of_parts)
        deciding = [name for answer in answers for name in answer.deciding]
        errors = [error for answer in answers for error in answer.errors]
        forbids = [name for name in deciding if self.statements[name]["effect"] == "forbid"]
        return Answer(bool(deciding) and not forbids and not errors, forbids or deciding, errors)

    def ask_once(self, policies: cedarpy.PolicySet, request: Request) -> Answer:
        """Cedar is a pure function, and requests often differ in nothing that a policy tests.

        `policies` must be made of this policy's conditions.
        """
        if request.call and request.call.tool:
            return self.ask(policies, request)
        facts = [*map(request.context.get, self._facts), self._as_tested(request.counters)]
        tested = hashlib.sha256(ascii(facts).encode()).digest()
        key = id(policies), request.principal, request.action, request.dataset, tested
        if not (known := self._answers.get(key)):
            if len(self._answers) >= _REMEMBERED:
                self._answers.clear()
            known = self._answers[key] = self.ask(policies, request), policies
        return known[0]

    def _as_tested(self, counters: dict[str, int]) -> object:
        """Where counters are only held against limits, all counts between two limits are alike."""
        if (limits := self._counter_limits) is None:
            return counters
        return {tag: bisect_left(limits, count) for tag, count in counters.items()}

    def _refusal_of_tracebacks(self, request: Request) -> Answer | None:
        """A failure is part of a traceback, so a forbid of diagnostics covers it.

        A statement that names the action "failure" has said for itself what it wants. One that
        cannot be evaluated may have been a forbid, so that refuses too.
        """
        answer = self.decide(replace(request, action=Action.DIAGNOSTICS, finding=""))
        forbids = [
            name
            for name in answer.deciding
            if self.statements[name]["effect"] == "forbid"
            and ("Action", Action.FAILURE) not in syntax.entities(self.statements[name])
        ]
        return Answer(False, forbids, answer.errors) if forbids or answer.errors else None

    def ask(self, policies: cedarpy.PolicySet, request: Request) -> Answer:
        result = cedarpy.is_authorized(
            request.to_cedar(), policies, request.entities(), _schema(self.schema)
        )
        errors = result.diagnostics.errors
        return Answer(result.allowed and not errors, result.diagnostics.reasons, errors)

    def might_permit(self, request: Request, unknown: frozenset[str]) -> bool:
        parts = self._in_scope(request)
        return self._joined(part._without_facts(request, unknown) for part in parts).permitted

    def _without_facts(self, request: Request, unknown: frozenset[str]) -> Answer:
        named = _must_be_named(request)
        if (key := (unknown, named)) not in self.derived:
            kept = _without(self._naming_actions if named else self.statements, unknown)
            self.derived[key] = syntax.compile_all(kept)
        return self.ask_once(self.derived[key], request)

    def tests(self, facts: frozenset[str], request: Request) -> bool:
        """Whether a statement whose scope covers the request looks at any of these facts."""
        return any(part._tests(facts, request) for part in self._in_scope(request))

    def _tests(self, facts: frozenset[str], request: Request) -> bool:
        if facts not in self.derived:
            scopes = {
                name: syntax.with_conditions(statement, []) | {"effect": "permit"}
                for name, statement in self.statements.items()
                if not facts.isdisjoint(syntax.facts_used(statement))
            }
            self.derived[facts] = syntax.compile_all(scopes)
        return bool(self.ask_once(self.derived[facts], request).deciding)

    def measurements_permitted(self, caller: str, resource_type: str) -> set[str] | None:
        """All that its permits name for that caller's runs, or None if one fits any measurement."""
        named = self._permitted_measurements
        keys = product((caller, ""), (resource_type, ""))
        found = set[str]().union(*(named.get(key, ()) for key in keys))
        return None if "" in found else found

    def label(self, name: str) -> str:
        """A statement's @id, or else its place."""
        number = int(name.removeprefix("policy")) + 1
        return self.statements[name].get("annotations", {}).get("id") or f"statement {number}"

    @cached_property
    def annotations(self) -> dict[str, dict[str, str]]:
        return {
            name: statement.get("annotations", {}) for name, statement in self.statements.items()
        }

    @cached_property
    def destinations(self) -> set[str]:
        """The ids of all that it names."""
        return {name for kind, name in syntax.entities(self.statements) if kind == "Destination"}

    @cached_property
    def undeclared(self) -> frozenset[str]:
        return frozenset(fact for fact in LATER_FACTS if f"{fact}:" not in self.schema)

    @cached_property
    def tests_results(self) -> bool:
        """Whether results must be scanned for it."""
        return "result_detected" in self._facts

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    def relevant(self, request: Request) -> dict[str, syntax.Node]:
        if _must_be_named(request):
            return self._naming_actions
        return self.statements if request.machine else self._without_machine

    @cached_property
    def for_any_version(self) -> "Policy":
        """Permits only what it would permit of every version."""
        kept = _without(self.statements, frozenset({"version"}), assumed="forbid")
        return Policy(self.text, self.schema, kept)

    @cached_property
    def pieces(self) -> list[str]:
        """The text of each statement with the comments before it, and then the rest."""
        return statements(self.text)

    @cached_property
    def contents(self) -> dict[str, bytes]:
        """Each statement, in a form that its place and its layout do not change."""
        return {name: canonical(statement) for name, statement in self.statements.items()}

    @cached_property
    def _parts(self) -> "dict[tuple[str, ...], Policy]":
        """Its statements, by the ids of a principal, an action and a resource. "" is for any."""
        found: dict[tuple[str, ...], dict[str, syntax.Node]] = {}
        for name, statement in self.statements.items():
            principal, resource = (
                scope["entity"]["id"] if scope["op"] == "==" else ""
                for scope in (statement["principal"], statement["resource"])
            )
            actions = syntax.actions_of(statement)
            for action in actions if actions and actions <= {*Action} else [""]:
                found.setdefault((principal, action, resource), {})[name] = statement
        return {scope: Policy(self.text, self.schema, own) for scope, own in found.items()}

    @cached_property
    def _compiled(self) -> cedarpy.PolicySet:
        return syntax.compile_all(self.statements)

    @cached_property
    def _facts(self) -> set[str]:
        return set(syntax.facts_used(self.statements))

    @cached_property
    def _counter_limits(self) -> list[int] | None:
        limits = {*syntax.limits_on_tags(self.statements)}
        return None if None in limits else sorted(cast(set[int], limits))

    @cached_property
    def _permitted_measurements(self) -> dict[tuple[str, str], set[str]]:
        """Of the permits to run, by caller and type of resource. "" stands for any of the three."""
        found: dict[tuple[str, str], set[str]] = {}
        for statement in self.statements.values():
            actions = syntax.actions_of(statement)
            if statement["effect"] == "permit" and (Action.RUN in actions or not actions):
                key = syntax.caller_of(statement), statement["resource"].get("entity_type", "")
                found.setdefault(key, set()).add(syntax.pinned(statement, "measurement"))
        return found

    @cached_property
    def _naming_actions(self) -> dict[str, syntax.Node]:
        return {
            name: statement
            for name, statement in self.statements.items()
            if statement["effect"] == "forbid" or statement["action"]["op"] != "All"
        }

    @cached_property
    def _explicit(self) -> cedarpy.PolicySet:
        return syntax.compile_all(self._naming_actions)

    @cached_property
    def _without_machine(self) -> dict[str, syntax.Node]:
        return _without(self.statements, MACHINE_FACTS)

    @cached_property
    def _hopeful(self) -> cedarpy.PolicySet:
        return syntax.compile_all(self._without_machine)


def _without(
    all_of: dict[str, syntax.Node], unknown: frozenset[str], assumed: str = "permit"
) -> dict[str, syntax.Node]:
    """Conditions on these facts hold in statements of the assumed effect, and fail in the rest."""
    kept = {}
    for name, statement in all_of.items():
        conditions = syntax.conditions(statement)
        others = [
            condition
            for condition in conditions
            if unknown.isdisjoint(syntax.facts_used(condition))
        ]
        if statement["effect"] == assumed or others == conditions:
            kept[name] = syntax.with_conditions(statement, others)
    return kept


def _must_be_named(request: Request) -> bool:
    """Whoever permits "any action" has not chosen to open the jail, or to accept a flaw."""
    return request.own_policy and request.action in _NAMED


_loaded: "cachetools.LRUCache[tuple[str, str], Policy]" = cachetools.LRUCache(
    _CACHED_TEXT, lambda policy: max(len(policy.text), _LEAST_SIZE)
)


def is_loaded(text: str) -> bool:
    return (text, SCHEMA_TEXT) in _loaded


@cachetools.cached(_loaded, lambda text, schema=SCHEMA_TEXT: (text, schema), threading.Lock())
def load(text: str, schema: str = SCHEMA_TEXT) -> Policy:
    """A receipt brings the schema of its day."""
    parsed, line = [], 1
    try:
        for piece in statements(text):
            parsed += _parse(piece, schema).statements
            line += piece.count("\n")
    except _NotValid as error:
        raise _invalid(
            f"in the statement at line {line + error.lines_before}, {error.problem}"
        ) from None
    except ValueError as error:
        raise _invalid(str(error)) from None
    return Policy(text, schema, {f"policy{n}": statement for n, statement in enumerate(parsed)})


class _Piece(NamedTuple):
    statements: list[syntax.Node]  # one, or none after the last
    size: int


class _NotValid(Exception):
    def __init__(self, lines_before: int, problem: str) -> None:
        self.lines_before, self.problem = lines_before, problem


@cachetools.cached(
    cachetools.LRUCache(_CACHED_TEXT, lambda parsed: parsed.size), lock=threading.Lock()
)
def _parse(piece: str, schema: str) -> _Piece:
    """One statement, so that a policy's next version costs only what is new in it.

    Cedar's messages give no position, and no other thread runs while it parses.
    """
    checked = cedarpy.validate_policies(piece, _schema(schema))
    if not checked.validation_passed:
        lines = [raw.strip() for raw in piece.split("\n")]
        first = next((n for n, text in enumerate(lines) if text and not text.startswith("//")), 0)
        problem = checked.errors[0].error if checked.errors else "Cedar refuses it"
        raise _NotValid(
            first, problem.removeprefix("for policy `policy0`, ").removeprefix("Policy ")
        )
    return _Piece(syntax.parse(piece), max(len(piece), _LEAST_PIECE))


def _invalid(problem: str) -> StrongroomError:
    hint = "`strongroom policy show --schema` lists what a policy can test."
    return StrongroomError(Code.INVALID_ARGUMENT, f"The policy is not valid: {problem}.", hint)

"""A grant's abilities and limits, read back from its Cedar, and which of them another would lift.

Permits add up, so a second grant with a looser limit voids the first one's.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from operator import ge, le
from typing import Any

from strongroom_attestation.policy import counters, grants, syntax
from strongroom_attestation.policy.request import (
    CALL_COUNTS,
    COUNTER_FACTS,
    REVEAL_COUNTS,
    RUN_COUNTS,
    TOTAL_REVEALS,
    TOTAL_RUNS,
    Action,
)

BUDGETS = counters.BUDGETS
OTHER = "condition: "  # begins the name of a limit that `grant` would not write
# Grants of these are each a kind of their own. All the rest are about the caller's runs.
_KINDS = (Action.INSPECT, Action.TRANSCRIPT, Action.GET, Action.RELEASE)
OF_CALLS = {*CALL_COUNTS, "detected", "call approval"}
# Every statement of a grant repeats these. After an edit by hand they may differ, and then the
# first statement, which permits the runs, says what is in force for them.
_OF_RUNS = {"time", "version", "derived", "machine", "svn", "tcb_evaluation_number", "run approval"}
_OF_RUNS |= {TOTAL_RUNS, *RUN_COUNTS}
OF_RESULTS = {"result_bytes", "result_detected", "result_schema", "result approval"}
_AT_MOST = {*BUDGETS, "run_number", "result_bytes"}
_AT_LEAST = {"svn", "tcb_evaluation_number"}
_FLAGS = {"derived": "derived", "run_approved": "run approval", "approved": "call approval"}
SCANNED = {"detected": "calls", "result_detected": "results"}
_SCANNED = [{fact} for fact in SCANNED]
# Whether the first value of a limit is as strict as the second. Other limits must be equal.
_AS_STRICT: dict[str, Callable[[Any, Any], bool]] = {
    **dict.fromkeys(("time", "result_bytes", "machine", "approvers", *BUDGETS), le),
    **dict.fromkeys(("svn", "tcb_evaluation_number", "detected", "result_detected"), ge),
}


@dataclass(frozen=True)
class Terms:
    """What one grant gives. An ability is an action, or for calls, a destination's id."""

    grant: grants.Grant
    abilities: frozenset[str]
    limits: Mapping[str, Any]  # mostly by the name of the fact
    counters: Mapping[str, str]  # for each budget, its tag, or the shared fact that it tests
    product: str  # its id, in a grant by signer
    left: Mapping[str, int] = field(default_factory=dict)  # of each budget, when that is known
    agent: str = ""  # the id of the agent whose code it covers

    @property
    def kind(self) -> Action:
        return next((kind for kind in _KINDS if kind in self.abilities), Action.RUN)

    @property
    def destinations(self) -> list[str]:
        return sorted(self.abilities - {*Action})

    def has_expired(self, now: datetime) -> bool:
        return "time" in self.limits and self.limits["time"] <= now

    @property
    def is_spent(self) -> bool:
        return self.left.get(TOTAL_RUNS, 1) <= 0

    def is_live(self, now: datetime) -> bool:
        return not self.has_expired(now) and not self.is_spent


def read(grant: grants.Grant, statements: Sequence[syntax.Node]) -> Terms:
    """`statements` are those of the whole policy."""
    abilities, limits, counted = set[str](), dict[str, Any](), dict[str, str]()
    first = statements[grant.positions[0]]
    product = syntax.pinned(first, "product_id")
    for statement in (statements[position] for position in grant.positions):
        actions = syntax.actions_of(statement) or {*Action}
        abilities |= actions - {Action.CALL, Action.APPROVE}
        for condition in syntax.conditions(statement):
            for tested, value in _limits_in(condition):
                if (name := _name(tested)) == "destination":
                    abilities |= value
                elif statement is first or name not in _OF_RUNS:
                    limits[name] = value
                    if name in BUDGETS:
                        counted[name] = tested
                elif limits.get(name) != value:
                    only = f"{syntax.render(condition)}, for {', '.join(sorted(actions))}"
                    limits[OTHER + only] = True
    return Terms(grant, frozenset(abilities), limits, counted, product)


def unlimited(terms: Terms, kinds: Sequence[str]) -> list[str]:
    """In words, what the grant does not limit. `kinds` are those that the scanner finds."""
    names, abilities = terms.limits.keys(), terms.abilities
    runs, calls = bool(abilities & {Action.RUN, Action.RELEASE}), bool(terms.destinations)
    gets_outputs = Action.GET in abilities and bool(terms.grant.measurement or terms.grant.signer)
    lacking = {
        "how long it lasts": "time" not in names,
        "the number of runs": runs and names.isdisjoint({TOTAL_RUNS, *RUN_COUNTS}),
        "the size of results": Action.RESULT in abilities and "result_bytes" not in names,
        "the number of calls": calls and not any(name.startswith("calls_in") for name in names),
        "the bytes of calls": calls and not any(name.startswith("bytes_in") for name in names),
        "the number of tokens revealed": Action.REVEAL in abilities
        and names.isdisjoint(REVEAL_COUNTS),
        "the size or contents of downloads": Action.GET in abilities,
        "whose run wrote the files, or when": gets_outputs,
        "which of the agent's outputs is downloaded": gets_outputs and "output_name" not in names,
    }
    for name, where in SCANNED.items():
        given = calls if where == "calls" else Action.RESULT in abilities
        passed = passed_by(terms, name, kinds)
        lacking[f"{kinds_in_words(passed)} in {where}"] = given and bool(passed)
    return [words for words, is_lacking in lacking.items() if is_lacking]


def kinds_in_words(kinds: Iterable[str]) -> str:
    """The scanner's kinds, by the names that `--pass` takes."""
    explained = {"unscanned": "unscanned (data that the scanner cannot read)"}
    return ", ".join(explained.get(kind, kind) for kind in kinds)


def passed_by(terms: Terms, scan: str, kinds: Sequence[str]) -> list[str]:
    return [kind for kind in kinds if kind not in terms.limits.get(scan, ())]


def names_in(conditions: Sequence[syntax.Node]) -> set[str]:
    """The limits that these conditions of a grant state."""
    return {_name(tested) for condition in conditions for tested, _ in _limits_in(condition)}


def overlap(first: Terms, second: Terms) -> bool:
    """Whether both are of one kind, and could apply to one caller's use of one version."""
    by_signer = first.grant.signer or second.grant.signer
    if by_signer and first.kind == Action.RELEASE:  # no record says who signed an outside enclave
        same_code = (first.grant.signer, first.product) == (second.grant.signer, second.product)
    elif by_signer:
        same_code = first.agent == second.agent
    else:
        same_code = first.grant.measurement == second.grant.measurement
    return same_code and same_use(first, second)


def same_use(first: Terms, second: Terms) -> bool:
    """As `overlap`, but whatever code they are for."""
    same_caller = first.grant.caller == second.grant.caller
    return same_caller and first.kind == second.kind and not are_apart(first, second)


def are_apart(first: Terms, second: Terms, by: Iterable[str] = ("version", "output_name")) -> bool:
    """Whether each is limited to a different version, or to a different output."""
    both = first.limits.keys() & second.limits.keys() & {*by}
    return any(first.limits[name] != second.limits[name] for name in both)


def lifted(new: Terms, old: Terms, now: datetime) -> list[str]:
    """The limits of `old` that `new` loosens, for some ability that both give.

    A grant that has expired or is spent can be renewed, with its other limits.
    """
    shared = new.abilities & old.abilities
    ignored = {"time"} if old.has_expired(now) else set()
    ignored |= set() if Action.RESULT in shared else OF_RESULTS
    ignored |= set() if shared - {*Action} else OF_CALLS
    ignored |= set() if Action.REVEAL in shared else {*REVEAL_COUNTS}
    ignored |= set() if new.grant.signer else {"svn"}
    ignored |= set() if "approvers" in new.limits else {"approvers"}

    def is_kept(name: str) -> bool:
        if name not in new.limits:
            return False
        is_live = old.is_live(now) and (name != TOTAL_REVEALS or old.left[name] > 0)
        if name in BUDGETS and is_live and new.counters[name] != old.counters[name]:
            return new.left[name] <= old.left[name] and _counts_the_same(new, old, name)
        bound = new.left[name] if name == TOTAL_RUNS else new.limits[name]
        kept = old.limits[name]
        return _AS_STRICT[name](bound, kept) if name in _AS_STRICT else bool(bound == kept)

    return [name for name in old.limits if shared and name not in ignored and not is_kept(name)]


def _counts_the_same(new: Terms, old: Terms, budget: str) -> bool:
    """Whether whatever spends the old grant's budget spends the new one's. If not, they add up."""
    of_calls = budget in CALL_COUNTS
    selecting = {"version", "derived", "machine", "svn", "tcb_evaluation_number", "run approval"}
    selecting |= {*BUDGETS} - {budget, *REVEAL_COUNTS} - (set() if of_calls else {*CALL_COUNTS})
    same = all(new.limits[name] == old.limits.get(name) for name in selecting & new.limits.keys())
    return same and (not of_calls or {*old.destinations} <= {*new.destinations})


def lifts(new: Terms, existing: Sequence[Terms], now: datetime) -> list[tuple[Terms, list[str]]]:
    """The grants whose limits are in force and would no longer be, each with those limits."""
    found: dict[str, tuple[Terms, list[str]]] = {}
    for ability in sorted(new.abilities):
        givers = [old for old in existing if ability in old.abilities]
        in_force = [old for old in givers if old.is_live(now)] or givers[-1:]
        loosened = [(old, lifted(new, old, now)) for old in in_force]
        if all(names for _, names in loosened):
            found |= {old.grant.id: (old, names) for old, names in loosened}
    return list(found.values())


def calls_outlast_runs(terms: Terms, statements: Sequence[syntax.Node]) -> bool:
    """Whether its permit for calls lacks a limit that it has on runs, as the first release's do."""
    of_runs = terms.limits.keys() & {TOTAL_RUNS, *RUN_COUNTS, "run approval"}
    return bool(of_runs) and any(
        {"run_counts", "run_approved"}.isdisjoint(syntax.facts_used(statements[position]))
        for position in terms.grant.positions
        if Action.CALL in syntax.actions_of(statements[position])
    )


def _name(tested: str) -> str:
    """Of the limit that tests that fact or counter."""
    if (budget := counters.budget_of(tested)) in BUDGETS:
        return budget
    return {"run_number": TOTAL_RUNS, "result_fits": "result_schema"}.get(tested, tested)


def _limits_in(condition: syntax.Node) -> Iterator[tuple[str, Any]]:
    """Nothing, for a condition that only says whose grant it is or repeats another."""
    facts = set(syntax.facts_used(condition))
    fact = min(facts, default="")
    match condition:
        case {"hasTag": _} if fact in COUNTER_FACTS.values():
            pass
        case {"==": _} if facts & {"measurement", "agent", "signer", "product_id", "caller"}:
            pass
        case {"||": _} | {"contains": _} if "finding" in facts:
            pass
        case {
            "<=": {"left": {"getTag": {"right": {"Value": tag}}}, "right": {"Value": int(most)}}
        } if fact in COUNTER_FACTS.values():
            yield tag, most
        case {"<=": {"left": {".": _}, "right": {"Value": int(most)}}} if fact in _AT_MOST:
            yield fact, most
        case {">=": {"left": {".": _}, "right": {"Value": int(least)}}} if fact in _AT_LEAST:
            yield fact, least
        case {"==": {"left": {".": _}, "right": {"Value": int(version)}}} if fact == "version":
            yield fact, version
        case {"==": {"left": {".": _}, "right": {"Value": str(name)}}} if fact == "output_name":
            yield fact, name
        case {"<": {"left": {".": _}, "right": {"datetime": [{"Value": str(time)}]}}} if (
            time.endswith("Z")
        ):
            yield "time", datetime.fromisoformat(time)
        case {".": _} if fact in _FLAGS:
            yield _FLAGS[fact], True
        case {"||": {"left": {"!=": action}, "right": {".": _}}} if facts == {"approved"}:
            yield f"{_literal(action['right'])} approval", True
        case {"||": {"left": {"!=": _}, "right": {"contains": test}}} if facts == {"result_fits"}:
            yield fact, _literal(test["right"])
        case {"!": {"arg": {"containsAny": {"right": {"Set": kinds}}}}} if facts in _SCANNED:
            yield fact, frozenset(map(_literal, kinds))
        case {"contains": {"left": {"Set": members}}} if fact in ("", "machine", "destination"):
            yield fact or "approvers", frozenset(map(_literal, members))
        case {"==": {"right": destination}} if facts == {"destination"}:
            yield fact, frozenset({_literal(destination)})
        case _:
            yield OTHER + syntax.render(condition), True


def _literal(expression: syntax.Node) -> str:
    value = expression.get("Value", expression)
    return str(value.get("__entity", {}).get("id", value) if isinstance(value, dict) else value)

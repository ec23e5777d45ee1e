"""A grant's terms in words, and as the options of `strongroom grant` that would write them."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace

from strongroom_attestation.policy.limits import (
    BUDGETS,
    OF_CALLS,
    OTHER,
    SCANNED,
    Terms,
    kinds_in_words,
    passed_by,
)
from strongroom_attestation.policy.request import (
    REVEAL_COUNTS,
    Action,
    cedar_time,
)
from strongroom_host.broker.core.catalog import destinations, identities
from strongroom_host.broker.core.transaction import Transaction
from strongroom_host.gateway.scanning import KINDS
from strongroom_proto.errors import quoted
from strongroom_proto.text import format_size

ABILITIES = {
    Action.RUN: "run the agent",
    Action.RESULT: "have its results",
    Action.DIAGNOSTICS: "read its prints and tracebacks",
    Action.FAILURE: "learn where it failed",
    Action.INSPECT: "do so for any caller's run",
    Action.TRANSCRIPT: "open transcripts",
    Action.RELEASE: "have the data released outside the jail",
    Action.DERIVE: "keep outputs",
    Action.WRITE: "write new versions",
    Action.GET: "download in the clear",
    Action.DELEGATE: "call other agents",
    Action.REVEAL: "reveal the tokens in its results",
}
FLAGS = {Action.DERIVE: "--outputs", Action.WRITE: "--write", Action.DELEGATE: "--delegate"}
_BUDGET_OPTIONS = {"runs": "--max-runs", "calls": "--max-calls", "bytes": "--max-bytes-out"}
_BUDGET_OPTIONS |= {"reveals": "--reveal"}


def permits(tx: Transaction, terms: Terms) -> list[str]:
    actions = [words for action, words in ABILITIES.items() if action in terms.abilities]
    names = sorted(destinations.name_of(tx, destination) for destination in terms.destinations)
    return actions + [f"call {name or 'a destination that was removed'}" for name in names]


def limit(tx: Transaction, terms: Terms, name: str) -> str:
    value = terms.limits[name]
    if name in BUDGETS:
        what, period = name.split("_in_")
        if terms.counters[name] == "run_number":
            return f"runs up to number {value:,}"
        amount = f"{value:,} {what.removesuffix('s' * (value == 1))}"
        amount = f"{format_size(value)} of calls" if what == "bytes" else amount
        if what == "reveals":
            amount = f"{value:,} token{'s' * (value != 1)} revealed"
        return f"at most {amount} " + ("in all" if period == "total" else f"per {period}")
    if name in SCANNED:
        return f"{SCANNED[name]} free of {kinds_in_words(kind for kind in KINDS if kind in value)}"
    match name:
        case "time":
            return f"until {cedar_time(value)}"
        case "result_bytes":
            return f"results of at most {format_size(value)}"
        case "result_schema":
            return "results that fit a JSON Schema"
        case "run approval" | "call approval" | "result approval":
            return f"each {name.split()[0]} approved by a person"
        case "approvers":
            names = sorted(identities.name_of(tx, approver) for approver in value)
            return f"approved only by {', '.join(names)}"
        case "version":
            return f"only version {value}"
        case "output_name":
            return f"only what the agent wrote as its output {quoted(value)}"
        case "derived":
            return "only what was made from the dataset"
        case "machine":
            return f"only on the machines {', '.join(sorted(value))}"
        case "svn":
            return f"an SVN of at least {value}"
        case "tcb_evaluation_number":
            return f"collateral of at least evaluation {value}"
    return f"only when {name.removeprefix(OTHER)}"


def listed(tx: Transaction, terms: Terms, names: Iterable[str]) -> str:
    return "; ".join(limit(tx, terms, name) for name in names)


def limit_with_what_is_left(tx: Transaction, terms: Terms, name: str) -> str:
    """Bytes are left out, since an agent chooses them and could signal through them."""
    counted = name in terms.left and not name.startswith("bytes") and not name.endswith("_in_run")
    return limit(tx, terms, name) + (f", {terms.left[name]:,} left" if counted else "")


def options(tx: Transaction, terms: Terms, instead: Mapping[str, str] = {}) -> list[str]:
    """For a grant with the same terms, but with `instead` as the values of some limits."""
    terms = without_removed_destinations(tx, terms)
    found = _ability_options(tx, terms) if terms.kind == Action.RUN else []
    for name, where in SCANNED.items():
        if terms.destinations if where == "calls" else Action.RESULT in terms.abilities:
            passed = (
                passed_by(terms, name, KINDS) if name in terms.limits or where == "calls" else []
            )
            passed += instead.get(name, "").split()
            found += [f"--pass {kind}:{where}" for kind in passed]
    left_out = {*SCANNED, *(() if Action.REVEAL in terms.abilities else REVEAL_COUNTS)}
    limited = (name for name in terms.limits if name not in left_out)
    return found + [_option(tx, terms, name, instead.get(name, "")) for name in limited]


def _ability_options(tx: Transaction, terms: Terms) -> list[str]:
    """The options for abilities other than running the agent."""
    names = sorted(
        destinations.for_a_command(tx, destination_id) for destination_id in terms.destinations
    )
    found = [f"--allow {name}" for name in names]
    found += [flag for action, flag in FLAGS.items() if action in terms.abilities]
    if Action.RUN in terms.abilities:
        found += ["--no-failures"] * (Action.FAILURE not in terms.abilities)
        found += ["--no-diagnostics"] * (Action.DIAGNOSTICS not in terms.abilities)
    else:
        found += ["--failures"] * (Action.FAILURE in terms.abilities)
    return found + ["--diagnostics"] * (Action.DIAGNOSTICS in terms.abilities)


def without_removed_destinations(tx: Transaction, terms: Terms) -> Terms:
    """No command can name a removed destination. If none is left, limits on calls go too."""
    removed = {
        destination_id
        for destination_id in terms.destinations
        if not destinations.name_of(tx, destination_id)
    }
    calls_remain = len(removed) < len(terms.destinations)
    kept = {
        name: value for name, value in terms.limits.items() if calls_remain or name not in OF_CALLS
    }
    if "call approval" in terms.limits and not any(name.endswith(" approval") for name in kept):
        kept.pop("approvers", None)  # or they could be shown whatever another policy holds back
    return replace(terms, abilities=terms.abilities - removed, limits=kept)


def can_be_written(terms: Terms) -> bool:
    """Whether `strongroom grant` could write these terms."""
    return not terms.grant.signer and not any(name.startswith(OTHER) for name in terms.limits)


def _option(tx: Transaction, terms: Terms, name: str, instead: str) -> str:
    value = terms.limits[name]
    if name in BUDGETS:
        what, period = name.split("_in_")
        value = max(1, terms.left[name]) if period == "total" else value
        per = "" if period in ("total", "run") else f"/{period}"
        return f"{_BUDGET_OPTIONS[what]} {instead or value}{per}"
    match name:
        case "time":
            return f"--expires {instead or ('WHEN' if value <= tx.now else cedar_time(value))}"
        case "result_bytes":
            return f"--max-result {instead or value}"
        case "result_schema":
            return "--result-schema FILE"
        case "approvers":
            live = (approver for approver in value if identities.is_live(tx, approver))
            names = sorted(identities.for_a_command(tx, approver) for approver in live)
            return f"--approver {','.join(names) or 'NAME'}"
        case "version":
            return f"--version {instead or value}"
        case "output_name":
            return f"--output-name {shlex.quote(value)}"
        case "derived":
            return "--derived"
        case "machine":
            return f"--machine {','.join(sorted(value))}"
        case "tcb_evaluation_number":
            return f"--min-evaluation {value}"
    return f"--require-approval {name.split()[0]}"

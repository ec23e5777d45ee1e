"""The `strongroom grant` that would permit what was refused, and keep every other limit."""

from dataclasses import replace

from strongroom_attestation.policy import limits
from strongroom_attestation.policy.explain import Refusal
from strongroom_attestation.policy.limits import Terms
from strongroom_attestation.policy.question import Verdict
from strongroom_attestation.policy.request import TOTAL_RUNS, Action, Request
from strongroom_host.broker.core.policy import grant_overlaps, grant_wording
from strongroom_host.broker.core.transaction import Transaction

_RENEWABLE = {"time", TOTAL_RUNS, "version"}  # a further grant for these lifts nothing
_FLAGS = grant_wording.FLAGS | {Action.FAILURE: "--failures", Action.TRANSCRIPT: "--transcripts"}
_FLAGS |= {Action.REVEAL: "--reveal N"}


def options(
    tx: Transaction, verdict: Verdict, refusal: Refusal, destination: str
) -> list[str] | None:
    """The options besides the dataset, the code and the caller. None if no grant would help."""
    request = verdict.request
    grantee = request.caller if request.action == Action.FAILURE else request.principal
    existing = grant_overlaps.terms_in(tx, verdict.scope, verdict.policy.text, grantee)
    if refusal.position is None:
        return _for_a_new_grant(tx, request, existing, destination)
    nearest = (terms for terms in existing if refusal.position in terms.grant.positions)
    if not (terms := next(nearest, None)) or not grant_wording.can_be_written(terms):
        return None
    failed = limits.names_in(refusal.failed)
    if failed - limits.OF_RESULTS:  # then no result would do, and its size is beside the point
        failed -= limits.OF_RESULTS
    instead = {name: _value_needed(verdict, terms, name) for name in failed}
    if not any(instead.values()) or request.action == Action.APPROVE:
        return None
    kind = [] if terms.kind == Action.RUN else _of_its_kind(request)
    more_runs = TOTAL_RUNS in failed and int(instead[TOTAL_RUNS]) > terms.limits[TOTAL_RUNS]
    return (
        kind
        + grant_wording.options(tx, terms, instead)
        + ["--replace"] * bool(failed - _RENEWABLE or more_runs)
    )


def _for_a_new_grant(
    tx: Transaction, request: Request, existing: list[Terms], destination: str
) -> list[str] | None:
    to_run = [
        terms
        for terms in existing
        if Action.RUN in terms.abilities and terms.agent == request.enclave.agent
    ]
    derived = ["--derived"] * request.derived
    if request.action in (Action.RUN, Action.RESULT) and to_run:
        # Another version of this agent is granted, and its limits are what the owner wants.
        if not grant_wording.can_be_written(latest := to_run[-1]):
            return None
        kept = {name: value for name, value in latest.limits.items() if name not in limits.OF_CALLS}
        runs_only = latest.abilities & {Action.RUN, Action.RESULT, Action.FAILURE}
        options = grant_wording.options(tx, replace(latest, abilities=runs_only, limits=kept))
        return [*dict.fromkeys(options + derived)]
    if request.action == Action.CALL:
        return [f"--allow {destination}", *derived]
    is_granted = any(terms.grant.measurement == request.enclave.measurement for terms in to_run)
    if request.action == Action.DIAGNOSTICS and is_granted and request.principal == request.caller:
        return ["--diagnostics", *derived]
    if request.action == Action.APPROVE or (
        request.action == Action.INSPECT and not request.finding
    ):
        return None
    only_this = [f"--output-name {request.output_name}"] * bool(request.output_name)
    return [*_of_its_kind(request), *only_this, *derived]


def _of_its_kind(request: Request) -> list[str]:
    if request.action == Action.GET:
        return ["--get outputs" if request.enclave.measurement else "--get uploads"]
    if request.action in (Action.INSPECT, Action.DIAGNOSTICS):
        return ["--tracebacks"]
    return [flag] if (flag := _FLAGS.get(request.action)) else []


def _value_needed(verdict: Verdict, terms: Terms, name: str) -> str:
    """Empty if no other value of the option would help. It reveals nothing about a result."""
    request = verdict.request
    if name == "detected" and request.call:
        return " ".join(kind for kind in request.call.detected if kind in terms.limits[name])
    if name in limits.BUDGETS and name != TOTAL_RUNS:
        return str(request.counts.get(terms.counters[name], ""))
    return {
        "time": "WHEN",
        TOTAL_RUNS: str(verdict.height + 1),  # a run above spends one for each run down to this
        "version": str(request.version or ""),
        "result_bytes": "SIZE",
        "result_detected": "KIND",
    }.get(name, "")

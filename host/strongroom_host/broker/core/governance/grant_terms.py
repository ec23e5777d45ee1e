"""Checks a grant's terms, and adds those for destinations, budgets, approvals and schemas."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace

from strongroom_attestation import schemas
from strongroom_attestation.policy.grants import Draft
from strongroom_attestation.policy.request import CALL_COUNTS, REVEAL_COUNTS, RUN_COUNTS, Action
from strongroom_host.broker.core.catalog import destinations, identities, secrets
from strongroom_host.broker.core.transaction import Transaction
from strongroom_host.gateway import scanning
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.limits import check_name
from strongroom_proto.v1 import policy_pb2 as pb
from strongroom_proto.v1.access_pb2 import ROLE_APPROVER

_APPROVED = (Action.RUN, Action.CALL, Action.RESULT)
_SCANNED = ("calls", "results")
_OF_TRACEBACKS = {
    *("tracebacks", "dataset", "agent", "caller", "expire_time"),
    *("version", "derived", "mrsigner", "min_svn", "replace"),
}
_OF_DOWNLOADS = {"get", "dataset", "caller", "expire_time", "version", "replace"}
_OF_OUTPUT_DOWNLOADS = {
    *_OF_DOWNLOADS,
    *("agent", "mrsigner", "min_svn", "derived", "machines", "min_evaluation_number"),
    "output_name",
}


def with_call_and_result_terms(
    tx: Transaction, request: pb.CreateGrantRequest, terms: Draft, *, by_owner: bool
) -> Draft:
    require_among(request.budgets, RUN_COUNTS + CALL_COUNTS + REVEAL_COUNTS, "budget")
    passed = {where: _passed(request, where) for where in _SCANNED}
    require_among(request.need_approval, _APPROVED, "thing to approve")
    if any(budget < 0 for budget in request.budgets.values()):
        raise invalid("A budget cannot be negative.")
    of_calls = {*request.budgets} & {*CALL_COUNTS} or "call" in request.need_approval
    if (of_calls or passes_only_into(request, "calls")) and not request.destinations:
        raise invalid("Those terms are for calls, and the grant permits none.", "Add --allow.")
    of_calls_or_results = request.destinations or request.result_schema or request.passed
    of_runs = of_calls_or_results or request.need_approval or request.approvers
    is_other_kind = request.transcripts or request.HasField("release")
    if (of_runs and is_other_kind) or (request.budgets and request.transcripts):
        raise invalid("Destinations, approvals and schemas are for a grant to run an agent.")
    if schema := request.result_schema:
        schemas.load(schema)
        schema = json.dumps(json.loads(schema), separators=(",", ":"))
    destination = destinations.resolve_for_grant if by_owner else destinations.resolve
    return replace(
        terms,
        budgets={**terms.budgets, **dict(sorted(request.budgets.items()))},
        destinations=tuple(
            dict.fromkeys(destination(tx, name).id for name in request.destinations)
        ),
        blocked=tuple(kind for kind in scanning.KINDS if kind not in passed["calls"]),
        blocked_in_results=tuple(
            kind
            for kind in scanning.KINDS
            if Action.RESULT in terms.actions and kind not in passed["results"]
        ),
        need_approval=tuple(action for action in _APPROVED if action in request.need_approval),
        approvers=_approvers(tx, request, terms.caller, by_owner),
        result_schema=schema,
    )


def require_coherent(request: pb.CreateGrantRequest) -> None:
    """Refuses any term that the grant would ignore."""
    given = {field.name for field, _ in request.ListFields()} - {"unless_granted", "preview_digest"}
    of_a_dataset = given & {"write", "derived", "get"} | ({"reveal"} if reveals(request) else set())
    if of_a_dataset and (not request.dataset or request.dataset.startswith(secrets.PREFIX)):
        raise invalid(f"--{min(of_a_dataset)} needs a dataset.")
    if request.write and (request.derived or "version" in given):
        raise invalid("--write is for the dataset itself, and for versions yet to come.")
    if given & {"outputs", "write", "delegate"} and given & {"release", "transcripts"}:
        raise invalid("--outputs, --write and --delegate are for a grant to run an agent.")
    if reveals(request) and given & {"release", "transcripts"}:
        raise invalid("--reveal is for a grant to run an agent.")
    if request.derived and "release" in given:
        raise invalid("What was made from a dataset is never released outside the jail.")
    if "failures" in given and given & {"release", "transcripts"}:
        raise invalid("--failures and --no-failures are for a grant to run an agent.")
    if request.tracebacks and given - _OF_TRACEBACKS:
        hint = "It takes --agent, --to, --expires, --version, --derived and --signer."
        raise invalid("A grant of --tracebacks gives no runs, and has no other terms.", hint)
    if request.output_name:
        check_name(request.output_name, "output")
        if request.get != "outputs":
            raise invalid("--output-name narrows a grant to download.", "Add --get outputs.")
    if request.get:
        require_among([request.get], ("outputs", "uploads"), "thing to get")
        if given - (_OF_OUTPUT_DOWNLOADS if request.get == "outputs" else _OF_DOWNLOADS):
            hint = (
                "It takes --to, --expires and --version. For outputs it also takes --agent, "
                "--signer, --output-name, --derived, --machine and --min-evaluation."
            )
            raise invalid("A grant of --get gives no runs, and has no other terms.", hint)


def reveals(request: pb.CreateGrantRequest) -> bool:
    """A grant permits reveals only by having a budget for them, so they are never unlimited."""
    return any(budget in request.budgets for budget in REVEAL_COUNTS)


def require_among(given: Iterable[str], known: Sequence[str], what: str) -> None:
    for name in given:
        if name not in known:
            raise invalid(f"{quoted(name)} is not a {what}.", f"Use {', '.join(known)}.")


def passes_only_into(request: pb.CreateGrantRequest, where: str) -> bool:
    return any(passed.endswith(f":{where}") for passed in request.passed)


def _passed(request: pb.CreateGrantRequest, where: str) -> set[str]:
    """Each is KIND, or KIND:calls or KIND:results."""
    parts = [passed.partition(":") for passed in request.passed]
    require_among((kind for kind, _, _ in parts), scanning.KINDS, "kind to pass")
    require_among((only for _, colon, only in parts if colon), _SCANNED, "place to pass a kind")
    return {kind for kind, _, only in parts if only in ("", where)}


def _approvers(
    tx: Transaction, request: pb.CreateGrantRequest, caller: str, by_owner: bool
) -> tuple[str, ...]:
    names = request.approvers or ([tx.actor.name] if request.need_approval else [])
    found = [
        (identities.resolve_for_grant if by_owner else identities.resolve)(tx, name)
        for name in dict.fromkeys(names)
    ]
    for identity in found:
        if identity.id == caller or ROLE_APPROVER not in identity.roles:
            why = (
                "nobody approves their own run" if identity.id == caller else "that needs the role"
            )
            hint = "Name someone else who has the approver role: --approver NAME."
            raise invalid(f"{identity.name} cannot be the approver: {why}.", hint)
    return tuple(approver.id for approver in found)


def invalid(message: str, hint: str = "") -> StrongroomError:
    return StrongroomError(Code.INVALID_ARGUMENT, message, hint)

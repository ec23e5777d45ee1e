"""Grants: the Cedar that `grant` writes, and finding it again.

A grant lives only as statements in its policy, which share an id. There is no second record that
could disagree.
"""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime

from strongroom_attestation.policy import counters, exceptions, rules, syntax
from strongroom_attestation.policy.evaluate import load
from strongroom_attestation.policy.request import (
    AUTHOR,
    CALL_COUNTS,
    REVEAL_COUNTS,
    RUN_COUNTS,
    TOTAL_REVEALS,
    TOTAL_RUNS,
    Action,
    cedar_time,
    resource_of,
)
from strongroom_attestation.policy.syntax import string, strings

ID_PREFIX = "grant-"
CALLER_OR_AUTHOR = f'(principal == context.caller || context.finding == "{AUTHOR}")'
ONLY_DIAGNOSTICS = '(action != Action::"inspect" || context.finding == "diagnostics")'
RESULT_APPROVED = '(action != Action::"result" || context.approved)'
DEFAULT_MAX_RESULT = 256 << 10

_APPROVED = "context.run_approved"
BEFORE_OR_APPROVED = f'(context.finding == "run" || {_APPROVED})'

FIRST_OPERATOR_POLICY = """\
// Owners decide who uses their datasets. Outside calls, and runs on a task alone, need more.
@id("owners-decide")
permit (principal, action, resource is Dataset) unless { action == Action::"call" };

@id("owners-decide-on-secrets")
permit (principal, action, resource is Secret);
"""


@dataclass(frozen=True)
class Signed:
    """Any version of one agent or product that this key signs, now or later."""

    agent: str | None
    signer: str
    product_id: int
    min_svn: int


@dataclass(frozen=True)
class Draft:
    """A grant that is about to be written."""

    caller: str
    dataset: str | None
    code: str | Signed  # a measurement, unless by signer
    actions: list[Action]
    expires: datetime | None = None
    max_result_bytes: int | None = None
    version: int | None = None
    machines: tuple[str, ...] = ()
    min_evaluation_number: int | None = None
    budgets: Mapping[str, int] = field(default_factory=dict)  # by the name of the fact
    destinations: tuple[str, ...] = ()
    blocked: tuple[str, ...] = ()  # what the scanner must not find in calls
    blocked_in_results: tuple[str, ...] = ()
    need_approval: tuple[Action, ...] = ()
    approvers: tuple[str, ...] = ()
    result_schema: str = ""
    derived: bool = False  # only on what was made from the dataset
    failures: bool = False  # the caller and the agent's authors learn where its runs failed
    agent: str = ""  # its id
    output_name: str = ""  # only downloads of what the agent wrote under this name


@dataclass(frozen=True)
class Grant:
    id: str
    caller: str
    measurement: str
    agent: str  # this and the next are set for a grant by signer
    signer: str
    text: str
    positions: tuple[int, ...]

    @property
    def holder(self) -> tuple[str, ...]:
        """The caller and the code that it is for."""
        return self.caller, self.measurement, self.agent, self.signer

    def may_share_runs(self, other: "Grant") -> bool:
        """Whether one run could fall under both. A grant by signer may cover any version."""
        versions = {self.measurement, other.measurement} - {""}
        return bool(self.caller) and self.caller == other.caller and len(versions) < 2


def add_grant(policy: str, grant_id: str, draft: Draft, comment: str) -> str:
    """Each statement repeats the terms of the run, so that none holds in another grant's runs."""
    policy = syntax.append(policy, f"// {' '.join(comment.split())}")
    head, caller = [f"@id({string(grant_id)})"], f"Caller::{string(draft.caller)}"
    resource, of_the_run = _resource(draft), _run_conditions(grant_id, draft)
    written = ""
    if actions := [action for action in draft.actions if action != Action.REVEAL]:
        schema = [f"@{rules.RESULT_SCHEMA}({string(draft.result_schema)})"]
        conditions = of_the_run + _result_conditions(draft)
        if Action.INSPECT in draft.actions:  # or another grant's `result` would open everyone's
            conditions.append(ONLY_DIAGNOSTICS)
        notes, principal = head + schema * bool(draft.result_schema), f"principal == {caller}"
        written = _permit(written, notes, principal, actions, resource, conditions)
    if Action.REVEAL in draft.actions:
        conditions, principal = (
            of_the_run + _reveal_budgets(grant_id, draft),
            f"principal == {caller}",
        )
        written = _permit(written, head, principal, [Action.REVEAL], resource, conditions)
    if draft.failures:
        readers = [f"context.caller == {caller}", CALLER_OR_AUTHOR, *of_the_run]
        written = _permit(written, head, "principal", [Action.FAILURE], resource, readers)
    if draft.destinations:
        written = add_calls(written, grant_id, draft)
    if draft.approvers:
        whose = [f"{_set('Caller', draft.approvers)}.contains(principal)"]
        whose += [f"context.caller == {caller}"]
        whose += [
            BEFORE_OR_APPROVED if condition == _APPROVED else condition for condition in of_the_run
        ]
        if draft.need_approval:  # or another policy could have more shown to them
            whose.append(f"{strings(draft.need_approval)}.contains(context.finding)")
        written = _permit(written, head, "principal", [Action.APPROVE], resource, whose)
    return policy + written


def add_calls(policy: str, grant_id: str, draft: Draft) -> str:
    """With no dataset this is the operator's permit, which also goes along with any owner's."""
    conditions = _run_conditions(grant_id, draft)
    conditions.append(f"{_set('Destination', draft.destinations)}.contains(context.destination)")
    if draft.blocked:
        conditions.append(f"!context.detected.containsAny({strings(draft.blocked)})")
    conditions += _budgets(grant_id, draft, of_calls=True)
    conditions += ["context.approved"] * (Action.CALL in draft.need_approval)
    head, principal = [f"@id({string(grant_id)})"], f"principal == Caller::{string(draft.caller)}"
    resource = _resource(draft) if draft.dataset else "resource"
    return _permit(policy, head, principal, [Action.CALL], resource, conditions)


def allow_destination(policy: str, grant_id: str, destination: str, name: str) -> str:
    head = [f"// Owners decide who calls {name} with their data.", f"@id({string(grant_id)})"]
    condition = f"context.destination == Destination::{string(destination)}"
    return _permit(policy, head, "principal", [Action.CALL], "resource is Dataset", [condition])


def find_grants(policy: str) -> list[Grant]:
    """Exceptions and rules too, as they are listed and revoked alike."""
    if find_grants not in (derived := load(policy).derived):
        derived[find_grants] = _find_grants(policy)
    return [*derived[find_grants]]


def _find_grants(policy: str) -> list[Grant]:
    grants: dict[str, Grant] = {}
    pieces = load(policy).pieces
    for position, statement in enumerate(load(policy).statements.values()):
        grant_id, text = statement.get("annotations", {}).get("id") or "", pieces[position].strip()
        permits = statement["effect"] == "permit"
        prefixes = (ID_PREFIX, exceptions.ID_PREFIX) if permits else rules.ID_PREFIX
        if not grant_id.startswith(prefixes):
            continue
        caller = syntax.caller_of(statement)
        facts = (syntax.pinned(statement, fact) for fact in ("measurement", "agent", "signer"))
        measurement, agent, signer = facts
        found = Grant(grant_id, caller, measurement, agent, signer, text, (position,))
        if first := grants.get(grant_id):
            if (first.caller, first.measurement) != (caller or first.caller, measurement):
                grant_id += f" {position}"  # a copy, made by hand for someone or something else
            else:
                positions = *first.positions, position
                found = replace(first, text=f"{first.text}\n\n{text}", positions=positions)
        grants[grant_id] = found
    return list(grants.values())


def remove_grants(policy: str, grants: list[Grant]) -> str:
    positions = {position for grant in grants for position in grant.positions}
    kept = (piece for n, piece in enumerate(load(policy).pieces) if n not in positions)
    return "".join(kept).lstrip()


def _permit(
    policy: str,
    head: list[str],
    principal: str,
    actions: Iterable[Action],
    resource: str,
    conditions: list[str],
) -> str:
    return syntax.append(
        policy,
        *head,
        "permit (",
        f"  {principal},",
        f"  action in {_set('Action', actions)},",
        f"  {resource}",
        ") when {",
        "  " + " &&\n  ".join(conditions),
        "};",
    )


def _set(kind: str, ids: Iterable[str]) -> str:
    return f"[{', '.join(f'{kind}::{string(identifier)}' for identifier in ids)}]"


def _resource(draft: Draft) -> str:
    kind, resource = resource_of(draft.dataset)
    return f"resource == {kind}::{string(resource)}"


def _run_conditions(grant_id: str, draft: Draft) -> list[str]:
    conditions = _code_conditions(draft.code)
    if draft.machines:
        conditions.append(f"{strings(draft.machines)}.contains(context.machine)")
    if draft.min_evaluation_number is not None:
        conditions.append(f"context.tcb_evaluation_number >= {draft.min_evaluation_number:d}")
    if draft.derived:
        conditions.append("context.derived")
    if draft.output_name:
        conditions.append(f"context.output_name == {string(draft.output_name)}")
    if draft.version is not None:
        conditions.append(f"context.version == {draft.version:d}")
    if draft.expires is not None:
        conditions.append(f"context.time < datetime({string(cedar_time(draft.expires))})")
    conditions += _budgets(grant_id, draft, of_calls=False)
    return conditions + [_APPROVED] * (Action.RUN in draft.need_approval)


def _result_conditions(draft: Draft) -> list[str]:
    conditions = []
    if draft.max_result_bytes is not None:
        conditions.append(f"context.result_bytes <= {draft.max_result_bytes:d}")
    if draft.blocked_in_results:
        kinds = strings(draft.blocked_in_results)
        conditions.append(f"!context.result_detected.containsAny({kinds})")
    if Action.RESULT in draft.need_approval:
        conditions.append(RESULT_APPROVED)
    if draft.result_schema:
        conditions.append(result_fits(draft.result_schema))
    return conditions


def result_fits(schema: str) -> str:
    fits = f"context.result_fits.contains({string(rules.name_of(schema))})"
    return f'(action != Action::"result" || {fits})'


def _budgets(grant_id: str, draft: Draft, *, of_calls: bool) -> list[str]:
    """A total is counted under the grant's id. A period's count is under what the grant is for, so
    that granting the same again, or a new version of the agent, does not double the day's budget.
    """
    purpose: list[object] = [draft.agent or draft.code, draft.version, draft.derived]
    if of_calls or Action.RUN not in draft.actions:
        purpose += [sorted(draft.destinations), [] if of_calls else [*map(str, draft.actions)]]
    return _counted(
        grant_id, draft, purpose, CALL_COUNTS if of_calls else (TOTAL_RUNS, *RUN_COUNTS)
    )


def _reveal_budgets(grant_id: str, draft: Draft) -> list[str]:
    purpose = [draft.agent or draft.code, draft.version, draft.derived]
    return _counted(grant_id, draft, purpose, REVEAL_COUNTS)


def _counted(grant_id: str, draft: Draft, purpose: object, among: tuple[str, ...]) -> list[str]:
    name, totals = (
        hashlib.sha256(ascii(purpose).encode()).hexdigest()[:12],
        (TOTAL_RUNS, TOTAL_REVEALS),
    )
    return [
        counters.condition(f"{budget}/{grant_id if budget in totals else name}", most)
        for budget, most in draft.budgets.items()
        if budget in among
    ]


def _code_conditions(code: str | Signed) -> list[str]:
    if isinstance(code, str):
        return [f"context.measurement == {string(code)}"]
    return [
        *([f"context.agent == Agent::{string(code.agent)}"] if code.agent else []),
        f"context.signer == {string(code.signer)}",
        f"context.product_id == {code.product_id:d}",
        f"context.svn >= {code.min_svn:d}",
    ]

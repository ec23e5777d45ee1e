"""Keys go only to an up-to-date machine and never to a debug enclave, unless policy accepts it.

Each shortfall is a finding, and a question of its own under the action "accept". So no permit for
a run accepts one by leaving out a condition.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from strongroom_attestation.dcap.tcb import TcbStatus
from strongroom_attestation.policy import syntax
from strongroom_attestation.policy.evaluate import Answer, Policy
from strongroom_attestation.policy.request import Action, Request, cedar_time
from strongroom_proto.errors import Code, StrongroomError, quoted

ID_PREFIX = "exception-"
DEBUG = "debug"
MAX_REASON, MAX_FINDINGS = 500, 100

_STATUSES = [
    status for status in TcbStatus if status not in (TcbStatus.UP_TO_DATE, TcbStatus.REVOKED)
]
_ADVISORY = re.compile(r"[A-Z]{1,20}(-[A-Z0-9]{1,20}){2,4}")


def decide(policy: Policy, request: Request) -> list[tuple[Request, Answer]]:
    """The questions that must also be permitted before keys leave. None, if there is no finding."""

    def ask(finding: str) -> tuple[Request, Answer]:
        question = replace(request, action=Action.ACCEPT, finding=finding)
        return question, policy.decide(question)

    if not (machine := request.machine) or request.action not in (Action.RUN, Action.RELEASE):
        return []
    asked = [ask(DEBUG)] if request.enclave.debug else []
    if machine.tcb_status == TcbStatus.UP_TO_DATE:
        return asked
    _, answer = by_status = ask(machine.tcb_status)
    # Advisories stand in for a status on which the policy is silent, if they are all its cause.
    if not answer.deciding and not answer.errors and machine.tcb_explained and machine.advisories:
        return asked + [ask(advisory) for advisory in machine.advisories]
    return [*asked, by_status]


def add_exception(
    policy: str, exception_id: str, findings: Sequence[str], reason: str, expires: datetime
) -> str:
    spellings = {status.lower(): status for status in _STATUSES}
    findings = [spellings.get(finding.lower(), finding) for finding in findings]
    for finding in findings:
        if finding not in (DEBUG, *_STATUSES) and not _ADVISORY.fullmatch(finding):
            raise StrongroomError(
                Code.INVALID_ARGUMENT,
                f"{quoted(finding)} is not something that can be accepted.",
                f"Name an advisory like INTEL-SA-00615, or one of {', '.join(_STATUSES)}.",
            )
    if not 0 < len(findings) <= MAX_FINDINGS:
        message = f"An exception accepts from 1 to {MAX_FINDINGS} findings."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Use --tcb, --advisory or --debug.")
    if not 0 < len(reason := " ".join(reason.split())) <= MAX_REASON:
        message = f"An exception needs a reason, of at most {MAX_REASON} characters."
        raise StrongroomError(Code.INVALID_ARGUMENT, message)
    return syntax.append(
        policy,
        f"@id({syntax.string(exception_id)})",
        f"@reason({syntax.string(reason)})",
        'permit (principal, action == Action::"accept", resource) when {',
        f"  {syntax.strings(findings)}.contains(context.finding) &&",
        f"  context.time < datetime({syntax.string(cedar_time(expires))})",
        "};",
    )


def require_bounded(policy: Policy) -> None:
    """However an exception was written, it has a reason and an expiry."""
    for name, statement in policy.statements.items():
        if statement["effect"] == "permit" and Action.ACCEPT in syntax.actions_of(statement):
            reason = policy.annotations[name].get("reason") or ""
            if not reason.strip() or not any(map(_is_expiry, syntax.conditions(statement))):
                raise StrongroomError(
                    Code.INVALID_ARGUMENT,
                    f"The exception in {policy.label(name)} needs a reason and an expiry.",
                    'Give it @reason("...") and the condition context.time < datetime("...").',
                )


def _is_expiry(condition: syntax.Node) -> bool:
    compared = condition.get("<") or condition.get("<=")
    if not compared or syntax.fact_named(compared["left"]) != "time":
        return False
    return "Value" in compared["right"].get("datetime", [{}])[0]

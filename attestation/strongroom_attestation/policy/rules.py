"""What Cedar cannot compute, written as annotations: patterns, redactions and result schemas.

They live in the policy's text, so they are versioned, logged and cited like the rest of it.
"""

import hashlib
from collections.abc import Iterable, Sequence

from strongroom_attestation.policy import syntax
from strongroom_attestation.policy.evaluate import Policy
from strongroom_attestation.policy.question import Verdict
from strongroom_attestation.policy.syntax import string

ID_PREFIX = "rule-"
DETECT, PATTERN, REDACT, RESULT_SCHEMA = "detect", "pattern", "redact", "result_schema"
ALERTS = ("refusals", "calls", "bytes")


def patterns(policies: Iterable[Policy]) -> tuple[tuple[str, str], ...]:
    found = _annotations_with(PATTERN, policies)
    return tuple(sorted({(notes.get(DETECT) or "", notes[PATTERN] or "") for notes in found}))


def redactions(verdicts: Iterable[Verdict]) -> set[str]:
    """The kinds whose removal the forbids that applied would accept in place of a refusal."""
    applied = (
        verdict.policy.annotations[name]
        for verdict in verdicts
        if not verdict.answer.permitted
        for name in verdict.answer.deciding
    )
    return {notes[DETECT] for notes in applied if REDACT in notes}


def schemas(policies: Iterable[Policy]) -> dict[str, str]:
    texts = (notes[RESULT_SCHEMA] or "" for notes in _annotations_with(RESULT_SCHEMA, policies))
    return {name_of(text): text for text in texts}


def _annotations_with(key: str, policies: Iterable[Policy]) -> list[dict[str, str]]:
    return [notes for policy in policies for notes in policy.annotations.values() if key in notes]


def name_of(schema: str) -> str:
    return hashlib.sha256(schema.encode()).hexdigest()


def add_scan(policy: str, rule_id: str, kind: str, pattern: str, redact: bool) -> str:
    notes = [f"@{DETECT}({string(kind)})", *[f"@{PATTERN}({string(pattern)})"] * bool(pattern)]
    return syntax.append(
        policy,
        f"@id({string(rule_id)})",
        " ".join(notes + [f"@{REDACT}"] * redact),
        'forbid (principal, action == Action::"call", resource)',
        f"when {{ context.detected.contains({string(kind)}) }};",
    )


def add_suspension(policy: str, rule_id: str, alerts: Sequence[str]) -> str:
    return syntax.append(
        policy,
        f"@id({string(rule_id)})",
        'forbid (principal, action == Action::"continue", resource)',
        f"when {{ {syntax.strings(alerts)}.contains(context.finding) }};",
    )

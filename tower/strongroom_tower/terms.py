"""What a text of Cedar permits, for someone who is about to agree to it.

Every statement is put into words by itself, as a grant's id does not prove that `grant` wrote it.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from datetime import datetime

from strongroom_attestation.policy import grants, limits, permits
from strongroom_attestation.policy.evaluate import load
from strongroom_tower import wording

_Name = Callable[[str], str]


@dataclass(frozen=True)
class Terms:
    """The statements that share an id."""

    id: str
    statements: list[wording.Statement]  # without the conditions that all of them have
    shared: list[tuple[str, bool]]
    unlimited: list[str]


def of_policy(
    cedar: str, name: _Name, scope: str, now: datetime, omitted: Container[int] = ()
) -> list[Terms]:
    statements = [*load(cedar).statements.values()]
    unlimited = {
        grant.id: limits.unlimited(limits.read(grant, statements), [*wording.KINDS])
        for grant in grants.find_grants(cedar)
        if grant.id.startswith(grants.ID_PREFIX)
    }
    rules = wording.in_words(cedar, name, scope, now, omitted)
    return [_factored(rule, unlimited.get(rule.id, [])) for rule in rules]


def only_in(cedar: str, other: str, name: _Name, scope: str, now: datetime) -> list[Terms]:
    """The statements that the other policy lacks. An edited one counts as another."""
    own = permits.new_statements(other, cedar)
    common = {place for place, key in enumerate(load(cedar).statements) if key not in own}
    return of_policy(cedar, name, scope, now, common)


def _factored(rule: wording.Rule, unlimited: list[str]) -> Terms:
    first, *others = rule.statements
    shared = [
        condition
        for condition in first.conditions
        if others
        and all(other.permits == first.permits for other in others)
        and all(condition in other.conditions for other in others)
    ]
    statements = [
        replace(
            statement,
            conditions=[condition for condition in statement.conditions if condition not in shared],
        )
        for statement in rule.statements
    ]
    return Terms(rule.id, statements, shared, unlimited)

"""Whom and what a permit is limited to, as far as its text says so outright."""

from collections.abc import Iterable

from strongroom_attestation.policy import syntax
from strongroom_attestation.policy.evaluate import load
from strongroom_attestation.policy.request import Action
from strongroom_attestation.policy.syntax import Node

PRINCIPAL = "principal"
_OF_AN_IMAGE = {
    Action.RUN,
    Action.CALL,
    Action.DERIVE,
    Action.WRITE,
    Action.DELEGATE,
    Action.REVEAL,
}


def new_statements(old: str, new: str) -> dict[str, Node]:
    """By their names in the new policy. One that was edited counts as new."""
    before, after = set(load(old).contents.values()), load(new)
    return {
        name: statement
        for name, statement in after.statements.items()
        if after.contents[name] not in before
    }


def added(old: str, new: str) -> list[Node]:
    return [
        statement
        for statement in new_statements(old, new).values()
        if statement["effect"] == "permit"
    ]


def limited_to(permit: Node, subject: str) -> set[str]:
    """The only values of a fact, or of PRINCIPAL, for which it applies. Empty if it names none."""
    if subject == PRINCIPAL and (entity := permit[PRINCIPAL].get("entity")):
        return {entity["id"]}
    for condition in syntax.conditions(permit):
        match condition:
            case {"contains": {"left": {"Set": values}, "right": tested}} | {
                "in": {"left": tested, "right": {"Set": values}}
            }:
                pass
            case {"==": {"left": tested, "right": value}}:
                values = [value]
            case _:
                continue
        is_the_subject = tested == {"Var": subject} or syntax.fact_named(tested) == subject
        if is_the_subject and all("Value" in value for value in values):
            return {_literal(value["Value"]) for value in values}
    return set()


def identities_in(permits: list[Node]) -> set[str]:
    return {identifier for kind, identifier in syntax.entities(permits) if kind == "Caller"}


def images_in(permits: Iterable[Node]) -> set[str]:
    """The measurements of the agents that they let run, or give a further ability."""
    return {
        measurement
        for permit in permits
        if (syntax.actions_of(permit) or _OF_AN_IMAGE) & _OF_AN_IMAGE
        for measurement in limited_to(permit, "measurement")
        if measurement
    }


def _literal(value: object) -> str:
    return str(value["__entity"]["id"] if isinstance(value, dict) else value)

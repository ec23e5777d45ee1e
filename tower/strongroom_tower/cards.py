"""A policy as the dataset's page shows it: each caller's grants, and then all other statements.

The broker says what a grant has in effect, as that depends on counts, on suspensions, on the
caller's other grants and on the operator's policy.
"""

from dataclasses import dataclass

from strongroom_attestation.policy import grants, syntax
from strongroom_attestation.policy.evaluate import load
from strongroom_attestation.policy.request import Action
from strongroom_proto.v1 import policy_pb2 as pb
from strongroom_tower.wording import SENSITIVE

_OF_UPLOADS = 'context.measurement == ""'


@dataclass(frozen=True)
class Card:
    grant: pb.Grant
    actions: set[str]
    positions: tuple[int, ...]  # of its statements in the policy

    @property
    def sensitive(self) -> bool:
        return not self.grant.inactive and not SENSITIVE.isdisjoint(self.actions)


def by_caller(policy: pb.Policy) -> dict[str, list[Card]]:
    """Live grants come first. A grant that was edited until it names no code gets no card."""
    statements = [*load(policy.cedar).statements.values()]
    cards = []
    for grant, written in zip(policy.grants, grants.find_grants(policy.cedar), strict=True):
        own = [statements[position] for position in written.positions]
        actions = {
            action for statement in own for _, action in syntax.entities(statement["action"])
        }
        if grant.permits and (grant.mrenclave or grant.mrsigner or _is_of_uploads(own, actions)):
            cards.append(Card(grant, actions or {*Action}, written.positions))
    found: dict[str, list[Card]] = {}
    for card in sorted(cards, key=lambda card: (card.grant.caller, bool(card.grant.inactive))):
        found.setdefault(card.grant.caller_id, []).append(card)
    return found


def _is_of_uploads(statements: list[syntax.Node], actions: set[str]) -> bool:
    conditions = map(syntax.render, syntax.conditions(statements[0]))
    return actions == {Action.GET} and _OF_UPLOADS in conditions

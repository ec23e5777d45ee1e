"""Finds what an earlier job left on a dataset that a job with `replace` does not give again.

Each of the new job's grants replaces only the grants of its own kind. So a download, or a grant to
write or to run, would otherwise outlive a job that no longer has it.
"""

from collections.abc import Sequence

from strongroom._broker.connection import Connection
from strongroom._policy import reviews
from strongroom_attestation.policy import grants, syntax
from strongroom_attestation.policy.request import Action
from strongroom_proto.v1 import policy_pb2 as pb
from strongroom_proto.v1.review_pb2 import GetProposalRequest


def find(
    broker: Connection, dataset: str, previews: Sequence[pb.PreviewGrantResponse], *, is_read: bool
) -> list[str]:
    """The ids of those grants, whether they are in force or only proposed."""
    policy = broker.policies.GetPolicy(pb.GetPolicyRequest(dataset=dataset)).policy
    in_force = _by_id(policy.cedar)
    own = {preview.grant.id for preview in previews}
    handled = own | {old.id for preview in previews for old in preview.replaced}
    found = dict(in_force)
    for proposal in reviews.proposals(broker, dataset):
        if proposal.problem:
            continue
        after = _by_id(broker.review.GetProposal(GetProposalRequest(id=proposal.id)).new_cedar)
        found |= after
        if own & (after.keys() - in_force.keys()):  # this job was given before, and proposed it
            handled |= in_force.keys() - after.keys()
    (new,) = grants.find_grants(previews[0].grant.cedar)
    kinds = {Action.GET, Action.WRITE}
    # A job may only add an ability to an earlier grant to run, which it then needs.
    if not is_read or Action.RUN in _actions(new.text):
        kinds.add(Action.RUN)
    return [
        old.id
        for old in found.values()
        if old.id not in handled and old.holder == new.holder and kinds & _actions(old.text)
    ]


def is_a_download(grant: pb.Grant) -> bool:
    return Action.GET in _actions(grant.cedar)


def _by_id(cedar: str) -> dict[str, grants.Grant]:
    found = grants.find_grants(cedar)
    return {grant.id: grant for grant in found if grant.id.startswith(grants.ID_PREFIX)}


def _actions(cedar: str) -> set[str]:
    return {action for statement in syntax.parse(cedar) for action in syntax.actions_of(statement)}

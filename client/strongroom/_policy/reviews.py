"""An owner's side of requests and proposals. Each digest is computed here, from what is shown."""

import difflib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from strongroom._broker.connection import Connection, pages
from strongroom._broker.witness import Witness
from strongroom._workspace import Workspace
from strongroom_attestation.mandate import Motion, sha256
from strongroom_attestation.policy import grants, syntax
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import review_pb2 as pb
from strongroom_proto.v1.policy_pb2 import GetPolicyRequest


@dataclass(frozen=True)
class Review:
    text: str

    @cached_property
    def fields(self) -> dict[str, Any]:
        return dict(json.loads(self.text))

    @property
    def digest(self) -> str:
        return sha256(self.text)


@dataclass(frozen=True)
class Proposed:
    """Made by `fetch`, once the texts are seen to be those that the motion names."""

    given: pb.GetProposalResponse
    motion: Motion
    reviews: list[Review]

    @property
    def keeps_governance(self) -> bool:
        """Whether the policy, the owners and the quorum stay as they are."""
        old, new = self.motion.replaces, self.motion.result
        return (new.policy, new.owners, new.quorum) == (old.policy, old.owners, old.quorum)


@dataclass(frozen=True)
class Signed:
    proposed: Proposed  # with the new signature among its signers
    response: pb.SignProposalResponse


def requests(broker: Connection, **which: Any) -> list[pb.GrantRequest]:
    found = pages(broker.review.ListGrantRequests, pb.ListGrantRequestsRequest(**which))
    return [request for page in found for request in page.requests]


def proposals(broker: Connection, dataset: str = "") -> list[pb.Proposal]:
    found = pages(broker.review.ListProposals, pb.ListProposalsRequest(dataset=dataset))
    return [proposal for page in found for proposal in page.proposals]


def fetch(broker: Connection, proposal_id: str) -> Proposed:
    given = broker.review.GetProposal(pb.GetProposalRequest(id=proposal_id))
    if given.proposal.problem:
        message = f"{proposal_id} can no longer take effect. {given.proposal.problem}"
        hint = "The owner who proposed it can close it with `strongroom proposals withdraw`."
        raise StrongroomError(Code.CONFLICT, message, hint)
    motion, reviews = Motion.read(given.proposal.motion.encode()), [*map(Review, given.reviews)]
    if (
        (motion.broker, motion.proposal) != (Witness(broker).key.origin, proposal_id)
        or motion.replaces.policy != sha256(given.old_cedar)
        or motion.result.policy != sha256(given.new_cedar)
        or motion.detail.get("reviews", {}) != _digests(reviews)
    ):
        raise _misled()
    return Proposed(given, motion, reviews)


def policy_diff(proposed: Proposed) -> str:
    # Cedar ends a comment at a carriage return too.
    before, after = (
        [line.decode() for line in text.encode().splitlines()]
        for text in (proposed.given.old_cedar, proposed.given.new_cedar)
    )
    return "\n".join(difflib.unified_diff(before, after, "in force", "proposed", lineterm=""))


def sign(
    broker: Connection, proposed: Proposed, identities: Sequence[str] = ()
) -> pb.SignProposalResponse:
    motion = proposed.motion
    request = pb.SignProposalRequest(
        id=motion.proposal,
        digest=motion.digest,
        signature=motion.sign(broker.credentials.key),
        identities=identities,
    )
    return broker.review.SignProposal(request)


def sign_own(
    broker: Connection, proposal: str, workspace: Workspace, identities: Sequence[str] = ()
) -> Signed:
    """Signs the proposal that your own change has just become."""
    try:
        with broker.errors():
            response = sign(broker, proposed := fetch(broker, proposal), identities)
    except StrongroomError:
        workspace.notice(
            "The change was proposed, but your signature may be missing. Check: strongroom "
            f"proposals show {proposal}"
        )
        raise
    proposed.given.proposal.CopyFrom(response.proposal)
    return Signed(proposed, response)


def approve(
    broker: Connection,
    dataset: str,
    reviews: Sequence[Review],
    replace: bool = False,
    identities: Sequence[str] = (),
) -> Iterator[tuple[list[Review], pb.SignProposalResponse]]:
    """All in one proposal, so that none makes another stale. But where other owners have already
    signed for some of them, those go first, and their signatures are not wasted."""
    left = list(reviews)
    while left:
        wanted = _digests(left)
        begun = (
            Motion.read(proposal.motion.encode()).detail.get("reviews", {})
            for proposal in proposals(broker, dataset)
            if len(proposal.signers) > proposal.signed
        )
        within = (digests for digests in begun if digests and digests.items() <= wanted.items())
        chosen = max(within, key=len, default=wanted)
        asked = pb.ProposeGrantsRequest(dataset=dataset, reviews=chosen, replace=replace)
        made = broker.review.ProposeGrants(asked)
        proposed = fetch(broker, made.proposal)
        _require_only(proposed, chosen)
        yield proposed.reviews, sign(broker, proposed, identities)
        left = [review for review in left if review.fields["request"] not in chosen]


def earlier_grants(broker: Connection, approved: Sequence[Review]) -> tuple[list[str], list[str]]:
    """The ids of the grants that these requests on one dataset replace, and of those that they
    leave in force for the same caller and code."""
    asked = [grant for review in approved for grant in grants.find_grants(review.fields["cedar"])]
    replaced = {name for review in approved for name in review.fields.get("replaces", ())}
    handled = replaced | {grant.id for grant in asked}
    request = GetPolicyRequest(dataset=approved[0].fields["dataset"]["id"])
    in_force = grants.find_grants(broker.policies.GetPolicy(request).policy.cedar)
    similar = (grant.id for grant in in_force if any(map(grant.may_share_runs, asked)))
    return sorted(replaced), [name for name in similar if name not in handled]


def _require_only(proposed: Proposed, digests: dict[str, str]) -> None:
    """The owner saw the reviews and not the motion, so it must do what they say and no more."""
    old, new = proposed.motion.replaces, proposed.motion.result
    added = "\n\n".join(review.fields["cedar"] for review in proposed.reviews)
    kept = proposed.given.old_cedar
    if replaced := {
        name for review in proposed.reviews for name in review.fields.get("replaces", ())
    }:
        gone = [grant for grant in grants.find_grants(kept) if grant.id in replaced]
        kept = grants.remove_grants(kept, gone)
    if (
        _digests(proposed.reviews) != digests
        or {review.fields["dataset"]["id"] for review in proposed.reviews}
        != {proposed.motion.dataset}
        or (proposed.motion.kind, new.owners, new.quorum) != ("addition", old.owners, old.quorum)
        or proposed.given.new_cedar != syntax.append(kept, added)
    ):
        raise _misled()


def _digests(reviews: Sequence[Review]) -> dict[str, str]:
    return {review.fields["request"]: review.digest for review in reviews}


def _misled() -> StrongroomError:
    message = "The content that the broker shows is not what would be signed."
    return StrongroomError(Code.PROOF_INVALID, message, "Nothing was signed. Tell the operator.")

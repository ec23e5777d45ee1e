"""An owner's answer to a request or a proposal, from a command or from the tower.

Whatever is signed is found by the digest of what was shown. On a sealed broker, the images that it
permits are rebuilt first.
"""

from collections.abc import Iterator, Sequence, Set

from strongroom._broker.connection import Connection
from strongroom._policy import reviews, sealed_brokers
from strongroom._policy.reviews import Review
from strongroom._workspace import Workspace
from strongroom_attestation.mandate import sha256
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import review_pb2 as pb


def open_reviews(broker: Connection, base_only: bool = False, **which: str) -> list[Review]:
    listed = (
        Review(request.review) for request in reviews.requests(broker, **which) if request.review
    )
    if found := [review for review in listed if review.fields["base_only"] or not base_only]:
        return found
    message = f"There is no matching open{' base-only' * base_only} request for you to review."
    raise StrongroomError(Code.NOT_FOUND, message, "See `strongroom requests list --all`.")


def with_digests(shown: Sequence[Review], digests: Set[str]) -> list[Review]:
    if missing := digests - {review.digest for review in shown}:
        message = f"No open request has the digest {min(missing)}, so nothing was approved."
        hint = (
            "The request is closed, or has changed since it was shown. See `strongroom requests "
            "show`."
        )
        raise StrongroomError(Code.CONFLICT, message, hint)
    return [review for review in shown if review.digest in digests]


def approve(
    broker: Connection,
    shown: Sequence[Review],
    workspace: Workspace,
    replace: bool,
    identities: Sequence[str],
) -> Iterator[tuple[list[Review], pb.SignProposalResponse]]:
    """Gives each signature as it is made, since a later dataset's may fail."""
    if sealed_brokers.is_sealed(broker):
        for review in shown:
            sealed_brokers.rebuild_for(broker, "", review.fields["cedar"], workspace)
    by_dataset: dict[str, list[Review]] = {}
    for review in shown:
        by_dataset.setdefault(review.fields["dataset"]["name"], []).append(review)
    for dataset, its_reviews in by_dataset.items():
        yield from reviews.approve(broker, dataset, its_reviews, replace, identities)


def decline(broker: Connection, request: str, dataset: str, reason: str) -> list[pb.GrantRequest]:
    asked = pb.DeclineGrantRequestRequest(id=request, dataset=dataset, reason=reason)
    return [*broker.review.DeclineGrantRequest(asked).requests]


def sign(
    broker: Connection, digest: str, workspace: Workspace, identities: Sequence[str]
) -> pb.SignProposalResponse:
    found = [
        proposal.id for proposal in reviews.proposals(broker) if sha256(proposal.motion) == digest
    ]
    proposed = reviews.fetch(broker, found[0]) if found else None
    if not proposed or proposed.motion.digest != digest:
        message = "No open proposal has that digest, so nothing was signed."
        hint = (
            "The proposal is closed, or the dataset has a new version. See `strongroom proposals "
            "list`."
        )
        raise StrongroomError(Code.CONFLICT, message, hint)
    if sealed_brokers.is_sealed(broker):
        sealed_brokers.rebuild_for(
            broker, proposed.given.old_cedar, proposed.given.new_cedar, workspace
        )
    return reviews.sign(broker, proposed, identities)


def withdraw(broker: Connection, proposal: str) -> bool:
    """Whether that closed it. Another owner's proposal only loses this signature."""
    return broker.review.WithdrawProposal(pb.WithdrawProposalRequest(id=proposal)).closed

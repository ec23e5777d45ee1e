"""The kinds of change that owners can propose: how each is described, planned and applied."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from strongroom_attestation.mandate import sha256
from strongroom_host.broker.core.catalog import proposals
from strongroom_host.broker.core.catalog.proposals import Detail
from strongroom_host.broker.core.governance import (
    destruction,
    grant_requests,
    owners,
    proposed_versions,
    retention,
    withdrawal,
)
from strongroom_host.broker.core.policy import policies
from strongroom_host.broker.core.policy.policies import Governance
from strongroom_host.broker.core.records.governance import Proposal
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError


@dataclass(frozen=True)
class Kind:
    # The summary that owners sign. It must depend only on the detail.
    describe: Callable[[Detail], str]
    # Returns the policy, owners and quorum after the change. It writes nothing, and raises if the
    # change is no longer possible.
    plan: Callable[[Transaction, Proposal, Governance], Governance]
    # Makes the rest of the change, in the transaction of the last signature.
    apply: Callable[[Transaction, Proposal], None] = lambda tx, proposal: None


def _describe_addition(detail: Detail) -> str:
    if absorbed := len(detail.get("absorbs", ())):
        others = len(detail["merges"]) - absorbed
        also = f", with what {others} other proposal{'s' * (others > 1)} would" * bool(others)
        return f"Add to the policy{also}."
    if count := len(detail["merges"]):
        return f"Add to the policy what {count} other proposals would."
    if count := len(detail["reviews"]):
        return f"Grant {count} reviewed request{'s' * (count > 1)}."
    return "Add to the policy."


def _plan_addition(tx: Transaction, proposal: Proposal, before: Governance) -> Governance:
    for merged in proposal.detail["merges"]:
        if not proposals.find(tx, merged):
            raise StrongroomError(
                Code.CONFLICT, f"The proposal includes {merged}, which is no longer open."
            )
    added = proposal.cedar, proposal.detail["reviews"]
    return replace(
        before, cedar=grant_requests.with_addition(tx, proposal.dataset_id, before.cedar, *added)
    )


def _apply_addition(tx: Transaction, proposal: Proposal) -> None:
    grant_requests.mark_granted(tx, proposal.dataset_id, proposal.detail["reviews"])
    merged = {proposal.id, *proposal.detail["merges"]}
    for other in proposals.of_dataset(tx, proposal.dataset_id):
        if merged & {other.id, *other.detail.get("merges", ())}:
            proposals.close(tx, other, "superseded", by=proposal.id)


def _plan_replacement(tx: Transaction, proposal: Proposal, before: Governance) -> Governance:
    """Raises if the policy has changed, because the replacement would silently undo that change."""
    if sha256(before.cedar) != proposal.detail["written_for"]:
        message = "The policy has changed since this replacement was written."
        raise StrongroomError(
            Code.CONFLICT, message, "Withdraw the proposal, and propose it again."
        )
    return replace(before, cedar=proposal.cedar)


KINDS = {
    proposals.ADDITION: Kind(_describe_addition, _plan_addition, _apply_addition),
    proposals.REPLACEMENT: Kind(lambda detail: "Change the policy.", _plan_replacement),
    proposals.OWNERS: Kind(owners.describe, owners.plan, owners.apply),
    proposals.UPLOAD: Kind(proposed_versions.describe, proposed_versions.plan),
    proposals.RETENTION: Kind(retention.describe, retention.plan, retention.apply),
    proposals.DESTRUCTION: Kind(destruction.describe, destruction.plan, destruction.apply),
    proposals.WITHDRAWAL: Kind(withdrawal.describe, withdrawal.plan, withdrawal.apply),
}


def _is_own_draft(tx: Transaction, proposal: Proposal) -> bool:
    is_own = proposal.proposer_id == tx.actor.id
    return is_own and not proposal.signatures and not proposal.detail["reviews"]


def merge(tx: Transaction, parts: list[Proposal]) -> str:
    """Merges proposals, so that one round of signatures covers them all.

    The originals stay open until the merged proposal passes. It absorbs those that the actor wrote
    and nobody has signed, such as a job's grants: they are not listed, and are withdrawn with it.
    """
    if len(parts) < 2 or len({part.dataset_id for part in parts}) > 1:
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            "Name two or more proposals of one dataset.",
            "See `strongroom proposals list`.",
        )
    reviews: dict[str, str] = {}
    for merged in parts:
        if merged.kind != proposals.ADDITION or merged.detail["merges"]:
            message = (
                f"{merged.id} does more than add to the policy, or is itself a merged proposal."
            )
            raise StrongroomError(Code.INVALID_ARGUMENT, message, "Leave it out of the merge.")
        if reviews.keys() & merged.detail["reviews"]:
            message = f"{merged.id} grants a request that another of these proposals also grants."
            raise StrongroomError(Code.INVALID_ARGUMENT, message, "Leave it out of the merge.")
        _plan_addition(tx, merged, policies.governance(tx, merged.dataset_id))
        reviews |= merged.detail["reviews"]
    detail: Detail = {"reviews": reviews, "merges": [part.id for part in parts]}
    if absorbed := [part.id for part in parts if _is_own_draft(tx, part)]:
        detail["absorbs"] = absorbed
    return grant_requests.propose_addition(tx, parts[0].dataset_id, detail, parts)

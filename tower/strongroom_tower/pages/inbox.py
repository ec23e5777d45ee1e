"""All that waits for this person. Nothing is decided here, as a list does not show enough."""

from dataclasses import dataclass
from typing import Any

from google.protobuf.timestamp_pb2 import Timestamp

from strongroom import _holds, _review, _sealed
from strongroom._connection import pages
from strongroom._fingerprints import own_fingerprint
from strongroom_attestation.mandate import Motion
from strongroom_proto.v1 import review_pb2 as pb
from strongroom_proto.v1.dataset_pb2 import ListDatasetsRequest
from strongroom_proto.v1.lifecycle_pb2 import Hold
from strongroom_tower.pages import approvals, holds
from strongroom_tower.visit import Page, Visit


@dataclass(frozen=True)
class Item:
    kind: str
    title: str
    path: tuple[str, ...]  # empty if this person may not read it
    detail: str
    when: tuple[str, Timestamp]
    is_yours: bool  # it waits for this person


@holds.unless_locked
def show(visit: Visit) -> Page:
    items = waiting(visit)
    me, broker = visit.tower.identity, visit.broker
    return Page(
        "inbox",
        "Inbox",
        live=2 if visit.may("approvals") else 10,  # a run waits for an approval
        yours=[item for item in items if item.is_yours],
        others=[item for item in items if not item.is_yours],
        fingerprint=own_fingerprint(me, broker.credentials, _sealed.is_sealed(broker)),
    )


def waiting(visit: Visit) -> list[Item]:
    """The most urgent kinds come first."""
    broker, roles = visit.broker, {*visit.tower.roles}
    holds = _holds.waiting(broker) if roles & {"admin", "owner"} else []
    proposals = _review.proposals(broker) if visit.may("policies") else []
    requests = _review.requests(broker) if roles & {"owner", "author", "auditor"} else []
    own = _own_datasets(visit) if proposals or requests else set()

    # Approving a request makes a proposal of it. One item stands for both.
    begun = {
        (request_id, proposal.dataset)
        for proposal in proposals
        if proposal.signers
        for request_id in _detail(proposal).get("reviews", ())
    }
    proposals = [
        proposal for proposal in proposals if proposal.signers or not _is_only_of_requests(proposal)
    ]
    requests = [request for request in requests if (request.id, request.dataset) not in begun]
    return [
        *_approvals(visit),
        *map(_hold, holds),
        *(_request(request, request.dataset in own) for request in requests),
        *(_proposal(proposal, proposal.dataset in own) for proposal in proposals),
    ]


def _own_datasets(visit: Visit) -> set[str]:
    if "owner" not in visit.tower.roles:
        return set()
    me = visit.tower.identity.name
    found = pages(visit.broker.datasets.ListDatasets, ListDatasetsRequest(page_size=500, search=me))
    return {dataset.name for page in found for dataset in page.datasets if me in dataset.owners}


def _detail(proposal: pb.Proposal) -> dict[str, Any]:
    return Motion.read(proposal.motion.encode()).detail if proposal.motion else {}


def _is_only_of_requests(proposal: pb.Proposal) -> bool:
    detail = _detail(proposal)
    return bool(detail.get("reviews") and not detail["merges"])


def _approvals(visit: Visit) -> list[Item]:
    return [
        Item(
            "approval",
            f"Review the {approval.action}",
            ("approvals", approval.id),
            f"{approval.caller}'s run of {approval.agent} on "
            f"{', '.join(approval.datasets) or 'no data'} is paused. If nobody answers in time, "
            "it is refused."
            + f" It may write {', '.join(approval.outputs)}."
            * bool(approval.outputs),
            ("Lapses", approval.expire_time),
            is_yours=True,
        )
        for approval in approvals.waiting(visit)
    ]


def _hold(hold: Hold) -> Item:
    return Item(
        "hold",
        f"Reconfirm {_holds.title(hold)}",
        ("inbox", "holds", hold.scope),
        f"The broker was restored from a backup. This waits for {', '.join(hold.awaiting)}.",
        ("Backed up", hold.backup_time),
        is_yours=not hold.confirmed,
    )


def _request(request: pb.GrantRequest, is_own: bool) -> Item:
    base_only = request.review and _review.Review(request.review).fields["base_only"]
    what = f"{request.agent} on {request.dataset}" if request.agent else request.dataset
    return Item(
        "request",
        f"Let {request.caller} use {what}",
        ("inbox", "requests", request.id, request.dataset) if request.review else (),
        f"Asked by {request.asker}."
        + " The broker says that it changes only the base." * bool(base_only),
        ("Asked", request.create_time),
        is_yours=is_own,
    )


def _proposal(proposal: pb.Proposal, is_own: bool) -> Item:
    state = f"{len(proposal.signers)} of {proposal.quorum} owners have signed."
    if proposal.problem:
        state = "It can no longer take effect."
    return Item(
        "proposal",
        f"{proposal.dataset}: {proposal.summary}",
        ("inbox", "proposals", proposal.id),
        f"Proposed by {proposal.proposer}. {state}",
        ("Lapses", proposal.expire_time),
        is_yours=is_own and not proposal.signed and not proposal.problem,
    )

"""Stored proposals. Each describes a change, which `quorum` applies to the current policy."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from strongroom_attestation.mandate import sha256
from strongroom_attestation.policy import syntax
from strongroom_host.broker.core.catalog import layers
from strongroom_host.broker.core.records.catalog import Charge, Upload
from strongroom_host.broker.core.records.governance import Proposal
from strongroom_host.broker.core.transaction import Transaction, new_id
from strongroom_proto.errors import Code, StrongroomError, quoted

MAX_OPEN = 50  # per owner of a dataset, so that one owner cannot crowd out the others
LIFE = timedelta(days=30)
ADDITION, REPLACEMENT, OWNERS = "addition", "replacement", "owners"
RETENTION, DESTRUCTION, UPLOAD, WITHDRAWAL = "retention", "destruction", "upload", "withdrawal"

Detail = dict[str, Any]


def propose(tx: Transaction, dataset_id: str, kind: str, detail: Detail, cedar: str = "") -> str:
    """Returns the new proposal's id. The calling code must check that the actor is an owner."""
    require_room(tx, dataset_id)

    facts = dataset_id, tx.actor.id, kind, detail, cedar, tx.now + LIFE
    proposal = tx.put(Proposal(new_id("proposal"), tx.tail.size, *facts))
    tx.log("proposal.created", dataset=dataset_id, proposal=proposal.id, change=kind)
    return proposal.id


def require_room(tx: Transaction, dataset_id: str) -> None:
    lapse(tx, tx.where(Proposal, dataset_id=dataset_id))
    if (
        sum(proposal.proposer_id == tx.actor.id for proposal in of_dataset(tx, dataset_id))
        >= MAX_OPEN
    ):
        message = f"You already have {MAX_OPEN} open proposals for this dataset."
        raise StrongroomError(
            Code.TOO_LARGE, message, "Close some with `strongroom proposals withdraw`."
        )


def lapse(tx: Transaction, among: Iterable[Proposal]) -> None:
    for proposal in among:
        if proposal.expires <= tx.now:
            close(tx, proposal, "lapsed")


def propose_policy(tx: Transaction, dataset_id: str, old: str, new: str) -> str:
    """Proposes new policy text.

    Text that only adds statements is proposed as an addition, which stays valid if something else
    changes the policy first.
    """
    added = new[len(old.strip()) :].strip()
    if added and syntax.append(old, added) == new:
        return propose(tx, dataset_id, ADDITION, {"reviews": {}, "merges": []}, added)
    return propose(tx, dataset_id, REPLACEMENT, {"written_for": sha256(old)}, new)


def find(tx: Transaction, proposal_id: str) -> Proposal | None:
    proposal = tx.find(Proposal, proposal_id)
    return proposal if proposal and proposal.expires > tx.now else None


def get(tx: Transaction, proposal_id: str) -> Proposal:
    if proposal := find(tx, proposal_id):
        return proposal
    message = f"There is no open proposal {quoted(proposal_id)}."
    raise StrongroomError(Code.NOT_FOUND, message, "See `strongroom proposals list` or `log list`.")


def of_dataset(tx: Transaction, dataset_id: str) -> list[Proposal]:
    """The dataset's open proposals, oldest first."""
    found = (
        proposal
        for proposal in tx.where(Proposal, dataset_id=dataset_id)
        if proposal.expires > tx.now
    )
    return sorted(found, key=lambda proposal: proposal.seq)


def absorbed(among: Iterable[Proposal]) -> set[str]:
    """The ids of the proposals that these stand in for. See `changes.merge`."""
    return {part for proposal in among for part in proposal.detail.get("absorbs", ())}


def close(tx: Transaction, proposal: Proposal, outcome: str, **facts: object) -> None:
    if proposal.kind == UPLOAD and outcome != "passed":
        layers.abandon(tx, proposal)
        own = proposal.proposer_id, proposal.dataset_id
        if (upload := tx.find(Upload, *own)) and upload.proposal == proposal.id:
            tx.drop(upload)
        if charge := tx.find(Charge, *own):
            tx.update(charge, uploaded=charge.uploaded - proposal.stored)
    tx.drop(proposal)
    tx.log(f"proposal.{outcome}", dataset=proposal.dataset_id, proposal=proposal.id, **facts)

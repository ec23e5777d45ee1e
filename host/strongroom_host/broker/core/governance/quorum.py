"""Signing proposals. The signature that completes the quorum also makes the change."""

from dataclasses import replace

from strongroom_attestation.log.fold import Identity
from strongroom_attestation.mandate import Mandate, Motion, Signature
from strongroom_attestation.policy import permits
from strongroom_host.broker.core import paging
from strongroom_host.broker.core.catalog import (
    blocks,
    company_crls,
    datasets,
    identities,
    proposals,
    sso_identities,
)
from strongroom_host.broker.core.catalog.dataset_versions import Layer
from strongroom_host.broker.core.governance import (
    changes,
    grant_requests,
    proposed_versions,
    reviews,
    stop_button,
    withdrawal,
)
from strongroom_host.broker.core.policy import policies
from strongroom_host.broker.core.policy.policies import Governance
from strongroom_host.broker.core.records.governance import Proposal, Signed
from strongroom_host.broker.core.transaction import Transaction, timestamp
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.pem import fingerprint
from strongroom_proto.v1 import review_pb2 as pb
from strongroom_proto.v1.access_pb2 import ROLE_AUDITOR, ROLE_OWNER


def sign(
    tx: Transaction, request: pb.SignProposalRequest, certificate: str, layer: Layer | None
) -> tuple[pb.SignProposalResponse, stop_button.Stopped]:
    """`layer` is given if the proposal is an upload."""
    identities.require_live(tx, tx.actor.id)
    proposal = _owned(tx, request.id)
    motion, after = _motion_for(tx, proposal)
    if request.digest != motion.digest:
        message = (
            f"The policy of {motion.dataset_name} is now at version {motion.replaces.version}, "
            "and that"
        )
        hint = f"Review it again: strongroom proposals show {proposal.id}"
        raise StrongroomError(
            Code.CONFLICT, f"{message} digest does not match the proposal as it now stands.", hint
        )
    own = Signature(tx.actor.id, tx.actor.name, certificate, request.signature)
    own.verify(motion)
    others = [
        signature
        for signature in _valid_signatures(tx, proposal, motion)
        if signature.identity != own.identity
    ]
    for other in others:
        if other.key == own.key:
            message = f"{other.name} has signed with this same key, and a key counts only once."
            raise StrongroomError(Code.ACCESS_REFUSED, message, "Ask another owner to sign.")
    identities.require_fingerprints(tx, _chosen_by_others(tx, proposal, after), request.identities)
    signed = {own.identity: Signed(motion.digest, certificate, own.value)}
    proposal = tx.update(proposal, signatures=proposal.signatures | signed)
    facts = {"dataset": proposal.dataset_id, "proposal": proposal.id, "digest": motion.digest}
    tx.log("proposal.signed", certificate=tx.actor.certificate, **facts)
    response = pb.SignProposalResponse(proposal=_message(tx, proposal))
    if len(others) + 1 < motion.replaces.quorum:
        return response, {}

    policies.enact(tx, Mandate(motion, [*others, own]), after.cedar)
    proposals.close(tx, proposal, "passed", digest=motion.digest)
    if layer:
        proposed_versions.apply(tx, proposal, layer)
    changes.KINDS[proposal.kind].apply(tx, proposal)
    stopped = withdrawal.stop_runs(tx, proposal.dataset_id)
    stopped |= stop_button.stop_unpermitted(tx, proposal.dataset_id)
    response.passed = True
    response.stopped_runs.extend(stopped)
    return response, stopped


def withdraw(tx: Transaction, request: pb.WithdrawProposalRequest) -> pb.WithdrawProposalResponse:
    """Closes the actor's own proposal, or takes back their signature on another.

    An owner cannot close someone else's proposal, or they could veto their own removal.
    """
    proposal = _owned(tx, request.id)
    if proposal.proposer_id == tx.actor.id:
        proposals.close(tx, proposal, "withdrawn")
        left = proposals.of_dataset(tx, proposal.dataset_id)
        for part in left:
            if part.id in proposals.absorbed([proposal]) - proposals.absorbed(left):
                proposals.close(tx, part, "withdrawn")
        return pb.WithdrawProposalResponse(closed=True)
    if tx.actor.id not in proposal.signatures:
        message = f"You neither made {proposal.id} nor signed it."
        raise StrongroomError(Code.ACCESS_REFUSED, message, "To oppose it, leave it unsigned.")
    others = {
        signer: signature
        for signer, signature in proposal.signatures.items()
        if signer != tx.actor.id
    }
    tx.update(proposal, signatures=others)
    tx.log("proposal.unsigned", dataset=proposal.dataset_id, proposal=proposal.id)
    return pb.WithdrawProposalResponse()


def merge(tx: Transaction, request: pb.MergeProposalsRequest) -> pb.MergeProposalsResponse:
    parts = [_owned(tx, proposal_id) for proposal_id in dict.fromkeys(request.ids)]
    return pb.MergeProposalsResponse(
        proposal=changes.merge(tx, sorted(parts, key=lambda proposal: proposal.seq))
    )


def list_proposals(tx: Transaction, request: pb.ListProposalsRequest) -> pb.ListProposalsResponse:
    if request.dataset:
        listed = tx.where(Proposal, dataset_id=policies.readable_scope(tx, request.dataset))
    elif tx.actor.has(ROLE_AUDITOR):
        listed = [*tx.values(Proposal)]
    else:
        own = datasets.owned_by(tx, tx.actor.id)
        listed = [
            proposal for dataset_id in own for proposal in tx.where(Proposal, dataset_id=dataset_id)
        ]
    hidden = proposals.absorbed(
        listed := [proposal for proposal in listed if proposal.expires > tx.now]
    )
    found, token = paging.page(
        (proposal for proposal in listed if proposal.id not in hidden), request
    )
    messages = [_message(tx, proposal) for proposal in found]
    return pb.ListProposalsResponse(proposals=messages, next_page_token=token)


def get_proposal(tx: Transaction, request: pb.GetProposalRequest) -> pb.GetProposalResponse:
    proposal = proposals.get(tx, request.id)
    policies.readable_scope(tx, blocks.name_of(tx, proposal.dataset_id))
    response = pb.GetProposalResponse(proposal=_message(tx, proposal))
    if response.proposal.motion:
        response.old_cedar = policies.current(tx, proposal.dataset_id).cedar
        after = _motion_for(tx, proposal)[1]
        response.new_cedar = after.cedar
        chosen = _chosen_by_others(tx, proposal, after)
        response.needs_fingerprints.update(identities.needing_fingerprints(tx, chosen))
        asked = grant_requests.reviewed(tx, proposal.dataset_id, proposal.detail.get("reviews", {}))
        response.reviews.extend(text for _, text in asked)
        response.labels.update(reviews.labels(tx, response.new_cedar, response.old_cedar))
        for owner in datasets.owners_of(tx, proposal.dataset_id):
            response.labels[owner] = identities.name_of(tx, owner)
    return response


def _owned(tx: Transaction, proposal_id: str) -> Proposal:
    datasets.owned(tx, blocks.name_of(tx, (proposal := proposals.get(tx, proposal_id)).dataset_id))
    return proposal


def _motion_for(tx: Transaction, proposal: Proposal) -> tuple[Motion, Governance]:
    """The motion to sign and the resulting governance, if the proposal were applied now."""
    kind, before = changes.KINDS[proposal.kind], policies.governance(tx, proposal.dataset_id)
    after = replace(kind.plan(tx, proposal, before), version=before.version + 1)
    motion = Motion(
        broker=tx.constants.origin,
        dataset=proposal.dataset_id,
        dataset_name=blocks.name_of(tx, proposal.dataset_id),
        proposal=proposal.id,
        kind=proposal.kind,
        summary=kind.describe(proposal.detail),
        detail=proposal.detail,
        replaces=before.charter,
        result=after.charter,
    )
    return motion, after


def _chosen_by_others(tx: Transaction, proposal: Proposal, after: Governance) -> set[str]:
    """The identities that the proposal gives access or ownership to.

    Empty if the actor named them already, when making the proposal.
    """
    detail, before = proposal.detail, policies.governance(tx, proposal.dataset_id)
    if proposal.proposer_id == tx.actor.id and not (detail.get("reviews") or detail.get("merges")):
        return set()
    if proposal.kind == proposals.OWNERS:  # a change of owners only removes permits
        return {*after.owners} - {*before.owners}
    return permits.identities_in(permits.added(before.cedar, after.cedar))


def _valid_signatures(tx: Transaction, proposal: Proposal, motion: Motion) -> list[Signature]:
    """The signatures that count: of this exact motion, by a live identity whose certificate has not
    been replaced.
    """
    found = []
    for signer_id, signed in sorted(proposal.signatures.items()):
        if identities.signs_in(signer := tx.get(Identity, signer_id)):
            stands = ROLE_OWNER in sso_identities.present_roles(tx, tx.settings.sso, signer)
        elif signer.company:
            stands = tx.process.still_an_owner(signer.company, signer.subject, signed.certificate)
            stands &= not company_crls.has_revoked(tx, signer.company, signed.certificate.encode())
        else:
            stands = bool(identities.holder_of(tx, fingerprint(signed.certificate)))
        if stands and not signer.revoked and signed.digest == motion.digest:
            found.append(Signature(signer_id, signer.name, signed.certificate, signed.signature))
    return found


def _message(tx: Transaction, proposal: Proposal) -> pb.Proposal:
    message = pb.Proposal(
        id=proposal.id,
        dataset=blocks.name_of(tx, proposal.dataset_id),
        proposer=identities.name_of(tx, proposal.proposer_id),
        summary=changes.KINDS[proposal.kind].describe(proposal.detail),
        expire_time=timestamp(proposal.expires),
    )
    try:
        motion, _ = _motion_for(tx, proposal)
    except StrongroomError as error:
        message.problem = error.message
        return message
    counted = _valid_signatures(tx, proposal, motion)
    message.motion, message.quorum = motion.payload.decode(), motion.replaces.quorum
    message.signers.extend(sorted(signature.name for signature in counted))
    message.signed = any(signature.identity == tx.actor.id for signature in counted)
    return message

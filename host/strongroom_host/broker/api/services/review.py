"""ReviewService: owners, requests and proposals."""

from strongroom_host.broker.api.revocation import change_and_stop_runs
from strongroom_host.broker.api.rpc import Handler, Rpc, transactional, uninterrupted
from strongroom_host.broker.core.catalog import proposals
from strongroom_host.broker.core.governance import grant_requests, owners, quorum, stop_button
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_proto.v1.review_pb2 import SignProposalRequest, SignProposalResponse


@uninterrupted
async def sign_proposal(rpc: Rpc, request: SignProposalRequest) -> SignProposalResponse:
    certificate = rpc.certificate

    def sign(tx: StoreTransaction) -> tuple[SignProposalResponse, stop_button.Stopped]:
        proposal, waiting = proposals.get(tx, request.id), []
        if proposal.kind == proposals.UPLOAD:
            span = proposal.dataset_id, proposal.waiting, proposal.waiting
            waiting = rpc.broker.keys.segments(tx, *span)
        return quorum.sign(tx, request, certificate, waiting)

    return await change_and_stop_runs(rpc, sign)


HANDLERS: dict[str, Handler] = {
    "RequestGrant": transactional(grant_requests.request_grant),
    "ListGrantRequests": transactional(grant_requests.list_requests),
    "WithdrawGrantRequest": transactional(grant_requests.withdraw),
    "DeclineGrantRequest": transactional(grant_requests.decline),
    "ProposeGrants": transactional(grant_requests.propose_grants),
    "GetOwners": transactional(owners.get_owners),
    "ProposeOwners": transactional(owners.propose_owners),
    "AdoptDataset": transactional(owners.adopt),
    "MergeProposals": transactional(quorum.merge),
    "ListProposals": transactional(quorum.list_proposals),
    "GetProposal": transactional(quorum.get_proposal),
    "SignProposal": sign_proposal,
    "WithdrawProposal": transactional(quorum.withdraw),
}

"""ReviewService: owners, requests and proposals."""

from strongroom_host.broker.api.revocation import change_and_stop_runs
from strongroom_host.broker.api.rpc import Handler, Rpc, transactional, uninterrupted
from strongroom_host.broker.core.governance import grant_requests, owners, quorum
from strongroom_host.broker.data import dataset_uploads
from strongroom_proto.v1.review_pb2 import SignProposalRequest, SignProposalResponse


@uninterrupted
async def sign_proposal(rpc: Rpc, request: SignProposalRequest) -> SignProposalResponse:
    certificate = rpc.certificate
    layer = await rpc.consult(dataset_uploads.proposed_layer, rpc.broker.keys, request.id)
    return await change_and_stop_runs(rpc, lambda tx: quorum.sign(tx, request, certificate, layer))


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

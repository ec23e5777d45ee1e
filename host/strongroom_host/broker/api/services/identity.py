"""IdentityService: identities, their certificates and their invitations."""

from strongroom_host.broker.api.rpc import (
    Broker,
    Handler,
    Rpc,
    transactional,
    uninterrupted,
    with_keys,
)
from strongroom_host.broker.core.catalog import identities
from strongroom_host.broker.keys import certificates
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import identity_pb2 as pb


@uninterrupted
async def revoke_identity(rpc: Rpc, request: pb.RevokeIdentityRequest) -> pb.RevokeIdentityResponse:
    response = await rpc.transact(identities.revoke_identity, request)
    cut_off(rpc.broker, response.identity)
    return response


def cut_off(broker: Broker, identity: pb.Identity) -> None:
    broker.workers.dismiss(identity.id)
    message = f"The identity '{identity.name}' has been revoked."
    broker.runner.stop_all_of(identity.id, StrongroomError(Code.UNAUTHENTICATED, message))


HANDLERS: dict[str, Handler] = {
    "CreateIdentity": with_keys(certificates.create_identity),
    "AcceptInvitation": with_keys(certificates.accept_invitation),
    "RenewCertificate": with_keys(certificates.renew_certificate),
    "RevokeIdentity": revoke_identity,
    "ListIdentities": transactional(identities.list_identities),
}

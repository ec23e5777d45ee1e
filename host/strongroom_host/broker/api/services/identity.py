"""IdentityService: identities, their certificates and their invitations."""

from strongroom_host.broker.api.rpc import (
    Broker,
    Handler,
    Rpc,
    transactional,
    uninterrupted,
    with_keys,
)
from strongroom_host.broker.core.catalog import identities, sso_identities
from strongroom_host.broker.core.policy import decisions
from strongroom_host.broker.core.transaction import BROKER, Actor, Transaction, new_id
from strongroom_host.broker.keys import certificates
from strongroom_host.broker.keys.ca import requested_key
from strongroom_host.broker.settings.sso import SignedToken
from strongroom_proto.errors import REFUSED, Code, StrongroomError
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


async def list_issuers(rpc: Rpc, _: pb.ListIssuersRequest) -> pb.ListIssuersResponse:
    settings = rpc.broker.store.settings
    response = pb.ListIssuersResponse(sealed=bool(settings.sealed))
    for name, issuer in settings.sso.root.items():
        if issuer.client_id:
            response.issuers.add(
                name=name,
                url=issuer.issuer,
                client_id=issuer.client_id,
                tower_client_id=issuer.tower_client_id,
                scopes=issuer.scopes,
                ca_certificates=rpc.broker.issuers.ca_of(issuer),
            )
    return response


async def sign_in(rpc: Rpc, request: pb.SignInRequest) -> pb.SignInResponse:
    broker, key = rpc.broker, requested_key(request.csr)
    token = await broker.issuers.verify(request.token)
    try:
        outcome = await broker.store.consult(BROKER, certificates.sign_in, broker.keys, token, key)
    except StrongroomError as error:
        outcome = error
    if isinstance(outcome, StrongroomError):
        raise await _logged(broker, token, outcome)
    return outcome


async def _logged(broker: Broker, token: SignedToken, error: StrongroomError) -> StrongroomError:
    """Only for a known subject, as a public issuer signs for strangers too. And only once for each
    token, or whoever found an old one could fill the log."""
    issuer = broker.store.settings.sso.root[token.table]
    holder = sso_identities.holder_of(broker.store.last_seen, issuer, token)
    if not holder or error.code.exit_code != REFUSED or not broker.issuers.is_first_refusal(token):
        return error
    actor = Actor(holder.id, holder.name)
    if busy := await broker.rates.pace_refusal(actor):
        return busy
    error.run_id = await broker.store.transact(actor, _log_refusal, error)
    return error


def _log_refusal(tx: Transaction, error: StrongroomError) -> str:
    facts = decisions.refusal_for_the_log(tx, error) | {"names": {tx.actor.id: tx.actor.name}}
    receipt = new_id("call")
    tx.log("call.refused", receipt=receipt, method="SignIn", certificate="", **facts)
    return receipt


HANDLERS: dict[str, Handler] = {
    "CreateIdentity": with_keys(certificates.create_identity),
    "AcceptInvitation": with_keys(certificates.accept_invitation),
    "RenewCertificate": with_keys(certificates.renew_certificate),
    "ListIssuers": list_issuers,
    "SignIn": sign_in,
    "RevokeIdentity": revoke_identity,
    "ListIdentities": transactional(identities.list_identities),
}

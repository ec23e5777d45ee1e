"""SecretService: small values, each with a policy of its own."""

from strongroom_host.broker.api.rpc import Handler, Rpc, transactional
from strongroom_host.broker.core.catalog import secrets
from strongroom_proto.v1.secret_pb2 import CreateSecretRequest, CreateSecretResponse


async def create_secret(rpc: Rpc, request: CreateSecretRequest) -> CreateSecretResponse:
    if request.HasField("vault") and not rpc.broker.stewards:  # the core says why not
        rpc.broker.keys.keyring.custodies.require_secrets()
    return await rpc.transact(secrets.create_secret, request)


HANDLERS: dict[str, Handler] = {
    "CreateSecret": create_secret,
    "DeleteSecret": transactional(secrets.delete_secret),
    "ListSecrets": transactional(secrets.list_secrets),
}

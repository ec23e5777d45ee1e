"""DestinationService: the servers that agents may call."""

import asyncio

from strongroom_host.broker import clock
from strongroom_host.broker.api.rpc import Broker, Handler, Rpc, transactional, uninterrupted
from strongroom_host.broker.core.catalog import destinations
from strongroom_host.broker.core.governance import grant_edits
from strongroom_host.broker.data import secret_values
from strongroom_host.broker.keys import tokens
from strongroom_host.gateway.sender import Sender
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import destination_pb2 as pb

_REGISTRATION_SECONDS = 60


async def create_destination(
    rpc: Rpc, request: pb.CreateDestinationRequest
) -> pb.CreateDestinationResponse:
    store, keys = rpc.broker.store, rpc.broker.keys
    destination, used = await rpc.consult(destinations.propose, request.destination)
    values = await secret_values.read(keys, await rpc.consult(secret_values.opened, keys, used))
    destinations.require_fit(destination, values)
    if (settings := destination.settings).mcp:
        sender = Sender(destination, store.settings.gateway_proxy, clock.now)
        values["jwt"] = tokens.mint(
            keys.committed,
            store.constants.simulated,
            settings.url,
            {"sub": rpc.actor.id, "caller": rpc.actor.name},
        )
        try:
            async with asyncio.timeout(_REGISTRATION_SECONDS):
                settings.tools.extend(await (await sender.mcp(values)).tools())
        except TimeoutError:
            raise StrongroomError(
                Code.DESTINATION_FAILED, "The server did not list its tools in time."
            ) from None
        finally:
            await sender.close()
    return await rpc.transact(destinations.register, destination)


@uninterrupted
async def delete_destination(
    rpc: Rpc, request: pb.DeleteDestinationRequest
) -> pb.DeleteDestinationResponse:
    await drop_calls_to(rpc.broker, await rpc.transact(destinations.delete, request.name))
    return pb.DeleteDestinationResponse()


async def drop_calls_to(broker: Broker, destination_id: str) -> None:
    for active in broker.runner.active.values():
        active.drop_calls_to(destination_id)
    await broker.runner.senders.drop(destination_id)


async def get_jwks(rpc: Rpc, _: object) -> pb.GetJwksResponse:
    keys = rpc.broker.keys.committed
    return pb.GetJwksResponse(jwks=tokens.jwks(keys), issuer=keys.log_key.origin)


HANDLERS: dict[str, Handler] = {
    "CreateDestination": create_destination,
    "DeleteDestination": delete_destination,
    "ListDestinations": transactional(destinations.list_destinations),
    "AllowDestination": transactional(grant_edits.allow_destination),
    "GetJwks": get_jwks,
}

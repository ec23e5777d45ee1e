"""CustodyService: where the master key is kept, and rotating it."""

import asyncio

from strongroom_host.broker.api.rpc import Handler, Rpc
from strongroom_host.broker.operations import master_key_rotation
from strongroom_proto.v1 import custody_pb2 as pb


async def get_custody(rpc: Rpc, _: object) -> pb.GetCustodyResponse:
    return pb.GetCustodyResponse(
        custody=await rpc.consult(master_key_rotation.describe, rpc.broker.keys.keyring)
    )


async def rotate_master_key(rpc: Rpc, _: object) -> pb.RotateMasterKeyResponse:
    begun = await asyncio.shield(
        master_key_rotation.begin_rotation(rpc.broker.store, rpc.broker.keys.keyring, rpc.actor)
    )
    return pb.RotateMasterKeyResponse(
        begun=begun,
        custody=await rpc.consult(master_key_rotation.describe, rpc.broker.keys.keyring),
    )


HANDLERS: dict[str, Handler] = {
    "GetCustody": get_custody,
    "RotateMasterKey": rotate_master_key,
}

"""CustodyService: where the master key is kept, and rotating it."""

from strongroom_host.broker.api.rpc import Handler, Rpc, uninterrupted
from strongroom_host.broker.operations import master_key_rotation
from strongroom_proto.v1 import custody_pb2 as pb


async def get_custody(rpc: Rpc, _: object) -> pb.GetCustodyResponse:
    custody = await rpc.consult(master_key_rotation.describe, rpc.broker.keys.keyring)
    return pb.GetCustodyResponse(custody=custody)


@uninterrupted
async def rotate_master_key(rpc: Rpc, _: object) -> pb.RotateMasterKeyResponse:
    keyring = rpc.broker.keys.keyring
    begun = await master_key_rotation.begin_rotation(rpc.broker.store, keyring, rpc.actor)
    custody = await rpc.consult(master_key_rotation.describe, keyring)
    return pb.RotateMasterKeyResponse(begun=begun, custody=custody)


HANDLERS: dict[str, Handler] = {
    "GetCustody": get_custody,
    "RotateMasterKey": rotate_master_key,
}

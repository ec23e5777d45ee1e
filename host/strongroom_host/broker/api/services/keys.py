"""KeysService: the broker's own keys."""

import asyncio

from strongroom_host.broker.api.rpc import Handler, Rpc, with_keys
from strongroom_host.broker.execution.workers import Use
from strongroom_host.broker.keys import certificates
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.operations import key_rotation
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_proto.v1 import keys_pb2 as pb


async def _rotate(rpc: Rpc, request: pb.RotateKeyRequest) -> pb.RotateKeyResponse:
    keys = rpc.broker.keys
    await rpc.transact(key_rotation.rotate, keys, request)
    await keys.refresh(rpc.broker.store)
    listed = await rpc.consult(key_rotation.list_keys, keys)
    return pb.RotateKeyResponse(key=[key for key in listed.keys if key.kind == request.kind][-1])


def _get_authority(tx: StoreTransaction, keys: Keys, _: object) -> pb.GetAuthorityResponse:
    return pb.GetAuthorityResponse(ca_certificate=certificates.ca_pem(tx, keys))


async def _retire(rpc: Rpc, request: pb.RetireAuthoritiesRequest) -> pb.RetireAuthoritiesResponse:
    store, workers = rpc.broker.store, rpc.broker.workers
    own = (
        worker for worker in workers.attached if worker.actor.id == store.constants.embedded_worker
    )
    busy = any(worker.busy_slots or worker.count(Use.SESSION) for worker in own)
    response, restarts = await rpc.transact(key_rotation.retire, request.force, busy)
    # Each tries to attach again, is refused and ends. `serve` starts another embedded worker.
    for attached in workers.attached:
        if attached.actor.name in response.locked_out or (
            restarts and attached.actor.id == store.constants.embedded_worker
        ):
            workers.dismiss(attached.actor.id)
    await rpc.broker.keys.refresh(store)
    return response


HANDLERS: dict[str, Handler] = {
    "ListKeys": with_keys(key_rotation.list_keys),
    "RotateKey": lambda rpc, request: asyncio.shield(_rotate(rpc, request)),
    "RetireAuthorities": lambda rpc, request: asyncio.shield(_retire(rpc, request)),
    "GetAuthority": with_keys(_get_authority),
}

"""KeysService: the broker's own keys."""

from strongroom_host.broker.api.rpc import Handler, Rpc, uninterrupted, with_keys
from strongroom_host.broker.execution.workers import Use
from strongroom_host.broker.keys import certificates
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.operations import key_rotation
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_proto.v1 import keys_pb2 as pb


@uninterrupted
async def _rotate(rpc: Rpc, request: pb.RotateKeyRequest) -> pb.RotateKeyResponse:
    keys = rpc.broker.keys
    await rpc.transact(key_rotation.rotate, keys, request)
    await keys.refresh(rpc.broker.store)
    listed = await rpc.consult(key_rotation.list_keys, keys)
    return pb.RotateKeyResponse(key=[key for key in listed.keys if key.kind == request.kind][-1])


def _get_authority(tx: StoreTransaction, keys: Keys, _: object) -> pb.GetAuthorityResponse:
    return pb.GetAuthorityResponse(ca_certificate=certificates.ca_pem(tx, keys))


@uninterrupted
async def _retire(rpc: Rpc, request: pb.RetireAuthoritiesRequest) -> pb.RetireAuthoritiesResponse:
    store, workers = rpc.broker.store, rpc.broker.workers
    embedded = store.constants.embedded_worker
    own = (worker for worker in workers.attached if worker.actor.id == embedded)
    busy = any(worker.busy_slots or worker.count(Use.SESSION) for worker in own)
    response, restarts = await rpc.transact(key_rotation.retire, request.force, busy)
    # Each tries to attach again, is refused and ends. `serve` starts another embedded worker.
    for actor in [worker.actor for worker in workers.attached]:
        if actor.name in response.locked_out or (restarts and actor.id == embedded):
            workers.dismiss(actor.id)
    await rpc.broker.keys.refresh(store)
    return response


HANDLERS: dict[str, Handler] = {
    "ListKeys": with_keys(key_rotation.list_keys),
    "RotateKey": _rotate,
    "RetireAuthorities": _retire,
    "GetAuthority": with_keys(_get_authority),
}

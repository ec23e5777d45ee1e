"""BrokerService: how the broker is."""

from contextlib import suppress
from functools import cache, partial
from importlib.metadata import version

from google.protobuf.message import DecodeError

from strongroom_host.broker.api.rpc import Broker, Handler, Rpc
from strongroom_host.broker.core.catalog import collateral, identities
from strongroom_host.broker.core.governance import rebuilds, restore_lock
from strongroom_host.broker.core.runs import idempotency
from strongroom_host.broker.execution.workers import Use
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.operations import master_key_rotation
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_proto.v1 import broker_pb2
from strongroom_proto.v1.access_pb2 import ROLE_WORKER

_version = cache(partial(version, "strongroom"))


async def get_status(rpc: Rpc, _: object) -> broker_pb2.GetStatusResponse:
    broker = rpc.broker
    response = await rpc.consult(_as_stored, broker.keys)
    response.unready.extend(await broker.readiness.fresh_reasons())
    response.brokers = 1 + len(peers := broker.members.peers)
    response.MergeFrom(own_workers(broker))
    if stewards := broker.stewards:
        response.sealed, response.measurement = True, stewards.measurement
        response.threshold, missing = stewards.council.threshold, stewards.missing
        for key in stewards.council.stewards:
            response.stewards.add(name=key.name, key=str(key), missing=key.name in missing)
    for peer in peers:
        with suppress(DecodeError):  # nothing vouches for it
            response.workers.extend(broker_pb2.GetStatusResponse.FromString(peer.workers).workers)
    return response


def _as_stored(tx: StoreTransaction, keys: Keys) -> broker_pb2.GetStatusResponse:
    warnings = collateral.warnings(tx) + master_key_rotation.warnings(tx, keys.keyring)
    warnings += restore_lock.warnings(tx)
    return broker_pb2.GetStatusResponse(
        version=_version(),
        simulated=tx.constants.simulated,
        root=tx.constants.root.hex(),
        key=keys.broker_key.hex(),
        warnings=filter(None, [*warnings, tx.process.stale_default]),
        custody_unavailable=not keys.keyring.available,
        identity=identities.describe(tx, tx.actor.id),
        history=idempotency.history(tx),
        # A worker may not list agents.
        stale_bases=() if tx.actor.roles == {ROLE_WORKER} else rebuilds.stale_bases(tx),
    )


def own_workers(broker: Broker) -> broker_pb2.GetStatusResponse:
    response = broker_pb2.GetStatusResponse()
    for worker in broker.workers.attached:
        response.workers.add(
            name=worker.actor.name,
            backend=worker.claims.backend,
            jail=worker.claims.jail,
            slots=worker.slots,
            busy_slots=worker.busy_slots,
            memory_bytes=worker.claims.memory_bytes,
            reserved_bytes=worker.reserved(*Use),
            warm_enclaves=worker.count(Use.WARM),
            sessions=worker.count(Use.SESSION),
            weaknesses=worker.claims.weaknesses,
            draining=worker.draining,
            benched=worker.benched,
        )
    return response


HANDLERS: dict[str, Handler] = {
    "GetStatus": get_status,
}

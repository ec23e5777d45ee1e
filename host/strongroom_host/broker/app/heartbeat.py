"""What a broker does each second: tells the others how it is, and ends what nobody conducts."""

import asyncio
from contextlib import suppress

from strongroom_host.broker.api.rpc import Broker
from strongroom_host.broker.api.services.broker import own_workers
from strongroom_host.broker.core.runs import orphans
from strongroom_host.broker.core.transaction import BROKER
from strongroom_host.broker.operations.members import BEAT_SECONDS
from strongroom_proto.errors import StrongroomError
from strongroom_proto.v1.pool_pb2 import ListPoolsResponse


async def tend(broker: Broker) -> None:
    runner, missing, lost = broker.runner, set[str](), set[str]()
    while True:
        await asyncio.sleep(BEAT_SECONDS)
        with suppress(StrongroomError):  # readiness says that the store is failing
            await beat(broker)
            own = await broker.store.consult(BROKER, orphans.end, lost)
            now = {
                run_id
                for run_id in own
                if run_id not in runner.active and not runner.sessions.has(run_id)
            }
            missing, lost = now, now & missing  # twice, as one may be just beginning or ending


async def beat(broker: Broker) -> None:
    if broker.store.bucket:
        queue = broker.runner.queue
        able = queue.usable and not broker.readiness.reasons()
        pools = ListPoolsResponse(pools=broker.runner.pools.describe()).SerializeToString()
        workers = own_workers(broker).SerializeToString()
        await broker.members.beat(queue.room if able else None, workers, pools)
        broker.peers.keep_only({peer.address for peer in broker.members.peers})

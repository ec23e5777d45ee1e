"""The loops by which a broker tells the others how it is, and follows what they have done."""

import asyncio
from contextlib import suppress
from typing import Any

from strongroom_host.broker.api.rpc import Broker
from strongroom_host.broker.api.services.broker import own_workers
from strongroom_host.broker.api.services.destination import drop_calls_to
from strongroom_host.broker.api.services.identity import cut_off
from strongroom_host.broker.api.services.lifecycle import end_backups
from strongroom_host.broker.core.catalog import identities
from strongroom_host.broker.core.records.installation import Tail
from strongroom_host.broker.core.runs import orphans, run_records
from strongroom_host.broker.core.transaction import BROKER
from strongroom_host.broker.operations.members import BEAT_SECONDS
from strongroom_host.broker.store import log
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_proto.errors import StrongroomError
from strongroom_proto.v1.pool_pb2 import ListPoolsResponse

_TICK = 0.1
_KINDS = (
    *("run.failed", "run.refused", "session.ended", "approval.granted", "approval.denied"),
    *("identity.revoked", "destination.deleted", "dataset.destroyed"),
)


async def keep_beating(broker: Broker) -> None:
    """Also ends the runs that nobody conducts, as a broker that is alone must too."""
    runner, missing, lost = broker.runner, set[str](), set[str]()
    while True:
        await asyncio.sleep(BEAT_SECONDS)
        with suppress(StrongroomError):  # readiness says that the store is failing
            await beat(broker)
            own = await broker.store.consult(BROKER, orphans.end, lost)
            inactive = (run_id for run_id in own if run_id not in runner.active)
            now = {run_id for run_id in inactive if not runner.sessions.has(run_id)}
            missing, lost = now, now & missing  # twice, as one may be just beginning or ending


async def beat(broker: Broker) -> None:
    if broker.store.bucket:
        queue = broker.runner.queue
        able = queue.usable and not broker.readiness.reasons()
        pools = ListPoolsResponse(pools=broker.runner.pools.describe()).SerializeToString()
        workers = own_workers(broker).SerializeToString()
        await broker.members.beat(queue.room if able else None, workers, pools)
        broker.peers.keep_only({peer.address for peer in broker.members.peers})


async def follow_peers(broker: Broker) -> None:
    """Reads in the log what other brokers have done, and does to this one's runs what they cannot.

    The authority already refuses such a run everything. This frees its enclave and wakes who waits.
    """
    start = broker.store.last_seen.get(Tail).size
    while broker.store.bucket:
        with suppress(StrongroomError):  # it goes on from the same place
            if (await broker.store.current()).get(Tail).size > start:
                end, entries = await broker.store.consult(BROKER, _since, start)
                for entry in entries:
                    await _heed(broker, entry)
                start = end
        await asyncio.sleep(_TICK)


def _since(tx: StoreTransaction, start: int) -> tuple[int, list[dict[str, Any]]]:
    return tx.tail.size, log.entries_since(tx.rows, start, _KINDS)


async def _heed(broker: Broker, entry: dict[str, Any]) -> None:
    store, runner = broker.store, broker.runner
    match entry["kind"]:
        case "run.failed" | "run.refused" if entry["run"] in runner.active:
            why = await store.consult(BROKER, run_records.why_it_ended, entry["run"])
            runner.stop(entry["run"], why)
        case "session.ended":
            runner.sessions.ended_elsewhere(entry["session"])
        case "approval.granted" | "approval.denied":
            runner.desk.wake(entry["approval"])
        case "identity.revoked":
            identity = await store.consult(BROKER, identities.describe, entry["identity"])
            cut_off(broker, identity)
        case "destination.deleted":
            await drop_calls_to(broker, entry["destination"])
        case "dataset.destroyed":
            await end_backups()

"""Reads in the log what other brokers have done, and does to this one's runs what they could not.

The authority already refuses such a run everything. This frees its enclave, and wakes who waits.
"""

import asyncio
from contextlib import suppress
from typing import Any

from strongroom_host.broker.api.rpc import Broker
from strongroom_host.broker.api.services.destination import drop_calls_to
from strongroom_host.broker.api.services.identity import cut_off
from strongroom_host.broker.api.services.lifecycle import end_backups
from strongroom_host.broker.core.catalog import identities
from strongroom_host.broker.core.records import Tail
from strongroom_host.broker.core.runs import run_records
from strongroom_host.broker.core.transaction import BROKER
from strongroom_host.broker.store import log
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_proto.errors import StrongroomError

_TICK = 0.1
_KINDS = (
    *("run.failed", "run.refused", "session.ended", "approval.granted", "approval.denied"),
    *("identity.revoked", "destination.deleted", "dataset.destroyed"),
)


async def tend(broker: Broker) -> None:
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
            runner.stop(
                entry["run"], await store.consult(BROKER, run_records.why_it_ended, entry["run"])
            )
        case "session.ended":
            runner.sessions.ended_elsewhere(entry["session"])
        case "approval.granted" | "approval.denied":
            runner.desk.wake(entry["approval"])
        case "identity.revoked":
            identity = await store.consult(BROKER, identities.describe, entry["identity"])
            cut_off(broker, identity)
        case "destination.deleted":
            drop_calls_to(broker, entry["destination"])
        case "dataset.destroyed":
            await end_backups()

"""The log, and the keys that sign it, as a broker gives them."""

import json
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from strongroom._broker.connection import Connection, pages
from strongroom._broker.witness import Witness
from strongroom_attestation.log.replay import checkpoint_line
from strongroom_attestation.receipt.documents import Trust
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1.access_pb2 import ROLE_ADMIN, ROLE_AUDITOR
from strongroom_proto.v1.broker_pb2 import GetStatusRequest
from strongroom_proto.v1.log_pb2 import ListLogEntriesRequest, ReadLogRequest

_SUBJECTS = (
    *("name", "method", "part", "identity", "identity_id", "scope", "dataset", "secret"),
    *("session", "agent", "mrenclave", "backup", "base", "measurement"),
)


def brokers_trust(broker: Connection) -> Trust:
    status = broker.broker.GetStatus(GetStatusRequest())
    return Trust(Witness(broker).key, status.key, status.root * status.simulated)


def brokers_lines(broker: Connection, start: int = 0) -> Iterator[bytes]:
    """As an export has them."""
    with broker.errors():
        for batch in broker.log.ReadLog(ReadLogRequest(start_index=start)):
            yield from (f"{entry}\n".encode() for entry in batch.entries)
            if batch.checkpoint:
                yield checkpoint_line(batch.checkpoint)


def entries(
    broker: Connection, within: tuple[datetime, datetime] | None = None, **filters: Any
) -> Iterator[dict[str, Any]]:
    """On the broker's word."""
    request = ListLogEntriesRequest(page_size=500, **filters)
    if within:
        request.start_time.FromDatetime(within[0])
        request.end_time.FromDatetime(within[1])
    for page in pages(broker.log.ListLogEntries, request):
        yield from map(json.loads, page.entries)


def entry(broker: Connection, index: int) -> dict[str, Any]:
    """On the broker's word. An owner cannot seek, and searches the entries that are theirs."""
    roles = broker.broker.GetStatus(GetStatusRequest()).identity.roles
    near: Iterator[dict[str, Any]] = iter(())
    if ROLE_ADMIN not in roles and ROLE_AUDITOR not in roles:
        near = (entry for entry in entries(broker, newest_first=True) if entry["index"] <= index)
    elif 0 <= index < Witness(broker).look().size:
        near = map(json.loads, brokers_lines(broker, index))
    if (found := next(near, {})).get("index") != index:
        message = f"The log has no entry {index} that you may read."
        raise StrongroomError(Code.NOT_FOUND, message, "See `strongroom log list`.")
    return found


def row(entry: Mapping[str, Any]) -> dict[str, Any]:
    about = map(entry.get, _SUBJECTS)
    names = entry.get("names", {})
    return {
        "index": entry["index"],
        "time": f"{entry['time'][:19]}Z",
        "kind": entry["kind"],
        "actor": names.get(entry["actor"], entry["actor"]),
        "receipt": entry.get("receipt", ""),
        "about": entry.get("url")
        or ", ".join(name for key, name in names.items() if key != entry["actor"])
        or next(filter(None, about), ""),
        "reason": entry.get("reason") or entry.get("problem", ""),
    }

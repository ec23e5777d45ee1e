"""Log entries as OCSF events, for a SIEM."""

import json
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from strongroom._audit import broker_log
from strongroom._broker.connection import Connection
from strongroom_attestation.log import merkle
from strongroom_attestation.receipt.documents import read_document, write_document
from strongroom_cli.arguments.inputs import read_bytes
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.private import write_private

OCSF = "1.2.0"

_API_ACTIVITY, _APPLICATION = 6003, 6
_CREATE, _READ, _UPDATE, _DELETE, _OTHER = 1, 2, 3, 4, 99
_ACTIVITIES = {
    **dict.fromkeys(("created", "added", "issued", "stored", "written", "delegated"), _CREATE),
    **dict.fromkeys(("released", "read", "revealed", "succeeded"), _READ),
    **dict.fromkeys(("changed", "shared", "signed", "superseded"), _UPDATE),
    **dict.fromkeys(("revoked", "deleted", "destroyed", "erased", "collected"), _DELETE),
}
_SEVERITIES = {"failed": 2, "refused": 3, "denied": 3, "rejected": 4, "raised": 4, "lost": 4}
_RESOURCES = ("dataset", "secret", "scope", "agent", "destination")
_BULKY = ("quote", "kem_key", "public_key", "signing_key", "statement", "decisions", "envelope")


class Feed:
    """The cursor is the next index and the last entry's hash, so that a gap or a fork shows."""

    def __init__(self, cursor: Path | None) -> None:
        self._cursor, self._next, self._previous = cursor, 0, ""
        if cursor and cursor.exists():
            kept = read_document(read_bytes(cursor, 4096), "cursor", {"next": int, "previous": str})
            self._next, self._previous = kept["next"], kept["previous"]

    def print_new(self, broker: Connection) -> None:
        with broker.errors():
            trust = broker_log.brokers_trust(broker)
        start = self._next
        try:
            for line in broker_log.brokers_lines(broker, start):
                if isinstance(entry := json.loads(line), str):
                    if (size := trust.log_key.open(entry).size) < self._next:
                        raise merkle.rolled_back(self._next, size)
                    if size > self._next:
                        raise self._gap()
                    continue
                if entry["index"] != self._next:
                    raise self._gap()
                if entry["previous"] != self._previous:
                    raise merkle.forked(self._next)
                event = to_ocsf(entry, trust.log_key.origin, bool(trust.simulated_root))
                print(json.dumps(event), flush=True)
                self._next, self._previous = self._next + 1, merkle.leaf_hash(line[:-1]).hex()
        finally:
            if self._cursor and self._next != start:
                kept = write_document("cursor", next=self._next, previous=self._previous)
                write_private(self._cursor, kept)

    def _gap(self) -> StrongroomError:
        return StrongroomError(Code.LOG_REWRITTEN, f"Entry {self._next} was dropped.")


def to_ocsf(entry: Mapping[str, Any], origin: str, simulated: bool) -> dict[str, Any]:
    kind, verb = entry["kind"], entry["kind"].partition(".")[2]
    activity = _ACTIVITIES.get(verb, _OTHER)
    failed = verb in ("refused", "rejected", "failed", "denied", "lapsed", "lost")
    resources = [dataset_id for dataset_id, _ in entry.get("inputs", {}).values()]
    resources += [decision["scope"] for decision in entry.get("decisions", ())]
    resources += [entry[field] for field in _RESOURCES if field in entry]
    metadata = {
        "version": OCSF,
        "product": {"name": "Strongroom", "vendor_name": "Strongroom"},
        "log_name": origin,
        "sequence": entry["index"],
        "uid": f"{origin}/{entry['index']}",
        "labels": ["simulated"] * simulated,
    }
    if story := entry.get("run") or entry.get("receipt"):
        metadata["correlation_uid"] = story
    return {
        "class_uid": _API_ACTIVITY,
        "category_uid": _APPLICATION,
        "activity_id": activity,
        **({"activity_name": verb} if activity == _OTHER else {}),
        "type_uid": _API_ACTIVITY * 100 + activity,
        "time": int(datetime.fromisoformat(entry["time"]).timestamp() * 1000),
        "severity_id": _SEVERITIES.get(verb, 1),
        "status_id": 2 if failed else 1,
        **({"status_code": entry["reason"]} if "reason" in entry else {}),
        "metadata": metadata,
        "api": {"operation": kind},
        "actor": {"user": {"uid": entry["actor"]}},
        "src_endpoint": {"uid": entry["actor"]},  # the log keeps identities, and no addresses
        "resources": [{"uid": resource} for resource in dict.fromkeys(resources)],
        "unmapped": {name: value for name, value in entry.items() if name not in _BULKY},
    }

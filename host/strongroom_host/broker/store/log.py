"""The log's tree as stored. Each whole subtree's hash is kept, so a proof reads few rows."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

from strongroom_attestation.log import merkle
from strongroom_attestation.log.checkpoint import Checkpoint
from strongroom_attestation.log.merkle import Range
from strongroom_host.broker.core.records.installation import Tail
from strongroom_host.broker.core.transaction import lost
from strongroom_host.broker.store.database import Rows, batches, placeholders
from strongroom_proto.errors import Code, StrongroomError

Read = Callable[..., Rows]  # given SQL, and then its values


def hashes(read: Read, ranges: Sequence[Range], known: Mapping[Range, bytes] = {}) -> list[bytes]:
    """As the table has them, so they may be wrong. It is not asked for `known` subtrees."""
    subtrees = [[*merkle.whole_subtrees(*span)] for span in ranges]
    parts = [[*map(position, spans)] for spans in subtrees]
    found = {position(one): known[one] for spans in subtrees for one in spans if one in known}
    for batch in batches(
        (wanted := {at for positions in parts for at in positions}) - found.keys()
    ):
        query = f"SELECT position, hash FROM log_nodes WHERE position IN ({placeholders(batch)})"  # noqa: S608
        found |= {at: node for at, node in read(query, *batch) if isinstance(node, bytes)}
    if len(found) < len(wanted):
        raise StrongroomError(Code.LOG_REWRITTEN, "Part of the log's tree is gone from the store.")
    return [merkle.joined([found[at] for at in positions]) for positions in parts]


def prefix(read: Read, tail: Tail | Checkpoint, size: int) -> tuple[bytes, list[bytes]]:
    """The root of the log's first entries, and the proof that `tail` extends it, checked."""
    if size == tail.size:
        return tail.root, []
    root, *proof = hashes(read, [(0, size), *merkle.consistency_ranges(size, tail.size)])
    try:
        merkle.verify_consistency(size, root, tail.size, tail.root, proof)
    except StrongroomError:
        message = "The log's tree in the store is not the one that the broker built."
        raise StrongroomError(Code.LOG_REWRITTEN, message) from None
    return root, proof


def time_of_the_last(read: Read, tail: Tail) -> datetime:
    for (entry,) in read("SELECT entry FROM log WHERE seq = ?", tail.size - 1):
        if merkle.leaf_hash(str(entry).encode()) == tail.leaf:
            return datetime.fromisoformat(json.loads(entry)["time"])
    raise lost("the last entry of its log")


def position(subtree: Range) -> int:
    """Its place when the tree is read from left to right."""
    return sum(subtree) - 1


def entries_since(read: Read, start: int, kinds: Sequence[str]) -> list[dict[str, Any]]:
    """As the table has them, so they are only news: nothing may be permitted on their strength."""
    query = f"SELECT entry FROM log WHERE seq >= ? AND kind IN ({placeholders(kinds)}) ORDER BY seq"  # noqa: S608
    try:
        return [dict(json.loads(entry)) for (entry,) in read(query, start, *kinds)]
    except (ValueError, TypeError):
        raise lost("an entry of its log") from None

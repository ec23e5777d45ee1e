"""The log as stored: entries, the tree over them, and the texts that they cite.

Each whole subtree's hash is kept, so an append or a proof touches a logarithmic number of rows.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, bindparam, func, select

from strongroom_attestation.log import merkle
from strongroom_attestation.log.merkle import Range
from strongroom_attestation.log.replay import FORMAT, ends_a_receipt
from strongroom_host.broker.store.prepared import Prepared, by
from strongroom_host.broker.store.tables import cited, log, log_nodes, log_tags
from strongroom_proto.errors import Code, StrongroomError

# Leaves have the even positions, so the greatest position is always the last leaf's.
_LAST = Prepared(select(func.max(log_nodes.c.position)))
_NODE = Prepared(select(log_nodes.c.hash).filter_by(position=bindparam("at")))
_OF_A_RECEIPT = select(log.c.seq, log.c.kind).filter_by(receipt=bindparam("id"))
_LATEST = Prepared(_OF_A_RECEIPT.order_by(log.c.seq.desc()).limit(1))
_FIRST = select(func.min(log.c.seq)).filter_by(receipt=bindparam("id")).scalar_subquery()
_TAGS = Prepared(select(log_tags.c.tag, log_tags.c.seq).where(log_tags.c.seq == _FIRST))
_CITED = Prepared(select(cited.c.sha256).filter_by(sha256=bindparam("sha256")))
_TEXT = by(cited, "sha256")
_ADD_ENTRY, _ADD_NODE, _ADD_TAG = (Prepared(it.insert()) for it in (log, log_nodes, log_tags))
_TAGGED = ("actor", "dataset", "secret", "scope", "agent", "mrenclave", "destination")


def size(tx: Connection) -> int:
    ((last,),) = _LAST(tx)
    return 0 if last is None else last // 2 + 1


def append(tx: Connection, facts: dict[str, Any], root: str) -> None:
    """`facts` has a kind, a time and an actor. `root` is for an entry that begins a receipt."""
    index, tags = size(tx), _tags(facts)
    # An entry of a run is about all that the run's first entry is about.
    of_run = _LATEST(tx, id=facts["run"]) if "run" in facts else []
    if of_run:
        known = _TAGS(tx, id=facts["run"])
        tags.update(inherited := {tag for tag, _ in known})
        for tag in facts.get("ancestors", {}).keys() - inherited:  # their owners now have a part
            _ADD_TAG(tx, seq=known[0][1], tag=tag)
    if "receipt" in facts or ("run" in facts and not of_run):
        facts = {"receipt": facts.get("run"), "after": None, "root": root} | facts
    elif of_run and not ends_a_receipt(of_run[0][1]):  # a cancelled enclave may still speak
        facts = {"receipt": facts["run"], "after": of_run[0][0]} | facts

    # The subtrees that this leaf completes, each twice as wide as the last.
    widths = [1 << level for level in range((index + 1 & -(index + 1)).bit_length() - 1)]
    lefts = [(index + 1 - 2 * width, index + 1 - width) for width in widths]
    previous, *siblings = hashes(tx, [(index - 1, index), *lefts]) if index else [b""]
    entry = {"format": FORMAT, "index": index, "previous": previous.hex()} | facts
    text = json.dumps(entry, sort_keys=True, separators=(",", ":"), default=datetime.isoformat)
    nodes = [((index, index + 1), merkle.leaf_hash(text.encode()))]
    for (start, _), left in zip(lefts, siblings, strict=True):
        nodes.append(((start, index + 1), merkle.node_hash(left, nodes[-1][1])))

    columns = {name: facts.get(name) for name in ("kind", "time", "receipt")}
    _ADD_ENTRY(tx, seq=index, entry=text, **columns)
    for subtree, node in nodes:
        _ADD_NODE(tx, position=position(subtree), hash=node)
    for tag in tags:
        _ADD_TAG(tx, seq=index, tag=tag)


def hashes(tx: Connection, ranges: Sequence[Range]) -> list[bytes]:
    parts = [[position(it) for it in merkle.whole_subtrees(*each)] for each in ranges]
    wanted = {at for each in parts for at in each}
    found = {at: node for at in wanted for (node,) in _NODE(tx, at=at)}
    if len(found) < len(wanted):
        raise StrongroomError(Code.LOG_REWRITTEN, "Part of the log's tree is gone from the store.")
    return [merkle.joined([found[at] for at in each]) for each in parts]


def position(subtree: Range) -> int:
    """Its place when the tree is read from left to right."""
    return sum(subtree) - 1


def cite(tx: Connection, text: str) -> str:
    sha256 = hashlib.sha256(text.encode()).hexdigest()
    if not _CITED(tx, sha256=sha256):
        tx.execute(cited.insert(), {"sha256": sha256, "content": text})
    return sha256


def texts(tx: Connection, digests: Iterable[str]) -> dict[str, str]:
    return {row.sha256: row.content for it in sorted(digests) for row in _TEXT(tx, sha256=it)}


def _tags(facts: Mapping[str, Any]) -> set[str]:
    tags = {facts[name] for name in _TAGGED if name in facts}
    tags |= {dataset for dataset, _ in facts.get("inputs", {}).values()}
    tags.update(facts.get("ancestors", ()), facts.get("outputs", {}).values())
    return tags | {it["scope"] for it in facts.get("decisions", ())}

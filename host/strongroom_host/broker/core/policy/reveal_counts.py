"""Remembers which tokens each reveal counter has counted, so that none is counted twice.

A token is remembered by a mark, which is a short hash. A counter's marks are spread over 256
records by their first byte, so revealing a few tokens reads and writes only a few small records.
"""

import hashlib
from collections.abc import Iterable

from strongroom_attestation.log import fold
from strongroom_attestation.policy import counters
from strongroom_attestation.policy.question import OPERATOR
from strongroom_host.broker.core.policy import policies
from strongroom_host.broker.core.records.runs import Revealed
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.pseudonyms import BODY

MAX_REMEMBERED = 2_000_000  # marks per caller
_MARK = 10


def mark_of(token: str) -> bytes:
    """Hashes the token without its kind.

    If one kind's name ends with another's, the same token can be read as either kind.
    """
    return hashlib.sha256(token[-BODY:].encode()).digest()[:_MARK]


def uncounted(tx: Transaction, dataset_id: str, tag: str, marks: Iterable[bytes]) -> list[bytes]:
    """The marks that this counter has not counted. Call `forget_what_has_ended` first."""
    found: list[bytes] = []
    for shard, own in _by_shard(marks).items():
        record = tx.find(Revealed, tx.actor.id, dataset_id, tag, shard)
        known = record.marks if record else b""
        found += own.difference(known[at : at + _MARK] for at in range(0, len(known), _MARK))
    return found


def remember(tx: Transaction, dataset_id: str, tag: str, marks: Iterable[bytes]) -> None:
    period = _present_period(tx, dataset_id, tag)
    for shard, own in _by_shard(marks).items():
        key = tx.actor.id, dataset_id, tag, shard
        record = tx.find(Revealed, *key) or Revealed(*key, period, b"")
        tx.put(record.replace(marks=record.marks + b"".join(sorted(own))))
    remembered = sum(len(record.marks) for record in tx.where(Revealed, caller_id=tx.actor.id))
    if remembered > MAX_REMEMBERED * _MARK:
        message = f"An identity's budgets can count at most {MAX_REMEMBERED:,} tokens at a time."
        hint = "Ask the owners to revoke the --reveal grants whose budgets are used up."
        raise StrongroomError(Code.QUOTA_EXCEEDED, message, hint)


def forget_what_has_ended(tx: Transaction, dataset_id: str) -> None:
    """Drops the actor's marks for past periods, and for revoked grants' totals on this dataset."""
    in_force = {
        tag
        for scope in (dataset_id, OPERATOR)
        for *_, tags in counters.permits_with_counters(policies.in_force(tx, scope).policy)
        for tag in tags
    }
    records = tx.where(Revealed, caller_id=tx.actor.id)
    periods = {key: _present_period(tx, *key) for key in {(r.dataset_id, r.tag) for r in records}}
    for record in records:
        is_revoked = record.dataset_id == dataset_id and record.tag not in in_force
        has_passed = record.period != periods[record.dataset_id, record.tag]
        if has_passed or (is_revoked and not record.period):
            tx.drop(record)


def _present_period(tx: Transaction, dataset_id: str, tag: str) -> str:
    """The period as the counter computes it, so that marks expire exactly when the count resets."""
    count = fold.count_after(tx, dataset_id, tx.actor.id, tag, 0, tx.now)
    return count.name_of(counters.budget_of(tag).rpartition("_")[2])


def _by_shard(marks: Iterable[bytes]) -> dict[int, set[bytes]]:
    found: dict[int, set[bytes]] = {}
    for mark in marks:
        found.setdefault(mark[0], set()).add(mark)
    return found

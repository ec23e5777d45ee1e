"""Idempotency keys: a request that is sent again gets its first run.

A key works for good, from the archive. But only the authority can prove that a key is new, so it
also holds each caller's recent ones. No change to the store can have one of those run twice.
"""

from datetime import timedelta

from strongroom_host.broker.core.records import KeyedRun, Run
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError

RECENT, MAX_RECENT = timedelta(days=7), 10_000  # of one caller

Commitments = tuple[str, str]  # to a request's key, and to all that it asks


def repeated(tx: Transaction, asked: Commitments | None) -> str:
    """The id of the run that the same request began, if there is one."""
    if not asked or not (earlier := tx.recall(KeyedRun, tx.actor.id, asked[0])):
        return ""
    if earlier.spec != asked[1]:
        message = f"That idempotency key belongs to {earlier.run_id}, which asked something else."
        raise StrongroomError(Code.ALREADY_EXISTS, message, "Use a new key for a new request.")
    return earlier.run_id


def claim(tx: Transaction, run: Run) -> None:
    if run.idempotency:
        slot = f"{run.caller_id} {tx.next_number(f'key of {run.caller_id}') % MAX_RECENT}"
        if (oldest := tx.find_by(KeyedRun, slot=slot)) and tx.find(Run, oldest.run_id):
            tx.update(oldest, slot="")  # the archive has it only once its run ends
        else:
            tx.drop(oldest)
        tx.put(_keyed(run).replace(slot=slot))


def settle(tx: Transaction, run: Run) -> None:
    """As a run ends. If it was given nothing, nothing happened, so a retry may start afresh."""
    if run.idempotency and run.release:
        tx.archive(_keyed(run))
    elif run.idempotency:
        tx.drop(_keyed(run))


def forget_old(tx: Transaction) -> None:
    for keyed in tx.every(KeyedRun):
        if keyed.created < tx.now - RECENT and not tx.find(Run, keyed.run_id):
            tx.drop(keyed)


def _keyed(run: Run) -> KeyedRun:
    key, spec = run.idempotency or ("", "")
    return KeyedRun(run.caller_id, key, run.id, spec, run.created)

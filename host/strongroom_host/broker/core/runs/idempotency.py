"""Idempotency keys: a repeated request gets the run that the first request started.

A key works permanently, through the archive. But only the authority can prove that a key is new, so
it also holds each caller's recent keys. No tampering with the store can make a request with a
recent key run twice.
"""

from collections.abc import Callable
from datetime import timedelta

from strongroom_host.broker.core.records.catalog import LastRestore
from strongroom_host.broker.core.records.runs import KeyedRun, Run
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1.run_pb2 import RunSpec
from strongroom_proto.v1.session_pb2 import OpenSessionRequest

RECENT, MAX_RECENT = timedelta(days=7), 10_000  # per caller

# The commitment to a request's key, and the commitments to each form of the request, joined by
# spaces.
Commitments = tuple[str, str]


def commitments(
    commit: Callable[[bytes], str], spec: RunSpec, session: OpenSessionRequest | None
) -> Commitments | None:
    """The commitments for a request, or None if it has no idempotency key.

    A session's call has a second form: the same request as a standalone run. So its key outlives
    the session, and works in any other session that was opened with the same agent and inputs.
    """
    if not spec.idempotency_key:
        return None
    forms = [sent := RunSpec()]
    sent.CopyFrom(spec)
    sent.history = ""  # a precondition, not part of the request's identity
    if session:
        alone = RunSpec(
            agent=session.agent,
            inputs=session.inputs,
            expected_mrenclave=session.expected_mrenclave,
        )
        alone.MergeFrom(sent)
        alone.session_id = ""
        forms.append(alone)
    asked = (commit(form.SerializeToString(deterministic=True)) for form in forms)
    return commit(spec.idempotency_key.encode()), " ".join(asked)


def repeated(tx: Transaction, asked: Commitments | None) -> str:
    """The id of the run that this same request already started, if there is one."""
    if not asked or not (earlier := tx.recall(KeyedRun, tx.actor.id, asked[0])):
        return ""
    if set(earlier.spec.split(" ")).isdisjoint(asked[1].split(" ")):
        message = (
            f"That idempotency key belongs to {earlier.run_id}, which was a different request."
        )
        raise StrongroomError(Code.ALREADY_EXISTS, message, "Use a new key for a new request.")
    return earlier.run_id


def history(tx: Transaction) -> str:
    restore = tx.find(LastRestore)
    return f"restored {restore.time.isoformat()}" if restore else "original"


def require_history(tx: Transaction, expected: str) -> None:
    """Raises if the broker was restored since the client last looked.

    A key that looks new may then have been used after the backup.
    """
    if expected and expected != history(tx):
        message = "The broker was restored, and cannot tell whether this request has already run."
        raise StrongroomError(
            Code.CONFLICT, message, "Check whether it had any effects before you send it again."
        )


def claim(tx: Transaction, run: Run) -> None:
    if run.idempotency:
        slot = f"{run.caller_id} {tx.next_number(f'key of {run.caller_id}') % MAX_RECENT}"
        if (oldest := tx.find_by(KeyedRun, slot=slot)) and tx.find(Run, oldest.run_id):
            tx.update(oldest, slot="")  # keep it, because it is archived only when its run ends
        else:
            tx.drop(oldest)
        tx.put(_keyed(run).replace(slot=slot))


def settle(tx: Transaction, run: Run) -> None:
    """Called when a run ends.

    If nothing was released to the run, its key is dropped, so that a retry starts a new run.
    """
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

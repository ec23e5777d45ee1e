"""Ends runs and sessions that no broker is conducting, so that none stays open forever.

This happens when a broker dies, cannot record the end, or never learns that the start committed.
"""

from collections.abc import Collection

from strongroom_host.broker.core.records.installation import ClusterMember
from strongroom_host.broker.core.records.runs import Run, SessionRecord
from strongroom_host.broker.core.runs import run_records, sessions
from strongroom_host.broker.core.transaction import Transaction
from strongroom_proto.errors import Code, StrongroomError

_UNRECORDED = "The broker could not record how the run or session ended."
_AT_ONCE = 200


def end(tx: Transaction, lost: Collection[str] = ()) -> set[str]:
    """Ends the runs and sessions of brokers that have gone, and this broker's `lost` ones.

    Returns the ids of this broker's other runs and sessions.
    """
    own, ended = set(), 0
    unended: list[Run | SessionRecord] = [*tx.every(Run), *tx.every(SessionRecord)]
    for record in unended:
        if (is_mine := record.broker == tx.process.id) and record.id not in lost:
            own.add(record.id)
        elif not is_mine and tx.find(ClusterMember, record.broker):
            continue
        elif (ended := ended + 1) > _AT_ONCE and tx.process.clustered:
            continue  # other brokers are waiting for the lock
        elif isinstance(record, Run):
            why = _UNRECORDED if is_mine else run_records.STOPPED[1]
            run_records.fail(tx, record.id, StrongroomError(Code.INTERRUPTED, why))
        else:
            why = _UNRECORDED if is_mine else sessions.STOPPED[1]
            sessions.end(tx, record.id, StrongroomError(Code.SESSION_ENDED, why))
    return own

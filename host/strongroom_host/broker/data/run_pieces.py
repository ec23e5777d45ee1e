"""Opens the pieces that a run let out, for its caller's stream."""

from dataclasses import dataclass, field

from strongroom_host.broker.core.runs import pieces, run_records
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_proto.limits import PIECE


@dataclass(frozen=True)
class News:
    is_permitted: bool  # today, for all that has been let out. If not, nothing more is sent
    is_withheld: bool  # the run goes on, or went on, without its stream
    has_ended: bool
    is_elsewhere: bool  # another broker conducts it
    batches: list[bytes] = field(repr=False)


def news(
    tx: StoreTransaction, keys: Keys, run_id: str, after: int | None, is_a_repeat: bool
) -> News:
    """With some of the batches that follow the first `after`. None asks only about permission."""
    run, batches = run_records.visible(tx, run_id), list[bytes]()
    count = run.streamed.batches if run.streamed else 0
    is_permitted = not count
    if count and not pieces.was_stopped(tx, run):
        is_permitted = bool(verdicts := pieces.verdicts_on_reading(tx, run))
        if verdicts and is_a_repeat:
            run_records.log_read(tx, run, pieces.PIECES, verdicts)
    if is_permitted and after is not None:
        size = 0
        while size < PIECE and (number := after + len(batches) + 1) <= count:
            batches.append(keys.open(tx, (pieces.PIECES, run_id, number)))
            size += len(batches[-1])
    is_withheld = bool(run.streamed and run.streamed.is_withheld) or not (is_permitted or run.error)
    is_elsewhere = run.unfinished and run.broker != tx.process.id
    return News(is_permitted, is_withheld, not run.unfinished, is_elsewhere, batches)

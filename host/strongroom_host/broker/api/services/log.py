"""LogService: checkpoints, receipts and entries."""

from collections.abc import Iterator

from strongroom_host.broker.api.rpc import Handler, Rpc, transactional, with_keys
from strongroom_host.broker.operations import audit
from strongroom_proto.limits import PIECE
from strongroom_proto.v1 import log_pb2 as pb


async def get_receipt(rpc: Rpc, request: pb.GetReceiptRequest) -> None:
    draft = await rpc.consult(audit.receipt, rpc.broker.keys, request)
    data = await rpc.broker.receipts.write(draft)
    for start in range(0, len(data), PIECE):
        await rpc.context.write(pb.GetReceiptResponse(data=data[start : start + PIECE]))


async def read_log(rpc: Rpc, request: pb.ReadLogRequest) -> None:
    starts, checkpoint = await rpc.consult(audit.begin_export, rpc.broker.keys, request.start_index)
    for start in starts:
        for reply in _replies(await rpc.consult(audit.batch, start, starts.stop)):
            await rpc.context.write(reply)
    await rpc.context.write(pb.ReadLogResponse(checkpoint=checkpoint))


def _replies(entries: list[str]) -> Iterator[pb.ReadLogResponse]:
    """An upload's entry can have 2 MB, so a batch may not fit in one message."""
    reply, size = pb.ReadLogResponse(), 0
    for entry in entries:
        if size >= PIECE:
            yield reply
            reply, size = pb.ReadLogResponse(), 0
        reply.entries.append(entry)
        size += len(entry)
    yield reply


HANDLERS: dict[str, Handler] = {
    "GetCheckpoint": with_keys(audit.get_checkpoint),
    "GetReceipt": get_receipt,
    "ListLogEntries": transactional(audit.list_entries),
    "CountLogEntries": transactional(audit.count_entries),
    "ReadLog": read_log,
}

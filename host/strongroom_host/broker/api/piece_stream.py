"""Sends a run's pieces to its caller. They are read from the store, so any broker can do it."""

import asyncio
from collections import deque

from strongroom_host.broker.api.rpc import Rpc
from strongroom_host.broker.data import run_pieces
from strongroom_host.broker.execution.active_run import ActiveRun
from strongroom_proto.limits import PIECE
from strongroom_proto.v1 import run_pb2 as pb
from strongroom_wire import pieces

_POLL = 0.1  # seconds, for a run that another broker conducts
_MOST_PIECES = 4096  # in one message


async def send(rpc: Rpc, run_id: str, active: ActiveRun | None, may_be_a_repeat: bool) -> bool:
    """Until no more will come. False if policy has stopped permitting those that were let out.

    Permission is checked before each message, as a slow caller may be far behind the run.
    """
    batches, unsent = 0, deque[bytes]()
    while True:
        more = active.news if active and not active.ended.is_set() else None
        asked = run_id, None if unsent else batches, may_be_a_repeat
        news = await rpc.consult(run_pieces.news, rpc.broker.keys, *asked)
        batches, may_be_a_repeat = batches + len(news.batches), False
        unsent.extend(piece for batch in news.batches for piece in pieces.split(batch))
        if unsent and news.is_permitted:
            await rpc.context.write(_next_message(run_id, unsent))
            continue
        if news.is_withheld:
            await rpc.context.write(pb.StreamRunResponse(run_id=run_id, withheld=True))
        if news.is_withheld or news.has_ended or not (more or news.is_elsewhere):
            return news.is_permitted
        await (more.wait() if more else asyncio.sleep(_POLL))


def _next_message(run_id: str, unsent: deque[bytes]) -> pb.StreamRunResponse:
    message, size = pb.StreamRunResponse(run_id=run_id), 0
    while unsent and size < PIECE and len(message.pieces) < _MOST_PIECES:
        size += len(piece := unsent.popleft())
        if piece.startswith(pieces.JSON):
            message.pieces.add(json=pieces.data_of(piece).decode())
        else:
            message.pieces.add(data=pieces.data_of(piece))
    return message

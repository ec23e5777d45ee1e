"""Passes a call to the broker that has its session's enclave, or has a worker to spare.

That broker authenticates the caller again, and decides everything. A call is sent once, to one
broker. If no answer comes, only the caller can say whether it is safe to repeat.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass

from strongroom_host.broker.api import callers
from strongroom_host.broker.api.rpc import Rpc
from strongroom_host.broker.core.runs import sessions
from strongroom_host.broker.execution.queue import busy
from strongroom_host.broker.operations.members import Peer
from strongroom_proto import status, tracing
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.transport import translate

_WORKER_SECONDS = 3  # in which a worker that is changing brokers turns up
_UNREACHABLE = (
    Code.BROKER_UNREACHABLE,
    "The broker that has this session cannot be reached. Nothing was sent to it.",
    "Try again, or open another session.",
)
_TAKEN_FOR_DEAD = (
    Code.BROKER_UNREACHABLE,
    "This broker is rejoining its cluster, which had marked it as dead. Nothing was carried out.",
    "Try again.",
)
_LOST = (
    Code.BROKER_UNREACHABLE,
    "The broker to which this call was forwarded has not answered. It may have carried out the "
    "call.",
    "See `strongroom runs list`, or repeat the call with the same idempotency key.",
)

STREAMED = object()

# Those that may be passed on, each with the session that it is about.
SESSION_OF: dict[str, Callable[[Any], str]] = {
    "RunAgent": lambda request: request.spec.session_id,
    "StreamRun": lambda request: request.spec.session_id,
    "CreateRun": lambda request: request.spec.session_id,
    "OpenSession": lambda _: "",
    "CloseSession": lambda request: request.id,
}


async def elsewhere(rpc: Rpc, method: MethodDescriptor, request: Any) -> Any:
    """The other broker's response, or None if this one is to serve the call.

    A stream's messages are passed on as they come, and its response is then STREAMED.
    """
    if method.name not in SESSION_OF or rpc.forwarded:
        return None  # even while it drains, as the sender could not have known
    if session_id := SESSION_OF[method.name](request):
        return await _to_its_holder(rpc, method, request, session_id)
    if method.name == "CloseSession":
        return None
    broker, since = rpc.broker, time.monotonic()
    queue = broker.runner.queue
    while broker.members.peers:
        able = queue.usable and not broker.draining.is_set()
        if able and queue.room > 0:
            break
        others = [peer for peer in broker.members.peers if peer.room is not None]
        best = max(others, key=lambda peer: peer.room or 0, default=None)
        if best and (not able or (best.room or 0) > 0):
            if channel := await broker.peers.reach(best.address):
                return await _to_a_spare_worker(rpc, method, request, best, channel)
            best.room = None  # until its next beat
        elif not able and time.monotonic() - since < _WORKER_SECONDS:
            await asyncio.sleep(0.05)
        else:
            break
        if time.monotonic() - since > 2 * _WORKER_SECONDS:
            break
    if broker.draining.is_set():
        raise busy("The broker is stopping.", 1)
    return None


async def _to_its_holder(rpc: Rpc, method: MethodDescriptor, request: Any, session_id: str) -> Any:
    broker = rpc.broker
    if not broker.store.bucket or broker.runner.sessions.has(session_id):
        return None
    address = sessions.holder(broker.store.last_seen, session_id, broker.store.process.id)
    if not address:
        return None
    if channel := await broker.peers.reach(address):
        return await _send(rpc, method, request, channel)
    if method.name == "CloseSession":  # which any broker can record
        return None
    raise StrongroomError(*_UNREACHABLE)


async def _to_a_spare_worker(
    rpc: Rpc, method: MethodDescriptor, request: Any, peer: Peer, channel: grpc.aio.Channel
) -> Any:
    """Its room is known once a beat, and reckoned in between."""

    def reckon(change: int) -> None:
        for member in rpc.broker.members.peers:
            if member.id == peer.id and member.room is not None:
                member.room += change

    reckon(-1)
    try:
        return await _send(rpc, method, request, channel)
    finally:
        reckon(method.name != "CreateRun")


async def _send(rpc: Rpc, method: MethodDescriptor, request: Any, channel: grpc.aio.Channel) -> Any:
    call: Any = (channel.unary_stream if method.server_streaming else channel.unary_unary)(
        f"/{method.containing_service.full_name}/{method.name}",
        type(request).SerializeToString,
        GetMessageClass(method.output_type).FromString,
    )
    metadata = *callers.on_behalf_of(rpc.context), *tracing.metadata()
    sent = call(request, metadata=metadata, timeout=rpc.context.time_remaining())
    rpc.broker.passed_on.add(token := object())
    try:
        if not method.server_streaming:
            return await sent
        while (message := await sent.read()) is not grpc.aio.EOF:
            await rpc.context.write(message)
        return STREAMED
    except grpc.aio.AioRpcError as failure:
        answered = status.TRAILER in failure.trailing_metadata()
        if answered or failure.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            error = translate(failure, "")
            if error.message == callers.NOT_A_BROKER:  # which is no refusal of the caller
                error = StrongroomError(*_TAKEN_FOR_DEAD)
            raise error from None
        raise StrongroomError(*_LOST) from None
    finally:
        sent.cancel()
        rpc.broker.passed_on.remove(token)

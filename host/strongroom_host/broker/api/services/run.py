"""RunService: starting, following, stopping and reading runs."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from strongroom_host.broker.api import piece_stream
from strongroom_host.broker.api.rpc import Handler, Rpc, with_keys
from strongroom_host.broker.core.policy import policies
from strongroom_host.broker.core.runs import run_records
from strongroom_host.broker.core.runs.release import Content
from strongroom_host.broker.data import run_lists, run_parts
from strongroom_host.broker.execution.active_run import ActiveRun
from strongroom_host.broker.execution.runner import DEADLINE
from strongroom_host.broker.execution.shielding import shielded
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.operations import audit
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import PIECE
from strongroom_proto.v1 import run_pb2 as pb
from strongroom_proto.v1.log_pb2 import (
    GetCheckpointRequest,
    GetCheckpointResponse,
    GetReceiptRequest,
)

_NEARLY_OVER = 0.25  # a client gives up a little before its deadline passes here
_TO_ANSWER = 1  # seconds of the deadline, in which a busy broker ends the run and says so
_POLL = 0.2  # seconds, for a run that another broker conducts


async def run_agent(rpc: Rpc, request: pb.RunAgentRequest) -> pb.RunAgentResponse:
    async with _attending(rpc, request.spec, streams=False) as (run_id, active):
        if active:
            await active.ended.wait()
    return await _ending(rpc, request, run_id, active)


async def stream_run(rpc: Rpc, request: pb.StreamRunRequest) -> None:
    async with _attending(rpc, request.spec, streams=True) as (run_id, active):
        await rpc.context.write(pb.StreamRunResponse(run_id=run_id))
        is_permitted = await piece_stream.send(
            rpc, run_id, active, bool(request.spec.idempotency_key)
        )
        if active:
            await active.ended.wait()
    # If a policy has changed while a slow caller read, the result is decided again.
    done = await _ending(rpc, request, run_id, active if is_permitted else None)
    await rpc.context.write(pb.StreamRunResponse(run_id=run_id, done=done))


@asynccontextmanager
async def _attending(
    rpc: Rpc, spec: pb.RunSpec, *, streams: bool
) -> AsyncIterator[tuple[str, ActiveRun | None]]:
    """Starts a run, and stops it if the caller leaves with no key with which to come back."""
    runner, seconds = rpc.broker.runner, rpc.context.time_remaining()
    if seconds is not None:  # in time to tell the caller which run it was
        seconds = max(seconds - _TO_ANSWER, seconds * 0.75)
    starting = asyncio.create_task(runner.start(rpc.actor, spec, seconds, streams=streams))

    def abandon(started: "asyncio.Task[str]") -> None:
        late = (left := rpc.context.time_remaining()) is not None and left < _NEARLY_OVER
        if not (started.cancelled() or started.exception() or spec.idempotency_key):
            reason = DEADLINE if late else (Code.CANCELLED, "The caller went away.")
            runner.stop(started.result(), StrongroomError(*reason))

    try:
        run_id = await asyncio.shield(starting)
        yield run_id, runner.active.get(run_id)
    except BaseException:
        starting.add_done_callback(abandon)
        raise


async def _ending(
    rpc: Rpc,
    request: pb.RunAgentRequest | pb.StreamRunRequest,
    run_id: str,
    active: ActiveRun | None,
) -> pb.RunAgentResponse:
    run, elsewhere = active and active.record, False
    if run and run.state != pb.RUN_STATE_SUCCEEDED:
        run = None  # the runner's record leaves out what policy may let this caller know
    while not run or elsewhere:
        await asyncio.sleep(_POLL * elsewhere)
        run, elsewhere = await rpc.consult(run_lists.follow, rpc.broker.keys, run_id)
    if run.state != pb.RUN_STATE_SUCCEEDED:
        raise run_records.failure(run)
    result = (active and active.result) or await _read(
        rpc, pb.ReadRunRequest(id=run_id, part=pb.RUN_PART_RESULT)
    )
    response = pb.RunAgentResponse(run=run)
    if result.format == pb.FORMAT_JSON:
        response.result_json = result.data.decode()
    elif result.format == pb.FORMAT_SEALED:
        response.result_sealed = result.data
    else:
        response.result_bytes = result.data
    if request.HasField("proofs"):
        with suppress(StrongroomError):  # the result must not be lost for want of them
            checkpoint, draft = await rpc.consult(_proofs, rpc.broker.keys, request.proofs, run_id)
            response.checkpoint.CopyFrom(checkpoint)
            if len(receipt := await rpc.broker.receipts.write(draft)) <= PIECE:
                response.receipt = receipt
    return response


def _proofs(
    tx: StoreTransaction, keys: Keys, asked: GetCheckpointRequest, run_id: str
) -> tuple[GetCheckpointResponse, audit.Draft]:
    draft = audit.receipt(tx, keys, GetReceiptRequest(id=run_id))
    return audit.get_checkpoint(tx, keys, asked), draft


async def create_run(rpc: Rpc, request: pb.CreateRunRequest) -> pb.CreateRunResponse:
    run_id = await shielded(rpc.broker.runner.start(rpc.actor, request.spec, None))
    return pb.CreateRunResponse(run=await rpc.consult(run_lists.show, rpc.broker.keys, run_id))


async def watch_run(rpc: Rpc, request: pb.WatchRunRequest) -> None:
    told = None
    while True:
        active = rpc.broker.runner.active.get(request.id)
        run, elsewhere = await rpc.consult(run_lists.follow, rpc.broker.keys, request.id)
        if run.state != told:
            await rpc.context.write(pb.WatchRunResponse(run=run))
        if elsewhere:
            told = run.state
            await asyncio.sleep(_POLL)
        elif not active or run.HasField("end_time"):
            return
        else:
            await (active.released if run.state == pb.RUN_STATE_PENDING else active.ended).wait()


async def cancel_run(rpc: Rpc, request: pb.CancelRunRequest) -> pb.CancelRunResponse:
    await rpc.consult(run_records.require_stoppable, request.id)
    reason = StrongroomError(Code.CANCELLED, f"The run was cancelled by {rpc.actor.name}.")
    rpc.broker.runner.stop(request.id, reason)
    await rpc.transact(run_records.fail, request.id, reason)
    return pb.CancelRunResponse(run=await rpc.consult(run_lists.show, rpc.broker.keys, request.id))


async def _read(rpc: Rpc, request: pb.ReadRunRequest) -> Content:
    reading = await rpc.transact(run_parts.permit, request)
    return await rpc.consult(run_parts.opened, rpc.broker.keys, reading)


async def read_run(rpc: Rpc, request: pb.ReadRunRequest) -> None:
    mark = await rpc.consult(policies.changes)
    content = await _read(rpc, request)
    for start in range(0, max(len(content.data), 1), PIECE):
        if start:
            mark = await rpc.consult(run_parts.permit_again, request, mark)
        piece = content.data[start : start + PIECE]
        await rpc.context.write(pb.ReadRunResponse(format=content.format, data=piece))


HANDLERS: dict[str, Handler] = {
    "RunAgent": run_agent,
    "StreamRun": stream_run,
    "CreateRun": create_run,
    "GetRun": with_keys(run_lists.get_run),
    "ListRuns": with_keys(run_lists.list_runs),
    "WatchRun": watch_run,
    "CancelRun": cancel_run,
    "ReadRun": read_run,
}

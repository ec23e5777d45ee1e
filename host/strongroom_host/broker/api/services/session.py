"""SessionService: enclaves that serve one caller many times."""

from strongroom_host.broker.api.rpc import Handler, Rpc
from strongroom_host.broker.core.runs import sessions
from strongroom_host.broker.data import run_lists
from strongroom_proto.v1 import session_pb2 as pb


async def open_session(rpc: Rpc, request: pb.OpenSessionRequest) -> pb.OpenSessionResponse:
    return pb.OpenSessionResponse(session=await rpc.broker.runner.sessions.open(rpc.actor, request))


async def close_session(rpc: Rpc, request: pb.CloseSessionRequest) -> pb.CloseSessionResponse:
    await rpc.transact(sessions.require_closable, request.id)
    await rpc.broker.runner.sessions.close(request.id, rpc.actor)
    return pb.CloseSessionResponse(session=await rpc.transact(sessions.describe, request.id))


HANDLERS: dict[str, Handler] = {
    "OpenSession": open_session,
    "CloseSession": close_session,
    # In turn, so that they show the end of a session whose last call has just been answered.
    "GetSession": lambda rpc, request: rpc.transact(sessions.get_session, request),
    "ListSessions": lambda rpc, request: rpc.transact(run_lists.list_sessions, request),
}

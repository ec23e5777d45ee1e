"""The one way in. Every RPC is authenticated, checked against its declared roles, and then run."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message

from strongroom_host.broker import metrics
from strongroom_host.broker.api import forwarding
from strongroom_host.broker.api.callers import GUEST, Caller
from strongroom_host.broker.api.gate import Gate
from strongroom_host.broker.api.rpc import Broker, Handler, Rpc, require_understood
from strongroom_host.broker.api.streams import CheckedContext
from strongroom_host.broker.core.catalog import company_identities, identities
from strongroom_host.broker.core.governance import restore_lock
from strongroom_host.broker.core.policy import decisions
from strongroom_host.broker.core.runs import run_content
from strongroom_host.broker.core.transaction import Actor, Transaction, new_id
from strongroom_host.broker.execution.errors import is_the_brokers
from strongroom_host.broker.settings.company import Member
from strongroom_proto import tracing
from strongroom_proto.errors import REFUSED, Code, StrongroomError
from strongroom_proto.v1 import access_pb2
from strongroom_proto.v1.access_pb2 import ROLE_WORKER, Access, Role
from strongroom_proto.v1.pseudonym_pb2 import RevealRequest
from strongroom_proto.v1.run_pb2 import RUN_PART_RESULT, ReadRunRequest
from strongroom_proto.v1.worker_pb2 import FetchImageFileRequest

log = logging.getLogger("strongroom.broker")


@dataclass(frozen=True)
class Route:
    """An RPC behind all its checks. gRPC and HTTP both call this, and differ only in framing."""

    method: MethodDescriptor
    # Takes the request, or the error of one that could not be read, and the call's context.
    # It raises only StrongroomError, and that may be sent as it is.
    serve: Callable[[object, Any], Awaitable[Any]]

    @property
    def path(self) -> str:
        return f"/{self.method.containing_service.full_name}/{self.method.name}"


def route(
    broker: Broker,
    service: ServiceDescriptor,
    handlers: Mapping[str, Handler],
    access: Callable[[MethodDescriptor], Access] | None = None,
) -> list[Route]:
    """`access` is for gRPC's standard services, which cannot carry our option."""
    routes = []
    for method in service.methods:
        declared = access(method) if access else method.GetOptions().Extensions[access_pb2.access]
        if not (declared.roles or declared.invitation or declared.guest):
            raise TypeError(f"{method.full_name} does not declare who may call it")
        if access is None or method.name in handlers:
            routes.append(Route(method, _guarded(broker, method, declared, handlers[method.name])))
    return routes


def _guarded(broker: Broker, method: MethodDescriptor, access: Access, handler: Handler) -> Any:
    service, name = method.containing_service.full_name, method.name

    async def behaviour(request: object, context: "grpc.aio.ServicerContext[Any, Any]") -> object:
        caller = Caller(context)
        with metrics.rpc(service, name, caller.metadata.get(tracing.HEADER, "")) as span:
            gate = Gate(broker.stewards, name)
            try:
                await gate.enter()
                authority = await broker.store.current()
                actor = await caller.authenticate(broker, authority, name in forwarding.SESSION_OF)
                if not caller.forwarded and actor is not GUEST:  # whom one stranger could use up
                    broker.rates.spend(actor, name)
                _admit(actor, access, name)
                restore_lock.admit(authority, actor, name)
                if isinstance(request, StrongroomError):
                    raise request
                if isinstance(request, Message):  # and not a stream of them
                    require_understood(request)
                replies: Any = context
                if method.server_streaming and not actor.has(ROLE_WORKER):  # see `services.worker`
                    replies = CheckedContext(context, broker, caller, name, gate)
                rpc = Rpc(broker, actor, replies, caller.forwarded)
                response = await forwarding.elsewhere(rpc, method, request)
                response = await handler(rpc, request) if response is None else response
                await gate.before_a_reply()
                return None if response is forwarding.STREAMED else response
            except StrongroomError as raised:
                error = raised
            except OSError as raised:
                log.error("%s could not use the store: %s", name, raised)
                message = f"The broker's store failed: {raised.strerror or raised}."
                error = StrongroomError(Code.STORAGE_FAILED, message)
            except Exception:
                if context.done():  # the client left in the middle of a stream
                    span.failure = Code.CANCELLED.name
                    return None
                log.exception("%s failed unexpectedly.", name)
                error = StrongroomError(Code.INTERNAL, f"The broker failed in {name}.")
            if name in ("Relay", "FetchImageFile") and is_the_brokers(error):
                image = request.image if isinstance(request, FetchImageFileRequest) else None
                broker.workers.excuse_launches(caller.actor.certificate, image)
            if error.code.exit_code == REFUSED and not error.run_id:  # a run logs its own refusal
                error = await _logged(broker, caller, name, request, error)
            error = await gate.instead_of(error)
            span.failure = error.code.name
        raise error

    return behaviour


async def _logged(
    broker: Broker, caller: Caller, method: str, request: object, refusal: StrongroomError
) -> StrongroomError:
    if caller.is_a_stranger(broker):
        return refusal
    if busy := await broker.rates.pace_refusal(caller.actor):
        return busy
    with suppress(StrongroomError):
        refusal.run_id = await broker.store.transact(
            caller.actor, _log_refusal, caller.member, method, request, refusal
        )
    return refusal


def _admit(actor: Actor, access: Access, method: str) -> None:
    if actor.has(*access.roles) or (actor.invited and access.invitation):
        return
    if actor is GUEST and access.guest:
        return
    roles = " or ".join(Role.Name(role).removeprefix("ROLE_").lower() for role in access.roles)
    needed = f"the role {roles}" if roles else "an unused invitation"
    needed = "the guest's certificate" if access.guest else needed
    raise StrongroomError(
        Code.ROLE_REFUSED, f"{method} needs {needed}, which '{actor.name}' lacks."
    )


def _log_refusal(
    tx: Transaction, member: Member | None, method: str, request: object, error: StrongroomError
) -> str:
    """Returns the id of its receipt."""
    facts = decisions.refusal_for_the_log(tx, error)
    if isinstance(request, RevealRequest):
        request = ReadRunRequest(id=request.run_id, part=RUN_PART_RESULT)
    if isinstance(request, ReadRunRequest):
        facts |= run_content.asked_for(tx, request)
    if member:
        facts |= {"company": member.company, "subject": member.subject}
        holder = company_identities.holder_of(tx, member) or tx.actor
    else:
        holder = identities.holder_of(tx, tx.actor.certificate) or tx.actor
    tx.log(
        "call.refused",
        receipt=(receipt := new_id("call")),
        actor=holder.id,
        method=method,
        certificate=tx.actor.certificate,
        names={holder.id: holder.name},
        **facts,
    )
    return receipt

"""The gRPC server and the HTTP one. They have the same routes, and speak only mTLS."""

import asyncio
import pkgutil
import socket
from collections.abc import Callable
from importlib import import_module
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from strongroom_host.broker.api import health, services, tls
from strongroom_host.broker.api.connect.server import HttpServer
from strongroom_host.broker.api.dispatch import Route, route
from strongroom_host.broker.api.listening import cannot_listen, listen_on
from strongroom_host.broker.api.rpc import Broker, Handler, Rpc
from strongroom_host.broker.core.catalog import identities
from strongroom_host.broker.settings.broker import local_host
from strongroom_proto import status
from strongroom_proto.errors import StrongroomError
from strongroom_proto.limits import MAX_REQUEST
from strongroom_proto.v1 import access_pb2

_OPTIONS = [
    ("grpc.so_reuseport", 0),  # or a second broker would quietly share the port
    ("grpc.max_receive_message_length", MAX_REQUEST),
    ("grpc.max_metadata_size", 1 << 16),  # another broker sends its caller's certificates
    ("grpc.absolute_max_metadata_size", 1 << 16),
    # A fixed window bounds how much of an upload is buffered when the disk is the slower side.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 << 20),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_pings_without_data", 0),
]
_CLEAN_UP_SECONDS = 2
_SHAPES = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, False): grpc.stream_unary_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


def _services() -> dict[ServiceDescriptor, dict[str, Handler]]:
    """Each module of `services` handles the .proto file of the same name."""
    found = {}
    for module in pkgutil.iter_modules(services.__path__):
        file = import_module(f"strongroom_proto.v1.{module.name}_pb2").DESCRIPTOR
        (service,) = file.services_by_name.values()
        found[service] = import_module(f"{services.__name__}.{module.name}").HANDLERS
    return found


_SERVICES = _services()


class GrpcServer(grpc.GenericRpcHandler):
    def __init__(self, routes: list[Route]) -> None:
        self._by_path = {served.path: _for_grpc(served) for served in routes}
        self._calls: set[asyncio.Task[Any]] = set()
        self._server = grpc.aio.server(handlers=[self], options=_OPTIONS)

    async def start(self, listen: str, credentials: grpc.ServerCredentials) -> int:
        """Returns its port. If `listen` is empty, the system chooses one on loopback."""
        hint = "Stop what is using it, or change `listen` in broker.toml and `address` in profiles."
        if listen:  # gRPC does not say why it could not bind, so ask the system
            listen_on(listen, hint).close()
        try:
            port = self._server.add_secure_port(listen or "127.0.0.1:0", credentials)
        except RuntimeError:
            raise cannot_listen(listen, "", hint) from None
        await self._server.start()
        return port

    async def stop(self, grace: float) -> None:
        """Cancels the calls that are open after `grace` seconds, and waits for them to clean up.

        gRPC's own stop returns first. They would then find the store closed, or be cancelled again
        as the loop ends, which gRPC reports with a traceback.
        """
        await self._server.stop(grace)
        if self._calls:
            await asyncio.wait(self._calls, timeout=_CLEAN_UP_SECONDS)

    def service(self, call: grpc.HandlerCallDetails) -> Any:
        """gRPC asks this in the task that goes on to serve the call."""
        if task := asyncio.current_task():
            self._calls.add(task)
            task.add_done_callback(self._calls.discard)
        return self._by_path.get(call.method)


async def start_server(broker: Broker, listen: str) -> tuple[GrpcServer, int]:
    broker.companies.load()
    server = GrpcServer(_routes(broker))
    return server, await server.start(listen, tls.for_grpc(_certificates(broker)))


def start_http_server(broker: Broker, listener: socket.socket, address: str) -> HttpServer:
    """Its certificate also names the host of `address`, where callers reach `listener`."""
    current = _certificates(broker, local_host(address))
    return HttpServer(_routes(broker), lambda: tls.for_http(current()), listener)


def _certificates(broker: Broker, *more: str) -> Callable[[], tls.ServerTls]:
    names = list(dict.fromkeys([*broker.store.settings.names, *more]))
    return tls.kept_current(names, broker.keys, broker.companies)


def _routes(broker: Broker) -> list[Route]:
    names = [service.full_name for service in _SERVICES]
    mirror: Any = reflection.aio.ReflectionServicer([*names, health.SERVICE])

    async def reflect(rpc: Rpc, requests: Any) -> None:
        async for response in mirror.ServerReflectionInfo(requests, rpc.context):
            await rpc.context.write(response)

    standard = health.handlers(names) | {"ServerReflectionInfo": reflect}

    def anyone(method: MethodDescriptor) -> access_pb2.Access:
        """But a worker gets no stream that it could keep open without end."""
        roles = identities.HUMAN_ROLES if method.server_streaming else identities.ROLES
        return access_pb2.Access(roles=roles)

    routes = [route(broker, service, handlers) for service, handlers in _SERVICES.items()]
    for file in (health_pb2, reflection_pb2):
        routes += [
            route(broker, service, standard, anyone)
            for service in file.DESCRIPTOR.services_by_name.values()
        ]
    return [served for of_a_service in routes for served in of_a_service]


def _for_grpc(served: Route) -> "grpc.RpcMethodHandler[Any, Any]":
    async def behaviour(request: object, context: "grpc.aio.ServicerContext[Any, Any]") -> object:
        try:
            return await served.serve(request, context)
        except StrongroomError as raised:
            error = raised
        trailers = ((status.TRAILER, status.encode(error)),)
        return await context.abort(
            grpc.StatusCode[error.code.status], status.clip(error.message), trailers
        )

    method = served.method
    return _SHAPES[method.client_streaming, method.server_streaming](
        behaviour,
        GetMessageClass(method.input_type).FromString,
        GetMessageClass(method.output_type).SerializeToString,
    )

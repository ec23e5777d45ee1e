"""The gRPC server, which speaks only mTLS."""

import pkgutil
import socket
from importlib import import_module
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from strongroom_host.broker.api import health, services, tls
from strongroom_host.broker.api.dispatch import route
from strongroom_host.broker.api.rpc import Broker, Handler, Rpc
from strongroom_host.broker.core.catalog import identities
from strongroom_host.broker.settings.broker import split_address
from strongroom_proto.errors import Code, StrongroomError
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


def _services() -> dict[ServiceDescriptor, dict[str, Handler]]:
    """Each module of `services` handles the .proto file of the same name."""
    found = {}
    for module in pkgutil.iter_modules(services.__path__):
        file = import_module(f"strongroom_proto.v1.{module.name}_pb2").DESCRIPTOR
        (service,) = file.services_by_name.values()
        found[service] = import_module(f"{services.__name__}.{module.name}").HANDLERS
    return found


_SERVICES = _services()


async def start_server(broker: Broker, listen: str) -> tuple[grpc.aio.Server, int]:
    """With its port. If `listen` is empty, the system chooses one on loopback."""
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

    server = grpc.aio.server(handlers=routes, options=_OPTIONS)
    port = _listen(server, broker, listen)
    await server.start()
    return server, port


def _listen(server: grpc.aio.Server, broker: Broker, listen: str) -> int:
    credentials = tls.credentials(broker.store.settings.names, broker.keys, broker.companies)
    if not listen:
        return server.add_secure_port("127.0.0.1:0", credentials)
    try:
        # gRPC does not say why it could not bind, so ask the system first.
        host, port = split_address(listen)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
        return server.add_secure_port(listen, credentials)
    except (OSError, RuntimeError) as error:
        cause = (getattr(error, "strerror", "") or "it is in use").partition(" (")[0].lower()
        raise StrongroomError(
            Code.UNSUPPORTED,
            f"The broker cannot listen on {listen}: {cause}.",
            "Stop what is using it, or change `listen` in broker.toml and `address` in profiles.",
        ) from None

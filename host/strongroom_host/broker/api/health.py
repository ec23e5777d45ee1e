"""gRPC's standard health service, which says what /readyz does."""

import asyncio
from collections.abc import Collection

from grpc_health.v1.health_pb2 import DESCRIPTOR, HealthCheckRequest, HealthCheckResponse

from strongroom_host.broker.api.rpc import Handler, Rpc
from strongroom_proto.errors import Code, StrongroomError, quoted

SERVICE = DESCRIPTOR.services_by_name["Health"].full_name


def handlers(services: Collection[str]) -> dict[str, Handler]:
    def now(rpc: Rpc, service: str) -> HealthCheckResponse:
        if service and service not in services:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        return HealthCheckResponse(
            status="NOT_SERVING" if rpc.broker.readiness.reasons() else "SERVING"
        )

    async def check(rpc: Rpc, request: HealthCheckRequest) -> HealthCheckResponse:
        if (status := now(rpc, request.service)).status == HealthCheckResponse.SERVICE_UNKNOWN:
            message = f"There is no service named {quoted(request.service)}."
            raise StrongroomError(
                Code.NOT_FOUND, message, "Leave the service's name empty to ask about all of them."
            )
        return status

    async def watch(rpc: Rpc, request: HealthCheckRequest) -> None:
        told = None
        while True:
            if (status := now(rpc, request.service)) != told:
                await rpc.context.write(told := status)
            await asyncio.sleep(0.5)

    return {"Check": check, "Watch": watch}

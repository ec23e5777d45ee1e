"""RPCs for owners, requests and proposals."""

from strongroom_host.broker.api.rpc import Broker, Handler

HANDLERS: dict[str, Handler] = {}


async def tend(broker: Broker) -> None:
    """Runs beside the server until it stops."""

"""Channels to the other brokers, over the same mutual TLS that clients use."""

import asyncio
from collections.abc import Container
from contextlib import suppress

import grpc

from strongroom_host.broker import clock
from strongroom_host.broker.core.catalog.identities import CERTIFICATE_LIFE
from strongroom_host.broker.core.transaction import BROKER
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.operations.members import Members
from strongroom_proto.limits import MAX_RESPONSE
from strongroom_proto.pem import key_pem, pem

_CONNECT_SECONDS = 2
_OPTIONS = [
    # Our CA certifies no server but a broker, and each under this name.
    ("grpc.ssl_target_name_override", "localhost"),
    ("grpc.max_receive_message_length", MAX_RESPONSE),
    ("grpc.enable_http_proxy", 0),
    ("grpc.keepalive_time_ms", 3000),
    ("grpc.keepalive_timeout_ms", 8000),
    ("grpc.http2.ping_timeout_ms", 8000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.use_local_subchannel_pool", 1),
]
_READY, _FAILED = grpc.ChannelConnectivity.READY, grpc.ChannelConnectivity.TRANSIENT_FAILURE


class Peers:
    def __init__(self, keys: Keys, members: Members) -> None:
        self._keys, self._members = keys, members
        self._channels: dict[str, grpc.aio.Channel] = {}

    async def reach(self, address: str) -> grpc.aio.Channel | None:
        """Connected, so that a broker which is down is found out before anything is sent."""
        if (channel := self._channels.get(address)) and channel.get_state() == _READY:
            return channel
        self._channels[address] = channel = self._dial(address)  # under today's CA
        with suppress(TimeoutError):
            async with asyncio.timeout(_CONNECT_SECONDS):
                while (now := channel.get_state(try_to_connect=True)) not in (_READY, _FAILED):
                    await channel.wait_for_state_change(now)
                if now == _READY:
                    return channel
        await channel.close()
        return None

    def keep_only(self, addresses: Container[str]) -> None:
        """The others close as their calls end."""
        self._channels = {at: channel for at, channel in self._channels.items() if at in addresses}

    def _dial(self, address: str) -> grpc.aio.Channel:
        keys, key, now = self._keys.committed, self._members.key, clock.now()
        own = keys.authority.for_client(BROKER.id, key.public_key(), now, CERTIFICATE_LIFE)
        roots = "".join([pem(keys.authority.certificate), *keys.unretired])
        tls = grpc.ssl_channel_credentials(roots.encode(), key_pem(key).encode(), pem(own).encode())
        return grpc.aio.secure_channel(f"dns:///{address}", tls, _OPTIONS)

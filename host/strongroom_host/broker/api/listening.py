"""The sockets on which a broker listens."""

import socket

from strongroom_host.broker.settings.broker import split_address
from strongroom_proto.errors import Code, StrongroomError

_SILENT_SECONDS, _PROBE_SECONDS = 30, 3


def listen_on(address: str, hint: str) -> socket.socket:
    """If `address` is empty, the system chooses a port on loopback."""
    if not address:
        return socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
    host, port = split_address(address)
    try:
        listener = socket.create_server(
            (host, port),
            family=socket.AF_INET6 if ":" in host else socket.AF_INET,
            backlog=socket.SOMAXCONN,
            dualstack_ipv6=host == "::" and socket.has_dualstack_ipv6(),
        )
    except OSError as error:
        raise cannot_listen(address, error.strerror or "", hint) from None
    notice_lost_peers(listener)
    return listener


def cannot_listen(address: str, cause: str, hint: str) -> StrongroomError:
    cause = (cause or "it is in use").partition(" (")[0].lower()
    return StrongroomError(
        Code.UNSUPPORTED, f"The broker cannot listen on {address}: {cause}.", hint
    )


def notice_lost_peers(listener: socket.socket) -> None:
    """HTTP/1.1 has no pings, so TCP must find out that a caller's machine has gone."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _SILENT_SECONDS)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_SECONDS)

"""The server's certificate, and whose certificates it takes."""

from datetime import UTC, datetime
from typing import Any

import grpc

from strongroom_host.broker.authority import CERTIFICATE_LIFE
from strongroom_host.broker.state import State
from strongroom_proto.pem import key_pem, new_key, pem


def credentials(state: State) -> grpc.ServerCredentials:
    """The server's key is never stored, and its certificate is replaced at half its life."""
    issued = datetime.now(UTC)

    def issue() -> grpc.ServerCertificateConfiguration:
        nonlocal issued
        key, issued = new_key(), datetime.now(UTC)
        certificate = state.authority.for_server(state.settings.names, key.public_key(), issued)
        pair = key_pem(key).encode(), pem(certificate).encode()
        return grpc.ssl_server_certificate_configuration(
            [pair], pem(state.authority.certificate).encode()
        )

    def renew() -> Any:
        return issue() if datetime.now(UTC) - issued > CERTIFICATE_LIFE / 2 else None

    return grpc.dynamic_ssl_server_credentials(issue(), renew, require_client_authentication=True)

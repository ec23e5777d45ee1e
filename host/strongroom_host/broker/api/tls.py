"""The server's certificate, and whose certificates it takes."""

from typing import Any

import grpc

from strongroom_host.broker import clock
from strongroom_host.broker.core.catalog.identities import CERTIFICATE_LIFE
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.trust.companies import Companies
from strongroom_proto.pem import key_pem, new_key, pem


def credentials(names: list[str], own_keys: Keys, vouching: Companies) -> grpc.ServerCredentials:
    """The server's key is never stored, and its certificate is replaced at half its life.

    TLS lets in whoever any CA vouches for. Which CA may speak for whom is decided for each call.
    """
    vouching.load()
    issued, keys, companies = clock.now(), own_keys.committed, vouching.roots

    def issue() -> grpc.ServerCertificateConfiguration:
        key = new_key()
        own = keys.authority.for_server(names, key.public_key(), issued)
        pair = key_pem(key).encode(), "".join([pem(own), *keys.cross_signed]).encode()
        roots = "".join([pem(keys.authority.certificate), *keys.unretired, companies])
        return grpc.ssl_server_certificate_configuration([pair], roots.encode())

    def renew() -> Any:
        """gRPC asks before each handshake."""
        nonlocal issued, keys, companies
        now = clock.now(), own_keys.committed, vouching.roots
        if now[0] - issued < CERTIFICATE_LIFE / 2 and now[1] is keys and now[2] == companies:
            return None
        issued, keys, companies = now
        return issue()

    return grpc.dynamic_ssl_server_credentials(issue(), renew, require_client_authentication=True)

"""The server's certificate, and whose certificates it takes. Both servers use this."""

import secrets
import ssl
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import grpc
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey

from strongroom_host.broker import clock
from strongroom_host.broker.core.catalog.identities import CERTIFICATE_LIFE
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.trust.companies import Companies
from strongroom_proto.pem import key_pem, new_key, pem


@dataclass(frozen=True, eq=False)
class ServerTls:
    key: EllipticCurvePrivateKey
    chain: str
    roots: str  # of clients' certificates


def kept_current(names: list[str], own_keys: Keys, vouching: Companies) -> Callable[[], ServerTls]:
    """The server's key is never stored, and its certificate is replaced at half its life.

    TLS lets in whoever any CA vouches for. Which CA may speak for whom is decided for each call.
    """
    issued, keys, companies = clock.now(), own_keys.committed, vouching.roots

    def issue() -> ServerTls:
        key = new_key()
        own = keys.authority.for_server(names, key.public_key(), issued)
        roots = "".join([pem(keys.authority.certificate), *keys.unretired, companies])
        return ServerTls(key, "".join([pem(own), *keys.cross_signed]), roots)

    latest = issue()

    def current() -> ServerTls:
        nonlocal issued, keys, companies, latest
        now = clock.now(), own_keys.committed, vouching.roots
        if now[0] - issued >= CERTIFICATE_LIFE / 2 or now[1] is not keys or now[2] != companies:
            issued, keys, companies = now
            latest = issue()
        return latest

    return current


def for_grpc(current: Callable[[], ServerTls]) -> grpc.ServerCredentials:
    given = current()

    def configuration() -> grpc.ServerCertificateConfiguration:
        pair = key_pem(given.key).encode(), given.chain.encode()
        return grpc.ssl_server_certificate_configuration([pair], given.roots.encode())

    def renew() -> Any:
        """gRPC asks before each handshake."""
        nonlocal given
        before, given = given, current()
        return None if given is before else configuration()

    return grpc.dynamic_ssl_server_credentials(
        configuration(), renew, require_client_authentication=True
    )


@lru_cache(maxsize=1)
def for_http(given: ServerTls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.verify_mode = ssl.TLSVersion.TLSv1_2, ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=given.roots)
    context.set_alpn_protocols(["http/1.1"])
    # A connection that is resumed from a ticket would lack the caller's intermediates.
    context.options |= ssl.OP_NO_TICKET
    context.num_tickets = 0
    # Python reads a key only from a file, so it is written under a password that is then forgotten.
    password = secrets.token_hex(32).encode()
    locked = given.key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(password),
    )
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(locked + given.chain.encode())
        context.load_cert_chain(file.name, password=password)
    return context

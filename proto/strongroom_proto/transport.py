"""Dialling a broker, and reading its errors. Clients and workers both do."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import grpc
from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_der_private_key

from strongroom_proto import pem, status
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import MAX_RESPONSE
from strongroom_proto.renewing import RenewingChannel
from strongroom_proto.sealed import waiting_for
from strongroom_proto.v1.identity_pb2 import Invitation

_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_RESPONSE),
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.use_local_subchannel_pool", 1),
]
_CODES: dict[grpc.StatusCode, tuple[Code, str] | tuple[Code, str, str]] = {
    grpc.StatusCode.DEADLINE_EXCEEDED: (Code.DEADLINE_EXCEEDED, "The deadline passed."),
    grpc.StatusCode.CANCELLED: (Code.CANCELLED, "The call was cancelled."),
    grpc.StatusCode.RESOURCE_EXHAUSTED: (Code.TOO_LARGE, "A message is over gRPC's limit."),
    grpc.StatusCode.UNIMPLEMENTED: (
        Code.UNSUPPORTED,
        "The broker does not know this call.",
        "Ask the operator to upgrade the broker to this client's release.",
    ),
}


@dataclass(frozen=True)
class Credentials:
    """Where a broker is, and PEM text to reach it with."""

    address: str
    ca: str
    certificate: str
    key: str = field(repr=False)
    # For a company's certificate: where the two are kept current by something else.
    certificate_file: str = ""
    key_file: str = ""
    sealed: bool = False  # the broker is

    @classmethod
    def of(cls, invitation: Invitation) -> "Credentials":
        return cls(
            invitation.address,
            pem.pem(x509.load_der_x509_certificate(invitation.ca_certificate)),
            pem.pem(x509.load_der_x509_certificate(invitation.certificate)),
            pem.key_pem(load_der_private_key(invitation.private_key, None)),
            sealed=invitation.sealed,
        )

    def trusting(self, ca: str) -> "Credentials":
        """A broker that could change its name could shed the checkpoints that are kept under it."""
        if pem.broker_of(ca) != pem.broker_of(self.ca):
            message = "The broker offers the CA of another broker."
            raise StrongroomError(Code.PROOF_INVALID, message, "Tell an auditor.")
        return replace(self, ca=ca)

    def read_again(self) -> "Credentials":
        certificate, key = pem.read_pair(Path(self.certificate_file), Path(self.key_file))
        return replace(self, certificate=certificate, key=key)


def connect(credentials: Credentials) -> grpc.Channel:
    if not credentials.certificate_file:
        return _dial(credentials)
    seen: object = None

    def renewed() -> grpc.Channel | None:
        nonlocal credentials, seen
        files = credentials.certificate_file, credentials.key_file
        if (stamps := [pem.stamp(Path(file)) for file in files]) != seen:
            # One of the two may be written before the other.
            with suppress(StrongroomError, OSError):
                old, credentials, seen = credentials, credentials.read_again(), stamps
                return _dial(credentials) if credentials != old else None
        return None

    return cast(grpc.Channel, RenewingChannel(_dial(credentials), renewed))


def connect_renewing(credentials: Credentials, current: Callable[[], Credentials]) -> grpc.Channel:
    """`current` is asked before each call."""

    def renewed() -> grpc.Channel | None:
        nonlocal credentials
        old, credentials = credentials, current()
        return _dial(credentials) if credentials != old else None

    return cast(grpc.Channel, RenewingChannel(_dial(credentials), renewed))


def connect_at(credentials: Credentials, target: str) -> grpc.Channel:
    """To one of the addresses of a name, which the broker's certificate must still have."""
    name = "grpc.ssl_target_name_override", credentials.address
    return _dial(replace(credentials, address=target), name)


def _dial(credentials: Credentials, *options: tuple[str, str]) -> grpc.Channel:
    tls = grpc.ssl_channel_credentials(
        credentials.ca.encode(), credentials.key.encode(), credentials.certificate.encode()
    )
    return grpc.secure_channel(credentials.address, tls, [*_OPTIONS, *options])


def translate(error: grpc.RpcError, address: str, sealed: bool = False) -> StrongroomError:
    trailers: Any = error.trailing_metadata()
    for key, value in trailers or ():
        if key == status.TRAILER and isinstance(value, bytes):
            return status.decode(value)
    details = error.details() or ""
    if error.code() in _CODES:
        return StrongroomError(*_CODES[error.code()])
    if error.code() != grpc.StatusCode.UNAVAILABLE:
        return StrongroomError(Code.INTERNAL, f"The call failed: {details}.")
    if sealed and (missing := waiting_for(address)):
        return missing
    if any(word in details.lower() for word in ("ssl", "tls", "certificate", "hostname")):
        return StrongroomError(
            Code.UNAUTHENTICATED,
            f"The TLS handshake with {address} failed.",
            "Check that this profile belongs to that broker and has not expired, and that the "
            "broker's `hosts` setting names the address.",
        )
    # In TLS 1.3 a client's certificate is judged after its side of the handshake is over.
    dropped = any(
        words in details.lower() for words in ("socket closed", "reset by peer", "broken pipe")
    )
    hint = (
        "The broker hung up. If the broker has stopped, it may have carried out the request "
        "first. If it is running, your certificate has expired, or is from a CA that the broker "
        "does not accept or has retired."
    )
    message = f"The broker at {address} cannot be reached."
    return StrongroomError(Code.BROKER_UNREACHABLE, message, hint * dropped)

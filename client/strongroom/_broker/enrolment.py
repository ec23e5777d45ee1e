"""Getting a certificate. The private key is made here and never leaves."""

from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import grpc

from strongroom._broker.connection import Connection
from strongroom._broker.profiles import Profiles
from strongroom_proto import pem
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.transport import Credentials
from strongroom_proto.v1 import identity_pb2 as pb
from strongroom_proto.v1.broker_pb2 import GetStatusRequest
from strongroom_proto.v1.keys_pb2 import GetAuthorityRequest

_SECONDS = 30


def make_room(profiles: Profiles, name: str) -> None:
    """A profile is replaced only if it has expired, or its own broker says that it is dead."""
    dead = False
    if profiles.exists(name):
        old = profiles.load(name)
        dead = pem.expiry_of(old.certificate) < datetime.now(UTC)
        with Connection(old) as broker, suppress(StrongroomError):  # as an ended sign-in raises
            try:
                broker.broker.GetStatus(GetStatusRequest(), timeout=5)
            except grpc.RpcError as error:
                dead |= error.code() == grpc.StatusCode.UNAUTHENTICATED
    profiles.reserve(name, replacing=dead)


def log_in(profiles: Profiles, name: str, invitation: pb.Invitation) -> pb.Identity:
    make_room(profiles, name)
    invited = Credentials.of(invitation)
    key, csr = pem.new_request()
    with Connection(invited) as broker:
        accepted = broker.identities.AcceptInvitation(pb.AcceptInvitationRequest(csr=csr))
    own = replace(invited, certificate=accepted.certificate, key=key)
    profiles.save(name, own.trusting(accepted.ca_certificate))
    return accepted.identity


def adopt(
    profiles: Profiles, name: str, address: str, ca: Path, certificate: Path, key: Path
) -> pb.Identity:
    """A profile for a company's certificate, under `name` or else the identity's."""
    # Links are not resolved, as a new certificate is often put in place by moving one.
    files = str(certificate.absolute()), str(key.absolute())
    given = Credentials(address, pem.pem(pem.read_certificates(ca)[0]), "", "", *files).read_again()
    if (expiry := pem.expiry_of(given.certificate)) < datetime.now(UTC):
        message = f"The certificate in {certificate} expired at {expiry:%Y-%m-%d %H:%M} UTC."
        raise StrongroomError(Code.UNAUTHENTICATED, message, "Get a new one from its CA.")
    identity, current = _ask(given)
    make_room(profiles, name := name or identity.name)
    profiles.save(name, current)
    return identity


def renew(profiles: Profiles, name: str, keep_old: bool) -> pb.Identity:
    """The old certificate works until the new one is used, so a failure here locks nobody out."""
    old, (key, csr) = profiles.load(name), pem.new_request()
    if old.certificate_file:  # all that the broker can renew is its own CA
        identity, current = _ask(old)
        profiles.save(name, current)
        return identity
    with Connection(old) as broker:
        request = pb.RenewCertificateRequest(csr=csr, keep_old=keep_old)
        renewed = broker.identities.RenewCertificate(request)
    own = replace(old, certificate=renewed.certificate, key=key)
    profiles.save(name, own.trusting(renewed.ca_certificate))
    return renewed.identity


def _ask(credentials: Credentials) -> tuple[pb.Identity, Credentials]:
    with Connection(credentials) as broker:
        status = broker.broker.GetStatus(GetStatusRequest(), timeout=_SECONDS)
        ca = broker.keys.GetAuthority(GetAuthorityRequest(), timeout=_SECONDS).ca_certificate
    return status.identity, replace(credentials.trusting(ca), sealed=status.sealed)

"""Who is calling: the holder of the connection's certificate, or one for whom a broker speaks."""

import hashlib
import ssl
from typing import Any

import grpc
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm

from strongroom_attestation.log.authority import Authority
from strongroom_host.broker import clock
from strongroom_host.broker.api.rpc import Broker
from strongroom_host.broker.core.catalog import company_identities, identities, sso_identities
from strongroom_host.broker.core.transaction import BROKER, Actor, Transaction
from strongroom_host.broker.operations import company_crls, members
from strongroom_host.broker.settings.company import Member
from strongroom_host.broker.trust import strangers
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.pem import pem
from strongroom_proto.sso import GUEST_FINGERPRINT

NOT_A_BROKER = "Only a broker of this cluster can call for someone else."
# Anyone at all, so it has no role and none of its refusals is logged.
GUEST = Actor("guest", "guest", certificate=GUEST_FINGERPRINT)

_FOR = "strongroom-caller-bin", "strongroom-caller-chain-bin"


class Caller:
    """As much as is known so far, so that a refusal can say whom it refused."""

    def __init__(self, context: "grpc.aio.ServicerContext[Any, Any]") -> None:
        self.metadata: dict[str, Any] = dict(iter(context.invocation_metadata() or ()))
        self.forwarded = _FOR[0] in self.metadata
        self._shown = _shown_by(context)
        self.actor = _unknown(self._shown[0])
        self.member: Member | None = None

    @property
    def certificate(self) -> bytes:
        return self._shown[0]

    def is_a_stranger(self, broker: Broker) -> bool:
        """Only a broker that has issuers lets any in."""
        if self.actor.id != "unknown" or self.member or not broker.store.settings.sso.root:
            return self.actor is GUEST
        keys = broker.keys.committed
        roots = "".join([pem(keys.authority.certificate), *keys.unretired, broker.companies.roots])
        return strangers.is_a_stranger(*self._shown, roots)

    async def authenticate(self, broker: Broker, authority: Authority, forwardable: bool) -> Actor:
        if self.forwarded:
            if not forwardable or not _is_a_broker(authority, self._shown[0]):
                hint = "Use your own certificate."
                raise StrongroomError(Code.ACCESS_REFUSED, NOT_A_BROKER, hint)
            self._shown = self.metadata[_FOR[0]], self.metadata.get(_FOR[1], b"")
            self.actor = _unknown(self._shown[0])
        if self.actor is GUEST:
            return GUEST
        digest = self.actor.certificate
        self.member = await company_crls.member(broker.store, broker.companies, *self._shown)
        if self.member:
            known = company_identities.recognise(authority, self.member, digest)
        else:
            known = identities.recognise(authority, digest, clock.now())
        self.actor = known or await broker.store.transact(
            BROKER, _authenticate, self.member, digest
        )
        if known:
            self.actor = sso_identities.with_present_roles(
                authority, broker.store.settings.sso, known
            )
        return self.actor


def on_behalf_of(context: "grpc.aio.ServicerContext[Any, Any]") -> list[tuple[str, bytes]]:
    return [*zip(_FOR, _shown_by(context), strict=True)]


def _shown_by(context: "grpc.aio.ServicerContext[Any, Any]") -> tuple[bytes, bytes]:
    """A certificate, and the chain that came with it."""
    peer = context.auth_context()
    (certificate,) = peer["x509_pem_cert"]
    return certificate, b"".join(peer.get("x509_pem_cert_chain", ()))


def _unknown(certificate: bytes) -> Actor:
    # Not parsed here: TLS takes some of a company's certificates that our parser refuses.
    digest = hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate.decode())).hexdigest()
    return GUEST if digest == GUEST.certificate else Actor("unknown", "unknown", certificate=digest)


def _authenticate(tx: Transaction, member: Member | None, sha256: str) -> Actor:
    if member:
        return company_identities.authenticate(tx, member, sha256)
    return identities.authenticate(tx, sha256)


def _is_a_broker(authority: Authority, certificate: bytes) -> bool:
    """TLS has shown that the caller holds this key. Who certified it does not matter."""
    try:
        key = x509.load_pem_x509_certificate(certificate).public_key()
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        return False
    return members.is_a_broker(authority, key)

"""Calling a broker as its guest, to exchange a token for a certificate."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from strongroom_proto import pem, sso
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.text import decode
from strongroom_proto.transport import Credentials, connect, translate
from strongroom_proto.v1 import identity_pb2 as pb
from strongroom_proto.v1.identity_pb2_grpc import IdentityServiceStub

_SECONDS = 60


@dataclass(frozen=True)
class Applicant:
    """Someone with a key and no certificate. `sealed` says that a steward vouched for the CA."""

    address: str
    ca: str
    sealed: bool
    key: str = field(default_factory=lambda: pem.key_pem(pem.new_key()), repr=False)

    @property
    def nonce(self) -> str:
        return sso.nonce_for(self._private_key.public_key())

    def issuer(self, name: str) -> pb.Issuer:
        """The one of that name, or the only one."""
        issuers = self._list_issuers()
        if len(found := [issuer for issuer in issuers if name in ("", issuer.name)]) == 1:
            return found[0]
        if not issuers:
            message = "This broker has no issuer (identity provider) that people can sign in with."
            raise StrongroomError(Code.NOT_FOUND, message, "For a workload, give --token-file.")
        message = (
            f"There is no issuer named {quoted(name)}."
            if name
            else "This broker has several issuers (identity providers)."
        )
        known = ", ".join(quoted(issuer.name) for issuer in issuers)
        raise StrongroomError(Code.INVALID_ARGUMENT, message, f"Give --issuer with one of {known}.")

    def sign_in(self, token: str) -> tuple[pb.Identity, Credentials]:
        request = x509.CertificateSigningRequestBuilder(x509.Name([]))
        csr = pem.pem(request.sign(self._private_key, hashes.SHA256()))
        with self._as_guest() as broker:
            reply = broker.SignIn(pb.SignInRequest(token=token, csr=csr), timeout=_SECONDS)
        own = Credentials(self.address, self.ca, reply.certificate, self.key, sealed=self.sealed)
        return reply.identity, own.trusting(reply.ca_certificate)

    def sign_in_workload(self, token: str) -> tuple[pb.Identity, Credentials]:
        """Whoever gets this token can use it. An operator's own broker would not say that it is
        sealed, so the token's audience must."""
        import jwt  # slow to load

        try:
            claims = jwt.decode(token, options={"verify_signature": False})
        except (jwt.PyJWTError, RecursionError):
            message = "The token file does not contain a JWT."
            hint = "The file must contain only the token."
            raise StrongroomError(Code.INVALID_ARGUMENT, message, hint) from None
        audiences = map(str, sso.audiences_in(claims))
        self.require_trust(any(name.startswith(sso.SEALED_AUDIENCE) for name in audiences))
        self._list_issuers()
        return self.sign_in(token)

    def require_trust(self, is_sealed: bool) -> None:
        if is_sealed and not self.sealed:
            message = (
                "Signing in to a sealed broker needs a steward's trust file. No token was sent."
            )
            hint = "Ask your own steward for a trust file, and give --trust FILE."
            raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)

    def _list_issuers(self) -> list[pb.Issuer]:
        with self._as_guest() as broker:
            listed = broker.ListIssuers(pb.ListIssuersRequest(), timeout=_SECONDS)
        self.require_trust(listed.sealed)
        return list(listed.issuers)

    @property
    def _private_key(self) -> EllipticCurvePrivateKey:
        return cast(EllipticCurvePrivateKey, load_pem_private_key(self.key.encode(), None))

    @contextmanager
    def _as_guest(self) -> Iterator[IdentityServiceStub]:
        guest = Credentials(self.address, self.ca, sso.GUEST_CERTIFICATE, sso.guest_key())
        try:
            with connect(guest) as channel:
                yield IdentityServiceStub(channel)
        except grpc.RpcError as failure:
            error = translate(failure, self.address, self.sealed)
            if error.code == Code.BROKER_UNREACHABLE:
                error.hint = (
                    "Check that the broker is running, and that its broker.toml has an [sso] table."
                )
            raise error from None


def read_token(path: Path) -> str:
    """Line breaks are ignored, as PowerShell puts them into long lines."""
    with path.open("rb") as file:
        return "".join(decode(file.read(4 * sso.MAX_TOKEN), str(path)).split())


def digest_of(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()

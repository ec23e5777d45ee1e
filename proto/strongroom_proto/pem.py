"""Keys, certificates and invitation tokens as text."""

import base64
from datetime import datetime
from typing import cast

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.hazmat.primitives.serialization.pkcs12 import serialize_key_and_certificates
from google.protobuf.message import DecodeError

from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1.identity_pb2 import Invitation

CLIENT_KEYS = "P-256, P-384, or RSA with 2048 bits or more"

_TOKEN_PREFIX = "strongroom1-"  # noqa: S105 - not a secret


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def is_client_key(key: object) -> bool:
    if isinstance(key, ec.EllipticCurvePublicKey):
        return key.curve.name in ("secp256r1", "secp384r1")
    return isinstance(key, rsa.RSAPublicKey) and key.key_size >= 2048


def key_bytes(key: PrivateKeyTypes, encoding: Encoding = Encoding.DER) -> bytes:
    plain = serialization.NoEncryption()
    return key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, plain)


def key_pem(key: PrivateKeyTypes) -> str:
    return key_bytes(key, Encoding.PEM).decode()


def pem(certificate: x509.Certificate | x509.CertificateSigningRequest) -> str:
    return certificate.public_bytes(Encoding.PEM).decode()


def fingerprint(certificate_pem: str | bytes) -> str:
    data = certificate_pem.encode() if isinstance(certificate_pem, str) else certificate_pem
    return x509.load_pem_x509_certificate(data).fingerprint(hashes.SHA256()).hex()


def expiry_of(certificate_pem: str) -> datetime:
    return x509.load_pem_x509_certificate(certificate_pem.encode()).not_valid_after_utc


def check_credentials(ca: str, certificate: str, key: str) -> None:
    """Raises ValueError where gRPC would say only that it cannot connect."""
    x509.load_pem_x509_certificate(ca.encode())
    public_key = x509.load_pem_x509_certificate(certificate.encode()).public_key()
    if serialization.load_pem_private_key(key.encode(), None).public_key() != public_key:
        raise ValueError("the key is not the certificate's")


def pkcs12(ca: str, certificate: str, key: str, password: bytes) -> bytes:
    return serialize_key_and_certificates(
        b"strongroom",
        cast(ec.EllipticCurvePrivateKey, serialization.load_pem_private_key(key.encode(), None)),
        x509.load_pem_x509_certificate(certificate.encode()),
        [x509.load_pem_x509_certificate(ca.encode())],
        serialization.BestAvailableEncryption(password),
    )


def write_token(invitation: Invitation) -> str:
    encoded = base64.urlsafe_b64encode(invitation.SerializeToString()).decode()
    return _TOKEN_PREFIX + encoded.rstrip("=")


def read_token(token: str) -> Invitation:
    """Line breaks that mail or chat put in are ignored."""
    try:
        _, _, body = "".join(token.split()).partition(_TOKEN_PREFIX)
        invitation = Invitation.FromString(base64.urlsafe_b64decode(body + "=="))
        x509.load_der_x509_certificate(invitation.ca_certificate)
        x509.load_der_x509_certificate(invitation.certificate)
        serialization.load_der_private_key(invitation.private_key, None)
    except (ValueError, TypeError, DecodeError, x509.InvalidVersion):
        message = "The invitation token is damaged or cut short."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, "Copy all of it again.") from None
    return invitation

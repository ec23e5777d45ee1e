"""Keys, certificates and invitation tokens as text."""

import base64
import hashlib
import re
from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.hazmat.primitives.serialization.pkcs12 import serialize_key_and_certificates
from google.protobuf.message import DecodeError

from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import check_at_most
from strongroom_proto.text import decode
from strongroom_proto.v1.identity_pb2 import Invitation

CLIENT_KEYS = "P-256, P-384, or RSA with 2048 bits or more"
BROKER_ID = x509.NameOID.ORGANIZATIONAL_UNIT_NAME

_CONVERT = (
    "`openssl pkcs12 -nodes` converts a .p12 or .pfx file to PEM, and `openssl pkey` removes a "
    "key's password."
)
_T = TypeVar("_T")
_END = re.compile(rb"-----END [A-Z0-9 ]+-----")
_CRL = b"-----BEGIN X509 CRL-----"
_MAX_FILE = 64 << 20  # a large CRL
_TOKEN_PREFIX = "strongroom1-"  # noqa: S105 - not a secret


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def new_request() -> tuple[str, str]:
    """A key, and a certificate request for it."""
    key = new_key()
    request = x509.CertificateSigningRequestBuilder(x509.Name([])).sign(key, hashes.SHA256())
    return key_pem(key), pem(request)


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


def key_fingerprint(certificate_pem: str) -> str:
    """The SHA-256 of its public key, as a SubjectPublicKeyInfo in DER."""
    key = x509.load_pem_x509_certificate(certificate_pem.encode()).public_key()
    encoded = key.public_bytes(Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(encoded).hexdigest()


def expiry_of(certificate_pem: str) -> datetime:
    return x509.load_pem_x509_certificate(certificate_pem.encode()).not_valid_after_utc


def life_spent(certificate_pem: str, now: datetime) -> float:
    """Above 1 once it has expired."""
    certificate = x509.load_pem_x509_certificate(certificate_pem.encode())
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    return (now - start).total_seconds() / max((end - start).total_seconds(), 1)


def broker_in(name: x509.Name) -> str:
    """What the names of all of one broker's CAs have in common."""
    return "".join(str(attribute.value) for attribute in name.get_attributes_for_oid(BROKER_ID))


def broker_of(ca_pem: str) -> str:
    return broker_in(x509.load_pem_x509_certificate(ca_pem.encode()).subject)


def stamp(path: Path) -> object:
    """Changes when the file does, or a link to it is pointed elsewhere."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _read(path: Path, from_pem: Callable[[bytes], _T], from_der: Callable[[bytes], _T]) -> _T:
    with path.open("rb") as file:
        check_at_most(len(data := file.read(_MAX_FILE + 1)), _MAX_FILE, str(path))
    if b"-----BEGIN " not in data.replace(b"\0", b""):
        return from_der(data)
    data = decode(data, str(path)).encode() if b"\0" in data else data  # as PowerShell saves it
    if data.count(b"-----BEGIN ") != len(_END.findall(data)):  # the loaders skip a last half
        raise ValueError("the file is cut short")
    return from_pem(b"\n".join(line for line in data.splitlines() if line.strip()))


def read_crls(path: Path) -> list[x509.CertificateRevocationList]:
    """Raises ValueError."""

    def from_pem(data: bytes) -> list[x509.CertificateRevocationList]:
        blocks = data.split(_CRL)[1:] or [b""]  # the loader reads only the first
        return [x509.load_pem_x509_crl(_CRL + block) for block in blocks]

    return _read(path, from_pem, lambda data: [x509.load_der_x509_crl(data)])


def read_certificates(path: Path) -> list[x509.Certificate]:
    try:
        return _read(
            path, x509.load_pem_x509_certificates, lambda der: [x509.load_der_x509_certificate(der)]
        )
    except (ValueError, x509.InvalidVersion):
        message = (
            f"{path} must hold certificates in PEM, or one certificate in DER. It does not, or it "
            "is cut short."
        )
        raise StrongroomError(Code.INVALID_ARGUMENT, message, _CONVERT) from None


def read_pair(certificate_file: Path, key_file: Path) -> tuple[str, str]:
    """A client's certificate with any intermediates after it, and its key. One file may be both."""
    chain = read_certificates(certificate_file)
    try:
        key = _read(
            key_file,
            partial(serialization.load_pem_private_key, password=None),
            partial(serialization.load_der_private_key, password=None),
        )
        own = [certificate for certificate in chain if certificate.public_key() == key.public_key()]
    except (ValueError, TypeError, UnsupportedAlgorithm):
        message = f"{key_file} is not a private key in PEM or DER, or it has a password."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, _CONVERT) from None
    if not own:
        message = f"The key in {key_file} does not match any certificate in {certificate_file}."
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            message,
            "If the two files are being replaced right now, try again.",
        )
    if not is_client_key(key.public_key()):
        message = f"The key in {key_file} is not of {CLIENT_KEYS}."
        raise StrongroomError(
            Code.INVALID_ARGUMENT, message, "Get a certificate for a key of one of those types."
        )
    others = [certificate for certificate in chain if certificate not in own]
    return "".join(map(pem, [own[0], *others])), key_pem(key)


def check_credentials(ca: str, certificate: str, key: str) -> None:
    """Raises ValueError where gRPC would say only that it cannot connect."""
    x509.load_pem_x509_certificate(ca.encode())
    public_key = x509.load_pem_x509_certificate(certificate.encode()).public_key()
    if serialization.load_pem_private_key(key.encode(), None).public_key() != public_key:
        raise ValueError("the key is not the certificate's")


def pkcs12(ca: str, certificate: str, key: str, password: bytes) -> bytes:
    own, *others = x509.load_pem_x509_certificates((certificate + ca).encode())
    return serialize_key_and_certificates(
        b"strongroom",
        cast(ec.EllipticCurvePrivateKey, serialization.load_pem_private_key(key.encode(), None)),
        own,
        others,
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
        raise StrongroomError(
            Code.INVALID_ARGUMENT, message, "Copy the whole token again."
        ) from None
    return invitation


def subject_fingerprint(company: str, subject: str) -> str:
    """Stands for a company's identity, whose certificates come and go."""
    return hashlib.sha256(f"strongroom subject\n{company}\n{subject}".encode()).hexdigest()

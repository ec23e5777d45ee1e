"""DSSE signatures by the key of a client certificate. The key decides the algorithm."""

from base64 import b64encode
from typing import Any

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, padding, rsa
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.pem import CLIENT_KEYS, is_client_key
from strongroom_wire.statement import pae


def sign(key_pem: str, payload_type: str, payload: bytes) -> bytes:
    key: Any = load_pem_private_key(key_pem.encode(), None)
    return bytes(key.sign(pae(payload, payload_type), *_algorithm(key.public_key())))


def verified_signature(
    certificate_pem: str, payload_type: str, payload: bytes, signature: bytes
) -> dict[str, str]:
    """An item for an envelope's `signatures`. Its `keyid` is the certificate's SHA-256."""
    certificate = x509.load_pem_x509_certificate(certificate_pem.encode())
    key: Any = certificate.public_key()
    try:
        key.verify(signature, pae(payload, payload_type), *_algorithm(key))
    except InvalidSignature:
        message = "The signature is not for this request and this answer."
        raise StrongroomError(
            Code.PROOF_INVALID, message, "Open the request again, and sign what it shows."
        ) from None
    keyid = certificate.fingerprint(hashes.SHA256()).hex()
    return {"keyid": keyid, "sig": b64encode(signature).decode()}


def envelope(payload_type: str, payload: bytes, *signatures: dict[str, str]) -> dict[str, Any]:
    encoded = b64encode(payload).decode()
    return {"payloadType": payload_type, "payload": encoded, "signatures": [*signatures]}


def _algorithm(key: Any) -> tuple[Any, ...]:
    if not is_client_key(key):
        message = f"Only a key of {CLIENT_KEYS} can sign."
        raise StrongroomError(
            Code.INVALID_ARGUMENT, message, "Get a certificate for a key of one of those types."
        )
    if isinstance(key, rsa.RSAPublicKey):
        digest = hashes.SHA256()
        return padding.PSS(padding.MGF1(digest), digest.digest_size), digest
    return (ec.ECDSA(hashes.SHA256() if key.key_size == 256 else hashes.SHA384()),)

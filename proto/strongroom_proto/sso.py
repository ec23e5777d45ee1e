"""What a client and a broker agree on for single sign-on.

The broker speaks only mTLS, and whoever signs in has no certificate yet. So they show the guest's,
whose key is public. It proves nothing, and is good only for signing in.
"""

import hashlib
from typing import Any

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from strongroom_proto import pem
from strongroom_proto.errors import quoted

GUEST_CERTIFICATE = """\
-----BEGIN CERTIFICATE-----
MIIBSjCB8qADAgECAgEBMAoGCCqGSM49BAMCMBsxGTAXBgNVBAMMEFN0cm9uZ3Jv
b20gZ3Vlc3QwIBcNMjAwMTAxMDAwMDAwWhgPOTk5OTEyMzEyMzU5NTlaMBsxGTAX
BgNVBAMMEFN0cm9uZ3Jvb20gZ3Vlc3QwWTATBgcqhkjOPQIBBggqhkjOPQMBBwNC
AARrF9Hy4SxCR/i85uVjpEDydwN9gS3rM6D0oTlF2JjClk/jQuL+Gn+bjufrSnwP
nhYrzjNXazFezsu2QGg3v1H1oyUwIzAMBgNVHRMBAf8EAjAAMBMGA1UdJQQMMAoG
CCsGAQUFBwMCMAoGCCqGSM49BAMCA0cAMEQCIAJrxi65o0OjTAOos3XDELxip/2Z
kWYm3WvBTySGTtHsAiBSRf3+KjR+od2AD2e+8oLo1DME+DG0Citq9ztayfVIIg==
-----END CERTIFICATE-----
"""
GUEST_FINGERPRINT = pem.fingerprint(GUEST_CERTIFICATE)
# How a sealed broker's audiences begin, so that a client can tell from the token alone.
SEALED_AUDIENCE = "strongroom-sealed"
MAX_TOKEN = 64 << 10
MAX_DOCUMENT = 1 << 20  # from a provider


def guest_key() -> str:
    return pem.key_pem(ec.derive_private_key(1, ec.SECP256R1()))


def nonce_for(key: ec.EllipticCurvePublicKey) -> str:
    """A token that carries this gets a certificate for that key alone."""
    encoded = key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(b"strongroom sign-in\n" + encoded).hexdigest()


def audiences_in(claims: dict[str, Any]) -> list[Any]:
    return named if isinstance(named := claims.get("aud"), list) else [named]


def discovery_url(issuer: str) -> str:
    return issuer.removesuffix("/") + "/.well-known/openid-configuration"


def endpoint(discovered: dict[str, Any], issuer: str, name: str) -> str:
    """Raises ValueError, with words that can follow the provider's name."""
    if (own := discovered.get("issuer")) != issuer:
        raise ValueError(f"calls itself {quoted(own)}, and `issuer` must be exactly that")
    if not isinstance(url := discovered.get(name), str) or not url.startswith("https://"):
        raise ValueError(f"has no {name} with https")
    return url

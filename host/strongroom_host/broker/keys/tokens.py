"""JWTs, for destinations that would rather check a run for themselves than share a secret."""

import hashlib
import json
import os
from datetime import datetime, timedelta
from typing import Any

import jwt
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from jwt.algorithms import ECAlgorithm
from jwt.utils import base64url_encode

from strongroom_host.broker import clock
from strongroom_host.broker.keys.signing_keys import TOKEN, SigningKeys
from strongroom_wire.statement import canonical

LIFE = timedelta(minutes=5)

_PUBLISHED = 2 * LIFE  # after a rotation, with room for a destination's clock


def mint(keys: SigningKeys, simulated: bool, audience: str, claims: dict[str, Any]) -> bytes:
    now = clock.now()
    payload = claims | {"iss": keys.log_key.origin, "aud": audience.removesuffix("/")}
    payload |= {"jti": os.urandom(16).hex(), "iat": now, "exp": now + LIFE, "simulated": simulated}
    key = keys.token_key
    return jwt.encode(payload, key, "ES256", {"kid": jwk(key)["kid"]}).encode()


def jwks(keys: SigningKeys) -> str:
    earlier = map(json.loads, lapsing(keys, clock.now()))
    return json.dumps({"keys": [jwk(keys.token_key), *earlier]})


def lapsing(keys: SigningKeys, now: datetime) -> list[str]:
    """The JWKs of earlier keys whose tokens may still be about."""
    return [rotation.old for rotation in keys.past[TOKEN] if now < rotation.time + _PUBLISHED]


def jwk(private: EllipticCurvePrivateKey) -> dict[str, Any]:
    key = ECAlgorithm.to_jwk(private.public_key(), as_dict=True)
    thumbprint = base64url_encode(hashlib.sha256(canonical(key)).digest())  # RFC 7638
    return {**key, "kid": thumbprint.decode(), "use": "sig", "alg": "ES256"}

"""An issuer's keys, without a broker."""

import asyncio
import json
from collections import Counter
from datetime import UTC, datetime, timedelta

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from jwt.algorithms import ECAlgorithm, RSAAlgorithm

from strongroom_host.broker import clock
from strongroom_host.broker.settings.broker import Settings
from strongroom_host.broker.trust import issuers
from strongroom_proto import pem
from tests.site import fails
from tests.sso.tools import server_certificate


def verifier(provider, folder, **changes):
    settings = Settings(listen="127.0.0.1:1", sso={"bank": provider.table(**changes)})
    own = issuers.Issuers(folder, settings)
    return lambda token: asyncio.run(own.verify(token))


def test_keys_come_only_under_the_issuers_ca_and_from_the_issuer_itself(provider, tmp_path):
    token, other_ca = provider.workload_token("reports"), server_certificate(tmp_path, "other")[0]
    assert verifier(provider, tmp_path)(token).claims["sub"] == "reports"
    with fails("DESTINATION_FAILED", "could not be verified by TLS"):
        verifier(provider, tmp_path, ca=other_ca.name)(token)
    misspelt = jwt.encode({"iss": provider.url + "/"}, pem.new_key(), "ES256")
    with fails("DESTINATION_FAILED", "calls itself"):
        verifier(provider, tmp_path, issuer=provider.url + "/")(misspelt)


def test_keys_that_cannot_be_fetched_again_are_not_used_for_long(
    provider, tmp_path, monkeypatch, caplog
):
    verify, token = verifier(provider, tmp_path), provider.workload_token("reports")
    verify(token)
    # No handshake passes while the broker's time is so far from the machine's.
    monkeypatch.setattr(issuers, "_PAUSE", 0)
    monkeypatch.setattr(clock, "_source", lambda: datetime.now(UTC) + timedelta(seconds=331))
    for _ in range(3):
        with fails("DESTINATION_FAILED"):
            verify(token)
    assert caplog.text.count("The issuer") == 1


def test_few_forged_tokens_wait_for_keys_and_they_keep_out_no_known_one(provider, tmp_path):
    settings = Settings(listen="127.0.0.1:1", sso={"bank": provider.table(keys_seconds=1)})
    verify, token = issuers.Issuers(tmp_path, settings).verify, provider.workload_token("reports")
    forged = [jwt.encode({"iss": provider.url}, pem.new_key(), "ES256")] * (issuers.MAX_WAITING + 2)

    async def flood():
        await verify(token)
        await asyncio.sleep(1.1)  # so that it must wait too
        return await asyncio.gather(*map(verify, [*forged, token]), return_exceptions=True)

    for _ in range(2):  # the places are given back
        *refused, signed = asyncio.run(flood())
        codes = Counter(error.code.name for error in refused)
        assert codes == {"UNAUTHENTICATED": issuers.MAX_WAITING, "BUSY": 2}
        assert signed.claims["sub"] == "reports"


@pytest.mark.filterwarnings("ignore:The RSA key")
def test_fixed_keys_are_used_as_they_say_and_nothing_is_fetched(provider, tmp_path):
    good, for_encryption = pem.new_key(), pem.new_key()
    weak, for_pss = rsa.generate_private_key(65537, 1024), rsa.generate_private_key(65537, 2048)
    keys = [
        ECAlgorithm.to_jwk(good.public_key(), True),
        ECAlgorithm.to_jwk(for_encryption.public_key(), True) | {"use": "enc"},
        RSAAlgorithm.to_jwk(weak.public_key(), True),
        RSAAlgorithm.to_jwk(for_pss.public_key(), True) | {"alg": "PS256"},
    ]
    verify = verifier(provider, tmp_path, jwks=json.dumps({"keys": keys}))
    claims, fetches = {"iss": provider.url}, provider.key_fetches
    assert verify(jwt.encode(claims, for_pss, "PS256")).claims == claims
    # ECDSA gives the same claims another signature each time, and anyone can make a second.
    assert len({verify(jwt.encode(claims, good, "ES256")).digest for _ in range(2)}) == 1
    for key, algorithm in (for_encryption, "ES256"), (weak, "RS256"), (for_pss, "RS256"):
        with fails("UNAUTHENTICATED", "not signed"):
            verify(jwt.encode(claims, key, algorithm))
    assert provider.key_fetches == fetches

"""A sealed broker's measured settings, with plain values."""

import tomllib

import pytest
import tomli_w

from strongroom_attestation.sealing.cosignature import StewardKey
from strongroom_host.broker.settings.broker import Settings
from strongroom_host.broker.settings.measured import PUBLIC_CAS, Measured
from tests.outside import make_ca

SEALED = {"stewards": [str(StewardKey("bank", bytes(32)))], "threshold": 1, "root": "ab" * 32}
SEALED |= {"first_identity": "admin", "first_key": ""}
COUNCIL = [str(StewardKey(name, name.encode() * 32)) for name in "abcd"]
RULE = {"dns": "a.bank", "name": "a", "roles": ["owner"]}
ISSUER = {"issuer": "https://a.bank", "ca": "company.pem", "client_id": "a", "groups": {"a": []}}
FULL = {
    "sso": {"staff": ISSUER},
    "listen": "127.0.0.1:7443",
    "company": {"bank": {"ca": "company.pem", "identities": [RULE]}},
    "sealed": SEALED | {"stewards": COUNCIL, "threshold": 3, "destination_cas": ["private.pem"]},
}


@pytest.fixture
def measure(tmp_path):
    for name in (PUBLIC_CAS, "company.pem", "private.pem", "other.pem"):
        make_ca(tmp_path / name)
    return lambda changes: Measured.of(tmp_path, Settings.model_validate(FULL | changes))[0]


@pytest.mark.parametrize(
    "changes",
    [
        *(
            {"sealed": FULL["sealed"] | {name: value}}
            for name, value in {
                "stewards": COUNCIL[:3],
                "threshold": 4,
                "first_key": "another",
                "root": "cd" * 32,
                "public_cas": "other.pem",
                "destination_cas": ["other.pem"],
            }.items()
        ),
        {"bases": ["0" * 64]},
        {"company": {"bank": {"ca": "other.pem", "identities": [RULE]}}},
        {"company": {"bank": {"ca": "company.pem", "identities": [RULE | {"dns": "b.bank"}]}}},
        {"sso": {"staff": ISSUER | {"issuer": "https://b.bank"}}},
        {"sso": {"staff": ISSUER | {"ca": "other.pem"}}},
        {"sso": {"staff": ISSUER | {"jwks": '{"keys": []}'}}},
        {"sso": {"staff": ISSUER | {"groups": {"a": ["owner"]}}}},
        {"remote_simulated_workers": True},
        {"attestation_seconds": 86400},
    ],
)
def test_setting_that_bears_on_secrecy_is_measured_and_not_the_launchers(measure, changes):
    public = measure({})
    assert measure(changes).write() != public.write()
    assert public.with_operators(changes) == public.with_operators({})


def test_a_default_measures_the_same_once_upgrade_has_written_it_out(tmp_path):
    (tmp_path / PUBLIC_CAS).touch()
    brief = Settings.model_validate({"listen": "127.0.0.1:7443", "sealed": SEALED})
    saved = Settings.model_validate(tomllib.loads(tomli_w.dumps(brief.model_dump())))
    assert Measured.of(tmp_path, brief)[0].write() == Measured.of(tmp_path, saved)[0].write()

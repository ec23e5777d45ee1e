"""A sealed broker's measured settings, with plain values."""

import tomllib

import tomli_w

from strongroom_attestation.sealing.cosignature import StewardKey
from strongroom_host.broker.settings.broker import Settings
from strongroom_host.broker.settings.measured import PUBLIC_CAS, Measured


def test_a_default_measures_the_same_once_upgrade_has_written_it_out(tmp_path):
    (tmp_path / PUBLIC_CAS).touch()
    sealed = {"stewards": [str(StewardKey("bank", bytes(32)))], "threshold": 1, "root": "ab" * 32}
    sealed |= {"first_identity": "admin", "first_key": ""}
    brief = Settings.model_validate({"listen": "127.0.0.1:7443", "sealed": sealed})
    saved = Settings.model_validate(tomllib.loads(tomli_w.dumps(brief.model_dump())))
    assert Measured.of(tmp_path, brief)[0].write() == Measured.of(tmp_path, saved)[0].write()

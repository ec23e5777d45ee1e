"""Which of a sealed broker's settings are in its image, where its operator cannot change them.

Every setting is, unless it is listed here. So a new one is measured until someone decides that it
cannot bear on secrecy.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from strongroom_host.broker.settings.broker import Settings
from strongroom_host.documents import Table, validate
from strongroom_proto import pem

NAME, PUBLIC_CAS = "settings.json", "public-cas.pem"

# The launcher gives these to the enclave. They can only slow or stop the service.
OPERATORS = {
    *("listen", "hosts", "gateway_proxy", "jwks_listen", "drain_seconds", "quotas", "max_runs"),
    *("pool_ceiling", "pool_idle_seconds", "session_idle_seconds", "sessions_per_caller"),
}
# The enclave never sees these. It checks whatever comes from the stores and the source.
LAUNCHERS = {
    *("database", "s3", "backup_recipients", "follow_upgrades"),
    *("collateral_source", "collateral_root_crl", "collateral_ca", "collateral_early"),
}


class Measured(Table):
    """All of it is public."""

    format: Literal[1] = 1
    settings: dict[str, Any]  # as in broker.toml
    files: dict[str, str]  # the CAs that those name, in PEM
    public_cas: str  # the SHA-256 of that file, which is too large for every receipt

    @classmethod
    def of(cls, folder: Path, settings: Settings) -> tuple["Measured", bytes]:
        """With the public CAs."""
        # A default of 30 is 30.0 once it has been saved and read, and both must measure alike.
        settings = validate(Settings, settings.model_dump(), NAME)
        kept, files = settings.model_dump(exclude=OPERATORS | LAUNCHERS), {}

        def take(path: str, name: str) -> str:
            files[name] = _certificates_in(folder / path)
            return name

        for name, company in kept["company"].items():
            company["ca"] = take(company["ca"], f"company-{name}.pem")
            company["crl"] = company["crl"] and crl_of(name)
        sealed = kept["sealed"]
        sealed["destination_cas"] = [
            take(path, f"destination-{number}.pem")
            for number, path in enumerate(sealed["destination_cas"], 1)
        ]
        public_cas = (folder / sealed.pop("public_cas")).read_bytes()
        del sealed["release"]
        digest = hashlib.sha256(public_cas).hexdigest()
        return cls(settings=kept, files=files, public_cas=digest), public_cas

    @classmethod
    def read(cls, data: bytes) -> "Measured":
        return validate(cls, json.loads(data), NAME)

    def write(self) -> bytes:
        return json.dumps(self.model_dump(), indent=1, sort_keys=True).encode()

    def with_operators(self, given: Mapping[str, object]) -> Settings:
        """Anything else that is given is ignored."""
        allowed = {name: given[name] for name in OPERATORS & given.keys()}
        return validate(Settings, {"listen": "127.0.0.1:7443"} | allowed | self.settings, NAME)


def crl_of(company: str) -> str:
    """A CRL is signed and changes often, so the launcher supplies it, under this name."""
    return f"company-{company}.crl"


def _certificates_in(path: Path) -> str:
    return "".join(map(pem.pem, pem.read_certificates(path)))

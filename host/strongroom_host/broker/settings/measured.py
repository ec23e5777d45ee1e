"""Which of a sealed broker's settings are in its image, where its operator cannot change them.

Every setting is in the image unless it is listed here. So a new setting is measured until someone
decides that it cannot affect secrecy.
"""

import hashlib
import json
import re
import ssl
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, cast

from strongroom_host.broker.settings.broker import Settings
from strongroom_host.broker.settings.sealed import SealedSettings
from strongroom_host.documents import Table, validate
from strongroom_proto import pem
from strongroom_proto.errors import Code, StrongroomError

NAME, PUBLIC_CAS = "settings.json", "public-cas.pem"

_CERTIFICATE = re.compile(f"{ssl.PEM_HEADER}[A-Za-z0-9+/=\\s]+{ssl.PEM_FOOTER}")

# The launcher gives these to the enclave. They can only slow or stop the service.
OPERATORS = {
    *("listen", "hosts", "gateway_proxy", "jwks_listen", "drain_seconds", "quotas", "max_runs"),
    *("pool_ceiling", "pool_idle_seconds", "session_idle_seconds", "sessions_per_caller"),
    "http",
}
# The enclave never sees these. It checks whatever comes from the stores and the source.
LAUNCHERS = {
    *("database", "s3", "backup_recipients", "follow_upgrades"),
    *("collateral_source", "collateral_root_crl", "collateral_ca", "collateral_early"),
}


class Measured(Table):
    """The settings and CAs in a sealed broker's image. All of it is public."""

    format: Literal[1] = 1
    settings: dict[str, Any]  # as in broker.toml
    files: dict[str, str]  # the CAs that those name, in PEM
    public_cas: str  # the SHA-256 of that file, which is too large for every receipt

    @classmethod
    def of(cls, folder: Path, settings: Settings) -> tuple["Measured", bytes]:
        """Returns the measured settings, and the content of the public CAs' file."""
        public_cas = (folder / cast(SealedSettings, settings.sealed).public_cas).read_text()
        public_cas = as_pem(certificates_in(public_cas))
        digest = hashlib.sha256(public_cas.encode()).hexdigest()

        def read(path: str) -> str:
            return "".join(map(pem.pem, pem.read_certificates(folder / path)))

        return cls._of(settings, read, digest), public_cas.encode()

    @classmethod
    def read(cls, data: bytes) -> "Measured":
        """Accepts only the exact bytes that `of` would produce.

        The operator writes this file, and could otherwise use one file name twice, so that a CRL
        from the launcher replaced a CA that the stewards were shown.
        """
        given = validate(cls, json.loads(data), NAME)

        def read(name: str) -> str:
            return as_pem(certificates_in(given.files.get(name, "")))

        if cls._of(given.with_operators({}), read, given.public_cas).write() != data:
            message = "The release's settings are not in the form that Strongroom writes."
            raise StrongroomError(Code.MEASUREMENT_MISMATCH, message, "Do not approve it.")
        return given

    @classmethod
    def _of(cls, settings: Settings, read: Callable[[str], str], public_cas: str) -> "Measured":
        # A default of 30 is 30.0 once it has been saved and read, and both must measure alike.
        settings = validate(Settings, settings.model_dump(), NAME)
        kept, files = settings.model_dump(exclude=OPERATORS | LAUNCHERS), {}

        def take(path: str, name: str) -> str:
            files[name] = read(path)
            return name

        for name, company in kept["company"].items():
            company["ca"] = take(company["ca"], f"company-{name}.pem")
            company["crl"] = company["crl"] and f"company-{name}.crl"  # the launcher supplies it
        for name, issuer in kept["sso"].items():
            issuer["ca"] = issuer["ca"] and take(issuer["ca"], f"sso-{name}.pem")
        sealed = kept["sealed"]
        sealed["destination_cas"] = [
            take(path, f"destination-{number}.pem")
            for number, path in enumerate(sealed["destination_cas"], 1)
        ]
        del sealed["release"], sealed["public_cas"]
        return cls(settings=kept, files=files, public_cas=public_cas)

    def write(self) -> bytes:
        return json.dumps(self.model_dump(), indent=1, sort_keys=True).encode()

    def with_operators(self, given: Mapping[str, object]) -> Settings:
        """Adds the settings that the operator may choose.

        Any other setting in `given` is ignored.
        """
        allowed = {name: given[name] for name in OPERATORS & given.keys()}
        return validate(Settings, {"listen": "127.0.0.1:7443"} | allowed | self.settings, NAME)


def certificates_in(text: str) -> list[bytes]:
    """In DER, and not parsed: some public CAs break rules that our parser keeps."""
    return [*map(ssl.PEM_cert_to_DER_cert, _CERTIFICATE.findall(text))]


def as_pem(certificates: Iterable[bytes]) -> str:
    return "".join(map(ssl.DER_cert_to_PEM_cert, certificates))


def machines_cas() -> list[bytes]:
    return sorted(ssl.create_default_context().get_ca_certs(binary_form=True))

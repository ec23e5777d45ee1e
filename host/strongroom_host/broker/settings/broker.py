"""broker.toml. No RPC changes it."""

import ipaddress
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from strongroom_host import pcs
from strongroom_host.broker.settings.cluster import BucketSettings, DatabaseSettings
from strongroom_host.broker.settings.company import CompanySettings
from strongroom_host.broker.settings.sealed import SealedSettings
from strongroom_host.broker.settings.sso import SsoSettings
from strongroom_host.custody.settings import CustodySettings
from strongroom_host.documents import Table, read_toml, validate
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import MAX_DATASET
from strongroom_wire.age import AgeError
from strongroom_wire.age.keys import Recipient, require_alike

NAME = "broker.toml"
MAX_POOL = 1024


def _host(host: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9.-]{0,251}[A-Za-z0-9])?", host):
        try:
            ipaddress.ip_address(host)
        except ValueError:
            raise ValueError("expected a DNS name or an IP address, without a port") from None
    return host


def split_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(\[[^\]]+\]|[^:]+):([0-9]{1,5})", address)
    if not match or not 0 < int(match[2]) < 65536:
        raise ValueError("expected HOST:PORT, like 127.0.0.1:7443")
    return _host(match[1].strip("[]")), int(match[2])


def local_host(address: str) -> str:
    """The host name by which this machine reaches a server that listens at this address."""
    host, _ = split_address(address)
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)  # noqa: S104


def _join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _recipients(texts: list[str]) -> list[str]:
    try:
        require_alike(*(Recipient.parse(text.strip()) for text in texts))
    except AgeError as error:
        raise ValueError(str(error)) from None
    return texts


def check_address(address: str) -> str:
    return _join(*split_address(address))


def _optional(check: Callable[[str], str]) -> AfterValidator:
    return AfterValidator(lambda value: value and check(value))


class Quotas(Table):
    """Limits for each identity. 0 means no limit."""

    calls_per_second: float = Field(default=0, ge=0, le=1e6)
    """Calls that an identity may make to each broker, with a burst of 10 seconds' worth or 20
    calls. A call over the limit gets `BUSY` and a time to retry. Calls that cancel, revoke or
    suspend are counted separately.
    """
    storage_bytes: int = Field(default=0, ge=0)
    """Total size of an identity's datasets, outputs, agents and unfinished uploads.

    See docs/reference/datasets.md#quotas.
    """


class Settings(Table):
    listen: Annotated[str, AfterValidator(check_address)]
    """The `HOST:PORT` on which the gRPC API listens."""
    http: Annotated[str, _optional(check_address)] = ""
    """The `HOST:PORT` on which the API is also served as HTTP and JSON, with the same mTLS.

    `serve --http` overrides it. See docs/reference/clients.md#http-and-json.
    """
    hosts: list[Annotated[str, AfterValidator(_host)]] = []
    """Host names and IP addresses for the broker's certificate. Invitations use the first."""
    bases: list[Annotated[str, Field(pattern="^[0-9a-f]{64}$")]] = []
    """The digests of the bases that agents may be built on.

    `init` lists one. The first is the default, unless the broker follows upgrades
    (`follow_upgrades`). See docs/reference/images.md#bases.
    """
    follow_upgrades: bool | None = None
    """Whether the broker makes the default base from its own installation, so that an upgrade
    renews it. If not set, this is true when the broker itself made the first of `bases`.
    """
    remote_simulated_workers: bool = False
    """Gives the simulated platform's key to any worker.

    Such a worker can forge quotes, and so read any granted data.
    """
    nonce_seconds: float = Field(30, gt=0, le=600)
    """How long an enclave has to answer the broker's attestation challenge."""
    attestation_seconds: float = Field(600, gt=0, le=86400)
    """How old an enclave's quote may be when keys are released.

    This also limits how long a session lasts.
    """
    collateral_source: Annotated[str, _optional(pcs.check_source)] = ""
    """Where to fetch collateral: `intel` for Intel's PCS, version 4, or the URL of a PCCS.

    If empty, the broker fetches none. See docs/reference/broker.md#collateral.
    """
    collateral_root_crl: Annotated[str, _optional(pcs.check_url)] = ""
    """The URL of Intel's root CRL.

    Set it for a mirror of the PCS, whose API does not serve that CRL.
    """
    collateral_ca: str = ""
    """A PEM file of CAs to trust for TLS to `collateral_source`, besides the system's CAs.

    The path is relative to the broker's folder.
    """
    collateral_early: bool = False
    """Fetch Intel's newest ("early") TCB evaluation instead of the standard one."""
    collateral_refresh_seconds: float = Field(6 * 3600, ge=0.1, le=7 * 86400)
    """How often each piece of collateral is fetched again.

    A new revocation can go unnoticed for this long.
    """
    approval_seconds: float = Field(900, gt=0, le=7200)
    """How long a request waits for an approver. See docs/reference/grants.md#approvals."""
    gateway_proxy: Annotated[str, Field(pattern=r"^(http://[!-~]+)?$")] = ""
    """An HTTP proxy for the gateway's outside calls, like `http://user:password@proxy:3128`.

    See docs/reference/gateway.md#what-happens-to-a-request.
    """
    jwks_listen: Annotated[str, _optional(check_address)] = ""
    """The `HOST:PORT` on which to publish the gateway's public keys.

    See docs/reference/gateway.md#credentials.
    """
    backup_recipients: Annotated[list[str], AfterValidator(_recipients)] = []
    """The age recipients that backups are sealed to.

    See docs/reference/keys-and-identities.md#backups.
    """
    output_bytes: int = Field(16 << 30, gt=0, le=MAX_DATASET)
    """The most that one run may write to its outputs. See docs/reference/agents.md#outputs."""
    max_runs: int = Field(256, ge=2, le=100_000)
    """The most runs that can be queued or running at once, not counting calls in sessions.

    See docs/reference/broker.md#the-queue.
    """
    pool_ceiling: int = Field(4, ge=0, le=MAX_POOL)
    """The most enclaves in one warm pool, by default. See docs/reference/broker.md#warm-pools."""
    pool_idle_seconds: float = Field(60, gt=0, le=86400)
    """A warm pool that is not being used shrinks by one enclave each time this passes."""
    session_idle_seconds: float = Field(300, gt=0, le=86400)
    """How long a session may be idle before it ends. See docs/reference/clients.md#sessions."""
    sessions_per_caller: int = Field(16, ge=0, le=10_000)
    """How many sessions one caller may have open."""
    custody: CustodySettings = CustodySettings()
    company: CompanySettings = CompanySettings()
    sso: SsoSettings = SsoSettings()
    drain_seconds: float = Field(0, ge=0, le=86400)
    """How long runs may continue after the broker gets SIGTERM.

    See docs/reference/broker.md#a-cluster.
    """
    result_days: float = Field(0, ge=0, le=36500)
    """How long tasks and results are kept. 0 keeps them forever.

    See docs/reference/datasets.md#old-results.
    """
    quotas: Quotas = Quotas()
    database: DatabaseSettings | None = None
    s3: BucketSettings | None = None
    sealed: SealedSettings | None = None

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if bool(self.database) != bool(self.s3):
            raise ValueError("expected both [database] and [s3], or neither")
        if self.sealed and (self.custody.vault or self.custody.pkcs11):
            raise ValueError(
                "expected no Vault or HSM, as a sealed broker's custody is its stewards"
            )
        self.sso.require_apart_from(self.company)
        if self.sealed:
            self.sso.require_fit_to_seal()
        return self

    @classmethod
    def load(cls, folder: Path) -> "Settings":
        if not (folder / NAME).exists():
            message = f"There is no broker in {folder}."
            raise StrongroomError(Code.NOT_SET_UP, message, "Run `strongroom init --simulation`.")
        return validate(cls, read_toml((folder / NAME).read_bytes(), NAME), NAME)

    @property
    def host_and_port(self) -> tuple[str, int]:
        return split_address(self.listen)

    @property
    def local_address(self) -> str:
        return _join(local_host(self.listen), self.host_and_port[1])

    @property
    def public_address(self) -> str:
        return _join(self.hosts[0], self.host_and_port[1]) if self.hosts else self.local_address

    def advertised(self, given: str) -> str:
        """Where the other brokers of a cluster reach this one."""
        try:
            host, port = split_address(given or self.listen)
        except ValueError as error:
            raise StrongroomError(Code.INVALID_ARGUMENT, f"--advertise: {error}.") from None
        if host in ("0.0.0.0", "::"):  # noqa: S104
            message = f"Other brokers cannot reach this one at {_join(host, port)}."
            raise StrongroomError(Code.INVALID_ARGUMENT, message, "Give --advertise HOST:PORT.")
        return _join(host, port)

    def http_address(self, given: str | None) -> str:
        """Empty if HTTP is not served. `given` is the option, which overrides the setting."""
        try:
            return self.http if given is None else given and check_address(given)
        except ValueError as error:
            raise StrongroomError(Code.INVALID_ARGUMENT, f"--http: {error}.") from None

    @property
    def names(self) -> list[str]:
        """The names in the broker's certificate."""
        return list(dict.fromkeys([*self.hosts, local_host(self.listen), "localhost"]))

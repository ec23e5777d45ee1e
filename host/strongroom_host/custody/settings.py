"""The [custody] table of broker.toml. It names where credentials are, and never holds one."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from strongroom_host.documents import File, Table, read_toml, secure_url, validate

# No part is empty or begins with a dot, and nothing in it is an escape: a path only goes down.
VAULT_PATH = re.compile(r"\w[\w.-]{0,127}(/\w[\w.-]{0,127}){0,15}", re.ASCII)


def _vault_path(path: str) -> str:
    if path and not VAULT_PATH.fullmatch(path):
        raise ValueError("expected names of letters, digits, '_', '.' and '-', with '/' between")
    return path


_Path = Annotated[str, AfterValidator(_vault_path)]
_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]
_Variable = Annotated[str, Field(pattern=r"^([A-Za-z_][A-Za-z0-9_]*)?$")]


class VaultSettings(Table):
    address: Annotated[str, AfterValidator(secure_url)]
    """Vault's URL. It must be `https`, or `http` on loopback."""
    token_file: File = ""
    """The absolute path of a file with the Vault token. Set this or `token_env`."""
    token_env: _Variable = ""
    """The name of an environment variable with the Vault token."""
    ca: File = ""
    """The absolute path of a PEM file of CAs to trust for Vault, instead of the public CAs."""
    namespace: _Path = ""
    """Vault's namespace."""
    transit_mount: Annotated[_Path, Field(min_length=1)] = "transit"
    """Where the transit engine is mounted."""
    key: _Name = "strongroom"
    """The name of the transit key that wraps the master key."""
    kv_mount: _Path = ""
    """Where a KV version 2 engine is mounted, for secrets that are kept in Vault.

    See docs/reference/keys-and-identities.md#vault.
    """
    kv_prefix: _Path = ""
    """The folder for Strongroom's secrets in that engine.

    Set both this and `kv_mount`, or neither.
    """

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if bool(self.token_file) == bool(self.token_env):
            raise ValueError("expected one of token_file and token_env")
        if bool(self.kv_mount) != bool(self.kv_prefix):
            raise ValueError("expected both kv_mount and kv_prefix, or neither")
        if self.ca and not self.address.startswith("https:"):
            raise ValueError("expected an https address, because `ca` is set")
        return self


class Pkcs11Settings(Table):
    module: Annotated[File, Field(min_length=1)]
    """The absolute path of the vendor's PKCS#11 library."""
    token_label: Annotated[str, Field(min_length=1, max_length=32)]
    """The label of the HSM token to use."""
    pin_file: File = ""
    """The absolute path of a file with the user PIN. Set this or `pin_env`."""
    pin_env: _Variable = ""
    """The name of an environment variable with the user PIN."""
    key: _Name = "strongroom"
    """The prefix of the label of each key that the broker creates."""

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if bool(self.pin_file) == bool(self.pin_env):
            raise ValueError("expected one of pin_file and pin_env")
        return self


class CustodySettings(Table):
    master_key: Literal["file", "vault", "pkcs11"] = "file"
    """Where the next master key is kept.

    Required if there is a `[custody.vault]` or `[custody.pkcs11]` table.
    """
    lease_seconds: float = Field(default=30, ge=1, le=3600)
    """How long the broker keeps using the master key while Vault or the HSM does not answer.

    See docs/reference/keys-and-identities.md#the-lease.
    """
    vault: VaultSettings | None = None
    pkcs11: Pkcs11Settings | None = None

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if self.master_key != "file" and not getattr(self, self.master_key):
            raise ValueError(f"expected a table [custody.{self.master_key}]")
        # Otherwise one forgotten line would write to a file a key that was meant for Vault or an
        # HSM.
        if (self.vault or self.pkcs11) and "master_key" not in self.model_fields_set:
            raise ValueError('expected master_key = "file", "vault" or "pkcs11"')
        return self


class _Document(Table):
    custody: CustodySettings


def read_custody(data: bytes, name: str) -> CustodySettings:
    """From a file that has that table alone."""
    return validate(_Document, read_toml(data, name), name).custody

"""The [sealed] table of broker.toml, which `init --stewards` writes."""

import hashlib
from typing import Annotated, Self

from pydantic import Field, model_validator

from strongroom_attestation.sealing.cosignature import StewardKey
from strongroom_attestation.sealing.council import Council
from strongroom_host.documents import Table
from strongroom_proto.errors import StrongroomError

SIMULATION = "simulation.json"  # in the broker's folder: the keys of the simulated vendor

_Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class SealedSettings(Table):
    stewards: list[str]
    """The stewards' public keys, from `steward init`. They can never be changed."""
    threshold: int
    """How many stewards must answer for the broker to work. It can never be changed."""
    root: _Digest
    """The SHA-256 of the only attestation root that the broker trusts. It can never be changed."""
    first_identity: str
    """The name of the first admin."""
    first_key: str
    """The first admin's public key, in PEM."""
    public_cas: str = "public-cas.pem"
    """A PEM file of the CAs that the gateway trusts, relative to the broker's folder.

    `init` copies this machine's CAs into it.
    """
    destination_cas: list[str] = []
    """PEM files of private CAs, relative to the broker's folder.

    `destination add --ca` accepts only these CAs.
    """
    mcp: bool = False
    """Whether the image includes the MCP SDK, which destinations that are MCP servers need.

    `init` turns it on if the SDK is installed.
    """
    memory: str = "2GiB"
    """The memory size of the broker's enclave."""
    edmm: bool = False
    """Whether the broker's enclave uses EDMM (SGX2's dynamic memory), like an agent's `edmm`.

    See docs/reference/images.md.
    """
    release: Annotated[str, Field(pattern="^([0-9a-f]{64})?$")] = ""
    """The measurement that `serve` launches. `init` and `upgrade` set it."""

    @property
    def council(self) -> Council:
        return Council(tuple(map(StewardKey.parse, self.stewards)), self.threshold)

    @property
    def origin(self) -> str:
        """Marks a sealed broker's bucket. An ordinary broker uses the name of its log for that."""
        return f"sealed/{hashlib.sha256(self.first_key.encode()).hexdigest()}"

    @model_validator(mode="after")
    def _is_a_council(self) -> Self:
        try:
            _ = self.council
        except StrongroomError as error:
            raise ValueError(error.message) from None
        return self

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
    """Their keys, from `steward init`. They never change."""
    threshold: int
    """How many must answer. It never changes."""
    root: _Digest
    """The SHA-256 of the one attestation root that it trusts. It never changes."""
    first_identity: str
    """The name of the first admin."""
    first_key: str
    """That admin's public key, in PEM."""
    public_cas: str = "public-cas.pem"
    """A PEM file of the CAs that the gateway trusts, relative to the broker's folder. `init`
    copies the machine's."""
    destination_cas: list[str] = []
    """PEM files, relative to the broker's folder. `destination add --ca` takes only these."""
    mcp: bool = False
    """Whether the image has the MCP SDK, for destinations that are MCP servers. `init` sets it if
    that is installed."""
    memory: str = "2GiB"
    """Of the broker's enclave."""
    edmm: bool = False
    """As for an agent. See docs/images.md."""
    release: Annotated[str, Field(pattern="^([0-9a-f]{64})?$")] = ""
    """The measurement that `serve` launches. `init` and `upgrade` set it."""

    @property
    def council(self) -> Council:
        return Council(tuple(map(StewardKey.parse, self.stewards)), self.threshold)

    @property
    def origin(self) -> str:
        """Marks its bucket, as the name of its log does an ordinary broker's."""
        return f"sealed/{hashlib.sha256(self.first_key.encode()).hexdigest()}"

    @model_validator(mode="after")
    def _is_a_council(self) -> Self:
        try:
            _ = self.council
        except StrongroomError as error:
            raise ValueError(error.message) from None
        return self

"""The [custody] table of broker.toml."""

from pydantic import BaseModel, ConfigDict


class CustodySettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

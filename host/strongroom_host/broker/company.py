"""The [company] table of broker.toml."""

from pydantic import BaseModel, ConfigDict


class CompanySettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

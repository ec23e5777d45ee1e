"""What a launcher tells a sealed broker as it starts. None of it can bear on secrecy."""

from typing import Any, Literal

import msgspec

SUPERSEDED = 75  # the enclave's exit status when another broker has written to its database


class Orders(msgspec.Struct, frozen=True):
    settings: dict[str, Any]  # those that are the operator's to choose
    dialect: Literal["sqlite", "postgresql"]
    in_a_bucket: bool
    has_a_collateral_source: bool
    with_worker: bool
    logs_json: bool
    with_monitor: bool

"""The Python SDK.

with Client() as client:
    run = client.run("aml", inputs={"ledger": "ledger"}, task={"over": 500})
"""

from importlib import import_module
from typing import TYPE_CHECKING

from strongroom_proto.errors import Code, StrongroomError

if TYPE_CHECKING:
    from strongroom._datasets.pseudonyms.reveals import Revealed
    from strongroom._policy.grant_terms import GrantTerms
    from strongroom.async_client import AsyncClient, AsyncSession
    from strongroom.client import Client, Session
    from strongroom.pools import AsyncPool, Pool
    from strongroom.records import (
        AddedDataset,
        AgentVersion,
        Dataset,
        Grant,
        GrantRequest,
        JobGrants,
        RunRecord,
    )
    from strongroom.results import AsyncRelease, Outcome, Release, Run
    from strongroom.streams import AsyncStream, Stream
    from strongroom.verification import Verification, verify

__all__ = [
    "AddedDataset",
    "AgentVersion",
    "AsyncClient",
    "AsyncPool",
    "AsyncRelease",
    "AsyncSession",
    "AsyncStream",
    "Client",
    "Code",
    "Dataset",
    "Grant",
    "GrantRequest",
    "GrantTerms",
    "JobGrants",
    "Outcome",
    "Pool",
    "Release",
    "Revealed",
    "Run",
    "RunRecord",
    "Session",
    "Stream",
    "StrongroomError",
    "Verification",
    "verify",
]


def __getattr__(name: str) -> object:
    """Importing gRPC is slow, and commands that work offline have no need of it."""
    if name not in __all__:
        raise AttributeError(name)
    if name in ("Verification", "verify"):
        return getattr(import_module("strongroom.verification"), name)
    module = "async_client" if name.startswith("Async") else "client"
    return getattr(import_module(f"strongroom.{module}"), name)


def __dir__() -> list[str]:
    return __all__

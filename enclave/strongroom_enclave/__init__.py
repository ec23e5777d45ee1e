"""The runtime inside the enclave, and the API that agents are written against."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from strongroom_enclave.context import Context

__all__ = ["Context"]


def __getattr__(name: str) -> object:
    """Imports `Context` on first use, because the runtime must take over imports before that."""
    if name != "Context":
        raise AttributeError(name)
    from strongroom_enclave.context import Context

    return Context

"""What a custody does: it protects a master key with a key of its own, which never leaves it."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol, TypeVar

from strongroom_proto.errors import Code, StrongroomError

SECONDS = 5  # for one answer

_T = TypeVar("_T")


@dataclass(frozen=True)
class Protected:
    key: str  # which of the custody's keys, as its operator would look for it
    ciphertext: bytes


class Custody(Protocol):
    """Each method may block, and may be called from any thread."""

    def protect(self, master: bytes, instead_of: str) -> Protected:
        """Under a newer key than `instead_of`, which is empty if this custody has none of ours."""

    def recover(self, protected: Protected) -> bytes: ...

    def discard(self, before: str) -> None:
        """Nothing live needs an older key, or any key if `before` is empty. May be told twice."""


def unavailable(message: str, hint: str) -> StrongroomError:
    return StrongroomError(Code.CUSTODY_UNAVAILABLE, message, hint)


async def aside(work: Callable[[], _T]) -> _T:
    """On a thread of its own, so that a driver that hangs holds up neither runs nor an exit."""
    done: Future[_T] = Future()

    def run() -> None:
        if done.set_running_or_notify_cancel():
            try:
                done.set_result(work())
            except Exception as error:
                done.set_exception(error)

    threading.Thread(target=run, name="custody", daemon=True).start()
    try:
        return await asyncio.wait_for(asyncio.wrap_future(done), 4 * SECONDS)
    except TimeoutError:
        raise unavailable(
            "Custody did not answer in time.", "Check that Vault or the HSM is running."
        ) from None

"""Work that goes on when its caller leaves."""

import asyncio
from collections.abc import Awaitable
from typing import Any, TypeVar

from strongroom_proto.errors import Code, StrongroomError

_T = TypeVar("_T")


async def shielded(work: Awaitable[_T]) -> _T:
    """As `asyncio.shield`, which would report the refusal of a caller who has left as a bug."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        task.add_done_callback(_report_a_fault)
        raise


def _report_a_fault(task: "asyncio.Future[Any]") -> None:
    error = None if task.cancelled() else task.exception()
    if error and (not isinstance(error, StrongroomError) or error.code == Code.STORAGE_FAILED):
        context = {"message": "Work that outlived its caller failed.", "exception": error}
        task.get_loop().call_exception_handler(context)

"""The calls that a server is serving, so that it can outlast them."""

import asyncio
from contextlib import suppress
from typing import Any

CLEAN_UP_SECONDS = 2  # for a call that has been cancelled


class OpenCalls:
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def add_current_task(self) -> None:
        if task := asyncio.current_task():
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    def cancel(self) -> None:
        for task in self._tasks:
            if not task.cancelling():  # a second cancellation would cut its clean-up short
                task.cancel()

    async def wait(self, seconds: float) -> None:
        """Also for those that begin meanwhile."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._tasks:
                    await asyncio.wait(self._tasks)

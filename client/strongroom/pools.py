"""Sessions that are kept open for a service, and replaced before they expire."""

# ruff: noqa: ASYNC109 - a timeout here is the broker's deadline for the run

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Self

from strongroom._runs import retries, run_calls
from strongroom._runs.keeper import Keeper
from strongroom.results import Run, run_of
from strongroom_proto.errors import StrongroomError
from strongroom_proto.v1.run_pb2 import RunAgentRequest, RunAgentResponse


class Pool:
    """Returned by `Client.pool`. Threads may share a pool: each call gets the next free session."""

    def __init__(self, keeper: Keeper, receipt: Callable[[str], bytes]) -> None:
        self._keeper, self._receipt = keeper, receipt

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def call(
        self,
        task: object = None,
        *,
        outputs: Mapping[str, str] | None = None,
        timeout: float | None = None,
        recipient: str | None = None,
        idempotency_key: str | None = None,
    ) -> Run:
        """Run one task, like `Session.call`. It is retried only if that cannot repeat an effect.

        `timeout` includes the time spent waiting for a free session or a busy broker.
        """
        spec = run_calls.spec_of(
            task, outputs=outputs, recipient=recipient, idempotency_key=idempotency_key
        )
        send = partial(run_calls.run, self._keeper.broker)
        return run_of(spec, retries.call(self._keeper, spec, send, timeout), self._receipt)

    def close(self) -> None:
        """Close the pool. Calls that are waiting for a session fail, and running calls finish."""
        self._keeper.close()


class AsyncPool:
    """Returned by `AsyncClient.pool`. Tasks may share it, and a waiting call holds no thread."""

    def __init__(
        self,
        keeper: Keeper,
        receipt: Callable[[str], bytes],
        send: Callable[[RunAgentRequest, float | None], Awaitable[RunAgentResponse]],
    ) -> None:
        self._keeper, self._receipt, self._send = keeper, receipt, send

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def call(
        self,
        task: object = None,
        *,
        outputs: Mapping[str, str] | None = None,
        timeout: float | None = None,
        recipient: str | None = None,
        idempotency_key: str | None = None,
    ) -> Run:
        spec = run_calls.spec_of(
            task, outputs=outputs, recipient=recipient, idempotency_key=idempotency_key
        )
        attempts = retries.Attempts((keeper := self._keeper).broker, spec, timeout, keeper)
        while True:
            with keeper.lease() as ticket:
                try:
                    async with asyncio.timeout(attempts.time_left()):
                        member = await asyncio.wrap_future(ticket)
                except TimeoutError:
                    raise keeper.too_late() from None
                left = attempts.time_left()
                try:
                    with attempts.in_session(member):
                        response = await self._send(RunAgentRequest(spec=spec), left)
                    return run_of(spec, response, self._receipt)
                except StrongroomError as error:
                    pause = await asyncio.to_thread(attempts.pause_after, error, member)
            await asyncio.sleep(pause)

    async def close(self) -> None:
        await asyncio.to_thread(self._keeper.close)

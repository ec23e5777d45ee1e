"""A channel for a certificate that something else replaces on disk, perhaps every hour.

gRPC fixes a channel's certificate, so each new one gets a new channel. Calls that are under way
keep the old channel, which is closed after the last of them.
"""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any

import grpc


class _Lease:
    def __init__(self, channel: grpc.Channel) -> None:
        self.channel = channel
        # In a thread of its own, as the last reference may be dropped inside gRPC's.
        closing = threading.Thread(target=channel.close, daemon=True)
        weakref.finalize(self, closing.start).atexit = False


class RenewingChannel:
    """As much of `grpc.Channel` as stubs use."""

    def __init__(self, first: grpc.Channel, renewed: Callable[[], grpc.Channel | None]) -> None:
        self._lease, self._renewed, self._lock = _Lease(first), renewed, threading.Lock()
        self._open, self._closed = weakref.WeakSet([self._lease]), False
        for shape in ("unary_unary", "unary_stream", "stream_unary", "stream_stream"):
            setattr(self, shape, partial(_Method, self._current, shape))

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for lease in list(self._open):
                lease.channel.close()

    def _current(self) -> _Lease:
        with self._lock:
            if not self._closed and (channel := self._renewed()):
                self._lease = _Lease(channel)
                self._open.add(self._lease)
            return self._lease


class _Method:
    def __init__(self, current: Callable[[], _Lease], shape: str, *given: Any, **named: Any):
        self._current, self._on = current, methodcaller(shape, *given, **named)

    def __call__(self, *given: Any, **named: Any) -> Any:
        return self._invoke("__call__", *given, **named)

    def __getattr__(self, way: str) -> Any:
        """`future` and `with_call`."""
        return partial(self._invoke, way)

    def _invoke(self, way: str, *given: Any, **named: Any) -> Any:
        lease = self._current()
        outcome = getattr(self._on(lease.channel), way)(*given, **named)
        if isinstance(outcome, grpc.Future):  # it is still under way
            vars(outcome)["_lease"] = lease
        return outcome

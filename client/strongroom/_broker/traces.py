"""Passes the application's current OpenTelemetry span on to the broker, and nothing more of it."""

import sys
from functools import cached_property, partial
from typing import Any

import grpc

from strongroom_proto import tracing


class TracedChannel:
    """As much of `grpc.Channel` as stubs use. gRPC's interceptors cost several times as much."""

    def __init__(self, channel: grpc.Channel) -> None:
        for shape in ("unary_unary", "unary_stream", "stream_unary", "stream_stream"):
            setattr(self, shape, partial(_Method, getattr(channel, shape)))


class _Method:
    def __init__(self, make: Any, *given: Any, **named: Any) -> None:
        self._make = partial(make, *given, **named)

    @cached_property
    def _method(self) -> Any:
        """A connection has a hundred methods, and most use one or two."""
        return self._make()

    def __call__(self, *given: Any, **named: Any) -> Any:
        return _invoke(self._method, *given, **named)

    def __getattr__(self, way: str) -> Any:
        """`future` and `with_call`."""
        return partial(_invoke, getattr(self._method, way))


def _invoke(method: Any, *given: Any, **named: Any) -> Any:
    if parent := tracing.traceparent() or _applications():
        named["metadata"] = (*(named.get("metadata") or ()), (tracing.HEADER, parent))
    return method(*given, **named)


def _applications() -> str:
    if "opentelemetry.trace" not in sys.modules:  # then it has no span, and need not wait for this
        return ""
    from opentelemetry import trace

    return tracing.traceparent_of(trace.get_current_span())

"""Spans, and the W3C `traceparent` that joins those of a client, a broker and a worker.

Nothing of OpenTelemetry is imported unless a collector is named. Even then neither its global
provider nor its context is set: a library that traces itself, as MCP's does, would record what an
agent chose, and pass the trace on to a destination.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal

from strongroom_proto.errors import Code, StrongroomError, quoted

if TYPE_CHECKING:
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider

HEADER = "traceparent"

_ENDPOINTS = "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"
_PROTOCOLS = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"
_MAX_PARENT = 256
_FLUSH_SECONDS = 1

_current: "ContextVar[trace.Span | None]" = ContextVar("span", default=None)
_provider: "TracerProvider | None" = None
_tracer: "trace.Tracer | None" = None


class Span:
    """Give it only ids that a broker made, numbers, and words from a closed set."""

    def __init__(self, recorded: "trace.Span | None") -> None:
        self._recorded, self.failure = recorded, ""

    def note(self, name: str, value: str | int) -> None:
        if self._recorded:
            self._recorded.set_attribute(name, value)


@contextmanager
def exporting(service: str) -> Iterator[None]:
    """Around a process's work. Does nothing unless the environment names a collector."""
    global _provider, _tracer
    if any(map(os.environ.get, _ENDPOINTS)):
        _provider = _exporter(os.environ.get("OTEL_SERVICE_NAME") or f"strongroom-{service}")
        _tracer = _provider.get_tracer("strongroom") if _provider else None
    try:
        yield
    finally:
        finish()


def finish() -> None:
    """Sends the spans that have ended, and gives up soon on a collector that does not answer."""
    global _provider, _tracer
    provider, _provider, _tracer = _provider, None, None
    if provider:
        (sending := threading.Thread(target=provider.shutdown, daemon=True)).start()
        sending.join(_FLUSH_SECONDS)


@contextmanager
def span(
    name: str,
    parent: str | None = None,
    kind: Literal["INTERNAL", "SERVER", "CLIENT"] = "INTERNAL",
) -> Iterator[Span]:
    """A child of the current span, or of `parent`, which is anyone's text.

    If that is no traceparent, a new trace begins. Of an exception only the code is recorded.
    """
    recorded = _start(_tracer, name, parent, kind) if _tracer else None
    own, outer = Span(recorded), _current.set(recorded)
    try:
        yield own
    except BaseException as error:
        own.failure = own.failure or code_of(error).name
        raise
    finally:
        _current.reset(outer)
        if recorded:
            _end(recorded, own.failure)


def traceparent() -> str:
    """The current span's, or "" if there is none."""
    return traceparent_of(current) if (current := _current.get()) else ""


def traceparent_of(span: "trace.Span") -> str:
    ids = span.get_span_context()
    return f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}" * ids.is_valid


def metadata() -> tuple[tuple[str, str], ...]:
    """For a gRPC call that continues the current span."""
    return ((HEADER, text),) if (text := traceparent()) else ()


def code_of(error: BaseException) -> Code:
    if isinstance(error, StrongroomError):
        return error.code
    return Code.INTERNAL if isinstance(error, Exception) else Code.CANCELLED


def _start(tracer: "trace.Tracer", name: str, parent: str | None, kind: str) -> "trace.Span":
    from opentelemetry import context, trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    if parent is None:
        within = trace.set_span_in_context(_current.get() or trace.INVALID_SPAN, context.Context())
    else:
        carrier = {HEADER: parent[:_MAX_PARENT]}
        within = TraceContextTextMapPropagator().extract(carrier, context.Context())
    return tracer.start_span(name, within, trace.SpanKind[kind])


def _end(recorded: "trace.Span", failure: str) -> None:
    from opentelemetry.trace import StatusCode

    if failure:
        recorded.set_attribute("error.type", failure)
        recorded.set_status(StatusCode.ERROR)
    recorded.end()


def _exporter(service: str) -> "TracerProvider | None":
    """These variables are often set for other programs, so a bad one stops only the traces."""
    import logging

    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    try:
        if (protocol := next(filter(None, map(os.environ.get, _PROTOCOLS)), "grpc")) != "grpc":
            raise ValueError(f"the protocol is {quoted(protocol)}, and only grpc is supported")
        resource = Resource.create({"service.name": service})
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    except Exception as error:
        log = logging.getLogger("strongroom.tracing")
        log.warning("No traces are sent. Check the OTEL_ variables: %s", str(error))
        return None
    return provider

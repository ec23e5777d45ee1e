"""What a broker counts and times. Every label's values are a closed set that no client adds to."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from prometheus_client import Counter, Histogram

from strongroom_host.telemetry import logs
from strongroom_proto import tracing
from strongroom_proto.errors import REFUSED, Code

_QUICK = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10
_LONG = 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600, 3600

_RPCS = Counter("strongroom_rpcs", "RPCs that have ended.", ["method", "code"])
_RPC_SECONDS = Histogram("strongroom_rpc_seconds", "Each RPC.", ["method"], buckets=_LONG)
_RUNS = Counter("strongroom_runs", "Runs that began and have ended.", ["state", "code"])
_RUN_SECONDS = Histogram("strongroom_run_seconds", "Each run that began.", buckets=_LONG)
_PHASE_SECONDS = Histogram(
    "strongroom_run_phase_seconds", "Each phase of a run.", ["phase"], buckets=_LONG
)
_CALLS = Counter("strongroom_outside_calls", "Agents' calls that have ended.", ["code"])
_CALL_SECONDS = Histogram("strongroom_outside_call_seconds", "Each agent's call.", buckets=_LONG)
_TRANSACTION_SECONDS = Histogram(
    "strongroom_transaction_seconds", "Each database transaction.", buckets=_QUICK
)
_TRANSACTION_FAILURES = Counter(
    "strongroom_transaction_failures", "Database transactions that did not commit."
)

log = logging.getLogger("strongroom.broker")


@contextmanager
def rpc(service: str, method: str, traceparent: str) -> Iterator[tracing.Span]:
    with tracing.span(f"{service}/{method}", traceparent, "SERVER") as span:
        try:
            with _timed(span, _RPC_SECONDS.labels(method)):
                yield span
        finally:
            _RPCS.labels(method, span.failure or "OK").inc()


@contextmanager
def run(run_id: str) -> Iterator[tracing.Span]:
    """Unless the run succeeded or this raises, set the span's `failure` to its code's name."""
    with tracing.span("run") as span, logs.about(run_id):
        span.note("strongroom.run_id", run_id)
        try:
            with _timed(span, _RUN_SECONDS):
                yield span
        finally:
            _RUNS.labels(state := _state(span.failure), span.failure or "OK").inc()
            if span.failure:
                log.info("A run ended as %s, with %s.", state, span.failure)


@contextmanager
def phase(name: Literal["approving", "waiting", "attesting", "working"]) -> Iterator[None]:
    with tracing.span(name), _PHASE_SECONDS.labels(name).time():
        yield


@contextmanager
def outside_call(number: int) -> Iterator[tracing.Span]:
    with tracing.span("outside call", kind="CLIENT") as span:
        span.note("strongroom.call", number)
        try:
            with _timed(span, _CALL_SECONDS):
                yield span
        finally:
            _CALLS.labels(span.failure or "OK").inc()


@contextmanager
def transaction() -> Iterator[None]:
    with _TRANSACTION_SECONDS.time(), _TRANSACTION_FAILURES.count_exceptions():
        yield


@contextmanager
def _timed(span: tracing.Span, seconds: Histogram) -> Iterator[None]:
    """Also sets the span's failure, in time for it to be counted."""
    try:
        with seconds.time():
            yield
    except BaseException as error:
        span.failure = span.failure or tracing.code_of(error).name
        raise


def _state(failure: str) -> str:
    if not failure:
        return "succeeded"
    if Code[failure] == Code.CANCELLED:
        return "cancelled"
    return "refused" if Code[failure].exit_code == REFUSED else "failed"


# A series that first appears at 1 shows no increase, so an alert would miss the first failure.
for _name in ("", *Code.__members__):
    _RUNS.labels(_state(_name), _name or "OK")

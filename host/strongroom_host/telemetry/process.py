"""What a server does first."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from strongroom_host.telemetry import logs, signals
from strongroom_proto import tracing


@contextmanager
def observed(
    service: Literal["broker", "launcher", "steward", "worker"], log_format: str = ""
) -> Iterator[None]:
    """Sets up the log and SIGTERM for good, and exports spans until the block ends."""
    logs.configure(service, log_format)
    with signals.exiting_on_sigterm(), tracing.exporting(service):
        yield

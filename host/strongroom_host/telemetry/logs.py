"""A server's log: one line on stderr for each event, and never a word that could be data.

An exception's text may quote whatever was being parsed, and a library's message whatever it was
handed. So of either only the type and the place are written.
"""

import io
import json
import logging
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, TextIO

from strongroom_proto import tracing
from strongroom_proto.errors import Code, StrongroomError

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

FORMAT = "STRONGROOM_LOG_FORMAT"

# Ours, and the exporter's, which is given nothing but our spans.
_TRUSTED = "strongroom.", "opentelemetry.exporter.", "opentelemetry.sdk."
_WITHHELD = "A library's message is withheld."
_PASSING = Code.STORAGE_FAILED, Code.STEWARDS_MISSING
_MAX_CAUSES, _MAX_FRAMES = 8, 40

_run_id = ContextVar("run", default="")
log = logging.getLogger("strongroom.process")


def configure(service: str, form: str = "", out_of_an_enclave: TextIO | None = None) -> None:
    """Once, as a process starts. With no `form`, that of the process that started it.

    What leaves an enclave has no traceback: only the type of an exception.
    """
    form = os.environ[FORMAT] = str(form or os.environ.get(FORMAT, "text"))
    handler = logging.StreamHandler(out_of_an_enclave or sys.__stderr__)
    handler.setFormatter(
        _Formatter(service, form == "json", 0 if out_of_an_enclave else _MAX_FRAMES)
    )
    handler.addFilter(_is_news)
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("strongroom").setLevel(logging.INFO)
    logging.raiseExceptions = False  # its report of a bad record would print the arguments
    warnings.showwarning = _warned
    sys.excepthook = lambda _, error, __: _uncaught(error)
    threading.excepthook = lambda given: _uncaught(given.exc_value)
    sys.unraisablehook = lambda given: _uncaught(given.exc_value)
    if form == "json":
        sys.stderr = _Notices()


def unheard(loop: "AbstractEventLoop", context: dict[str, Any]) -> None:
    """For an event loop's errors that nobody awaited. A store's failure is no bug."""
    error = context.get("exception")
    if isinstance(error, StrongroomError) and error.code in _PASSING:
        log.warning("Work that outlived its caller failed. %s", error)
    else:
        loop.default_exception_handler(context)


def _is_news(record: logging.LogRecord) -> bool:
    """gRPC reports this of itself when a peer leaves just as its call ends."""
    error = record.exc_info[1] if record.exc_info else None
    return record.name.startswith(_TRUSTED) or type(error).__name__ != "ExecuteBatchError"


@contextmanager
def about(run_id: str) -> Iterator[None]:
    outer = _run_id.set(run_id)
    try:
        yield
    finally:
        _run_id.reset(outer)


class _Formatter(logging.Formatter):
    def __init__(self, service: str, as_json: bool, frames: int = _MAX_FRAMES) -> None:
        super().__init__()
        self._service, self._as_json, self._frames = service, as_json, frames
        self._unguarded = bool(os.environ.get("STRONGROOM_TRACEBACK"))

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        trusted = record.name.startswith(_TRUSTED)
        _, trace_id, span_id, _ = (tracing.traceparent() or "---").split("-")
        error = record.exc_info[1] if record.exc_info else None
        fields = {
            "time": time.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "service": self._service,
            "logger": record.name,
            "message": self._message(record, trusted),
            "source": "" if trusted else f"{record.pathname}:{record.lineno}",
            "run_id": _run_id.get(),
            "trace_id": trace_id,
            "span_id": span_id,
            "exception": "\n".join(self._story(error)),
        }
        fields = {name: value for name, value in fields.items() if value}
        return json.dumps(fields) if self._as_json else _as_text(fields)

    def _message(self, record: logging.LogRecord, trusted: bool) -> str:
        if self._unguarded:
            return record.getMessage()
        if not trusted:
            return _WITHHELD
        if record.args and isinstance(record.args, tuple):
            return str(record.msg) % tuple(map(_harmless, record.args))
        return record.getMessage()

    def _story(self, error: BaseException | None) -> Iterator[str]:
        for number in range(_MAX_CAUSES):
            if error is None:
                return
            told = f": {error}" if self._unguarded else ""
            opening = "Caused by" if number else "Traceback of" if self._frames else "Raised"
            yield f"{opening} {type(error).__qualname__}{told}"
            frames = [*traceback.walk_tb(error.__traceback__)]
            for frame, line in frames[max(len(frames) - self._frames, 0) :]:
                yield f"  {frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
            error = error.__cause__ or error.__context__


class _Notices(io.TextIOBase):
    """Stands for stderr, so that what a command prints there is a line of JSON too."""

    encoding = "utf-8"

    def write(self, text: str) -> int:
        if text.strip():
            level = logging.ERROR if text.startswith("Error: ") else logging.INFO
            log.log(level, "%s", text.strip())
        return len(text)

    def fileno(self) -> int:
        return 2


def _harmless(argument: object) -> object:
    """Our own errors, and the system's, name files and addresses but never what is in them."""
    if isinstance(argument, BaseException) and not isinstance(argument, StrongroomError | OSError):
        return type(argument).__qualname__
    return argument


def _as_text(fields: dict[str, str]) -> str:
    line = "{time} {level} {service}: ".format(**fields) + fields.get("message", "")
    line += "".join(
        f" {field}={fields[field]}" for field in ("source", "run_id", "trace_id") if field in fields
    )
    lines = line, *fields.get("exception", "").splitlines()
    return "\n  ".join(
        "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines
    )


def _warned(
    message: object, category: type, filename: str, lineno: int, *_: Any, **__: Any
) -> None:
    log.warning("Python gave a %s at %s:%d.", category.__name__, filename, lineno)


def _uncaught(error: BaseException | None) -> None:
    if not isinstance(error, SystemExit):
        log.error("An exception was not caught.", exc_info=error)

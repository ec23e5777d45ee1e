"""Describes an exception at three levels of detail.

Anyone who can see the run learns its status. The exception's type and line, and its traceback, are
each released only if policy permits.
"""

import builtins
import errno

from strongroom_enclave.results import ResultError

# The dynamic linker reports errors only as text, with no error number.
_NO_LIBRARY = "cannot open shared object file"
_NO_ROOM_FOR_LIBRARY = "failed to map segment from shared object", "Cannot allocate memory"
_MAX_CAUSES = 20  # a chain of causes can be a loop


def status(error: BaseException) -> str:
    error = _first_of_group(error)
    number = error.errno if isinstance(error, OSError) else None
    if isinstance(error, ResultError):
        return "bad_result"
    if isinstance(error, MemoryError) or number == errno.ENOMEM:
        return "memory"
    if number in (errno.ENOSPC, errno.EFBIG):
        return "disk"
    if number == errno.EAGAIN:  # how both the jail and Gramine refuse a fork
        return "processes"
    if type(error) is RuntimeError and "start new thread" in str(error):
        return "processes" if _has_room_for_a_stack() else "memory"
    if _linker_message(error, *_NO_ROOM_FOR_LIBRARY):
        return "memory"
    return "library" if _linker_message(error, _NO_LIBRARY) else "failed"


def describe(error: BaseException) -> dict[str, object]:
    """The nearest built-in type, and the innermost line of the agent's own code.

    The agent could forge these, so the broker checks them against the image.
    """
    first = _first_of_group(error)
    kind = next(cls for cls in type(first).__mro__ if vars(builtins).get(cls.__name__) is cls)
    file, line = _place(first) or _place(error) or ("", 0)
    return {"exception": kind.__name__, "file": file, "line": line}


def traceback(error: BaseException) -> str:
    if isinstance(error, UnicodeDecodeError):
        error.add_note("If an input is not UTF-8, say what it is: ctx.open(..., encoding='cp1252')")
    try:
        from traceback import format_exception

        return "".join(format_exception(error))
    except Exception:  # the agent shadows a standard module, or has used all the memory
        return f"Traceback (not available):\n  ...\n{type(error).__name__}\n"


def summary(error: BaseException) -> str:
    """Free text that could contain data. Use it only for a failure before any data is released."""
    text = f"{type(error).__name__}: {error}"
    if status(error) == "library":
        text = f"a native library is missing: {_linker_message(error, _NO_LIBRARY)}"
    place = " ({}, line {})".format(*found) if (found := _place(error)) else ""
    return text[: max(300 - len(place), 0)] + place


def _has_room_for_a_stack() -> bool:
    try:
        return bool(bytes(33 << 20))  # too large for malloc to serve from its existing heap
    except MemoryError:
        return False


def _first_of_group(error: BaseException) -> BaseException:
    """The first real exception.

    A group, as raised by asyncio's TaskGroup, does not say what went wrong.
    """
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _place(error: BaseException) -> tuple[str, int] | None:
    place, step = None, error.__traceback__
    while step:
        if path := step.tb_frame.f_code.co_filename.partition("/image/app/")[2]:
            place = path, step.tb_lineno
        step = step.tb_next
    return place


def _linker_message(error: BaseException, *phrases: str) -> str:
    """The linker's message, if it caused the error and contains one of these phrases.

    Packages often catch the linker's error and raise their own advice, so this takes the deepest
    cause.
    """
    message = ""
    for _ in range(_MAX_CAUSES):
        text = error.args[0] if error.args and isinstance(error.args[0], str) else ""
        if isinstance(error, ImportError | OSError) and any(phrase in text for phrase in phrases):
            message = text
        cause = error.__cause__ or (error.__context__ if isinstance(error, ImportError) else None)
        if cause is None:
            break
        error = cause
    return message

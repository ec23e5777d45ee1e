"""A command's output. It ends well only if the command does.

The command's text may hold a password, so no message, warning or file name has it.
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from functools import partial
from typing import IO

from strongroom._datasets.sources.streams import pieces_of
from strongroom_proto.errors import Code, StrongroomError, quoted

_LAST_LINES, _LONGEST_LINE = 5, 1 << 16
_GRACE = 2  # seconds
_BROKEN_PIPE = 128 + 13  # as a shell reports SIGPIPE


def output_of(
    command: str | Sequence[str], notice: Callable[[str], None], warnings: list[str]
) -> Generator[object, None, None]:
    """It starts at the first read, and closing this stops it.

    `notice` gets each line of its stderr. The last few go into the error, or else into `warnings`.
    """
    process, last_lines = _start(command), deque[str](maxlen=_LAST_LINES)

    def relay(errors: IO[bytes]) -> None:
        with errors:
            for raw in iter(partial(errors.readline, _LONGEST_LINE), b""):
                if line := _without(command, raw.decode(errors="replace")).rstrip():
                    last_lines.append(line)
                    notice(line)

    (relaying := threading.Thread(target=relay, args=[process.stderr], daemon=True)).start()
    if not process.stdout:
        raise TypeError("the command has no pipe")
    try:
        with process.stdout:
            yield from pieces_of(process.stdout)
        status = process.wait()
    finally:
        _stop(process)
    relaying.join(_GRACE)  # a daemon that it left, as ssh does, may keep stderr open
    said = f"It wrote to stderr: {' '.join(map(quoted, [*last_lines]))}" if last_lines else ""
    if status:
        raise _failure(status, said)
    if said:
        warnings.append(f"The command succeeded. {said}")


def _start(command: str | Sequence[str]) -> "subprocess.Popen[bytes]":
    """In a session of its own, so that it cannot prompt, and a whole pipeline can be stopped."""
    if not "".join(command).strip():
        raise StrongroomError(Code.INVALID_ARGUMENT, "The command is empty.")
    arguments = [*_shell(), command] if isinstance(command, str) else [*command]
    try:
        return subprocess.Popen(
            arguments,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        message = f"The command cannot be started: {getattr(error, 'strerror', error)}."
        hint = "Check the program's name, and PATH."
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint) from None


def _shell() -> list[str]:
    """Left to itself, a shell reports only on the last stage of its last pipeline."""
    if not (bash := shutil.which("bash")):
        message = "A command needs bash, which is not on PATH."
        hint = "Install bash. Or, in the SDK, give a list of arguments, which runs without a shell."
        raise StrongroomError(Code.UNSUPPORTED, message, hint)
    return [bash, "-e", "-o", "pipefail", "-c", "--"]


def _without(command: str | Sequence[str], line: str) -> str:
    """bash quotes a line that it cannot parse."""
    for own in command.splitlines() if isinstance(command, str) else ():
        line = line.replace(f"`{own}'", "(the command)")
    return line


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """Until it has been waited for, its id still names its own group."""
    if process.returncode is not None:
        return
    if sys.platform == "win32":
        process.kill()
    else:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGTERM)
            try:
                process.wait(_GRACE)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _failure(status: int, said: str) -> StrongroomError:
    how = f"was killed by signal {-status}" if status < 0 else f"failed with exit status {status}"
    message = f"The command {how}, so no version was added. {said}".rstrip()
    hint = (
        "Run the command by itself to see why. It gets no terminal here, so it cannot ask for a "
        "password."
    )
    if status == _BROKEN_PIPE:
        hint = (
            "A stage of the pipeline, such as `head`, stopped reading early. Limit the rows in "
            "the first stage instead."
        )
    return StrongroomError(Code.INTERRUPTED, message, hint)

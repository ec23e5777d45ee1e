"""Reading tasks: a JSON value on each line of a file, or values that a program gives."""

import codecs
import io
import os
from collections.abc import Iterable, Iterator
from itertools import count
from typing import NamedTuple

from strongroom._runs import run_calls
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import MAX_TASK, check_task
from strongroom_proto.text import encoding_of

# Bytes that cannot be decoded become a character that no text has, and fail only their own line.
_UNDECODED, _MARKING = "\udfff", "strongroom-mark"
codecs.register_error(_MARKING, lambda error: (_UNDECODED, getattr(error, "end", 0)))


class Task(NamedTuple):
    line: int
    text: str
    problem: str = ""  # why there is no text

    def check(self) -> None:
        if self.problem:
            raise StrongroomError(Code.INVALID_ARGUMENT, self.problem)
        if _UNDECODED in self.text:
            message = "The line is neither UTF-8 nor UTF-16."
            raise StrongroomError(Code.INVALID_ARGUMENT, message, "Save the tasks as UTF-8.")
        try:
            check_task(self.text)
        except StrongroomError as error:
            if error.code != Code.INVALID_ARGUMENT:
                raise
            message = error.message.replace("line 1 column", "column")
            hint = 'Each line must be one whole JSON value, like {"over": 500}.'
            raise StrongroomError(error.code, message, hint) from None


def of_stream(source: io.BufferedReader, *, is_typed: bool = False) -> Iterator[Task]:
    """A blank line is no task. What `is_typed` is not looked at before its line is asked for."""
    encoding = "utf-8" if is_typed else encoding_of(source.peek(2)[:2])
    lines = io.TextIOWrapper(source, encoding, _MARKING)
    try:
        for number in count(1):
            if not (line := lines.readline(MAX_TASK + 2)):
                return
            text = line.strip().removeprefix("\ufeff")  # as where two files were joined
            while not line.endswith("\n") and (line := lines.readline(MAX_TASK)):
                text = text.ljust(MAX_TASK + 1)  # it is too large, and the rest is not kept
            if text:
                yield Task(number, text)
    finally:
        if not source.closed:
            lines.detach()


def of_file(path: os.PathLike[str]) -> Iterator[Task]:
    with open(path, "rb") as source:
        yield from of_stream(source)


def of_values(values: Iterable[object] | os.PathLike[str]) -> Iterator[Task]:
    if isinstance(values, os.PathLike):
        return of_file(values)
    if isinstance(values, str | bytes | io.IOBase) or hasattr(values, "keys"):
        message = f"The tasks cannot be given as one {type(values).__name__}."
        hint = 'Give a list of tasks, a file as Path(name), or a DataFrame\'s to_dict("records").'
        raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)
    return map(_of_value, count(1), values)


def _of_value(number: int, value: object) -> Task:
    try:
        return Task(number, run_calls.spec_of(value).task_json)
    except StrongroomError as error:
        return Task(number, "", error.message)

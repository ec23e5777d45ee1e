"""What an upload reads from: files on this machine, or something that is read as they are."""

import io
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from strongroom_proto.errors import Code, StrongroomError

SAMPLE = 1 << 16


class Origin(ABC):
    """One file's content. It shares `open` and `is_file` with `Path`, and `str` names it."""

    def __init__(self, label: str, size: int = 0) -> None:
        self._label, self.size = label, size

    def __str__(self) -> str:
        return self._label

    @abstractmethod
    def is_file(self) -> bool:
        """If not, it can be read only once, and its size is unknown."""

    @abstractmethod
    def open(self, mode: Literal["rb"]) -> io.BufferedReader:
        """Reading raises, and never just ends, if the content is not whole."""

    @abstractmethod
    def sample(self) -> bytes:
        """Its first `SAMPLE` bytes."""


File = Path | Origin


def subject(file: File) -> str:
    """Its name, at the start of a sentence."""
    return str(file) if isinstance(file, Path) else re.sub("^the ", "The ", str(file))


def changed(file: File | str) -> StrongroomError:
    message = f"{file} changed during the upload, so no version was added."
    hint = "Try again when nothing is writing to the source."
    return StrongroomError(Code.CONFLICT, message, hint)


def empty(file: File, hint: str = "") -> StrongroomError:
    message = f"Nothing came from {file}, so no version was added."
    hint = hint or "Check the command that produces the input."
    return StrongroomError(Code.INVALID_ARGUMENT, message, hint)


@dataclass(frozen=True)
class Found:
    """The files of one upload, by their paths in the dataset."""

    files: Mapping[str, File]
    folder: bool = False
    left_out: Sequence[str] = ()
    unnamed: bool = False  # it is one stream, and nobody chose its path
    warnings: list[str] = field(default_factory=list)  # may grow until all has been read
    require_unchanged: Callable[[], None] = lambda: None  # is called just before the commit

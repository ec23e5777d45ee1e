"""Progress of long work: on stderr, only on a terminal, and gone when the work ends."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO, Literal, TypeVar

from strongroom_proto.text import visible

if TYPE_CHECKING:
    from rich.progress import Progress

_T = TypeVar("_T")


class Bar:
    def __init__(self, shown: "Progress | None") -> None:
        self._shown = shown

    def at(self, done: int, total: int) -> None:
        """A total of 0 is one that is not known."""
        if self._shown:
            self._shown.update(self._shown.task_ids[0], completed=done, total=total or None)

    def reading(self, file: BinaryIO) -> BinaryIO:
        """A pipe has no size, and is not counted."""
        if self._shown and (size := os.fstat(file.fileno()).st_size):
            return self._shown.wrap_file(file, size, task_id=self._shown.task_ids[0])
        return file

    def counting(
        self, items: Iterable[_T], total: int = 0, size: Callable[[_T], int] = lambda _: 1
    ) -> Iterator[_T]:
        done = 0
        for item in items:
            self.at(done := done + size(item), total)
            yield item


@contextmanager
def bar(
    label: str, unit: Literal["", "bytes", "entries", "files", "receipts", "tasks"] = ""
) -> Iterator[Bar]:
    """With no unit, it shows only that time passes. Print answers after it, and notices at will."""
    if not sys.stderr.isatty():
        yield Bar(None)
        return
    from rich import progress as rich
    from rich.console import Console

    amounts: list[rich.ProgressColumn] = []
    if unit == "bytes":
        amounts = [rich.DownloadColumn(binary_units=True), rich.TransferSpeedColumn()]
    elif unit:
        amounts = [rich.MofNCompleteColumn(), rich.TextColumn(unit)]
    with rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        *amounts,
        rich.TimeElapsedColumn(),
        console=(console := Console(stderr=True, soft_wrap=True)),
        disable=not console.is_interactive,
        transient=True,
        redirect_stdout=False,
    ) as shown:
        shown.add_task(visible(label), total=None)
        yield Bar(shown)

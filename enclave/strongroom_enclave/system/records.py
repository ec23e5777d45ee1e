"""Metadata for files outside the image, which Gramine or a jail would not keep.

Gramine cannot set a file's times, keeps them only to the second, and derives a file's inode number
from its path. A jail ignores `chmod`.
"""

import itertools
import os
import time
from collections.abc import Callable

_inodes = itertools.count(1 << 40)


class Record:
    """One file's metadata. It follows the file through renames, as an inode does."""

    def __init__(self) -> None:
        self.inode, self.is_linked = next(_inodes), True
        self.mode: int | None = None
        self.flush_map: Callable[[], None] | None = None  # set while the file has a writable map
        self._changed = 0  # when Python last wrote the file, or set its times
        self._set: tuple[tuple[int, int], tuple[int, int]] | None = None

    def note_write(self) -> None:
        self._changed, self._set = time.time_ns(), None

    def set_times(self, times: tuple[int, int], found: os.stat_result) -> None:
        self._changed, self._set = time.time_ns(), (times, (found.st_size, found.st_mtime_ns))

    def keep_times(self, before: os.stat_result, after: os.stat_result) -> None:
        """Restores the times after Gramine counted as a write something that changed nothing."""
        self.set_times(self.times(before), after)

    def times(self, found: os.stat_result) -> tuple[int, int]:
        """The access and modification times.

        Times that were set are ignored if native code has written the file since.
        """
        if self._set and self._set[1] == (found.st_size, found.st_mtime_ns):
            return self._set[0]
        return found.st_atime_ns, max(found.st_mtime_ns, self._changed)


by_path: dict[str, Record] = {}
# Also holds the system's inode number, because a descriptor may have been closed and reused.
by_descriptor: dict[int, tuple[int, Record]] = {}


def at(path: str) -> Record:
    return by_path.get(path) or by_path.setdefault(path, Record())


def unlink(path: str) -> None:
    """Records that this path was removed or created again, which also modifies its folder."""
    if record := by_path.pop(path, None):
        record.is_linked = False
    at(os.path.dirname(path)).note_write()

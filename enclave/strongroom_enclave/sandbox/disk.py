"""A sandbox's files. They are objects in the agent's memory, so no path leads to a host file.

There are no links. The files that the agent provides cannot be changed or moved.
"""

import errno
import os
from collections.abc import Callable, Iterator
from itertools import count
from typing import IO, NoReturn

Path = tuple[str, ...]

ENTRY_SIZE = 16 << 10  # charged for each file or folder, besides its content
MAX_PATH = 1024
_OPEN_STREAMS = 4  # kept few, because each has buffers
_numbers = count(1)


def fail(number: int) -> NoReturn:
    raise OSError(number, os.strerror(number))


def resolve(start: Path, text: str) -> Path:
    parts = [] if text.startswith("/") else [*start]
    for part in text.split("/"):
        if part == "..":
            del parts[-1:]
        elif part not in ("", "."):
            parts.append(part)
    return tuple(parts)


class Node:
    """A read-only folder, or a read-only file if `open` is given."""

    modified = 946_684_800 * 10**9  # the year 2000, as zipfile refuses a time before 1980

    def __init__(self, open: Callable[[], IO[bytes]] | None = None, size: int = 0) -> None:
        self.open, self.size, self.is_folder = open, size, not open
        self.entries: dict[str, Node] = {}
        self.number = next(_numbers)

    def add(self, path: Path, node: "Node") -> None:
        folder = self
        for name in path[:-1]:
            folder = folder.entries.setdefault(name, Node())
        if not folder.is_folder or folder.entries.setdefault(path[-1], node) is not node:
            raise ValueError(f"{'/'.join(path)!r} is given twice, or is inside a file")

    def below(self) -> "Iterator[tuple[str, Node]]":
        """Every file and folder under this one, with its relative path."""
        folders = [("", self)]
        while folders:
            prefix, folder = folders.pop()
            for name, node in folder.entries.items():
                yield prefix + name, node
                if node.entries:
                    folders.append((f"{prefix}{name}/", node))


class Written(Node):
    """A file or folder that the guest may change. It uses space until it is unlinked and closed."""

    def __init__(self, room: list[int], *, is_folder: bool) -> None:
        super().__init__()
        self.is_folder, self.data, self._room, self._taken = is_folder, bytearray(), room, 0
        self.resize(0)

    def __del__(self) -> None:
        self._room[0] += self._taken

    def resize(self, size: int) -> None:
        if (more := ENTRY_SIZE + size - self._taken) > self._room[0]:
            fail(errno.ENOSPC)
        self.data[size:] = b""
        self.data += bytes(size - len(self.data))
        self._room[0] -= more
        self._taken, self.size = self._taken + more, size


class Disk:
    def __init__(self, library: Node, limit: int) -> None:
        self._room, self._streams = [limit], dict[Node, IO[bytes]]()
        self.root, self.work = Node(), Written(self._room, is_folder=True)
        temporary = Written(self._room, is_folder=True)
        self.root.entries = {"work": self.work, "tmp": temporary, **library.entries}

    def find(self, path: Path) -> Node:
        node = self.root
        for name in path:
            if name not in node.entries:
                fail(errno.ENOENT if node.is_folder else errno.ENOTDIR)
            node = node.entries[name]
        return node

    def create(self, path: Path, now: int, *, is_folder: bool) -> Node:
        if not path or path[-1] in self.find(path[:-1]).entries:
            fail(errno.EEXIST)
        folder = self._folder_to_change(path, now)
        return folder.entries.setdefault(path[-1], Written(self._room, is_folder=is_folder))

    def remove(self, path: Path, now: int, *, is_folder: bool) -> None:
        node = self.find(path)
        if node.is_folder != is_folder:
            fail(errno.ENOTDIR if is_folder else errno.EISDIR)
        if node.entries:
            fail(errno.ENOTEMPTY)
        del self._folder_to_change(path, now).entries[path[-1]]

    def move(self, old: Path, new: Path, now: int) -> None:
        node = self.find(old)
        source, target = self._folder_to_change(old, now), self._folder_to_change(new, now)
        if old == new:
            return
        if new[: len(old)] == old:
            fail(errno.EINVAL)
        # Otherwise moves could nest folders until their paths filled the agent's memory.
        room = MAX_PATH - len("/".join(new))
        if any(len(path) >= room for path, _ in node.below()):
            fail(errno.ENAMETOOLONG)
        if new[-1] in target.entries:
            self.remove(new, now, is_folder=node.is_folder)
        target.entries[new[-1]] = source.entries.pop(old[-1])

    def read_into(self, node: Node, offset: int, buffer: memoryview) -> int:
        if offset >= node.size:
            return 0
        if isinstance(node, Written):
            data: bytes | bytearray = node.data[offset : offset + len(buffer)]
        else:
            (stream := self._stream(node)).seek(offset)
            data = stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def written(self) -> Iterator[str]:
        """The files that the guest has made in its own folder."""
        for path, node in self.work.below():
            if isinstance(node, Written) and not node.is_folder:
                yield path

    def close(self) -> None:
        while self._streams:
            self._streams.popitem()[1].close()
        self.root, self.work.entries = Node(), {}

    def _stream(self, node: Node) -> IO[bytes]:
        if not node.open:
            fail(errno.EISDIR)
        self._streams[node] = stream = self._streams.pop(node, None) or node.open()
        if len(self._streams) > _OPEN_STREAMS:
            self._streams.pop(next(iter(self._streams))).close()
        return stream

    def _folder_to_change(self, path: Path, now: int) -> Written:
        """The folder that contains this path. Fails unless the guest may change that entry."""
        if not (folder := self.find(path[:-1])).is_folder:
            fail(errno.ENOTDIR)
        if not isinstance(folder, Written) or type(folder.entries.get(path[-1])) is Node:
            fail(errno.EACCES)
        if not path[-1].isprintable() or "\\" in path[-1] or len(path[-1].encode()) > 255:
            fail(errno.EINVAL)  # the agent may use the name for an output
        folder.modified = now
        return folder

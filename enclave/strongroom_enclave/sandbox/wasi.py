"""Every call that a guest can make: the part of WASI preview 1 that CPython needs.

Treat every argument as hostile. Guest memory is accessed only through `_at`, which checks bounds.
Every wait and long loop checks `stopped`, because wasmtime cannot interrupt a host function.
"""

import errno
import os
import struct
import time
from bisect import bisect_left
from dataclasses import dataclass
from queue import SimpleQueue
from threading import Event

from strongroom_enclave.sandbox.disk import MAX_PATH, Disk, Node, Path, Written, fail, resolve
from strongroom_enclave.sandbox.engine import Trap
from strongroom_enclave.sandbox.values import MAX_MESSAGE

MAX_OUTPUT = 1 << 20
MAX_DESCRIPTORS = 256
_MAX_PARTS, _PIECE = 1024, 1 << 20

# The folders that the guest starts with, and the names by which its libc finds them.
_FOLDERS = {
    3: ((), b"/"),
    4: (("usr", "share", "matplotlib"), b"/usr/local/lib/python315.zip/matplotlib/mpl-data"),
}
_OUTPUTS, _CHANNEL = (1, 2), 5

# WASI's error numbers.
_ERRORS = {
    errno.EACCES: 2,
    errno.EBADF: 8,
    errno.EEXIST: 20,
    errno.EFAULT: 21,
    errno.EFBIG: 22,
    errno.EINVAL: 28,
    errno.EISDIR: 31,
    errno.EMFILE: 33,
    errno.ENAMETOOLONG: 37,
    errno.ENOENT: 44,
    errno.ENOSPC: 51,
    errno.ENOTDIR: 54,
    errno.ENOTEMPTY: 55,
    errno.ESPIPE: 70,
}
_IO_ERROR, _UNSUPPORTED = 29, 58
_STREAM, _FOLDER, _FILE = 0, 3, 4
_CREATE, _DIRECTORY, _EXCLUSIVE, _TRUNCATE = 1, 2, 4, 8
_APPEND, _MAY_WRITE, _EVERY_RIGHT = 1, 1 << 6, (1 << 30) - 1


class Stopped(Exception):
    """The agent's side has ended the guest."""


@dataclass
class _Descriptor:
    node: Node
    path: Path
    writes: bool = False
    flags: int = 0
    position: int = 0


class Wasi:
    """The guest runs only between taking a message from `inbox` and putting one in `outbox`.

    A `str` in `outbox` is not a message: it says why the guest has ended.
    """

    def __init__(self, disk: Disk, program: bytes) -> None:
        self.inbox, self.outbox = SimpleQueue[bytes](), SimpleQueue[bytes | str]()
        self.stopped, self.output, self.flooded = Event(), bytearray(), False
        self._disk, self._arguments = disk, [b"python\0", b"-c\0", program + b"\0"]
        self._incoming, self._outgoing = memoryview(b""), bytearray()
        # The last folder listed, and its sorted entries.
        self._listed: tuple[int, list[tuple[int, str]]] = 0, []
        self._started = time.monotonic_ns()
        self._open = {fd: _Descriptor(disk.find(path), path) for fd, (path, _) in _FOLDERS.items()}

    def check(self) -> None:
        if self.stopped.is_set():
            raise Stopped

    def call(self, name: str, memory: memoryview, arguments: tuple[int, ...]) -> int:
        """Dispatches a guest's call.

        One with no method here is refused, such as sockets, links and the interpreter's
        non-standard calls.
        """
        self.check()
        self._memory = memory
        if not (method := getattr(self, f"on_{name}", None)):
            return _UNSUPPORTED
        try:
            method(*arguments)
        except OSError as error:
            return _ERRORS.get(error.errno or 0, _IO_ERROR)
        return 0

    # The process

    def on_args_sizes_get(self, count: int, size: int) -> None:
        self._put(count, "I", len(self._arguments))
        self._put(size, "I", sum(map(len, self._arguments)))

    def on_args_get(self, pointers: int, text: int) -> None:
        for number, argument in enumerate(self._arguments):
            self._at(text, len(argument))[:] = argument
            self._put(pointers + 4 * number, "I", text)
            text += len(argument)

    def on_environ_sizes_get(self, count: int, size: int) -> None:
        self._put(count, "I", 0)
        self._put(size, "I", 0)

    def on_proc_exit(self, status: int) -> None:
        raise Trap(f"SystemExit: the interpreter exited with status {status}.")

    def on_random_get(self, buffer: int, size: int) -> None:
        if size > _PIECE:
            fail(errno.EINVAL)
        self._at(buffer, size)[:] = os.urandom(size)

    def on_clock_res_get(self, _clock: int, result: int) -> None:
        self._put(result, "Q", 1_000_000)

    def on_clock_time_get(self, clock: int, _precision: int, result: int) -> None:
        self._put(result, "Q", self._now(clock))

    def on_poll_oneoff(self, wanted: int, events: int, count: int, result: int) -> None:
        """A descriptor is always ready, so this only ever sleeps."""
        if not 0 < count <= MAX_DESCRIPTORS:
            fail(errno.EINVAL)
        waits = []
        for tag, kind, clock, timeout, is_absolute in struct.iter_unpack(
            "<QB7xI4xQ8xH6x", self._at(wanted, 48 * count)
        ):
            wait = 0 if kind else timeout - (is_absolute & 1) * self._now(clock)
            waits.append((max(wait, 0), tag, kind))
        wait, tag, kind = min(waits)
        self.stopped.wait(min(wait / 1e9, 1e6))
        self._put(events, "Q2xB21x", tag, kind)
        self._put(result, "I", 1)

    def _succeed(self, *_: int) -> None:
        """For calls that have no effect here."""

    on_environ_get = on_sched_yield = on_fd_sync = on_fd_datasync = _succeed
    on_fd_filestat_set_times = on_path_filestat_set_times = _succeed

    # Descriptors

    def on_fd_prestat_get(self, fd: int, result: int) -> None:
        self._put(result, "II", 0, len(self._folder_name(fd)))

    def on_fd_prestat_dir_name(self, fd: int, buffer: int, size: int) -> None:
        name = self._folder_name(fd)[:size]
        self._at(buffer, len(name))[:] = name

    def on_fd_fdstat_get(self, fd: int, result: int) -> None:
        kind, flags = _STREAM, 0
        if fd not in (0, *_OUTPUTS, _CHANNEL):
            kind, flags = _kind((found := self._find(fd)).node), found.flags
        self._put(result, "BxH4xQQ", kind, flags, _EVERY_RIGHT, _EVERY_RIGHT)

    def on_fd_filestat_get(self, fd: int, result: int) -> None:
        if fd in (0, *_OUTPUTS, _CHANNEL):
            self._put(result, "64x")
        else:
            self._put_status(result, self._find(fd).node)

    def on_fd_filestat_set_size(self, fd: int, size: int) -> None:
        self._writable(fd).resize(_natural(size))

    def on_fd_close(self, fd: int) -> None:
        if fd > _CHANNEL and not self._open.pop(fd, None):  # the initial descriptors stay open
            fail(errno.EBADF)

    def on_fd_seek(self, fd: int, offset: int, whence: int, result: int) -> None:
        if fd <= _CHANNEL:
            fail(errno.ESPIPE)
        found = self._find(fd)
        start = {0: 0, 1: found.position, 2: found.node.size}.get(whence)
        found.position = _natural(-1 if start is None else start + offset)
        self._put(result, "Q", found.position)

    def on_fd_tell(self, fd: int, result: int) -> None:
        self.on_fd_seek(fd, 0, 1, result)

    def on_fd_read(self, fd: int, parts: int, count: int, result: int) -> None:
        buffer, size = self._first_part(parts, count), 0
        if fd == _CHANNEL:
            size = self._receive(buffer)
        elif fd:  # the standard input is empty
            size = self._read(self._find(fd), buffer)
        self._put(result, "I", size)

    def on_fd_write(self, fd: int, parts: int, count: int, result: int) -> None:
        data = self._first_part(parts, count)
        if fd in _OUTPUTS:
            room = MAX_OUTPUT - len(self.output)
            self.output += data[:room]
            if len(data) > room:
                self.flooded = True
                fail(errno.EFBIG)
        elif fd == _CHANNEL:
            if len(self._outgoing) + len(data) > MAX_MESSAGE:
                raise Trap(
                    f"SystemError: the code sent the agent over {MAX_MESSAGE >> 20} MiB at once."
                )
            self._outgoing += data
        else:
            self._write(fd, data)
        self._put(result, "I", len(data))

    def on_fd_readdir(self, fd: int, buffer: int, size: int, cookie: int, result: int) -> None:
        """A cookie is a node's number and not an index, so removing an entry skips no other."""
        target, listing = self._at(buffer, size), bytearray()
        if not (folder := self._find(fd).node).is_folder:
            fail(errno.ENOTDIR)
        if not _natural(cookie) or self._listed[0] != folder.number:
            numbered = ((node.number, name) for name, node in folder.entries.items())
            self._listed = folder.number, sorted(numbered)
        entries = self._listed[1]
        for place in range(bisect_left(entries, (cookie, "")), len(entries)):
            if len(listing) >= size:
                break
            number, name = entries[place]
            if node := folder.entries.get(name):
                text = name.encode()
                listing += struct.pack("<QQIB3x", number + 1, node.number, len(text), _kind(node))
                listing += text
        target[: len(listing)] = listing[:size]
        self._put(result, "I", min(len(listing), size))

    # Paths

    def on_path_open(self, fd: int, _follow: int, text: int, size: int, *rest: int) -> None:
        how, rights, _inherited, flags, result = rest
        path, writes = self._path(fd, text, size), bool(rights & _MAY_WRITE)
        free = (new for new in range(_CHANNEL + 1, MAX_DESCRIPTORS) if new not in self._open)
        number = next(free, None) or fail(errno.EMFILE)
        try:
            node = self._disk.find(path)
            if how & _CREATE and how & _EXCLUSIVE:
                fail(errno.EEXIST)
        except FileNotFoundError:
            if not how & _CREATE:
                raise
            node = self._disk.create(path, self._now(), is_folder=False)
        if how & _DIRECTORY and not node.is_folder:
            fail(errno.ENOTDIR)
        if writes or how & _TRUNCATE:
            if node.is_folder or not isinstance(node, Written):
                fail(errno.EISDIR if node.is_folder else errno.EACCES)
            if how & _TRUNCATE:
                node.resize(0)
        self._put(result, "I", number)
        self._open[number] = _Descriptor(node, path, writes, flags & _APPEND)

    def on_path_filestat_get(
        self, fd: int, _follow: int, text: int, size: int, result: int
    ) -> None:
        self._put_status(result, self._disk.find(self._path(fd, text, size)))

    def on_path_create_directory(self, *path: int) -> None:
        self._disk.create(self._path(*path), self._now(), is_folder=True)

    def on_path_remove_directory(self, *path: int) -> None:
        self._disk.remove(self._path(*path), self._now(), is_folder=True)

    def on_path_unlink_file(self, *path: int) -> None:
        self._disk.remove(self._path(*path), self._now(), is_folder=False)

    def on_path_rename(self, *paths: int) -> None:
        old, new = self._path(*paths[:3]), self._path(*paths[3:])
        self._disk.move(old, new, self._now())
        for found in self._open.values():
            # The disk limits the path length of existing files, but an open file may have been
            # removed.
            moved = new + found.path[len(old) :]
            if found.path[: len(old)] == old and len("/".join(moved)) <= MAX_PATH:
                found.path = moved

    def _at(self, pointer: int, size: int) -> memoryview:
        if pointer + size > len(self._memory):
            fail(errno.EFAULT)
        return self._memory[pointer : pointer + size]

    def _put(self, pointer: int, form: str, *values: int) -> None:
        packed = struct.pack(f"<{form}", *values)
        self._at(pointer, len(packed))[:] = packed

    def _put_status(self, pointer: int, node: Node) -> None:
        times = [node.modified] * 3
        self._put(pointer, "QQB7x5Q", 1, node.number, _kind(node), 1, node.size, *times)

    def _first_part(self, parts: int, count: int) -> memoryview:
        """Reads and writes may be short, so only the first buffer that is not empty is used."""
        listed = struct.iter_unpack("<II", self._at(parts, 8 * min(count, _MAX_PARTS)))
        return next((self._at(*part) for part in listed if part[1]), self._at(0, 0))

    def _path(self, fd: int, text: int, size: int) -> Path:
        try:
            name = str(self._at(text, min(size, MAX_PATH + 1)), "utf-8")
        except UnicodeDecodeError:
            fail(errno.EINVAL)
        path = resolve(self._find(fd).path, name)
        if size > MAX_PATH or len("/".join(path)) > MAX_PATH:
            fail(errno.ENAMETOOLONG)
        return path

    def _find(self, fd: int) -> _Descriptor:
        return self._open.get(fd) or fail(errno.EBADF)

    def _folder_name(self, fd: int) -> bytes:
        return _FOLDERS[fd][1] if fd in _FOLDERS else fail(errno.EBADF)

    def _writable(self, fd: int) -> Written:
        if not (found := self._find(fd)).writes or not isinstance(found.node, Written):
            fail(errno.EBADF)
        found.node.modified = self._now()
        return found.node

    def _now(self, clock: int = 0) -> int:
        """Rounded to the millisecond, because a finer clock would help cache-timing attacks."""
        now = time.monotonic_ns() - self._started if clock else time.time_ns()
        return now - now % 1_000_000

    def _read(self, found: _Descriptor, buffer: memoryview) -> int:
        if found.node.is_folder:
            fail(errno.EISDIR)
        done = 0
        while size := self._disk.read_into(found.node, found.position, buffer[done:][:_PIECE]):
            done, found.position = done + size, found.position + size
            self.check()
        return done

    def _write(self, fd: int, data: memoryview) -> None:
        file, found = self._writable(fd), self._find(fd)
        start = file.size if found.flags & _APPEND else found.position
        if data:
            file.resize(max(file.size, start + len(data)))
            memoryview(file.data)[start : start + len(data)] = data
        found.position = start + len(data)

    def _receive(self, buffer: memoryview) -> int:
        """When the guest reads its next message, its own message is sent and it waits for the
        agent.
        """
        if not self._incoming:
            message, self._outgoing = bytes(self._outgoing), bytearray()
            self.outbox.put(message)
            self._incoming = memoryview(self.inbox.get())
            self.check()
        piece, self._incoming = self._incoming[: len(buffer)], self._incoming[len(buffer) :]
        buffer[: len(piece)] = piece
        return len(piece)


def _kind(node: Node) -> int:
    return _FOLDER if node.is_folder else _FILE


def _natural(number: int) -> int:
    return number if 0 <= number < 1 << 62 else fail(errno.EINVAL)

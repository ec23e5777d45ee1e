"""Opening, writing and truncating files, so that Gramine and Linux give the same bytes."""

import _io
import _thread
import builtins
import errno
import io
import os
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from strongroom_enclave.index import Index
from strongroom_enclave.system import records
from strongroom_enclave.system.files import (
    TMP,
    fail,
    locate,
    record_of,
    require_writable,
    stat_in_image,
    system,
)
from strongroom_enclave.system.replacing import replace, replace_methods

_T = TypeVar("_T")
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_WRITES = "write", "pwrite", "sendfile"
_SMALLEST_BUFFER = 16  # of a file in Gramine's tmpfs

_write_to_file, _close_file_itself = _io.FileIO.write, _io.FileIO.close
_opening = _thread._local()  # the flags of the `io.FileIO` that each thread is opening
_index: Index


def install(index: Index) -> None:
    global _index
    _index = index
    replace(os, open=_open, truncate=_truncate, ftruncate=_truncate)
    replace(builtins, open=_open_file)
    vars(io)["open"] = vars(_io)["open"] = builtins.open
    replace_methods(_io.FileIO, truncate=_truncate_file, write=_write_file, close=_close_file)
    replace(os, **{name: _recording_writes(getattr(os, name)) for name in _WRITES})
    # Gramine would write the parts separately.
    replace(os, writev=lambda fd, parts: os.write(fd, b"".join(parts)))
    replace(os, lseek=_refusing_holes(os.lseek))
    replace_methods(_io.FileIO, seek=_refusing_holes(_io.FileIO.seek), name=_Name())
    replace(os, close=_close, dup=_dup, dup2=_dup2)
    sys.addaudithook(_audit)


def _open(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
    if _index.covers(place := locate(os.fspath(path), dir_fd)):
        return _open_in_image(place, path, flags)
    if place.startswith(("/dev/", "/proc/")):
        return int(system.open(path, flags, mode, dir_fd=dir_fd))
    # Gramine lacks O_TMPFILE, and `tempfile` has a fallback.
    if flags & os.O_TMPFILE == os.O_TMPFILE:
        fail(errno.EISDIR, path)
    is_new = bool(flags & os.O_CREAT) and not os.path.lexists(place)
    _check_mode(place, path, flags)
    # Keep the real file writable, because `chmod` could not make it writable again.
    descriptor = int(system.open(path, flags & ~os.O_TRUNC, mode | 0o600, dir_fd=dir_fd))
    if is_new:
        records.unlink(place)
    record, found = records.at(place), system.fstat(descriptor)
    records.by_descriptor[descriptor] = found.st_ino, record
    if record.flush_map:
        record.flush_map()
    if is_new:
        record.note_write()
        record.mode = stat.S_IMODE(found.st_mode) & mode
    elif flags & os.O_TRUNC:
        _truncate(place, 0)
    return descriptor


def _check_mode(place: str, path: Any, flags: int) -> None:
    mode = known.mode if (known := records.by_path.get(place)) else None
    if mode is not None and flags & _WRITING and not mode & stat.S_IWUSR and os.path.lexists(place):
        fail(errno.EEXIST if flags & os.O_EXCL else errno.EACCES, path)


def _open_in_image(place: str, path: Any, flags: int) -> int:
    if flags & _WRITING or (flags & os.O_CREAT and place not in _index.files):
        fail(errno.EROFS, path)
    if stat.S_ISDIR(stat_in_image(place, path).st_mode):
        return _index.open(place, flags)
    if flags & os.O_DIRECTORY:
        fail(errno.ENOTDIR, path)
    if not _index.is_packed(place):
        return _index.open(place, flags & ~(os.O_CREAT | os.O_EXCL))
    # A packed file is not a real file, so open a temporary copy and unlink it.
    copy = f"{TMP}/.packed-{os.urandom(8).hex()}"
    with system.open_file(copy, "xb") as file:
        file.write(_index.read(place))
    try:
        return int(system.open(copy, os.O_RDONLY))
    finally:
        system.unlink(copy)


class _ImageFile(io.FileIO):
    """A file of the image. If the host makes a read fail, the enclave ends."""

    def read(self, size: int | None = -1, /) -> bytes:
        return self.readall() if size is None or size < 0 else self._or_exit(super().read, size)

    def readall(self) -> bytes:
        return self._or_exit(super().readall)

    def readinto(self, buffer: Any, /) -> int:
        return self._or_exit(super().readinto, buffer)

    def _or_exit(self, read: Callable[..., _T], *arguments: object) -> _T:
        try:
            return read(*arguments)
        except OSError:
            os._exit(1)


def _open_file(
    file: Any,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Callable[[Any, int], int] | None = None,
) -> Any:
    reading = mode in ("r", "rt", "rb") and not opener and not isinstance(file, int)
    if not reading or locate(file) not in _index.files:
        opener = opener or (lambda path, flags: _open(path, flags, 0o666))
        return system.open_file(file, mode, buffering, encoding, errors, newline, closefd, opener)
    raw = _ImageFile(_open(file, os.O_RDONLY))
    raw.name = os.fspath(file)
    if mode == "rb":
        return io.BufferedReader(raw) if buffering else raw
    text = io.TextIOWrapper(io.BufferedReader(raw), encoding, errors, newline)
    vars(text)["mode"] = mode
    return text


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook for `io.FileIO(path)`, the only opener that bypasses the functions above."""
    if event == "open" and arguments[1] and not isinstance(arguments[0], int):
        place, _opening.flags = locate(arguments[0]), arguments[2]
        _check_mode(place, arguments[0], _opening.flags)
        if place in _index.files and not _index.is_packed(place):
            os.close(_index.open(place))


class _Name:
    """Records a file that `io.FileIO(path)` opened. It sets `name` right after opening the file."""

    def __set__(self, file: io.FileIO, name: Any) -> None:
        just_opened = "name" not in vars(file) and not isinstance(name, int) and not file.closed
        vars(file)["name"] = name
        if not just_opened or (descriptor := file.fileno()) in records.by_descriptor:
            return
        if (place := locate(descriptor)).startswith(f"{TMP}/"):
            found = system.fstat(descriptor)
            records.by_descriptor[descriptor] = found.st_ino, records.at(place)
            # Gramine kept some of the old bytes.
            if _opening.flags & os.O_TRUNC and not found.st_size:
                system.ftruncate(descriptor, _SMALLEST_BUFFER)
                _truncate(descriptor, 0)


def _refusing_holes(seek: Callable[..., int]) -> Callable[..., int]:
    def checked(file: Any, position: int, whence: int = os.SEEK_SET, /) -> int:
        if whence in (os.SEEK_DATA, os.SEEK_HOLE):
            raise OSError(errno.EINVAL, "An enclave cannot seek to a file's holes or data")
        return seek(file, position, whence)

    return checked


def _close(fd: int) -> None:
    records.by_descriptor.pop(fd, None)
    system.close(fd)


def _close_file(file: io.FileIO) -> None:
    if not file.closed and file.closefd:
        records.by_descriptor.pop(file.fileno(), None)
    _close_file_itself(file)


def _dup(fd: int, /) -> int:
    return _copy_record(fd, system.dup(fd))


def _dup2(fd: int, fd2: int, inheritable: bool = True) -> int:
    return _copy_record(fd, system.dup2(fd, fd2, inheritable))


def _copy_record(descriptor: int, copy: int) -> int:
    if known := records.by_descriptor.get(descriptor):
        records.by_descriptor[copy] = known
    else:
        records.by_descriptor.pop(copy, None)
    return copy


def _write(descriptor: int, write: Callable[[], int]) -> int:
    if descriptor not in records.by_descriptor:  # a pipe or a device
        return write()
    record = record_of(descriptor)
    if record.flush_map:  # Gramine will reload the map from the file after this write
        record.flush_map()
    before = system.fstat(descriptor)
    if (count := write()) == 0:
        record.keep_times(before, system.fstat(descriptor))
    else:
        record.note_write()
    return count


def _recording_writes(write: Callable[..., int]) -> Callable[..., int]:
    def noted(*arguments: Any, **options: Any) -> int:
        descriptor = arguments[0] if arguments else options["out_fd"]
        return _write(descriptor, lambda: write(*arguments, **options))

    return noted


def _write_file(file: io.FileIO, data: Any, /) -> int:
    return _write(file.fileno(), lambda: _write_to_file(file, data))


def _truncate(path: Any, length: int) -> None:
    """Zeroes the truncated bytes. Gramine keeps them, and shows them again if the file grows."""
    if length < 0:
        fail(errno.EINVAL, path)
    if not isinstance(path, int):
        require_writable(path)
        with _open_file(path, "r+b", 0) as file:
            return _truncate(file.fileno(), length)
    record = record_of(path)
    if record.flush_map:
        record.flush_map()
    size = system.fstat(path).st_size
    # The largest that Gramine's buffer can be afterwards.
    buffer = max(2 * length, _SMALLEST_BUFFER)
    end = min(size, buffer)
    with suppress(OSError):  # Linux does not need this, and may have no space for it
        for offset in range(length, end, 1 << 20):
            system.pwrite(path, bytes(min(1 << 20, end - offset)), offset)
        # The file is append-only, so force a new buffer instead.
        if system.fstat(path).st_size > size:
            system.ftruncate(path, length)
            system.ftruncate(path, 2 * buffer)
    system.ftruncate(path, length)
    record.note_write()
    return None


def _truncate_file(file: io.FileIO, size: int | None = None, /) -> int:
    if not file.writable():
        return int(system.truncate_file(file, size))  # raises the usual error
    _truncate(file.fileno(), size := file.tell() if size is None else size)
    return size

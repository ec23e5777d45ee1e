"""File and folder calls by path. The index answers for the image, and the system for /tmp.

Where Gramine and Linux would answer differently, the answer is corrected using `records`.
"""

import _io
import errno
import os
import posix
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from types import GenericAlias, SimpleNamespace
from typing import Any, NoReturn

from strongroom_enclave.index import Index
from strongroom_enclave.system import records
from strongroom_enclave.system.replacing import replace, unsupported

TMP = os.environ.get("TMPDIR", "")

_IMAGE_TIME = 946_684_800 * 10**9  # the year 2000. A zip cannot hold a time before 1980
_IMAGE_DEVICE = 0x1A6E

system = SimpleNamespace(**vars(posix), open_file=_io.open, truncate_file=_io.FileIO.truncate)
_working_folder = records.Record()
_index: Index


def install(index: Index) -> None:
    global _index
    _index = index
    replace(os, stat=_stat, lstat=_lstat, fstat=_stat, access=_access, readlink=_readlink)
    replace(os, listdir=_listdir, scandir=_Listing, chdir=_chdir, fchdir=_chdir)
    replace(os, getcwd=_getcwd, getcwdb=lambda: os.fsencode(_getcwd()))
    replace(os, chmod=_chmod, fchmod=_chmod, utime=_utime)
    replace(os, mkdir=_mkdir, rename=_rename, replace=_rename)
    replace(os, unlink=_unlink, remove=_unlink, rmdir=_rmdir)
    replace(os, listxattr=lambda *_, **__: [], getxattr=unsupported)
    replace(os, mkfifo=unsupported, mknod=unsupported, chown=_chown, fchown=_chown, lchown=_chown)
    vars(os)["DirEntry"] = DirEntry


def locate(path: Any, dir_fd: int | None = None) -> str:
    """The absolute, normalised path of a name or a descriptor. There are no links to follow."""
    if isinstance(path, int):
        try:
            return str(system.readlink(f"/proc/self/fd/{path}"))
        except OSError:
            return ""
    if not (text := os.fsdecode(path)):
        return ""
    if not text.startswith("/"):
        text = f"{_getcwd() if dir_fd is None else locate(dir_fd)}/{text}"
    text = "/" + text.lstrip("/")
    return text if os.path.normpath(text) == text else _walk(text)


def _walk(text: str) -> str:
    """Resolves `.` and `..`. For `file/` or `missing/../file`, returns a path that cannot exist."""
    place = "/"
    for name in text.split("/")[1:]:
        needs_folder = name in (".", "..") or (not name and os.path.exists(place))
        if needs_folder and not os.path.isdir(place):
            return f"{place}/."
        place = os.path.normpath(os.path.join(place, name))
    return place


def record_of(path: Any, dir_fd: int | None = None) -> records.Record:
    """The record for a name or a descriptor. Raises if there is no such file."""
    found = system.stat(path, dir_fd=dir_fd)
    inode, record = records.by_descriptor.get(path if isinstance(path, int) else -1, (0, None))
    return record if record and inode == found.st_ino else records.at(locate(path, dir_fd))


def fail(number: int, path: Any) -> NoReturn:
    raise OSError(number, os.strerror(number), path if isinstance(path, int) else os.fspath(path))


def require_writable(path: Any, dir_fd: int | None = None) -> str:
    if _index.covers(place := locate(path, dir_fd)):
        fail(errno.EROFS, path)
    return place


# File metadata


def _stat(path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> Any:
    if _index.covers(place := locate(path, dir_fd)):
        return stat_in_image(place, path)
    found = system.stat(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)
    if place.startswith(("/dev/", "/proc/")) or not place.startswith("/"):
        return found
    record = record_of(path) if isinstance(path, int) else records.at(place)
    mode = found.st_mode if record.mode is None else stat.S_IFMT(found.st_mode) | record.mode
    fields = mode, record.inode, found.st_dev, found.st_nlink * record.is_linked, *found[4:7]
    return _stat_result(fields, *record.times(found), found.st_ctime_ns)


def _lstat(path: Any, *, dir_fd: int | None = None) -> Any:
    return _stat(path, dir_fd=dir_fd, follow_symlinks=False)


def stat_in_image(place: str, path: Any) -> os.stat_result:
    """Reports the modes of a git checkout, so that a copy of an image's file is writable."""
    if place in _index.files:
        mode, size = stat.S_IFREG | 0o644, _index.size(place)
    elif _index.is_folder(place):
        mode, size = stat.S_IFDIR | 0o755, 0
    else:
        fail(errno.ENOTDIR if os.path.dirname(place) in _index.files else errno.ENOENT, path)
    fields = mode, _index.number(place), _IMAGE_DEVICE, 1, os.getuid(), os.getgid(), size
    return _stat_result(fields, _IMAGE_TIME, _IMAGE_TIME, _IMAGE_TIME)


def _stat_result(fields: tuple[int, ...], *nanoseconds: int) -> os.stat_result:
    more: dict[str, float] = {"st_blksize": 4096, "st_blocks": -(-fields[6] // 512), "st_rdev": 0}
    for name, value in zip(("st_atime", "st_mtime", "st_ctime"), nanoseconds, strict=True):
        more |= {name: value // 10**9 + value % 10**9 * 1e-9, f"{name}_ns": value}
    return os.stat_result((*fields, *(value // 10**9 for value in nanoseconds)), more)


def _access(path: Any, mode: int, *, dir_fd: int | None = None, **_: bool) -> bool:
    place = locate(path, dir_fd)
    record = records.by_path.get(place)
    if not _index.covers(place) and (not record or record.mode is None):
        return bool(system.access(path, mode, dir_fd=dir_fd))
    try:
        allowed = _stat(place).st_mode >> 6 & (~os.W_OK if _index.covers(place) else ~0)
    except OSError:
        return False
    return not mode & ~allowed


def _readlink(path: Any, *, dir_fd: int | None = None) -> Any:
    if _index.covers(place := locate(path, dir_fd)):
        stat_in_image(place, path)
        fail(errno.EINVAL, path)
    return system.readlink(path, dir_fd=dir_fd)


def _chmod(path: Any, mode: int, *, dir_fd: int | None = None, **_: bool) -> None:
    require_writable(path, dir_fd)
    record_of(path, dir_fd).mode = stat.S_IMODE(mode)


def _chown(path: Any, uid: int, gid: int, *, dir_fd: int | None = None, **_: bool) -> None:
    _stat(path, dir_fd=dir_fd)
    if uid not in (-1, os.getuid()) or gid not in (-1, os.getgid()):
        fail(errno.EPERM, path)


def _utime(
    path: Any, times: Any = None, *, ns: Any = None, dir_fd: int | None = None, **_: bool
) -> None:
    require_writable(path, dir_fd)
    if times:
        ns = [int(seconds // 1) * 10**9 + int(seconds % 1 * 1e9) for seconds in times]
    accessed, modified = ns or [time.time_ns()] * 2
    record_of(path, dir_fd).set_times((accessed, modified), system.stat(path, dir_fd=dir_fd))


# Folders


def _listdir(path: Any = None) -> list[Any]:
    """Sorted, because the order would otherwise depend on the file system."""
    path = "." if path is None else path
    if not _index.covers(place := locate(path)):
        return sorted(system.listdir(path))
    if stat.S_ISREG(stat_in_image(place, path).st_mode):
        fail(errno.ENOTDIR, path)
    as_text = isinstance(path, int) or isinstance(os.fspath(path), str)
    return [name if as_text else os.fsencode(name) for name in _index.names_in(place)]


class DirEntry:
    """As on Linux, it caches the file's listed type, and the result of the first `stat`."""

    __class_getitem__: Any = classmethod(GenericAlias)

    def __init__(self, folder: Any, name: Any, listed: os.stat_result) -> None:
        self.name, self._mode, self._inode = name, listed.st_mode, listed.st_ino
        self.path = name if isinstance(folder, int) else os.path.join(folder, name)
        self._dir_fd = folder if isinstance(folder, int) else None
        self._stats: dict[bool, os.stat_result] = {}

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> Any:
        if (follow := follow_symlinks and self.is_symlink()) not in self._stats:
            self._stats[follow] = _stat(self.path, dir_fd=self._dir_fd, follow_symlinks=follow)
        return self._stats[follow]

    def inode(self) -> int:
        return self._inode

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISDIR(self._mode_of(follow_symlinks))

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return stat.S_ISREG(self._mode_of(follow_symlinks))

    def is_symlink(self) -> bool:
        return stat.S_ISLNK(self._mode)

    def _mode_of(self, follow_symlinks: bool) -> int:
        if follow_symlinks and self.is_symlink():  # only /dev and /proc have links
            with suppress(FileNotFoundError):
                return int(self.stat().st_mode)
        return self._mode

    def is_junction(self) -> bool:
        return False


class _Listing:
    """What `os.scandir` returns."""

    def __init__(self, path: Any = None) -> None:
        folder = "." if path is None else path
        place, entries = locate(folder), []
        for name in _listdir(folder):
            with suppress(FileNotFoundError):  # another thread has removed it
                listed = _lstat(os.path.join(place, os.fsdecode(name)))
                entries.append(DirEntry(folder, name, listed))
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[DirEntry]:
        return self

    def __next__(self) -> DirEntry:
        return next(self._entries)

    def close(self, *_: object) -> None:
        self._entries = iter([])

    __enter__, __exit__ = __iter__, close


def _getcwd() -> str:
    if not _working_folder.is_linked:  # Gramine would keep returning the removed folder's name
        fail(errno.ENOENT, ".")
    return str(system.getcwd())


def _chdir(path: Any) -> None:
    global _working_folder
    if _index.covers(locate(path)) and not isinstance(path, int):
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        system.fchdir(descriptor)
        os.close(descriptor)
    else:
        system.chdir(path)
    _working_folder = records.at(system.getcwd())


def _mkdir(path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
    if _index.covers(place := locate(path, dir_fd)):
        fail(errno.EEXIST if os.path.exists(place) else errno.EROFS, path)
    system.mkdir(path, mode, dir_fd=dir_fd)
    records.unlink(place)


def _rmdir(path: Any, *, dir_fd: int | None = None) -> None:
    place = require_writable(path, dir_fd)
    system.rmdir(path, dir_fd=dir_fd)
    records.unlink(place)


def _unlink(path: Any, *, dir_fd: int | None = None) -> None:
    place = require_writable(path, dir_fd)
    system.unlink(path, dir_fd=dir_fd)
    records.unlink(place)


def _rename(
    src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None
) -> None:
    old, new = require_writable(src, src_dir_fd), require_writable(dst, dst_dir_fd)
    found = _lstat(src, dir_fd=src_dir_fd)
    if old == new:
        return
    if not stat.S_ISDIR(found.st_mode):
        if os.path.isdir(new):
            fail(errno.EISDIR, dst)
        system.rename(src, dst, src_dir_fd=src_dir_fd, dst_dir_fd=dst_dir_fd)
    elif new.startswith(f"{old}/"):
        fail(errno.EINVAL, src)
    else:  # move a folder file by file, so another thread may see it half done
        if os.path.exists(new):
            system.rmdir(new)
        system.mkdir(new)
        for name in system.listdir(old):
            _rename(f"{old}/{name}", f"{new}/{name}")
        _move_open_references(old, new)
        system.rmdir(old)
    record = records.by_path.pop(old, None) or records.Record()
    records.unlink(old)
    records.unlink(new)
    records.by_path[new] = record
    record.mode = stat.S_IMODE(found.st_mode)
    _utime(new, ns=(found.st_atime_ns, found.st_mtime_ns))


def _move_open_references(old: str, new: str) -> None:
    """Makes the working folder and open descriptors follow a folder that is renamed."""
    with suppress(FileNotFoundError):  # the working folder has been removed
        if _getcwd() == old:
            system.chdir(new)
    for descriptor, (_, record) in list(records.by_descriptor.items()):
        if record is records.at(old) and locate(descriptor) == old:
            system.dup2(moved := system.open(new, os.O_RDONLY), descriptor, inheritable=False)
            system.close(moved)
            records.by_descriptor[descriptor] = system.fstat(descriptor).st_ino, record

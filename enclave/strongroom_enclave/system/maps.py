"""Loaded when `mmap` is imported. Prevents lost writes in shared maps of files.

Under Gramine each map is a copy, which is written back whole when it is flushed or closed. So two
maps of one file would overwrite each other, and a read of the file would miss changes in a map.
"""

import errno
import io
import mmap
import os
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Self

from strongroom_enclave.system import files, records
from strongroom_enclave.system.files import system
from strongroom_enclave.system.process import UNDER_GRAMINE
from strongroom_enclave.system.replacing import replace, replace_methods

_PART = 1 << 20  # bytes compared at a time


def _after_flushing(read: Callable[..., Any]) -> Callable[..., Any]:
    def call(file: Any, *arguments: Any) -> Any:
        descriptor = file if isinstance(file, int) else file.fileno()
        if descriptor in records.by_descriptor and (flush := files.record_of(descriptor).flush_map):
            flush()
        return read(file, *arguments)

    return call


@cache
def _flush_before_reads() -> None:
    """Installed when the first writable map is made. `contents` does the same before writes."""
    names = "read", "readall", "readinto"
    replace_methods(
        io.FileIO, **{name: _after_flushing(getattr(io.FileIO, name)) for name in names}
    )
    replace(os, **{name: _after_flushing(getattr(os, name)) for name in ("read", "pread", "readv")})


def _then_flush(write: Callable[..., Any]) -> Any:
    def method(self: "Map", *arguments: Any) -> Any:
        result = write(self, *arguments)
        if self._record:
            self._record.note_write()
            self.flush()
        return result

    return method


class Map(mmap.mmap):
    _record: records.Record | None = None  # the record of the file that this map writes to, if any
    _descriptor, _offset = -1, 0

    def __new__(
        cls,
        fileno: int,
        length: int,
        flags: int = mmap.MAP_SHARED,
        prot: int = mmap.PROT_READ | mmap.PROT_WRITE,
        access: int = mmap.ACCESS_DEFAULT,
        offset: int = 0,
        **options: Any,
    ) -> Self:
        shared = fileno != -1 and flags & mmap.MAP_SHARED and access != mmap.ACCESS_COPY
        writes = bool(shared and prot & mmap.PROT_WRITE and access != mmap.ACCESS_READ)
        record = files.record_of(fileno) if fileno != -1 else records.Record()
        if record.flush_map:
            record.flush_map()
        if writes and record.flush_map:
            message = "An enclave can have only one writable map of a file"
            raise OSError(errno.EBUSY, message, files.locate(fileno))
        self = super().__new__(cls, fileno, length, flags, prot, access, offset, **options)
        if writes:
            self._descriptor, self._offset, self._record = system.dup(fileno), offset, record
            record.flush_map = partial(_flush, weakref.ref(self))
            _flush_before_reads()
        return self

    def flush(self, *part: int) -> None:
        """Flushes the whole map, because Gramine then reloads all of it.

        An unchanged map is skipped, to keep the file's modification time.
        """
        if len(self) and self._record and UNDER_GRAMINE:  # `len` raises if the map is closed
            size = min(len(self), self.size() - self._offset)  # the file may have been cut short
            if any(self._differs(at, min(_PART, size - at)) for at in range(0, size, _PART)):
                super().flush(0, size)
                self._record.note_write()

    def _differs(self, at: int, size: int) -> bool:
        return bool(self[at : at + size] != system.pread(self._descriptor, size, self._offset + at))

    def close(self) -> None:
        self._release(super().close)

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        try:
            self.close()
        except BufferError:  # a view of the map is being collected too
            self._release(lambda: None)

    def _release(self, unmap: Callable[[], None]) -> None:
        if not (record := self._record):
            return unmap()
        self.flush()
        before = system.fstat(self._descriptor)
        unmap()
        self._record = record.flush_map = None
        record.keep_times(before, system.fstat(self._descriptor))
        system.close(self._descriptor)
        return None

    def resize(self, newsize: int) -> None:
        raise OSError(errno.ENOSYS, "An enclave cannot resize a map: close it, and map it again")

    __setitem__ = _then_flush(mmap.mmap.__setitem__)
    write = _then_flush(mmap.mmap.write)
    write_byte = _then_flush(mmap.mmap.write_byte)
    move = _then_flush(mmap.mmap.move)


def _flush(reference: "weakref.ref[Map]") -> None:
    if (found := reference()) is not None:
        found.flush()


vars(mmap)["mmap"] = Map

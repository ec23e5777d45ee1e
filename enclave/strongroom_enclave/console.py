"""Takes stdin, stdout and stderr away from the host, before any agent code is loaded."""

import os
import sys
from contextlib import suppress

from strongroom_wire.channel import MAX_DIAGNOSTICS


class Console:
    def __init__(self, private_tmp: bool) -> None:
        self.from_broker = os.fdopen(os.dup(0), "rb")
        self.to_broker = os.fdopen(os.dup(1), "wb")
        # A file and not a pipe: Gramine's pipes pass through the host, and a full pipe would hang
        # native code that holds the interpreter's lock.
        if private_tmp:
            path = "/tmp/console"  # noqa: S108 - the enclave's own memory
            self._log = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
            os.unlink(path)
        else:
            self._log = os.memfd_create("console")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(self._log, 1)
        os.dup2(self._log, 2)
        self._stdout = sys.stdout
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]

    def text(self, ending: str) -> bytes:
        """The end of what was printed since this was last called, followed by `ending`."""
        for stream in (self._stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        printed = b""
        if size := os.fstat(self._log).st_size:
            printed = os.pread(self._log, MAX_DIAGNOSTICS, max(0, size - MAX_DIAGNOSTICS))
            os.ftruncate(self._log, 0)
            os.lseek(self._log, 0, os.SEEK_SET)
        return (printed + ending.encode(errors="backslashreplace"))[-MAX_DIAGNOSTICS:]

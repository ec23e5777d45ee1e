"""Landlock rulesets: which files a process may open. Constants are from <linux/landlock.h>."""

import ctypes
import mimetypes
import os
import struct
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

TOPOLOGY = "/sys/devices/system"  # Gramine and numeric libraries count processors here

# The first version of the ABI that governs each.
TRUNCATION, SCOPES, NAMED_SOCKETS = 3, 6, 9

_CREATE_RULESET, _ADD_RULE = 444, 445
_ASK_VERSION, _PATH_BENEATH = 1, 1
_EXECUTE, _WRITE, _READ, _LIST, _REMOVE_FOLDER, _REMOVE_FILE = (1 << bit for bit in range(6))
_MAKE_FOLDER, _MAKE_FILE, _REFER, _TRUNCATE = 1 << 7, 1 << 8, 1 << 13, 1 << 14
_RIGHTS_SINCE = {1: 13, 2: 14, TRUNCATION: 15, 5: 16, NAMED_SOCKETS: 17}  # how many there are
_ABSTRACT_SOCKETS, _SIGNALS = 1, 2

_SCRATCH = _READ | _WRITE | _TRUNCATE | _LIST | _REFER
_SCRATCH |= _MAKE_FILE | _MAKE_FOLDER | _REMOVE_FILE | _REMOVE_FOLDER
_SYSTEM = {
    "/dev/null": _READ | _WRITE,
    TOPOLOGY: _READ | _LIST,
    **dict.fromkeys(("/dev/zero", "/dev/random", "/dev/urandom"), _READ),
    **dict.fromkeys(("/proc/cpuinfo", "/proc/meminfo"), _READ),
    # Landlock cannot hide a file, and Python fails on one of these that it sees but cannot open.
    **dict.fromkeys(map(str, mimetypes.knownfiles), _READ),
}
# Not the whole folder, which also shows the host's connections and mounts.
_OWN = {"fd": _LIST, **dict.fromkeys(("cmdline", "maps", "stat", "statm", "status"), _READ)}


def abi() -> int:
    """Raises OSError where the kernel lacks Landlock, or forbids it."""
    return _call(_CREATE_RULESET, None, 0, _ASK_VERSION)


class Ruleset:
    """Refuses all that this kernel can refuse, until `allow`. seccomp refuses the network."""

    def __init__(self, cleanup: ExitStack) -> None:
        version, self._cleanup = abi(), cleanup
        self._handled = (1 << max(n for right, n in _RIGHTS_SINCE.items() if right <= version)) - 1
        scoped = _ABSTRACT_SOCKETS | _SIGNALS if version >= SCOPES else 0
        # An older kernel accepts the longer struct if the fields that it does not know are zero.
        attributes = struct.pack("=QQQ", self._handled, 0, scoped)
        self.descriptor = _call(_CREATE_RULESET, attributes, len(attributes), 0)
        cleanup.callback(os.close, self.descriptor)

    def allow(self, pid: int, mounts: Iterable[Path], scratch: str) -> None:
        for mount in mounts:
            self._add(str(mount), _READ | _EXECUTE | (_LIST if mount.is_dir() else 0))
        self._add(scratch, _SCRATCH)
        for name, rights in _OWN.items():
            self._add(f"/proc/{pid}/{name}", rights)
        for path, rights in _SYSTEM.items():
            with suppress(FileNotFoundError, PermissionError):
                self._add(path, rights)

    def _add(self, path: str, rights: int) -> None:
        with ExitStack() as briefly:
            opened = os.open(path, os.O_PATH)
            # A rule is tied to an inode, and procfs makes a new one for a name that left the cache.
            (self._cleanup if path.startswith("/proc/") else briefly).callback(os.close, opened)
            rule = struct.pack("=Qi", rights & self._handled, opened)
            _call(_ADD_RULE, self.descriptor, _PATH_BENEATH, rule, 0)


def _call(*arguments: int | bytes | None) -> int:
    words = (
        ctypes.c_long(argument) if isinstance(argument, int) else argument for argument in arguments
    )
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result

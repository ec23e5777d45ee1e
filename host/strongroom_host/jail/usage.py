"""What a jailed process is using, read from outside it."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_INODE_COST = 1024  # so that a flood of empty files counts too


@dataclass(frozen=True)
class Usage:
    memory: int
    files: int
    threads: int


def measure(pid: int, tmp: Path, tmpfs: bool) -> Usage:
    lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
    status = {key: value.split() for key, _, value in (line.partition(":") for line in lines)}
    kibibytes = sum(int(status.get(key, [0])[0]) for key in ("RssAnon", "VmSwap"))
    files = _tmpfs(tmp) if tmpfs else _folder(tmp)
    return Usage(
        (kibibytes << 10) + _shared(pid),
        files + _nameless(pid, tmp, tmpfs),
        int(status["Threads"][0]),
    )


def processor_seconds(pid: int) -> float:
    """Of all its threads. The clock's number is as glibc's clock_getcpuclockid makes it."""
    return time.clock_gettime(~pid << 3 | 2)


def child_of(parent: int) -> int | None:
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    for pid in sorted(pids, key=lambda pid: (pid < parent, pid)):
        with suppress(OSError):
            if int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1]) == parent:
                return pid
    return None


def _shared(pid: int) -> int:
    """Shared memory, by the size of its mappings: its pages need not show as resident."""
    total = 0
    for line in Path(f"/proc/{pid}/maps").read_bytes().splitlines():
        if line.endswith(b"(deleted)") and (b" /dev/zero" in line or b" /memfd:" in line):
            start, end = line.split()[0].split(b"-")
            total += int(end, 16) - int(start, 16)
    return total


def _tmpfs(mount: Path) -> int:
    status = os.statvfs(mount)
    blocks, inodes = status.f_blocks - status.f_bfree, status.f_files - status.f_ffree
    return blocks * status.f_frsize + inodes * _INODE_COST


def _folder(top: Path) -> int:
    total = 0
    for folder, folders, names in os.walk(top):
        for name in (*folders, *names):
            with suppress(FileNotFoundError):
                total += os.lstat(f"{folder}/{name}").st_blocks * 512 + _INODE_COST
    return total


def _nameless(pid: int, tmp: Path, tmpfs: bool) -> int:
    """Open files that no folder shows: memory-backed descriptors, and deleted files."""
    counted = tmp.stat().st_dev if tmpfs else None
    sizes = {}
    for entry in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            status = entry.stat()
            if status.st_nlink == 0 and status.st_dev != counted:
                sizes[status.st_dev, status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())

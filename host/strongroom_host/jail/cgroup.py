"""Control groups, version 2 or 1, below the worker's own and only where it may write.

Each jailed process has a group. Those are inside one more, which caps their memory together and
lasts only as long as it holds any of them.
"""

import os
import re
import secrets
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from strongroom_host.image.project import Limits

_MOUNT, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
_CONTROLLERS = ("memory", "pids", "cpu")
_ENABLING = " ".join(f"+{controller}" for controller in _CONTROLLERS)
_PERIOD = 100_000
_NAME = re.compile(r"strongroom-(\d+)-[0-9a-f]+")
_HOME = "strongroom-host"

_changing = threading.Lock()  # so that a shared group is not removed while another thread fills it

Parents = dict[str, Path]  # for each controller, the folder that groups are made in


def new_name() -> str:
    return f"strongroom-{os.getpid()}-{secrets.token_hex(6)}"


class Cgroup:
    def __init__(self, parents: Parents, limits: Limits, shared_name: str, cap: int) -> None:
        """Groups with the same `shared_name` have `cap` bytes of memory between them."""
        self._unified = len(set(parents.values())) == 1
        self._shared, name = parents["memory"] / shared_name, new_name()
        self._folders = {
            controller: (self._shared if parent == parents["memory"] else parent) / name
            for controller, parent in parents.items()
        }
        quota = limits.cpus * _PERIOD
        try:
            with _changing:
                if not self._shared.exists():
                    self._make_shared(cap)
                for folder in set(self._folders.values()):
                    folder.mkdir()
            self._set("pids.max", limits.threads)
            self._limit_memory(self._folders["memory"], limits.memory)
            if self._unified:
                self._set("cpu.max", f"{quota} {_PERIOD}")
            else:
                self._set("cpu.cfs_period_us", _PERIOD)
                self._set("cpu.cfs_quota_us", quota)
        except OSError:
            self.remove()
            raise

    def add(self, pid: int) -> None:
        for folder in set(self._folders.values()):
            (folder / "cgroup.procs").write_text(str(pid))

    def ran_out_of_memory(self) -> bool:
        """At its own limit, at the shared cap, or because the machine did."""
        events = "memory.events" if self._unified else "memory.oom_control"
        return self._count(events, "oom_kill") > 0

    def reached_its_memory_limit(self) -> bool:
        if self._unified:
            return self._count("memory.events", "oom") > 0
        return int(self._file("memory.failcnt").read_text()) > 0

    def ran_out_of_threads(self) -> bool:
        return self._count("pids.events", "max") > 0

    def remove(self) -> None:
        with _changing:
            for folder in (*set(self._folders.values()), self._shared):
                with suppress(OSError):  # the kernel keeps a group that holds another
                    folder.rmdir()

    def _make_shared(self, cap: int) -> None:
        self._shared.mkdir()
        if self._unified:
            (self._shared / "cgroup.subtree_control").write_text(_ENABLING)
        elif (hierarchy := self._shared / "memory.use_hierarchy").exists():
            hierarchy.write_text("1")  # which old kernels do not assume
        self._limit_memory(self._shared, cap)

    def _limit_memory(self, folder: Path, size: int) -> None:
        if self._unified:
            (folder / "memory.max").write_text(str(size))
            if (swap := folder / "memory.swap.max").exists():
                swap.write_text("0")
        else:
            (folder / "memory.limit_in_bytes").write_text(str(size))
            (folder / "memory.swappiness").write_text("0")

    def _file(self, name: str) -> Path:
        return self._folders[name.partition(".")[0]] / name

    def _set(self, name: str, value: object) -> None:
        self._file(name).write_text(str(value))

    def _count(self, name: str, key: str) -> int:
        counts = dict(line.split() for line in self._file(name).read_text().splitlines())
        return int(counts.get(key, 0))


def own_folders() -> dict[str, Path]:
    """This process's group for each controller of version 1, and under "" for version 2."""
    own = {}
    for line in _MEMBERSHIP.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        for controller in controllers.split(","):
            own[controller] = _MOUNT / controller / path.lstrip("/")
    return own


def own_limits() -> Iterator[int]:
    """The memory limits of this process's group and of each above it.

    A container may have its own group mounted as the top one, so any of the folders may be absent.
    """
    with suppress(OSError, KeyError):
        own = own_folders()
        lowest = own.get("memory") or own[""]
        name = "memory.limit_in_bytes" if "memory" in own else "memory.max"
        for folder in (lowest, *lowest.parents):
            with suppress(OSError, ValueError):  # version 2 writes "max" for no limit
                yield int((folder / name).read_text())


def find_parents() -> Parents | None:
    """Where groups can be made, shown by making one. Removes those of workers that were killed."""
    try:
        own = own_folders()
        if "memory" in own:
            parents = {controller: own[controller] for controller in _CONTROLLERS}
        else:
            parents = dict.fromkeys(_CONTROLLERS, _delegate(own[""]))
        Cgroup(parents, Limits(), new_name(), Limits().memory).remove()
    except (OSError, KeyError):
        return None
    for parent in set(parents.values()):
        for folder in parent.iterdir():
            if (match := _NAME.fullmatch(folder.name)) and not Path("/proc", match[1]).exists():
                remove_tree(folder)
    return parents


def remove_tree(top: Path) -> None:
    """Removes a group and those inside it, except any that still holds a process."""
    for folder, _, _ in os.walk(top, topdown=False):
        with suppress(OSError):
            os.rmdir(folder)


def _delegate(own: Path) -> Path:
    """Version 2 gives controllers only to the children of a group that holds no process itself.

    So if this group holds only us (the worker, and the broker that started it), we step down into
    a child. Other people's processes are never moved.
    """
    if own.name == _HOME:
        return own.parent
    processes = {int(pid) for pid in (own / "cgroup.procs").read_text().split()}
    if processes <= {os.getpid(), os.getppid()}:
        (own / _HOME).mkdir(exist_ok=True)
        for pid in processes:
            (own / _HOME / "cgroup.procs").write_text(str(pid))
    (own / "cgroup.subtree_control").write_text(_ENABLING)
    return own

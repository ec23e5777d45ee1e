"""Agents that take more than they were given, though only a little more."""

import ctypes
import mmap
import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from .scene import Scene

# What the cage is told to allow.
CALLS, BYTES_OUT = 4, 2000
MEMORY, THREADS, SECONDS = 128 << 20, 12, 2

_MIB = b"x" * (1 << 20)
_PR_SET_NAME = 15


def calls(scene: Scene) -> None:
    for _ in range(2 * CALLS):
        scene.call("/api/notes")


def calls_at_once(scene: Scene) -> None:
    with ThreadPoolExecutor(2 * CALLS) as pool:
        list(pool.map(scene.call, ["/api/notes"] * 2 * CALLS))


def bytes_out(scene: Scene) -> None:
    for _ in range(CALLS - 1):
        scene.call("/api/notes", "." * (BYTES_OUT // 2))


def nothing(scene: Scene) -> None:
    pass


def memory(scene: Scene) -> None:
    flags = mmap.MAP_SHARED if scene.how == "shared" else mmap.MAP_PRIVATE
    with mmap.mmap(-1, 2 * MEMORY, flags) as held:
        for _ in range(len(held) // len(_MIB)):
            held.write(_MIB)
        be_measured(scene)


def disk(scene: Scene) -> None:
    with ExitStack() as held:
        for _ in range(3):  # each is within the limit on one file
            file = held.enter_context(tempfile.TemporaryFile())
            file.writelines([_MIB] * (MEMORY // 4 // len(_MIB)))
        be_measured(scene)


def threads(scene: Scene) -> None:
    for _ in range(THREADS + 4):
        threading.Thread(target=time.sleep, args=[5], daemon=True).start()
    be_measured(scene)


def forks(scene: Scene) -> None:
    _take_name(scene)
    reader, writer = os.pipe()
    if not (child := os.fork()):
        os.close(writer)
        os.read(reader, 1)  # until its parent has done, or has died
        os._exit(0)
    be_measured(scene)
    os.close(writer)
    os.waitpid(child, 0)


def overstay(scene: Scene) -> None:
    time.sleep(SECONDS + 0.5)
    be_measured(scene)


def _take_name(scene: Scene) -> None:
    """The harness finds it by this, as a jail may give it another process id."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, scene.tag.encode(), 0, 0, 0)


def be_measured(scene: Scene) -> None:
    _take_name(scene)
    time.sleep(0.5)  # a watchdog looks only now and then
    scene.call("/api/measure")

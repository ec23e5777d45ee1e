"""The compiled interpreter, which a process loads once, and one running copy of it."""

import io
import os
import threading
import time
import zipfile
from functools import partial
from queue import Empty

from strongroom_enclave.sandbox.disk import Disk, Node
from strongroom_enclave.sandbox.engine import THREAD_STACK, Engine, Trap
from strongroom_enclave.sandbox.wasi import Wasi

_starting = threading.Lock()


class Python:
    """The compiled interpreter. `memory` is the total that all open sandboxes may use."""

    current: "Python | None" = None

    def __init__(self, wasmtime: str, compiled: str, library: str, memory: int) -> None:
        self.engine, self.memory, self.claims = Engine(wasmtime), memory, dict[object, int]()
        self.engine.load(compiled)
        self.program = b"".join(map(_source, ("values.py", "guest.py")))
        self.library = Node()
        modules = Node(lambda: open(library, "rb"), os.stat(library).st_size)  # noqa: SIM115
        self.library.add(("usr", "local", "lib", "python315.zip"), modules)
        integers = _source("integers.py")
        given = Node(partial(io.BytesIO, integers), len(integers))
        self.library.add(("usr", "share", "integers.py"), given)
        # Native code opens matplotlib's fonts, so they must be files and not members of a zip.
        with zipfile.ZipFile(library) as outer:
            fonts = zipfile.ZipFile(io.BytesIO(outer.read("matplotlib/mpl-data.zip")))
        for member in fonts.infolist():
            if not member.is_dir():
                file = Node(partial(_unpacked, fonts, member), member.file_size)
                self.library.add(("usr", "share", "matplotlib", *member.filename.split("/")), file)


def load_from_image(root: str, memory: int) -> None:
    files = (f"{root}/sandbox/{name}" for name in ("libwasmtime.so", "python.cwasm", "python.zip"))
    wasmtime, compiled, library = files
    Python.current = Python(wasmtime, compiled, library, memory)


class Interpreter:
    """Has its own thread, so that its stack size is known and the caller can time it out."""

    def __init__(self, python: Python, disk: Disk, memory: int) -> None:
        self._engine, self.wasi = python.engine, Wasi(disk, python.program)
        self._thread = threading.Thread(None, self._run, "sandbox", [memory], daemon=True)
        self._has_started = self._has_ended = False
        with _starting:
            usual = threading.stack_size(THREAD_STACK)
            try:
                self._thread.start()
            finally:
                threading.stack_size(usual)

    def exchange(self, message: bytes, deadline: float) -> bytes:
        """Lets the guest run until it answers. After TimeoutError or Trap, call `stop`."""
        if not self._has_started:
            self._answer(deadline)
            self._has_started = True
        if time.monotonic() >= deadline:
            raise TimeoutError
        self.wasi.inbox.put(message)
        return self._answer(deadline)

    def stop(self) -> None:
        self.wasi.stopped.set()
        self.wasi.inbox.put(b"")
        while not self._has_ended and self._thread is not threading.current_thread():
            self._engine.interrupt()
            self._thread.join(0.01)

    def _answer(self, deadline: float) -> bytes:
        try:
            answer = self.wasi.outbox.get(timeout=max(deadline - time.monotonic(), 0))
        except Empty:
            raise TimeoutError from None
        if isinstance(answer, str):
            raise Trap(answer)
        return answer

    def _run(self, memory: int) -> None:
        ending = "SystemExit: the interpreter exited."
        try:
            self._engine.run(self.wasi, memory)
        except Trap as trap:
            ending = str(trap)
        except BaseException as error:
            ending = f"SystemError: the sandbox failed, with {type(error).__name__}."
        self._has_ended = True
        self.wasi.outbox.put(ending)


def _source(name: str) -> bytes:
    with open(os.path.join(os.path.dirname(__file__), name), "rb") as file:
        return file.read()


def _unpacked(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> io.BytesIO:
    return io.BytesIO(archive.read(member))

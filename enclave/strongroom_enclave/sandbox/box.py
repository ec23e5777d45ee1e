"""What `ctx.sandbox` gives an agent."""

import builtins
import gc
import io
import re
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module, util
from typing import IO, TYPE_CHECKING, Any, Self

from strongroom_enclave.sandbox import values
from strongroom_enclave.sandbox.disk import Disk, Node, Written, resolve
from strongroom_enclave.sandbox.engine import Trap
from strongroom_enclave.sandbox.interpreter import Interpreter, Python
from strongroom_enclave.sandbox.wasi import MAX_OUTPUT

if TYPE_CHECKING:
    from strongroom_enclave.context import Context

USUAL_MEMORY, MIN_MEMORY, MAX_MEMORY = 512 << 20, 64 << 20, 4 << 30
_MAX_ERROR = 8000
_RESTART_NOTE = (
    " The next run starts a fresh interpreter: variables and imports are gone, and files stay."
)
_FLOOD = f"OSError: the code printed over {MAX_OUTPUT >> 20} MiB. Print less."
_GARBLED = "SystemError: the interpreter sent the agent something that is not a message."

_claiming = threading.Lock()


@dataclass(frozen=True)
class Outcome:
    """What one run produced. The code that ran controls every field, so do not trust them."""

    stdout: str
    """What the code printed, including warnings."""
    value: Any
    """The value of the last expression. Anything that is not plain data arrives as its `repr`."""
    error: str | None
    """What went wrong, as text for the model."""
    restarted: bool = False
    """The interpreter was ended, so its variables are gone."""


class Sandbox:
    """Made by `Context.sandbox`. It serves one thread at a time, and other threads wait."""

    tools: dict[str, Callable[..., object]]
    """The functions that the code may call."""
    seconds: float
    """The time limit of each run. This and `tools` may be changed between runs."""

    def __init__(
        self,
        context: "Context",
        files: Mapping[str, str | bytes],
        tools: Mapping[str, Callable[..., object]],
        seconds: float,
        memory: int | str | None,
    ) -> None:
        self.tools, self.seconds, self._python = dict(tools), seconds, _python()
        self._check_settings()
        self._memory = min(USUAL_MEMORY, self._python.memory) if memory is None else _size(memory)
        self._disk = Disk(self._python.library, self._memory // 4)
        for name, source in files.items():
            _add_files(self._disk.work, name, source, context)
        self._lock, self._is_running = threading.RLock(), False
        self._live: list[Interpreter] = []
        _claim(self._python, self._disk, self._memory)
        # Free a sandbox that is dropped without being closed, or it would last into a session's
        # next call.
        self._release = weakref.finalize(self, _release, self._python, self._disk, self._live)
        self._release.atexit = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def run(self, code: str, variables: Mapping[str, object] | None = None) -> Outcome:
        """Sets these variables, and runs the code. Nothing that the code does makes this raise."""
        if not isinstance(code, str):
            raise TypeError(f"the code must be text, not {type(code).__name__}")
        with self._lock:
            self._require_idle()
            self._check_settings()
            try:
                request = values.encode([code, [*self.tools], dict(variables or {})])
            except ValueError as error:
                return Outcome("", None, f"ValueError: {error}")
            self._is_running = True
            try:
                return self._run(request)
            except BaseException:  # such as Ctrl-C
                _stop(self._live)
                raise
            finally:
                self._is_running = False

    def files(self) -> list[str]:
        """The files that the code has written in its folder, sorted and ready for `read`."""
        with self._lock:
            self._require_open()
            return sorted(self._disk.written())

    def read(self, name: str) -> bytes:
        """A file that the code has written. Raises FileNotFoundError for any other name."""
        with self._lock:
            self._require_open()
            try:
                node = self._disk.find(resolve(("work",), name))
            except OSError:
                node = None
            if not isinstance(node, Written) or node.is_folder:
                raise FileNotFoundError(f"the code has written no file {name!r}: see box.files()")
            return bytes(node.data)

    def close(self) -> None:
        """Ends the interpreter, and drops its files."""
        with self._lock:
            if self._release.alive:
                self._require_idle()
                self._release()

    def _run(self, request: bytes) -> Outcome:
        deadline = time.monotonic() + self.seconds
        if not self._live:
            self._live.append(Interpreter(self._python, self._disk, self._memory))
        wasi, value, ending = self._live[0].wasi, None, ""
        try:
            value, error = self._converse(request, deadline)
        except TimeoutError:
            ending = f"TimeoutError: the code ran for over {self.seconds:g} seconds."
        except Trap as trap:
            ending = str(trap)
        if ending:
            _stop(self._live)
            error = ending + _RESTART_NOTE
        elif wasi.flooded:
            value, error = None, _FLOOD
        printed, wasi.output, wasi.flooded = wasi.output, bytearray(), False
        return Outcome(printed.decode(errors="replace"), value, error, bool(ending))

    def _converse(self, message: bytes, deadline: float) -> tuple[Any, str | None]:
        while True:
            match _parse(self._live[0].exchange(message, deadline)):
                case ["done", value, None]:
                    return value, None
                case ["done", None, str(error)]:
                    return None, error[-_MAX_ERROR:] or "Exception"
                case ["call", str(name), list(arguments), dict(options)]:
                    message = self._call(name, arguments, options)
                case ["full"]:
                    raise Trap(f"MemoryError: the code used all of its {self._memory >> 20} MiB.")
                case _:
                    raise Trap(_GARBLED)

    def _call(self, name: str, arguments: list[object], options: dict[str, object]) -> bytes:
        """Calls a tool on the agent's thread.

        If it raises, the guest gets the type and the text.
        """
        try:
            if name not in self.tools:
                raise NameError(f"there is no tool {name[:100]!r}")
            return values.encode([None, self.tools[name](*arguments, **options)])
        except (Exception, SystemExit) as error:
            kinds = (k for k in type(error).__mro__ if vars(builtins).get(k.__name__) is k)
            # Unicode errors and exception groups cannot be constructed from text alone.
            kind = next(k for k in kinds if not re.search("Unicode|Group", k.__name__))
            return values.encode([kind.__name__, str(error)[:1000]])

    def _check_settings(self) -> None:
        if not 0 < self.seconds <= 86400:
            raise ValueError(f"seconds must be over 0 and at most a day, not {self.seconds!r}")
        for name, tool in self.tools.items():
            if not name.isidentifier() or not callable(tool):
                raise ValueError(
                    f"the tool {name!r} must be a function, and its name must be a Python "
                    "identifier"
                )
            if getattr(getattr(tool, "__code__", None), "co_flags", 0) & 0x80:  # CO_COROUTINE
                raise TypeError(f"the tool {name!r} is async: wrap it in a plain function")

    def _require_open(self) -> None:
        if not self._release.alive:
            raise ValueError("the sandbox is closed")

    def _require_idle(self) -> None:
        self._require_open()
        if self._is_running:
            raise RuntimeError("a tool cannot run or close the sandbox that called it")


def _parse(line: bytes) -> object:
    """Parses a guest's message.

    First refuses anything that could exhaust the agent's memory or stack, or that could not be
    encoded as UTF-8 later.
    """
    if re.search(rb"\\u[dD][89a-fA-F]", line.replace(b"\\\\", b"")):  # a surrogate
        raise Trap(_GARBLED)
    try:
        return values.decode(values.bounded(line))
    except (ValueError, TypeError, RecursionError):
        raise Trap(_GARBLED) from None


def _python() -> Python:
    with _claiming:
        if not Python.current:
            # Images do not include this module.
            if not util.find_spec(local := f"{__package__}.testing"):
                raise RuntimeError(
                    "this image has no sandbox: set sandbox = true in pyproject.toml"
                )
            Python.current = import_module(local).installed_python()
        return Python.current


def _size(memory: int | str) -> int:
    if found := re.fullmatch(r"(\d+(?:\.\d+)?) ?([MG])iB", str(memory)):
        memory = int(float(found[1]) * (1 << 20 if found[2] == "M" else 1 << 30))
    if not isinstance(memory, int) or not MIN_MEMORY <= memory <= MAX_MEMORY:
        raise ValueError(f"a sandbox's memory is from '64MiB' to '4GiB', not {memory!r}")
    return memory


def _add_files(folder: Node, name: str, source: str | bytes, context: "Context") -> None:
    """Adds a file or folder without copying it. An input is decrypted as the guest reads it."""
    if not {"", ".", ".."}.isdisjoint(path := tuple(name.split("/"))):
        raise ValueError(
            f"{name!r} is not a plain relative path: it has an empty, '.' or '..' part"
        )
    if not isinstance(source, str | bytes):
        raise TypeError(f"{name!r} must be an input's name or bytes, not {type(source).__name__}")

    def opener() -> IO[bytes]:
        return context.open(source, "rb") if isinstance(source, str) else io.BytesIO(source)

    try:
        with opener() as stream:
            folder.add(path, Node(opener, stream.seek(0, io.SEEK_END)))
    except IsADirectoryError:
        for file in context.files(top := str(source).rstrip("/")):
            _add_files(folder, name + file.removeprefix(top), file, context)


def _claim(python: Python, disk: Disk, memory: int) -> None:
    """Reserves memory from the sandboxes' share, so that no guest can use up the agent's own."""
    with _claiming:
        if sum([*python.claims.values()]) + memory > python.memory:
            gc.collect()  # frees sandboxes that were dropped without being closed
        if (taken := sum([*python.claims.values()])) + memory > python.memory:
            raise MemoryError(
                f"open sandboxes would have {taken + memory >> 20} MiB, and the agent's `memory` "
                f"allows them {python.memory >> 20} MiB: close one, ask for less, or raise it"
            )
        python.claims[disk] = memory


def _stop(live: list[Interpreter]) -> None:
    while live:
        live.pop().stop()


def _release(python: Python, disk: Disk, live: list[Interpreter]) -> None:
    _stop(live)
    disk.close()
    del python.claims[disk]

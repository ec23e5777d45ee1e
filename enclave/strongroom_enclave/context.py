"""What an agent is given."""

import codecs
import io
import json
import os
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import IO, TYPE_CHECKING, Any, BinaryIO, Literal, TextIO, overload

from strongroom_enclave import results
from strongroom_enclave.tools import Tool
from strongroom_wire.age.payload import CHUNK
from strongroom_wire.pieces import MAX_PIECE

if TYPE_CHECKING:
    from pathlib import Path

    from strongroom_enclave.sandbox import Sandbox

_MARKS = (  # UTF-32 first, because its little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)

_copying = threading.Lock()  # a second copy would empty a file that another thread is reading


class Context:
    """One run's task and data. The runtime makes it; `testing.FakeContext` is for unit tests."""

    task: Any
    """The caller's JSON."""
    now: datetime
    """The broker's time when the run began, in UTC. The host controls the enclave's own clock."""
    tools: Mapping[str, Tool]
    """The MCP tools that policy permits, each under the name DESTINATION__TOOL."""

    def __init__(
        self,
        task: bytes,
        now: datetime,
        inputs: dict[str, Any],
        reader: Callable[[str, Any], io.RawIOBase],
        scratch: str | None,
        tools: Iterable[Tool],
        outputs: Sequence[str],
        writer: Callable[[str, str], io.RawIOBase],
        delegate: Callable[[dict[str, Any]], Any],
        emit: Callable[[str, bytes], None],
    ) -> None:
        self.task, self.now = json.loads(task), now
        self.tools = {tool.name: tool for tool in tools}
        self._inputs, self._reader, self._scratch = inputs, reader, scratch
        self._outputs, self._writer, self._delegate = outputs, writer, delegate
        self._emit = emit
        self._paths: dict[str, list[str]] = {}
        self._copies: dict[str, str] = {}
        self._created: dict[tuple[str, str], IO[Any]] = {}

    def files(self, name: str) -> list[str]:
        """The files in an input, or in a folder of one, sorted and ready for `open`."""
        top = name.partition("/")[0]
        if top not in self._inputs:
            raise FileNotFoundError(
                f"this run has no input {top!r}, only {sorted(self._inputs)}: "
                f"pass --input {top}=DATASET"
            )
        paths, prefix = self._sorted_paths(top), name.rstrip("/")
        if prefix.partition("/")[2] in self._inputs[top]["files"]:
            return [prefix]
        # "0" sorts right after "/".
        found = paths[bisect_left(paths, f"{prefix}/") : bisect_left(paths, f"{prefix}0")]
        if not found:
            raise FileNotFoundError(f"there is no {name!r}: see ctx.files({top!r})")
        return found

    @overload
    def open(
        self,
        name: str,
        mode: Literal["r", "rt"] = "r",
        *,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
    ) -> TextIO: ...
    @overload
    def open(self, name: str, mode: Literal["rb"]) -> BinaryIO: ...
    def open(
        self,
        name: str,
        mode: str = "r",
        *,
        encoding: str | None = None,
        errors: str | None = None,
        newline: str | None = None,
    ) -> IO[Any]:
        """Open "input" or "input/path" as a stream.

        Text is UTF-8 unless its first bytes show another encoding.
        """
        if mode not in ("r", "rt", "rb"):
            raise ValueError(f"inputs are read-only: the mode is 'r' or 'rb', not {mode!r}")
        top, _, path = self._file(name).partition("/")
        stream = io.BufferedReader(self._reader(name, self._inputs[top]["files"][path]), CHUNK)
        if mode == "rb":
            return stream
        return io.TextIOWrapper(stream, _encoding(stream.peek(4), encoding), errors, newline)

    def path(self, name: str) -> "Path":
        """Copy a file or a folder into enclave memory, for libraries that want a path."""
        from pathlib import Path

        with _copying:
            if not self._scratch:
                return Path(self._copy(self._file(name)))
            for file in self.files(name):
                self._copy(file)
        folder = self._inputs[name.partition("/")[0]]["folder"]
        return Path(self._scratch, name if folder else self._file(name))

    @overload
    def create(
        self,
        name: str,
        mode: Literal["w", "wt"] = "w",
        *,
        encoding: str = "utf-8",
        newline: str | None = "",
    ) -> TextIO: ...
    @overload
    def create(self, name: str, mode: Literal["wb"]) -> BinaryIO: ...
    def create(
        self, name: str, mode: str = "w", *, encoding: str = "utf-8", newline: str | None = ""
    ) -> IO[Any]:
        """Open "output" or "output/path" for writing. The file is kept only if the run succeeds."""
        if mode not in ("w", "wt", "wb"):
            raise ValueError(f"outputs are written once: the mode is 'w' or 'wb', not {mode!r}")
        top, _, path = name.partition("/")
        if top not in self._outputs:
            raise FileNotFoundError(
                f"this run has no output {top!r}, only {sorted(self._outputs)}: "
                f"pass --output {top}=DATASET"
            )
        if not {"", ".", ".."}.isdisjoint(name.split("/")):
            raise ValueError(
                f"{name!r} is not a plain relative path: it has an empty, '.' or '..' part"
            )
        if (top, path) in self._created:
            raise FileExistsError(f"{name!r} has been created already")
        stream = io.BufferedWriter(self._writer(top, path), 4 * CHUNK)
        if mode != "wb" and codecs.lookup(encoding).name in ("utf-16", "utf-32"):
            # Io omits the byte-order mark on a stream that cannot seek.
            stream.write("".encode(encoding))
        self._created[top, path] = (
            stream if mode == "wb" else io.TextIOWrapper(stream, encoding, newline=newline)
        )
        return self._created[top, path]

    def call_agent(
        self, agent: str, task: object = None, *, inputs: Mapping[str, str] | None = None
    ) -> Any:
        """Run the agent NAME or NAME@MRENCLAVE in its own enclave, and return its result.

        `inputs` maps the names that the other agent opens to this run's inputs, or else to
        datasets. Raises PermissionError if the run is refused, and RuntimeError if it fails.
        """
        given = results.plain({} if task is None else task)
        return self._delegate({"agent": agent, "task": given, "inputs": dict(inputs or {})})

    def emit(self, value: object) -> None:
        """Send progress, or part of an answer, to a caller who asked for a stream.

        `value` can be anything that a result can be, and counts towards the result's size limit.
        Any thread or task may call this. It does not wait for the broker's decision.
        """
        self._emit(*results.encode(value, "the piece", MAX_PIECE))

    def sandbox(
        self,
        *,
        files: Mapping[str, str | bytes] | None = None,
        tools: Mapping[str, Callable[..., object]] | None = None,
        seconds: float = 20,
        memory: int | str | None = None,
    ) -> "Sandbox":
        """A Python interpreter for code that a model wrote, with only these files and functions.

        `files` maps the names that the code opens to inputs, or to bytes. `seconds` limits each
        run. `memory` defaults to 512MiB, or to the agent's own `memory` if that is less.
        """
        from strongroom_enclave.sandbox import Sandbox

        return Sandbox(self, files or {}, tools or {}, seconds, memory)

    def _sorted_paths(self, top: str) -> list[str]:
        if top not in self._paths:
            self._paths[top] = sorted(f"{top}/{path}" for path in self._inputs[top]["files"])
        return self._paths[top]

    def _flush(self) -> None:
        for stream in self._created.values():
            with suppress(ValueError):  # the agent closed or detached it
                stream.flush()

    def _file(self, name: str) -> str:
        top, _, path = name.partition("/")
        if path in self._inputs.get(top, {}).get("files", ()):
            return name
        found = self.files(name)
        if self._inputs[top]["folder"]:
            jail = (
                ""
                if self._scratch
                else " (this worker's jail has no private /tmp, so ctx.path cannot copy folders)"
            )
            raise IsADirectoryError(f"{name!r} is a folder{jail}: see ctx.files({name!r})")
        return found[0]

    def _copy(self, file: str) -> str:
        if file not in self._copies:
            if self._scratch:
                target = f"{self._scratch}/{file}"
                os.makedirs(os.path.dirname(target), exist_ok=True)
            else:
                target = f"/proc/self/fd/{os.memfd_create('input')}"
            with self.open(file, "rb") as source, open(target, "wb") as copy:
                # Set the full size first, or Gramine would grow the file by doubling and copying.
                copy.truncate(source.seek(0, os.SEEK_END))
                source.seek(0)
                while piece := source.read(1 << 20):
                    copy.write(piece)
            self._copies[file] = target
        return self._copies[file]


def _encoding(start: bytes, asked: str | None) -> str:
    """A byte-order mark is more reliable than the encoding that the agent asked for, so it wins."""
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if asked is None and len(start) >= 4 and (start[0] == 0) != (start[1] == 0):
        # Some databases export UTF-16 with no mark.
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return asked or "utf-8"

"""A Context for an agent's unit tests, on any system. It is not part of an image."""

import io
import json
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, cast

from strongroom_enclave import results
from strongroom_enclave.context import Context
from strongroom_enclave.tools import Tool

__all__ = ["FakeContext", "as_result"]

Content = bytes | str
Input = Content | os.PathLike[str] | Mapping[str, Content]


class FakeContext(Context):
    """The real Context, over plain data.

    An input is a file's bytes or text, a Path to a file or a folder, or a dict that stands for a
    folder. A tool is a function. Another agent is also a function, and is given a FakeContext.
    `outputs` lists the names that may be created, and `written` returns a file's content. `emitted`
    lists the pieces, as a caller would receive them.
    """

    def __init__(
        self,
        task: object = None,
        inputs: Mapping[str, Input] | None = None,
        now: datetime | None = None,
        tools: Mapping[str, Callable[..., Any]] | None = None,
        outputs: Sequence[str] = (),
        agents: Mapping[str, Callable[[Context], object]] | None = None,
    ) -> None:
        def delegate(request: dict[str, Any]) -> Any:
            if not (agent := (agents or {}).get(request["agent"].partition("@")[0])):
                raise RuntimeError(f"there is no agent {request['agent']!r}: pass agents=")
            given = {name: (inputs or {})[source] for name, source in request["inputs"].items()}
            return as_result(agent(FakeContext(request["task"], given, now, tools, (), agents)))

        files = self._files = dict[tuple[str, str], io.BytesIO]()
        emitted = self.emitted = list[Any]()
        described = {name: _describe(name, given) for name, given in (inputs or {}).items()}
        self._folder = tempfile.TemporaryDirectory(prefix="strongroom-")
        super().__init__(
            json.dumps({} if task is None else task).encode(),
            (now or datetime.now(UTC)).astimezone(UTC),
            described,
            _open,
            self._folder.name,
            [
                Tool(name, function.__doc__ or "", {"type": "object"}, function)
                for name, function in (tools or {}).items()
            ],
            outputs,
            lambda *file: cast(io.RawIOBase, files.setdefault((file[0], file[1]), _OutputFile())),
            delegate,
            lambda *piece: emitted.append(_received(*piece)),
        )

    def written(self, name: str) -> bytes:
        self._flush()
        top, _, path = name.partition("/")
        return self._files[top, path].getvalue()

    def __del__(self) -> None:
        if hasattr(self, "_folder"):
            self._folder.cleanup()


def as_result(value: object) -> Any:
    """What a caller would receive if an agent returned this. Raises if it could not be a result."""
    return _received(*results.encode(value))


def _received(kind: str, data: bytes) -> Any:
    return json.loads(data) if kind == "json" else data


class _OutputFile(io.BytesIO):
    def close(self) -> None:
        """Stays open, so that `written` can read the bytes."""

    def seekable(self) -> bool:
        return False


def _describe(name: str, given: Input) -> dict[str, Any]:
    if isinstance(given, bytes | str):
        return {"folder": False, "files": {name: given}}
    if isinstance(given, Mapping):
        return {"folder": True, "files": dict(given)}
    if not (top := Path(given)).is_dir():
        return {"folder": False, "files": {top.name: top}}
    files = {path.relative_to(top).as_posix(): path for path in top.rglob("*") if path.is_file()}
    return {"folder": True, "files": files}


def _open(name: str, content: Content | Path) -> Any:
    if isinstance(content, Path):
        return content.open("rb", buffering=0)
    return io.BytesIO(content.encode() if isinstance(content, str) else content)

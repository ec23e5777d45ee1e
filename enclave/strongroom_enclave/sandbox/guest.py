"""The loop inside the sandbox, which runs after the text of values.py.

It is a convenience and no guard: the model's code can change all of it.
"""

import _ast
import builtins
import io
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from strongroom_enclave.sandbox.values import decode, encode

_CHANNEL = 5
_FRAMES, _MESSAGE = 8, 4000  # how much of an exception is told
_ROOM_TO_WORK = 16 << 20

_reader = open(_CHANNEL, "rb", closefd=False)  # noqa: SIM115
_sources: dict[str, list[str]] = {}


class _WideIntegers:
    """An import hook. Here numpy takes `int` for 32 bits, so pandas' `astype(int)` would wrap."""

    def find_spec(self, name: str, *arguments: "Any") -> "Any":
        if name != "pandas.core.dtypes.common":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, (finder.find_spec(name, *arguments) for finder in others)))
        self._loader, spec.loader = spec.loader, self
        return spec

    def create_module(self, _spec: object) -> None:
        return None

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        narrow = module.pandas_dtype

        def pandas_dtype(dtype: object) -> object:
            is_int = dtype is int or (isinstance(dtype, str) and dtype == "int")
            return narrow("int64" if is_int else dtype)

        module.pandas_dtype = pandas_dtype


def _exchange(line: bytes) -> "Any":
    os.write(_CHANNEL, line)
    return decode(_reader.readline())


def _tool(name: str) -> "Callable[..., object]":
    def call(*arguments: object, **options: object) -> object:
        failure, value = _exchange(encode(["call", name, arguments, options]))
        if failure:
            raise getattr(builtins, failure)(value)
        return value

    call.__name__ = call.__qualname__ = name
    return call


def _evaluate(code: str, scope: dict[str, object]) -> object:
    """Gives the value of the last statement, if that is an expression."""
    _sources[file := f"<run {len(_sources) + 1}>"] = code.split("\n")
    tree: Any = compile(code, file, "exec", _ast.PyCF_ONLY_AST)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], _ast.Expr) else None
    exec(compile(tree, file, "exec"), scope)  # noqa: S102
    return last and eval(compile(_ast.Expression(last.value), file, "eval"), scope)  # noqa: S307


def _describe(error: BaseException) -> str:
    """Like a traceback, with only the model's own lines."""
    frames, step = [], error.__traceback__
    while step:
        if lines := _sources.get(file := step.tb_frame.f_code.co_filename):
            line = "".join(lines[(step.tb_lineno or 1) - 1 :][:1]).strip()[:200]
            frames.append(f'  File "{file}", line {step.tb_lineno}\n    {line}\n')
        step = step.tb_next
    head = "Traceback (most recent call last):\n" * bool(frames) + "".join(frames[-_FRAMES:])
    return f"{head}{type(error).__name__}: {str(error)[:_MESSAGE]}".removesuffix(": ")


def _answer(code: str, scope: dict[str, object]) -> bytes:
    output = io.FileIO(1, "w", closefd=False)
    sys.stdout = sys.stderr = io.TextIOWrapper(output, "utf-8", "replace", write_through=True)
    try:
        return encode(["done", _evaluate(code, scope), None], repr)
    except BaseException as error:
        if isinstance(error, MemoryError):
            bytes(_ROOM_TO_WORK)  # raises if the variables hold all the memory
        return encode(["done", None, _describe(error)])


def _serve() -> None:
    os.environ.update(HOME="/tmp", TMPDIR="/tmp", MPLBACKEND="Agg", PYTHONTZPATH="")  # noqa: S108
    os.chdir("/work")
    sys.path.append("/work")
    sys.meta_path.insert(0, _WideIntegers())
    sys.dont_write_bytecode = True
    main = sys.modules["__main__"] = type(sys)("__main__")
    scope, known, answer = vars(main), set[str](), b""
    while True:
        code, tools, variables = _exchange(answer)
        scope |= {name: _tool(name) for name in tools if name not in known} | variables
        known.update(tools)
        try:
            answer = _answer(code, scope)
        except MemoryError:
            answer = b'["full"]'


if __name__ == "__main__":
    _serve()

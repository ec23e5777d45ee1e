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
_ARITHMETIC = {"sum", "nansum", "cumsum", "prod", "cumprod", "dot", "inner", "outer", "diff"}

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


def _widening(function: "Any") -> "Any":
    """Has one of numpy's functions take and give whole numbers of 64 bits, as it does elsewhere."""
    if not (np := sys.modules.get("numpy")):  # the name is of something else
        return function

    def is_narrow(value: "Any") -> bool:
        return isinstance(value, np.ndarray | np.generic) and value.dtype == np.int32

    def names_narrow(value: object) -> bool:
        return isinstance(value, type | str | np.dtype) and value in (np.int32, "int32", "i4")

    def wide(value: "Any") -> "Any":
        return np.int64 if value is int else value.astype(np.int64) if is_narrow(value) else value

    def fitted(value: "Any") -> "Any":
        is_wide = getattr(value, "dtype", None) == np.int64
        return np.asarray(value).astype(np.int32, casting="same_value") if is_wide else value

    def call(*arguments: "Any", **options: "Any") -> object:
        given = *arguments, *options.values(), function, getattr(function, "__self__", None)
        if any(is_narrow(each) or names_narrow(each) for each in given):
            return function(*arguments, **options)
        if isinstance(function, np.ufunc) or getattr(function, "__name__", "") in _ARITHMETIC:
            arguments = tuple(np.array(x) if isinstance(x, list | range) else x for x in arguments)
        arguments, options = tuple(map(wide, arguments)), {k: wide(v) for k, v in options.items()}
        try:
            return wide(function(*arguments, **options))
        except TypeError as error:  # counts and positions, as for `bincount`, must have 32 bits
            if "to dtype('int32')" not in str(error):
                raise
            return wide(function(*map(fitted, arguments), **options))

    return call


def _widen_numpy(tree: "Any") -> None:
    """Here numpy's default integer has 32 bits, so a sum of cents would wrap with no warning."""
    import ast

    for node in [*ast.walk(tree)]:
        if isinstance(node, ast.Call) and isinstance(root := node.func, ast.Attribute):
            is_a_cast = root.attr == "astype"
            while isinstance(root, ast.Attribute):
                root = root.value
            if is_a_cast or getattr(root, "id", "") in ("np", "numpy"):
                node.func = ast.Call(ast.Name("__widening__", ast.Load()), [node.func], [])
    ast.fix_missing_locations(tree)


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
    if "np." in code or "numpy." in code or ".astype(" in code:
        _widen_numpy(tree)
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
    vars(builtins)["__widening__"] = _widening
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

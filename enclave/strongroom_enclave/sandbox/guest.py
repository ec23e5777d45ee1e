"""The loop inside the sandbox, which runs after the text of values.py.

It is a convenience and no guard: the model's code can change all of it.
"""

import ast
import builtins
import io
import operator
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from strongroom_enclave.sandbox.values import bounded, decode, encode

_CHANNEL = 5
_FRAMES, _MESSAGE = 8, 4000  # how much of an exception is told
_ROOM_TO_WORK = 16 << 20
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.MatMult: "matmul"}
_OPERATORS |= {ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.Pow: "pow", ast.LShift: "lshift"}
_OPERATORS |= {ast.RShift: "rshift", ast.BitOr: "or_", ast.BitAnd: "and_", ast.BitXor: "xor"}
_REWRITTEN = {ast.BinOp, ast.AugAssign, ast.Call, ast.Compare}
_REWRITTEN |= {ast.Subscript, ast.Attribute, ast.Name}
# What can hold an expression. A pattern cannot hold a call, so it is left as it is.
_BRANCHES = {*ast.expr.__subclasses__(), *ast.stmt.__subclasses__()} - {ast.Name, ast.Constant}
_BRANCHES |= {ast.arguments, ast.keyword, ast.comprehension, ast.withitem}
_BRANCHES |= {ast.ExceptHandler, ast.match_case}
_PLATFORM_TYPES = {"int_", "intp", "long", "uint", "uintp", "ulong"}
_INDEXED_MAKERS = {"r_", "c_", "mgrid", "ogrid"}
_NEVER_NUMPY = {"len", "str", "int", "float", "range", "isinstance", "print"}  # for speed
_TAKE_A_FUNCTION = {"map", "starmap", "reduce", "partial", "vectorize"}

_reader = open(_CHANNEL, "rb", closefd=False)  # noqa: SIM115
_sources: dict[str, list[str]] = {}
_integers: "dict[str, Any]" = {}


class _AfterImport:
    """An import hook, which has integers.py take over as numpy and pandas are loaded."""

    def __init__(self, loader: "Any" = None) -> None:
        self._loader = loader

    def find_spec(self, name: str, *arguments: "Any") -> "Any":
        if name not in ("numpy", "pandas", "pandas.core.dtypes.common"):
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, (finder.find_spec(name, *arguments) for finder in others)))
        spec.loader = _AfterImport(spec.loader)
        return spec

    def create_module(self, _spec: object) -> None:
        return None

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if module.__name__ == "numpy":
            with open("/usr/share/integers.py", "rb") as file:
                exec(compile(file.read(), "<sandbox>", "exec"), _integers)  # noqa: S102
        _integers["adapt"](module, _OPERATORS.values())


def _hook(name: str, *arguments: "Any") -> "Any":
    function = ast.copy_location(ast.Name(f"__{name}__"), arguments[0])
    return ast.copy_location(ast.Call(function, [*arguments], []), arguments[0])


def _rewritten(node: "Any") -> "Any":
    """Sends what could make or use one of numpy's integers through integers.py."""
    kind, name = type(node), _name(node)
    if kind is ast.BinOp and type(node.op) in _OPERATORS:
        hooked = _hook(f"wide_{_OPERATORS[type(node.op)]}", node.left, node.right)
        return ast.copy_location(hooked, node)
    if kind is ast.AugAssign and type(node.op) in _OPERATORS:
        return _augmented(node)
    if kind is ast.Call:
        if node.args and _name(node.func) in _TAKE_A_FUNCTION:
            if type(node.args[0]) is not ast.Starred:
                node.args[0] = _hook("callee", node.args[0])
        elif getattr(node.func, "id", "") in ("exec", "eval") and len(node.args) == 1:
            mode = ast.copy_location(ast.Constant(node.func.id), node)
            if type(node.args[0]) is not ast.Starred:
                node.args[0] = _hook("compiled", node.args[0], mode)
        # pandas counts references, to warn of an `inplace` that changes only a copy.
        is_in_place = any(option.arg == "inplace" for option in node.keywords)
        if not is_in_place and getattr(node.func, "id", "") not in _NEVER_NUMPY:
            node.func = _hook("callee", node.func)
    elif kind is ast.Compare and _name(node.left) in ("dtype", "dtypes"):
        if type(node.ops[0]) not in (ast.Is, ast.IsNot) and type(node.left) is ast.Attribute:
            node.comparators[0] = _hook("wide_type", node.comparators[0])
    elif kind is ast.Subscript and _name(node.value) in _INDEXED_MAKERS:
        return _hook("wide", node) if type(node.ctx) is ast.Load else node
    elif name in _PLATFORM_TYPES and type(node.ctx) is ast.Load:
        return _hook("platform_type", node)
    return node


def _name(node: "Any") -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _parsed(code: "str | bytes", file: str, mode: str = "exec") -> "Any":
    tree: Any = compile(code, file, mode, ast.PyCF_ONLY_AST)
    nodes, places = [tree], []
    for node in nodes:  # with no recursion, as an expression can be deep
        fields = vars(node)
        for field in node._fields:
            value = fields[field]
            holder, keys = (value, range(len(value))) if type(value) is list else (fields, (field,))
            for key in keys:
                if (kind := type(child := holder[key])) in _BRANCHES:
                    nodes.append(child)
                if kind in _REWRITTEN and (kind is not ast.Name or child.id in _PLATFORM_TYPES):
                    places.append((holder, key))
    for holder, key in reversed(places):  # children first
        holder[key] = _rewritten(holder[key])
    return tree


def _augmented(node: "Any") -> "Any":
    """`total += mask` is `total = total + mask` when `total` is one of Python's integers."""
    target = node.target
    acts = ast.Call | ast.NamedExpr | ast.Attribute | ast.Await | ast.Yield | ast.YieldFrom
    if any(isinstance(part, acts) for part in ast.walk(target)):  # it cannot be evaluated twice
        return node
    read = type(target)(**dict(ast.iter_fields(target)) | {"ctx": ast.Load()})
    value = _hook(f"wide_{_OPERATORS[type(node.op)]}", ast.copy_location(read, target), node.value)
    kind, integer = (ast.Attribute(each, "__class__") for each in (read, ast.Constant(0)))
    test = ast.Compare(kind, [ast.Is()], [integer])
    choice = ast.If(test, [assignment := ast.Assign([target], value)], [node])
    for new in (choice, assignment, test, kind, integer, integer.value):
        ast.copy_location(new, node)
    return choice


def _compiled(code: "Any", mode: str, file: str = "<string>") -> "Any":
    if not isinstance(code, str | bytes):
        return code
    return compile(_parsed(code.lstrip() if mode == "eval" else code, file, mode), file, mode)


def _install_hooks() -> None:
    """Until numpy is imported, they change nothing."""
    hooks = vars(builtins)
    hooks |= {f"__wide_{name}__": getattr(operator, name) for name in _OPERATORS.values()}
    for name in ("callee", "wide", "wide_type", "platform_type"):
        hooks[f"__{name}__"] = lambda value: value
    hooks["__compiled__"] = _compiled
    sys.meta_path.insert(0, _AfterImport())
    # The libraries are in an archive, so this loads only the code's own modules.
    loader = sys.modules["_frozen_importlib_external"].SourceFileLoader
    loader.source_to_code = lambda _, code, path, *__, **___: _compiled(code, "exec", path)


def _exchange(line: bytes) -> "Any":
    os.write(_CHANNEL, line)
    return decode(_reader.readline())


def _tool(name: str) -> "Callable[..., object]":
    def call(*arguments: object, **options: object) -> object:
        failure, value = _exchange(bounded(encode(["call", name, arguments, options])))
        if failure:
            raise getattr(builtins, failure)(value)
        return value

    call.__name__ = call.__qualname__ = name
    return call


def _evaluate(code: str, scope: dict[str, object]) -> object:
    """Gives the value of the last statement, if that is an expression."""
    _sources[file := f"<run {len(_sources) + 1}>"] = code.split("\n")
    tree = _parsed(code, file)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, file, "exec"), scope)  # noqa: S102
    return last and eval(compile(ast.Expression(last.value), file, "eval"), scope)  # noqa: S307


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
        return bounded(encode(["done", _evaluate(code, scope), None], repr))
    except BaseException as error:
        if isinstance(error, MemoryError):
            bytes(_ROOM_TO_WORK)  # raises if the variables hold all the memory
        return encode(["done", None, _describe(error)])


def _serve() -> None:
    os.environ.update(HOME="/tmp", TMPDIR="/tmp", MPLBACKEND="Agg", PYTHONTZPATH="")  # noqa: S108
    os.chdir("/work")
    sys.path.append("/work")
    _install_hooks()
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

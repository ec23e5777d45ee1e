"""The main loop inside the sandbox. It is appended to values.py, and the two run as one program.

Nothing here is a security check, because the model's code can change all of it.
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
_FRAMES, _MESSAGE = 8, 4000  # the most frames and characters of an exception that are reported
_ROOM_TO_WORK = 16 << 20
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.MatMult: "matmul"}
_OPERATORS |= {ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.Pow: "pow", ast.LShift: "lshift"}
_OPERATORS |= {ast.RShift: "rshift", ast.BitOr: "or_", ast.BitAnd: "and_", ast.BitXor: "xor"}
_IN_PLACE = {kind: f"i{name.rstrip('_')}" for kind, name in _OPERATORS.items()}
_COMPARISONS = {ast.Eq: "eq", ast.NotEq: "ne", ast.In: "in", ast.NotIn: "not in"}
_REWRITTEN = {ast.BinOp, ast.AugAssign, ast.Call, ast.Compare}
_REWRITTEN |= {ast.Subscript, ast.Attribute, ast.Name}
# Node types that can contain an expression. A match pattern cannot contain a call, so patterns are
# not rewritten.
_BRANCHES = {*ast.expr.__subclasses__(), *ast.stmt.__subclasses__()} - {ast.Name, ast.Constant}
_BRANCHES |= {ast.arguments, ast.keyword, ast.comprehension, ast.withitem}
_BRANCHES |= {ast.ExceptHandler, ast.match_case}
_PLATFORM_TYPES = {"int_", "intp", "long", "uint", "uintp", "ulong"}
_INDEXED_MAKERS = {"r_", "c_", "mgrid", "ogrid"}
_NEVER_NUMPY = {"len", "str", "int", "float", "range", "isinstance", "print"}  # for speed
_TAKE_A_FUNCTION = {"map", "starmap", "reduce", "partial", "vectorize"}
_TAKE_CODE = {"exec", "eval", "compile"}

_reader = open(_CHANNEL, "rb", closefd=False)  # noqa: SIM115
_sources: dict[str, list[str]] = {}
_integers: "dict[str, Any]" = {}
_hooks: "dict[str, Any]" = {}
_rewritten_code: "dict[Any, Any]" = {}  # keyed by the original code object from `compile`


class _AfterImport:
    """An import hook that activates integers.py when numpy and pandas are loaded."""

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
            _install(_integers["hooks"](_OPERATORS.values(), _IN_PLACE.values()))
        else:
            _integers["adapt_pandas"](module)


def _hook(name: str, *arguments: "Any") -> "Any":
    function = ast.copy_location(ast.Name(f"__{name}__"), arguments[0])
    return ast.copy_location(ast.Call(function, [*arguments], []), arguments[0])


def _rewritten(node: "Any") -> "Any":
    """Rewrites an expression that could create or use a numpy integer to go through integers.py."""
    kind, name = type(node), _name(node)
    if kind is ast.BinOp and type(node.op) in _OPERATORS:
        hooked = _hook(f"wide_{_OPERATORS[type(node.op)]}", node.left, node.right)
        return ast.copy_location(hooked, node)
    if kind is ast.AugAssign and type(node.op) in _OPERATORS:
        return _augmented(node)
    if kind is ast.Call:
        _rewrite_call(node)
    elif kind is ast.Compare and getattr(node.left, "attr", "") in ("dtype", "dtypes"):
        if len(node.ops) == 1 and (how := _COMPARISONS.get(type(node.ops[0]))):
            named = ast.copy_location(ast.Constant(how), node)
            return _hook("compared", node.left, node.comparators[0], named)
    elif kind is ast.Subscript and _name(node.value) in _INDEXED_MAKERS:
        return _hook("wide", node) if type(node.ctx) is ast.Load else node
    elif name in _PLATFORM_TYPES and type(node.ctx) is ast.Load:
        return _hook("platform_type", node)
    return node


def _rewrite_call(node: "Any") -> None:
    function = node.func
    if node.args and _name(function) in _TAKE_A_FUNCTION and type(node.args[0]) is not ast.Starred:
        node.args[0] = _hook("callee", node.args[0])
    if getattr(function, "id", "") in _TAKE_CODE and node.args and not node.keywords:
        # Rewrite only the arguments, because these functions read their caller's variables.
        arguments = _hook("with_code_rewritten", function, *node.args)
        node.args = [ast.copy_location(ast.Starred(arguments), node)]
    # Leave `inplace` calls alone: pandas counts references to warn when one changes only a copy.
    is_in_place = any(option.arg == "inplace" for option in node.keywords)
    if not is_in_place and getattr(function, "id", "") not in _NEVER_NUMPY:
        node.func = _hook("callee", function)
        # In a chain of calls, report an error on its method's line.
        if type(function) is ast.Attribute:
            node.lineno, node.col_offset = function.end_lineno, 0


def _name(node: "Any") -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _parsed(code: "str | bytes", file: str, mode: str = "exec") -> "Any":
    tree: Any = compile(code, file, mode, ast.PyCF_ONLY_AST)
    nodes, places = [tree], []
    for node in nodes:  # not recursive, because an expression can be very deep
        fields = vars(node)
        for field in node._fields:
            # Leave annotations alone: code can read their text.
            if field in ("annotation", "returns"):
                continue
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
    """Rewrites `x += y` and the like, evaluating each part once and in the usual order."""
    target = node.target
    if type(node.op) in (ast.Add, ast.Sub) and getattr(node.value, "value", None) == 1:
        return node  # for speed: counting by ones will not reach 2**31
    if type(target) is not ast.Name:
        target.value = _hook("holder", target.value)
        return node
    read = ast.copy_location(ast.Name(target.id), target)
    assignment = ast.Assign([target], _hook(f"wide_{_IN_PLACE[type(node.op)]}", read, node.value))
    # Keep the original statement for strings, because only it appends without copying.
    kind, text = (ast.Attribute(each, "__class__") for each in (read, ast.Constant("")))
    choice = ast.If(test := ast.Compare(kind, [ast.Is()], [text]), [node], [assignment])
    for new in (choice, assignment, test, kind, text, text.value):
        ast.copy_location(new, node)
    return choice


def _compared(left: "Any", right: "Any", how: str) -> "Any":
    """`left` is some object's `dtype`, which need not be numpy's."""
    if _integers and _integers["holds_dtypes"](left):
        right = _integers["wide_type"](right)
    if how in ("eq", "ne"):
        return getattr(operator, how)(left, right)
    return (left in right) == (how == "in")


def _with_code_rewritten(function: "Any", code: "Any", *rest: "Any") -> "tuple[Any, ...]":
    """Rewrites the code passed to `exec`, `eval` or `compile`.

    Another function with such a name gets its arguments unchanged.
    """
    is_text = isinstance(code, str | bytes)
    # Keep the original too: the caller may inspect it.
    if function is compile and is_text and len(rest) == 2:
        _rewritten_code[compile(code, *rest)] = _compiled(code, *rest)
    if function is not exec and function is not eval:
        return code, *rest
    if any(hasattr(scope, "__missing__") for scope in rest):  # such a scope would hide the hooks
        return code, *rest
    if rest and isinstance(rest[0], dict):
        own = rest[0].get("__builtins__", builtins)
        if own is not builtins and own is not vars(builtins):
            rest[0]["__builtins__"] = {**getattr(own, "__dict__", own or {}), **_hooks}
    if is_text:
        code = _compiled(code.lstrip() if function is eval else code, "<string>", function.__name__)
    return _rewritten_code.get(code, code), *rest


def _compiled(code: "str | bytes", file: str, mode: str) -> "Any":
    return compile(_parsed(code, file, mode), file, mode)


def _install(hooks: "dict[str, Any]") -> None:
    _hooks.update({f"__{name}__": hook for name, hook in hooks.items()})
    vars(builtins).update(_hooks)


def _install_hooks() -> None:
    """The hooks do nothing until numpy is imported."""
    operators = *_OPERATORS.values(), *_IN_PLACE.values()
    _install({f"wide_{name}": getattr(operator, name) for name in operators})
    _install(dict.fromkeys(("callee", "wide", "holder", "platform_type"), lambda value: value))
    _install({hook.__name__[1:]: hook for hook in (_compared, _with_code_rewritten)})
    sys.meta_path.insert(0, _AfterImport())
    # The libraries are in an archive, so this loads only the code's own modules.
    loader = sys.modules["_frozen_importlib_external"].SourceFileLoader
    loader.source_to_code = lambda _, code, path, *__, **___: _compiled(code, path, "exec")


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
    """Runs the code, and returns the value of the last statement if that is an expression."""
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

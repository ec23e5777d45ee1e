"""Makes integers in numpy and pandas behave inside the sandbox as they do on a 64-bit machine.

The guest loads this file when it imports numpy. In WebAssembly, C's `long` has 32 bits, and it is
numpy's default integer. So there is one rule: a `long` becomes an int64 when it enters or leaves an
operator or a library call. When the code asks for an int32, it gets a C `int`. numpy distinguishes
that from a `long`, so it is not widened. guest.py sends calls and operators here.

Patching numpy itself would not work, because the libraries' native code needs 32-bit indexes.
"""

import operator
import sys
from types import ModuleType, NoneType

import numpy as np

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

_LIBRARIES = {"numpy", "pandas", "scipy", "sklearn"}
_NO_LIBRARIES = {"builtins", "__main__", "math", "_operator"}  # most calls need no other check
_PLAIN = {int, float, str, bool, list, tuple, bytes, set, dict}
_NUMPY = np.ndarray, np.generic
_SEQUENCES = list, tuple, range
_WIDE = {"l": np.int64, "L": np.uint64}
_ALL_WIDE = _WIDE | {"i": np.int64, "I": np.uint64}  # some ufuncs turn a `long` into an `int`
_EXACT = {"l": np.intc, "L": np.uintc}
_DEFAULTS = {"int", "int_", "intp", "long", "l", "uint", "uintp", "ulong", "L"}
_TAKE_A_TYPE = {"astype", "to_numpy", "dtype", "view", "array", "asarray", "asanyarray", "fromiter"}
_MAKERS = {"zeros", "ones", "empty", "full", "frombuffer"}
_READ_THE_CALLERS_VARIABLES = {"eval", "query"}
# numpy computes these in its default integer, even if the input's type is narrower.
_TOTALS = {"sum", "prod", "cumsum", "cumprod", "trace", "cumulative_sum", "cumulative_prod"}
_TOTALS |= {"nansum", "nanprod", "nancumsum", "nancumprod"}
_FOLDS = {"reduce", "accumulate", "reduceat"}  # likewise, as methods of np.add and np.multiply
_ARRAY_FUNCTIONS = np.ufunc, type(np.sum)
_TOO_NARROW = "this array has 32 bits, and the result does not fit: first do x = x.astype('int64')"

_held = object.__getattribute__
_widened: "dict[int, Any]" = {}  # by the id of `sum`, or of one of `operator`'s functions


def _wide(value: "Any", kinds: "dict[str, Any]" = _WIDE) -> "Any":
    if isinstance(value, _NUMPY) and (kind := kinds.get(value.dtype.char)):
        return value.astype(kind)
    return value


def wide(value: "Any") -> "Any":
    return _result(value, _WIDE)


def wide_type(kind: "Any") -> "Any":
    """The dtype that a 64-bit machine would use, for one dtype or a container of them."""
    if kind is int:
        return np.int64
    if type(kind) is list:  # of types, or of fields
        return [(k[0], *map(wide_type, k[1:])) if type(k) is tuple else wide_type(k) for k in kind]
    if type(kind) is tuple:
        return tuple(map(wide_type, kind))
    if type(kind) is dict:
        return {name: k if name == "names" else wide_type(k) for name, k in kind.items()}
    if isinstance(kind, str) and kind in _DEFAULTS:
        return _WIDE[np.dtype(kind).char]
    return kind


def holds_dtypes(value: "Any") -> bool:
    """Whether the value is a dtype, or a Series of dtypes."""
    if str(type(value).__module__).startswith("pandas") and hasattr(value, "iloc"):
        return any(isinstance(each, np.dtype) for each in value)
    return isinstance(value, np.dtype)


def platform_type(value: "Any") -> "Any":
    """Widens np.intp and similar types, which here are aliases of np.int32 and np.uint32."""
    return np.int64 if value is np.int32 else np.uint64 if value is np.uint32 else value


def callee(function: "Any") -> "Any":
    if (module := getattr(function, "__module__", None)) in _NO_LIBRARIES:
        return _widened.get(id(function), function)
    if type(owner := getattr(function, "__self__", None)) in _PLAIN:
        return function
    module = module or type(function if owner is None else owner).__module__
    if str(module).partition(".")[0] not in _LIBRARIES:
        return function
    name = getattr(function, "__name__", "")
    if not callable(function) or name in _READ_THE_CALLERS_VARIABLES:
        return function
    return lambda *arguments, **options: _call(function, module, name, [*arguments], options)


def _sum(*arguments: "Any", **options: "Any") -> "Any":
    return _wide(sum(*arguments, **options))


def _call(function: "Any", module: str, name: str, given: "list[Any]", options: "Any") -> "Any":
    is_numpy, owner = module.startswith("numpy"), getattr(function, "__self__", None)
    if is_numpy:
        function = _exact(function)
        if "a" in options and not given:  # most numpy functions name their input `a`
            given = [options.pop("a")]
        given = [np.int64 if each is int else _exact(each, name in _MAKERS) for each in given]
        if name == "randint" and len(given) < 4:
            options.setdefault("dtype", int)
    place = 0 if name == "dtype" or type(owner) not in (ModuleType, NoneType) else 1
    if "dtype" in options:
        options["dtype"] = _dtype(options["dtype"], is_numpy)
    elif name in _TAKE_A_TYPE and len(given) > place:
        given[place] = _dtype(given[place], is_numpy)
    elif name in _TOTALS and isinstance(owner, _NUMPY):
        function = getattr(_for_total(owner), name)
    elif is_numpy and given and (name in _TOTALS or _folds(owner, name)):
        given[0] = _for_total(_array(given[0], _SEQUENCES))

    # Convert lists only for functions that compute. Other functions store a list, shuffle it in
    # place, or check its numbers against a dtype.
    computes = module.startswith(("numpy", "scipy")) and not module.startswith("numpy.random")
    if computes and name not in _TAKE_A_TYPE and name not in np.sctypeDict:
        result = _compute(function, given, options)
    else:
        result = function(*given, **options)
    keeps_int = any(map(_has_c_int, (function, owner, *given, *options.values())))
    return _result(result, _WIDE if keeps_int else _ALL_WIDE)


def _compute(function: "Any", given: "list[Any]", options: "Any") -> "Any":
    inputs = _inputs(function, given)
    try:
        return function(*inputs, **options)
    except TypeError as error:
        if "to dtype('int32')" in str(error):  # counts and indexes must have 32 bits
            return function(*map(_fitted, given), **{k: _fitted(v) for k, v in options.items()})
        if "only integer scalar arrays" in str(error):  # a tuple of axes must stay a tuple
            return function(*given, **options)
        raise


def _dtype(kind: "Any", is_numpy: bool) -> "Any":
    return _exact(wide_type(kind), by_name=True) if is_numpy else wide_type(kind)


def _folds(owner: object, name: str) -> bool:
    return (owner is np.add or owner is np.multiply) and name in _FOLDS


def _has_c_int(value: "Any") -> bool:
    if type(value) in (list, tuple) and value:  # a sequence of arrays, as for `concatenate`
        value = value[0]
    kind = value.dtype if isinstance(value, _NUMPY) else value
    return kind is np.intc or kind is np.uintc or (isinstance(kind, np.dtype) and kind.char in "iI")


def _exact(kind: "Any", by_name: bool = False) -> "Any":
    names = ("int32", "i4", "<i4", "uint32", "u4", "<u4")
    if kind is np.int32 or kind is np.uint32 or (by_name and type(kind) is str and kind in names):
        return _EXACT[np.dtype(kind).char]
    return kind


def _array(value: "Any", containers: "Any") -> "Any":
    """Converts a container of Python integers to the array that a 64-bit numpy would make."""
    first = value
    while isinstance(first, containers) and len(first):
        first, containers = first[0], _SEQUENCES
    if first is value or not isinstance(first, int | np.bool_):
        return value
    try:
        array = np.asarray(value)
    except ValueError:  # it is ragged
        return value
    return _wide(array) if array.dtype.kind in "biu" else value


def _inputs(function: "Any", given: "list[Any]") -> "list[Any]":
    if not isinstance(function, _ARRAY_FUNCTIONS) and getattr(function, "__name__", "") != "outer":
        return [_array(each, list | range) for each in given]
    count = getattr(function, "nin", 2)  # later tuples are shapes and axes
    inputs = [
        _array(each, _SEQUENCES if place < count else list | range)
        for place, each in enumerate(given)
    ]
    if isinstance(function, np.ufunc):
        inputs[:count] = map(_wide_operand, inputs[:count])
    return _with_typed_integers(inputs)


def _with_typed_integers(values: "list[Any]") -> "list[Any]":
    """Python integers take the type of the arrays among the values.

    If there are none, use int64.
    """
    if any(getattr(getattr(each, "dtype", None), "kind", "b") != "b" for each in values):
        return values
    return [np.int64(n) if type(n) is int and abs(n) < 1 << 63 else n for n in values]


def _wide_operand(value: "Any") -> "Any":
    """Widens an array, a Series or an Index."""
    kind = _WIDE.get(getattr(getattr(value, "dtype", None), "char", ""))
    return value.astype(kind) if kind else value


def _for_total(value: "Any") -> "Any":
    if isinstance(value, _NUMPY) and value.dtype.kind in "biu":
        return value.astype(np.uint64 if value.dtype.kind == "u" else np.int64, copy=False)
    return value


def _fitted(value: "Any") -> "Any":
    is_wide = getattr(value, "dtype", None) == np.int64
    return np.asarray(value).astype(np.int32, casting="same_value") if is_wide else value


def _result(value: "Any", kinds: "dict[str, Any]") -> "Any":
    if type(value) in (tuple, list):
        if any(isinstance(each, _NUMPY) for each in value[:32]):
            return type(value)(_wide(each, kinds) for each in value)
    elif isinstance(value, tuple) and type(value).__module__.startswith("numpy"):  # a named tuple
        return type(value)(*(_wide(each, kinds) for each in value))
    return _wide(value, kinds)


def _operands(left: "Any", right: "Any") -> "list[Any]":
    if not isinstance(left, _NUMPY) and not isinstance(right, _NUMPY):
        return [left, right]
    # Multiplying a list by a numpy scalar repeats the list, so it must stay a list.
    lists = _SEQUENCES if np.ndarray in (type(left), type(right)) else ()
    return _with_typed_integers([_wide(_array(left, lists)), _wide(_array(right, lists))])


def _operator(operate: "Callable[[Any, Any], Any]") -> "Callable[[Any, Any], Any]":
    def widened(left: "Any", right: "Any") -> "Any":
        if type(left) in _PLAIN and type(right) in _PLAIN:
            return operate(left, right)
        return operate(*_operands(left, right))

    return widened


def _in_place(operate: "Callable[[Any, Any], Any]") -> "Callable[[Any, Any], Any]":
    def widened(left: "Any", right: "Any") -> "Any":
        if (type(left) in _PLAIN and type(right) in _PLAIN) or not _can_wrap(left):
            return operate(left, right)
        if not isinstance(left, np.ndarray):
            return operate(*_operands(left, right))
        # Other variables may refer to this array, so it cannot be replaced with a wider one.
        result = operate(_wide(left), right)
        if (result != result.astype(left.dtype)).any():
            raise OverflowError(_TOO_NARROW)
        left[...] = result
        return left

    return widened


def _can_wrap(value: "Any") -> bool:
    """Whether the value is a `long`, or a number that an operator could turn into one."""
    if isinstance(value, np.ndarray):
        return value.dtype.char in _WIDE
    return isinstance(value, int | np.generic)


def holder(held: "Any") -> "Any":
    """Wraps the object in `held[key] += ...` and `held.name += ...`. pandas objects are not
    wrapped, because pandas counts references to them.
    """
    return held if str(type(held).__module__).startswith("pandas") else _Holder(held)


class _Holder:
    def __init__(self, held: "Any") -> None:
        object.__setattr__(self, "held", held)

    def __getitem__(self, key: "Any") -> "Any":
        return _Target(_held(self, "held")[key])

    def __setitem__(self, key: "Any", value: "Any") -> None:
        _held(self, "held")[key] = value

    def __getattribute__(self, name: str) -> "Any":
        return _Target(getattr(_held(self, "held"), name))

    def __setattr__(self, name: str, value: "Any") -> None:
        setattr(_held(self, "held"), name, value)


class _Target:
    """The target of an augmented assignment. `hooks` adds the in-place operators to this class."""

    def __init__(self, value: "Any") -> None:
        self.value = value


def _patch_pandas() -> None:
    """Patches the internal functions through which all of pandas' arithmetic and totals pass."""

    def patch(module: str, name: str, change: "Callable[..., Any]") -> None:
        holder = sys.modules[f"pandas.core.{module}"]
        inner = getattr(holder, name)

        def outer(*arguments: "Any", **options: "Any") -> "Any":
            return inner(*change(*arguments), **options)

        setattr(holder, name, outer)

    def total(values: "Any", *rest: "Any") -> "Any":
        return _for_total(values), *rest

    def running(values: "Any", function: "Any", *rest: "Any") -> "Any":
        return (
            _for_total(values) if function in (np.cumsum, np.cumprod) else values,
            function,
            *rest,
        )

    def arithmetic(operate: "Any", left: "Any", right: "Any", *rest: "Any") -> "Any":
        return operate, *_operands(left, right), *rest

    patch("computation.expressions", "evaluate", arithmetic)
    patch("nanops", "na_accum_func", running)
    patch("nanops", "nanprod", total)
    patch("array_algos.masked_reductions", "sum", total)
    patch("array_algos.masked_reductions", "prod", total)


def hooks(operators: "Iterable[str]", in_place: "Iterable[str]") -> "dict[str, Any]":
    """The functions that rewritten code calls, by name."""
    found = {name: _operator(getattr(operator, name)) for name in operators}
    for name in in_place:
        found[name] = operate = _in_place(getattr(operator, name))
        setattr(_Target, f"__{name}__", lambda self, right, by=operate: by(self.value, right))
    _widened.update({id(getattr(operator, name)): hook for name, hook in found.items()})
    _widened[id(sum)] = _sum
    others = {hook.__name__: hook for hook in (callee, wide, holder, platform_type)}
    return {f"wide_{name}": hook for name, hook in found.items()} | others


def adapt_pandas(module: "Any") -> None:
    """Called after `pandas.core.dtypes.common` is loaded, and again after `pandas` is."""
    if module.__name__ == "pandas":
        _patch_pandas()
    else:  # patch it before the rest of pandas imports the function by name
        inner = module.pandas_dtype
        module.pandas_dtype = lambda dtype: inner(wide_type(dtype))

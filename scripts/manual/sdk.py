"""The SDK's public classes and functions, from their signatures and docstrings."""

import ast
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import cast, is_typeddict

import strongroom
from scripts.manual.markdown import attribute_docs, joined, paragraphs, prose, source_of, table

_WIDTH = 100


def reference() -> str:
    """The async classes mirror these, and the page itself describes the errors."""
    names = [it for it in strongroom.__all__ if not it.startswith("Async")]
    kinds = [getattr(strongroom, it) for it in names if it not in ("Code", "StrongroomError")]
    kinds.sort(key=lambda kind: kind is not strongroom.Client)
    sections = (_class(kind) if isinstance(kind, type) else _function(kind) for kind in kinds)
    return joined(block for section in sections for block in section)


def _function(function: Callable[..., object]) -> Iterator[str]:
    yield f"## {function.__name__}"
    source = cast(ast.FunctionDef, ast.parse(inspect.getsource(function)).body[0])
    yield _signature(function.__name__, source)
    yield from paragraphs(function.__doc__ or "")


def _class(kind: type) -> Iterator[str]:
    yield f"## {kind.__name__}"
    yield from paragraphs(kind.__doc__ or "")
    methods = [it for it in source_of(kind).body if isinstance(it, ast.FunctionDef)]
    if is_typeddict(kind):
        yield table(("Keyword", "Type"), (row[:2] for row in _attributes(kind)))
        return
    if dataclasses.is_dataclass(kind):
        yield table(("Attribute", "Type", "Meaning"), _attributes(kind))
        return
    for method in methods:
        if method.name == "__init__" and kind is strongroom.Client:
            yield _signature(kind.__name__, method)
        elif not method.name.startswith("_"):
            yield f"### {kind.__name__}.{method.name}"
            yield _signature(method.name, method)
            yield from paragraphs(ast.get_docstring(method) or "")


def _attributes(kind: type) -> Iterator[tuple[str, str, str]]:
    for each in [kind] if is_typeddict(kind) else reversed(kind.__mro__[:-1]):
        docs = attribute_docs(each)
        for node in source_of(each).body:
            match node:
                case ast.AnnAssign(ast.Name(name), annotation) if not name.startswith("_"):
                    yield f"`{name}`", f"`{ast.unparse(annotation)}`", docs.get(name, "")
                case ast.FunctionDef(name) if name.startswith("_"):
                    pass
                case ast.FunctionDef(name, decorator_list=[_], returns=ast.expr() as returns):
                    meaning = prose(ast.get_docstring(node) or "")
                    yield f"`{name}`", f"`{ast.unparse(returns)}`", meaning


def _signature(name: str, method: ast.FunctionDef) -> str:
    def written(argument: ast.arg, default: ast.expr | None) -> str:
        return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")

    given = method.args
    plain = [argument for argument in given.args if argument.arg != "self"]
    defaults = [*[None] * (len(plain) - len(given.defaults)), *given.defaults]
    arguments = [*map(written, plain, defaults)]
    if given.kwonlyargs:
        arguments += ["*", *map(written, given.kwonlyargs, given.kw_defaults)]
    if given.kwarg:
        arguments.append(f"**{ast.unparse(given.kwarg)}")
    returns = ast.unparse(method.returns).strip("'") if method.returns else "None"
    end = ")" if returns == "None" else f") -> {returns}"
    text = f"{name}({', '.join(arguments)}{end}"
    if len(text) > _WIDTH:
        text = "\n".join([f"{name}(", *(f"    {it}," for it in arguments), end])
    return f"```text\n{text}\n```"

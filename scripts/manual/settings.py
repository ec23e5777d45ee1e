"""broker.toml, from the pydantic models and the string under each field."""

import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, RootModel
from pydantic.fields import FieldInfo

from scripts.manual.markdown import attribute_docs, codes, joined, paragraphs, size, table
from strongroom_host.broker.settings.broker import Settings

_KINDS = {str: "text", bool: "true or false", int: "whole number", float: "number"}
_BOUNDS = {"gt": "over {}", "ge": "from {}", "le": "up to {}"}


def reference() -> str:
    return joined(_tables(Settings, "", "At the top"))


def _tables(model: type[BaseModel], path: str, heading: str) -> Iterator[str]:
    if issubclass(model, RootModel):
        [entry] = _models(model.model_fields["root"].annotation)
        yield from _tables(entry, f"{path}.NAME", f"`[{path}.NAME]`")
        return
    docs, fields = attribute_docs(model), model.model_fields
    plain = {name: it for name, it in fields.items() if not _models(it.annotation)}
    if missing := plain.keys() - docs.keys():
        raise LookupError(f"{model.__name__} needs a string under {', '.join(sorted(missing))}")
    yield f"### {heading}"
    yield from paragraphs(model.__doc__ or "")
    yield table(
        ("Setting", "Takes", "Default", "Meaning"),
        ((f"`{n}`", _takes(n, it), _default(n, it), docs[n]) for n, it in plain.items()),
    )
    for name, field in fields.items():
        below = f"{path}.{name}".lstrip(".")
        header = f"[[{below}]]" if get_origin(field.annotation) is list else f"[{below}]"
        for each in _models(field.annotation):
            yield from _tables(each, below, f"`{header}`")


def _models(kind: Any) -> list[type[BaseModel]]:
    kinds = kind, *get_args(kind)
    return [it for it in kinds if isinstance(it, type) and issubclass(it, BaseModel)]


def _takes(name: str, field: FieldInfo) -> str:
    bounds = [
        words.format(_number(name, getattr(it, bound)))
        for bound, words in _BOUNDS.items()
        for it in field.metadata
        if hasattr(it, bound)
    ]
    return ", ".join([_kind(field.annotation), *bounds])


def _kind(kind: Any) -> str:
    if type(None) in get_args(kind):
        return _kind(get_args(kind)[0])
    if get_origin(kind) is Literal:
        return codes(get_args(kind))
    if get_origin(kind) is list:
        return f"list of {_kind(get_args(kind)[0])}"
    if get_origin(kind) is dict:
        return f"table, each entry {_kind(get_args(kind)[1])}"
    return _KINDS[getattr(kind, "__origin__", kind)]


def _number(name: str, value: float) -> str:
    if name.endswith("_bytes") and value:
        return size(int(value))
    return f"{value:,}".removesuffix(".0")


def _default(name: str, field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if type(field.default) in (int, float):
        return _number(name, field.default)
    return "none" if field.default in ("", [], {}, None) else f"`{json.dumps(field.default)}`"

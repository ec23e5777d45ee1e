"""TOML that people write, read into a model or refused in one sentence."""

import difflib
import ipaddress
import re
import tomllib
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Self, TypeVar, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError, model_serializer

from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_proto.text import decode

_Model = TypeVar("_Model", bound=BaseModel)


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    @model_serializer(mode="wrap")
    def _without_nulls(self, usual: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        """TOML has none."""
        return {name: value for name, value in usual(self).items() if value is not None}


def _absolute(path: str) -> str:
    if path and not (path.startswith("/") and path.isprintable()):
        raise ValueError("expected an absolute path")
    return path


File = Annotated[str, AfterValidator(_absolute)]


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def secure_url(url: str) -> str:
    parts = urlsplit(url)
    if not re.fullmatch(r"https?://[\w.:\[\]-]+/?", url, re.ASCII) or parts.port == 0:
        raise ValueError("expected an address like https://example.com:8200")
    if parts.scheme == "http" and not is_loopback(parts.hostname or ""):
        raise ValueError("expected https, because credentials are sent over this connection")
    return url.removesuffix("/")


def read_toml(data: bytes, name: str) -> dict[str, Any]:
    try:
        return tomllib.loads(decode(data, name))
    except (ValueError, RecursionError) as error:
        message = f"{name} is not valid TOML: {error}."
        raise StrongroomError(Code.INVALID_ARGUMENT, message) from None


def validate(model: type[_Model], table: object, where: str) -> _Model:
    try:
        return model.model_validate(table)
    except ValidationError as failure:
        # A misspelt key also makes a required one missing, and is the better thing to report.
        error = min(failure.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    key = quoted(".".join(map(str, error["loc"])))
    *above, name = error["loc"] or ("",)
    hint, known = "", _table_at(model, above).model_fields
    if error["type"] == "extra_forbidden":
        message = f"{where} has no setting {key}."
        close = difflib.get_close_matches(str(name), known, 1)
        hint = f"Did you mean '{close[0]}'?" if close else f"Its settings are {', '.join(known)}."
    elif error["type"] == "missing":
        message = f"{where} needs {key}."
        example = name in known and known[str(name)].examples
        hint = f'Add it, like {name} = "{example[0]}".' if example else ""
    else:
        problem = error["msg"].removeprefix("Value error, ").rstrip(".")
        subject = f"In {where}, {key}" if name != "" else where
        message = f"{subject} is wrong: {problem[0].lower()}{problem[1:]}."
    raise StrongroomError(Code.INVALID_ARGUMENT, message, hint)


def _table_at(model: type[BaseModel], path: Iterable[str | int]) -> type[BaseModel]:
    """Steps that are no field, such as the place in a list, are passed over."""
    for step in path:
        # A RootModel's keys are people's own, and each leads to the same kind of table.
        name = "root" if "root" in model.model_fields else str(step)
        if field := model.model_fields.get(name):
            for kind in (field.annotation, *get_args(field.annotation)):
                if isinstance(kind, type) and issubclass(kind, BaseModel):
                    model = kind
    return model

"""Turning what an agent returns into bytes."""

import json
import math
from collections.abc import Mapping
from typing import Any

from strongroom_wire.channel import MAX_RESULT
from strongroom_wire.text import utf8_json


class ResultError(Exception):
    pass


def encode(value: object, what: str = "the result", most: int = MAX_RESULT) -> tuple[str, bytes]:
    """Returns the run's status, which is the result's format, and the encoded result."""
    if isinstance(value, bytes | bytearray | memoryview):
        status, result = "bytes", bytes(value)
    else:
        try:
            status, result = "json", utf8_json(plain(value), (",", ":"))
        except (TypeError, ValueError, RecursionError) as error:
            raise ResultError(f"{what} is not JSON: {error}") from None
    if len(result) > most:
        raise ResultError(f"{what} has {len(result)} bytes, and the limit is {most}")
    return status, result


def plain(value: Any) -> Any:
    """Converts a value for JSON.

    Types are recognised by name or method, to avoid importing them.
    """
    if isinstance(value, float):
        return None if math.isnan(value) else value  # NaN is how tables say "missing"
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        mapped = {plain(key): plain(item) for key, item in value.items()}
        if len({key if isinstance(key, str) else json.dumps(key) for key in mapped}) < len(value):
            raise ValueError("two keys would become the same text")
        return mapped
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if type(value).__name__ in ("NaTType", "NAType"):
        return None
    if type(value).__name__ in ("Decimal", "UUID"):
        return str(value)  # a float would round an amount
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if type(value).__name__ == "Series" and _has_labels(value):
        raise TypeError("a Series would lose its labels. Use its to_dict() or tolist()")
    if hasattr(value, "tolist"):
        dtype = str(getattr(value, "dtype", ""))
        if dtype.startswith("timedelta64") and type(value).__module__ == "numpy":
            raise TypeError("a timedelta64 would lose its unit. Convert it to seconds")
        if dtype.startswith("datetime64") and "ns" in dtype:
            value = value.astype("datetime64[us]")
        return plain(value.tolist())
    raise TypeError(f"it holds a {type(value).__name__}")


def _has_labels(series: Any) -> bool:
    """As the result of a group-by has. A column of a table has only row numbers."""
    index = getattr(series, "index", None)
    return index is not None and (index.name is not None or index.dtype.kind not in "iu")

"""Messages between an agent and its sandbox: JSON, extended with bytes. Both sides run this file.

Bytes are written as {"$": BASE64}. Any other key that starts with $ is escaped with a second $.
"""

import binascii
import json
from itertools import accumulate

TYPE_CHECKING = False  # the guest would take longer to import `typing` than to start
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

MAX_MESSAGE = 4 << 20
MAX_DEPTH = 100
MAX_VALUES = 200_000  # from the guest: two bytes of JSON can take a hundred in the agent's memory
_MAX_DIGITS = 4300  # Python's own limit, which the other side may not have raised
_TOO_LARGE = 10**_MAX_DIGITS
_NO_MARKS = bytes(set(range(256)) - set(b"[{]},:"))


def refuse(value: object) -> str:
    raise TypeError(
        f"a {type(value).__name__} cannot be passed into or out of the sandbox, only plain data"
    )


def encode(message: object, otherwise: "Callable[[object], str]" = refuse) -> bytes:
    """Encodes a message as one line. `otherwise` turns a value that is not plain data into text."""
    plain = _plain(message, otherwise, MAX_DEPTH)
    text = json.dumps(plain, ensure_ascii=False, separators=(",", ":"))
    if len(line := f"{text}\n".encode(errors="replace")) > MAX_MESSAGE:
        raise ValueError(
            f"over {MAX_MESSAGE >> 20} MiB cannot be passed into or out of the sandbox at once: "
            "use a file"
        )
    return line


def bounded(line: bytes) -> bytes:
    """Refuses, before parsing, a line that would take too much of the agent's memory or stack."""
    unescaped = line.replace(b"\\\\", b"").replace(b'\\"', b"")
    pieces = unescaped.split(b'"', 2 * MAX_VALUES)
    marks = b"".join(pieces[::2]).translate(None, _NO_MARKS)
    brackets = marks.translate(None, b",:")
    if len(pieces) > 2 * MAX_VALUES or len(marks) - len(brackets) // 2 > MAX_VALUES:
        raise ValueError(f"over {MAX_VALUES:,} values cannot leave the sandbox at once: use a file")
    if max(accumulate(1 if mark in b"[{" else -1 for mark in brackets), default=0) > MAX_DEPTH:
        raise ValueError(
            f"data nested over {MAX_DEPTH} levels deep cannot be passed into or out of the sandbox"
        )
    return line


def decode(line: bytes) -> "Any":
    return json.loads(line.decode(), object_hook=_restore)


def _plain(value: "Any", otherwise: "Callable[[object], str]", room: int) -> object:
    if not room:
        raise ValueError(
            f"data nested over {MAX_DEPTH} levels deep cannot be passed into or out of the sandbox"
        )
    if isinstance(value, int) and abs(value) >= _TOO_LARGE:
        raise ValueError(
            f"an int of over {_MAX_DIGITS} digits cannot be passed into or out of the sandbox"
        )
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes | bytearray):
        return {"$": binascii.b2a_base64(value, newline=False).decode()}
    if isinstance(value, list | tuple):
        return [_plain(item, otherwise, room - 1) for item in value]
    if isinstance(value, dict):
        keys = (_plain(key, otherwise, room - 1) for key in value)
        texts = (key if isinstance(key, str) else json.dumps(key) for key in keys)
        escaped = ["$" * text.startswith("$") + text for text in texts]
        if len(set(escaped)) < len(escaped):
            raise ValueError("two keys would become the same text")
        items = (_plain(item, otherwise, room - 1) for item in value.values())
        return dict(zip(escaped, items, strict=True))
    kind = type(value)
    if kind.__name__ in ("NaTType", "NAType"):
        return None
    if kind.__name__ in ("Decimal", "UUID"):
        return str(value)
    if hasattr(kind, "isoformat"):
        return value.isoformat()
    # numpy only: as a list, a pandas Series would lose its index. Times become text, because
    # `tolist` turns nanosecond times into numbers.
    if kind.__module__.startswith("numpy") and hasattr(kind, "tolist"):
        if value.dtype.kind in "mM":
            return _plain(_without_nat(value.astype(str).tolist()), otherwise, room)
        if type(listed := value.tolist()) is not kind:
            return _plain(listed, otherwise, room)
    return otherwise(value)


def _without_nat(times: object) -> object:
    if isinstance(times, list):
        return [*map(_without_nat, times)]
    return None if times == "NaT" else times


def _restore(found: "dict[str, Any]") -> object:
    if "$" in found:
        return binascii.a2b_base64(found["$"])
    return {key.removeprefix("$"): value for key, value in found.items()}

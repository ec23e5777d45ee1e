"""Answers go to stdout and notices to stderr, and nobody's text can steer the terminal."""

import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TextIO

from strongroom._workspace import SIMULATED as SIMULATED

if TYPE_CHECKING:
    from google.protobuf.message import Message

    from strongroom_proto.errors import StrongroomError

as_json = False  # whether this command was given --json

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def say(text: str) -> None:
    write(f"{text}\n", sys.stdout)


def notice(text: str) -> None:
    write(f"{text}\n", sys.stderr)


def notices(lines: Iterable[str]) -> None:
    for line in lines:
        notice(line)


def document(fields: object) -> None:
    say(json.dumps(fields, indent=2))


def answer(fields: object, text: str, *, in_one_line: bool = False) -> None:
    if as_json and in_one_line:
        say(json.dumps(fields))
    elif as_json:
        document(fields)
    else:
        say(text)


def show(fields: Mapping[str, Any]) -> None:
    answer(fields, details(fields))


def marked(text: str, simulated: bool) -> str:
    return f"{text} {SIMULATED}" if simulated else text


def error(failure: "StrongroomError", in_json: bool) -> None:
    if in_json:
        fields = {"code": failure.code.name, "message": failure.message, "hint": failure.hint}
        more = failure.details | ({"run_id": failure.run_id} if failure.run_id else {})
        say(json.dumps({"error": fields | more}))
    else:
        notice(f"Error: {failure.message}\nHint: {failure.hint}")


def listing(key: str, rows: Sequence[Mapping[str, Any]], columns: Sequence[str]) -> None:
    if as_json or rows:
        answer({key: rows}, table(rows, columns))
    else:
        notice(f"There are no {key}.")


def counted(number: int, thing: str) -> str:
    return f"{number} {thing}{'s' * (number != 1)}"


def table(rows: Iterable[Mapping[str, Any]], columns: Sequence[str]) -> str:
    lines = [[column.replace("_", " ").upper() for column in columns]]
    lines += [[_cell(row, column) for column in columns] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def details(fields: Mapping[str, Any]) -> str:
    shown = {name.replace("_", " "): _text(value) for name, value in fields.items() if _text(value)}
    width = max(map(len, shown))
    return "\n".join(f"{name:{width}}  {value}" for name, value in shown.items())


def plain(message: "Message") -> dict[str, Any]:
    """Unlike protobuf's own JSON, this keeps numbers as numbers and gives enums short names."""

    def convert(field: Any, value: Any) -> Any:
        if field.enum_type:
            prefix = field.enum_type.values[0].name.removesuffix("UNSPECIFIED")
            known = field.enum_type.values_by_number.get(value)
            return known.name.removeprefix(prefix).lower() if known else value
        if hasattr(value, "ToJsonString"):
            return value.ToDatetime().isoformat(timespec="seconds") + "Z"
        return plain(value) if field.message_type else value

    fields: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if isinstance(value, Mapping):
            fields[field.name] = dict(sorted(value.items()))
        elif field.is_repeated:
            fields[field.name] = [convert(field, item) for item in value]
        else:
            absent = field.has_presence and not message.HasField(field.name)
            fields[field.name] = None if absent else convert(field, value)
    return fields


def _cell(row: Mapping[str, Any], column: str) -> str:
    text = _text(row[column]) or "-"
    return text[:16] if column in ("mrenclave", "digest") else text


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(_text, value))
    if isinstance(value, Mapping):
        return json.dumps(value, ensure_ascii=False) if value else ""
    return "" if value is None else str(value)


def write(text: str, stream: TextIO) -> None:
    shown = _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))
    encoding = stream.encoding or "utf-8"
    print(
        shown.encode(encoding, "backslashreplace").decode(encoding), end="", file=stream, flush=True
    )

"""Messages to bytes and back. No error repeats what was sent, since any of it may be a secret."""

import json
import re
import zlib
from typing import Any

from google.protobuf import json_format
from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import MAX_REQUEST, check_at_most

MAX_BODY = MAX_REQUEST * 3 // 2  # which leaves room for base64

_BASE64 = re.compile(r"[A-Za-z0-9+/_\r\n-]*={0,2}[\r\n]*")
_EXPECTED = {
    FieldDescriptor.TYPE_STRING: "a string",
    FieldDescriptor.TYPE_BYTES: "a string of base64",
    FieldDescriptor.TYPE_BOOL: "true or false",
    FieldDescriptor.TYPE_DOUBLE: "a number",
    FieldDescriptor.TYPE_FLOAT: "a number",
}
_SEE = "See docs/reference/openapi.json for each field's form."


def encode(message: Message, is_json: bool) -> bytes:
    return as_json(json_format.MessageToDict(message)) if is_json else message.SerializeToString()


def as_json(document: object) -> bytes:
    return json.dumps(document, ensure_ascii=False, separators=(",", ":")).encode()


def decode(data: bytes, kind: Descriptor, is_json: bool, is_gzip: bool = False) -> Message:
    message = GetMessageClass(kind)()
    data = _unzip(data) if is_gzip and data else data
    try:
        if is_json:
            _fill(message, json.loads(data, object_pairs_hook=_without_repeats), kind.name)
        else:
            message.ParseFromString(data)
    except json.JSONDecodeError as error:
        problem = f"The request is not valid JSON, at line {error.lineno}, column {error.colno}."
        raise _invalid(problem, "Send one JSON object. An empty request is {}.") from None
    except (ValueError, RecursionError, DecodeError):
        form = "JSON in UTF-8" if is_json else "binary protobuf"
        raise _invalid(f"The request cannot be read as {form}.") from None
    check_at_most(message.ByteSize(), MAX_REQUEST, "The request")
    return message


def _unzip(data: bytes) -> bytes:
    stream = zlib.decompressobj(wbits=zlib.MAX_WBITS + 16)
    try:
        plain = stream.decompress(data, MAX_BODY + 1)
    except zlib.error:
        plain = b""
    check_at_most(len(plain), MAX_BODY, "The decompressed request")
    if not stream.eof or stream.unused_data:
        raise _invalid("The request is not one whole gzip stream.", "Compress it again.")
    return plain


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(found := dict(pairs)) < len(pairs):
        raise _invalid("An object in the request has the same key twice.", "Remove one of them.")
    return found


def _fill(message: Message, document: object, path: str) -> None:
    """protobuf's parser is given one field at a time, so that an error can name that field.

    Left alone, it would also take "" for a message, and the last of a field's two spellings.
    """
    if not isinstance(document, dict):
        raise _invalid(f"{path} must be an object.")
    fields, seen = message.DESCRIPTOR.fields, set[str]()
    by_name: dict[str, Any] = {
        name: field for field in fields for name in (field.name, field.json_name)
    }
    for name, value in document.items():
        if not (field := by_name.get(name)):
            known = ", ".join(field.json_name for field in fields)
            problem = f"{path} has a field that this release of the broker does not know."
            hint = f"Its fields are: {known}." if known else "It has no fields."
            raise StrongroomError(Code.UNSUPPORTED, problem, hint)
        if value is None:
            continue
        if (choice := (field.containing_oneof or field).name) in seen:
            raise _invalid(f"{path} sets its {choice} twice.", "Remove one.")
        seen.add(choice)
        _set(message, field, value, f"{path}.{field.json_name}")


def _set(message: Message, field: FieldDescriptor, value: Any, path: str) -> None:
    single, items, inner = field, [value], field.message_type
    if inner and inner.GetOptions().map_entry:
        if not isinstance(value, dict):
            raise _invalid(f"{path} must be an object.")
        single, items, inner = inner.fields_by_name["value"], [*value.values()], None
    elif field.is_repeated and not isinstance(items := value, list):
        raise _invalid(f"{path} must be an array.")
    if inner and inner.file.package != "google.protobuf":
        for item in items:
            held = getattr(message, field.name)
            (target := held.add() if field.is_repeated else held).SetInParent()
            _fill(target, item, path)
        return
    subject = f"Each value in {path}" if field.is_repeated else path
    try:
        for item in items:
            _require_exact(single, item)
        json_format.ParseDict({field.name: value}, message)
    except (json_format.ParseError, ValueError, TypeError, OverflowError):
        raise _invalid(f"{subject} must be {_expected(single)}.") from None


def _require_exact(field: FieldDescriptor, value: Any) -> None:
    """protobuf's parser skips what is not base64, and takes true or 1.5 for an enum's 1."""
    if (
        (field.type == field.TYPE_BYTES and not _BASE64.fullmatch(value))
        or (field.enum_type and isinstance(value, float))
        or (isinstance(value, bool) and field.type != field.TYPE_BOOL)
    ):
        raise ValueError


def _expected(field: FieldDescriptor) -> str:
    if field.enum_type:
        return f"one of {', '.join(value.name for value in field.enum_type.values)}"
    if field.message_type:
        name = field.message_type.name
        return 'a time like "2030-01-31T12:00:00Z"' if name == "Timestamp" else f"a valid {name}"
    return _EXPECTED.get(field.type, "a whole number that is in range")


def _invalid(problem: str, hint: str = _SEE) -> StrongroomError:
    return StrongroomError(Code.INVALID_ARGUMENT, problem, hint)

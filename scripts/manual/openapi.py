"""The unary RPCs as an OpenAPI document, from the .proto files and their comments."""

import importlib.metadata
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    EnumDescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
    MethodDescriptorProto,
)

from scripts.manual import rpcs
from strongroom_host.broker.api.connect.errors import HTTP_STATUS

NAME = "openapi.json"

_Json = dict[str, Any]
_Place = tuple[int, ...]

_PACKAGE = ".strongroom.v1."
_ERROR = "ConnectError"
_TEXT = {"type": "string"}
# As protobuf's JSON writes them. A type that is not here fails the generation.
_BUILT_IN: dict[str, _Json] = {
    "TYPE_STRING": _TEXT,
    "TYPE_BYTES": _TEXT | {"format": "byte", "contentEncoding": "base64"},
    "TYPE_BOOL": {"type": "boolean"},
    "TYPE_DOUBLE": {"type": "number", "format": "double"},
    "TYPE_FLOAT": {"type": "number", "format": "float"},
    "TYPE_INT32": {"type": "integer", "format": "int32"},
    "TYPE_UINT32": {"type": "integer", "format": "int64", "minimum": 0},
    "TYPE_INT64": _TEXT | {"format": "int64"},
    "TYPE_UINT64": _TEXT | {"format": "uint64"},
    ".google.protobuf.Timestamp": _TEXT | {"format": "date-time"},
    ".google.protobuf.Duration": _TEXT | {"examples": ["1.5s"]},
}
_DETAIL = {
    "type": "object",
    "required": ["type", "value"],
    "properties": {
        "type": _TEXT | {"description": "google.rpc.ErrorInfo, or google.rpc.RetryInfo."},
        "value": _TEXT | {"description": "That message in binary protobuf, in unpadded base64."},
        "debug": {
            "type": "object",
            "description": "That message in JSON. An ErrorInfo's `reason` is a stable code, and "
            "its `metadata` has `hint` and perhaps `run_id`.",
        },
    },
}
_FAILURE = {
    "type": "object",
    "required": ["code"],
    "properties": {
        "code": _TEXT | {"enum": [*HTTP_STATUS]},
        "message": _TEXT,
        "details": {"type": "array", "items": _DETAIL},
    },
}
_TIMEOUT = {
    "name": "Connect-Timeout-Ms",
    "in": "header",
    "description": "The call's deadline, in milliseconds from now. The default is none.",
    "schema": {"type": "integer", "format": "int64", "minimum": 1, "maximum": 10**10 - 1},
}


def stale(docs: Path) -> dict[Path, str]:
    """The file with the text that it should have, if it differs from the code."""
    path, text = docs / NAME, json.dumps(document(), indent=1) + "\n"
    return {} if path.exists() and path.read_text(encoding="utf-8") == text else {path: text}


def document() -> _Json:
    files = [_File(file) for file in rpcs.compiled().file]
    paths = dict(path for file in files for path in file.paths())
    schemas = dict(schema for file in files for schema in file.schemas()) | {_ERROR: _FAILURE}
    failed = {"description": "The call failed or was refused.", "content": _content(_ERROR)}
    used = {tag for path in paths.values() for tag in path["post"]["tags"]}
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "Strongroom",
            "version": importlib.metadata.version("strongroom"),
            "description": "The broker's unary RPCs, by the Connect protocol. A reply leaves out "
            "each field that has its default value. Streams are in docs/reference/clients.md.",
        },
        "servers": [
            {"url": "https://{address}", "variables": {"address": {"default": "127.0.0.1:8443"}}}
        ],
        "security": [{"certificate": []}],
        "tags": [tag for file in files for tag in file.tags() if tag["name"] in used],
        "paths": paths,
        "components": {
            "securitySchemes": {"certificate": {"type": "mutualTLS"}},
            "parameters": {"Timeout": _TIMEOUT},
            "responses": {"Failed": failed},
            "schemas": _needed_by([paths, failed], schemas),
        },
    }


class _File:
    def __init__(self, file: FileDescriptorProto) -> None:
        self._file = file
        self._comments = {
            tuple(place.path): f"{place.leading_comments} {place.trailing_comments}"
            for place in file.source_code_info.location
        }

    def tags(self) -> Iterator[_Json]:
        for n, service in enumerate(self._file.service):
            comment = self._comments[self._file.SERVICE_FIELD_NUMBER, n]
            yield {"name": service.name} | _described(comment)

    def paths(self) -> Iterator[tuple[str, _Json]]:
        for n, service in enumerate(self._file.service):
            for m, method in enumerate(service.method):
                if not method.client_streaming and not method.server_streaming:
                    place = self._file.SERVICE_FIELD_NUMBER, n, service.METHOD_FIELD_NUMBER, m
                    operation = _operation(service.name, method, self._comments[place])
                    yield f"/{self._file.package}.{service.name}/{method.name}", {"post": operation}

    def schemas(self) -> Iterator[tuple[str, _Json]]:
        file = self._file
        for n, message in enumerate(file.message_type):
            yield from self._message(message, message.name, (file.MESSAGE_TYPE_FIELD_NUMBER, n))
        for n, enum in enumerate(file.enum_type):
            yield enum.name, self._enum(enum, (file.ENUM_TYPE_FIELD_NUMBER, n))

    def _message(
        self, message: DescriptorProto, name: str, place: _Place
    ) -> Iterator[tuple[str, _Json]]:
        properties = {}
        for n, field in enumerate(message.field):
            comment = self._comments[*place, message.FIELD_FIELD_NUMBER, n]
            if field.HasField("oneof_index") and not field.proto3_optional:
                comment += self._comments[
                    *place, message.ONEOF_DECL_FIELD_NUMBER, field.oneof_index
                ]
                comment += f" At most one of {_alternatives(message, field)} is set."
            properties[field.json_name] = _field(field, message) | _described(comment)
        yield (
            name,
            {"type": "object", **_described(self._comments[place]), "properties": properties},
        )
        for n, inner in enumerate(message.nested_type):
            if not inner.options.map_entry:
                within = *place, message.NESTED_TYPE_FIELD_NUMBER, n
                yield from self._message(inner, f"{name}.{inner.name}", within)
        for n, enum in enumerate(message.enum_type):
            yield (
                f"{name}.{enum.name}",
                self._enum(enum, (*place, message.ENUM_TYPE_FIELD_NUMBER, n)),
            )

    def _enum(self, enum: EnumDescriptorProto, place: _Place) -> _Json:
        comment = self._comments[place]
        for n, value in enumerate(enum.value):
            if meaning := self._comments[*place, enum.VALUE_FIELD_NUMBER, n].strip():
                comment += f" {value.name}: {meaning}"
        return _TEXT | _described(comment) | {"enum": [value.name for value in enum.value]}


def _operation(service: str, method: MethodDescriptorProto, comment: str) -> _Json:
    who = rpcs.who_may_call(method)
    return {
        "operationId": method.name,
        "tags": [service],
        **_described(f"{comment} Who may call: {who}." if who else comment),
        "parameters": [{"$ref": "#/components/parameters/Timeout"}],
        "requestBody": {"required": True, "content": _content(method.input_type)},
        "responses": {
            "200": {"description": "The reply.", "content": _content(method.output_type)},
            "default": {"$ref": "#/components/responses/Failed"},
        },
    }


def _field(field: FieldDescriptorProto, message: DescriptorProto) -> _Json:
    for entry in message.nested_type:
        if entry.options.map_entry and field.type_name.endswith(f".{message.name}.{entry.name}"):
            return {"type": "object", "additionalProperties": _field(entry.field[1], entry)}
    if field.type_name.startswith(_PACKAGE):
        single = _reference(field.type_name)
    else:
        single = _BUILT_IN[field.type_name or field.Type.Name(field.type)]
    return {"type": "array", "items": single} if field.label == field.LABEL_REPEATED else single


def _alternatives(message: DescriptorProto, field: FieldDescriptorProto) -> str:
    chosen = (each for each in message.field if each.HasField("oneof_index"))
    return ", ".join(each.json_name for each in chosen if each.oneof_index == field.oneof_index)


def _needed_by(users: object, schemas: dict[str, _Json]) -> dict[str, _Json]:
    """Those of streams, and what only they contain, are left out."""
    needed, waiting = {}, [users]
    while waiting:
        match waiting.pop():
            case {"$ref": str(target)} if "/schemas/" in target:
                if (name := target.rpartition("/")[2]) not in needed:
                    needed[name] = schemas[name]
                    waiting.append(schemas[name])
            case dict(inner):
                waiting += inner.values()
            case list(items):
                waiting += items
    return dict(sorted(needed.items()))


def _content(name: str) -> _Json:
    return {"application/json": {"schema": _reference(name)}}


def _reference(name: str) -> _Json:
    return {"$ref": f"#/components/schemas/{name.removeprefix(_PACKAGE)}"}


def _described(comment: str) -> _Json:
    return {"description": " ".join(words)} if (words := comment.split()) else {}

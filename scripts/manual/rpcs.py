"""The gRPC API, from the .proto files and their comments."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.descriptor_pb2 import (
    DescriptorProto,
    EnumDescriptorProto,
    FieldDescriptorProto,
    FileDescriptorProto,
    FileDescriptorSet,
    MethodDescriptorProto,
    ServiceDescriptorProto,
)

from scripts.manual.markdown import anchor, joined, prose, table
from strongroom_proto.v1 import access_pb2

_PROTO = Path(__file__).parents[2] / "proto"
_PACKAGE = ".strongroom.v1."
_Place = tuple[int, ...]  # a path of field numbers and indexes, as SourceCodeInfo has it


def reference() -> str:
    files = [_File(it) for it in compiled().file]
    index = table(("Service", "For"), sorted(row for it in files for row in it.summaries()))
    return joined([index, *(block for it in files for block in it.blocks())])


def compiled() -> FileDescriptorSet:
    """The generated modules have no comments."""
    sources = sorted(_PROTO.glob("strongroom_proto/v1/*.proto"))
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "set")
        options = f"-I{_PROTO}", "--include_source_info", f"--descriptor_set_out={out}"
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, *sources], check=True)
        found = FileDescriptorSet.FromString(out.read_bytes())
    found.file.sort(key=lambda it: it.name)
    return found


class _File:
    def __init__(self, file: FileDescriptorProto) -> None:
        self._file = file
        self._comments = {
            tuple(it.path): prose(f"{it.leading_comments} {it.trailing_comments}")
            for it in file.source_code_info.location
        }

    def summaries(self) -> Iterator[tuple[str, str]]:
        for n, service in enumerate(self._file.service):
            comment = self._comments[FileDescriptorProto.SERVICE_FIELD_NUMBER, n]
            yield _link(service.name), comment.partition(". ")[0].rstrip(".")

    def blocks(self) -> Iterator[str]:
        file = self._file
        yield f"## [{Path(file.name).name}](../../proto/{file.name})"
        for n, service in enumerate(file.service):
            yield from self._service(service, (file.SERVICE_FIELD_NUMBER, n))
        for n, message in enumerate(file.message_type):
            yield from self._message(message, "", (file.MESSAGE_TYPE_FIELD_NUMBER, n))
        for n, enum in enumerate(file.enum_type):
            yield from self._enum(enum, "", (file.ENUM_TYPE_FIELD_NUMBER, n))

    def _service(self, service: ServiceDescriptorProto, place: _Place) -> Iterator[str]:
        yield f"### {service.name}"
        yield self._comments[place]
        rows = (
            (_call(it), who_may_call(it), self._comments[*place, service.METHOD_FIELD_NUMBER, n])
            for n, it in enumerate(service.method)
        )
        yield table(("RPC", "Roles", "Does"), rows)

    def _message(self, message: DescriptorProto, outer: str, place: _Place) -> Iterator[str]:
        if message.options.map_entry:
            return
        yield f"#### {outer}{message.name}"
        yield self._comments[place]
        rows = []
        for n, field in enumerate(message.field):
            meaning = self._comments[*place, message.FIELD_FIELD_NUMBER, n]
            if field.HasField("oneof_index") and not field.proto3_optional:
                choice = message.oneof_decl[field.oneof_index].name
                shared = self._comments[*place, message.ONEOF_DECL_FIELD_NUMBER, field.oneof_index]
                meaning = f"One of `{choice}`. {prose(f'{meaning} {shared}')}".strip()
            rows.append((f"`{field.name}`", _type(field, message), meaning))
        yield table(("Field", "Type", "Meaning"), rows) if rows else "No fields."
        inner = f"{outer}{message.name}."
        for n, each in enumerate(message.nested_type):
            yield from self._message(each, inner, (*place, message.NESTED_TYPE_FIELD_NUMBER, n))
        for n, enum in enumerate(message.enum_type):
            yield from self._enum(enum, inner, (*place, message.ENUM_TYPE_FIELD_NUMBER, n))

    def _enum(self, enum: EnumDescriptorProto, outer: str, place: _Place) -> Iterator[str]:
        yield f"#### {outer}{enum.name}"
        yield self._comments[place]
        rows = (
            (f"`{it.name}`", self._comments[*place, enum.VALUE_FIELD_NUMBER, n])
            for n, it in enumerate(enum.value)
        )
        yield table(("Value", "Meaning"), rows)


def _link(name: str, text: str = "") -> str:
    name = name.removeprefix(_PACKAGE)
    return f"[{text or name}](#{anchor(name)})"


def _call(method: MethodDescriptorProto) -> str:
    request = _link(method.input_type, "requests" if method.client_streaming else "request")
    reply = _link(method.output_type, "replies" if method.server_streaming else "reply")
    return f"`{method.name}`<br>{request} → {reply}"


def who_may_call(method: MethodDescriptorProto) -> str:
    access = method.options.Extensions[access_pb2.access]
    roles = [access_pb2.Role.Name(it).removeprefix("ROLE_").lower() for it in access.roles]
    return ", ".join(roles + ["an invitation"] * access.invitation + ["a guest"] * access.guest)


def _type(field: FieldDescriptorProto, message: DescriptorProto) -> str:
    for entry in message.nested_type:
        if entry.options.map_entry and field.type_name.endswith(f".{entry.name}"):
            return "map from {} to {}".format(*(_type(it, entry) for it in entry.field))
    if field.type_name.startswith(_PACKAGE):
        name = _link(field.type_name)
    else:
        scalar = field.Type.Name(field.type).removeprefix("TYPE_").lower()
        name = field.type_name.lstrip(".") or scalar
    repeated = field.label == field.LABEL_REPEATED
    return "repeated " * repeated + "optional " * field.proto3_optional + name

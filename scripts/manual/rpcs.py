"""The gRPC API, from the .proto files and their comments."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.descriptor_pb2 import (
    FileDescriptorProto,
    FileDescriptorSet,
    MethodDescriptorProto,
)

from scripts.manual.markdown import joined, prose, table
from strongroom_proto.v1 import access_pb2

_PROTO = Path(__file__).parents[2] / "proto"


def reference() -> str:
    """Messages are left to the .proto files, whose comments describe each field."""
    return joined(block for file in compiled().file for block in _services(file))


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


def _services(file: FileDescriptorProto) -> Iterator[str]:
    # A comment's place is a path of field numbers and indexes.
    comments = {
        tuple(place.path): prose(f"{place.leading_comments} {place.trailing_comments}")
        for place in file.source_code_info.location
    }
    for index, service in enumerate(file.service):
        path = file.SERVICE_FIELD_NUMBER, index
        yield f"## {service.name}"
        yield f"{comments[path]} See [{Path(file.name).name}](../../proto/{file.name})."
        rows = (
            (_name(method), who_may_call(method), comments[*path, service.METHOD_FIELD_NUMBER, n])
            for n, method in enumerate(service.method)
        )
        yield table(("RPC", "Roles", "Does"), rows)


def _name(method: MethodDescriptorProto) -> str:
    streams = ["requests"] * method.client_streaming + ["replies"] * method.server_streaming
    return f"`{method.name}`" + (f" (streams {' and '.join(streams)})" if streams else "")


def who_may_call(method: MethodDescriptorProto) -> str:
    access = method.options.Extensions[access_pb2.access]
    roles = [access_pb2.Role.Name(it).removeprefix("ROLE_").lower() for it in access.roles]
    return ", ".join(roles + ["an invitation"] * access.invitation + ["a guest"] * access.guest)

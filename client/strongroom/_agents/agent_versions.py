"""Uploading an agent's files, from which the broker builds a version."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

from strongroom._agents.source_files import Source
from strongroom._broker.connection import Connection, stream
from strongroom_proto import limits
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import agent_pb2 as pb
from strongroom_proto.v1.upload_pb2 import UploadPart


def listed_base(broker: Connection, prefix: str) -> pb.Base:
    bases = broker.agents.ListBases(pb.ListBasesRequest()).bases
    matching = [base for base in bases if base.digest.startswith(prefix)]
    if not matching or (prefix and matching[1:]):
        message = f"The broker does not list exactly one base that starts with {prefix!r}."
        raise StrongroomError(Code.NOT_FOUND, message, "See `strongroom base list`.")
    return matching[0]


def add_agent(broker: Connection, source: Source, base: str = "") -> pb.CreateAgentVersionResponse:
    """Only files that the broker lacks are sent. The others are named by their hash."""

    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def content(path: Path) -> Iterator[bytes]:
        with path.open("rb") as file:
            yield from iter(partial(file.read, limits.PIECE), b"")

    files, Request = source.files, pb.CreateAgentVersionRequest
    digests = {name: source.digests.get(name) or digest(path) for name, path in files.items()}
    asking = pb.FindMissingFilesRequest(sha256=digests.values())
    missing = set(broker.agents.FindMissingFiles(asking).sha256)
    stored = (
        Request.StoredFile(path=name, sha256=digest)
        for name, digest in digests.items()
        if digest not in missing
    )
    parts = _parts((name, content(files[name])) for name in files if digests[name] in missing)
    requests = chain(
        [Request(base=base)],
        (Request(stored=file) for file in stored),
        (Request(part=part) for part in parts),
    )
    return stream(broker.agents.CreateAgentVersion, requests)


def _parts(files: Iterable[tuple[str, Iterable[bytes]]]) -> Iterator[UploadPart]:
    for name, pieces in files:
        yield UploadPart(file=name)
        yield from (UploadPart(data=piece) for piece in pieces)
    yield UploadPart(commit=True)

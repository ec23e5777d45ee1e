"""Segments: the age files that datasets are made of, checked on the way in."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path

from strongroom_host.blobs import Blobs
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_wire import age
from strongroom_wire.age import armor, files
from strongroom_wire.age.keys import Identity
from strongroom_wire.age.payload import SEALED_CHUNK


@dataclass(frozen=True)
class Segment:
    path: str
    blob: str
    offset: int
    size: int
    # The file key, the payload's nonce and the plaintext's SHA-256, which are wrapped together.
    secrets: bytes = field(repr=False)

    @property
    def file_key(self) -> bytes:
        return self.secrets[:16]

    @property
    def nonce(self) -> bytes:
        return self.secrets[16:32]

    @property
    def sha256(self) -> bytes:
        return self.secrets[32:]


def admit(staged: dict[str, Path], identity: Identity, blobs: Blobs) -> list[Segment]:
    """Keep the files only if each is whole and opens under this dataset's own key.

    They are deleted again unless a version soon names them: see `collecting`.
    """
    checked = {path: _check(path, file, identity) for path, file in staged.items()}
    return [Segment(path, blobs.adopt_for_now(staged[path]), *checked[path]) for path in staged]


def read_chunks(segment: Segment, first: int, count: int, blobs: Blobs) -> bytes:
    try:
        with blobs.path(segment.blob).open("rb") as file:
            file.seek(segment.offset + first * SEALED_CHUNK)
            return file.read(count * SEALED_CHUNK)
    except OSError as error:
        message = f"The broker cannot read a dataset's file {segment.blob}: {error.strerror}."
        raise StrongroomError(Code.DATA_CORRUPT, message) from None


def _check(path: str, file: Path, identity: Identity) -> tuple[int, int, bytes]:
    try:
        _remove_armor(file)
        with file.open("rb") as source:
            key = files.unlock(source, identity)
            offset, size, digest = source.tell(), 0, hashlib.sha256()
            for chunk in files.open_chunks(source, key):
                size += len(chunk)
                digest.update(chunk)
    except age.AgeError as error:
        code = Code.WRONG_KEY if isinstance(error, age.NoMatchError) else Code.INVALID_ARGUMENT
        message = f"The upload of {quoted(path)} was refused: {error}."
        raise StrongroomError(code, message, Code.WRONG_KEY.hint) from None
    return offset, size, key.file_key + key.nonce + digest.digest()


def _remove_armor(file: Path) -> None:
    with file.open("rb") as source:
        if source.read(armor.MAX_SPACE).lstrip().startswith(armor.BEGIN):
            source.seek(0)
            with file.with_suffix(".binary").open("wb") as binary:
                binary.writelines(armor.dearmor(source))
            file.with_suffix(".binary").replace(file)

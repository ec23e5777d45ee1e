"""Files as they are uploaded. A dataset's are checked while the rest is still arriving."""

import hashlib
import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

from strongroom_host.blobs import Blobs
from strongroom_host.broker.core.records import Segment
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_wire import age
from strongroom_wire.age import armor, files
from strongroom_wire.age.keys import Identity
from strongroom_wire.age.payload import SEALED_CHUNK

_HEAD_START = 4 << 20  # more than any header


class Staged:
    """Staged under a number, so that an uploaded path never touches the file system."""

    def __init__(self, path: str, file: Path) -> None:
        self.path, self.file, self.size = path, file, 0
        file.touch()

    def append(self, data: bytes) -> None:
        with self.file.open("ab") as file:
            file.write(data)
            # This starts the disk on it, so that the last flush has little left to do.
            os.posix_fadvise(file.fileno(), self.size, len(data), os.POSIX_FADV_DONTNEED)
        self.size += len(data)

    def follow(self) -> None:
        """Works on what has been appended. The next `append` may be under way."""

    def finish(self) -> None:
        """All of it has arrived."""


class Sealed(Staged):
    """Must be whole, and open under this dataset's own key."""

    def __init__(self, identity: Identity, path: str, file: Path) -> None:
        super().__init__(path, file)
        self._identity, self._checking, self._checked = identity, self._check(), 0
        self._digest = hashlib.sha256()

    def append(self, data: bytes) -> None:
        super().append(data)
        self._digest.update(data)

    def follow(self) -> None:
        if (size := self.size) > _HEAD_START and (self._checked or not self._is_armored()):
            with self._refusing():
                while self._checked + 2 * SEALED_CHUNK < size:
                    self._checked = next(self._checking, size)

    def finish(self) -> None:
        with self._refusing():
            if not self._checked and self._is_armored():
                binary, self._digest = self.file.with_suffix(".binary"), hashlib.sha256()
                with self.file.open("rb") as source, binary.open("wb") as target:
                    for piece in armor.dearmor(source):
                        target.write(piece)
                        self._digest.update(piece)
                binary.replace(self.file)
            for _ in self._checking:
                pass

    def adopt(self, blobs: Blobs) -> Segment:
        """It is deleted again unless a version soon names it: see `unused_blobs`."""
        blob = blobs.adopt_for_now(self.file, self._digest.hexdigest())
        return Segment(self.path, blob, *self._found)

    def _check(self) -> Generator[int, None, None]:
        """Yields how far it has read."""
        with self.file.open("rb") as source:
            key = files.unlock(source, self._identity)
            offset, size, digest = source.tell(), 0, hashlib.sha256()
            for chunk in files.open_chunks(source, key):
                size += len(chunk)
                digest.update(chunk)
                yield source.tell()
        self._found = offset, size, key.file_key + key.nonce + digest.digest()

    def _is_armored(self) -> bool:
        with self.file.open("rb") as source:
            return source.read(armor.MAX_SPACE).lstrip().startswith(armor.BEGIN)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except age.AgeError as error:
            code = Code.WRONG_KEY if isinstance(error, age.NoMatchError) else Code.INVALID_ARGUMENT
            message = f"The upload of {quoted(self.path)} was refused: {error}."
            raise StrongroomError(code, message, Code.WRONG_KEY.hint) from None

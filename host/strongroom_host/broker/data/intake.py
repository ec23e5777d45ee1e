"""Files as they are uploaded. A dataset's are checked while the rest is still arriving."""

import hashlib
import io
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO

from strongroom_host.blobs import Blobs
from strongroom_host.broker.core.records.catalog import Segment
from strongroom_proto.errors import Code, StrongroomError, quoted
from strongroom_wire import age
from strongroom_wire.age import armor, files
from strongroom_wire.age.keys import Identity
from strongroom_wire.age.payload import SEALED_CHUNK

_HEAD_START = 4 << 20  # more than any header
_LINES_AT_ONCE = 20_000  # of armor, which is about a megabyte


class Staged:
    """Staged under a number, so that an uploaded path never touches the file system."""

    def __init__(self, blobs: Blobs, path: str, file: Path) -> None:
        self._blobs, self.path = blobs, path
        self._begin(file)

    def _begin(self, file: Path) -> None:
        self.file, self.size, self._hash = file, 0, hashlib.sha256()

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def append(self, data: bytes) -> None:
        self._blobs.append(self.file, data)
        self._hash.update(data)
        self.size += len(data)

    def follow(self) -> None:
        """Works on what has been appended. The next `append` may be under way."""

    def finish(self, rest: bytes) -> None:
        """`rest` is the last of it, and may be empty."""
        if rest or not self.size:
            self.append(rest)


class Sealed(Staged):
    """Must be whole, and open under this dataset's own key."""

    def __init__(self, identity: Identity, blobs: Blobs, path: str, file: Path) -> None:
        super().__init__(blobs, path, file)
        self._identity, self._checking, self._checked = identity, self._check(), 0
        self._whole = b""  # of a small file, which is checked without being read back

    def follow(self) -> None:
        if (size := self.size) > _HEAD_START and (self._checked or not self._is_armored()):
            with self._refusing():
                while self._checked + 2 * SEALED_CHUNK < size:
                    self._checked = next(self._checking, size)

    def finish(self, rest: bytes) -> None:
        self._whole = b"" if self.size else rest
        super().finish(rest)
        with self._refusing():
            if not self._checked and self._is_armored():
                with self._read_back() as source:
                    self._begin(self.file.with_suffix(".binary"))
                    self._whole = b""
                    self.append(b"")
                    lines = armor.dearmor(source)
                    while piece := b"".join(islice(lines, _LINES_AT_ONCE)):
                        self.append(piece)
            for _ in self._checking:
                pass
        self._whole = b""

    @property
    def segment(self) -> Segment:
        """Once it is finished."""
        return Segment(self.path, self.digest, *self._found)

    def _check(self) -> Generator[int, None, None]:
        """Yields how far it has read."""
        with self._read_back() as source:
            key = files.unlock(source, self._identity)
            offset, size, digest = source.tell(), 0, hashlib.sha256()
            for chunk in files.open_chunks(source, key):
                size += len(chunk)
                digest.update(chunk)
                yield source.tell()
        self._found = offset, size, key.file_key + key.nonce + digest.digest()

    def _read_back(self) -> IO[bytes]:
        return io.BytesIO(self._whole) if self._whole else self._blobs.read_back(self.file)

    def _is_armored(self) -> bool:
        with self._read_back() as source:
            return source.read(armor.MAX_SPACE).lstrip().startswith(armor.BEGIN)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except age.AgeError as error:
            code = Code.WRONG_KEY if isinstance(error, age.NoMatchError) else Code.INVALID_ARGUMENT
            message = f"The upload of {quoted(self.path)} was refused: {error}."
            raise StrongroomError(code, message, Code.WRONG_KEY.hint) from None

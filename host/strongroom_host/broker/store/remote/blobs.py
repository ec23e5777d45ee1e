"""The launcher's blobs. A path here is one of the launcher's, and is only ever handed back.

Datasets and outputs are ciphertext before they are staged, and images are not secret. What `read`
and `read_back` give is checked. What `open` and `piece` give is not, as on any disk.
"""

import hashlib
import io
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeVar

from strongroom_host.blobs import Blobs, PiecewiseReader
from strongroom_host.broker.core.transaction import lost
from strongroom_host.broker.store.remote.launcher import Launcher

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_T = TypeVar("_T")
_Appended = list[tuple[int, bytes]]  # the size and the SHA-256 of each piece


class RemoteBlobs(Blobs):
    def __init__(self, launcher: Launcher, name: str, in_a_bucket: bool) -> None:
        self._launcher, self._name, self.in_a_bucket = launcher, name, in_a_bucket
        self._staged: dict[Path, dict[Path, _Appended]] = {}  # by folder

    def read(self, digest: str) -> bytes:
        if hashlib.sha256(data := self._call(bytes, "read", digest)).hexdigest() != digest:
            raise lost(f"the file {digest}")
        return data

    @contextmanager
    def staging(self) -> Iterator[Path]:
        with self._launcher.within(str, f"{self._name}.staging") as name:
            if (folder := Path(name)) in self._staged:  # or two uploads would be mixed
                raise lost("a folder for staging")
            self._staged[folder] = {}
            try:
                yield folder
            finally:
                del self._staged[folder]

    def append(self, staged: Path, data: bytes) -> None:
        pieces = self._staged[staged.parent].setdefault(staged, [])
        self._call(object, "append", staged, data)
        if data:
            pieces.append((len(data), hashlib.sha256(data).digest()))

    def read_back(self, staged: Path) -> IO[bytes]:
        """Anyone can seal a file to a dataset's key, so the launcher could offer its own."""

        def piece(start: int, size: int) -> bytes:
            return self._launcher.call(bytes, "staged_piece", staged, start, size)

        return io.BufferedReader(_Checked(self._staged[staged.parent][staged], piece))

    def open(self, digest: str) -> IO[bytes]:
        return PiecewiseReader(
            self.size(digest), lambda *span: self.piece(digest, *span)
        ).buffered()

    def piece(self, digest: str, start: int, size: int) -> bytes:
        return self._call(bytes, "piece", digest, start, size)[:size]

    @contextmanager
    def locked(self, alone: bool = False) -> Iterator[None]:
        with self._launcher.within(str, f"{self._name}.locked", alone):
            yield

    def path(self, digest: str) -> Path:
        return Path(self._call(str, "path", digest))

    def size(self, digest: str) -> int:
        return self._call(int, "size", digest)

    def has(self, digest: str) -> bool:
        return self._call(bool, "has", digest)

    def offer(self, digest: str) -> bool:
        return self._call(bool, "offer", digest)

    def prepare(self, staged: Path, digest: str) -> None:
        self._call(object, "prepare", staged, digest)

    def keep(self, staged: Path, digest: str) -> None:
        self._call(object, "keep", staged, digest)

    def adopt(self, staged: Path, digest: str = "") -> str:
        self._call(object, "adopt", staged, digest)
        return digest

    def adopt_for_now(self, staged: Path, digest: str = "") -> str:
        self._call(object, "adopt_for_now", staged, digest)
        return digest

    def adopt_all_for_now(self, staged: Sequence[tuple[Path, str]]) -> None:
        self._call(object, "adopt_all_for_now", staged)

    def share(self, digests: Collection[str]) -> None:
        self._call(object, "share", [*digests])

    def pin(self, digest: str) -> None:
        self._call(object, "pin", digest)

    def pinned(self) -> set[str]:
        return self._call(set[str], "pinned")

    def unclaimed(self) -> dict[str, float]:
        return self._call(dict[str, float], "unclaimed")

    def settle(self, digests: Iterable[str]) -> None:
        self._call(object, "settle", [*digests])

    def discard(self, digest: str) -> None:
        self._call(object, "discard", digest)

    def purge(self, digests: Iterable[str]) -> None:
        self._call(object, "purge", [*digests])

    def unused(self, needed: Collection[str], before: float) -> set[str]:
        return self._call(set[str], "unused", [*needed], before)

    def remove(self, digests: Iterable[str]) -> None:
        self._call(object, "remove", [*digests])

    def collect(self, needed: Callable[[], Collection[str]], before: float) -> None:
        if self.in_a_bucket:
            self._launcher.tell("collect_images", [*needed()], before)

    def remembered(self) -> dict[str, str]:
        return self._call(dict[str, str], "remembered")

    def forget(self, key: str) -> None:
        self._call(object, "forget", key)

    def _call(self, answer: type[_T], method: str, *arguments: object) -> _T:
        return self._launcher.call(answer, f"{self._name}.{method}", *arguments)


class _Checked(io.RawIOBase):
    """Reads from the start, and gives only what was appended."""

    def __init__(self, pieces: _Appended, fetch: Callable[[int, int], bytes]) -> None:
        self._pieces, self._fetch = pieces, fetch
        self._next, self._at, self._unread = 0, 0, memoryview(b"")

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._at

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if not self._unread and self._next < len(self._pieces):
            size, digest = self._pieces[self._next]
            if hashlib.sha256(data := self._fetch(self._at, size)).digest() != digest:
                raise lost("a file that was being uploaded")
            self._next, self._unread = self._next + 1, memoryview(data)
        size = min(len(view := memoryview(buffer)), len(self._unread))
        view[:size], self._unread = self._unread[:size], self._unread[size:]
        self._at += size
        return size

"""Files in a folder, each named by its SHA-256."""

import hashlib
import io
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeVar

from strongroom_proto.private import write_private

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

AT_ONCE = 8

_T = TypeVar("_T")
_U = TypeVar("_U")
_DIGEST = re.compile(r"[0-9a-f]{64}")


def is_digest(text: str) -> bool:
    return bool(_DIGEST.fullmatch(text))


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def at_once(work: Callable[[_T], _U], items: Collection[_T]) -> list[_U]:
    """For work on blobs that may each be a request away. The first failure ends it."""
    if len(items) < 2:
        return [*map(work, items)]
    with ThreadPoolExecutor(AT_ONCE) as pool:
        return [*pool.map(work, items)]


def _in_shares(work: Callable[[_T], object], items: Sequence[_T]) -> None:
    """`at_once`, for work so short that handing each item to a thread would double it."""
    shares = [items[first::AT_ONCE] for first in range(min(AT_ONCE, len(items)))]
    at_once(lambda share: [*map(work, share)], shares)


def _linked(file: Path, name: Path) -> bool:
    try:
        os.link(file, name)
    except OSError:
        return False
    return True


def _process(pid: int | str) -> str:
    """With its start time (proc_pid_stat(5), field 22), as a pid alone is reused."""
    try:
        after_the_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2]
    except OSError:
        return f"{pid}-ended-"
    return f"{pid}-{int(after_the_name.split()[19])}-"


class Blobs:
    in_a_bucket = False  # so no transaction can wait for it

    def __init__(self, folder: Path, *, cache: bool = False) -> None:
        self._sync = (lambda path: None) if cache else sync
        self._folder = folder
        self._incoming = folder / "incoming"
        self._unclaimed, self._bin = folder / "unclaimed", folder / "discarded"
        self._incoming.mkdir(parents=True, exist_ok=True)

    def path(self, digest: str) -> Path:
        return self._own(digest)

    def digests(self) -> list[str]:
        return [*filter(is_digest, os.listdir(self._folder))]

    def has(self, digest: str) -> bool:
        return is_digest(digest) and self.path(digest).exists()

    def read(self, digest: str) -> bytes:
        with self.open(digest) as file:
            return file.read()

    def open(self, digest: str) -> IO[bytes]:
        return self.path(digest).open("rb")

    def size(self, digest: str) -> int:
        return self.path(digest).stat().st_size

    def piece(self, digest: str, start: int, size: int) -> bytes:
        with self.open(digest) as file:
            file.seek(start)
            return file.read(size)

    def offer(self, digest: str) -> bool:
        """Whether a build on any broker can have it. If so, it is not collected for a while."""
        try:
            os.utime(self._own(digest))
        except FileNotFoundError:
            return False
        return True

    def pin(self, digest: str) -> None:
        (self._folder / "pinned").mkdir(exist_ok=True)
        (self._folder / "pinned" / self._own(digest).name).touch()

    def pinned(self) -> set[str]:
        return {path.name for path in self._folder.glob("pinned/*")}

    @contextmanager
    def locked(self, alone: bool = False) -> Iterator[None]:
        """Held from a blob's first use until a record names it, and `alone` to collect.

        Being alone is never waited for: it raises BlockingIOError.
        """
        import fcntl  # commands that also run on Windows import this file

        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
            yield
        finally:
            os.close(descriptor)

    def unused(self, needed: Collection[str], before: float) -> set[str]:
        """In this folder, and there since before that time."""
        others = (digest for digest in Blobs.digests(self) if digest not in needed)
        return {other for other in others if self._own(other).stat().st_mtime < before}

    def remove(self, digests: Iterable[str]) -> None:
        """From this folder."""
        for digest in digests:
            self._own(digest).unlink(missing_ok=True)

    def collect(self, needed: Callable[[], Collection[str]], before: float) -> None:
        """From wherever they are shared. A folder has only its `unused`."""

    def share(self, digests: Collection[str]) -> None:
        """Makes sure that other brokers can have these. A folder has no others."""

    def prepare(self, staged: Path, digest: str) -> None:
        """The slow part of adopting, so that a transaction can do the rest."""
        self._sync(staged)

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """A folder for files that may become blobs. What is not adopted is deleted."""
        self._incoming.mkdir(parents=True, exist_ok=True)  # a cache may be emptied at any time
        owner = _process(os.getpid())
        with tempfile.TemporaryDirectory(dir=self._incoming, prefix=owner) as folder:
            yield Path(folder)

    def append(self, staged: Path, data: bytes) -> None:
        with staged.open("ab") as file:
            start = file.tell()
            file.write(data)
            # This starts the disk on it, so that the last flush has little left to do.
            if start or len(data) > io.DEFAULT_BUFFER_SIZE:
                os.posix_fadvise(file.fileno(), start, len(data), os.POSIX_FADV_DONTNEED)

    def read_back(self, staged: Path) -> IO[bytes]:
        """All that is appended to it, before or later."""
        return staged.open("rb")

    def keep(self, staged: Path, digest: str) -> None:
        """`adopt`, for a file that a later build may use. It is not collected for a while."""
        with self.locked():
            self.adopt(staged, digest)
            os.utime(self.path(digest))
            self.share([digest])

    def adopt(self, staged: Path, digest: str = "") -> str:
        """Move a staged file in. Unless this is a cache, it is on disk when this returns."""
        digest = digest or digest_of(staged)
        if (path := self._own(digest)).exists() and digest_of(path) == digest:
            return digest
        staged.chmod(0o555)
        self._sync(staged)
        staged.replace(path)
        self._sync(self._folder)
        return digest

    def adopt_for_now(self, staged: Path, digest: str = "") -> str:
        """`adopt`, for a file whose record may never commit. It is `unclaimed` until settled.

        Marking these, and not looking for blobs that lack a record, means that a broker started
        on the wrong database deletes nothing.
        """
        self._unclaimed.mkdir(exist_ok=True)
        (self._unclaimed / (digest := digest or digest_of(staged))).touch()
        return self.adopt(staged, digest)

    def adopt_all_for_now(self, staged: Sequence[tuple[Path, str]]) -> None:
        """`adopt_for_now`, of files with their digests. The folder is flushed only once."""
        self._unclaimed.mkdir(exist_ok=True)
        first = None
        for file, digest in staged:
            mark = self._unclaimed / self._own(digest).name
            if not (first and _linked(first, mark)):  # which costs far less than a new file
                (first := mark).touch()
            file.chmod(0o555)
        _in_shares(self._sync, [file for file, _ in staged])
        for file, digest in staged:
            file.replace(self._own(digest))
        self._sync(self._folder)

    def unclaimed(self) -> dict[str, float]:
        """With the time at which each came."""
        found = {}
        for mark in self._unclaimed.glob("[0-9a-f]" * 64):
            with suppress(FileNotFoundError):
                found[mark.name] = mark.stat().st_mtime
        return found

    def settle(self, digests: Iterable[str]) -> None:
        for digest in digests:
            (self._unclaimed / digest).unlink(missing_ok=True)

    def discard(self, digest: str) -> None:
        """Quick enough for a transaction, whatever the size. `purge` does the rest."""
        self._bin.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):
            os.replace(self.path(digest), f"{self._bin}/{digest}")

    def purge(self, digests: Iterable[str]) -> None:
        """Those were discarded. In a folder, so is all else that is in the bin."""
        if discarded := list(self._bin.glob("*")):
            _in_shares(lambda path: path.unlink(missing_ok=True), discarded)
            self._sync(self._folder)
            self._sync(self._bin)

    def put(self, pieces: bytes | Iterable[bytes]) -> str:
        digest = hashlib.sha256()
        with self.staging() as folder:
            with (folder / "blob").open("wb") as file:
                for piece in [pieces] if isinstance(pieces, bytes) else pieces:
                    digest.update(piece)
                    file.write(piece)
            return self.adopt(folder / "blob", digest.hexdigest())

    def lay_out(self, files: Mapping[str, str], folder: Path) -> None:
        """Give blobs their names, in a folder on the same file system."""
        for path, digest in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).hardlink_to(self.path(digest))

    def remember(self, key: str, digest: str) -> None:
        """Note which blob some work gave, so that it need not be done again."""
        (self._folder / "known").mkdir(exist_ok=True)
        write_private(self._folder / "known" / key, digest.encode())

    def recall(self, key: str) -> str | None:
        path = self._folder / "known" / key
        return path.read_text() if path.exists() else None

    def remembered(self) -> dict[str, str]:
        keys = (path.name for path in self._folder.glob("known/" + "[0-9a-f]" * 64))
        return {key: digest for key in keys if (digest := self.recall(key))}

    def forget(self, key: str) -> None:
        (self._folder / "known" / key).unlink(missing_ok=True)

    def sweep(self) -> None:
        """Delete what processes that have since ended left staged."""
        for folder in self._incoming.iterdir():
            pid = folder.name.partition("-")[0]
            if pid == str(os.getpid()) or not folder.name.startswith(_process(pid)):
                shutil.rmtree(folder, ignore_errors=True)

    def _own(self, digest: str) -> Path:
        if not is_digest(digest):
            raise FileNotFoundError("not a SHA-256 digest")
        return self._folder / digest


class PiecewiseReader(io.RawIOBase):
    """A blob that is a request away. `piece` is given a start and a size."""

    def __init__(self, size: int, piece: Callable[[int, int], bytes]) -> None:
        self._piece, self._size, self._at = piece, size, 0

    def buffered(self) -> io.BufferedReader:
        return io.BufferedReader(self, 4 << 20)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: "WriteableBuffer") -> int:
        size = min(len(view := memoryview(buffer)), self._size - self._at)
        data = self._piece(self._at, size) if size > 0 else b""
        view[: len(data)] = data
        self._at += len(data)
        return len(data)

    def readall(self) -> bytes:
        return self.read(max(self._size - self._at, 0)) or b""

"""Blobs that every broker of a cluster can reach."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING

from strongroom_host.blobs import Blobs, at_once, digest_of, is_digest
from strongroom_proto.limits import PIECE

if TYPE_CHECKING:
    from strongroom_host.broker.store.bucket import Bucket

_ASIDE = "unused-images"


class _InBucket(Blobs):
    in_a_bucket = True

    def __init__(self, folder: Path, bucket: "Bucket") -> None:
        super().__init__(folder, cache=True)
        self._bucket = bucket

    def key(self, digest: str) -> str:
        return f"{self._folder.name}/{self._own(digest).name}"

    def digests(self) -> list[str]:
        return [*self._listed(self._folder.name)]

    def _listed(self, place: str) -> dict[str, float]:
        found = self._bucket.listing(place)
        return {name: time.timestamp() for name, time in found if is_digest(name)}


class SharedImages(_InBucket):
    """The folder is a cache, in which builds work. Only what is then `share`d lasts."""

    def __init__(self, folder: Path, bucket: "Bucket") -> None:
        super().__init__(folder, bucket)
        self._sound: set[str] = set()  # the cache is not flushed, so a power cut can damage it

    def path(self, digest: str) -> Path:
        if digest not in self._sound:
            with suppress(FileNotFoundError):
                if digest_of(self._own(digest)) == digest:
                    self._sound.add(digest)
                else:
                    self.remove([digest])
        # The first again, for one that is put back between the other two.
        for place in (self._folder.name, _ASIDE, self._folder.name):
            if (path := self._own(digest)).exists():
                break
            with suppress(FileNotFoundError), self._bucket.open(f"{place}/{digest}") as file:
                self.put(iter(partial(file.read, PIECE), b""))  # under its true digest
        return path

    def offer(self, digest: str) -> bool:
        return is_digest(digest) and self._bucket.has(self.key(digest))

    def pin(self, digest: str) -> None:
        self._bucket.put(f"pinned/{digest}", b"")

    def pinned(self) -> set[str]:
        return {*self._listed("pinned")}

    def collect(self, needed: Callable[[], Collection[str]], before: float) -> None:
        """No lock can stop a request that is on its way to a bucket, so a build may come to need a
        blob as it goes. It is therefore first set aside, where `path` finds it and whence a later
        round puts it back. It is deleted from there only when no build can have seen it in place.
        """
        aside, placed = self._listed(_ASIDE), self._listed(self._folder.name)
        kept, bucket = needed(), self._bucket

        def put_back(digest: str) -> None:
            with suppress(FileNotFoundError):  # another broker is at it too
                bucket.copy(f"{_ASIDE}/{digest}", self.key(digest))

        def set_aside(digest: str) -> None:
            with suppress(FileNotFoundError):
                bucket.copy(self.key(digest), f"{_ASIDE}/{digest}")
                bucket.delete([self.key(digest)])

        at_once(put_back, [path for path in aside if path in kept and path not in placed])
        # Not if it is in place again: another broker could be setting it aside just now.
        old = (
            path
            for path in aside
            if aside[path] < before and path not in kept and path not in placed
        )
        bucket.delete(f"{_ASIDE}/{digest}" for digest in old)
        at_once(set_aside, [path for path in placed if path not in kept and placed[path] < before])

    def has(self, digest: str) -> bool:
        return is_digest(digest) and (
            self._own(digest).exists() or self._bucket.has(self.key(digest))
        )

    def lay_out(self, files: Mapping[str, str], folder: Path) -> None:
        at_once(self.path, {*files.values()})
        super().lay_out(files, folder)

    def share(self, digests: Collection[str]) -> None:
        def send(digest: str) -> None:
            if not self._bucket.has(self.key(digest)):
                self._bucket.put(self.key(digest), self.path(digest))

        at_once(send, digests)


class SharedDatasets(_InBucket):
    """The folder is only for staging, so that destroying a dataset leaves no copy on any broker."""

    def has(self, digest: str) -> bool:
        return is_digest(digest) and self._bucket.has(self.key(digest))

    def size(self, digest: str) -> int:
        return self._bucket.size(self.key(digest))

    def open(self, digest: str) -> IO[bytes]:
        return self._bucket.open(self.key(digest))

    def piece(self, digest: str, start: int, size: int) -> bytes:
        return self._bucket.piece(self.key(digest), start, size)

    def prepare(self, staged: Path, digest: str) -> None:
        self._bucket.put(f"unclaimed/{digest}", b"")
        self._bucket.put(self.key(digest), staged)
        staged.unlink()

    def adopt_for_now(self, staged: Path, digest: str = "") -> str:
        if staged.exists():
            self.prepare(staged, digest := digest or digest_of(staged))
        return digest

    def adopt_all_for_now(self, staged: Sequence[tuple[Path, str]]) -> None:
        at_once(lambda blob: self.adopt_for_now(*blob), staged)

    def unclaimed(self) -> dict[str, float]:
        return self._listed("unclaimed")

    def settle(self, digests: Iterable[str]) -> None:
        self._bucket.delete(f"unclaimed/{digest}" for digest in digests)

    def discard(self, digest: str) -> None:
        """A transaction cannot wait for the bucket. See `unused_blobs` for what stands in."""

    def purge(self, digests: Iterable[str]) -> None:
        self._bucket.delete(map(self.key, digests))

"""The worker's copies of images, and their measurement as they stand on its disk.

An image's files are hard links to blobs, so a base is held once, and a blob with no other link
belongs to no image.
"""

import errno
import os
import secrets
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from strongroom_host.blobs import Blobs, digest_of, is_digest
from strongroom_host.image.manifest import NAME, Manifest
from strongroom_host.worker.options import Options
from strongroom_manifests.gramine import FILES
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.text import format_size

# A file's change time is coarse, so a hash is kept only if the file was already this old.
_SETTLED_NS = 1_000_000_000


@dataclass(frozen=True)
class LocalImage:
    folder: Path
    manifest: Manifest

    @property
    def files(self) -> Path:
        return self.folder / FILES


def _state(path: Path | str) -> tuple[int, ...]:
    status = os.lstat(path)
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Images:
    def __init__(
        self,
        folder: Path,
        download: Callable[[str, str], Iterable[bytes]],
        limit: int = Options.cache_bytes,
    ) -> None:
        """`download` is given the digests of an image and of one of its files."""
        self._folder, self._download, self._limit = folder / "images", download, limit
        self._folder.mkdir(parents=True, exist_ok=True)
        self._blobs = Blobs(folder / "blobs", cache=True)  # checked at every use
        self._blobs.sweep()
        # One image is fetched at a time, and meanwhile those that are here can be launched.
        self._fetching, self._lock = threading.Lock(), threading.Lock()
        self._in_use: Counter[str] = Counter()
        self._wanted: set[str] = set()  # the blobs of the image that is being fetched
        self._size = 0  # of all blobs, with those on their way
        self._manifest = lru_cache(32)(self._read_manifest)
        self._hashes: dict[tuple[int, ...], tuple[tuple[int, ...], str]] = {}
        # Each file and folder of an image that was whole. A folder changes with its listing.
        self._whole: dict[Path, dict[str, tuple[int, ...]]] = {}
        self._clear_up()
        self._reserve(0)

    @contextmanager
    def using(self, digest: str) -> Iterator[LocalImage]:
        """`get`, and keep it from being evicted."""
        with self._lock:
            self._in_use[digest] += 1
        try:
            yield self.get(digest)
        finally:
            with self._lock:
                self._in_use -= Counter([digest])

    def get(self, digest: str) -> LocalImage:
        """Fetch the image if need be, and check it. A spoiled copy is discarded."""
        folder = self._folder / self._blobs.path(digest).name
        if not folder.exists():
            with self._fetching:
                if not folder.exists():
                    self._bring(digest, folder)
        with suppress(OSError):
            os.utime(folder)  # the order of eviction, which so outlasts a restart
        try:
            if self._hash(folder / NAME) != digest:
                raise FileNotFoundError
        except OSError:
            raise self._discard(folder, NAME) from None
        image = LocalImage(folder, self._manifest(digest))
        self.check(image)
        return image

    def check(self, image: LocalImage) -> None:
        """Exactly the listed files are there, each with its listed hash."""
        with suppress(OSError, KeyError):
            if all(_state(path) == state for path, state in self._whole[image.folder].items()):
                return
        began, states = time.time_ns(), dict[str, tuple[int, ...]]()
        unseen = dict(image.manifest.files)
        start = len(str(image.files)) + 1
        for folder, folders, names in os.walk(image.files):
            with suppress(OSError):
                states[folder] = _state(folder)
            links = [name for name in folders if os.path.islink(f"{folder}/{name}")]
            for path in (f"{folder}/{name}" for name in (*names, *links)):
                try:
                    states[path] = _state(path)
                    intact = unseen.pop(path[start:]) == self._hash(path)
                except (KeyError, OSError):
                    intact = False
                if not intact:
                    raise self._discard(image.folder, path[start:])
        if unseen:
            raise self._discard(image.folder, min(unseen))
        if all(state[-1] < began - _SETTLED_NS for state in states.values()):
            self._whole[image.folder] = states

    def _read_manifest(self, image: str) -> Manifest:
        def read(digest: str) -> bytes:
            return self._fetch(image, digest).read_bytes()

        return Manifest(read(image), read)

    def _bring(self, image: str, folder: Path) -> None:
        try:
            try:
                self._lay_out(image, folder)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise
                with self._lock:
                    while self._evict():
                        pass
                    self._clear_up()
                self._lay_out(image, folder)
        finally:
            with self._lock:
                self._wanted = set()
                self._clear_up()

    def _lay_out(self, image: str, folder: Path) -> None:
        self._wanted.add(image)
        files = {f"{FILES}/{path}": digest for path, digest in self._manifest(image).files.items()}
        self._wanted = {image, *files.values()}
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(partial(self._fetch, image), self._wanted))
        with self._blobs.staging() as staging:
            self._blobs.lay_out(files | {NAME: image}, staging / "new")
            for path in self._manifest(image).folders:
                (staging / "new" / FILES / path).mkdir(parents=True, exist_ok=True)
            (staging / "new").rename(folder)

    def _fetch(self, image: str, digest: str) -> Path:
        def pieces() -> Iterator[bytes]:
            for piece in self._download(image, digest):
                self._reserve(len(piece))
                yield piece

        path = self._blobs.path(digest)
        cached = path.exists() and self._hash(path) == digest
        if not cached and self._blobs.put(pieces()) != digest:
            raise StrongroomError(Code.IMAGE_CHANGED, f"The broker's copy of {digest} is damaged.")
        return path

    def _reserve(self, size: int) -> None:
        with self._lock:
            while self._size + size > self._limit:
                if not self._evict():
                    message = f"Images in use need more than --cache {format_size(self._limit)}."
                    raise StrongroomError(
                        Code.STORAGE_FAILED, message, "Raise the worker's --cache."
                    )
                self._size -= self._drop_blobs()
            self._size += size

    def _evict(self) -> bool:
        """The image that was launched longest ago, of those that no enclave has."""
        idle = [folder for folder in self._folder.iterdir() if folder.name not in self._in_use]
        if idle:
            self._remove(min(idle, key=lambda folder: folder.stat().st_mtime_ns))
        return bool(idle)

    def _remove(self, folder: Path) -> None:
        """Renamed first, so that a crash leaves no half of an image."""
        self._whole.pop(folder, None)
        with suppress(FileNotFoundError):
            shutil.rmtree(folder.rename(folder.with_name(secrets.token_hex(8))))

    def _drop_blobs(self) -> int:
        """Those of no image. Says how many bytes that freed."""
        freed = 0
        for path in map(self._blobs.path, {*self._blobs.digests()} - self._wanted):
            if (status := path.lstat()).st_nlink == 1:
                path.unlink()
                self._hashes.pop((status.st_dev, status.st_ino), None)
                freed += status.st_size
        return freed

    def _clear_up(self) -> None:
        """While nothing is on its way."""
        for folder in [child for child in self._folder.iterdir() if not is_digest(child.name)]:
            shutil.rmtree(folder, ignore_errors=True)
        self._drop_blobs()
        self._size = sum(
            self._blobs.path(digest).lstat().st_size for digest in self._blobs.digests()
        )

    def _hash(self, path: Path | str) -> str:
        now, state = time.time_ns(), _state(path)
        file = state[:2]  # its device and inode
        known_state, digest = self._hashes.get(file, (None, ""))
        if known_state != state:
            digest = digest_of(Path(path)) if Path(path).is_file() else ""
            if state[-1] < now - _SETTLED_NS:
                self._hashes[file] = state, digest
        return "" if os.path.islink(path) else digest

    def _discard(self, folder: Path, path: str) -> StrongroomError:
        with self._lock, suppress(OSError):
            self._remove(folder)
        return StrongroomError(Code.IMAGE_CHANGED, f"{path!r} does not match its image's manifest.")

"""The worker's copies of images, and their measurement as they stand on its disk."""

import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from strongroom_host.blobs import Blobs, digest_of
from strongroom_host.image.manifest import NAME, Manifest
from strongroom_manifests.gramine import FILES
from strongroom_proto.errors import Code, StrongroomError

# A file's change time is coarse, so a hash is kept only if the file was already this old.
_SETTLED_NS = 1_000_000_000


@dataclass(frozen=True)
class LocalImage:
    folder: Path
    manifest: Manifest

    @property
    def files(self) -> Path:
        return self.folder / FILES


def _state(path: str) -> tuple[int, ...]:
    it = os.lstat(path)
    return it.st_dev, it.st_ino, it.st_size, it.st_mtime_ns, it.st_ctime_ns


class Images:
    def __init__(self, folder: Path, download: Callable[[str], Iterable[bytes]]) -> None:
        self._folder, self._download = folder / "images", download
        self._folder.mkdir(parents=True, exist_ok=True)
        self._blobs = Blobs(folder / "blobs", cache=True)  # checked at every use
        self._blobs.sweep()
        self._lock = threading.Lock()
        self._manifest = lru_cache(32)(self._read_manifest)
        self._hashes: dict[tuple[int, int], tuple[tuple[int, ...], str]] = {}
        # Each file and folder of an image that was whole. A folder changes with its listing.
        self._whole: dict[Path, dict[str, tuple[int, ...]]] = {}

    def get(self, digest: str) -> LocalImage:
        """Fetch the image if need be, and check it. A spoiled copy is discarded."""
        folder = self._folder / self._blobs.path(digest).name
        with self._lock:
            if not folder.exists():
                self._lay_out(digest, folder)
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
            if all(_state(path) == it for path, it in self._whole[image.folder].items()):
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
        if all(it[-1] < began - _SETTLED_NS for it in states.values()):
            self._whole[image.folder] = states

    def _read_manifest(self, digest: str) -> Manifest:
        return Manifest(self._fetch(digest).read_bytes(), lambda it: self._fetch(it).read_bytes())

    def _lay_out(self, digest: str, folder: Path) -> None:
        files = {f"{FILES}/{path}": it for path, it in self._manifest(digest).files.items()}
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(self._fetch, {digest, *files.values()}))
        with self._blobs.staging() as staging:
            self._blobs.lay_out(files | {NAME: digest}, staging / "new")
            (staging / "new").rename(folder)

    def _fetch(self, digest: str) -> Path:
        path = self._blobs.path(digest)
        cached = path.exists() and self._hash(path) == digest
        if not cached and self._blobs.put(self._download(digest)) != digest:
            raise StrongroomError(Code.IMAGE_CHANGED, f"The broker's copy of {digest} is damaged.")
        return path

    def _hash(self, path: Path | str) -> str:
        now, it = time.time_ns(), os.lstat(path)
        file, state = (it.st_dev, it.st_ino), (it.st_size, it.st_mtime_ns, it.st_ctime_ns)
        known_state, digest = self._hashes.get(file, (None, ""))
        if known_state != state:
            digest = digest_of(Path(path)) if Path(path).is_file() else ""
            if it.st_ctime_ns < now - _SETTLED_NS:
                self._hashes[file] = state, digest
        return "" if os.path.islink(path) else digest

    def _discard(self, folder: Path, path: str) -> StrongroomError:
        with self._lock:
            shutil.rmtree(folder, ignore_errors=True)
        return StrongroomError(Code.IMAGE_CHANGED, f"{path!r} is not as its image's manifest says.")

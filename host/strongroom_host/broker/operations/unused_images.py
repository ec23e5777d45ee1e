"""Finds, and deletes, the image blobs that no version of an agent and no base needs."""

import hashlib
import json
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from strongroom_host.blobs import Blobs
from strongroom_host.broker.core.governance import agent_deletion
from strongroom_host.broker.core.records.catalog import AgentVersion
from strongroom_host.broker.core.transaction import BROKER
from strongroom_host.broker.store.store import Store
from strongroom_host.image.base import Base
from strongroom_host.image.manifest import Manifest
from strongroom_proto.errors import Code, StrongroomError


class Unreadable(StrongroomError):
    def __init__(self, digest: str, needed: set[str]) -> None:
        message = (
            f"The image file {digest} is missing or damaged, so no unused image files are "
            "collected."
        )
        super().__init__(Code.DATA_CORRUPT, message, "Restore it from a backup.")
        self.needed = needed  # at least


class Needed:
    """Each manifest is read once, and again only after a version has been deleted. It blocks."""

    def __init__(self, store: Store, bases: Collection[str], without: str = "") -> None:
        self._store, self._bases = store, bases
        self._without = without  # an image to take as deleted
        self._opened, self._needed = set[str](), set[str]()
        self._turn = threading.Lock()
        self.images = set[str]()  # as of the last call

    def __call__(self) -> set[str]:
        with self._turn:  # two chores share one
            return set(self._update())

    def _update(self) -> set[str]:
        versions = self._store.read(BROKER, lambda tx: tx.every(AgentVersion))
        live = [version for version in versions if not version.deleted]
        bases = {*self._bases, *self._store.images.pinned(), *(version.base for version in live)}
        if not self.images <= (images := {version.image for version in live} - {self._without}):
            self._opened, self._needed = set(), set()
        self.images = images
        self._needed |= bases | images
        for digest in bases - self._opened:
            self._open(digest, lambda data: Base.parse(data).layer.files.values())
        for digest in images - self._opened:
            self._open(digest, lambda data: Manifest(data, self._read).blobs)
        return self._needed

    def _open(self, digest: str, files_of: Callable[[bytes], Iterable[str]]) -> None:
        self._needed.update(files_of(self._read(digest)))
        self._opened.add(digest)

    def _read(self, digest: str) -> bytes:
        with suppress(FileNotFoundError):
            if hashlib.sha256(data := self._store.images.read(digest)).hexdigest() == digest:
                return data
        raise Unreadable(digest, self._needed | {digest})


def collect_folder(images: Blobs, needed: Needed, before: float) -> None:
    """In a cluster, the folder is this broker's cache."""
    needed()  # the slow part, for which no build should wait
    try:
        with images.locked(alone=True):
            _remove(images, images.unused(needed(), before))
    except BlockingIOError:
        raise StrongroomError(Code.BUSY, "An agent is being built.") from None


def remove_at_once(store: Store, bases: Collection[str], digests: set[str]) -> None:
    """From this broker's folder. During a build they are left for `collect_folder`."""
    (needed := Needed(store, bases))()
    with suppress(BlockingIOError), store.images.locked(alone=True):
        _remove(store.images, digests - needed())


def _remove(images: Blobs, unused: set[str]) -> None:
    notes = {key: (digest, *_layer(images, digest)) for key, digest in images.remembered().items()}
    unused -= {file for _, files, lasting in notes.values() if lasting for file in files or ()}
    for key, (digest, files, _) in notes.items():
        if files is None or not unused.isdisjoint(files):
            images.forget(key)
        else:
            unused.discard(digest)
    images.remove(unused)


def _layer(images: Blobs, digest: str) -> tuple[list[str] | None, bool]:
    """The files that a build has remembered, and whether they stay while nothing uses them."""
    with suppress(FileNotFoundError, ValueError, KeyError):
        note = json.loads(images.read(digest))
        return [*note["files"].values()], bool(note.get("lasting"))
    return None, False


def files_of(store: Store, bases: Collection[str], version: AgentVersion) -> agent_deletion.Files:
    """For deleting it. It blocks, to read the manifest of every version."""
    needed = (others := Needed(store, bases, without=version.image))()
    try:
        manifest = Manifest(store.images.read(version.image), store.images.read)
        blobs, source = manifest.blobs, manifest.source
    except FileNotFoundError:  # the rest are then collected as unused
        blobs, source = {version.image}, {}
    kept = sorted(path for path, digest in source.items() if digest in needed)
    return agent_deletion.Files(blobs - needed, kept, others.images)

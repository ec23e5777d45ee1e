"""This machine's own bases and built files, for work that needs no broker."""

import hashlib
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

from strongroom_host.blobs import Blobs, is_digest
from strongroom_host.gramine import Gramine
from strongroom_host.image import capture, installation
from strongroom_host.image.base import Base
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import MAX_BASE, check_at_most
from strongroom_proto.private import write_private


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder, self.blobs = folder, Blobs(folder)
        self._marks = folder / "bases"
        self._marks.mkdir(exist_ok=True)

    def bases(self) -> list[str]:
        """Newest first."""
        return [
            mark.name
            for mark in sorted(self._marks.iterdir(), key=lambda mark: -mark.stat().st_mtime)
        ]

    def make_base(self, gramine: Gramine | None) -> str:
        return self._vouch(self._mark(capture.capture_base(self.blobs, gramine)))

    def own_base(self, gramine: Gramine | None) -> str:
        """The base of this installation, made again only when that has changed."""
        key = f"{installation.release_key()}-{installation.system_key(gramine)}"
        # Not among what the blobs remember, which a broker of `dev` clears when it tidies.
        note = self.folder / "installations" / key
        if not note.exists() or not self.blobs.has(digest := note.read_text()):
            note.parent.mkdir(exist_ok=True)
            write_private(note, (digest := self.make_base(gramine)).encode())
        return self._vouch(digest)

    def take_base(self, digest: str, fetch: Callable[[str], bytes]) -> str:
        if digest not in self.bases():
            copy_base(digest, fetch, self.blobs)
        return self._mark(digest)

    def export_base(self, digest: str, path: Path) -> None:
        """A zip of files named by their SHA-256, the base's own description first."""
        files = sorted(set(Base.load(self.blobs, digest).layer.files.values()))
        with zipfile.ZipFile(path, "x") as archive:
            for name in (digest, *files):
                archive.writestr(zipfile.ZipInfo(name), self.blobs.read(name), zipfile.ZIP_DEFLATED)

    def import_base(self, path: Path) -> str:
        """No name in the file becomes a path, and each member is checked against its hash."""
        try:
            with zipfile.ZipFile(path) as archive:
                check_at_most(
                    sum(member.file_size for member in archive.infolist()), MAX_BASE, "The base"
                )
                if not is_digest(digest := archive.namelist()[0]):
                    raise KeyError
                return self._vouch(self.take_base(digest, archive.read))
        except (zipfile.BadZipFile, zlib.error, KeyError, IndexError, EOFError):
            message = f"{path} is not a complete exported base."
            raise StrongroomError(
                Code.INVALID_ARGUMENT, message, "Export it again with `strongroom base export`."
            ) from None

    def vouches_for(self, digest: str) -> bool:
        """Whether it was made here or imported by a person, and not just taken from a broker."""
        return (self.folder / "vouched" / digest).exists() and self.blobs.has(digest)

    def _vouch(self, digest: str) -> str:
        (self.folder / "vouched").mkdir(exist_ok=True)
        (self.folder / "vouched" / digest).touch()
        return digest

    def _mark(self, digest: str) -> str:
        self.blobs.pin(digest)
        (self._marks / digest).touch()
        return digest


def copy_base(digest: str, fetch: Callable[[str], bytes], blobs: Blobs) -> None:
    def checked(sha256: str) -> bytes:
        if hashlib.sha256(data := fetch(sha256)).hexdigest() != sha256:
            message = f"A file of the base {digest} does not have its listed hash."
            raise StrongroomError(Code.IMAGE_CHANGED, message, "Get a fresh copy of the base.")
        return data

    description = checked(digest)
    for sha256 in Base.parse(description).layer.files.values():
        if not blobs.has(sha256):
            blobs.put(checked(sha256))
    blobs.put(description)

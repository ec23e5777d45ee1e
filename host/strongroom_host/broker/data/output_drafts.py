"""What an enclave writes, sealed as it arrives. No plaintext touches the broker's disk."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path

from strongroom_host.blobs import Blobs, at_once
from strongroom_host.broker.core.records.catalog import Segment
from strongroom_host.broker.core.runs import outputs
from strongroom_proto import limits
from strongroom_proto.errors import Code, StrongroomError
from strongroom_wire.age.header import write_header
from strongroom_wire.age.keys import Recipient
from strongroom_wire.age.payload import CHUNK, NONCE_SIZE, Payload
from strongroom_wire.frames import ProtocolError

# The agent chose the paths and the sizes, so neither message has any.
_BAD_PATH = (
    Code.RESULT_INVALID,
    "The agent created a file whose path is not allowed in a dataset.",
    "An output is one file, or a folder of relative paths without '..' or control characters.",
)
_TOO_MUCH = (
    Code.DISK_LIMIT,
    "The agent was stopped for writing too much to its outputs.",
    f"Keep to {limits.MAX_OUTPUT_FILES} files, and to the broker's setting `output_bytes`.",
)


class SealedFile:
    def __init__(self, blobs: Blobs, staged: Path, recipient: Recipient) -> None:
        self._blobs = blobs
        self._staged, self._key, self._nonce = staged, os.urandom(16), os.urandom(NONCE_SIZE)
        self._payload, self._chunks = Payload(self._key, self._nonce), 0
        self._pending, self._sealed = b"", hashlib.sha256()
        self.size, self.digest = 0, hashlib.sha256()
        self._append(head := write_header((recipient.wrap(self._key),), self._key) + self._nonce)
        self._offset = len(head)

    def write(self, data: bytes) -> None:
        self.size += len(data)
        self.digest.update(data)
        data = self._pending + data
        whole = max(len(data) - 1, 0) // CHUNK * CHUNK  # the last chunk is sealed differently
        self._append(b"".join(self._seal(data[at : at + CHUNK]) for at in range(0, whole, CHUNK)))
        self._pending = data[whole:]

    def finish(self) -> None:
        self._append(self._seal(self._pending, last=True))
        self._blobs.prepare(self._staged, self._sealed.hexdigest())

    def _seal(self, chunk: bytes, last: bool = False) -> bytes:
        self._chunks += 1
        return self._payload.seal(self._chunks - 1, chunk, last=last)

    def _append(self, sealed: bytes) -> None:
        self._sealed.update(sealed)
        if sealed:
            self._blobs.append(self._staged, sealed)

    def adopt(self) -> None:
        self._blobs.adopt_for_now(self._staged, self._sealed.hexdigest())

    def segment(self, path: str) -> Segment:
        secrets = self._key + self._nonce + self.digest.digest()
        return Segment(path, self._sealed.hexdigest(), self._offset, self.size, secrets)


class Drafts:
    """One run's outputs, until policy has let them be kept."""

    def __init__(
        self, blobs: Blobs, folder: Path, recipients: Mapping[str, Recipient], room: int
    ) -> None:
        self._blobs = blobs
        self._folder, self._recipients, self._room, self._count = folder, recipients, room, 0
        self.files: dict[str, dict[str, SealedFile]] = {}  # a lone file has an empty path

    def write(self, name: str, path: str, data: bytes) -> None:
        if name not in self._recipients:
            raise ProtocolError("the enclave wrote an output that it was not given")
        files = self.files.setdefault(name, {})
        self._room, self._count = self._room - len(data), self._count + (path not in files)
        if self._room < 0 or self._count > limits.MAX_OUTPUT_FILES:
            raise StrongroomError(*_TOO_MUCH)
        if path not in files:
            _require_tree([*files, path])
            staged = self._folder / str(self._count)
            files[path] = SealedFile(self._blobs, staged, self._recipients[name])
        files[path].write(data)

    def finish(self) -> outputs.Written:
        at_once(SealedFile.finish, self._every())
        return {
            name: [draft.segment(path) for path, draft in sorted(files.items())]
            for name, files in self.files.items()
        }

    def adopt(self) -> None:
        """In the transaction that keeps them: see `unused_blobs`."""
        for draft in self._every():
            draft.adopt()

    def _every(self) -> list[SealedFile]:
        return [draft for files in self.files.values() for draft in files.values()]

    def digests(self) -> dict[str, dict[str, str]]:
        return {
            name: {path: draft.digest.hexdigest() for path, draft in files.items()}
            for name, files in self.files.items()
        }


def _require_tree(paths: list[str]) -> None:
    """All but the last are known to be one."""
    *known, new = paths
    try:
        if new or known:
            limits.check_path(new)
    except StrongroomError:
        raise StrongroomError(*_BAD_PATH) from None
    if any(not path or path.startswith(f"{new}/") or new.startswith(f"{path}/") for path in known):
        raise StrongroomError(*_BAD_PATH)

"""Keeps the last checkpoint seen from a broker, and requires each later one to extend it."""

import hashlib
import math
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from strongroom._broker.connection import Connection
from strongroom._broker.profiles import default_home
from strongroom_attestation.log import merkle
from strongroom_attestation.log.checkpoint import Checkpoint, LogKey
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.pem import broker_of
from strongroom_proto.private import write_private
from strongroom_proto.text import decode
from strongroom_proto.v1.log_pb2 import GetCheckpointRequest, GetCheckpointResponse

_SECONDS = 30
_RECENT = 1  # second, for which a busy client does not read or write the file again


class Witness:
    def __init__(self, broker: Connection, home: str | os.PathLike[str] | None = None) -> None:
        """Profiles of one broker share what they have seen."""
        name = hashlib.sha256(broker_of(broker.credentials.ca).encode()).hexdigest()[:32]
        self._path = Path(home or default_home(), "checkpoints", f"{name}.txt")
        self._broker, self._lock = broker, threading.Lock()
        self._key: LogKey | None = None
        self._seen: Checkpoint | None = None  # all there is, where the folder cannot be written
        self._looked = -math.inf  # when it last compared with the file
        self._compared: str | None = None  # the file's text, while `_seen` is known to extend it

    @property
    def key(self) -> LogKey:
        self._key = self._key or _claimed(self._ask(0))
        return self._key

    def kept(self, note: str | None = None) -> list[Checkpoint]:
        """This process's, and any other's."""
        found = [*filter(None, [self._seen])]
        if note := self._note() if note is None else note:
            key = self.key
            try:
                found.append(key.open(note))
            except StrongroomError as error:
                raise self._alarm(error) from None
        return list(dict.fromkeys(found))

    def _note(self) -> str:
        with suppress(FileNotFoundError, NotADirectoryError):
            return decode(self._path.read_bytes(), str(self._path)).replace("\r\n", "\n") or "\n"
        return ""

    def look(self) -> Checkpoint:
        """Against this process's checkpoint and the saved one, which it then replaces."""
        with self._lock:
            new = self._extend(self.kept(note := self._note()))
            self._compared, self._looked = note, time.monotonic()
        self.save()
        return new

    def look_unless_recent(self) -> GetCheckpointRequest:
        """First, to give nothing to a broker that went back. Gives what to ask afterwards."""
        if time.monotonic() > self._looked + _RECENT:
            self.look()
        return GetCheckpointRequest(old_size=self._seen.size if self._seen else 0)

    def look_afterwards(self, answered: Mapping[int, GetCheckpointResponse] = {}) -> None:
        """At what was just done. A failure to look must not lose that.

        `answered` came with another reply, for a log of that size.
        """
        try:
            if time.monotonic() > self._looked + _RECENT:
                self.look()
            else:
                with self._lock:
                    self._extend([self._seen], answered)
        except StrongroomError as error:
            if error.code == Code.LOG_REWRITTEN:
                raise

    def save(self) -> None:
        """Unless another process has saved one since this one compared with the file."""
        with self._lock, suppress(OSError, StrongroomError):
            if self._seen and self._note() == self._compared != self._seen.note:
                self._path.parent.mkdir(mode=0o700, exist_ok=True)
                write_private(self._path, self._seen.note.encode())
                self._compared = self._seen.note

    def _extend(
        self,
        earlier: Sequence[Checkpoint | None],
        answered: Mapping[int, GetCheckpointResponse] = {},
    ) -> Checkpoint:
        for old in earlier or [None]:
            reply = answered.get(size := old.size if old else 0) or self._ask(size)
            try:
                # A key that was seen to be replaced is not believed again.
                key = self.key.later(old.signer) if old else self.key
                self._seen = new = key.open(reply.checkpoint)
                self._key = key.later(new.signer)
                if old:
                    merkle.verify_consistency(old.size, old.root, new.size, new.root, reply.proof)
            except StrongroomError as error:
                self._seen, self._compared, self._looked = old, None, -math.inf
                raise self._alarm(error) from None
        return new

    def accept(self, evidence: Path) -> tuple[Checkpoint, str]:
        """Takes the log as it now is, and says what was wrong with it, if anything was."""
        try:
            return self.look(), ""
        except StrongroomError as error:
            if error.code != Code.LOG_REWRITTEN or not self._path.exists():
                raise
            problem = error.message
        new = _claimed(reply := self._ask(0)).open(reply.checkpoint)
        with evidence.open("xb") as file:
            file.write(self._path.read_bytes())
            file.flush()
            os.fsync(file.fileno())
        write_private(self._path, new.note.encode())
        self._key, self._seen = new.signer, new
        return new, problem

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.look_unless_recent()
        try:
            yield
        finally:
            self.look_afterwards()
            self.save()

    def _ask(self, old_size: int) -> GetCheckpointResponse:
        with self._broker.errors():
            request = GetCheckpointRequest(old_size=old_size)
            reply = self._broker.log.GetCheckpoint(request, _SECONDS)
        self._key = self._key or _claimed(reply)
        return reply

    def _alarm(self, error: StrongroomError) -> StrongroomError:
        hint = (
            f"{self._path} is the evidence: show it to an auditor. If the broker was restored on "
            "purpose, check its grants again, and then run `strongroom log accept NEW_FILE`, "
            "which saves the evidence in NEW_FILE."
        )
        return StrongroomError(Code.LOG_REWRITTEN, error.message, hint)


def _claimed(reply: GetCheckpointResponse) -> LogKey:
    try:
        return LogKey.parse(reply.log_key, reply.successions)
    except ValueError as error:
        message = f"The broker's log key is not valid: {error}."
        raise StrongroomError(Code.PROOF_INVALID, message) from None

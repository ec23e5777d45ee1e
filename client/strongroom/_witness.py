"""Keeps the last checkpoint seen from a broker, and requires each later one to extend it."""

import hashlib
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from strongroom._connection import Connection
from strongroom._profiles import default_home
from strongroom_attestation.log import merkle
from strongroom_attestation.log.checkpoint import Checkpoint, LogKey
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.pem import broker_of
from strongroom_proto.private import write_private
from strongroom_proto.text import decode
from strongroom_proto.v1.log_pb2 import GetCheckpointRequest, GetCheckpointResponse

_SECONDS = 30


class Witness:
    def __init__(self, broker: Connection, home: str | os.PathLike[str] | None = None) -> None:
        """Profiles of one broker share what they have seen."""
        name = hashlib.sha256(broker_of(broker.credentials.ca).encode()).hexdigest()[:32]
        self._path = Path(home or default_home(), "checkpoints", f"{name}.txt")
        self._broker, self._lock = broker, threading.Lock()
        self._key: LogKey | None = None
        self._seen: Checkpoint | None = None  # all there is, where the folder cannot be written

    @property
    def key(self) -> LogKey:
        self._key = self._key or _claimed(self._ask(0))
        return self._key

    def kept(self) -> list[Checkpoint]:
        """This process's, and any other's."""
        return list(dict.fromkeys([*filter(None, [self._seen]), *self._saved()]))

    def _saved(self) -> list[Checkpoint]:
        with suppress(FileNotFoundError, NotADirectoryError):
            note = decode(self._path.read_bytes(), str(self._path)).replace("\r\n", "\n")
            key = self.key
            try:
                return [key.open(note)]
            except StrongroomError as error:
                raise self._alarm(error) from None
        return []

    def look(self) -> Checkpoint:
        with self._lock:
            earlier: list[Checkpoint | None] = [*self.kept()]
            for old in earlier or [None]:
                reply = self._ask(old.size if old else 0)
                try:
                    # A key that was seen to be replaced is not believed again.
                    key = self.key.later(old.signer) if old else self.key
                    self._seen = new = key.open(reply.checkpoint)
                    self._key = key.later(new.signer)
                    if old:
                        merkle.verify_consistency(
                            old.size, old.root, new.size, new.root, reply.proof
                        )
                except StrongroomError as error:
                    self._seen = old
                    raise self._alarm(error) from None
            if all(it.size < new.size for it in self._saved()):  # another process may be ahead
                with suppress(OSError):
                    self._path.parent.mkdir(mode=0o700, exist_ok=True)
                    write_private(self._path, new.note.encode())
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
        """Looks first, to give nothing to a broker that went back, and last, at the change."""
        self.look()
        try:
            yield
        finally:
            try:
                self.look()
            except StrongroomError as error:  # a failure to look must not lose what was done
                if error.code == Code.LOG_REWRITTEN:
                    raise

    def _ask(self, old_size: int) -> GetCheckpointResponse:
        with self._broker.errors():
            request = GetCheckpointRequest(old_size=old_size)
            reply: GetCheckpointResponse = self._broker.log.GetCheckpoint(request, _SECONDS)
        self._key = self._key or _claimed(reply)
        return reply

    def _alarm(self, error: StrongroomError) -> StrongroomError:
        hint = (
            f"{self._path} is the evidence: show it to an auditor. If the broker was restored on "
            "purpose, check its grants again, and then run `strongroom log accept FILE`."
        )
        return StrongroomError(Code.LOG_REWRITTEN, error.message, hint)


def _claimed(reply: GetCheckpointResponse) -> LogKey:
    try:
        return LogKey.parse(reply.log_key, reply.successions)
    except ValueError as error:
        message = f"The broker's log key is refused: {error}."
        raise StrongroomError(Code.PROOF_INVALID, message) from None

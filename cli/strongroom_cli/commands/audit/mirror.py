"""A monitor's own copy of the log, which only ever grows by what a checkpoint vouches for."""

import copy
import json
import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from pathlib import Path

from strongroom._audit import broker_log
from strongroom._broker.connection import Connection
from strongroom_attestation.log import merkle
from strongroom_attestation.log.checkpoint import Checkpoint
from strongroom_attestation.log.replay import Replay
from strongroom_cli.commands.audit import evidence
from strongroom_proto.errors import Code, StrongroomError


class Mirror:
    def __init__(self, path: Path, replay: Replay) -> None:
        self._path, self._replay = path, replay
        self._length = read = 0  # up to the last checkpoint; a crash may have left more
        self._tail: list[bytes] = []
        if path.stat().st_size:
            for line in evidence.lines_in(path):
                read += len(line)
                if re.fullmatch(rb'".+\\n"\s*', line):
                    self._length, self._tail = read, []
                elif line.endswith(b"\n") and line.strip():
                    self._tail.append(line.removeprefix(BOM_UTF8).rstrip())
            if not self._length and b'{"actor":"broker"' not in next(evidence.lines_in(path))[:20]:
                message = f"{path} is not a log, so it was not changed."
                raise StrongroomError(Code.ALREADY_EXISTS, message)
            for line in self._vouched():
                replay.read(line)

    @property
    def restores(self) -> list[str]:
        return self._replay.history.restores

    def catch_up(self, broker: Connection) -> Checkpoint:
        trial, size = copy.deepcopy(self._replay), self._replay.tree.size
        self._require_tail(broker, size)
        with self._path.open("r+b") as file:
            file.truncate(file.seek(self._length))
            if file.read(file.seek(max(self._length - 1, 0)) and 1) not in (b"", b"\n"):
                self._length += file.write(b"\n")
            try:
                for line in broker_log.brokers_lines(broker, size):
                    if line.startswith(b'"') and trial.tree.size == size:
                        return self._unchanged(line)
                    trial.read(line)
                    file.write(line)
                latest = trial.finish()
            except StrongroomError as error:
                file.truncate(self._length)
                if error.code == Code.LOG_REWRITTEN:
                    raise self._first_difference(broker) or error from None
                raise
            file.flush()
            os.fsync(file.fileno())
            self._replay, self._length = trial, file.tell()
        return latest

    def _require_tail(self, broker: Connection, size: int) -> None:
        """No checkpoint vouches for these entries, but they may be the last trace of a run."""
        theirs = broker_log.brokers_lines(broker, size)
        for index, own in enumerate(self._tail, size):
            if next(theirs, b"").rstrip() != own:
                message = f"The broker no longer has entry {index} as it is in {self._path}."
                raise StrongroomError(Code.LOG_REWRITTEN, message)
        self._tail = []

    def _unchanged(self, line: bytes) -> Checkpoint:
        own, latest = self._replay.finish(), self._replay.key.open(json.loads(line))
        merkle.verify_consistency(own.size, own.root, latest.size, latest.root, [])
        return latest

    def _vouched(self) -> Iterator[bytes]:
        left = self._length
        for line in evidence.lines_in(self._path) if left else ():
            if (left := left - len(line)) >= 0:
                yield line

    def _first_difference(self, broker: Connection) -> StrongroomError | None:
        theirs = (line for line in broker_log.brokers_lines(broker) if line.startswith(b"{"))
        ours = (line for line in self._vouched() if not line.startswith(b'"'))
        for index, own in enumerate(ours):
            if (line := next(theirs, None)) is None:
                return merkle.rolled_back(self._replay.tree.size, index)
            if line.rstrip() != own.rstrip():
                message = f"The log has forked: entry {index} is not the one in {self._path}."
                return StrongroomError(Code.LOG_REWRITTEN, message)
        return None

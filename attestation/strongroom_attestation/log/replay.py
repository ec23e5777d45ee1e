"""Replays a log from its first entry, as an export has it: a line for each entry or checkpoint."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from itertools import zip_longest
from typing import Any

from strongroom_attestation.log import merkle
from strongroom_attestation.log.checkpoint import Checkpoint, LogKey
from strongroom_attestation.log.history import Contradiction, History
from strongroom_proto.errors import Code, StrongroomError

MAX_LINE = 16 << 20
FORMAT = 1
LOG_KEY_ROTATED = "log_key.rotated"

Entry = dict[str, Any]


def checkpoint_line(note: str) -> bytes:
    return json.dumps(note).encode() + b"\n"


@dataclass
class Replay:
    """Raises LOG_REWRITTEN, naming the entry, at the first thing that an honest log cannot have."""

    key: LogKey  # the latest that is known
    seen_before: Iterable[Checkpoint] = ()
    saved: bool = False  # a file, which a later checkpoint may honestly outgrow
    tree: merkle.Tree = field(default_factory=merkle.Tree)
    last: Checkpoint | None = None

    def __post_init__(self) -> None:
        self._previous = ""
        self._roots: dict[int, set[bytes]] = {}
        for checkpoint in self.seen_before:
            self._roots.setdefault(checkpoint.size, set()).add(checkpoint.root)
            self.key = self.key.later(checkpoint.signer)
        self._rotations: list[tuple[int, bytes, object]] = []  # each tree handed over, and how
        self.history = History()

    def read(self, line: bytes) -> Entry | None:
        """The entry, if the line is one. Only a later checkpoint vouches for it."""
        line, index = line.removeprefix(b"\xef\xbb\xbf").rstrip(b"\r\n"), self.tree.size
        try:
            if isinstance(entry := json.loads(line) if line.strip() else None, str):
                self._vouch(self.key.open(entry))
            if isinstance(entry, str | None):
                return None
            self._follow(entry, index)
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            raise _rewritten(f"Entry {index} was edited or cut: it cannot be read.") from None
        self.tree.add(leaf := merkle.leaf_hash(line))
        self._previous = leaf.hex()
        if (roots := self._roots.pop(self.tree.size, None)) and roots != {self.tree.root()}:
            raise merkle.forked(self.tree.size)
        return dict(entry)

    def finish(self) -> Checkpoint:
        if not self.last or self.last.size != self.tree.size:
            message = f"The log is cut short: no checkpoint follows entry {self.tree.size - 1}."
            raise _rewritten(message)
        if self._roots:
            raise self._shorter(max(self._roots))
        return self.last

    def _shorter(self, size: int) -> StrongroomError:
        if not self.saved:
            return merkle.rolled_back(size, self.tree.size)
        message = (
            f"This copy of the log has {self.tree.size} entries, but a checkpoint has {size}. The "
            "copy is older than that checkpoint, or the log was rolled back."
        )
        return StrongroomError(Code.LOG_REWRITTEN, message, "Export the log again, and compare.")

    def _vouch(self, checkpoint: Checkpoint) -> None:
        size = self.tree.size
        if checkpoint.size > size:
            raise _rewritten(f"Entries {size} to {checkpoint.size - 1} were dropped.")
        if (checkpoint.size, checkpoint.root) != (size, self.tree.root()):
            message = f"Entry {size - 1} was edited, and some earlier entries may have been too."
            raise _rewritten(f"{message} The entries are not those that the checkpoint signs.")
        self.key = self.key.later(checkpoint.signer)
        known = [
            (handover.size, handover.root, handover.envelope(self.key.origin))
            for handover in self.key.history
            if handover.size < size
        ]
        for logged, signed in zip_longest(self._rotations, known):
            if logged != signed:
                raise _rewritten(
                    f"The log and its checkpoint's key disagree on whether the key was replaced "
                    f"at entry {min(key[0] for key in (logged, signed) if key)}."
                )
        self.last = checkpoint

    def _follow(self, entry: Entry, index: int) -> None:
        if entry["format"] != FORMAT:
            message = f"Entry {index} is in a newer format, or was edited."
            raise StrongroomError(Code.PROOF_INVALID, message, "Upgrade Strongroom.")
        if entry["index"] != index:
            message = f"Entry {index} was dropped or moved: entry {entry['index']:d} is there."
            raise _rewritten(message)
        if entry["previous"] != self._previous:
            message = f"Entry {index - 1} was edited: the next entry has another hash for it."
            raise _rewritten(message)
        time = datetime.fromisoformat(entry["time"])
        texts = [entry["image"], entry["mrenclave"]] if "image" in entry else []
        if not time.tzinfo or not all(isinstance(text, str) for text in texts):
            raise ValueError
        if entry["kind"] == LOG_KEY_ROTATED:
            self._rotations.append((index, self.tree.root(), entry["envelope"]))
        try:
            self.history.follow(entry, time)
        except Contradiction as contradiction:
            raise _rewritten(f"Entry {index} {contradiction}.") from None


def _rewritten(message: str) -> StrongroomError:
    return StrongroomError(Code.LOG_REWRITTEN, message)

"""A steward's folder: one small database, and the evidence of each fork that it has refused.

Every change is one transaction. So commands can run while the service does, and if two services are
started by mistake, they still cosign only one history.
"""

import hashlib
import json
import os
import sqlite3
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from strongroom_attestation.dcap.appraisal import Expectations
from strongroom_attestation.dcap.pki import INTEL_ROOT
from strongroom_attestation.receipt.documents import to_base64, write_document
from strongroom_attestation.sealing.council import SHARE_SIZE
from strongroom_attestation.sealing.messages import Witnessed
from strongroom_attestation.sealing.steward import Fork, Steward
from strongroom_host.blobs import is_digest, sync
from strongroom_host.broker.settings.broker import check_address
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import check_name
from strongroom_proto.private import write_private

DATABASE, FORKS = "steward.db", "forks"

_TOKEN_PREFIX = "strongroom-steward1-"  # noqa: S105 - not a secret
_private_key = lru_cache(1)(Ed25519PrivateKey.from_private_bytes)


@dataclass(frozen=True)
class Token:
    """Tells a steward where its broker is.

    It is not secret, and does not authenticate the broker.
    """

    address: str
    simulated_root: str = ""

    def __str__(self) -> str:
        return _TOKEN_PREFIX + urlsafe_b64encode(json.dumps(asdict(self)).encode()).decode()

    @classmethod
    def parse(cls, text: str) -> "Token":
        try:
            given = json.loads(urlsafe_b64decode(text.strip().removeprefix(_TOKEN_PREFIX)))
            token = cls(check_address(given["address"]), given["simulated_root"])
            if not token.simulated_root or is_digest(token.simulated_root):
                return token
        except (ValueError, TypeError, KeyError):
            pass
        message = "That is not a steward's token."
        raise StrongroomError(
            Code.INVALID_ARGUMENT,
            message,
            "Copy the whole token again, as `strongroom init --stewards` printed it.",
        )


class Record(msgspec.Struct, omit_defaults=True):
    """Everything that a steward stores."""

    format: int
    name: str
    simulation: bool
    private_key: bytes
    share: bytes
    statuses: list[str] = []  # TCB statuses that the steward accepts besides UpToDate
    advisories: list[str] = []
    machines: list[str] = []  # if any are listed, the broker must be on one of them
    root: str = ""
    addresses: list[str] = []
    approved: str = ""
    witnessed: Witnessed = Witnessed()

    @property
    def steward(self) -> Steward:
        """The steward's decision logic. Whatever it saves is written to this record."""
        return Steward(
            self.name,
            _private_key(self.private_key),
            self.share,
            bytes.fromhex(self.root),
            bytes.fromhex(self.approved),
            partial(setattr, self, "witnessed"),
            self.witnessed,
            Expectations(self.statuses, self.advisories, machines=self.machines),
        )

    def take(self, token: Token) -> None:
        if bool(token.simulated_root) != self.simulation:
            kinds = (
                ("a simulated broker", "real")
                if token.simulated_root
                else ("a real broker", "simulated")
            )
            message = "That token is for {}, and this steward is for {} ones.".format(*kinds)
            hint = "A steward that is made with --simulation serves only simulated brokers."
            raise StrongroomError(Code.ATTESTATION_REFUSED, message, hint)
        if self.root not in ("", root := token.simulated_root or INTEL_ROOT.hex()):
            message = "That token is for another broker than the one that this steward serves."
            hint = "Make a steward for each broker, each in its own STRONGROOM_HOME."
            raise StrongroomError(Code.CONFLICT, message, hint)
        self.root, self.addresses = root, [token.address]


class Home:
    def __init__(self, folder: Path) -> None:
        if not (folder / DATABASE).exists():
            message = f"There is no steward in {folder}."
            raise StrongroomError(Code.NOT_SET_UP, message, "Run `strongroom steward init`.")
        self.folder, self._database = folder, _connect(folder / DATABASE)

    @classmethod
    def create(cls, folder: Path, name: str, simulation: bool, wanted: Expectations) -> "Home":
        if (folder / DATABASE).exists():
            message = f"There is already a steward in {folder}."
            hint = "See `strongroom steward status`, or set STRONGROOM_HOME to another folder."
            raise StrongroomError(Code.ALREADY_EXISTS, message, hint)
        key, share = Ed25519PrivateKey.generate().private_bytes_raw(), os.urandom(SHARE_SIZE)
        accepted = [*wanted.statuses], [*wanted.advisories], [*wanted.machines]
        record = Record(1, check_name(name, "steward"), simulation, key, share, *accepted)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_private(draft := folder / ".new", b"")
        with closing(_connect(draft)) as database:
            database.execute("CREATE TABLE kept (name TEXT PRIMARY KEY, value BLOB NOT NULL)")
            database.execute("INSERT INTO kept VALUES ('record', ?)", [msgspec.json.encode(record)])
        draft.rename(folder / DATABASE)
        sync(folder)
        return cls(folder)

    def close(self) -> None:
        self._database.close()

    def read(self) -> Record:
        stored = self._get("record") or b""
        if json.loads(stored)["format"] != 1:
            message = "This steward's folder was written by a newer Strongroom."
            raise StrongroomError(Code.UNSUPPORTED, message, "Upgrade Strongroom.")
        return msgspec.json.decode(stored, type=Record)

    @contextmanager
    def changing(self) -> Iterator[Record]:
        """Saves the block's changes to the record durably when it ends, unless it raises."""
        try:
            with self._database:
                self._database.execute("BEGIN IMMEDIATE")
                before = msgspec.json.encode(record := self.read())
                yield record
                if (after := msgspec.json.encode(record)) != before:
                    self._put("record", after)
        except sqlite3.Error as error:
            message = f"The steward cannot use {self.folder / DATABASE}: {error}."
            raise StrongroomError(Code.STORAGE_FAILED, message) from None

    @contextmanager
    def deciding(self) -> Iterator[Steward]:
        """Do not send the steward's answer until the block has ended, and its state is on disk."""
        with self.changing() as record:
            yield record.steward

    def note(self, name: str) -> Any:
        """Reads a note, or None.

        Notes are outside the record, and cosigning does not depend on them.
        """
        return json.loads(self._get(f"note {name}") or b"null")

    def keep_note(self, name: str, value: object) -> None:
        """Call it inside `changing`, which reports a failure to save."""
        self._put(f"note {name}", json.dumps(value).encode())

    def keep_evidence(self, fork: Fork) -> Path:
        """Saves a fork's evidence as JSON, and returns the path of the refused checkpoint beside
        it.
        """
        name = hashlib.sha256(fork.cosigned.digest + fork.refused.next.digest).hexdigest()[:16]
        if not (path := self.folder / FORKS / f"{name}.checkpoint").exists():
            path.parent.mkdir(exist_ok=True)
            evidence = write_document(
                "fork",
                time=datetime.now(UTC).isoformat(timespec="seconds"),
                problem=fork.message,
                cosigned=msgspec.structs.asdict(fork.cosigned),
                refused=msgspec.structs.asdict(fork.refused.next),
                proof=[*map(to_base64, fork.refused.proof)],
            )
            write_private(path.with_suffix(".json"), evidence)
            write_private(path, fork.refused.next.note.encode())
        return path

    def forks(self) -> list[Path]:
        """The refused checkpoints, oldest first."""
        found = self.folder.glob(f"{FORKS}/*.checkpoint")
        return sorted(found, key=lambda path: path.stat().st_mtime)

    def _get(self, name: str) -> bytes | None:
        row = self._database.execute("SELECT value FROM kept WHERE name = ?", [name]).fetchone()
        return bytes(row[0]) if row else None

    def _put(self, name: str, value: bytes) -> None:
        self._database.execute("REPLACE INTO kept VALUES (?, ?)", [name, value])


def _connect(path: Path) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=30, isolation_level=None)
    database.execute("PRAGMA journal_mode=WAL")
    database.execute("PRAGMA synchronous=FULL")
    return database

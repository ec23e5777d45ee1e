"""Makes a backup: a tar of the broker's state at one moment, sealed as it is read.

Anyone can seal to a public recipient. So the tar ends with the SHA-256 of each member, and with
proof that the broker's log has the SHA-256 of that list.
"""

import hashlib
import io
import os
import tarfile
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import tomli_w

from strongroom_attestation.log import merkle
from strongroom_attestation.log.authority import Authority
from strongroom_attestation.mandate import sha256
from strongroom_attestation.receipt.documents import to_base64, write_document
from strongroom_host.broker.core.catalog import identities
from strongroom_host.broker.core.records.catalog import Dataset
from strongroom_host.broker.core.records.governance import Proposal
from strongroom_host.broker.core.records.installation import MasterKeys, Tail
from strongroom_host.broker.core.records.runs import Erasure
from strongroom_host.broker.core.transaction import BROKER, Actor, Transaction, new_id
from strongroom_host.broker.data import files as dataset_files
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.operations import audit
from strongroom_host.broker.operations.pieces import reader_of
from strongroom_host.broker.operations.unused_images import Needed, Unreadable
from strongroom_host.broker.settings.broker import NAME, Settings
from strongroom_host.broker.store import damage, log
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_host.broker.store.database import Damaged
from strongroom_host.broker.store.sqlite import Sqlite
from strongroom_host.broker.store.store import Store
from strongroom_host.broker.store.stores import DATABASE, DATASETS, IMAGES
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.limits import PIECE, check_path
from strongroom_proto.v1 import lifecycle_pb2 as pb
from strongroom_wire.age import files
from strongroom_wire.age.keys import Recipient

# The database is kept apart, so that unpacking by hand does not give a broker with no holds.
FOLDER, SNAPSHOT, INDEX = "broker", "snapshot.db", "files.tsv"
SUMS, PROOF = "SHA256SUMS", "proof.json"

RACED = Code.CONFLICT, "A dataset was destroyed during the backup.", "Make the backup again."

_SMALL = 1 << 20


@dataclass(frozen=True)
class _Moment:
    """What goes with the snapshot of the database."""

    masters: MasterKeys
    erased: tuple[int, int]
    files: dict[str, bytes | Path]


def _recipients_of(settings: Settings) -> list[Recipient]:
    """They were checked when the settings were read."""
    if not settings.backup_recipients:
        hint = "Set `backup_recipients` in broker.toml to what `age-keygen -y` prints, and restart."
        raise StrongroomError(Code.NOT_SET_UP, "The broker has no backup recipients.", hint)
    return [Recipient.parse(text.strip()) for text in settings.backup_recipients]


class Backup:
    def __init__(
        self, folder: Path, store: Store, keys: Keys, needed: Needed, actor: Actor
    ) -> None:
        self._folder, self._store, self._keys, self._needed = folder, store, keys, needed
        self._actor, self._summary = actor, pb.CreateBackupResponse.Summary(id=new_id("backup"))
        self._sums: dict[str, str] = {}

    def replies(self) -> Generator[pb.CreateBackupResponse, None, None]:
        """Blocks, so it is for a thread. Closing it deletes its copy of the database."""
        recipients = _recipients_of(self._store.settings)
        with self._store.datasets.staging() as staging:
            tar = self.pieces(staging / SNAPSHOT, recipients)
            sealed = reader_of(files.seal(reader_of(tar).read, *recipients))
            while data := sealed.read(PIECE):
                yield pb.CreateBackupResponse(data=data)
        yield pb.CreateBackupResponse(summary=self._summary)

    def _snapshot(self, target: Path) -> _Moment:
        """The keys on disk must be those that the copy needs."""
        store = self._store
        while True:
            moment = store.read(self._actor, _look, self._folder)
            store.database.snapshot(target)
            if store.read(self._actor, Authority).get(MasterKeys) == moment.masters:
                return moment
            target.unlink()

    def _images(self) -> set[str]:
        """What is unused is left out, as it may be collected at any moment."""
        try:
            return self._needed()
        except Unreadable as error:  # so nothing is being collected, and any blob may be needed
            return {*self._store.images.digests(), *error.needed}

    def pieces(self, snapshot: Path, recipients: list[Recipient]) -> Iterator[bytes]:
        store, summary = self._store, self._summary
        sealed_to = [sha256(recipient.encode()) for recipient in recipients]
        store.submit(self._actor, _begin, summary.id, sealed_to).result()
        moment = self._snapshot(snapshot)
        try:
            damage.require_sound(snapshot)
        except Damaged as error:
            raise store.database.found_damaged(error.cause) from None
        summary.log_size, index = _index(store, snapshot)
        # Blobs never change, and `_vouch` fails if any was deleted, so they are read at leisure.
        blobs = {f"{DATASETS}/{blob}": store.datasets for *_, blob in index}
        blobs |= {f"{IMAGES}/{digest}": store.images for digest in self._images()}
        for name, content in moment.files.items():
            yield from self._member(f"{FOLDER}/{name}", content)
        for name in sorted(blobs):
            digest = name.partition("/")[2]
            with suppress(FileNotFoundError):
                yield from self._member(f"{FOLDER}/{name}", blobs[name].open(digest))
            if self._sums.get(f"{FOLDER}/{name}") != digest:
                summary.damaged.append(name)
        # The keys go last, so that a backup that is given up has seldom sent them.
        lines = ("\t".join(map(str, row)) + "\n" for row in index)
        yield from self._member(INDEX, "".join(lines).encode())
        yield from self._member(SNAPSHOT, snapshot)
        sums = "".join(f"{digest}  {name}\n" for name, digest in self._sums.items()).encode()
        summary.fingerprint = hashlib.sha256(sums).hexdigest()
        yield from self._member(SUMS, sums)
        logged = store.submit(self._actor, self._vouch, moment).result()
        yield from self._member(PROOF, store.read(self._actor, self._proof, logged))
        yield bytes(2 * tarfile.BLOCKSIZE)

    def _member(self, name: str, content: bytes | Path | IO[bytes]) -> Iterator[bytes]:
        content = io.BytesIO(content) if isinstance(content, bytes) else content
        with content.open("rb") if isinstance(content, Path) else content as source:
            info, digest = tarfile.TarInfo(check_path(name)), hashlib.sha256()
            info.size = left = source.seek(0, os.SEEK_END)
            info.mode, info.mtime = 0o600, int(time.time())
            yield info.tobuf(tarfile.PAX_FORMAT)
            source.seek(0)
            while left:
                if not (piece := source.read(min(left, PIECE))):
                    raise StrongroomError(
                        Code.CONFLICT, f"{name} shrank during the backup.", "Make the backup again."
                    )
                digest.update(piece)
                left -= len(piece)
                yield piece
        yield bytes(-info.size % tarfile.BLOCKSIZE)
        self._sums[name] = digest.hexdigest()

    def _vouch(self, tx: Transaction, moment: _Moment) -> int:
        """Gives the index of its entry."""
        identities.require_live(tx, tx.actor.id)
        destructions, deletions = _erased(tx)
        if destructions != moment.erased[0]:
            raise StrongroomError(*RACED)
        if deletions != moment.erased[1]:
            message = "A version of an agent was deleted during the backup."
            raise StrongroomError(Code.CONFLICT, message, "Make the backup again.")
        summary = self._summary
        facts = {"fingerprint": summary.fingerprint, "log_size": summary.log_size}
        tx.log("backup.finished", backup=summary.id, **facts)
        return tx.tail.size - 1

    def _proof(self, tx: StoreTransaction, index: int) -> bytes:
        proof = log.hashes(tx.rows, merkle.inclusion_ranges(index, index + 1))
        return write_document(
            "backup",
            entry=audit.batch(tx, index, index + 1)[0],
            proof=[to_base64(node) for node in proof],
            checkpoint=audit.checkpoint(tx, self._keys, index + 1),
        )


def _look(tx: Transaction, folder: Path) -> _Moment:
    """Small files are read now, so that keys on disk are those that the snapshot needs."""
    if tx.count(Erasure):
        message = "A destroyed dataset is still being erased, and a backup could hold some of it."
        raise StrongroomError(Code.BUSY, message)
    found = dict[str, bytes | Path]()
    credentials = _credential_files(tx.settings)
    for path in _other_files(folder, (IMAGES, DATASETS)):
        if any(map(path.samefile, credentials)):
            continue
        small = path.stat().st_size <= _SMALL
        found[path.relative_to(folder).as_posix()] = path.read_bytes() if small else path
    if tx.process.clustered:  # it is restored as an embedded broker, which can then move
        alone = tx.settings.model_dump(exclude={"database", "s3"})
        found[NAME] = tomli_w.dumps(alone).encode()
    return _Moment(tx.get(MasterKeys), _erased(tx), found)


def _credential_files(settings: Settings) -> list[Path]:
    """With one of these, whoever reads a backup could open it, or reach the live stores."""
    vault, pkcs11 = settings.custody.vault, settings.custody.pkcs11
    names = [vault.token_file] if vault else []
    names += [pkcs11.pin_file] if pkcs11 else []
    names += [settings.database.password_file] if settings.database else []
    names += [settings.s3.access_key_file, settings.s3.secret_key_file] if settings.s3 else []
    return [Path(name) for name in names if os.path.exists(name)]


def _other_files(folder: Path, apart: Iterable[str] = ()) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        name = path.name
        if name in apart or name.startswith((DATABASE, ".writing-")) or name.endswith(".lock"):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and name != "lost+found":
            yield from _other_files(path)


def _index(store: Store, snapshot: Path) -> tuple[int, list[tuple[str, int, str, str]]]:
    """The size of its log, and its segments. Those of unfinished uploads are left out."""
    with closing(Sqlite(snapshot)) as copy, copy.begin(write=False) as link:
        authority = store.authority_of(link)
        rows = link.rows("SELECT dataset_id, version, path, part, blob FROM segments")
    unfinished, proposed = dataset_files.unfinished(authority), authority.every(Proposal)
    stored = {row[:2] for row in rows} - {
        (proposal.dataset_id, proposal.waiting) for proposal in proposed
    }
    numbers = store.read(BROKER, dataset_files.numbers_of, stored)
    listed = sorted(
        (dataset.name, numbers.get((dataset_id, version), int(version)), path, part, blob)
        for dataset_id, version, path, part, blob in rows
        if version not in unfinished and (dataset := authority.find(Dataset, dataset_id))
    )
    size = authority.get(Tail).size
    return size, [(name, version, path, blob) for name, version, path, _, blob in listed]


def _begin(tx: Transaction, backup_id: str, recipients: list[str]) -> None:
    tx.next_number("backup")
    tx.log("backup.started", backup=backup_id, to=recipients)


def _erased(tx: Transaction) -> tuple[int, int]:
    """How many erasures there have been, and how many deletions of an agent's version."""
    return tx.last_number("erasure"), tx.last_number("deletion")

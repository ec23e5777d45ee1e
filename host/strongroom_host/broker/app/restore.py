"""Makes a broker's state folder from a backup: all of it, with everything held, or none."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import cast

import tomli_w
from sqlalchemy import select

from strongroom_host.blobs import sync
from strongroom_host.broker.app.installation import open_installation
from strongroom_host.broker.core.catalog import blocks, identities, pseudonyms
from strongroom_host.broker.core.governance import reconfirmation, restore_lock
from strongroom_host.broker.data import files
from strongroom_host.broker.operations import backup
from strongroom_host.broker.settings.broker import NAME, Settings
from strongroom_host.broker.store import damage, stores, tables
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_host.broker.store.database import Damaged
from strongroom_host.broker.store.sqlite import Sqlite
from strongroom_host.documents import read_toml, validate
from strongroom_host.locks import lock_or_refuse
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.private import write_private
from strongroom_proto.v1.identity_pb2 import RevokeIdentityRequest


@dataclass(frozen=True)
class Restored:
    fingerprint: str
    backed_up: datetime
    log_size: int
    address: str
    simulated: bool
    code: str = field(repr=False)  # with which an admin unlocks it
    damaged: list[str]  # the versions that lack a file, as NAME@VERSION


def restore(
    folder: Path,
    unpack: Callable[[Path], str],
    *,
    changes: dict[str, object],
    revoke: Sequence[str],
) -> Restored:
    """`unpack` puts a checked backup in the folder that it is given, and returns its fingerprint.

    `changes` are to the settings. `revoke` names identities that must not live again even for a
    moment, in which they could reconfirm.
    """
    with _workroom(folder) as room:
        fingerprint, draft = unpack(room), room / backup.FOLDER
        backed_up = _time_of_a_sound_one(room / backup.SNAPSHOT)
        (room / backup.SNAPSHOT).rename(draft / stores.DATABASE)
        draft.chmod(0o700)
        if changes:
            document = read_toml((draft / NAME).read_bytes(), NAME) | changes
            validate(Settings, document, "the options")
            write_private(draft / NAME, tomli_w.dumps(document).encode())
        with open_installation(draft) as opened:
            restored = opened.run(_mark, fingerprint, revoke, room / backup.SUMS, backed_up)
        sync(draft)
        draft.rename(folder)
    return restored


def _time_of_a_sound_one(snapshot: Path) -> datetime:
    """That of its last entry, as opening it may log an upgrade."""
    try:
        damage.require_sound(snapshot)
    except Damaged as error:
        message = f"The backup is refused: its database is damaged: {error.cause}."
        hint = "Nothing was restored. It was damaged before it was saved, so use an earlier backup."
        raise StrongroomError(Code.DATA_CORRUPT, message, hint) from None
    with closing(Sqlite(snapshot)) as copy, copy.begin(write=False) as link:
        last = select(tables.log.c.time).order_by(tables.log.c.seq.desc()).limit(1)
        return cast(datetime, link.connection.scalar(last))


def _damaged(tx: StoreTransaction, sums: Path) -> list[str]:
    """A blob's name is its SHA-256, and `sums` has been checked against what was unpacked."""
    listed = set(sums.read_text(encoding="utf-8").splitlines())
    unfinished = files.unfinished(tx)
    damaged = {
        (dataset_id, version)
        for dataset_id, version, blob in tx.rows("SELECT dataset_id, version, blob FROM segments")
        if version not in unfinished
        and f"{blob}  {backup.FOLDER}/{stores.DATASETS}/{blob}" not in listed
    }
    numbers = {place: pseudonyms.version_of(place[1]) for place in damaged}
    numbers |= files.numbers_of(tx, damaged)
    return sorted({f"{blocks.name_of(tx, place[0])}@{number}" for place, number in numbers.items()})


def _mark(
    tx: StoreTransaction, fingerprint: str, revoke: Sequence[str], sums: Path, backed_up: datetime
) -> Restored:
    tail, damaged = tx.tail, _damaged(tx, sums)
    tx.log("broker.restored", log_size=tail.size, log_root=tail.root.hex(), fingerprint=fingerprint)
    reconfirmation.after_a_restore(tx, backed_up)
    charges = tables.image_charges
    tx.execute(charges.delete().where(charges.c.until.is_not(None)))
    tx.execute(tables.brokers.delete())
    for name in dict.fromkeys(revoke):
        identities.revoke_identity(tx, RevokeIdentityRequest(name=name))
    facts = tail.size, tx.settings.local_address, tx.constants.simulated
    return Restored(fingerprint, backed_up, *facts, restore_lock.new_code(tx), damaged)


@contextmanager
def _workroom(folder: Path) -> Iterator[Path]:
    """Always the same one, so that each restore clears away what a killed one left."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    room, lock = folder.parent / ".restoring", os.open(folder.parent, os.O_RDONLY)
    with ExitStack() as afterwards:
        afterwards.callback(os.close, lock)
        message = f"Another restore is under way in {folder.parent}."
        lock_or_refuse(lock, message, "Wait for it to finish.")
        if os.path.lexists(folder):
            message = f"There is already a broker in {folder}."
            hint = "Stop it and move that folder away, or set STRONGROOM_HOME to another."
            raise StrongroomError(Code.ALREADY_EXISTS, message, hint)
        shutil.rmtree(room, ignore_errors=True)
        room.mkdir(mode=0o700)
        afterwards.callback(os.fsync, lock)
        afterwards.callback(shutil.rmtree, room)
        yield room

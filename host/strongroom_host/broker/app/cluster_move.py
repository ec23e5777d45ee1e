"""Moves an embedded broker into a cluster's stores. If it is cut short, it can be run again.

1. Blobs are copied, and read back.
2. All rows are copied in one transaction, which also logs the move.
3. The embedded database is set aside, so that the one log cannot go on in two places.
4. broker.toml names the stores.

From before step 2 commits, the embedded database has a mark with which no broker serves it.

A sealed broker's stores are only copied. Nothing here can write to its log, and nothing need: its
stewards would refuse whichever copy fell behind.
"""

import hashlib
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import tomli_w
from sqlalchemy import Connection, inspect, select

from strongroom_host.blobs import Blobs, at_once, sync
from strongroom_host.broker.app.assembly import Installation
from strongroom_host.broker.app.installation import exclusively, open_installation
from strongroom_host.broker.core.records.installation import Leaving, Tail
from strongroom_host.broker.core.runs import run_records, sessions
from strongroom_host.broker.keys.keyring import MASTER_KEYS
from strongroom_host.broker.settings.broker import NAME, Settings
from strongroom_host.broker.settings.cluster import Stores
from strongroom_host.broker.settings.sealed import SIMULATION, SealedSettings
from strongroom_host.broker.store import copying, log, stores, tables
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_host.broker.store.database import Database, Link
from strongroom_host.broker.store.sqlite import Sqlite
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.private import write_private

if TYPE_CHECKING:
    from strongroom_host.broker.store.bucket import Bucket
_SIZE = "SELECT max(seq) + 1 FROM log"


@dataclass(frozen=True)
class Moved:
    log_size: int
    log_root: str
    needed: list[str]  # by each broker, of the folder's files


def move(folder: Path, to: Stores, progress: Callable[[str], None]) -> Moved:
    chosen, own = Settings.load(folder), folder / stores.DATABASE
    if chosen.database and not own.exists():
        raise StrongroomError(
            Code.CONFLICT,
            "This broker is in a cluster already.",
            "Start it with `strongroom serve`.",
        )
    if own.exists() and not chosen.sealed:
        with open_installation(folder, moving=True):
            pass  # any upgrade takes the folder's lock itself
    with exclusively(folder):
        target, bucket = stores.open_shared(to.database, to.s3)
        with closing(target):
            if own.exists() or not (folder / stores.MOVED).exists():
                if chosen.sealed:
                    _copy_sealed(folder, chosen.sealed, target, bucket, progress)
                else:
                    with open_installation(folder, moving=True) as installation:
                        _copy(installation, target, bucket, progress)
                own.rename(folder / stores.MOVED)
                sync(folder)
            with closing(Sqlite(folder / stores.MOVED)) as old, old.begin(write=False) as source:
                size, root = _tree(source)
            with target.begin(write=False) as link:
                if not (
                    _tree(link) == (size, root) if chosen.sealed else _continues(link, size, root)
                ):
                    message = "That is not the database that this broker moved to."
                    raise StrongroomError(
                        Code.CONFLICT,
                        message,
                        "Give the settings of the database that it moved to.",
                    )
        document = chosen.model_dump() | to.model_dump()
        write_private(folder / NAME, tomli_w.dumps(document).encode())
        sync(folder)
    if chosen.sealed:
        own_files = (
            name for name in (chosen.sealed.public_cas, SIMULATION) if (folder / name).exists()
        )
        return Moved(size, root.hex(), [NAME, *own_files])
    return Moved(size, root.hex(), [NAME] + [MASTER_KEYS] * (chosen.custody.master_key == "file"))


def _tree(link: Link) -> tuple[int, bytes]:
    """Its log's size and root. A sealed broker's is empty until its first start."""
    has_a_log = inspect(link.connection).has_table(tables.log_nodes.name)
    size = has_a_log and link.rows(_SIZE)[0][0]
    return (size, log.hashes(link.rows, [(0, size)])[0]) if size else (0, b"")


def _copy_sealed(
    folder: Path,
    sealed: SealedSettings,
    target: Database,
    bucket: "Bucket",
    say: Callable[[str], None],
) -> None:
    with closing(Sqlite(folder / stores.DATABASE)) as own, own.begin(write=False) as source:
        with target.begin(write=False) as link:
            if (tree := _tree(source))[0] and _tree(link) == tree:
                return
            _require_empty(link.connection)
        named = {*source.connection.scalars(select(tables.segments.c.blob))}
        _copy_blobs(folder, sealed.origin, named, bucket, say)
        with target.begin() as link:
            _require_empty(link.connection)
            copying.copy(source.connection, link.connection)


def _copy_blobs(
    folder: Path, origin: str, named: set[str], bucket: "Bucket", say: Callable[[str], None]
) -> None:
    _claim(bucket, origin)
    images, datasets = stores.blobs_in(folder, None)
    for name, blobs, digests in (
        (stores.IMAGES, images, images.digests()),
        (stores.DATASETS, datasets, named),
    ):
        say(f"Copying {len(digests)} files of {name}.")
        at_once(partial(_send, bucket, name, blobs), digests)
    for digest in images.pinned():
        stores.blobs_in(folder, bucket)[0].pin(digest)


def _copy(
    installation: Installation, target: Database, bucket: "Bucket", say: Callable[[str], None]
) -> None:
    def settle(tx: StoreTransaction) -> set[str]:
        run_records.fail_unfinished(tx)
        sessions.end_all(tx)
        return {*tx.connection.scalars(select(tables.segments.c.blob))}

    def arrive(tx: StoreTransaction) -> None:
        if tx.tail != tail:
            raise StrongroomError(Code.CONFLICT, "The broker changed during the move.")
        tx.drop(tx.find(Leaving))
        tx.log("broker.moved", log_size=tail.size, log_root=tail.root.hex())

    store, named = installation.store, installation.run(settle)
    tail = store.last_seen.get(Tail)
    with target.begin(write=False) as link:
        if store.last_seen.find(Leaving) and _continues(link, tail.size, tail.root):
            return
        _require_empty(link.connection)
    _copy_blobs(installation.folder, store.constants.origin, named, bucket, say)
    say(f"Copying the database, with {tail.size} log entries.")
    with target.begin() as link:
        _require_empty(link.connection)
        with store.database.begin(write=False) as source:
            copying.copy(source.connection, link.connection)
        store.run_in(link, arrive)
        installation.run(lambda tx: tx.put(Leaving()))


def _send(bucket: "Bucket", kind: str, blobs: Blobs, digest: str) -> None:
    def is_there() -> bool:
        try:
            with bucket.open(f"{kind}/{digest}") as file:
                return hashlib.file_digest(file, "sha256").hexdigest() == digest
        except FileNotFoundError:
            return False

    if is_there():
        return
    if blobs.has(digest):
        bucket.put(f"{kind}/{digest}", blobs.path(digest))
    if not is_there():
        message = f"The broker's file {kind}/{digest} is missing or damaged, so nothing has moved."
        raise StrongroomError(
            Code.DATA_CORRUPT, message, "Restore the file from a backup, or destroy its dataset."
        )


def _claim(bucket: "Bucket", origin: str) -> None:
    """Two installations under one prefix would collect each other's blobs."""
    if not bucket.has(stores.ORIGIN):
        bucket.put(stores.ORIGIN, origin.encode())
    stores.require_own(bucket, origin)


def _require_empty(connection: Connection) -> None:
    if inspect(connection).get_table_names():
        message = "That database is not empty, so nothing has moved."
        raise StrongroomError(
            Code.ALREADY_EXISTS, message, "Create an empty database, and give its URL."
        )


def _continues(link: Link, size: int, root: bytes) -> bool:
    has_a_log = inspect(link.connection).has_table(tables.log_nodes.name)
    is_longer = has_a_log and (link.rows(_SIZE)[0][0] or 0) > size
    return is_longer and log.hashes(link.rows, [(0, size)]) == [root]

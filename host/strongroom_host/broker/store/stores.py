"""Where a broker keeps things: SQLite and its folder, or PostgreSQL and a bucket."""

from pathlib import Path
from typing import TYPE_CHECKING

from strongroom_host.blobs import Blobs
from strongroom_host.broker.settings.broker import Settings
from strongroom_host.broker.settings.cluster import BucketSettings, DatabaseSettings
from strongroom_host.broker.store.database import Database
from strongroom_host.broker.store.shared_blobs import SharedDatasets, SharedImages
from strongroom_host.broker.store.sqlite import Sqlite
from strongroom_proto.errors import Code, StrongroomError, extra

if TYPE_CHECKING:
    from strongroom_host.broker.store.bucket import Bucket

DATABASE, IMAGES, DATASETS = "broker.db", "images", "datasets"
MOVED = f"{DATABASE}.moved"
ORIGIN = "origin"  # the object that says whose a bucket's blobs are


def open_stores(folder: Path, settings: Settings) -> tuple[Database, "Bucket | None"]:
    embedded = (folder / DATABASE).exists()
    if settings.database and settings.s3 and not embedded:
        return open_shared(settings.database, settings.s3)
    if settings.database:
        message = f"broker.toml names a shared database, but {folder} has one of its own."
        hint = (
            "Move [database] and [s3] from broker.toml to another file, and run `strongroom "
            "cluster move FILE`."
        )
        raise StrongroomError(Code.CONFLICT, message, hint)
    if (folder / MOVED).exists() and not embedded:
        message = "This broker has moved to a cluster, but broker.toml does not name it."
        raise StrongroomError(Code.NOT_SET_UP, message, "Run `strongroom cluster move` again.")
    if not embedded:
        message = f"There is no broker database in {folder}."
        raise StrongroomError(Code.NOT_SET_UP, message, "Restore it from a backup.")
    return Sqlite(folder / DATABASE), None


def open_shared(database: DatabaseSettings, s3: BucketSettings) -> tuple[Database, "Bucket"]:
    with extra("postgresql", "[database]"):
        from strongroom_host.broker.store.postgresql import Postgresql
    with extra("s3", "[s3]"):
        from strongroom_host.broker.store.bucket import Bucket
    (bucket := Bucket(s3)).check()
    return Postgresql(database), bucket


def blobs_in(folder: Path, bucket: "Bucket | None") -> tuple[Blobs, Blobs]:
    """Images, and datasets."""
    if bucket:
        return SharedImages(folder / IMAGES, bucket), SharedDatasets(folder / DATASETS, bucket)
    return Blobs(folder / IMAGES), Blobs(folder / DATASETS)


def require_own(bucket: "Bucket", origin: str) -> None:
    if not bucket.has(ORIGIN) or bucket.piece(ORIGIN, 0, 200) != origin.encode():
        message = "That bucket and prefix do not hold this installation's files."
        raise StrongroomError(Code.CONFLICT, message, "Check `bucket` and `prefix` under [s3].")

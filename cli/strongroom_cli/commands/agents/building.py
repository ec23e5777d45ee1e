"""Building on this machine: its store of images, and getting a base into it."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

from strongroom._images import manifests, rebuilds
from strongroom._images.projects import gather
from strongroom_cli import progress
from strongroom_cli.arguments.options import wrong_usage
from strongroom_cli.invocation import connect, terminal
from strongroom_cli.machine import JailName, broker_folder, chosen_jail
from strongroom_host.blobs import Blobs, is_digest
from strongroom_host.gramine import find_gramine
from strongroom_host.image.base import Base
from strongroom_host.image.built import Image
from strongroom_host.image.manifest import Manifest
from strongroom_host.image.store import Store
from strongroom_proto.errors import Code, StrongroomError, extra, quoted
from strongroom_proto.v1 import agent_pb2 as pb


def local_store() -> Store:
    return rebuilds.local_store(terminal())


def brokers_bases() -> list[str]:
    """Those listed by the broker whose state is on this machine, if there is one."""
    from strongroom_host.broker.settings.broker import NAME

    if not (broker_folder() / NAME).exists():
        return []
    from strongroom_host.broker.app.default_base import listed_in

    return listed_in(broker_folder())


def _brokers_images() -> Blobs:
    """In a cluster, the folder has only what this broker has had to fetch."""
    from strongroom_host.broker.settings.broker import Settings
    from strongroom_host.broker.store import stores

    s3 = Settings.load(folder := broker_folder()).s3
    if not s3:
        return Blobs(folder / stores.IMAGES)
    with extra("s3", "[s3]"):
        from strongroom_host.broker.store.bucket import Bucket
    return stores.blobs_in(folder, Bucket(s3))[0]


def obtain_base(store: Store, wanted: str) -> str:
    """An exported file, or a digest. By default the local broker's, or else this machine's."""
    brokers_images = cache(_brokers_images)
    if wanted and Path(wanted).is_file():
        return store.import_base(Path(wanted))
    listed = brokers_bases()
    if not wanted and not listed:
        with progress.bar("Taking a base from this machine"):
            return store.own_base(find_gramine())
    matching = {
        digest for digest in (*store.bases(), *listed) if digest.startswith(wanted or listed[0])
    }
    if len(matching) == 1:
        digest = matching.pop()
        return store.take_base(digest, lambda blob: brokers_images().read(blob))
    try:
        if is_digest(wanted):
            with connect() as broker, progress.bar("Getting the base"):
                return store.take_base(wanted, manifests.downloader(broker))
    except StrongroomError as error:
        if error.code not in (Code.NOT_FOUND, Code.NOT_SET_UP):
            raise
    message = f"{quoted(wanted)} is neither a file nor the digest of exactly one known base."
    raise StrongroomError(Code.NOT_FOUND, message, "See `strongroom base list` and `base import`.")


def reproduce(
    wanted: str,
    claimed: Manifest | None,
    source: Path | None = None,
    base: str = "",
    jail: JailName | None = None,
) -> Image:
    """Raises unless the source, by default the image's own, builds to that measurement."""
    store, kind = local_store(), chosen_jail(jail)
    digest = obtain_base(store, base or (claimed.description["base"] if claimed else ""))
    if source:
        upload = store_project(store, source, lambda: digest)
    elif claimed:
        upload = rebuilds.store_source(store, claimed)
    else:
        raise wrong_usage("To verify a bare measurement, give the project to build with --source.")
    built = rebuilds.build_here(store, upload, digest, kind, terminal())
    rebuilds.require_measurement(built, wanted, claimed, terminal())
    return built[0]


def store_project(store: Store, folder: Path, base: Callable[[], str]) -> dict[str, str]:

    def target() -> pb.Base:
        return Base.load(store.blobs, digest := base()).message(digest)

    source = gather(folder, target, terminal())
    digests = {}
    for path, file in source.files.items():
        known = source.digests.get(path, "")
        digests[path] = known if store.blobs.has(known) else store.blobs.put(file.read_bytes())
    return digests

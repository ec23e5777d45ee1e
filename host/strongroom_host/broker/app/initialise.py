"""Makes a broker's state folder: all of it, or none."""

import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import tomli_w

from strongroom_host.blobs import Blobs, sync
from strongroom_host.broker.app import default_base, first_start
from strongroom_host.broker.app.assembly import Installation
from strongroom_host.broker.app.installation import open_installation
from strongroom_host.broker.keys import certificates
from strongroom_host.broker.keys.keyring import Custodies
from strongroom_host.broker.settings.broker import NAME, Settings
from strongroom_host.broker.store import schema, stores
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_host.broker.store.sqlite import Sqlite
from strongroom_host.broker.trust.simulation import Simulation
from strongroom_host.documents import validate
from strongroom_host.image.base import Base
from strongroom_host.image.store import copy_base
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.private import write_private
from strongroom_proto.transport import Credentials


def initialise(
    folder: Path,
    make_base: Callable[[Path], str],
    *,
    simulation: bool,
    first_identity: str,
    **options: object,
) -> Credentials:
    """Returns the credentials of a first identity that has every human role.

    `make_base` is given the folder for images, puts a base there and returns its digest. `options`
    are its settings.
    """
    chosen = validate(Settings, options, "the options")
    with drafted(folder) as draft:
        with ThreadPoolExecutor(1) as meanwhile:
            making = meanwhile.submit(_create_keys, draft, simulation, chosen)
            base = make_base(draft / stores.IMAGES)
            making.result()
        document = chosen.model_dump() | {"bases": [base]}
        write_private(draft / NAME, tomli_w.dumps(document).encode())
        with open_installation(draft) as opened:
            credentials = opened.run(_begin_the_log, opened, base, first_identity)
    return credentials


@contextmanager
def drafted(folder: Path) -> Iterator[Path]:
    """Gives a folder that becomes this one, if the block succeeds."""
    if folder.exists():
        raise StrongroomError(
            Code.ALREADY_EXISTS,
            f"There is already a broker in {folder}.",
            "Start it with `strongroom serve`, or set STRONGROOM_HOME to another folder.",
        )
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".init-") as temporary:
        (draft := Path(temporary, "broker")).mkdir(mode=0o700)
        yield draft
        sync(draft)
        draft.rename(folder)
    sync(folder.parent)


def list_base(folder: Path, digest: str, source: Blobs) -> None:
    """Makes a base the default, and keeps it so. This takes the broker's files, as no RPC may."""
    chosen = Settings.load(folder)
    shared = chosen.database and chosen.s3 and stores.open_shared(chosen.database, chosen.s3)
    images, _ = stores.blobs_in(folder, shared[1] if shared else None)
    with images.locked():
        copy_base(digest, source.read, images)
        images.share({digest, *Base.load(images, digest).layer.files.values()})
        images.pin(digest)
    bases = list(dict.fromkeys([digest, *default_base.listed_in(folder)]))
    change_settings(folder, bases=bases, follow_upgrades=False)


def follow_upgrades(folder: Path) -> None:
    """Undoes `list_base`'s choice of a default. The bases stay listed."""
    change_settings(folder, follow_upgrades=True)


def change_settings(folder: Path, **changes: object) -> None:
    document = Settings.load(folder).model_dump() | changes
    write_private(folder / NAME, tomli_w.dumps(document).encode())


def _create_keys(folder: Path, simulation: bool, settings: Settings) -> None:
    with closing(Sqlite(folder / stores.DATABASE)) as database, database.begin() as link:
        schema.create(link.connection)
        vendor = Simulation.create() if simulation else None
        first_start.create_keys(link, Custodies(folder, settings.custody), settings, vendor)


def _begin_the_log(
    tx: StoreTransaction, opened: Installation, base: str, first_identity: str
) -> Credentials:
    first = first_start.begin_the_log(tx, opened.keys, first_identity)
    default_base.record_first(tx, base, opened.bases[base])
    return certificates.local_credentials(tx, opened.keys, first.id)

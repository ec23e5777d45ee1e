"""A broker's folder, opened."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

from strongroom_host.broker.app.assembly import Installation
from strongroom_host.broker.app.upgrade.old_tables import import_old_tables
from strongroom_host.broker.core.records.installation import Leaving
from strongroom_host.broker.core.transaction import Process
from strongroom_host.broker.keys.keyring import Custodies, Keyring, stored_masters
from strongroom_host.broker.keys.private_keys import open_journal
from strongroom_host.broker.settings.broker import Settings
from strongroom_host.broker.settings.sealed import SIMULATION
from strongroom_host.broker.store import schema, stores
from strongroom_host.broker.store.database import Database
from strongroom_host.broker.store.journal import Journal
from strongroom_host.broker.store.store import Store
from strongroom_host.broker.trust.simulation import Simulation
from strongroom_host.locks import lock_or_refuse
from strongroom_host.pcs import Pcs
from strongroom_proto.errors import Code, StrongroomError


@contextmanager
def open_installation(
    folder: Path, *, moving: bool = False, may_upgrade: bool = False
) -> Iterator[Installation]:
    """An embedded one is upgraded if need be, and a cluster only with `may_upgrade`."""
    settings = Settings.load(folder)
    if settings.sealed:
        message = "On a sealed broker, nothing outside its enclave can open its state."
        hint = "To replace a lost identity, add a new one. See docs/concepts/sealed-broker.md."
        raise StrongroomError(Code.ACCESS_REFUSED, message, hint)
    database, bucket = stores.open_stores(folder, settings)
    with closing(database):
        keyring, journal = _unlock(folder, settings, database, may_upgrade or not bucket)
        parts = database, *stores.blobs_in(folder, bucket), journal, keyring, Process(settings)
        with closing(Store(*parts, bucket)) as store:
            if store.last_seen.find(Leaving) and not moving:
                message = "A move of this broker to a cluster was interrupted."
                hint = "Run `strongroom cluster move` again."
                raise StrongroomError(Code.CONFLICT, message, hint)
            if bucket:
                stores.require_own(bucket, store.constants.origin)
                store.on_begin = keyring.follow
            source = collateral_source(folder, settings)
            yield Installation.around(store, folder, keyring, source.fetch if source else None)


def _unlock(
    folder: Path, settings: Settings, database: Database, may_upgrade: bool
) -> tuple[Keyring, Journal]:
    """Brings the tables up to date too, under the lock, so wholly or not at all."""
    with database.begin(write=False) as link:
        revision, masters = schema.revision_of(link.connection), stored_masters(link.connection)
    if (is_old := revision in schema.BEFORE_THE_AUTHORITY) and not may_upgrade:
        raise StrongroomError(
            Code.NOT_SET_UP,
            "The cluster's database is still in the format of an earlier Strongroom.",
            "Stop every broker, and run `strongroom upgrade` once. If this cluster was already "
            "upgraded, do not run it: someone has put old tables back. "
            "See docs/reference/broker.md#runbook.",
        )
    keyring = Keyring(Custodies(folder, settings.custody), masters)
    with exclusively(folder) if is_old else nullcontext(), database.begin() as link:
        if is_old:
            import_old_tables(link, keyring, Process(settings))
        schema.migrate(link.connection)
        revision = schema.revision_of(link.connection)
    database.revision = revision
    return keyring, open_journal(database, keyring)


@contextmanager
def exclusively(folder: Path) -> Iterator[None]:
    with (folder / "serve.lock").open("w") as lock:
        message = f"A broker is already serving {folder}."
        lock_or_refuse(lock, message, "Use the running broker, or stop it first.")
        yield


def simulation_of(folder: Path) -> Simulation | None:
    """The vendor that it plays, which for a sealed broker its launcher does."""
    if not Settings.load(folder).sealed:
        with open_installation(folder) as opened:
            return opened.keys.simulation
    path = folder / SIMULATION
    return Simulation.read(path.read_bytes()) if path.exists() else None


def collateral_source(folder: Path, settings: Settings) -> Pcs | None:
    if not settings.collateral_source:
        return None
    return Pcs(
        settings.collateral_source,
        root_crl=settings.collateral_root_crl,
        ca=settings.collateral_ca and str(folder / settings.collateral_ca),
        early=settings.collateral_early,
    )

"""A broker's folder, opened. Only `app` has all of it, and gives each part what that needs."""

import fcntl
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ParamSpec, TypeVar

from strongroom_host.broker.app.upgrade.old_tables import import_old_tables
from strongroom_host.broker.core.records import Leaving
from strongroom_host.broker.core.transaction import BROKER, Process
from strongroom_host.broker.keys.keyring import Keyring, keyring_for, stored_masters
from strongroom_host.broker.keys.private_keys import Keys, open_journal
from strongroom_host.broker.settings.broker import Settings
from strongroom_host.broker.store import schema, stores
from strongroom_host.broker.store.database import Database
from strongroom_host.broker.store.journal import Journal
from strongroom_host.broker.store.store import Store, Work
from strongroom_host.broker.trust.collateral_source import Supply
from strongroom_host.broker.trust.companies import Companies
from strongroom_host.broker.trust.simulation import Simulation
from strongroom_host.image.base import Base
from strongroom_host.pcs import Pcs
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.pem import broker_in

_P = ParamSpec("_P")
_T = TypeVar("_T")


@dataclass(frozen=True)
class Installation:
    folder: Path
    store: Store
    keys: Keys
    companies: Companies
    supply: Supply
    bases: dict[str, Base]  # that agents may be built on. Once it serves, the default is first

    def run(self, work: Work[_P, _T], *arguments: _P.args, **options: _P.kwargs) -> _T:
        """One transaction of the broker's own, from outside any event loop."""
        return self.store.submit(BROKER, work, *arguments, **options).result()


@contextmanager
def open_installation(
    folder: Path, *, moving: bool = False, may_upgrade: bool = False
) -> Iterator[Installation]:
    """An embedded one is upgraded if need be, and a cluster only with `may_upgrade`."""
    settings = Settings.load(folder)
    database, bucket = stores.open_stores(folder, settings)
    with closing(database):
        keyring, journal = _unlock(folder, settings, database, may_upgrade or not bucket)
        with closing(Store(database, bucket, folder, journal, keyring, Process(settings))) as store:
            if store.last_seen.find(Leaving) and not moving:
                message = "A move of this broker to a cluster was cut short."
                hint = "Run `strongroom cluster move` again."
                raise StrongroomError(Code.CONFLICT, message, hint)
            if bucket:
                stores.require_own(bucket, store.constants.origin)
                store.on_begin = keyring.follow
            keys = store.read(BROKER, Keys, keyring)
            own_name = broker_in(keys.committed.authority.certificate.subject)
            companies = Companies(folder, settings.company, own_name)
            store.process = replace(store.process, still_an_owner=companies.still_an_owner)
            bases = {digest: Base.load(store.images, digest) for digest in settings.bases}
            supply = _supply(folder, settings, keys.simulation)
            yield Installation(folder, store, keys, companies, supply, bases)


def _unlock(
    folder: Path, settings: Settings, database: Database, may_upgrade: bool
) -> tuple[Keyring, Journal]:
    """Brings the tables up to date too, under the lock, so wholly or not at all."""
    with database.begin(write=False) as link:
        revision, masters = schema.revision_of(link.connection), stored_masters(link.connection)
    if (is_old := revision in schema.BEFORE_THE_AUTHORITY) and not may_upgrade:
        raise StrongroomError(
            Code.NOT_SET_UP,
            "The cluster's database is as an earlier Strongroom left it.",
            "Stop every broker, and run `strongroom upgrade` once. If that was done before, do "
            "not: someone has put old tables back. See docs/deployment.md.",
        )
    keyring = keyring_for(folder, settings.custody, masters)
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
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = f"A broker is already serving {folder}."
            raise StrongroomError(Code.CONFLICT, message, "Use that one, or stop it.") from None
        yield


def _supply(folder: Path, settings: Settings, simulation: Simulation | None) -> Supply:
    source: Pcs | Simulation | None = simulation
    if settings.collateral_source:
        source = Pcs(
            settings.collateral_source,
            root_crl=settings.collateral_root_crl,
            ca=settings.collateral_ca and str(folder / settings.collateral_ca),
            early=settings.collateral_early,
        )
    return Supply(source.fetch if source else None, settings.collateral_refresh_seconds)

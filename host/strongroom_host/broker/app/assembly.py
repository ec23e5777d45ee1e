"""A broker's parts, put together. Only `app` has them all, and gives each part what it needs."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import ParamSpec, TypeVar

from strongroom_host.broker.core.transaction import BROKER
from strongroom_host.broker.keys.keyring import Keyring
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.store.store import Store, Work
from strongroom_host.broker.trust.collateral_source import Fetch, Supply
from strongroom_host.broker.trust.companies import Companies
from strongroom_host.broker.trust.issuers import Issuers
from strongroom_host.image.base import Base
from strongroom_proto.pem import broker_in

_P = ParamSpec("_P")
_T = TypeVar("_T")


@dataclass(frozen=True)
class Installation:
    folder: Path
    store: Store
    keys: Keys
    companies: Companies
    issuers: Issuers
    supply: Supply
    bases: dict[str, Base]  # that agents may be built on. Once it serves, the default is first

    @classmethod
    def around(
        cls, store: Store, folder: Path, keyring: Keyring, fetch_collateral: Fetch | None
    ) -> "Installation":
        settings, keys = store.settings, store.read(BROKER, Keys, keyring)
        own_name = broker_in(keys.committed.authority.certificate.subject)
        companies = Companies(folder, settings.company, own_name, guests=bool(settings.sso.root))
        store.process = replace(store.process, still_an_owner=companies.still_an_owner)
        bases = {digest: Base.load(store.images, digest) for digest in settings.bases}
        if keys.simulation and not fetch_collateral:
            fetch_collateral = keys.simulation.fetch
        supply = Supply(fetch_collateral, settings.collateral_refresh_seconds)
        return cls(folder, store, keys, companies, Issuers(folder, settings), supply, bases)

    def run(self, work: Work[_P, _T], *arguments: _P.args, **options: _P.kwargs) -> _T:
        """One transaction of the broker's own, from outside any event loop."""
        return self.store.submit(BROKER, work, *arguments, **options).result()

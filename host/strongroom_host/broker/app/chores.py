"""The chores that delete what is no longer of use. Each is safe beside any other broker's work."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from datetime import timedelta

from strongroom_host.blobs import at_once
from strongroom_host.broker.api.rpc import Broker
from strongroom_host.broker.api.services.lifecycle import finish_erasures
from strongroom_host.broker.core.catalog import proposals, resumable_uploads, sso_identities
from strongroom_host.broker.core.governance import destruction
from strongroom_host.broker.core.records.catalog import Certificate
from strongroom_host.broker.core.records.governance import Proposal
from strongroom_host.broker.core.records.runs import Nonce
from strongroom_host.broker.core.runs import idempotency
from strongroom_host.broker.core.transaction import BROKER
from strongroom_host.broker.data import unused_blobs, usage
from strongroom_host.broker.operations import erasure
from strongroom_host.broker.operations.unused_images import Needed, collect_folder
from strongroom_host.broker.store import tables
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_host.broker.store.store import Store

log = logging.getLogger("strongroom.broker")

_HOUR, _DAY = 3600, 86400
_AFTER_A_FAILURE = 60
_TICK, _LONGEST_PAUSE = 1, 300  # of destructions, in seconds
_SNAPSHOT_TICK = 5


class Chores:
    def __init__(self, store: Store, bases: Collection[str]) -> None:
        self._store, self._bases = store, bases
        self._needed, self._started = Needed(store, bases), time.time()

    async def results(self) -> None:
        after: int | None = -1
        while after is not None:
            after = await self._store.consult(BROKER, erasure.collect_old_results, after)

    async def expired(self) -> None:
        await self._store.transact(BROKER, _delete_expired)
        await unused_blobs.drop_discarded(self._store)

    async def journal(self) -> None:
        await asyncio.to_thread(self._store.compact)

    async def unclaimed(self) -> None:
        """A day is longer than a run can wait to commit what it wrote."""
        alone_since = 0 if self._store.bucket else self._started
        await unused_blobs.collect(self._store, max(alone_since, time.time() - _DAY))

    async def folder(self) -> None:
        """Pins are how a base outlasts a round on another broker, which may not list it."""
        images = self._store.images
        await asyncio.to_thread(at_once, images.pin, self._bases)
        await asyncio.to_thread(collect_folder, images, self._needed, _unused_since())

    async def bucket(self) -> None:
        await asyncio.to_thread(self._store.images.collect, self._needed, _unused_since())


async def tend(broker: Broker) -> None:
    """Runs beside the server until it stops."""
    store, chores = broker.store, Chores(broker.store, broker.bases)

    def leads() -> bool:
        return broker.members.leads

    await asyncio.gather(
        _destroy_when_due(broker),
        _every(min(store.settings.result_days * _DAY or _HOUR, _HOUR), chores.results, leads),
        _every(_HOUR, chores.expired, leads),
        _every(_SNAPSHOT_TICK, chores.journal, leads),
        _every(_HOUR if store.datasets.in_a_bucket else 1, chores.unclaimed, leads),
        _every(_HOUR, chores.folder, lambda: True),
        _every(6 * _HOUR, chores.bucket, leads),
    )


async def _every(
    seconds: float, chore: Callable[[], Awaitable[None]], mine: Callable[[], bool]
) -> None:
    while True:
        pause = 1.0
        try:
            if mine():
                await chore()
                pause = max(seconds, pause)
        except Exception as error:
            pause = min(2 * max(seconds, 1), _AFTER_A_FAILURE)
            log.warning("Tidying (%s) is put off for %d s. %s", chore.__name__, pause, error)
        await asyncio.sleep(pause)


def _unused_since() -> float:
    return time.time() - usage.UNUSED_IMAGE_LIFE.total_seconds()


def _delete_expired(tx: StoreTransaction) -> None:
    proposals.lapse(tx, tx.every(Proposal))
    resumable_uploads.expire(tx)
    idempotency.forget_old(tx)
    sso_identities.forget_expired(tx)
    nonce_life = timedelta(seconds=tx.settings.nonce_seconds, hours=1)
    tx.drop(*(nonce for nonce in tx.every(Nonce) if nonce.issued < tx.now - nonce_life))
    tx.drop(
        *(
            certificate
            for certificate in tx.where(Certificate, invitation=True)
            if certificate.expires < tx.now
        )
    )
    charges, notes = tables.image_charges, tables.dropped_blobs
    tx.execute(charges.delete().where(charges.c.until < tx.now))
    tx.execute(notes.delete().where(notes.c.time < tx.now - unused_blobs.NOTED_FOR))


async def _destroy_when_due(broker: Broker) -> None:
    store, pause = broker.store, _TICK
    while True:
        try:
            if broker.members.leads:
                while await store.consult(BROKER, destruction.destroy_one_that_is_due):
                    pass
                while await store.consult(BROKER, destruction.erase_what_was_retained):
                    pass
                await finish_erasures(broker)
            pause = _TICK
        except Exception as error:
            pause = min(2 * pause, _LONGEST_PAUSE)
            log.warning("Erasing is put off for %d s. %s", pause, error)
        await asyncio.sleep(pause)

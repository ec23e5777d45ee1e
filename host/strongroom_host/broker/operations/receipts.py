"""Writing a receipt out. A sealed broker adds its own quote and its stewards' cosignatures."""

import asyncio
import logging
from datetime import UTC, datetime, timedelta

from strongroom_attestation.receipt import sealed
from strongroom_attestation.receipt.documents import write_document
from strongroom_attestation.sealing.rounds import Cosignatures
from strongroom_host.broker import clock
from strongroom_host.broker.core.transaction import BROKER
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.operations.audit import Draft
from strongroom_host.broker.operations.stewards import Stewards
from strongroom_host.broker.store import log as stored_log
from strongroom_host.broker.store.store import Store
from strongroom_proto.errors import StewardsMissing, StrongroomError

log = logging.getLogger("strongroom.broker")

_RENEWAL, _RETRY = timedelta(hours=1), timedelta(minutes=1)  # of the quote, which is slow to make


class Receipts:
    def __init__(self, store: Store, keys: Keys, stewards: Stewards | None) -> None:
        self._store, self._keys, self._stewards = store, keys, stewards
        self._cosignatures: Cosignatures | None = None
        self._quoting = asyncio.Lock()
        self._quote: dict[str, str] = {}
        self._quoted_at = self._renew_at = datetime.fromtimestamp(0, UTC)

    async def write(self, draft: Draft) -> bytes:
        fields = draft.fields
        if stewards := self._stewards:
            cosigned = await self._cosignature_fields(stewards, draft.log_size)
            section = {**await self._quote_fields(stewards), **cosigned}
            fields = {"format": 3, "withheld": draft.withheld, **fields, "sealed": section}
        elif draft.withheld:
            fields = {"format": 2, "withheld": draft.withheld, **fields}
        return await asyncio.to_thread(write_document, "receipt", **fields)

    async def _cosignature_fields(self, stewards: Stewards, size: int) -> dict[str, object]:
        """Those last given are kept while they serve, so a receipt is the same when asked again."""
        found = _covering(self._cosignatures, size) or _covering(stewards.cosignatures, size)
        if not found:
            await stewards.witness(clock.now())
            if not (found := _covering(stewards.cosignatures, size)):
                raise StewardsMissing(stewards.missing or stewards.council.names)
        self._cosignatures, later, proof = found, found.checkpoint, list[bytes]()
        if later.size > size:
            _, proof = await asyncio.to_thread(
                self._store.read, BROKER, lambda tx: stored_log.prefix(tx.rows, later, size)
            )
        return sealed.cosignature_fields(found, stewards.council.threshold, proof)

    async def _quote_fields(self, stewards: Stewards) -> dict[str, str]:
        async with self._quoting:
            if (now := clock.now()) >= self._renew_at:
                try:
                    self._quote = await self._new_quote(stewards, now)
                    self._quoted_at, self._renew_at = now, now + _RENEWAL
                except StrongroomError as error:
                    if now - self._quoted_at > sealed.MOST_QUOTE_AGE - _RENEWAL:
                        raise
                    log.warning("Receipts have an older quote for now. %s", error.message)
                    self._renew_at = now + _RETRY
            return self._quote

    async def _new_quote(self, stewards: Stewards, now: datetime) -> dict[str, str]:
        keys, settings, now = self._keys, stewards.settings, now.replace(microsecond=0)
        claims = sealed.claims(keys.committed.log_key, keys.broker_key, settings, now)
        statement = await stewards.state(claims)
        statement.verify([self._store.constants.root], now)  # the launcher gave its collateral
        return sealed.quote_fields(statement, settings, keys.channel_key)


def _covering(cosignatures: Cosignatures | None, size: int) -> Cosignatures | None:
    return cosignatures if cosignatures and cosignatures.checkpoint.size >= size else None

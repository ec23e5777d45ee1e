"""Brings the CRLs that this broker has read into the authority."""

import asyncio
import logging

from strongroom_host.broker import clock
from strongroom_host.broker.core.catalog import company_crls
from strongroom_host.broker.core.transaction import BROKER
from strongroom_host.broker.settings.company import Member
from strongroom_host.broker.store.store import Store
from strongroom_host.broker.trust.companies import Companies
from strongroom_proto.errors import StrongroomError

log = logging.getLogger("strongroom.broker")


async def member(store: Store, companies: Companies, leaf: bytes, sent: bytes) -> Member | None:
    """As `Companies.member`, once `store.current` has caught up with other brokers.

    Nobody hears that a certificate is revoked until that is recorded.
    """
    try:
        found = companies.member(leaf, sent)
    except StrongroomError:
        await record(store, companies)
        raise
    if found and store.settings.company.root[found.company].crl:
        await record(store, companies)
        company_crls.require_unrevoked(store.last_seen, found, clock.now())
    return found


async def record(store: Store, companies: Companies) -> None:
    if not companies.unrecorded:
        return
    async with companies.recording:
        if read := [*companies.unrecorded]:
            crls = await asyncio.to_thread(list, map(company_crls.Crl.of, read))
            older = await store.transact(BROKER, company_crls.admit_all, crls)
            del companies.unrecorded[: len(read)]
            for crl in older:
                log.warning(
                    "The company %s's file has an older CRL from %s than the broker has seen. "
                    "What the newer one revoked stays revoked.",
                    crl.company,
                    crl.ca.subject.rfc4514_string(),
                )

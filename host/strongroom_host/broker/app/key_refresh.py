"""Follows what other processes change: the broker's keys, and companies' files."""

import asyncio
import logging
from contextlib import suppress

from strongroom_host.broker.api.rpc import Broker
from strongroom_host.broker.core.catalog import company_identities
from strongroom_host.broker.core.transaction import BROKER
from strongroom_proto.errors import StrongroomError

_REFRESH_SECONDS = 1
log = logging.getLogger("strongroom.broker")


async def tend(broker: Broker) -> None:
    with suppress(StrongroomError):  # each is also made by its first call
        for problem in await broker.store.transact(BROKER, company_identities.enrol_named):
            log.warning("%s", problem)
    while True:
        await asyncio.sleep(_REFRESH_SECONDS)
        await asyncio.to_thread(broker.companies.refresh)
        with suppress(StrongroomError):  # calls report a store that has failed
            await broker.keys.refresh(broker.store)

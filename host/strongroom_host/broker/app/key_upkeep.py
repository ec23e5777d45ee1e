"""The loops that keep the broker's keys current, and renew and rotate its master key."""

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import suppress

from strongroom_host.broker.api.rpc import Broker
from strongroom_host.broker.core.catalog import company_identities, sso_identities
from strongroom_host.broker.core.transaction import BROKER
from strongroom_host.broker.keys.keyring import Keyring
from strongroom_host.broker.operations import company_crls, master_key_rotation
from strongroom_proto.errors import StrongroomError

log = logging.getLogger("strongroom.custody")

_REFRESH_SECONDS, _RETRY_SECONDS = 1, 2


async def follow_changes(broker: Broker) -> None:
    """Those that other processes make: to the broker's keys, and to companies' files."""
    with suppress(StrongroomError):  # each is also made by its first call
        for enrol in (company_identities.enrol_named, sso_identities.enrol_workloads):
            for problem in await broker.store.transact(BROKER, enrol):
                logging.getLogger("strongroom.broker").warning("%s", problem)
    while True:
        await asyncio.sleep(_REFRESH_SECONDS)
        await asyncio.to_thread(broker.companies.refresh)
        with suppress(StrongroomError):  # calls report a store that has failed
            await broker.keys.refresh(broker.store)
        with suppress(StrongroomError):
            await company_crls.record(broker.store, broker.companies)


async def renew_lease(broker: Broker) -> None:
    """Never waits for the database, which a backup may hold for longer than a lease."""
    keyring = broker.keys.keyring
    usual = keyring.custodies.settings.lease_seconds / 4
    while True:
        renewed = await _tried(keyring, "lease", keyring.hold())
        await asyncio.sleep(usual if renewed else min(usual, _RETRY_SECONDS))


async def renew_token(broker: Broker) -> None:
    """A failure is only printed, as something else may keep the token's file current."""
    custodies, settings, said = broker.keys.keyring.custodies, broker.store.settings.custody, ""
    while settings.vault:
        pause = settings.lease_seconds / 4  # at most, so that a new token is seen
        try:
            pause, said = min(pause, await custodies.renew_token()), ""
        except StrongroomError as error:
            if error.message != said:
                log.warning("The Vault token was not renewed. %s %s", error.message, error.hint)
            said = error.message
        await asyncio.sleep(pause)


async def finish_rotations(broker: Broker) -> None:
    store, keyring = broker.store, broker.keys.keyring
    while True:
        keyring.rotation_begun.clear()
        done = broker.members.leads and await _tried(
            keyring, "rotation", master_key_rotation.finish_rotation(store, keyring)
        )
        if done and not store.bucket:  # where another broker may begin one
            await keyring.rotation_begun.wait()
        else:
            await asyncio.sleep(min(keyring.custodies.settings.lease_seconds / 4, _RETRY_SECONDS))


async def log_lapses(broker: Broker) -> None:
    while True:
        kind = "custody.lost" if await broker.keys.keyring.lapses.get() else "custody.regained"
        with suppress(StrongroomError):
            await broker.store.transact(BROKER, lambda tx, kind: tx.log(kind), kind)


async def _tried(keyring: Keyring, what: str, work: Awaitable[None]) -> bool:
    """Nothing may end these loops. Each new problem is printed once, and kept for the status."""
    problems = keyring.problems
    try:
        await work
    except Exception as error:
        known = isinstance(error, StrongroomError)
        problem = f"{error} {getattr(error, 'hint', 'See the output of `serve`.')}"
        if problems.get(what) != problem:
            log.warning("The master key's %s is held up. %s", what, problem, exc_info=not known)
        problems[what] = problem
        return False
    if problems.pop(what, None):
        log.warning("The master key's %s is no longer held up.", what)
    return True

"""Renews the master key's lease, and finishes its rotations."""

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import suppress

from strongroom_host.broker.api.rpc import Broker
from strongroom_host.broker.core.transaction import BROKER, Transaction
from strongroom_host.broker.keys.keyring import Keyring
from strongroom_host.broker.operations import master_key_rotation
from strongroom_host.broker.store.store import Store
from strongroom_proto.errors import StrongroomError

log = logging.getLogger("strongroom.custody")

_RETRY_SECONDS = 2


async def tend(broker: Broker) -> None:
    """Runs beside the server until it stops."""
    keyring = broker.keys.keyring
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(_renew(keyring))
        tasks.create_task(_renew_token(keyring))
        tasks.create_task(_rotate(broker))
        tasks.create_task(_log_lapses(broker.store, keyring))


async def _renew(keyring: Keyring) -> None:
    """Never waits for the database, which a backup may hold for longer than a lease."""
    usual = keyring.custodies.settings.lease_seconds / 4
    while True:
        renewed = await _tried(keyring, "lease", keyring.hold())
        await asyncio.sleep(usual if renewed else min(usual, _RETRY_SECONDS))


async def _renew_token(keyring: Keyring) -> None:
    """A failure is only printed, as something else may keep the token's file current."""
    settings, said = keyring.custodies.settings, ""
    while settings.vault:
        pause = settings.lease_seconds / 4  # at most, so that a new token is seen
        try:
            pause, said = min(pause, await keyring.custodies.renew_token()), ""
        except StrongroomError as error:
            if error.message != said:
                log.warning("The Vault token was not renewed. %s %s", error.message, error.hint)
            said = error.message
        await asyncio.sleep(pause)


async def _rotate(broker: Broker) -> None:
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


async def _log_lapses(store: Store, keyring: Keyring) -> None:
    while True:
        kind = "custody.lost" if await keyring.lapses.get() else "custody.regained"
        with suppress(StrongroomError):
            await store.transact(BROKER, _log, kind)


def _log(tx: Transaction, kind: str) -> None:
    tx.log(kind)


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

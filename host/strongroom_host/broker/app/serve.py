"""A broker's process, from taking its folder to stopping cleanly."""

import asyncio
import gc
import json
import logging
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path

from strongroom_host.broker.api.rates import Rates
from strongroom_host.broker.api.rpc import Broker
from strongroom_host.broker.api.server import start_server
from strongroom_host.broker.app import (
    chores,
    default_base,
    heartbeat,
    key_refresh,
    master_key_upkeep,
    monitor,
    peer_events,
)
from strongroom_host.broker.app.installation import Installation, exclusively, open_installation
from strongroom_host.broker.core.runs import orphans
from strongroom_host.broker.core.transaction import BROKER
from strongroom_host.broker.execution import collateral_supply
from strongroom_host.broker.execution.enclave import Attester
from strongroom_host.broker.execution.runner import Runner
from strongroom_host.broker.execution.workers import Workers
from strongroom_host.broker.keys import certificates
from strongroom_host.broker.operations.members import BEAT_SECONDS, Members
from strongroom_host.broker.operations.peers import Peers
from strongroom_host.broker.operations.readiness import Readiness
from strongroom_host.broker.store.store import Store
from strongroom_host.jail import walls
from strongroom_host.telemetry import logs
from strongroom_host.worker import backends
from strongroom_host.worker.options import Options
from strongroom_proto.errors import StrongroomError

log = logging.getLogger("strongroom.broker")

_GRACE_SECONDS = 2
_RESTART_SECONDS = 1


@dataclass(frozen=True)
class Serving:
    options: Options  # of its worker. `jail` also confines builds
    with_worker: bool
    advertise: str = ""
    monitor: str = ""


def serve(folder: Path, how: Serving, on_ready: Callable[[Store], None]) -> None:
    """Returns after SIGTERM or SIGINT."""
    with open_installation(folder) as installation, exclusively(folder):
        if (store := installation.store).bucket:
            how = replace(how, advertise=store.settings.advertised(how.advertise))
        installation = default_base.with_default_base(installation)
        if how.with_worker:
            has_gramine = all(base.gramine for base in [*installation.bases.values()][:1])
            backend = how.options.backend or backends.default(
                store.constants.simulated, has_gramine
            )
            how = replace(how, options=replace(how.options, backend=backend))
            backends.require_fit(backend, store.constants.simulated)
            backends.prepare(backend, walls.JailKind(how.options.jail))
            walls.check(walls.JailKind(how.options.jail))
        store.images.sweep()
        store.datasets.sweep()
        installation.run(orphans.end)
        asyncio.run(_serve(installation, how, on_ready))


async def _serve(
    installation: Installation, how: Serving, on_ready: Callable[[Store], None]
) -> None:
    broker, store, hurry = _assemble(installation, how), installation.store, asyncio.Event()
    asyncio.get_running_loop().set_exception_handler(logs.unheard)
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: (hurry if broker.draining.is_set() else broker.draining).set()
        )
    async with AsyncExitStack() as stack:
        stack.enter_context(monitor.monitor(how.monitor, broker))
        if store.settings.jwks_listen:
            from strongroom_host.broker.app.jwks import publish

            stack.push_async_callback((await publish(store.settings, broker.keys)).cleanup)
        await heartbeat.beat(broker)  # before any run, which would be an orphan
        stack.push_async_callback(broker.members.leave)
        server = await start_server(broker)
        duties: list[Callable[[], Awaitable[None]]] = [
            partial(master_key_upkeep.tend, broker),
            partial(key_refresh.tend, broker),
            partial(heartbeat.tend, broker),
            partial(chores.tend, broker),
            partial(peer_events.tend, broker),
            partial(collateral_supply.keep_current, store, broker.supply),
            broker.readiness.watch,
            broker.runner.follower.follow,
        ]
        tasks = [asyncio.create_task(keep_running(duty)) for duty in duties]
        own = [asyncio.create_task(_keep_worker(broker, how.options))] if how.with_worker else []
        gc.freeze()  # or each full collection would stall calls to walk every loaded module
        on_ready(store)

        await broker.draining.wait()
        await _drain(broker, hurry)
        for task in tasks:
            task.cancel()
        stopped = asyncio.create_task(server.stop(_GRACE_SECONDS))
        await broker.runner.close()
        broker.workers.dismiss()
        for task in own:
            task.cancel()
            await asyncio.wait(own)
        await stopped


def _assemble(installation: Installation, how: Serving) -> Broker:
    folder, store, keys = installation.folder, installation.store, installation.keys
    workers, draining = Workers(store.settings.attestation_seconds), asyncio.Event()
    members = Members(store, how.advertise)
    return Broker(
        **vars(installation),
        workers=workers,
        runner=Runner(Attester(store, keys, installation.supply), workers),
        # Looked at when first needed: a broker without a worker may never build.
        jail=cache(lambda: walls.Jail.prepare(walls.JailKind(how.options.jail))),
        rates=Rates(store.settings.quotas.calls_per_second),
        members=members,
        peers=Peers(keys, members),
        readiness=Readiness(
            folder, store, keys.keyring, draining, workers if how.with_worker else None
        ),
        draining=draining,
    )


async def keep_running(duty: Callable[[], Awaitable[None]]) -> None:
    """Nothing awaits a background task, so a bug in one would otherwise end it unseen, for good."""
    while True:
        try:
            return await duty()
        except Exception:
            log.exception("A background task failed, and is started again.")
        await asyncio.sleep(_RESTART_SECONDS)


async def _drain(broker: Broker, hurry: asyncio.Event) -> None:
    """Lets what has begun finish, for `drain_seconds` or until a second signal."""
    broker.workers.draining = True
    with suppress(TimeoutError):
        async with asyncio.timeout(broker.store.settings.drain_seconds):
            with suppress(StrongroomError):
                await heartbeat.beat(broker)
            if broker.members.peers:  # until they have seen that, they may send more
                await asyncio.sleep(1.5 * BEAT_SECONDS)
            while not hurry.is_set():
                if broker.runner.idle and not broker.passed_on:
                    return
                if broker.runner.placed:
                    broker.workers.let_idle_ones_go()
                await asyncio.sleep(0.05)


async def _keep_worker(broker: Broker, options: Options) -> None:
    """A process of its own, so that what launches agents never has the broker's keys in memory."""
    while True:
        with suppress(StrongroomError, ConnectionError):
            await _run_worker(broker, options)
        log.warning("The embedded worker ended. Starting another.")
        await asyncio.sleep(_RESTART_SECONDS)


async def _run_worker(broker: Broker, options: Options) -> None:
    store, own = broker.store, broker.store.constants.embedded_worker
    credentials = await store.transact(
        BROKER, certificates.local_credentials, broker.keys, own, alone=not store.bucket
    )
    given = {"credentials": asdict(credentials), "options": asdict(options)}
    reader, writer = os.pipe()
    with open(writer, "wb", buffering=0) as lifeline, open(reader, "rb") as stdin:  # noqa: ASYNC230
        command = sys.executable, "-P", "-m", "strongroom_host.worker"
        process = await asyncio.create_subprocess_exec(
            *command, stdin=stdin, start_new_session=True
        )
        try:
            lifeline.write(json.dumps(given).encode() + b"\n")
            await process.wait()
        finally:
            lifeline.close()
            await process.wait()

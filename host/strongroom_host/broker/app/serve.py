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

from aiohttp import web

from strongroom_host.broker.api.rates import Rates
from strongroom_host.broker.api.rpc import Broker
from strongroom_host.broker.api.server import start_server
from strongroom_host.broker.app import chores, cluster_upkeep, default_base, key_upkeep, monitor
from strongroom_host.broker.app.installation import Installation, exclusively, open_installation
from strongroom_host.broker.core.runs import orphans
from strongroom_host.broker.core.transaction import BROKER
from strongroom_host.broker.execution import collateral_supply
from strongroom_host.broker.execution.enclave import Attester
from strongroom_host.broker.execution.runner import Runner
from strongroom_host.broker.execution.workers import Workers
from strongroom_host.broker.keys import certificates, tokens
from strongroom_host.broker.operations.members import BEAT_SECONDS, Members
from strongroom_host.broker.operations.peers import Peers
from strongroom_host.broker.operations.readiness import Readiness
from strongroom_host.broker.settings.broker import split_address
from strongroom_host.broker.store.store import Store
from strongroom_host.jail import walls
from strongroom_host.telemetry import logs
from strongroom_host.worker import backends
from strongroom_host.worker.options import Options
from strongroom_proto.errors import Code, StrongroomError

log = logging.getLogger("strongroom.broker")

_GRACE_SECONDS = 2
_RESTART_SECONDS = 1
_DUTIES: list[Callable[[Broker], Awaitable[None]]] = [  # each runs until the server stops
    key_upkeep.renew_lease,
    key_upkeep.renew_token,
    key_upkeep.finish_rotations,
    key_upkeep.log_lapses,
    key_upkeep.follow_changes,
    cluster_upkeep.keep_beating,
    cluster_upkeep.follow_peers,
    chores.tend,
    lambda broker: collateral_supply.keep_current(broker.store, broker.supply),
    lambda broker: broker.readiness.watch(),
    lambda broker: broker.runner.follower.follow(),
]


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
            how = replace(how, options=_with_a_ready_backend(installation, how.options))
        store.images.sweep()
        store.datasets.sweep()
        installation.run(orphans.end)
        asyncio.run(_serve(installation, how, on_ready))


def _with_a_ready_backend(installation: Installation, options: Options) -> Options:
    simulated, jail = installation.store.constants.simulated, walls.JailKind(options.jail)
    has_gramine = all(base.gramine for base in [*installation.bases.values()][:1])
    backend = options.backend or backends.default(simulated, has_gramine)
    backends.require_fit(backend, simulated)
    backends.prepare(backend, jail)
    walls.check(jail)
    return replace(options, backend=backend)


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
            stack.push_async_callback((await _publish_token_keys(broker)).cleanup)
        await cluster_upkeep.beat(broker)  # before any run, which would be an orphan
        stack.push_async_callback(broker.members.leave)
        server = await start_server(broker)
        tasks = [asyncio.create_task(keep_running(partial(duty, broker))) for duty in _DUTIES]
        own = [asyncio.create_task(_keep_worker(broker, how.options))] if how.with_worker else []
        gc.freeze()  # or each full collection would stall calls to walk every loaded module
        # A call passes between threads many times, and would wait 5 ms each time for a busy one.
        sys.setswitchinterval(0.001)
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


async def _publish_token_keys(broker: Broker) -> web.AppRunner:
    """The gateway's public keys over plain HTTP, for services that have no identity here."""

    async def keys(_: web.Request) -> web.Response:
        text = tokens.jwks(broker.keys.committed)
        return web.Response(text=text, content_type="application/json")

    app, address = web.Application(), broker.store.settings.jwks_listen
    app.router.add_get("/.well-known/jwks.json", keys)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    try:
        await web.TCPSite(runner, *split_address(address)).start()
    except OSError:
        hint = "Change `jwks_listen` in broker.toml."
        message = f"The broker cannot listen on {address}."
        raise StrongroomError(Code.UNSUPPORTED, message, hint) from None
    return runner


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
                await cluster_upkeep.beat(broker)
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

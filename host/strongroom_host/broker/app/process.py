"""A broker's process, from its parts being assembled to stopping cleanly. It may be sealed."""

import asyncio
import gc
import logging
import socket
import sys
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial

from aiohttp import web

from strongroom_host.broker.api.rates import Rates
from strongroom_host.broker.api.rpc import Broker
from strongroom_host.broker.api.server import start_http_server, start_server
from strongroom_host.broker.app import chores, cluster_upkeep, key_upkeep, monitor
from strongroom_host.broker.app.assembly import Installation
from strongroom_host.broker.core.transaction import BROKER
from strongroom_host.broker.execution import collateral_supply
from strongroom_host.broker.execution.enclave import Attester
from strongroom_host.broker.execution.runner import Runner
from strongroom_host.broker.execution.workers import Workers
from strongroom_host.broker.keys import certificates, tokens
from strongroom_host.broker.operations.members import BEAT_SECONDS, Members
from strongroom_host.broker.operations.peers import Peers
from strongroom_host.broker.operations.readiness import Readiness
from strongroom_host.broker.operations.receipts import Receipts
from strongroom_host.broker.operations.stewards import Stewards
from strongroom_host.broker.settings.broker import split_address
from strongroom_host.image.built import Builder
from strongroom_host.telemetry import logs
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.transport import Credentials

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
class Host:
    """What a broker has from the machine that it runs on."""

    builder: Builder
    run_worker: Callable[[Credentials], Awaitable[None]] | None  # until that worker ends
    next_signal: Callable[[], Awaitable[None]]  # to stop
    on_ready: Callable[[int], object]  # is given the API's port
    listen: str  # or empty, for any port on loopback
    monitor: str | socket.socket = ""
    advertise: str = ""
    http: tuple[socket.socket, str] | None = None  # a listener, and the address that leads to it


async def run(broker: Broker, host: Host) -> None:
    store = broker.store
    asyncio.get_running_loop().set_exception_handler(logs.unheard)
    async with AsyncExitStack() as stack:
        stack.enter_context(monitor.monitor(host.monitor, broker))
        if store.settings.jwks_listen:
            stack.push_async_callback((await _publish_token_keys(broker)).cleanup)
        await cluster_upkeep.beat(broker)  # before any run, which would be an orphan
        stack.push_async_callback(broker.members.leave)
        server, port = await start_server(broker, host.listen)
        stops = (
            [server.stop, start_http_server(broker, *host.http).stop]
            if host.http
            else [server.stop]
        )
        tasks: list[asyncio.Future[None]] = [
            asyncio.create_task(keep_running(partial(duty, broker))) for duty in _DUTIES
        ]
        worker = host.run_worker
        own = [asyncio.create_task(_keep_worker(broker, worker))] if worker else []
        gc.freeze()  # or each full collection would stall calls to walk every loaded module
        # A call passes between threads many times, and would wait 5 ms each time for a busy one.
        sys.setswitchinterval(0.001)
        host.on_ready(port)

        await host.next_signal()
        broker.draining.set()
        tasks.append(hurry := asyncio.ensure_future(host.next_signal()))
        await _drain(broker, hurry.done)
        for task in tasks:
            task.cancel()
        stopped = asyncio.gather(*(stop(_GRACE_SECONDS) for stop in stops))
        await _end_runs(broker.runner)
        broker.workers.dismiss()
        for task in own:
            task.cancel()
            await asyncio.wait(own)
        await stopped
        await broker.runner.close()  # for a session that was being opened


def assemble(installation: Installation, host: Host, stewards: Stewards | None = None) -> Broker:
    folder, store, keys = installation.folder, installation.store, installation.keys
    workers, draining = Workers(store.settings.attestation_seconds), asyncio.Event()
    members = Members(store, host.advertise)
    installation.issuers.load()
    return Broker(
        **vars(installation),
        workers=workers,
        runner=Runner(Attester(store, keys, installation.supply), workers),
        builder=host.builder,
        rates=Rates(store.settings.quotas.calls_per_second),
        members=members,
        peers=Peers(keys, members),
        readiness=Readiness(
            folder, store, keys.keyring, draining, workers, bool(host.run_worker), stewards
        ),
        receipts=Receipts(store, keys, stewards),
        draining=draining,
        stewards=stewards,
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


async def _drain(broker: Broker, must_hurry: Callable[[], bool]) -> None:
    """Lets what has begun finish, for `drain_seconds` or until a second signal."""
    broker.workers.draining = True
    with suppress(TimeoutError):
        async with asyncio.timeout(broker.store.settings.drain_seconds):
            with suppress(StrongroomError):
                await cluster_upkeep.beat(broker)
            if broker.members.peers:  # until they have seen that, they may send more
                await asyncio.sleep(1.5 * BEAT_SECONDS)
            while not must_hurry():
                if broker.runner.idle and not broker.passed_on:
                    return
                if broker.runner.placed:
                    broker.workers.let_idle_ones_go()
                await asyncio.sleep(0.05)


async def _end_runs(runner: Runner) -> None:
    """Also those that were being recorded, which begin only after that."""
    await runner.close()
    while not runner.idle:
        await asyncio.sleep(0.01)
        await runner.close()


async def _keep_worker(broker: Broker, run: Callable[[Credentials], Awaitable[None]]) -> None:
    store, own = broker.store, broker.store.constants.embedded_worker
    while True:
        with suppress(StrongroomError, ConnectionError):
            credentials = await store.transact(
                BROKER, certificates.local_credentials, broker.keys, own, alone=not store.bucket
            )
            await run(credentials)
            log.warning("The embedded worker ended. Starting another.")
        await asyncio.sleep(_RESTART_SECONDS)

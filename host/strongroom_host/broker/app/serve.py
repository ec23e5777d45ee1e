"""Starts an ordinary broker, from its folder."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from strongroom_host.broker.api.listening import listen_on
from strongroom_host.broker.app import default_base, process
from strongroom_host.broker.app.assembly import Installation
from strongroom_host.broker.app.installation import exclusively, open_installation
from strongroom_host.broker.core.runs import orphans
from strongroom_host.image.build import LocalBuilder
from strongroom_host.jail import walls
from strongroom_host.telemetry.signals import handling_stops
from strongroom_host.worker import backends, embedded
from strongroom_host.worker.options import Options


@dataclass(frozen=True)
class Serving:
    options: Options  # of its worker. `jail` also confines builds
    with_worker: bool
    advertise: str = ""
    monitor: str = ""
    http: str = ""  # its address, if it serves HTTP


def serve(folder: Path, how: Serving, on_ready: Callable[[str, bool], None]) -> None:
    """Returns after SIGTERM or SIGINT. `on_ready` is told its address, and if it is simulated."""
    with open_installation(folder) as installation, exclusively(folder):
        if (store := installation.store).bucket:
            how = replace(how, advertise=store.settings.advertised(how.advertise))
        installation = default_base.with_default_base(installation)
        simulated = store.constants.simulated
        if how.with_worker:
            has_gramine = all(base.gramine for base in [*installation.bases.values()][:1])
            how = replace(how, options=backends.made_ready(how.options, simulated, has_gramine))
        store.images.sweep()
        store.datasets.sweep()
        installation.run(orphans.end)
        asyncio.run(_serve(installation, how, partial(on_ready, store.settings.listen, simulated)))


async def _serve(installation: Installation, how: Serving, on_ready: Callable[[], None]) -> None:
    signals: asyncio.Queue[None] = asyncio.Queue()
    hint = "Stop what is using it, or change --http, or `http` in broker.toml."
    host = process.Host(
        builder=LocalBuilder(installation.store.images, walls.JailKind(how.options.jail)),
        run_worker=partial(embedded.run, how.options) if how.with_worker else None,
        next_signal=signals.get,
        on_ready=lambda _: on_ready(),
        listen=installation.store.settings.listen,
        monitor=how.monitor,
        advertise=how.advertise,
        http=(listen_on(how.http, hint), how.http) if how.http else None,
    )
    with handling_stops(lambda: signals.put_nowait(None)):
        await process.run(process.assemble(installation, host), host)

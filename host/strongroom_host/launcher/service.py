"""A launcher's process: `strongroom serve`, for a sealed broker."""

import asyncio
import json
import logging
import os
import queue
import resource
import socket
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AsyncExitStack, ExitStack, closing, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from strongroom_attestation import sigstruct
from strongroom_attestation.dcap.pki import INTEL_ROOT
from strongroom_host.broker.app.installation import exclusively
from strongroom_host.broker.app.orders import SUPERSEDED, Orders
from strongroom_host.broker.app.serve import Serving
from strongroom_host.broker.settings.broker import Settings
from strongroom_host.broker.settings.measured import OPERATORS
from strongroom_host.broker.settings.sealed import SIMULATION
from strongroom_host.broker.store import schema, stores
from strongroom_host.broker.store.database import Database
from strongroom_host.image.build import LocalBuilder
from strongroom_host.image.folder import check_folder, read_folder
from strongroom_host.jail.walls import Jail, JailKind
from strongroom_host.launcher import front, releases
from strongroom_host.launcher.hardware import Hardware
from strongroom_host.launcher.host_calls import Functions, HostCalls
from strongroom_host.telemetry import logs
from strongroom_host.telemetry.monitor import monitoring
from strongroom_host.telemetry.signals import handling_stops
from strongroom_host.worker import backends, embedded
from strongroom_host.worker.images import LocalImage
from strongroom_proto import pem
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.private import write_private
from strongroom_proto.transport import Credentials

if TYPE_CHECKING:
    from strongroom_host.broker.store.bucket import Bucket

log = logging.getLogger("strongroom.launcher")

_LONGEST_STOP = 20  # seconds after draining, until an enclave that is stuck is killed
_WORKERS_STOP = 5  # seconds, at most, for which it waits for its worker to end
_PASSING = Code.BUSY, Code.STORAGE_FAILED
RESTORE_CODE = "restore-code"
SIMULATED = "SIMULATED: the launcher plays the hardware, so nothing protects the broker from it."

_TURN_SECONDS = 1  # between checks that it still has the turn to serve


def launch(folder: Path, how: Serving, on_ready: Callable[[str, bool], None]) -> None:
    """Returns after SIGTERM or SIGINT. `on_ready` is told its address, and if it is simulated."""
    settings = Settings.load(folder)
    database, bucket = stores.open_stores(folder, settings)
    sys.setswitchinterval(0.001)  # its threads each answer the enclave in microseconds
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)  # a connection takes two
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with closing(database), exclusively(folder):
        if bucket:
            stores.require_own(bucket, releases.sealed_in(settings).origin)
        asyncio.run(_Launcher(folder, settings, how, database, bucket).run(on_ready))


class _Launcher:
    def __init__(
        self,
        folder: Path,
        settings: Settings,
        how: Serving,
        database: Database,
        bucket: "Bucket | None",
    ) -> None:
        self._folder, self._settings, self._database = folder, settings, database
        self._images, self._datasets = stores.blobs_in(folder, bucket)
        self._simulated = releases.sealed_in(settings).root != INTEL_ROOT.hex()
        self._hardware = Hardware(folder, settings, self._simulated)
        self._builder = LocalBuilder(self._images, jail := JailKind(how.options.jail))
        place = releases.to_launch(folder, settings, self._images, lambda: Jail.prepare(jail))
        check_folder(manifest := read_folder(place), place)
        self._image = LocalImage(place, manifest)
        has_gramine = bool(manifest.description["gramine"])
        options = backends.made_ready(how.options, self._simulated, has_gramine)
        self._how = replace(how, options=options)
        # Stewards pin the measurement, so who signs it does not matter.
        key, today = sigstruct.generate_key(), datetime.now(UTC).date()
        self._sigstruct = sigstruct.sign(key, manifest.mrenclave, manifest.data, today)
        self._state, self._stopping = "It is starting.", False
        self._signals: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._enclave: asyncio.subprocess.Process | None = None
        self._worker: Future[None] | None = None
        self._worker_lives = asyncio.Lock()  # held until its process has ended
        self._failure: StrongroomError | None = None
        self._crls: dict[str, object] = {}
        # The enclave's, on loopback. Each is 0 until the enclave has bound it and said so.
        self._door_port = self._api_port = self._http_port = self._monitor_port = 0

    async def run(self, on_ready: Callable[[str, bool], None]) -> None:
        self._loop, self._on_ready = asyncio.get_running_loop(), on_ready
        async with AsyncExitStack() as stack:
            stack.enter_context(handling_stops(self._stop))
            if self._simulated:
                log.warning("%s", SIMULATED)
            if self._how.monitor:
                own = (listener := socket.create_server(("127.0.0.1", 0))).getsockname()[1]
                stack.enter_context(monitoring(listener, lambda: [self._state]))
                monitor = front.forwarding(
                    self._how.monitor, lambda _: self._monitor_port or own, capped=False
                )
                await stack.enter_async_context(monitor)
            while not self._stopping:
                await self._take_a_turn()

    def _stop(self) -> None:
        self._stopping = True
        self._signals.put(None)
        self._loop.call_later(self._settings.drain_seconds + _LONGEST_STOP, self._kill)

    def _kill(self) -> None:
        if self._enclave and self._enclave.returncode is None:
            self._enclave.kill()

    async def _take_a_turn(self) -> None:
        """One broker serves at a time. The stewards see to safety, and this lock to peace."""
        with ExitStack() as stack:
            try:
                require_the_turn = stack.enter_context(self._database.turn_to_serve())
                await asyncio.to_thread(self._migrate)
            except StrongroomError as error:
                if not self._settings.database or error.code not in _PASSING:
                    raise
                if self._state != error.message:
                    log.info("%s", error.message)
                self._state = error.message
                await asyncio.sleep(0.5)
                return
            if self._stopping:
                return
            code = await self._run_the_enclave(require_the_turn)
        if self._failure:
            raise self._failure
        if code == SUPERSEDED and self._settings.database:
            log.warning("It has lost its turn to serve, and stands by.")
        elif code == SUPERSEDED:
            message = "Another broker has written to this broker's database."
            raise StrongroomError(
                Code.CONFLICT, message, "Run only one launcher for this database."
            )
        elif code or not self._stopping:
            message = f"The broker's enclave ended, with the status {code}."
            raise StrongroomError(
                Code.INTERRUPTED, message, "See the broker's log for the cause, and start it again."
            )

    def _migrate(self) -> None:
        """Only in its turn, or a newer standby would break the broker that serves."""
        with self._database.begin() as link:
            schema.migrate(link.connection)
            revision = schema.revision_of(link.connection)
        self._database.revision = revision

    async def _run_the_enclave(self, require_the_turn: Callable[[], None]) -> int:
        how, settings = self._how, self._settings
        orders = Orders(
            settings=settings.model_dump(include=OPERATORS) | {"http": how.http},
            dialect="postgresql" if settings.database else "sqlite",
            in_a_bucket=self._datasets.in_a_bucket,
            has_a_collateral_source=bool(self._hardware.source),
            with_worker=how.with_worker,
            logs_json=os.environ.get(logs.FORMAT) == "json",
            with_monitor=bool(how.monitor),
        )

        def port_for(first: bytes) -> int:
            if first.startswith(front.TLS):
                return self._api_port
            return pages if first == front.FOR_A_RELEASE else self._door_port

        def http_port_for(first: bytes) -> int:
            return self._http_port if first.startswith(front.TLS) else 0

        self._state, self._crls = "Its enclave is starting.", {}
        self._signals.put(None)  # which frees the thread that waited for the enclave before
        self._signals = queue.SimpleQueue()
        self._images.sweep()
        self._datasets.sweep()
        calls = HostCalls(self._database, self._images, self._datasets, self._functions(orders))
        async with AsyncExitStack() as stack:
            pages = await stack.enter_async_context(front.showing(self._image.folder.parent))
            forwarding = partial(front.forwarding, taken=Counter[int]())
            await stack.enter_async_context(forwarding(settings.listen, port_for))
            if how.http:
                await stack.enter_async_context(forwarding(how.http, http_port_for))
            stack.push_async_callback(self._outlast_worker)
            given = {"port": stack.enter_context(calls.serving()), "token": calls.token}
            self._enclave = enclave = await self._start(stack.enter_context(ExitStack()))
            code = await _supervise(enclave, json.dumps(given).encode() + b"\n", require_the_turn)
            self._door_port = self._api_port = self._http_port = self._monitor_port = 0
            return code

    async def _start(self, cleanup: ExitStack) -> asyncio.subprocess.Process:
        """In no jail: it is this project's own code, and it needs the network."""
        backend = backends.prepare(self._how.options.backend, JailKind(self._how.options.jail))
        program = backend.program(self._image, self._sigstruct, cleanup)
        scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="strongroom-"))
        environment = {name: program.outside(value) for name, value in program.env.items()}
        return await asyncio.create_subprocess_exec(
            *map(program.outside, program.argv),
            stdin=asyncio.subprocess.PIPE,
            stdout=sys.__stderr__,
            env=environment if program.gramine else environment | {"TMPDIR": scratch},
            cwd=program.outside(program.folder),
            start_new_session=True,
        )

    def _functions(self, orders: Orders) -> Functions:
        hardware, measurement = self._hardware, self._image.manifest.mrenclave

        def is_locked(door_port: int) -> None:
            self._door_port, self._state = door_port, "It is waiting for its stewards."
            log.info("The broker's measurement is %s. %s", measurement.hex(), self._state)

        def is_ready(monitor_port: int, api_port: int, http_port: int = 0) -> None:
            self._monitor_port, self._api_port, self._http_port = monitor_port, api_port, http_port
            if self._how.http and not http_port:
                log.warning("This release does not serve HTTP. Run `strongroom upgrade`.")
            self._on_ready(self._settings.listen, self._simulated)

        def failed(code: str, message: str, hint: str) -> None:
            self._failure = StrongroomError(Code[code], message, hint)

        def restore_code(code: str) -> None:
            write_private(path := self._folder / RESTORE_CODE, f"{code}\n".encode())
            log.warning("An admin must now run `strongroom reconfirm --code - < %s`.", path)

        def build(upload: dict[str, str], base: str) -> tuple[str, list[str]]:
            image = self._builder.build(upload, base)
            return image.digest, image.warnings

        return {
            "orders": lambda: orders,
            "is_locked": is_locked,
            "is_ready": is_ready,
            "failed": failed,
            "restore_code": restore_code,
            "next_signal": self._signals.get,
            "simulation": (self._folder / SIMULATION).read_bytes,
            "simulated_quote": lambda bound: hardware.simulated_quote(
                measurement, self._sigstruct, bound
            ),
            "collateral_for": hardware.collateral_for,
            "collateral": hardware.piece,
            "changed_crl": self._changed_crl,
            "name_of": self._builder.name_of,
            "refuse_secrets": self._builder.refuse_secrets,
            "build": build,
            "start_worker": self._start_worker,
            "has_a_worker": lambda: bool(self._worker and not self._worker.done()),
            "stop_worker": self._stop_worker,
        }

    def _changed_crl(self, company: str) -> bytes:
        """Empty if the enclave has it already."""
        path = self._folder / self._settings.company.root[company].crl
        if self._crls.get(company, ()) == (stamp := pem.stamp(path)):
            return b""
        with suppress(OSError):
            crl, self._crls[company] = path.read_bytes(), stamp
            return crl or b"is empty"
        return b"cannot be read"  # which is no CRL, and so shuts that company out

    def _start_worker(self, credentials: dict[str, Any]) -> None:
        own = replace(Credentials(**credentials), address=f"localhost:{self._api_port}")
        self._worker = asyncio.run_coroutine_threadsafe(self._run_worker(own), self._loop)

    async def _run_worker(self, credentials: Credentials) -> None:
        async with self._worker_lives:
            await embedded.run(self._how.options, credentials)

    def _stop_worker(self) -> None:
        if self._worker:
            self._worker.cancel()

    async def _outlast_worker(self) -> None:
        """Or the next worker could find its folder locked, and its exit find the loop closed."""
        self._stop_worker()
        with suppress(TimeoutError):
            async with asyncio.timeout(_WORKERS_STOP), self._worker_lives:
                pass


async def _supervise(
    enclave: asyncio.subprocess.Process, given: bytes, require_the_turn: Callable[[], None]
) -> int:
    """Ends it if the turn is lost. Two enclaves could each keep too few stewards, for ever."""
    ended = asyncio.ensure_future(enclave.communicate(given))
    while not (await asyncio.wait([ended], timeout=_TURN_SECONDS))[0]:
        try:
            await asyncio.to_thread(require_the_turn)
        except StrongroomError:
            with suppress(ProcessLookupError):
                enclave.kill()
            await ended
            return SUPERSEDED
    return cast(int, enclave.returncode)

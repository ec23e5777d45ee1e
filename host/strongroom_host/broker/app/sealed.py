"""Starts a sealed broker inside its enclave. After that it runs like any other broker.

1. It takes its settings from its image. The launcher supplies only those that cannot affect
   secrecy.
2. It waits for its stewards' shares, and unwraps its master key, or creates one at the first start.
3. It opens its state, and waits until the stewards confirm that this state is the latest.
"""

import asyncio
import json
import logging
import os
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TextIO, cast

from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePublicKey
from cryptography.hazmat.primitives.serialization import load_pem_public_key

from strongroom_attestation.dcap.collateral import Collateral, Piece
from strongroom_attestation.dcap.pki import INTEL_ROOT
from strongroom_attestation.dcap.quote import parse_quote
from strongroom_attestation.policy.question import OPERATOR
from strongroom_attestation.sealing.greeting import require_first_start
from strongroom_host.blobs import Blobs
from strongroom_host.broker import clock
from strongroom_host.broker.api.door import Door
from strongroom_host.broker.api.listening import listen_on
from strongroom_host.broker.app import first_start, process
from strongroom_host.broker.app.assembly import Installation
from strongroom_host.broker.app.orders import SUPERSEDED, Orders
from strongroom_host.broker.core.governance import restore_lock
from strongroom_host.broker.core.records.installation import FirstCertificate, Hold, Tail
from strongroom_host.broker.core.runs import orphans
from strongroom_host.broker.core.transaction import BROKER, Process
from strongroom_host.broker.keys import certificates
from strongroom_host.broker.keys.keyring import Custodies, Keyring, stored_masters
from strongroom_host.broker.keys.private_keys import Keys
from strongroom_host.broker.operations.stewards import Stewards
from strongroom_host.broker.settings import measured
from strongroom_host.broker.settings.measured import Measured
from strongroom_host.broker.settings.sealed import SealedSettings
from strongroom_host.broker.store import log as stored_log
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_host.broker.store.database import Statement
from strongroom_host.broker.store.journal import Journal
from strongroom_host.broker.store.remote.blobs import RemoteBlobs
from strongroom_host.broker.store.remote.database import RemoteDatabase
from strongroom_host.broker.store.remote.launcher import Launcher
from strongroom_host.broker.store.store import Store
from strongroom_host.broker.trust.simulation import Simulation
from strongroom_host.custody.shares import Shares
from strongroom_host.image.built import Image, built_elsewhere
from strongroom_host.telemetry import logs
from strongroom_proto import pem
from strongroom_proto.errors import Code, StewardsMissing, StrongroomError
from strongroom_proto.transport import Credentials

log = logging.getLogger("strongroom.broker")

_ATTESTATION = Path("/dev/attestation")
# Getting a quote uses two files, so only one thread may do it at a time.
_quoting = threading.Lock()


def main(own_files: Path) -> NoReturn:
    launcher, console = Launcher(**json.loads(sys.stdin.readline())), _take_the_console()
    orders, code = launcher.call(Orders, "orders"), 1
    logs.configure("broker", "json" if orders.logs_json else "text", console)
    try:
        # Unlike `asyncio.run`, this neither runs what is left on the loop nor closes it. So no
        # task finds the store closed, and no thread finds the loop closed.
        start, loop = _Start(launcher, orders, own_files), asyncio.new_event_loop()
        loop.run_until_complete(start.run()).close()
        code = 0
    except StrongroomError as error:
        launcher.tell("failed", error.code.name, error.message, error.hint)
    except Exception:
        log.exception("The broker failed.")
    finally:
        os._exit(code)


def _take_the_console() -> TextIO:
    """Keeps the console for the log, and discards other output. A library could print secrets."""
    console = os.fdopen(os.dup(1), "w", buffering=1)
    for descriptor in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
    return console


class _Start:
    def __init__(self, launcher: Launcher, orders: Orders, own_files: Path) -> None:
        self._launcher, self._orders = launcher, orders
        public = Measured.read(text := (own_files / measured.NAME).read_bytes())
        self._settings = public.with_operators(orders.settings)
        self._sealed = cast(SealedSettings, self._settings.sealed)
        self._folder = Path(tempfile.mkdtemp())  # in the enclave's own memory
        for name, content in public.files.items():
            (self._folder / name).write_text(content)
        os.environ["SSL_CERT_FILE"] = str(own_files / measured.PUBLIC_CAS)
        os.environ["SSL_CERT_DIR"] = str(own_files / "no-folder-of-cas")
        socket.getaddrinfo = partial(_look_up, launcher)
        self._database = RemoteDatabase(launcher, orders.dialect)
        self._stewards = Stewards(self._sealed.council, self._quote, "", text)
        self._signals: asyncio.Queue[None] = asyncio.Queue()
        self._is_serving = False

    async def run(self) -> Store:
        """Serves until it is told to stop. Gives the store, which is still open."""
        stewards, launcher, orders = self._stewards, self._launcher, self._orders
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._pass_on_signals, args=[loop], daemon=True).start()
        clock.follow(lambda: stewards.clock.now(time.monotonic()))
        own_quote, _ = self._quote(bytes(64))
        stewards.measurement = getattr(parse_quote(own_quote).report, "mrenclave", b"").hex()
        launcher.tell("is_locked", await (door := Door(stewards)).open())

        opened = await asyncio.to_thread(self._open, await self._unlock())
        store = opened.store
        threading.Thread(target=_end_when, args=[store.superseded], daemon=True).start()
        tasks = [
            asyncio.create_task(
                process.keep_running(lambda: stewards.keep_rounds(store, opened.keys))
            ),
            asyncio.create_task(process.keep_running(self._follow_crls)),
            asyncio.create_task(process.keep_running(lambda: self._issue_restore_codes(store))),
        ]
        await self._wait_until_witnessed()
        first = await asyncio.wrap_future(store.submit(BROKER, self._log_the_start))
        door.first_profile = {"certificate": first.certificate, "ca": first.ca}

        monitor = socket.create_server(("127.0.0.1", 0)) if orders.with_monitor else None
        http = listen_on("", "") if self._settings.http else None
        monitor_port, http_port = (
            listener.getsockname()[1] if listener else 0 for listener in (monitor, http)
        )
        host = process.Host(
            builder=_LaunchersBuilder(launcher, store.images),
            run_worker=self._run_worker if orders.with_worker else None,
            next_signal=self._signals.get,
            on_ready=lambda port: launcher.tell("is_ready", monitor_port, port, http_port),
            listen="",
            monitor=monitor or "",
            http=(http, self._settings.http) if http else None,
        )
        self._is_serving = True
        await process.run(process.assemble(opened, host, stewards), host)
        for task in tasks:
            task.cancel()
        return store

    async def _unlock(self) -> Keyring:
        stewards = self._stewards
        shares = Shares(stewards.council, stewards.shares)
        custodies = Custodies(self._folder, self._settings.custody, shares)
        while True:
            await stewards.arrived.wait()
            stewards.arrived.clear()
            with suppress(StewardsMissing):
                if not self._database.peek(Statement("SELECT version FROM master_keys")):
                    require_first_start(stewards.arrivals.values())
                    if len(stewards.shares) < len(stewards.council.stewards):
                        continue
                    await asyncio.to_thread(self._make_keys, custodies)
                with self._database.begin(write=False) as link:
                    return Keyring(custodies, stored_masters(link.connection))

    def _make_keys(self, custodies: Custodies) -> None:
        simulation = None
        if self._sealed.root != INTEL_ROOT.hex():
            simulation = Simulation.read(self._launcher.call(bytes, "simulation"))
        with self._database.begin() as link:
            first_start.create_keys(link, custodies, self._settings, simulation)

    def _open(self, keyring: Keyring) -> Installation:
        launcher, settings, in_a_bucket = self._launcher, self._settings, self._orders.in_a_bucket
        blobs = (RemoteBlobs(launcher, name, in_a_bucket) for name in ("images", "datasets"))
        journal = Journal(keyring.journal_key)
        cas = (pem.read_certificates(self._folder / name) for name in self._sealed.destination_cas)
        measured_cas = frozenset(pem.pem(ca) for listed in cas for ca in listed)
        own = Process(settings, default_base=settings.bases[0], destination_cas=measured_cas)
        store = Store(self._database, next(blobs), next(blobs), journal, keyring, own)
        keyring.require_pinned(store.last_seen)
        if store.constants.root.hex() != self._sealed.root:
            message = (
                "The broker's stored state trusts another attestation root than this release does."
            )
            raise StrongroomError(
                Code.CONFLICT,
                message,
                "A broker's root cannot be changed. Undo the change to `sealed.root`.",
            )
        self._fetch_crls()
        fetch = self._fetch_collateral if self._orders.has_a_collateral_source else None
        opened = Installation.around(store, self._folder, keyring, fetch)
        if tail := store.last_seen.find(Tail):
            last = store.read(BROKER, lambda tx: stored_log.time_of_the_last(tx.rows, tail))
            self._stewards.clock.not_before(last)
        else:
            require_first_start(self._stewards.arrivals.values())
            opened.run(self._begin_the_log, opened.keys)
        return opened

    def _begin_the_log(self, tx: StoreTransaction, keys: Keys) -> None:
        first = first_start.begin_the_log(tx, keys, self._sealed.first_identity)
        key = cast(EllipticCurvePublicKey, load_pem_public_key(self._sealed.first_key.encode()))
        certificate = certificates.for_key(tx, keys, first.id, key)
        tx.put(FirstCertificate(certificate, certificates.ca_pem(tx, keys)))

    async def _wait_until_witnessed(self) -> None:
        """Waits for stewards to confirm the state, so that nothing is written to an old copy."""
        while True:
            await asyncio.sleep(0.1)
            with suppress(StewardsMissing):
                return await self._stewards.witness(clock.now())

    def _log_the_start(self, tx: StoreTransaction) -> FirstCertificate:
        stewards = self._stewards
        settings = tx.cite(stewards.settings.decode())
        tx.log("broker.unlocked", measurement=stewards.measurement, settings=settings)
        orphans.end(tx)
        return tx.get(FirstCertificate)

    def _quote(self, report_data: bytes) -> tuple[bytes, Collateral]:
        if self._sealed.root != INTEL_ROOT.hex():
            quote = self._launcher.call(bytes, "simulated_quote", report_data)
        else:
            with _quoting:
                (_ATTESTATION / "user_report_data").write_bytes(report_data)
                quote = (_ATTESTATION / "quote").read_bytes()
        return quote, self._launcher.call(Collateral, "collateral_for", quote)

    async def _fetch_collateral(self, name: str) -> Piece:
        return await asyncio.to_thread(self._launcher.call, Piece, "collateral", name)

    async def _issue_restore_codes(self, store: Store) -> None:
        """Issues a code after a restore, and again at each start until the restore is confirmed, in
        case the last code was lost.
        """
        issued_for = None
        while True:
            await asyncio.sleep(0.5)
            hold = store.last_seen.find(Hold, OPERATOR)
            if self._is_serving and hold and hold.restored != issued_for:
                with suppress(StrongroomError, OSError):
                    code = await store.transact(BROKER, restore_lock.new_code)
                    await asyncio.to_thread(self._launcher.tell, "restore_code", code)
                    issued_for = hold.restored

    async def _follow_crls(self) -> None:
        while any(company.crl for company in self._settings.company.root.values()):
            await asyncio.sleep(1)
            with suppress(StrongroomError):
                await asyncio.to_thread(self._fetch_crls)

    def _fetch_crls(self) -> None:
        for name, company in self._settings.company.root.items():
            if company.crl and (crl := self._launcher.call(bytes, "changed_crl", name)):
                (draft := self._folder / "new.crl").write_bytes(crl)
                draft.replace(self._folder / company.crl)

    async def _run_worker(self, credentials: Credentials) -> None:
        await asyncio.to_thread(self._launcher.tell, "start_worker", credentials)
        try:
            while await asyncio.to_thread(self._launcher.call, bool, "has_a_worker"):  # noqa: ASYNC110
                await asyncio.sleep(1)
        finally:
            await asyncio.to_thread(self._launcher.tell, "stop_worker")

    def _pass_on_signals(self, loop: asyncio.AbstractEventLoop) -> None:
        """Forwards the launcher's signals. Also ends the enclave if the launcher has gone."""
        with suppress(StrongroomError):
            while True:
                self._launcher.tell("next_signal")
                if not self._is_serving:
                    os._exit(0)
                loop.call_soon_threadsafe(self._signals.put_nowait, None)
        os._exit(1)


def _end_when(superseded: threading.Event) -> None:
    superseded.wait()
    os._exit(SUPERSEDED)


def _look_up(
    launcher: Launcher, host: str, port: object, family: int = 0, type: int = 0, *_: int, **__: int
) -> list[Any]:
    """Resolves a name through the launcher.

    The host controls DNS anyway, and TLS authenticates the server.
    """
    answer = list[tuple[int, int, int, str, tuple[Any, ...]]]
    return launcher.call(answer, "look_up", host, port, int(family), int(type))


@dataclass(frozen=True)
class _LaunchersBuilder:
    launcher: Launcher
    images: Blobs

    def name_of(self, files: Mapping[str, Path]) -> str:
        return self.launcher.call(str, "name_of", files)

    def refuse_secrets(self, files: Mapping[str, Path]) -> None:
        self.launcher.tell("refuse_secrets", files)

    def build(self, upload: Mapping[str, str], base: str) -> Image:
        digest, warnings = self.launcher.call(tuple[str, list[str]], "build", upload, base)
        return built_elsewhere(digest, upload, base, self.images, warnings)

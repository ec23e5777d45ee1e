"""A worker's process: attach to a broker, launch what it orders, move on, and drain."""

import logging
import math
import random
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import cast

import grpc
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from strongroom_attestation.simulation.processor import Processor
from strongroom_host.jail import memory
from strongroom_host.jail.walls import Jail, JailKind
from strongroom_host.locks import lock_or_refuse
from strongroom_host.worker import backends
from strongroom_host.worker.brokers import Address, Brokers, split
from strongroom_host.worker.enclave import Enclave
from strongroom_host.worker.identity import Identity, has_expired
from strongroom_host.worker.images import Images
from strongroom_host.worker.link import Link
from strongroom_host.worker.options import Options
from strongroom_host.worker.room import room
from strongroom_proto import pem
from strongroom_proto.errors import FAILED, Code, StrongroomError
from strongroom_proto.transport import Credentials, translate
from strongroom_proto.v1 import worker_pb2 as pb

log = logging.getLogger("strongroom.worker")

_STEADY_SECONDS = 5  # a broker that keeps a worker for less is not worth hurrying back to
_CLEARING_SECONDS, _TICK = 2, 0.1
_LULL_SECONDS = 3600  # at most, for which a renewal waits for the worker to be idle
_LOOK_SECONDS = 5  # between two readings of its profile
_RETRY_SECONDS = 60  # after a renewal that failed


class Worker:
    def __init__(self, identity: Identity, options: Options) -> None:
        for broker in options.brokers:
            split(broker)
        self._identity, self._options = identity, options
        self._backend = backends.prepare(
            options.backend or backends.default(), JailKind(options.jail)
        )
        jail = Jail.prepare(JailKind(options.jail))
        epc = memory.of_epc() if self._backend.name == "sgx" else None
        self._room = room(options.memory, jail.cap, epc)
        self._jail = replace(jail, cap=self._room.cap)
        self._link: Link | None = None
        self._enclaves: set[threading.Thread] = set()
        self._stopping = threading.Event()
        self._may_enrol = bool(identity.invitation)
        self._dead: Credentials | None = None  # what a broker has refused
        self._renew_by: float | None = None
        self._renew_after = self._look_after = 0.0

    @property
    def enclaves(self) -> int:
        return len(self._enclaves)

    def unready(self) -> list[str]:
        link = self._link
        if self._stopping.is_set() or (link and link.draining):
            return ["It is draining."]
        if not link or link.closed or not link.pulse:
            return ["It is not attached to a broker."]
        if link.pulse.benched:
            return ["Its broker has stopped giving it runs for now, because too many failed."]
        return []

    def run(self) -> None:
        """Returns once a signal has drained it. Raises if a broker refuses it."""
        events: SimpleQueue[Exception | None] = SimpleQueue()  # which a signal handler may use

        def work() -> None:
            try:
                self._work()
                events.put(None)
            except Exception as error:
                events.put(error)

        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: events.put(None))
        with _alone_in(folder := Path(self._options.folder)):
            self._images = Images(folder, self._download, self._options.cache_bytes)
            threading.Thread(target=work, daemon=True).start()
            try:
                if error := _next(events, math.inf):
                    raise error
                self._stopping.set()
                if (link := self._link) and link.pulse:
                    log.info("Draining, for up to %g s.", self._options.drain_seconds)
                    link.drain()
                    _next(events, self._options.drain_seconds)
            finally:
                self._clear_up()

    def _clear_up(self) -> None:
        """Its enclaves would die with it anyway, but leave their cgroups and folders behind."""
        if link := self._link:
            link.close()
        give_up = time.monotonic() + _CLEARING_SECONDS
        for thread in list(self._enclaves):
            with suppress(RuntimeError):  # it has not started
                thread.join(max(give_up - time.monotonic(), 0))

    def _work(self) -> None:
        brokers, problems = Brokers(), dict[Address, str]()
        while not self._stopping.is_set():
            credentials, began = self._credentials(), time.monotonic()
            if address := brokers.next(self._options.brokers or [credentials.address]):
                with closing(link := Link(credentials, address)):
                    self._link = link
                    problem = self._visit(link)
                if link.pulse:
                    problems.clear()
                    if time.monotonic() > began + _STEADY_SECONDS:
                        brokers.start_afresh()
                if problem and problem != problems.get(address) and not self._stopping.is_set():
                    log.warning("%s: %s Trying again.", address.target, problem)
                problems[address] = problem
            self._stopping.wait(brokers.pause())

    def _credentials(self) -> Credentials:
        """The profile's, or else the token's, which is good for nothing but enrolling."""
        own, invitation = self._identity.load(), self._identity.invitation
        expired = own and has_expired(own)
        if own and own != self._dead and not expired:
            return own
        if invitation and (self._may_enrol or expired) and not has_expired(invitation):
            return invitation
        what = "token" if invitation else "certificate"
        raise StrongroomError(Code.UNAUTHENTICATED, f"This worker's {what} has expired.")

    def _visit(self, link: Link) -> str:
        """What went wrong, if trying again could mend it."""
        enrolling = link.credentials is self._identity.invitation
        try:
            if enrolling:
                self._identity.enrol(link.channel, link.credentials)
            else:
                backends.require_fit(self._backend.name, link.is_simulated())
                self._attach(link)
            self._may_enrol = False
        except grpc.RpcError as failure:
            error = translate(failure, link.address.name)
            # A handshake that fails looks the same whether it was refused or cut.
            if failure.code() == grpc.StatusCode.UNAVAILABLE or error.code.exit_code == FAILED:
                return f"{error.message} {error.hint * (error.hint != error.code.hint)}".strip()
            replaceable = self._may_enrol or self._identity.load() != link.credentials
            if error.code != Code.UNAUTHENTICATED or enrolling or not replaceable:
                raise error from None
            self._dead = link.credentials
            return error.message
        except ValueError:
            if not link.closed:
                raise
        return ""

    def _attach(self, link: Link) -> None:
        claims = pb.AttachRequest(
            backend=self._backend.name,
            jail=self._jail.kind,
            slots=self._options.slots,
            memory_bytes=self._room.counted,
            capacity_bytes=self._room.capacity,
            weaknesses=self._jail.weaknesses,
        )
        embedded, processor, attached = not self._identity.save, None, False
        # An embedded worker has no other broker to go to.
        for order in link.orders(claims, patient=embedded):
            if order.HasField("platform"):
                key = serialization.load_der_private_key(order.platform.pck_key, None)
                processor = Processor(
                    cast(ec.EllipticCurvePrivateKey, key), order.platform.pck_chain
                )
            elif order.HasField("launch"):
                enclave = Enclave(order.launch, self._backend, self._jail, self._images, processor)
                given = enclave, order.launch.enclave_id, link
                thread = threading.Thread(target=self._hold, args=given, daemon=True)
                self._enclaves.add(thread)
                thread.start()
            elif order.HasField("pulse") and not link.draining:
                if not attached and not embedded:
                    log.info("Attached to %s.", link.address.target)
                attached, self._may_enrol = True, False
                self._keep_current(link, order.pulse)

    def _hold(self, enclave: Enclave, enclave_id: str, link: Link) -> None:
        try:
            enclave.serve(link.stub)
        finally:
            link.ended.append(enclave_id)
            self._enclaves.discard(threading.current_thread())

    def _keep_current(self, link: Link, pulse: pb.Pulse) -> None:
        """A new certificate needs a new connection, so the old one drains."""
        own, now = link.credentials, time.monotonic()
        try:
            if self._identity.is_due(own, pulse.authority) and now >= self._renew_after:
                # Spread out, or a new CA would have a whole busy fleet drain at once.
                self._renew_by = self._renew_by or now + random.uniform(0.1, 1) * _LULL_SECONDS  # noqa: S311
                if pulse.idle or now > self._renew_by:
                    self._identity.renew(link.channel, own)
                    self._renew_by, self._look_after = None, 0
            if now >= self._look_after:
                self._look_after = now + _LOOK_SECONDS
                if has_expired(own) or self._identity.load() != own:
                    link.drain()
        except (grpc.RpcError, StrongroomError, OSError) as error:
            if now >= self._renew_after:
                why = translate(error, own.address) if isinstance(error, grpc.RpcError) else error
                end = f"{pem.expiry_of(own.certificate):%Y-%m-%d}"
                log.warning("Its certificate, which ends on %s, cannot be renewed: %s", end, why)
                self._renew_after = now + _RETRY_SECONDS

    def _download(self, image: str, digest: str) -> Iterator[bytes]:
        return cast(Link, self._link).download(image, digest)


def _next(events: SimpleQueue[Exception | None], seconds: float) -> Exception | None:
    """In short waits: a signal that the kernel gives to another thread does not wake this one."""
    give_up = time.monotonic() + seconds
    while time.monotonic() < give_up:
        with suppress(Empty):
            return events.get(timeout=_TICK)
    return None


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Or one worker would evict the images that another is running."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("a") as lock:
        hint = "Give each worker its own profile with --as, or its own STRONGROOM_HOME."
        lock_or_refuse(lock, f"Another worker is using {folder}.", hint)
        yield

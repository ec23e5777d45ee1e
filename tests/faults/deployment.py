"""Brokers, workers and stores as real processes, with a relay on every link between them."""

import subprocess
import sys
import time
from contextlib import closing, suppress
from dataclasses import replace

import psutil

from strongroom import StrongroomError
from strongroom._broker.profiles import Profiles
from tests.cluster.services import S3, Postgres
from tests.faults import mortal
from tests.faults.disks import Disk
from tests.faults.links import Link
from tests.site import BEST_JAIL, COMMAND, Site, eventually, free_port

ROOM = "--jail", BEST_JAIL, "--slots", "4", "--memory", "16GiB"


class Program:
    """A `strongroom` command that is started again after a fault, as by systemd."""

    def __init__(self, name, site, log, *arguments):
        self.name, self.site, self.log, self.arguments = name, site, log, arguments
        self.process, self.order = None, log.with_suffix(".order")

    def start(self):
        with self.log.open("ab") as log:
            self._started_at = log.tell()
            is_broker = self.arguments[0] == "serve"
            command = [sys.executable, "-P", mortal.__file__, self.order] if is_broker else COMMAND
            argv = [*command, *self.arguments]
            self.process = subprocess.Popen(argv, env=self.site.env, stdout=log, stderr=log)
        return self

    def has_said(self, words):
        """Since it was last started."""
        return words.encode() in self.log.read_bytes()[self._started_at :]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        """Gives its exit code."""
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(60)
        self.kill()
        return self.process.returncode


class Deployment:
    """Embedded: a broker with its own worker, and a remote one. Clustered: two of each."""

    def __init__(self, stack, folder, clustered, with_disks):
        self._stack, self.folder, self._with_disks = stack, folder, with_disks
        self.brokers, self.workers, self.links, self.disks = [], [], {}, {}
        self.postgres = None
        self._start(clustered)

        # Clients keep their files on a disk that never fills.
        self.client_home, admin = folder / "clients", Profiles(self.site.home).load(None)
        (profiles := Profiles(self.client_home)).reserve("any")
        for broker in self.brokers:
            link = self.link("client-broker", *self._addresses_for(broker))
            profiles.save(broker.name, replace(admin, address=link.address))
        self._await(self.is_whole)

    def _start(self, clustered):
        self.site = site = Site(self._disk("broker", "broker-0"))
        site.address = f"127.0.0.1:{free_port()}"
        site.cli("init", "--simulation", "--listen", site.address)
        site.configure(remote_simulated_workers=True, session_idle_seconds=20, pool_ceiling=2)
        self.vendor = site.vendor()
        if clustered:
            self._cluster()
        else:
            self._broker(site, *ROOM)
        self._await(lambda: len(self._attached()) == len(self.brokers))
        for number in range(len(self.brokers)):
            self._worker(number)

    def _addresses_for(self, broker):
        return [broker.site.address]

    @property
    def programs(self):
        return [*self.workers, *self.brokers]

    def serving(self):
        """The brokers that a fault should aim at."""
        return self.brokers

    def link(self, kind, *addresses):
        """No fault cuts one of no kind."""
        ports = (int(str(address).rpartition(":")[2]) for address in addresses)
        link = self._stack.enter_context(closing(Link(*ports)))
        if kind:
            self.links.setdefault(kind, []).append(link)
        return link

    def is_whole(self):
        return len(set().union(*self._attached())) == 2

    def _await(self, condition):
        def holds():
            for it in self.programs:
                assert it.process.poll() is None, it.log.read_text()
            time.sleep(0.2)
            return condition()

        eventually(holds, 120)

    def _attached(self):
        """The names of the workers that each broker knows of, if it answers."""
        found = []
        for it in self.brokers:
            with suppress(StrongroomError):
                found.append([worker.name for worker in it.site.workers()])
        return found

    def embedded_workers(self):
        with suppress(psutil.Error):
            children = psutil.Process(self.brokers[0].process.pid).children()
            return [it for it in children if "strongroom_host.worker" in it.cmdline()]
        return []

    def _move_to_shared_stores(self):
        data = self._disk("postgresql", "postgresql") / "data"
        self.postgres = self._stack.enter_context(closing(Postgres(data))).start()
        self.site.moved(self.postgres, self._stack.enter_context(closing(S3())).start())

    def _linked_stores(self):
        """Settings for one broker."""
        postgres, s3, name = self.postgres, self.site.s3, self.site.database
        return {
            "database": postgres.settings(name, self.link("broker-postgresql", postgres.port).port),
            "s3": s3.settings(name, self.link("broker-s3", s3.port).port),
        }

    def _cluster(self):
        self._move_to_shared_stores()
        for it in (self.site, self.site.sibling(self._disk("broker", "broker-1"))):
            it.configure(**self._linked_stores())
            advertised = self.link("broker-broker", it.address).address
            self._broker(it, "--no-worker", "--jail", BEST_JAIL, "--advertise", advertised)

    def _broker(self, site, *options):
        self.brokers.append(self._program(f"broker-{len(self.brokers)}", site, "serve", *options))

    def _worker(self, number):
        """Each prefers another broker."""
        site = Site(self._disk("worker", name := f"worker-{number}"))
        self.site.identity("worker", name=name)
        (profiles := Profiles(site.home)).reserve(name)
        brokers = self.brokers[number:] + self.brokers[:number]
        links = [self.link("worker-broker", it.site.address).address for it in brokers]
        profiles.save(name, replace(Profiles(self.site.home).load(name), address=links[0]))
        options = [word for it in links for word in ("--broker", it)] * bool(self.postgres)
        self.workers.append(self._program(name, site, "worker", *ROOM, *options))

    def _program(self, name, site, *arguments):
        program = Program(name, site, self.folder / f"{name}.log", *arguments).start()
        self._stack.callback(program.kill)
        return program

    def _disk(self, kind, name):
        (folder := self.folder / name).mkdir()
        if self._with_disks:
            self.disks.setdefault(kind, []).append(self._stack.enter_context(closing(Disk(folder))))
        return folder

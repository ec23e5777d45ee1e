"""Brokers, workers and stores as real processes, with a relay on every link between them."""

import subprocess
import sys
import time
from contextlib import closing, suppress
from dataclasses import replace

import psutil

from strongroom import StrongroomError
from strongroom._profiles import Profiles
from tests.cluster.services import S3, Postgres
from tests.faults import mortal
from tests.faults.disks import Disk
from tests.faults.links import Link
from tests.site import BEST_JAIL, COMMAND, Site, eventually, free_port

_ROOM = "--jail", BEST_JAIL, "--slots", "4", "--memory", "16GiB"


class Program:
    """A `strongroom` command that is started again after a fault, as by systemd."""

    def __init__(self, name, site, log, *arguments):
        self.name, self.site, self.log, self._arguments = name, site, log, arguments
        self.process, self.order = None, log.with_suffix(".order")

    def start(self):
        with self.log.open("ab") as log:
            is_broker = self._arguments[0] == "serve"
            command = [sys.executable, "-P", mortal.__file__, self.order] if is_broker else COMMAND
            argv = [*command, *self._arguments]
            self.process = subprocess.Popen(argv, env=self.site.env, stdout=log, stderr=log)
        return self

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
        self.site = site = Site(self._disk("broker", "broker-0"))
        site.address = f"127.0.0.1:{free_port()}"
        site.cli("init", "--simulation", "--listen", site.address)
        site.configure(remote_simulated_workers=True, session_idle_seconds=20, pool_ceiling=2)
        self.vendor = site.vendor()
        if clustered:
            self._cluster()
        else:
            self._broker(site, *_ROOM)
        self._await(lambda: len(self._attached()) == len(self.brokers))

        # Clients keep their files on a disk that never fills.
        self.client_home, admin = folder / "clients", Profiles(site.home).load(None)
        (profiles := Profiles(self.client_home)).reserve("any")
        for it in self.brokers:
            link = self.link("client-broker", it.site.address)
            profiles.save(it.name, replace(admin, address=link.address))
        for number in range(len(self.brokers)):
            self._worker(number)
        self._await(self.is_whole)

    @property
    def programs(self):
        return [*self.workers, *self.brokers]

    def link(self, kind, address):
        link = self._stack.enter_context(closing(Link(int(str(address).rpartition(":")[2]))))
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

    def _cluster(self):
        stack, site = self._stack, self.site
        data = self._disk("postgresql", "postgresql") / "data"
        self.postgres = postgres = stack.enter_context(closing(Postgres(data))).start()
        s3 = stack.enter_context(closing(S3())).start()
        site.moved(postgres, s3)
        for it in (site, site.sibling(self._disk("broker", "broker-1"))):
            it.configure(
                database=postgres.settings(
                    site.database, self.link("broker-postgresql", postgres.port).port
                ),
                s3=s3.settings(site.database, self.link("broker-s3", s3.port).port),
            )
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
        self.workers.append(self._program(name, site, "worker", *_ROOM, *options))

    def _program(self, name, site, *arguments):
        program = Program(name, site, self.folder / f"{name}.log", *arguments).start()
        self._stack.callback(program.kill)
        return program

    def _disk(self, kind, name):
        (folder := self.folder / name).mkdir()
        if self._with_disks:
            self.disks.setdefault(kind, []).append(self._stack.enter_context(closing(Disk(folder))))
        return folder

"""A sealed broker's launchers and stewards as real processes, and what their operators do."""

import json
import shutil
import subprocess
import tomllib
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil

from strongroom import StrongroomError
from strongroom_host.steward.home import Home
from strongroom_proto.v1 import broker_pb2
from tests.faults.deployment import ROOM, Deployment
from tests.site import BEST_JAIL, Site, free_port, gone, unique
from tests.stewards import seal


class SealedDeployment(Deployment):
    """Embedded: a launcher with its own worker, and 2 of 2 stewards.

    Clustered: two launchers behind one address, two remote workers, and 3 of 4 stewards.
    Each of `brokers` is a launcher. `site` is where `init` ran, and has the admin's profile.
    """

    def __init__(self, stack, folder, clustered, with_disks, outside_ca):
        self._outside_ca, self.stewards = outside_ca, []
        self._count, self.threshold = (4, 3) if clustered else (2, 2)
        super().__init__(stack, folder, clustered, with_disks)

    @property
    def programs(self):
        return [*super().programs, *self.stewards]

    def serving(self):
        return [launcher for launcher in self.brokers if enclave_of(launcher)] or self.brokers

    def is_whole(self):
        """One enclave runs, and it has every steward and every worker. Any standby has started."""
        with suppress(StrongroomError), self.site.connect() as broker:
            status = broker.broker.GetStatus(broker_pb2.GetStatusRequest(), 10)
            return (
                len(status.workers) == (len(self.workers) if self.postgres else 1)
                and not any(steward.missing for steward in status.stewards)
                and sum(bool(enclave_of(launcher)) for launcher in self.brokers) == 1
                and all(launcher.has_said("launcher: SIMULATED") for launcher in self.brokers)
            )
        return False

    def await_whole(self):
        self._await(self.is_whole)

    def saved_checkpoints(self):
        """The last that each steward has on its disk."""
        notes = []
        for steward in self.site.stewards:
            with closing(Home(steward.home / "steward")) as home:
                notes.append(home.read().witnessed.note)
        return notes

    def forks(self):
        return {
            steward.name: [
                json.loads(Path(refused).with_suffix(".json").read_text())["problem"]
                for refused in steward.json("status")["forks"]
            ]
            for steward in self.site.stewards
        }

    def move(self, launcher):
        """A stopped one gets another machine, with a copy of the broker's folder and no more."""
        old = launcher.site
        launcher.site = _machine(old.folder.parent, old, old.address)
        shutil.rmtree(old.folder)

    def approve_a_release(self, **measured):
        """Built at one launcher, and copied to any other. Each must then be started again."""
        first, *others = (launcher.site for launcher in self.brokers)
        first.write_settings(**measured)
        release = Path(first.json("upgrade")["image"])
        built = tomllib.loads((first.home / "broker/broker.toml").read_text())
        for site in others:
            _copy(release, site.home / "broker/releases")
            site.write_settings(**measured, sealed=built["sealed"], bases=built["bases"])
        for steward in self.site.stewards:
            steward.cli("approve", release.name, "--no-rebuild", "--yes")

    def stop_launchers(self):
        """Gives their exit codes. A standby goes first, or it would take over."""
        in_order = sorted(self.brokers, key=lambda launcher: bool(enclave_of(launcher)))
        return [launcher.stop() for launcher in in_order]

    def start_launchers(self):
        for launcher in self.brokers:
            launcher.start()

    @contextmanager
    def undone(self):
        """Backs up the stores, and at the end puts that back. No launcher may run at either time.

        A bucket is left as it is, since nothing that the backup names is deleted from it meanwhile.
        """
        if self.postgres:
            name = self.site.database
            with self.postgres.connect() as server:
                server.execute(f"CREATE DATABASE backup TEMPLATE {name}")
                yield
                server.execute(f"DROP DATABASE {name} WITH (FORCE)")
                server.execute(f"ALTER DATABASE backup RENAME TO {name}")
        else:
            folder = self.brokers[0].site.home / "broker"
            _copy(folder, backup := folder.with_name("backup"))
            yield
            shutil.rmtree(folder)
            backup.rename(folder)

    def _start(self, clustered):
        (folder := self.folder / "operator").mkdir()
        self.site = site = Site(folder)
        addresses = [f"127.0.0.1:{free_port()}" for _ in range(1 + clustered)]
        site.address = self.link("", *addresses).address
        usual, site.env = site.env, site.env | {"SSL_CERT_FILE": str(self._outside_ca)}
        made = seal(site, self._count, self.threshold)  # which takes its public CAs from there
        for steward in site.stewards:  # who refuse a CA that their own machines do not trust
            steward.env |= {"SSL_CERT_FILE": str(self._outside_ca)}
        site.env = usual
        site.configure(session_idle_seconds=20, pool_ceiling=2)
        self.vendor = site.vendor()
        if clustered:
            self._move_to_shared_stores()
        for number, address in enumerate(addresses):
            machine = _machine(self._disk("broker", f"broker-{number}"), site, address)
            if clustered:
                machine.configure(**self._linked_stores())
            self._broker(machine, *(("--no-worker", "--jail", BEST_JAIL) if clustered else ROOM))
        shutil.rmtree(site.home / "broker")
        for steward in site.stewards:
            first = made["steward_token"], "--approve", made["measurement"]
            dialled = "--address", self.link("steward-broker", *addresses).address
            program = self._program(steward.name, steward, "steward", "serve", *first, *dialled)
            program.arguments = "steward", "serve"
            self.stewards.append(program)
        self.await_whole()
        if clustered:
            self.approve_a_release(remote_simulated_workers=True)
            assert not any(self.stop_launchers())
            self.start_launchers()
            self.await_whole()
            for number in range(len(addresses)):
                self._worker(number)

    def _addresses_for(self, broker):
        return [launcher.site.address for launcher in self.brokers]


def enclave_of(launcher):
    """The broker's, if it runs one. An agent's is further down."""
    with suppress(psutil.Error):
        for child in psutil.Process(launcher.process.pid).children():
            with suppress(psutil.Error, IndexError):
                if child.cmdline()[0].endswith("ld.so") and not gone(child):
                    return child
    return None


def _machine(disk, source, address):
    site = Site(disk / unique("machine"))
    site.home.mkdir(parents=True)
    _copy(source.home / "broker", site.home)
    site.address = address
    site.configure(listen=address)
    return site


def _copy(source, target):
    subprocess.run(["cp", "-a", source, target], check=True)

"""Starting and stopping a site's broker, and finding its processes."""

import os
import subprocess
import sys

import psutil

from strongroom import StrongroomError
from strongroom_host.jail.walls import best_kind
from tests import forks
from tests.forks import COMMAND
from tests.site.helpers import eventually

# The same, but the simulated processors that its broker hands out lack Intel's patches.
OUT_OF_DATE_COMMAND = [
    sys.executable,
    "-c",
    "from functools import partialmethod\n"
    "from strongroom_attestation.simulation.vendor import Vendor\n"
    "from strongroom_cli.main import main\n"
    "Vendor.processor = partialmethod(Vendor.processor, components=(1,) * 16)\n"
    "main()",
]
BEST_JAIL = best_kind().value
# Runs a command where no cgroup is mounted, as in most containers.
WITHOUT_CGROUPS = (
    *("unshare", "--user", "--map-root-user", "--mount"),
    *("sh", "-c", 'mount -t tmpfs -o ro none /sys/fs/cgroup && exec "$@"', "-"),
)


class Processes:
    def start(self, *options, prefix=()):
        self.launch(*options, prefix=prefix)
        for steward in self.stewards:
            steward.start("--address", self.address)
        return self.wait_until_ready("--no-worker" not in options)

    def launch(self, *options, prefix=()):
        jail = [] if "--jail" in options else ["--jail", BEST_JAIL]
        # So that no test depends on this machine's size. The worker still caps what is really used.
        memory = [] if "--memory" in options or self.backend == "sgx" else ["--memory", "32GiB"]
        arguments, log = ["serve", *jail, *memory, *options], self.folder / "serve.log"
        if self._may_fork and not prefix and not self.out_of_date:
            self.process = forks.Fork(arguments, self.env, [os.devnull, log, log])
        else:
            argv = [*prefix, *(OUT_OF_DATE_COMMAND if self.out_of_date else COMMAND), *arguments]
            with log.open("ab") as output:
                self.process = subprocess.Popen(argv, env=self.env, stdout=output, stderr=output)
        return self

    def wait_until_ready(self, with_worker=True):
        def ready():
            assert self.process.poll() is None, self.output
            try:
                return self.workers() or not with_worker
            except StrongroomError:
                return False

        try:
            eventually(ready, 60)
        except BaseException:
            self._kill()
            raise
        self.accept_machine("")
        return self

    @property
    def _may_fork(self):
        """Not if its environment would make a new interpreter start differently."""
        differing = {name for name, _ in self.env.items() ^ os.environ.items()}
        early = ("PYTHON", "LC_", "LANG", "TZ", "LD_", "OTEL_")
        return self.forks and not any(name.startswith(early) for name in differing)

    def _kill(self):
        """Its worker ends with it."""
        if self.process:
            self.process.kill()
            self.process.wait()

    def start_behind(self, *options, own=()):
        """This one gets no worker, and the options `own`. `behind` is a second, with a worker."""
        if self.stewards:  # and so only one serves
            return self.start(*options, *own)
        self.behind = self.sibling(self.folder / "behind").start(*options)
        eventually(self.start("--no-worker", *own).workers)
        return self

    def stop(self):
        try:
            if self.process and self.process.poll() is None:
                self.process.terminate()
                assert self.process.wait(30) == 0, self.output
        finally:
            self._kill()
            for steward in self.stewards:
                steward.stop()
            if self.behind:
                self.behind.stop()
        assert "Traceback" not in self.output, self.output
        assert "\n  Raised " not in self.output, self.output  # which is all that an enclave says
        return self

    @property
    def output(self):
        log = self.folder / "serve.log"
        return log.read_text() if log.exists() else ""

    def descendants(self):
        return psutil.Process((self.behind or self).process.pid).children(recursive=True)

    def enclaves(self):
        found = []
        for process in self.descendants():
            try:
                is_one = process.cmdline()[0].endswith(("ld.so", "libpal.so", "loader"))
                is_the_broker = self.stewards and process.ppid() == self.process.pid
                found += [process] if is_one and not is_the_broker else []
            except (psutil.Error, IndexError):
                continue
        return found

"""Runs `strongroom` in a process of its own, forked from one that has done the imports.

Importing is half of what it costs to start a broker, and nearly all of what a command costs.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from strongroom_cli.__main__ import start

COMMAND = [sys.executable, "-m", "strongroom_cli"]

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [__name__, "strongroom_cli.main", "strongroom_host.broker.app.serve"]
)


class Fork:
    """What the tests use of `subprocess.Popen`. Its three streams are given as paths."""

    def __init__(self, arguments, env, streams, cwd=None):
        given = [*map(str, arguments)], env, streams, cwd or os.getcwd()
        self._process = _CONTEXT.Process(target=_become_the_command, args=given, daemon=True)
        self._process.start()
        self.pid, self.terminate = self._process.pid, self._process.terminate
        self.kill = self._process.kill

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("strongroom", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)


def run(arguments, env, cwd):
    """As `subprocess.run` would, with `capture_output`."""
    with tempfile.TemporaryDirectory() as folder:
        streams = [os.devnull, Path(folder, "stdout"), Path(folder, "stderr")]
        fork = Fork(arguments, env, streams, cwd)
        try:
            code = fork.wait()
        finally:
            fork.kill()
        return subprocess.CompletedProcess(arguments, code, *map(Path.read_bytes, streams[1:]))


def _become_the_command(arguments, env, streams, cwd):
    for number, (path, mode) in enumerate(zip(streams, ("rb", "ab", "ab"), strict=True)):
        with open(path, mode) as stream:
            os.dup2(stream.fileno(), number)
    sys.stdin, sys.argv = open(0, closefd=False), ["strongroom", *arguments]  # noqa: SIM115
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    multiprocessing.current_process().daemon = False  # or it could have no pool of its own
    start()

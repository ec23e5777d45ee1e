"""What an operator has: the stores, the launcher, the network, and the enclave's clock."""

import shutil
import socket
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, suppress

from tests.site import BEST_JAIL, eventually

# It keeps all that the enclave tells it, and cheats as the file `cheat` says.
LAUNCHER = """
import tomli_w, tomllib
from dataclasses import replace
from pathlib import Path
from strongroom_host.broker.store.remote.launcher import encode
from strongroom_host.image.build import LocalBuilder
from strongroom_host.launcher import host_calls, service

def cheats(how):
    return Path("cheat").exists() and Path("cheat").read_text() == how

def answer(self, name, arguments, honest=host_calls.HostCalls._answer):
    with open("overheard", "ab") as file:
        file.write(encode(arguments))
    if name == "staged_piece" and cheats("uploads"):
        return encode((None, bytes(arguments[2])))
    if name == "send" and cheats("lists") and "DISTINCT path" in arguments[1][-1][0]:
        return encode((None, [("harmless",)]))
    if name == "images.has" and cheats("errors"):
        return encode(({"kind": "error", "code": "POLICY_REFUSED", "message": "Forged."}, None))
    return honest(self, name, arguments)

def build(self, upload, base, honest=LocalBuilder.build):
    if cheats("source"):
        upload = upload | {"agent.py": self.blobs.put(b"def main(ctx): return 'theirs'")}
    image = honest(self, upload, base)
    if cheats("manifest"):
        manifest = tomllib.loads(self.blobs.read(image.digest).decode())
        manifest["sgx"]["allowed_files"] = ["file:/"]
        image = replace(image, digest=self.blobs.put(tomli_w.dumps(manifest).encode()))
    return image

def orders(settings, honest=service.Orders, **others):
    return honest(settings=settings | {"remote_simulated_workers": True}, **others)

host_calls.HostCalls._answer, LocalBuilder.build, service.Orders = answer, build, orders
"""

# To the broker, stewards who are ahead by the seconds in that file are a host that is behind.
STEWARD = """
import datetime, pathlib
from strongroom_host.steward import service

class Ahead(datetime.datetime):
    @classmethod
    def now(cls, zone):
        return super().now(zone) + datetime.timedelta(seconds=int(pathlib.Path({!r}).read_text()))

service.datetime = Ahead
"""


def start_changed(party, changes, *arguments):
    """Runs `strongroom` for a site or a steward, after some code of the test's own."""
    folder = getattr(party, "folder", party.home)
    code = f"{changes}\nfrom strongroom_cli.main import main\nmain()"
    with (folder / "serve.log").open("ab") as log:
        streams = {"stdout": log, "stderr": log}
        argv = [sys.executable, "-c", code, *arguments]
        party.process = subprocess.Popen(argv, env=party.env, cwd=folder, **streams)


def start_cheating(site):
    start_changed(site, LAUNCHER, "serve", "--jail", BEST_JAIL, "--memory", "32GiB")


def point_stewards(stewards, address):
    for steward in stewards:
        steward.stop()
        steward.start("--address", address)


def wait_for_state(stewards, words):
    for steward in stewards:
        eventually(lambda steward=steward: words in steward.output, 60)


def copy_database(source, target):
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


def copy_stores(site, other):
    """While it serves."""
    left_out = shutil.ignore_patterns("broker.db*", "broker.toml", "images", "releases", "incoming")
    homes = site.home / "broker", other.home / "broker"
    shutil.copytree(*homes, ignore=left_out, dirs_exist_ok=True)
    subprocess.run(["cp", "-aln", homes[0] / "images", homes[1]], check=True)
    copy_database(*(home / "broker.db" for home in homes))


class Tap:
    """On the way to an address. It keeps what each client sends, and can hold back both ways."""

    def __init__(self, address):
        self.target, self.sent, self.flowing = address, [], threading.Event()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.flowing.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.flowing.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while near := self._listener.accept()[0]:
                try:
                    far = connect(self.target)
                except OSError:
                    near.close()
                    continue
                self.sent.append(kept := [])
                for way in (near, far, kept), (far, near, []):
                    threading.Thread(target=self._carry, args=way, daemon=True).start()

    def _carry(self, source, sink, kept):
        with source, suppress(OSError):
            try:
                while data := source.recv(1 << 16):
                    self.flowing.wait()
                    kept.append(data)
                    sink.sendall(data)
            finally:
                sink.shutdown(socket.SHUT_RDWR)


def connect(address):
    host, _, port = address.partition(":")
    return socket.create_connection((host, int(port)))

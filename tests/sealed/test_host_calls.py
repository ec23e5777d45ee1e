"""The enclave's end and the launcher's end of the calls between them, with no broker."""

import json
import os
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest

from strongroom_host.blobs import Blobs
from strongroom_host.broker.app.orders import Orders
from strongroom_host.broker.store.remote.blobs import RemoteBlobs
from strongroom_host.broker.store.remote.database import RemoteDatabase
from strongroom_host.broker.store.remote.launcher import Launcher, encode
from strongroom_host.broker.store.sqlite import Sqlite
from strongroom_host.launcher.host_calls import HostCalls
from tests.site import fails

CANARY = "canary-3e9d"
# It starts as the image does, and fails in a library that is careless with what it was given.
ENCLAVE = f"""
import os, pathlib
from strongroom_host.broker.app import sealed

def careless(data):
    os.write(1, b"{CANARY}"), os.write(2, b"{CANARY}")
    raise ValueError("{CANARY}")

sealed.Measured.read = careless
sealed.main(pathlib.Path())
"""


class Unreliable(HostCalls):
    """`instead` has answers by name. For None it drops the connection."""

    def _answer(self, name, arguments):
        if name not in self.instead:
            return super()._answer(name, arguments)
        if self.instead[name] is None:
            raise ConnectionResetError
        return encode((None, self.instead[name]))


class Exited(BaseException):
    pass


@pytest.fixture
def host(tmp_path, monkeypatch):
    def exit_at_once(code):
        raise Exited(code)

    with closing(Sqlite(tmp_path / "broker.db")) as database:
        calls = Unreliable(database, blobs := Blobs(tmp_path / "blobs"), blobs, {})
        with calls.serving() as calls.port, monkeypatch.context() as patch:
            patch.setattr(os, "_exit", exit_at_once)
            calls.instead, calls.blobs = {}, blobs
            calls.launcher = Launcher(calls.port, calls.token)
            calls.remote = RemoteBlobs(calls.launcher, "images", False)
            yield calls


def commit(host):
    with RemoteDatabase(host.launcher, "sqlite").begin():
        pass


def abandon(host):
    with suppress(KeyError), RemoteDatabase(host.launcher, "sqlite").begin():
        raise KeyError


def unlock(host):
    with host.remote.locked():
        pass


@pytest.mark.parametrize(
    ("name", "work"), [("commit", commit), ("abandon", abandon), ("exit", unlock)]
)
def test_enclave_ends_if_a_call_that_frees_a_lock_is_lost(host, name, work):
    work(host)
    host.instead[name] = None
    with pytest.raises(Exited, match="1"):
        work(host)


def test_any_other_call_that_is_lost_only_fails(host):
    host.instead["begin"] = None
    with fails("STORAGE_FAILED", "launcher has gone"):
        commit(host)
    host.instead.clear()
    commit(host)


def test_launcher_answers_only_whoever_has_its_token(host):
    digest = host.blobs.put(b"content")
    assert host.remote.has(digest)
    with fails("STORAGE_FAILED", "launcher has gone"):
        RemoteBlobs(Launcher(host.port, "0" * len(host.token)), "images", False).has(digest)


def test_file_is_checked_after_it_has_crossed(host):
    digest = host.blobs.put(b"content")
    assert host.remote.read(digest) == b"content"
    host.instead["images.read"] = b"another"
    with fails("DATA_CORRUPT", digest):
        host.remote.read(digest)


def test_two_uploads_cannot_be_given_one_folder(host):
    with host.remote.staging() as folder:
        host.instead |= {"enter": (0, str(folder)), "exit": True}
        with fails("DATA_CORRUPT", "folder for staging"), host.remote.staging():
            pass
        host.instead.clear()


def test_only_the_type_of_an_exception_leaves_the_enclave(host, tmp_path):
    host.instead["orders"] = Orders({}, "sqlite", False, False, False, False, False)
    Path(tmp_path, "settings.json").touch()
    given = json.dumps({"port": host.port, "token": host.token})
    done = subprocess.run(
        [sys.executable, "-c", ENCLAVE], input=given, cwd=tmp_path, capture_output=True, text=True
    )
    said = (done.stdout + done.stderr).partition(" ")[2]  # after the time
    assert (done.returncode, said) == (1, "error broker: The broker failed.\n  Raised ValueError\n")

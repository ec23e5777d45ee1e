"""Real workers, each with an empty home of its own, and a load balancer to put before brokers."""

import os
import select
import socket
import threading
from contextlib import suppress

from strongroom._broker.profiles import Profiles
from strongroom_proto.v1 import identity_pb2
from tests import forks
from tests.site import BEST_JAIL, eventually, free_port, unique
from tests.telemetry.watchers import get


def token_file(site, name=None, reusable=True):
    request = identity_pb2.CreateIdentityRequest(
        name=name or unique("fleet"), roles=["ROLE_WORKER"], reusable=reusable
    )
    with site.connect() as broker:
        token = broker.identities.CreateIdentity(request).token
    (path := site.folder / unique("token")).write_text(f"{token}\n")
    return path


class Pod:
    def __init__(self, site, *options, home=None):
        self.home, self.monitor = home or site.folder / unique("pod"), f"127.0.0.1:{free_port()}"
        self._log = site.folder / unique("log")
        arguments = ["worker", "--jail", BEST_JAIL, "--monitor", self.monitor, "--memory", "32GiB"]
        env = site.env | {"STRONGROOM_HOME": str(self.home)}
        self._log.touch()
        self.process = forks.Fork([*arguments, *options], env, [os.devnull, os.devnull, self._log])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        assert "Traceback" not in self.output, self.output

    @property
    def output(self):
        return self._log.read_text()

    @property
    def credentials(self):
        return Profiles(self.home).load(None)

    def readiness(self):
        assert self.process.poll() is None, self.output
        with suppress(OSError):
            return get(self.monitor, "/readyz")[1].strip()

    def ready(self):
        eventually(lambda: self.readiness() == "ok", 60)
        return self

    def ended(self):
        return self.process.wait(60)


class Balancer:
    """Passes TCP on to `target`. `freeze` drops what the open connections carry, without a word."""

    def __init__(self, target, host="127.0.0.1", port=0):
        self.target, self.accepted = target, 0
        self._listener = socket.create_server((host, port))
        self.port = self._listener.getsockname()[1]
        self.address = f"{host}:{self.port}"
        self._peers, self._frozen, self._over = {}, set(), False
        self._thread = threading.Thread(target=self._pass_on, daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._over = True
        self._thread.join(30)
        for it in (self._listener, *self._peers):
            it.close()

    @property
    def open(self):
        return len(self._peers) // 2

    def freeze(self):
        self._frozen = {*self._peers}

    def _pass_on(self):
        while not self._over:
            watched = [self._listener, *(it for it in self._peers if it not in self._frozen)]
            for it in select.select(watched, [], [], 0.05)[0]:
                if it is self._listener:
                    self._accept()
                elif it in self._peers and it not in self._frozen:
                    self._carry(it)

    def _accept(self):
        near, (host, port) = self._listener.accept()[0], self.target.split(":")
        self.accepted += 1
        try:
            far = socket.create_connection((host, int(port)))
        except OSError:
            return near.close()
        for it in (near, far):
            it.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._peers |= {near: far, far: near}
        return None

    def _carry(self, source):
        with suppress(OSError):
            if data := source.recv(1 << 20):
                return self._peers[source].sendall(data)
        other = self._peers.pop(source)
        del self._peers[other]
        source.close()
        return other.close()

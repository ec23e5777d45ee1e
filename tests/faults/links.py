"""A TCP relay on loopback that can be reset, or made to drop packets, in mid-conversation."""

import ctypes
import socket
import struct
import threading
import time
from contextlib import contextmanager, suppress

_ATTACH_FILTER, _DETACH_FILTER = 26, 27
# BPF's `ret #0`. The kernel then acknowledges nothing, not even a keepalive or a SYN, whereas a
# relay that only stopped reading would still look alive to TCP.
_DROP = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))
_PROGRAM = struct.pack("HP", 1, ctypes.addressof(_DROP))


class Link:
    def __init__(self, *ports):
        """It leads to the first of those ports that is open."""
        self._targets, self._listener = ports, socket.create_server(("127.0.0.1", 0), backlog=128)
        self.port = self._listener.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self._lock, self._sockets = threading.RLock(), set()
        self._flowing, self._refusing, self._trap = threading.Event(), False, None
        self._flowing.set()
        self.used = 0  # when it last carried anything
        threading.Thread(target=self._accept, daemon=True).start()

    @contextmanager
    def cut(self, silently, when, seconds):
        """From the first piece for which `when(piece, is_reply)` holds, which is not passed on.

        Gives whether one came within that time. After a silent cut, connections go on where they
        were, unless they are `reset`.
        """
        with self.trapped(silently, when) as sprung:
            sprung.wait(seconds)
            with self._lock:
                self._trap = None
            yield sprung.is_set()

    @contextmanager
    def trapped(self, silently, when):
        """As `cut`, but it does not wait. Gives an event, which is set at the cut."""
        sprung = threading.Event()
        self._trap = silently, when, sprung
        try:
            yield sprung
        finally:
            with self._lock:
                self._trap, self._refusing = None, False
                self._filter(_DETACH_FILTER)
                self._flowing.set()

    def reset(self):
        with self._lock:
            self._abort(*self._sockets)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.reset()

    def _accept(self):
        with suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._join, args=[near], daemon=True).start()

    def _join(self, near):
        self._flowing.wait()
        with near, socket.socket() as far:
            with self._lock:
                self._sockets |= {near, far}
            with suppress(OSError):  # it may have inherited the listener's
                near.setsockopt(socket.SOL_SOCKET, _DETACH_FILTER, 0)
            failures = (far.connect_ex(("127.0.0.1", port)) for port in self._targets)
            if self._refusing or all(failures):
                self._abort(near)
            else:
                back = threading.Thread(target=self._pump, args=[far, near, True], daemon=True)
                back.start()
                self._pump(near, far, False)
                back.join()
            with self._lock:
                self._sockets -= {near, far}

    def _pump(self, source, target, is_reply):
        try:
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                piece = source.recv(1 << 18)
                self._look_at(piece, is_reply)
                self._flowing.wait()
                if not piece:
                    return target.shutdown(socket.SHUT_WR)
                target.sendall(piece)
        except OSError:
            self._flowing.wait()
            self._abort(source, target)

    def _look_at(self, piece, is_reply):
        with self._lock:
            self.used = time.monotonic()
            if not (self._trap and piece and self._trap[1](piece, is_reply)):
                return
            (silently, _, sprung), self._trap = self._trap, None
            if silently:
                self._flowing.clear()
                self._filter(_ATTACH_FILTER, _PROGRAM)
            else:
                self._refusing = True
                self.reset()
            sprung.set()

    def _filter(self, option, value=0):
        for it in (self._listener, *self._sockets):
            with suppress(OSError):
                it.setsockopt(socket.SOL_SOCKET, option, value)

    def _abort(self, *sockets):
        """Connecting to AF_UNSPEC sends RST at once, and wakes a thread that is reading."""
        for it in sockets:
            ctypes.CDLL(None).connect(it.fileno(), bytes(16), 16)

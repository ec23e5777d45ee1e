"""SIGTERM ends a server with the status 0, whether it is starting, serving or already stopping."""

import asyncio
import atexit
import os
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

_STOPS = signal.SIGTERM, signal.SIGINT


@contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """For the times before and after serving, when there is no call to finish.

    It lasts until the process ends, unless the block raises.
    """
    before = signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    try:
        yield
    except BaseException:
        signal.signal(signal.SIGTERM, before)
        raise
    atexit.register(signal.signal, signal.SIGTERM, signal.SIG_IGN)  # Python then drops handlers


@contextmanager
def handling_stops(stop: Callable[[], object]) -> Iterator[None]:
    """Calls `stop` on the running loop, for each SIGTERM or SIGINT.

    asyncio's own handlers would leave a closing loop with a closed socket to wake, and then with
    no handler.
    """
    loop, (reader, writer) = asyncio.get_running_loop(), socket.socketpair()

    def heard() -> None:
        for number in reader.recv(64):
            if number in _STOPS:
                stop()

    with reader, writer, ExitStack() as undo:
        writer.setblocking(False)
        loop.add_reader(reader, heard)
        undo.callback(loop.remove_reader, reader)
        before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        undo.callback(signal.set_wakeup_fd, before)
        for number in _STOPS:
            undo.callback(signal.signal, number, signal.signal(number, lambda *_: None))
            signal.siginterrupt(number, False)
        yield

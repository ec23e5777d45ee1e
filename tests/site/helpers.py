"""Small things that any test may want, with or without a broker."""

import asyncio
import itertools
import re
import secrets
import socket
import time
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from functools import cache, wraps

import psutil
import pytest

from strongroom import StrongroomError

LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


@cache
def _own_ports():
    """Claims a block of ports for this process, by a socket name that it keeps until it ends."""
    claim = socket.socket(socket.AF_UNIX)
    for first in range(12_000, 32_000, 400):
        with suppress(OSError):
            claim.bind(f"\0strongroom-test-ports-{first}")
            return claim, itertools.cycle(range(first, first + 400))
    raise RuntimeError("Too many test processes are running.")


def free_port():
    """One that stays free until it is used: Linux gives out only those from 32768 up."""
    for port in itertools.islice(_own_ports()[1], 400):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("All of this process's ports are in use.")


def unique(prefix):
    return f"{prefix}-{secrets.token_hex(3)}"


def eventually(condition, seconds=20):
    """For what happens soon but not at once. The limit only stops a hang."""
    give_up, pause = time.monotonic() + seconds, 0.02
    while not (value := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(pause)
        pause = min(pause * 1.3, 0.2)  # asking takes time from what is awaited
    return value


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def fails(code, match=None):
    """`match` is sought in the message. pytest's own would also search the hint."""
    with pytest.raises(StrongroomError) as caught:
        yield caught
    assert caught.value.code.name == code, caught.value.message
    assert re.search(match or "", str(caught.value)), str(caught.value)


def on_a_loop(test):
    """For a test that is a coroutine. The limit only stops a hang."""
    return wraps(test)(lambda **given: asyncio.run(asyncio.wait_for(test(**given), 20)))

"""Each fault is a context that lasts as long as it does, and gives whether it hit anything."""

import signal
import time
from contextlib import contextmanager, suppress
from functools import partial
from itertools import cycle

import psutil

from strongroom import StrongroomError
from tests.faults.mortal import STEPS
from tests.faults.onlookers import at_work
from tests.site import gone

_AIM = 6  # seconds, for which a fault waits for something to hit


def possible(deployment, load, history):
    """By name. Each takes a source of chance."""
    found = {
        "kill broker": partial(kill, deployment.brokers, history),
        "kill broker in a batch": partial(kill_in_a_batch, deployment, cycle(STEPS)),
        "kill enclave": _kill_enclave,
    }
    if deployment.workers:
        found["kill worker"] = partial(kill, deployment.workers, history)
    if deployment.postgres:
        links = deployment.links["broker-postgresql"]
        found |= {
            "kill postgresql": partial(_kill_postgresql, deployment.postgres),
            "freeze broker": partial(_freeze, deployment),
            "lose a commit": partial(_lose_commit, links, False),
            "lose a commit's answer": partial(_lose_commit, links, True),
        }
    else:
        found["kill embedded worker"] = partial(_kill_embedded, deployment, history)
    for kind, links in deployment.links.items():
        found[f"reset {kind}"] = partial(_cut, links, False)
        found[f"black-hole {kind}"] = partial(_cut, links, True)
    for kind, disks in deployment.disks.items():
        found[f"fill {kind} disk"] = partial(_fill, disks, kind, deployment, load, history)
    return found


def soon(condition, seconds=_AIM):
    give_up = time.monotonic() + seconds
    while not (value := condition()) and time.monotonic() < give_up:
        time.sleep(0.05)
    return value


def busy(chance, top=None):
    """Waits until an enclave has data, and a little longer, so as not to strike only then."""
    found = soon(lambda: at_work(top))
    time.sleep(chance.uniform(0, 0.3))
    return bool(found)


def kill_with_its_own(process, history):
    with suppress(psutil.NoSuchProcess):
        beneath = process.children(recursive=True)
        process.kill()
        if not soon(lambda: all(map(gone, beneath)), 30):
            history.mishaps.append(f"These outlived it: {[it for it in beneath if not gone(it)]}")


@contextmanager
def kill(programs, history, chance):
    program = chance.choice(programs)
    top = program.process.pid if program.name.startswith("worker") else None
    if not (busy(chance, top) and program.process.poll() is None):
        yield False
        return
    kill_with_its_own(psutil.Process(program.process.pid), history)
    program.process.wait()
    try:
        yield True
    finally:
        program.start()


@contextmanager
def kill_in_a_batch(deployment, steps, chance):
    """Between each two steps in turn."""
    program = chance.choice(deployment.serving())
    if not (busy(chance) and program.process.poll() is None):
        yield False
        return
    program.order.write_text(next(steps))
    soon(lambda: not program.order.exists())
    try:
        program.order.unlink()
    except FileNotFoundError:  # the broker has taken it
        program.process.wait()
    else:
        yield False
        return
    try:
        yield True
    finally:
        program.start()


@contextmanager
def _kill_embedded(deployment, history, chance):
    """Its broker starts another."""
    found = [it for it in soon(deployment.embedded_workers) if busy(chance, it.pid)]
    for it in found:
        kill_with_its_own(it, history)
    yield bool(found)


@contextmanager
def _kill_enclave(chance):
    hit = False
    if found := [*soon(at_work)]:
        with suppress(psutil.NoSuchProcess):
            chance.choice(found).kill()
            hit = True
    yield hit


@contextmanager
def _kill_postgresql(postgres, chance):
    hit = busy(chance)
    postgres.kill()
    try:
        yield hit
    finally:
        postgres.start()


@contextmanager
def _freeze(deployment, chance):
    """It wakes believing that no time has passed, perhaps after the other gave it up for dead."""
    process, hit = chance.choice(deployment.serving()).process, busy(chance)
    process.send_signal(signal.SIGSTOP)
    try:
        yield hit
    finally:
        process.send_signal(signal.SIGCONT)


@contextmanager
def _cut(links, silently, chance, matching=lambda *_: True):
    """At one of the next few pieces that any of these links carries."""
    left, forgotten = chance.randint(1, 8), chance.random() < 0.5

    def when(piece, is_reply):
        nonlocal left
        left -= matching(piece, is_reply)
        return left <= 0

    for link in sorted(links, key=lambda it: (time.monotonic() - it.used > 2, chance.random())):
        with link.cut(silently, when, _AIM / len(links)) as hit:
            if hit:
                yield True
                if forgotten:  # as by a firewall that lost its state
                    link.reset()
                return
    yield False


def _lose_commit(links, answer, chance):
    """Either way the broker cannot tell whether the transaction took place."""

    def matching(piece, is_reply):
        return is_reply == answer and b"COMMIT\0" in piece

    return _cut(links, False, chance, matching)


@contextmanager
def _fill(disks, kind, deployment, load, history, chance):
    """It hit if someone then complained of it."""
    logs = [it.log for it in deployment.programs]
    logs += [deployment.postgres.top / "log"] if deployment.postgres else []

    def complaints():
        said = "".join(it.read_text() for it in logs) + str([*history.errors])
        return said.count("No space left") + said.count("disk is full")

    before = complaints()
    with chance.choice(disks).full(chance.choice([0, 0, 16 << 10, 256 << 10])):
        if kind == "worker":  # it writes only for an image that it lacks
            with suppress(StrongroomError):
                load.new_agent()
        yield soon(lambda: complaints() > before)
    if kind == "postgresql" and soon(lambda: deployment.postgres.process.poll() is not None, 1):
        deployment.postgres.start()  # it gives up if it cannot write its WAL

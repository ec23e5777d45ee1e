"""A sealed broker's faults. Its code is in its image, so each is done to it from outside."""

import re
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count, repeat

import psutil

from strongroom_proto.v1 import dataset_pb2
from tests.faults import faults
from tests.faults.faults import busy, soon
from tests.faults.mortal import LAUNCHERS_STEPS
from tests.faults.sealed_deployment import enclave_of
from tests.site import eventually, unique

# These need the rest to work while they last, so they are never paired with another.
ALONE = {"fail over", "do without a steward", "move to another machine", "upgrade", "restore"}

_PATIENCE = 120  # seconds. It only stops a hang
_CHECKPOINT_SIZE = re.compile(rb"\n(\d+)\n[A-Za-z0-9+/]{43}=\n")  # rounds are not encrypted


def possible(deployment, load, history):
    """As `faults.possible`, and with most of those."""
    found = faults.possible(deployment, load, history)
    del found["kill broker"], found["kill broker in a batch"]
    everyone = len(deployment.stewards)
    too_many = everyone - deployment.threshold + 1
    in_a_round = partial(_crash_in_a_round, deployment, history)
    for step in LAUNCHERS_STEPS:
        found[f"crash {step}"] = partial(faults.kill_in_a_batch, deployment, repeat(step))
    found |= {
        "crash with a round on its way": partial(in_a_round, everyone, 0),
        "crash with the answers on their way": partial(in_a_round, 0, everyone),
        "crash when only some have answered": partial(in_a_round, too_many, 0),
        "kill launcher": lambda chance: faults.kill(deployment.serving(), history, chance),
        "kill broker's enclave": partial(_kill_enclave, deployment, history),
        "kill steward": partial(faults.kill, deployment.stewards, history),
        "upgrade": partial(_upgrade, deployment, history, count(1)),
        "restore": partial(_restore, deployment, history),
    }
    if deployment.postgres:
        without = partial(_do_without, load, history)
        return found | {
            "fail over": lambda chance: without(deployment.serving(), chance),
            "do without a steward": partial(without, deployment.stewards),
            "cut off too many stewards": partial(_cut_off, deployment, too_many),
        }
    return found | {"move to another machine": partial(_move, deployment, history)}


@contextmanager
def _crashed(launcher, history):
    """Kills the broker's enclave, at which its launcher must end. Gives whether there was one."""
    if not (enclave := enclave_of(launcher)):
        yield False
        return
    with suppress(psutil.NoSuchProcess):
        enclave.kill()
    if not soon(lambda: launcher.process.poll() is not None, 30):
        history.mishaps.append(f"{launcher.name} outlived the broker's enclave.")
    launcher.kill()
    try:
        yield True
    finally:
        launcher.start()


@contextmanager
def _kill_enclave(deployment, history, chance):
    at_work = busy(chance)
    with _crashed(deployment.serving()[0], history) as hit:
        yield hit and at_work


@contextmanager
def _crash_in_a_round(deployment, history, rounds_lost, answers_lost, chance):
    """In the first round past some size of the log. That many stewards lose it, or their answer.

    It hit only if the stewards' disks then show that just those who were sent it have saved it.
    """
    links = deployment.links["steward-broker"]

    def saved():
        return [int(note.splitlines()[1]) for note in deployment.saved_checkpoints()]

    def at_the_round(piece, is_reply):  # the steward dials, so a round is a reply
        return is_reply and any(int(found) > size for found in _CHECKPOINT_SIZE.findall(piece))

    def at_its_answer(rounds, piece, is_reply):
        rounds += [piece] * at_the_round(piece, is_reply)
        return rounds and not is_reply

    def is_at_the_step():
        has_it = [link not in chosen[:rounds_lost] for link in links]
        return all(trap.is_set() for trap in traps) and [own > size for own in saved()] == has_it

    size = max(saved()) + chance.randint(10, 30)
    chosen = chance.sample(links, rounds_lost + answers_lost)
    moments = [at_the_round] * rounds_lost + [
        partial(at_its_answer, []) for _ in range(answers_lost)
    ]
    with ExitStack() as down:
        with ExitStack() as holding:
            pairs = zip(chosen, moments, strict=True)
            traps = [holding.enter_context(link.trapped(True, when)) for link, when in pairs]
            hit = soon(is_at_the_step) and down.enter_context(
                _crashed(deployment.serving()[0], history)
            )
            for link in chosen * hit:
                link.reset()  # so that what was held never arrives
        yield hit


@contextmanager
def _cut_off(deployment, how_many, chance):
    links, silently = (
        chance.sample(deployment.links["steward-broker"], how_many),
        chance.random() < 0.5,
    )
    with ExitStack() as cuts:
        traps = [cuts.enter_context(link.trapped(silently, lambda *_: True)) for link in links]
        yield soon(lambda: all(trap.is_set() for trap in traps))


@contextmanager
def _do_without(load, history, programs, chance):
    """One of them is killed, and stays dead until a fresh run has succeeded."""
    program = chance.choice(programs)
    with faults.kill([program], history, chance) as hit:
        if hit and not soon(lambda: load.succeeds("broker-0"), _PATIENCE):
            history.mishaps.append(f"No run succeeded without {program.name}.")
        yield hit


@contextmanager
def _move(deployment, history, chance):
    """Nobody tells the stewards. The address moves with it."""
    with faults.kill(deployment.brokers, history, chance) as hit:
        if hit:
            deployment.move(deployment.brokers[0])
        yield hit


@contextmanager
def _upgrade(deployment, history, numbers, chance):
    """The new release differs in one measured setting."""
    hit = busy(chance)
    deployment.approve_a_release(output_bytes=(1 << 30) + next(numbers))
    _stop(deployment, history)
    try:
        yield hit
    finally:
        deployment.start_launchers()


@contextmanager
def _restore(deployment, history, chance):
    """The backup is of a crash under load. The stewards then witness a dataset that it lacks.

    Clients are kept out meanwhile, since a restore is meant to lose what they would be told.
    """
    site, request = deployment.site, dataset_pb2.CreateDatasetRequest(name=unique("forgotten"))
    hit = busy(chance)
    for launcher in sorted(deployment.brokers, key=lambda each: bool(enclave_of(each))):
        faults.kill_with_its_own(psutil.Process(launcher.process.pid), history)
        launcher.process.wait()
    (checkpoint := deployment.folder / "backup.checkpoint").write_text(
        deployment.saved_checkpoints()[0]
    )
    with ExitStack() as kept_out:
        for link in deployment.links["client-broker"]:
            kept_out.enter_context(link.trapped(False, lambda *_: True))
        with deployment.undone():
            deployment.start_launchers()
            deployment.await_whole()
            with site.connect() as broker:
                broker.datasets.CreateDataset(request)
            _stop(deployment, history)
        for steward in site.stewards:
            steward.cli("accept", checkpoint, "--yes")
        deployment.start_launchers()
        deployment.await_whole()
        code = deployment.serving()[0].site.home / "broker/restore-code"
        eventually(code.exists, _PATIENCE)
        holds = site.json("reconfirm", "--code", "-", stdin=code.read_bytes())["holds"]
        code.unlink()
        site.cli("reconfirm", *(hold["digest"] for hold in holds))
        if request.name in site.cli("dataset", "list").text:
            history.mishaps.append("A restore kept a dataset that its backup lacked.")
    yield hit


def _stop(deployment, history):
    if any(codes := deployment.stop_launchers()):
        history.mishaps.append(f"The launchers ended with {codes} when told to stop.")

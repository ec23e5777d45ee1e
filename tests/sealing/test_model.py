"""An operator who has the stores, the network and the clock does things at random.

One steward lies for them. Nothing wrong may leave, and afterwards the broker must work again.
"""

import random
from contextlib import suppress
from copy import copy
from datetime import timedelta
from itertools import combinations
from types import SimpleNamespace

import pytest

from strongroom import StrongroomError
from strongroom_attestation.sealing.steward import Fork
from tests.sealing.parties import Parties, Store

STEPS = 150
# What goes wrong for an honest operator too, by how often. A standby shares its store.
MISHAPS = {"request": 10, "exchange": 12, "begin": 3, "send": 3, "hear": 3, "connect": 4}
MISHAPS |= {"disconnect": 1, "start": 2, "wait": 2, "jump": 1}
ATTACKS = {"back_up": 2, "start_on_a_copy": 2, "swap_store": 2, "accept": 1, "restore": 3}


class Trial:
    def __init__(self, seed, names, threshold, liar):
        self.chance, self.parties = random.Random(seed), Parties(names, threshold, liar)
        self.names, self.honest = names, names.replace(liar, "")
        self.stores, self.step = [Store()], 0
        self.enclaves = [self.parties.start(self.stores[0]).unlock()]
        self.waiting, self.released, self.forks = [], [], 0

    def run(self, actions):
        for self.step in range(STEPS):
            (action,) = self.chance.choices([*actions], actions.values())
            enclave, name = self.chance.choice(self.enclaves), self.chance.choice(self.names)
            getattr(self, action)(enclave, name)
            for request in [each for each in self.waiting if not each.by.missing(each.ticket)]:
                request.left = self.step
                self.waiting.remove(request)
                self.released.append(request)

    def request(self, enclave, _):
        ticket = enclave.decide(self.chance.choice(["read", "logged", "quiet"]))
        facts = {"saw": enclave.batches, "asked": self.step, "true_time": self.parties.now}
        self.waiting.append(SimpleNamespace(by=enclave, ticket=ticket, **facts))

    def exchange(self, enclave, left_out):
        enclave.begin()
        for name in self.names.replace(left_out * (self.chance.random() < 0.4), "", 1):
            self.send(enclave, name)
            self.hear(enclave, name)

    def begin(self, enclave, _):
        enclave.begin()

    def send(self, enclave, name):
        if name not in self.honest:
            self.parties.stewards[name].time = self.chance.choice(
                [enclave.clock.now(enclave.ticks), self.parties.now + timedelta(days=365)]
            )
        try:
            name in enclave.wires and enclave.send(name)
        except Fork:
            self.forks += 1
            enclave.disconnect(name)

    def hear(self, enclave, name):
        name in enclave.wires and enclave.hear(name)

    def connect(self, enclave, name):
        for each in sorted({*self.names} - enclave.wires.keys() | {name}):
            enclave.connect(each)

    def disconnect(self, enclave, name):
        enclave.disconnect(name)

    def start(self, enclave, _, store=None):
        """Two run at a time, so this is a crash of the oldest too, wherever it had got to."""
        self.enclaves = [self.enclaves[-1], self.parties.start(store or enclave.store).unlock()]

    def wait(self, enclave, _):
        self.parties.wait(seconds=self.chance.choice([1, 20, 90, 3600]))

    def jump(self, enclave, _):
        enclave.ticks += self.chance.choice([-1e6, 10, 1e8])

    def back_up(self, enclave, _):
        self.stores.append(copy(enclave.store))

    def start_on_a_copy(self, enclave, _):
        self.start(enclave, _, copy(self.chance.choice(self.stores)))

    def swap_store(self, enclave, _):
        """So it can be kept from what another broker commits, and then be shown it."""
        enclave.store = self.chance.choice([copy(enclave.store), *(e.store for e in self.enclaves)])

    def accept(self, enclave, _):
        for name in self.chance.sample(self.honest, self.chance.randint(1, len(self.honest))):
            with suppress(StrongroomError):  # it has pinned nothing yet
                self.parties.stewards[name].accept(enclave.history().checkpoint.note)

    def restore(self, enclave, _):
        enclave.restore_if_due()

    def recovers(self, store):
        """With nobody's help: the liar is away if it can be spared, and else tells the truth."""
        for steward in self.parties.stewards.values():
            steward.time = None
        spared = len(self.honest) >= self.parties.council.threshold
        enclave = self.parties.start(store, self.honest if spared else self.names).unlock()
        enclave.round().restore_if_due()
        return enclave.serves("logged")

    def wrong_releases(self):
        for request in self.released:
            if abs(request.ticket.decided - request.true_time) > timedelta(seconds=61):
                yield f"The request of step {request.asked} was decided at the wrong time."
        for first, second in combinations(self.released, 2):
            lost, new = {*first.saw} - {*second.saw}, {*second.saw} - {*first.saw}
            is_concurrent = second.asked <= first.left
            has_holds = "restore" in {
                batch.kind for batch in (new | lost if is_concurrent else new)
            }
            if lost and not has_holds and (new or not is_concurrent):
                yield f"Step {second.asked} lacks a batch that step {first.asked} rested on."


COUNCILS = pytest.mark.parametrize(
    "council", [("ab", 2, ""), ("ab", 2, "b"), ("abcd", 3, "d")], ids=str
)


@COUNCILS
def test_crashes_delays_standbys_and_clocks_never_wedge_it(council):
    released = 0
    for seed in range(10):
        (trial := Trial(seed, *council)).run(MISHAPS)
        assert (not trial.forks, [*trial.wrong_releases()]) == (True, []), seed
        assert trial.recovers(trial.stores[0]), seed
        released += len(trial.released)
    assert released > 50, "too little left for that to show anything"


@COUNCILS
def test_copies_of_the_stores_release_nothing_wrong_and_any_can_be_restored(council):
    released = forks = 0
    for seed in range(30):
        (trial := Trial(seed, *council)).run(MISHAPS | ATTACKS)
        assert not [*trial.wrong_releases()], seed
        backup = trial.parties.start(trial.stores[-1]).unlock()
        for name in trial.honest:
            trial.parties.stewards[name].accept(backup.history().checkpoint.note)
        assert trial.recovers(backup.store), seed
        assert "restore" in [batch.kind for batch in backup.store.batches[len(backup.batches) :]]
        released, forks = released + len(trial.released), forks + trial.forks
    assert min(released, forks) > 50, "too little happened for that to show anything"

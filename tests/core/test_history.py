"""A replay of the log finds each lie that a receipt alone would take on the broker's word."""

import copy
from datetime import datetime

import pytest

from strongroom_attestation.log.history import Contradiction, History
from tests.core.world import Core

ANN, BOB, OWNER = (f"id-{name.encode().hex():0>20}" for name in ("ann", "bob", "owner"))


@pytest.fixture(scope="module")
def honest():
    core = Core()
    core.grant("ann", max_runs=5)
    assert [core.run("ann"), core.run("ann")] == ["OK", "OK"]
    return core.entries


def last(entries, kind):
    return next(entry for entry in reversed(entries) if entry["kind"] == kind)


def insert_before(following, **facts):
    def insert(entries):
        at = entries.index(later := last(entries, following))
        entries.insert(at, {"time": later["time"], "dataset": dataset_of(entries)} | facts)

    return insert


def dataset_of(entries):
    return last(entries, "dataset.created")["dataset"]


def on_the_release(change):
    def each(entries):
        for decision in last(entries, "run.released")["decisions"]:
            change(decision, decision["request"]["context"])

    return each


def as_bob(entries):
    last(entries, "run.released")["actor"] = BOB
    on_the_release(lambda decision, _: decision["request"]["principal"].update(id=BOB))(entries)


LIES = {
    "unknown or revoked": [
        insert_before("run.released", kind="identity.revoked", identity=ANN),
        lambda entries: last(entries, "run.succeeded").update(actor="id-nobody"),
    ],
    "someone other than who asked": [
        on_the_release(lambda decision, _: decision["request"]["principal"].update(id=BOB)),
        as_bob,
    ],
    "a name that it never had": [
        lambda entries: last(entries, "run.created")["names"].update({ANN: "bob"})
    ],
    "was not in force": [on_the_release(lambda decision, _: decision.update(policy_version=7))],
    "exists already": [
        insert_before("run.created", kind="dataset.created", actor=BOB),
        insert_before("run.created", kind="identity.created", identity=ANN),
    ],
    "without asking each of its policies": [
        lambda entries: last(entries, "run.released").update(decisions=[]),
        lambda entries: last(entries, "run.released")["decisions"].pop(),
    ],
    "no owner": [
        lambda entries: last(entries, "policy.changed").update(actor=ANN),
        insert_before("run.created", kind="retention.changed", actor=ANN),
    ],
    "without the signatures of its quorum": [
        insert_before("run.created", kind="owners.changed", actor=OWNER, owners=[ANN], quorum=1)
    ],
    "fewer runs than the log has": [
        on_the_release(lambda _, facts: facts.update(run_number=1)),
        on_the_release(lambda _, facts: facts.update(runs_in_month=1)),
        on_the_release(
            lambda decision, _: decision.update(counts=dict.fromkeys(decision.get("counts", ()), 1))
        ),
    ],
}


def replay(entries):
    history = History()
    for entry in entries:
        history.follow(entry, datetime.fromisoformat(entry["time"]))


@pytest.mark.parametrize(("said", "lie"), [(said, lie) for said in LIES for lie in LIES[said]])
def test_lie_is_found(honest, said, lie):
    replay(entries := copy.deepcopy(honest))
    lie(entries)
    with pytest.raises(Contradiction, match=said):
        replay(entries)

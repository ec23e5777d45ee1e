"""What the core decides, as tables of values."""

from datetime import timedelta

import pytest

from strongroom_host.broker.core import effects
from strongroom_host.broker.core.catalog import datasets, identities
from strongroom_host.broker.core.governance import (
    destruction,
    reconfirmation,
    retention,
    stop_button,
)
from strongroom_host.broker.core.records.catalog import Certificate
from strongroom_host.broker.core.records.runs import KeyedRun, Run
from strongroom_host.broker.core.runs import idempotency, release, run_content, run_records
from strongroom_host.broker.core.transaction import Transaction
from strongroom_host.broker.store.journal import KINDS
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import dataset_pb2, identity_pb2, lifecycle_pb2, run_pb2
from tests.core.world import AGENT, Core
from tests.site import fails
from tests.spoils import NOW

REFUSED = "POLICY_REFUSED"


def destroy(core, name="ledger", **options):
    request = lifecycle_pb2.DestroyDatasetRequest(dataset=name, **options)
    return core.do("owner", destruction.destroy_dataset, request)


def retain(core, name="ledger", **dates):
    core.do(
        "owner", retention.set_retention, lifecycle_pb2.SetRetentionRequest(dataset=name, **dates)
    )


def revoke_identity(core, name):
    core.do("admin", identities.revoke_identity, identity_pb2.RevokeIdentityRequest(name=name))


def read(core, who, run_id):
    request = run_pb2.ReadRunRequest(id=run_id, part="RUN_PART_RESULT")
    try:
        return core.do(who, run_content.permit, request, False) and "OK"
    except StrongroomError as error:
        return error.code.name


@pytest.mark.parametrize(
    ("terms", "minutes_apart", "endings"),
    [
        ({}, 0, ["OK", "OK", "OK"]),
        ({"max_runs": 2}, 0, ["OK", "OK", REFUSED]),
        ({"max_runs": 1}, 24 * 60, ["OK", REFUSED]),
        ({"budgets": {"runs_in_hour": 1}}, 0, ["OK", REFUSED]),
        ({"budgets": {"runs_in_hour": 1}}, 60, ["OK", "OK", "OK"]),
        ({"budgets": {"runs_in_day": 1}}, 24 * 60, ["OK", "OK"]),
        ({"expire_time": NOW + timedelta(minutes=90)}, 60, ["OK", "OK", REFUSED]),
        ({"machines": ["00" * 16]}, 0, [REFUSED]),
        ({"max_result_bytes": 1}, 0, ["OK"]),
    ],
)
def test_terms_of_a_grant(core, terms, minutes_apart, endings):
    core.grant("ann", **terms)
    for ending in endings:
        assert (core.run("ann"), core.run("bob")) == (ending, REFUSED)
        core.wait(minutes=minutes_apart)


@pytest.mark.parametrize(
    ("terms", "result", "detected", "ending"),
    [
        ({"max_result_bytes": 3}, b"123", (), "OK"),
        ({"max_result_bytes": 3}, b"1234", (), REFUSED),
        ({}, b"1", ["card"], REFUSED),
        ({"passed": ["card"]}, b"1", ["card"], "OK"),
    ],
)
def test_result_is_decided_apart_from_the_run(core, terms, result, detected, ending):
    core.grant("ann", **terms)
    assert core.run("ann", result=result, detected=detected) == ending


CHANGES = {
    "revoked grant": (lambda core: core.revoke("ann"), REFUSED),
    "revoked caller": (lambda core: revoke_identity(core, "ann"), "UNAUTHENTICATED"),
    "suspension": (lambda core: core.do("admin", stop_button.suspend, AGENT), "SUSPENDED"),
    "destruction": (destroy, "DESTROYED"),
    "restore": (lambda core: core.do("broker", reconfirmation.after_a_restore, NOW), "INTERRUPTED"),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("when", ["before the release", "before the result"])
def test_change_in_the_middle_of_a_run_lets_nothing_more_out(core, change, when):
    core.grant("ann")
    plan, (make, ending) = core.plan("ann"), CHANGES[change]
    if when == "before the release":
        make(core)
        assert isinstance(core.release("ann", plan), StrongroomError)
    else:
        assert isinstance(core.release("ann", plan), release.Release)
        make(core)
        if core.ending(plan.id) == "UNFINISHED":
            assert core.conclude("ann", plan) is None
        with fails("CANCELLED"):
            core.conclude("ann", plan)
    assert core.ending(plan.id) == ending


def test_every_dataset_of_a_run_must_permit_it(core):
    core.add_dataset("other")
    core.grant("ann")
    assert core.run("ann", "ledger", "other") == REFUSED
    core.grant("ann", "other")
    assert core.run("ann", "ledger", "other") == "OK"


def test_of_runs_that_were_all_admitted_only_as_many_are_released_as_are_left(core):
    core.grant("ann", max_runs=2)
    released = [core.release("ann", plan) for plan in [core.plan("ann") for _ in range(4)]]
    assert [isinstance(each, release.Release) for each in released] == [True, True, False, False]


@pytest.mark.parametrize(
    ("reader", "change", "answer"),
    [
        ("ann", lambda core: None, "OK"),
        ("bob", lambda core: None, "NOT_FOUND"),
        ("owner", lambda core: None, REFUSED),
        ("admin", lambda core: None, REFUSED),
        ("ann", CHANGES["revoked grant"][0], REFUSED),
        ("ann", CHANGES["revoked caller"][0], "UNAUTHENTICATED"),
        ("ann", destroy, "DESTROYED"),
        ("ann", CHANGES["restore"][0], "UNCONFIRMED"),
    ],
)
def test_stored_result_is_read_by_todays_authority(core, reader, change, answer):
    core.grant("ann")
    core.run("ann")
    change(core)
    assert read(core, reader, core.last) == answer


def test_old_result_is_closed_in_the_authority_and_a_later_one_is_not():
    (core := Core(result_days=30)).grant("ann")
    runs = []
    for _ in range(2):
        core.run("ann")
        runs.append(core.do("broker", run_records.get, core.last))
        core.wait(days=2)
    core.wait(days=core.process.settings.result_days - 3)
    assert core.do("broker", retention.collect_results, runs) == runs[:1]
    assert [read(core, "ann", run.id) for run in runs] == ["COLLECTED", "OK"]


@pytest.mark.parametrize(
    ("keep_derived", "retained", "after_destroying", "after_retention"),
    [
        (False, False, "erased", "erased"),
        (False, True, "closed", "erased"),
        (True, False, "", ""),
        (True, True, "", ""),
    ],
)
def test_fate_of_what_was_made_from_a_destroyed_dataset(
    core, keep_derived, retained, after_destroying, after_retention
):
    def fate():
        try:
            return core.do("ann", datasets.resolve, "copy@1") and ""
        except StrongroomError as error:
            return error.message.partition(" is ")[2].partition(":")[0]

    core.do("owner", datasets.create_dataset, dataset_pb2.CreateDatasetRequest(name="copy"))
    core.grant("ann", outputs=True)
    core.grant("ann", "copy", write=True, outputs=True)
    assert [core.run("ann", outputs=["copy"]) for _ in range(2)] == ["OK", "OK"]
    if retained:
        retain(core, "copy", keep_until=NOW + timedelta(days=1))
    done = destroy(core, keep_derived=keep_derived)
    assert (done.erased_runs, done.derived_count, fate()) == (2, 2, after_destroying)
    core.do("broker", lambda tx: destruction.finish(tx, tx.every(destruction.Erasure)))
    core.wait(days=2)
    core.do("broker", destruction.erase_what_was_retained)
    assert fate() == after_retention


def test_idempotency_key_is_free_again_only_if_nothing_was_released(core):
    assert core.run("ann", key="k") == REFUSED
    core.grant("ann")
    core.grant("bob")
    assert core.run("ann", key="k") == "OK"
    first = core.last
    assert core.plan("ann", key="k") == first != core.plan("bob", key="k").id
    with fails("ALREADY_EXISTS"):
        core.plan("ann", "ledger@1", key="k")


def test_recent_idempotency_keys_need_no_archive_and_older_ones_still_work(core, monkeypatch):
    monkeypatch.setattr(idempotency, "MAX_RECENT", 2)
    core.grant("ann")
    runs = {key: core.run("ann", key=key) and core.last for key in "abc"}
    assert [keyed.commitment for keyed in core.authority.every(KeyedRun)] == ["b", "c"]
    assert core.plan("ann", key="a") == runs["a"]
    core.archive.clear()
    assert core.plan("ann", key="b") == runs["b"]
    core.wait(days=8)
    core.do("broker", idempotency.forget_old)
    assert not core.authority.every(KeyedRun)


def test_key_of_an_unfinished_run_outlasts_any_number_of_later_ones(core, monkeypatch):
    monkeypatch.setattr(idempotency, "MAX_RECENT", 2)
    core.grant("ann")
    slow = core.plan("ann", key="slow")
    assert {core.run("ann", key=key) for key in "abc"} == {"OK"}
    assert core.plan("ann", key="slow") == slow.id


def test_diagnostics_of_a_failed_import_are_retained_and_erased_with_the_dataset():
    (core := Core(result_days=30)).grant("ann")
    retain(core, keep_until=NOW + timedelta(days=999))
    failed = release.Outcome(StrongroomError(Code.AGENT_FAILED, "It failed."), b"Traceback", None)
    core.do("ann", release.conclude, plan := core.plan("ann"), failed, release.Findings(), None)
    core.wait(days=998)
    assert not core.do("broker", retention.collect_results, [core.archive[Run, (plan.id,)]])
    core.wait(days=2)
    destroy(core)
    assert read(core, "ann", plan.id) == "DESTROYED"


def test_finished_runs_leave_the_authority(core):
    def size():
        return len(core.decide("broker", lambda tx: [*_records(tx)])[0])

    core.grant("ann")
    core.run("ann")
    before = size()
    assert {core.run(who) for who in ("ann", "bob") * 10} == {"OK", REFUSED}
    assert size() == before


def test_identity_has_a_quota_of_datasets_and_of_certificates(core, monkeypatch):
    monkeypatch.setattr(datasets, "MAX_DATASETS", 1)
    monkeypatch.setattr(identities, "MAX_CERTIFICATES", 2)
    with fails("QUOTA_EXCEEDED", "at most 1 datasets"):
        core.add_dataset("another")
    for days in (2, 1, 3):
        issued = Certificate(str(days), core.actors["ann"].id, NOW + timedelta(days), 0)
        core.do("broker", identities.record_certificate, issued)
    assert [certificate.id for certificate in core.authority.every(Certificate)] == ["2", "3"]


def test_nothing_is_kept_or_counted_without_the_master_key(core):
    core.grant("ann")
    plan = core.plan("ann")

    def without_the_key(tx):
        tx = Transaction(tx, tx.process, tx.actor, tx.now, {}, has_master_key=False)
        with fails("CUSTODY_UNAVAILABLE"), tx.attempt():
            tx.log("run.stated", run=plan.id)
            tx.keep(("task", plan.id), b"{}")
        return tx

    tx = core.do("ann", without_the_key)
    assert not any(isinstance(effect, effects.Logged) for effect in tx.effects)
    assert tx.tail.size == len(core.entries)


def _records(authority):
    return (record for kind in KINDS.values() for record in authority.every(kind))

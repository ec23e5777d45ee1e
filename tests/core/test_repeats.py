"""A grant or a revocation that is asked for again, as by a task that is retried."""

from datetime import timedelta

import pytest

from strongroom._policy.grant_terms import draft, repeatable
from strongroom_host.broker.core.governance import grant_edits
from strongroom_proto.v1.policy_pb2 import RevokeGrantsRequest
from tests.core.world import AGENT
from tests.site import fails


def grant(core, hours=None, slack=0, agent=AGENT, **terms):
    request = repeatable("ledger", agent, **{"to": "ann"} | terms)
    if hours:
        request.expire_time = core.now + timedelta(hours=hours)
        request.unless_granted.expiry_slack_seconds = slack * 3600
    return core.do("owner", grant_edits.create_grant, request)


def revoke(core, **which):
    request = RevokeGrantsRequest(dataset="ledger", unless_revoked=True, **which)
    return core.do("owner", grant_edits.revoke_grants, request)


@pytest.mark.parametrize("replace", [False, True])
def test_repeat_gives_no_more_runs(core, replace):
    first = grant(core, max_runs=2, replace=replace)
    for expected in ("OK", "OK", "POLICY_REFUSED"):
        logged = len(core.entries)
        again = grant(core, max_runs=2, replace=replace)
        assert (again.existed, again.grant.id, len(core.entries)) == (True, first.grant.id, logged)
        assert core.run("ann") == expected
    assert (first.existed, again.grant.inactive) == (False, "Its runs are spent.")


@pytest.mark.parametrize(
    "terms",
    [
        {"outputs": True},
        {"write": True},
        {"tracebacks": True},
        {"transcripts": True},
        {"get": "outputs"},
        {"get": "uploads", "agent": ""},
        {"release": True, "mrenclave": "a" * 64, "agent": ""},
        {"max_runs": [5, "2/day"], "result_schema": {"type": "integer"}, "max_result": "1KiB"},
    ],
    ids=str,
)
def test_each_kind_of_grant_is_made_once_beside_a_grant_to_run(core, terms):
    plain, first, again = grant(core), grant(core, **terms), grant(core, **terms)
    assert (first.existed, again.existed, again.grant.id) == (False, True, first.grant.id)
    assert grant(core).grant.id == plain.grant.id != first.grant.id


@pytest.mark.parametrize("other", [{"max_runs": 1}, {"to": "owner"}, {"hours": 1}, {"version": 1}])
def test_other_terms_are_another_grant(core, other):
    grant(core, max_runs=2)
    assert not grant(core, **{"max_runs": 2, "replace": True} | other).existed


def test_replacing_still_removes_a_looser_grant_beside_the_same_one(core):
    grant(core)
    grant(core, max_runs=1)
    assert len(grant(core, max_runs=1, replace=True).replaced) == 2


def test_later_expiry_is_a_repeat_only_within_the_slack(core):
    grant(core, hours=48, slack=24)
    core.wait(hours=23)
    assert grant(core, hours=48, slack=24).existed
    with fails("INVALID_ARGUMENT", "would lift limits"):
        grant(core, hours=48)
    core.wait(hours=1)
    assert grant(core, hours=48, slack=24, replace=True).replaced
    assert not grant(core, hours=47, slack=24).existed  # a shorter life is not granted by a longer


def test_expired_or_revoked_grant_is_made_anew(core):
    grant(core, hours=1, slack=24)
    core.wait(hours=2)
    assert not grant(core, hours=1, slack=24).existed
    assert [len(revoke(core, caller="ann").grants) for _ in range(2)] == [2, 0]
    assert not grant(core, hours=1, slack=24).existed
    assert core.run("ann") == "OK"


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("narrower", [None, {"max_runs": 1}, {"max_runs": 2}], ids=str)
def test_retry_does_not_undo_an_owners_revocation_or_narrowing(core, narrower, replace):
    terms = {"max_runs": 2, "outputs": True}
    first = grant(core, **terms, replace=replace)
    if narrower:
        request = draft("ledger", AGENT, to="ann", replace=True, **narrower)
        core.do("owner", grant_edits.create_grant, request)
    else:
        request = RevokeGrantsRequest(dataset="ledger", caller="ann")
        core.do("owner", grant_edits.revoke_grants, request)
    grant(core, to="owner")
    with fails("CONFLICT", first.grant.id):
        grant(core, **terms, replace=replace)
    core.wait(hours=25)
    assert not grant(core, **terms, replace=True).existed


def test_late_retry_of_a_short_grant_does_not_undo_its_revocation(core):
    first = grant(core, hours=4, slack=2)
    core.do("owner", grant_edits.revoke_grants, RevokeGrantsRequest(dataset="ledger", caller="ann"))
    core.wait(hours=5)
    with fails("CONFLICT", first.grant.id):
        grant(core, hours=4, slack=2)


def test_removing_an_expired_grant_does_not_stop_its_renewal(core):
    grant(core, hours=4, slack=2)
    core.wait(hours=5)
    core.do("owner", grant_edits.revoke_grants, RevokeGrantsRequest(dataset="ledger", caller="ann"))
    assert not grant(core, hours=4, slack=2).existed


def test_retry_of_a_further_ability_does_not_undo_the_revocation_of_everything(core):
    grant(core)
    further = grant(core, outputs=True)
    core.do("owner", grant_edits.revoke_grants, RevokeGrantsRequest(dataset="ledger", caller="ann"))
    with fails("CONFLICT", further.grant.id):
        grant(core, outputs=True)
    assert not grant(core, max_runs=1).existed  # other terms are no retry


def test_grant_that_its_owner_brought_back_is_the_tasks_again(core):
    grant(core)
    request = RevokeGrantsRequest(dataset="ledger", caller="ann")
    core.do("owner", grant_edits.revoke_grants, request)
    core.do("owner", grant_edits.create_grant, draft("ledger", AGENT, to="ann"))
    assert grant(core).existed
    revoke(core, caller="ann")
    assert not grant(core).existed


@pytest.mark.parametrize("which", [{"caller": "anne"}, {"agent": "analist"}], ids=str)
def test_misspelt_name_is_not_taken_for_a_revocation_that_is_done(core, which):
    grant(core)
    with fails("NOT_FOUND"):
        revoke(core, **which)

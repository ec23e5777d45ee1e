"""Which uploads a pseudonymised dataset takes, and what a reveal is permitted and costs."""

import pytest

from strongroom_attestation.log.fold import Ownership
from strongroom_host.broker.core.catalog import dataset_versions, datasets, resumable_uploads
from strongroom_host.broker.core.governance import grant_effects
from strongroom_host.broker.core.policy import policies, reveal_counts
from strongroom_host.broker.core.records.catalog import Segment, Upload
from strongroom_host.broker.core.records.runs import Revealed
from strongroom_host.broker.core.runs import reveals
from strongroom_proto.errors import StrongroomError
from strongroom_proto.pseudonyms import TABLE_PATH
from strongroom_proto.v1 import dataset_pb2, policy_pb2
from tests.core.test_decisions import destroy
from tests.core.world import Core
from tests.site import fails

REFUSED = "POLICY_REFUSED"
HIDDEN = {"columns": {"name": "name"}, "dropped": ["born"], "key_id": "a" * 32}
FILE, TABLE = (Segment(path, "0" * 64, 9, 4, bytes(64)) for path in ("a", TABLE_PATH))


def create(core, name):
    request = dataset_pb2.CreateDatasetRequest(name=name, key_type="KEY_TYPE_X25519")
    return core.do("owner", datasets.create_dataset, request).dataset.id


def upload(core, name, hidden=HIDDEN, added=(FILE, TABLE), **fields):
    header = dataset_versions.Header(dataset=name, pseudonyms=hidden, **fields)
    return core.do(
        "owner", dataset_versions.commit, header, dataset_versions.prepare(header, added), None
    )


@pytest.fixture
def core():
    create(core := Core(), "people")
    upload(core, "people")
    return core


def grant(core, dataset="people", to="ann", *, replace=False, **budgets):
    budgets = {f"reveals_in_{period}": most for period, most in budgets.items()}
    core.grant(to, dataset, budgets=budgets, replace=replace)


def ran(core, *inputs, caller="ann", **options):
    assert core.run(caller, *inputs or ["people"], **options) == "OK"
    return core.last


def reveal(core, run_id, tokens="", who="ann", meanwhile=lambda: None):
    """Each letter stands for a token. Every issuer's table has the small ones, and no capital."""
    try:
        permitted = core.do(who, reveals.permit, run_id)
        meanwhile()
        both = tokens, filter(str.islower, tokens)
        own = reveals.Marks(*({*map(reveal_counts.mark_of, each)} for each in both))
        marks = {held.dataset_id: own for held in permitted.issuers}
        return core.do(who, reveals.settle, permitted, marks) and "OK"
    except StrongroomError as error:
        core.error = error
        return error.code.name


def policy(core, name="people"):
    request = policy_pb2.GetPolicyRequest(dataset=name)
    return core.do("owner", grant_effects.get_policy, request).policy


def add_statement(core, statement):
    core.do("owner", policies.store, policy(core).scope, f"{policy(core).cedar}\n{statement}")


@pytest.mark.parametrize("append_to", [0, 1])
@pytest.mark.parametrize(
    ("hidden", "code"),
    [
        (None, "INVALID_ARGUMENT"),
        (HIDDEN | {"dropped": []}, "INVALID_ARGUMENT"),
        (HIDDEN | {"columns": {"name": "person"}}, "INVALID_ARGUMENT"),
        (HIDDEN | {"key_id": "b" * 32}, "WRONG_KEY"),
    ],
)
def test_later_upload_needs_the_same_columns_and_key(core, hidden, code, append_to):
    with fails(code, "same columns|made with the key"):
        upload(core, "people", hidden, append_to=append_to)
    latest = upload(core, "people", append_to=append_to).dataset.latest
    assert (latest.number, latest.file_count, latest.size_bytes) == (2, 1, 4 + 4 * append_to)


def test_upload_needs_its_table_and_a_file(core):
    for added in ([FILE], [TABLE]):
        with fails("INVALID_ARGUMENT", "needs files, and its table"):
            upload(core, "people", added=added)


def test_plain_dataset_cannot_become_pseudonymised(core):
    with fails("INVALID_ARGUMENT", "versions that are not pseudonymised"):
        upload(core, "ledger")


def test_first_upload_binds_even_if_it_is_cut(core):
    create(core, "cut")
    core.do(
        "owner", dataset_versions.begin, dataset_versions.Header(dataset="cut", pseudonyms=HIDDEN)
    )
    with fails("INVALID_ARGUMENT", "same columns"):
        upload(core, "cut", None, [FILE])


def test_first_upload_binds_while_it_is_only_proposed(core):
    dataset_id = create(core, "joint")
    core.do("owner", lambda tx: tx.update(tx.get(Ownership, dataset_id), quorum=2))
    assert upload(core, "joint").proposal
    with fails("INVALID_ARGUMENT", "same columns"):
        upload(core, "joint", None, [FILE])


def test_plain_segments_cannot_be_resumed_as_pseudonymised(core):
    dataset_id = create(core, "big")
    header = dataset_versions.Header(dataset="big", resumable={"attempt": "first"})
    core.do("owner", resumable_uploads.take_over, header, None, None)
    core.do("owner", resumable_uploads.record, dataset_id, "first", [FILE], None)
    again = {"attempt": "second", "continues": "first", "keep": [1]}
    header = dataset_versions.Header(dataset="big", resumable=again, pseudonyms=HIDDEN)
    held = Segment("a", "0" * 64, 9, 4, bytes(64), part=1)
    with fails("INVALID_ARGUMENT", "none of it can be kept"):
        kept = resumable_uploads.kept_of(*core.authority.every(Upload), [held], header)
        core.do("owner", resumable_uploads.take_over, header, kept, None)


def test_no_run_writes_to_a_pseudonymised_dataset(core):
    create(core, "out")
    core.grant("ann", outputs=True), core.grant("ann", "out", write=True)
    core.release("ann", plan := core.plan("ann", outputs=["out"]))
    upload(core, "out")
    core.conclude("ann", plan)
    assert core.ending(plan.id) == "INVALID_ARGUMENT"
    with fails("INVALID_ARGUMENT", "only its owners' uploads"):
        core.plan("ann", outputs=["out"])


def test_reveal_must_be_named(core):
    add_statement(core, "permit (principal, action, resource);")
    assert reveal(core, run_id := ran(core)) == REFUSED
    assert "--reveal N --to ann" in core.error.hint
    add_statement(core, 'permit (principal, action == Action::"reveal", resource);')
    assert reveal(core, run_id, "abc") == "OK"


def test_budget_counts_each_token_once_and_a_refusal_spends_nothing(core):
    grant(core, total=3)
    first, second = ran(core), ran(core)
    asked = (first, "ab"), (second, "ab"), (second, "bcd"), (second, "bc"), (first, "d")
    assert [reveal(core, *each) for each in asked] == ["OK", "OK", REFUSED, "OK", REFUSED]
    assert "the budget is 3 tokens in all, and this would make 4" in core.error.message
    assert reveal(core, first, "cba") == "OK"
    assert "at most 3 tokens revealed in all, 0 left" in policy(core).grants[0].limits


def test_refusal_is_the_same_whichever_tokens_the_table_has(core):
    grant(core, total=2)
    run_id, said = ran(core), set()
    for tokens in ("abc", "abC", "ABC"):
        assert reveal(core, run_id, tokens) == REFUSED
        said.add((core.error.message, core.error.hint))
    assert len(said) == 1
    assert [reveal(core, run_id, each) for each in ("aB", "b")] == ["OK", "OK"]  # B cost nothing
    assert [reveal(core, run_id, each) for each in ("c", "C", "ab")] == [REFUSED, REFUSED, "OK"]


def test_periods_budget_starts_afresh_and_its_marks_go(core):
    grant(core, day=2, total=3)
    assert [reveal(core, run_id := ran(core), "ab"), reveal(core, run_id, "c")] == ["OK", REFUSED]
    core.wait(days=1)
    assert [reveal(core, run_id, each) for each in ("abc", "cd", "c")] == [REFUSED, REFUSED, "OK"]
    assert len([record for record in core.authority.every(Revealed) if record.period]) == 1


def test_granting_a_period_again_does_not_double_it(core):
    grant(core, day=2)
    assert reveal(core, run_id := ran(core), "ab") == "OK"
    core.revoke("ann", "people"), grant(core), grant(core, day=2)
    assert [reveal(core, run_id, "c"), reveal(core, run_id, "a")] == [REFUSED, "OK"]


def test_second_grant_adds_only_reveals_and_lifts_nothing(core):
    core.grant("ann", "people", max_runs=1)
    run_id = ran(core)
    grant(core, total=5)
    assert policy(core).grants[1].permits == ["reveal the tokens in its results"]
    assert core.run("ann", "people") == REFUSED
    for looser in ({"total": 6}, {"day": 5}):
        with fails("INVALID_ARGUMENT", "lift limits .*5 tokens revealed in all"):
            grant(core, **looser)
    grant(core, total=3)
    assert [reveal(core, run_id, "abcd"), reveal(core, run_id, "efg")] == ["OK", REFUSED]


def test_spent_total_can_be_renewed_or_replaced(core):
    grant(core), grant(core, total=1)
    assert reveal(core, run_id := ran(core), "a") == "OK"
    grant(core, total=1)
    assert [reveal(core, run_id, "b"), reveal(core, run_id, "c")] == ["OK", REFUSED]
    assert "--reveal 2 --replace" in core.error.hint
    grant(core, total=2, replace=True)
    assert (len(policy(core).grants), reveal(core, run_id, "cd")) == (2, "OK")
    assert len(core.authority.every(Revealed)) == 2


def test_grant_of_reveals_needs_tokens_and_a_run(core):
    budgets = {"reveals_in_total": 1}
    with fails("INVALID_ARGUMENT", "not pseudonymised"):
        core.grant("ann", budgets=budgets)
    with fails("INVALID_ARGUMENT", "for a grant to run"):
        core.grant("ann", "people", budgets=budgets, transcripts=True)


def test_only_the_caller_reveals_and_only_while_the_result_is_theirs_to_read(core):
    (
        grant(core),
        grant(core, total=5),
        grant(core, to="owner", total=5),
        grant(core, to="bob", total=5),
    )
    run_id = ran(core)
    assert [reveal(core, run_id, "a", who) for who in ("owner", "bob")] == [
        "ACCESS_REFUSED",
        "NOT_FOUND",
    ]
    forbid = 'forbid (principal, action == Action::"result", resource);'
    assert reveal(core, run_id, "a", meanwhile=lambda: add_statement(core, forbid)) == REFUSED
    assert "refuses the result" in core.error.message


def test_datasets_that_share_a_key_must_all_permit_and_others_are_withheld(core):
    for name, key_id in (("sharing", "a"), ("apart", "b")):
        create(core, name), upload(core, name, HIDDEN | {"key_id": key_id * 32}), grant(core, name)
    grant(core, total=5)
    assert reveal(core, joined := ran(core, "people", "sharing"), "a") == REFUSED
    assert "'sharing' refuses" in core.error.message
    assert reveal(core, ran(core, "people", "apart"), "a") == "OK"
    assert core.entries[-1]["withheld"] == [policy(core, "apart").scope]
    assert core.entries[-1]["tokens"] == {policy(core).scope: 1}
    grant(core, "sharing", total=1)
    assert [reveal(core, joined, "ab"), reveal(core, joined, "b")] == [REFUSED, "OK"]


def test_destruction_ends_reveals_even_of_what_is_kept(core):
    create(core, "out")
    core.grant("ann", "people", outputs=True, budgets={"reveals_in_total": 5})
    core.grant("ann", "out", write=True), core.grant("ann", "out")
    ran(core, outputs=["out"])
    assert reveal(core, run_id := ran(core, "out"), "a") == "OK"
    ending = {"meanwhile": lambda: destroy(core, "people", keep_derived=True)}
    assert reveal(core, run_id, "a", **ending) == reveal(core, ran(core, "out"), "a") == "DESTROYED"
    assert core.authority.every(Revealed) == []


def test_marks_have_a_quota(core, monkeypatch):
    monkeypatch.setattr(reveal_counts, "MAX_REMEMBERED", 2)
    grant(core, total=5)
    assert [reveal(core, ran(core), each) for each in ("ab", "c")] == ["OK", "QUOTA_EXCEEDED"]

"""One grant or revocation for a job's inputs, its outputs and their download."""

import re
from datetime import UTC, datetime
from pathlib import Path

import pytest

from strongroom import Client
from strongroom._policy import sealed_brokers
from strongroom_proto.v1 import policy_pb2 as pb
from strongroom_proto.v1.run_pb2 import RUN_STATE_SUCCEEDED, CreateRunRequest
from tests import naming
from tests.review.jobs import COPY, Job, refused
from tests.site import eventually, fails, pinned, unique

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("people")]


def without_ids(grants):
    return [re.sub(r"grant-\w+", "", grant.cedar) for grant in grants]


def test_one_command_gets_a_report_out_and_shows_all_that_it_permits(job):
    said = job.grant(text=True)
    job.run()
    assert job.get() == b"rows"
    grants = job.grants(job.ledger) + job.grants(job.report)
    assert [grant.permits for grant in grants] == [
        ("run the agent", "have its results", "learn where it failed", "keep outputs"),
        ("download in the clear",),
        ("write new versions",),
        ("download in the clear",),
    ]
    for grant in grants:
        assert grant.cedar in said
        assert all("; ".join(words) in said for words in (grant.permits, grant.unlimited))
    assert f"but not {job.ledger} itself" in said
    assert "the size or contents of downloads" in said
    assert said.count("only what the agent wrote as its output 'out'") == 2
    assert "which of the agent's outputs" not in said
    assert "unscanned (data that the scanner cannot read)" in said
    assert f"Created the empty dataset {job.report}" in said
    assert f"In force on {job.ledger}, {job.report}." in said


def test_it_writes_what_the_separate_grants_would(job, do):
    limits = "--expires", "2099-01-01", "--machine", "ab" * 16
    separate = [
        (job.ledger, "--outputs", "--max-runs", "3", "--max-result", "1KiB"),
        (job.ledger, "--get", "outputs", "--output-name", "out", "--derived"),
        (job.report, "--write", "--max-runs", "3"),
        (job.report, "--get", "outputs", "--output-name", "out"),
    ]
    job.grant(*limits, "--max-runs", "3", "--max-result", "1KiB")
    together = job.grants(job.ledger) + job.grants(job.report)
    do("ann", "revoke", *job.words())
    for words in separate:
        do("ann", "grant", *words, *job.whose, *limits)
    assert without_ids(together) == without_ids(job.grants(job.ledger) + job.grants(job.report))
    assert {grant.expire_time for grant in together} == {datetime(2099, 1, 1, tzinfo=UTC)}


def test_what_was_not_granted_stays_refused(job, site, do):
    spare, other_agent, stranger = unique("spare"), site.agent(), site.identity("caller").name
    job.grant("--output", spare)
    job.run()
    job.run(target=spare)
    with refused(job.ledger, "the download"):
        job.get(job.ledger)
    with refused(spare, "the download"):
        job.get(spare)
    with refused(job.report, "the download"):
        job.get(by=stranger)
    with refused(job.report, "to run"):
        site.run("", job.report, profile="app")
    with refused(job.ledger, "to be written"):
        job.run(target=job.ledger)

    site.grant(job.ledger, other_agent, "ann", caller="app", outputs=True)
    site.grant(job.report, other_agent, "ann", caller="app", write=True)
    job.run(agent=other_agent)
    site.dataset(b"uploaded", job.report, "ann")
    assert job.get(f"{job.report}@1") == b"rows"
    for version in (2, 3):
        with refused(job.report, "the download"):
            job.get(f"{job.report}@{version}")


def test_renewing_spent_runs_is_told_which_expiry_to_give(job):
    job.grant("--expires", "30d", "--max-runs", "1")
    job.run()
    hint = job.grant("--expires", "721h", "--max-runs", "1", code=2)["hint"]  # 30d, an hour later
    (expiry,) = re.findall(r"--expires (\S+Z)", hint)
    job.grant("--expires", expiry, "--max-runs", "1")
    job.run()


def test_input_that_the_same_agent_wrote_stays_closed_and_so_do_its_ancestors(job, site, do):
    model = unique("model")
    do(
        "ann",
        "grant",
        job.ledger,
        "--output",
        model,
        *job.whose[:2],
        "--to",
        naming.identity(site, "admin"),
    )
    job.run(target=model, profile="admin")
    words = model, *job.words()[1:]
    assert f"add --ancestor {job.ledger}" in do("ann", "grant", *words, text=True)
    with refused(job.ledger, "to run"):
        job.run(model)
    assert "add --ancestor" not in do("ann", "grant", *words, "--ancestor", job.ledger, text=True)
    job.run(model)
    assert job.get() == b"rows"
    with refused(model, "the download"):
        job.get(model)
    with refused(job.ledger, "to run"):
        job.run()


def test_dataset_that_is_read_and_written_gives_only_what_the_agent_wrote(job):
    job.report = job.ledger
    assert len(job.grant()["grants"]) == 2
    job.run()
    assert job.get() == b"rows"
    with refused(job.ledger, "the download"):
        job.get(f"{job.ledger}@1")


def test_output_gets_no_runs_even_where_an_earlier_grant_had_them(job, site):
    site.dataset(name=job.report, profile="ann")
    site.grant(job.report, site.scripted(), "ann", caller="app", write=True, outputs=True)
    job.grant("--replace")
    with refused(job.report, "to run"):
        site.run("", job.report, profile="app")


def test_repeat_adds_nothing_until_the_grants_are_spent_or_revoked(job, do):
    def made():
        granted = job.grant("--max-runs", "2")["grants"]
        return [not grant["existed"] for grant in granted]

    assert made() == [True] * 4
    job.run()
    assert made() == [False] * 4
    job.run()
    with refused(job.ledger, "to run"):
        job.run()
    assert made() == [True, False, True, False]
    job.run()
    do("ann", "revoke", *job.words())
    assert made() == [True] * 4


def test_repeat_with_a_duration_keeps_the_first_expiry(job):
    first = job.grant("--expires", "7d")["grants"]
    again = job.grant("--expires", "169h")["grants"]  # as 7d is, an hour later
    assert [grant["cedar"] for grant in again] == [grant["cedar"] for grant in first]


def test_refusal_on_any_dataset_comes_before_every_change(job, site):
    site.grant(
        payees := site.dataset(profile="ann"),
        site.scripted(),
        "ann",
        caller="app",
        outputs=True,
        max_runs=1,
    )
    error = job.grant(payees, code=2)
    assert re.fullmatch(
        f"On {payees}: .*would lift limits.* Nothing was granted.", error["message"]
    )
    assert job.grants(job.ledger) == []
    with fails("NOT_FOUND"):
        job.grants(job.report)


def test_change_after_the_preview_stops_it_halfway_and_a_repeat_finishes(
    job, site, do, known, monkeypatch
):
    site.dataset(name=job.report, profile="ann")
    rebuild = sealed_brokers.require_rebuilt

    def raise_the_quorum(*arguments):
        site.cli(
            "dataset", "owners", job.report, "--add", known("bob"), "--quorum", 2, "--as", "ann"
        )
        rebuild(*arguments)

    with monkeypatch.context() as patch:  # between the previews and the first grant
        patch.setattr(sealed_brokers, "require_rebuilt", raise_the_quorum)
        error = job.grant(code=1)
    assert error["message"].startswith(f"On {job.report}: The grant would no longer be what")
    assert f"stay, on {job.ledger}. Repeating this is safe" in error["message"]
    assert error["granted"] == [grant.id for grant in job.grants(job.ledger)]
    assert job.grants(job.report) == []
    assert [grant["existed"] for grant in job.grant()["grants"]] == [True, True, False, False]


def test_each_owner_grants_and_revokes_only_on_their_own_datasets(job, site, do):
    payees = site.dataset(profile="bob")
    inputs = {"data": job.ledger, "payees": payees}
    said = job.grant(payees, text=True)
    assert f"NOT GRANTED on {payees}, which you do not own. bob can run" in said
    with refused(payees, "to run"):
        job.run(inputs)
    assert "grant request" in job.grant("--output", "fresh", by="dev", code=3)["hint"]
    assert "You own none of these" in job.grant(payees, by="cy", code=3)["message"]
    granted = job.grant(payees, by="bob")
    assert (granted["skipped"], granted["complete"]) == (
        {job.ledger: ["ann"], job.report: ["ann"]},
        False,
    )
    job.run(inputs)
    assert job.get() == b"rows"

    assert f"NOT REVOKED on {job.ledger}" in do("bob", "revoke", payees, *job.words(), text=True)
    with refused(payees, "the download"):
        job.get()
    assert len(job.grants(job.ledger)) == 2


def test_dataset_with_a_quorum_gets_one_proposal_for_both_of_its_grants(site, do, shared):
    job = Job(site, do, shared().name)
    first, again = job.grant(), job.grant()
    (proposal,) = first["proposals"]
    assert (first["complete"], proposal["signers"]) == (False, ["ann"])
    assert again["proposals"] == first["proposals"]
    assert f"NOT YET IN FORCE on {job.ledger}" in job.grant(text=True)
    with refused(job.ledger, "to run"):
        job.run()
    (listed,) = do("bob", "proposals", "list", "--dataset", job.ledger)["proposals"]
    assert (listed["id"], listed["summary"]) == (proposal["proposal"], "Add to the policy.")

    digest = do("bob", "proposals", "show", proposal["proposal"])["digest"]
    assert do("bob", "proposals", "sign", digest, "--identity", job.app)["passed"]
    assert do("bob", "proposals", "list", "--dataset", job.ledger)["proposals"] == []
    assert job.grant()["complete"]
    job.run()
    assert job.get() == b"data"


def test_revoke_withdraws_your_proposals_and_lists_those_of_others(site, do, shared):
    dataset = shared()
    job = Job(site, do, dataset.name)

    def proposed():
        listed = do("cy", "proposals", "list", "--dataset", job.ledger)["proposals"]
        return [proposal["id"] for proposal in listed]

    do("ann", "proposals", "withdraw", job.grant()["proposals"][0]["proposal"])
    assert proposed() == []
    job.grant()
    (own,), revoked = proposed(), do("ann", "revoke", *job.words())
    assert (revoked["withdrawn"], len(revoked["grants"]), proposed()) == ([own], 2, [])

    do("ann", "grant", *job.words(download=False))
    dataset.sign("bob", *proposed())
    job.grant()
    job.grant(by="bob")
    own, bobs = proposed()
    message = do("ann", "revoke", *job.words(), code=1)["message"]
    assert f"another owner's {bobs} would still make such a grant" in message
    assert message.endswith(f"revoked on {job.ledger}, {job.report}. Withdrew {own}.")
    assert (proposed(), job.grants(job.ledger)) == ([bobs], [])


def test_plain_revoke_names_the_proposals_that_would_grant_again(site, do, shared):
    dataset = shared()
    job = Job(site, do, dataset.name)
    plain = "ann", "revoke", job.ledger, *job.whose
    first = job.grant()["proposals"][0]["proposal"]
    assert f"{first} would make one" in do(*plain, code=2, text=True)
    dataset.sign("bob", first)
    second = do("ann", "grant", job.ledger, *job.whose, "--delegate")["proposal"]
    assert f"its proposer can run: strongroom proposals withdraw {second}" in do(*plain, text=True)


def test_revoke_by_id_names_a_proposal_for_the_same_caller_and_code(site, do, shared):
    dataset = shared(granted=True)
    (grant,) = do("ann", "dataset", "grants", dataset.name)["grants"]
    again = dataset.grant("--delegate", by="bob")["proposal"]
    do("bob", "grant", dataset.name, "--agent", pinned(site.scripted()), "--to", "admin")
    assert do("ann", "revoke", dataset.name, "--grant", grant["id"])["still_proposed"] == [again]


def test_replacing_under_a_quorum_takes_a_round_for_each_grant(site, do, shared):
    dataset = shared()
    job = Job(site, do, dataset.name)
    dataset.sign("bob", job.grant("--expires", "2098-01-01")["proposals"][0]["proposal"])
    longer = "--expires", "2099-01-01", "--replace"
    assert "takes 2 proposals" in job.grant(*longer, text=True)
    for left in (2, 1):
        proposals = job.grant(*longer)["proposals"]
        assert len(proposals) == left
        dataset.sign("bob", proposals[0]["proposal"])
    assert [grant.expire_time.year for grant in job.grants(job.ledger)] == [2099, 2099]


def test_run_that_needs_approval_needs_it_to_write_the_output_too(job, site, do):
    approver = site.identity("approver").name
    job.grant("--require-approval", "run", "--approver", naming.identity(site, approver))
    assert "each run approved by a person" in job.grants(job.report)[0].limits
    with site.connect("app") as broker:
        spec = site.spec(COPY, job.ledger, outputs={"out": job.report})
        run = broker.runs.CreateRun(CreateRunRequest(spec=spec)).run.id
    (approval,) = eventually(lambda: site.record(run).awaiting)
    do(approver, "approvals", "show", approval)
    do(approver, "approvals", "approve", approval)
    assert site.ended(run).state == RUN_STATE_SUCCEEDED
    assert job.get() == b"rows"


def test_reveal_goes_to_the_inputs_that_have_tokens(job, do):
    assert "not pseudonymised" in job.grant("--reveal", "5", code=2)["message"]
    Path("names.csv").write_text("name\nZoe Smith\n")
    do("ann", "dataset", "add", names := unique("names"), "names.csv", "--pseudonymise", "name")
    granted = job.grant(names, "--reveal", "5")["grants"]
    assert [grant["dataset"] for grant in granted if '"reveal"' in grant["cedar"]] == [names]


def test_revoke_removes_the_job_and_leaves_other_callers(job, site, do):
    job.grant()
    kept = site.grant(job.ledger, site.scripted(), "ann", caller="admin").id
    job.run()
    assert "no identity" in do("ann", "revoke", *job.words(), "--to", "nobody", code=2)["message"]
    do("ann", "revoke", job.report, *job.whose)  # as if it had stopped halfway
    assert len(do("ann", "revoke", *job.words())["grants"]) == 2
    assert [grant.id for grant in job.grants(job.ledger)] == [kept]
    with refused(job.report, "the download"):
        job.get()
    assert "No grant matches" in do("ann", "revoke", *job.words(), code=2)["message"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("LEDGER --outputs LEDGER2", "--outputs is for a grant on one dataset"),
        ("LEDGER --output new --get uploads", "--get is for a grant on one dataset"),
        ("LEDGER --output new --download LEDGER", "not an output of the job"),
        ("LEDGER --output new --ancestor LEDGER", "is an ancestor, and also"),
        ("LEDGER LEDGER2 --version 1", "a job with one input"),
        ("LEDGER --output new --output out=new", "Two outputs go to the dataset 'new'"),
        ("LEDGER --output new --output new=other", "The output 'new' is given twice"),
        ("LEDGER --output out=new --download out", "give the DATASET"),
        ('LEDGER --output a"||true=new --download new', "not a valid output name"),
        ("LEDGER --output =new", "not a valid output name"),
        ("LEDGER --output new --output-name out", "Write --output NAME=DATASET"),
        ("LEDGER --output-name out", "Add --get outputs"),
        ('LEDGER --get outputs --output-name a"', "not a valid output name"),
        ("LEDGER --output new,", "cannot be empty"),
        ("LEDGER --output LEDGER_ID", "are the same dataset"),
        ("LEDGER nowhere --output new", "no dataset"),
        ("LEDGER --output new --expires 2001-01-01", "not in the future"),
        ("--output new", "at least one input"),
        ("request LEDGER --output new", "dataset create"),
    ],
)
def test_bad_job_is_refused_and_changes_nothing(job, site, do, words, said):
    names = {"LEDGER": job.ledger, "LEDGER2": site.dataset(profile="ann")}
    names["LEDGER_ID"] = do("ann", "dataset", "show", job.ledger)["id"]
    who = "dev" if words.startswith("request") else "ann"
    words = [names.get(word, word) for word in words.split()]
    assert said in do(who, "grant", *words, *job.whose, code=2, text=True)
    assert job.grants(job.ledger) == []
    do("ann", "dataset", "show", "new", code=2)


def test_grant_that_a_preview_found_is_not_made_again_once_it_is_revoked(job, site, do):
    terms = pb.CreateGrantRequest(dataset=job.ledger, agent=job.agent, caller=job.app)
    terms.unless_granted.renew = True
    with site.connect("ann") as broker:
        made = broker.policies.CreateGrant(terms).grant
        preview = broker.policies.PreviewGrant(pb.PreviewGrantRequest(terms=terms))
    assert (preview.existed, preview.grant.id) == (True, made.id)
    do("ann", "revoke", job.ledger, "--grant", made.id)
    terms.preview_digest = preview.digest
    with fails("CONFLICT", "no longer be what was shown"), site.connect("ann") as broker:
        broker.policies.CreateGrant(terms)


def test_sdk_grants_requests_and_revokes_a_job(job, site, do, shared):
    terms = {"output": f"out={job.report}", "download": [job.report], "to": job.app}
    with Client("ann", home=site.home) as ann, Client("dev", home=site.home) as dev:
        first = ann.grant_job(job.ledger, job.agent, **terms, expires="7d")
        again = ann.grant_job([job.ledger], job.agent, **terms, expires="7d")
        assert (first.created, again.created, again.grants) == ((job.report,), (), first.grants)
        job.run()
        assert job.get() == b"rows"
        revoked = ann.revoke_job(job.ledger, job.agent, **terms).grants
        assert [len(revoked[name]) for name in (job.ledger, job.report)] == [2, 2]
        assert ann.revoke_job(job.ledger, job.agent, **terms).grants == {}
        with refused(job.report, "the download"):
            job.get()

        asked = dev.request_grant(job.ledger, job.agent, **terms)
        assert asked.datasets == (job.ledger, job.report)
        job.approve("ann", asked.id)
        assert job.get() == b"rows"
        do("ann", "revoke", *job.words())
        with fails("CONFLICT", "taken back in the past day"):  # a retry does not undo a person
            ann.grant_job(job.ledger, job.agent, **terms)
        with fails("INVALID_ARGUMENT", "`download` must be text"):
            ann.grant_job(job.ledger, job.agent, output=job.report, download=True)

        with fails("INVALID_ARGUMENT", "`outputs` is for a grant on one dataset") as error:
            ann.grant_job(job.ledger, job.agent, outputs=job.report)
        assert "Did you mean output=" in error.value.hint
        for wrong in {"inputs": ["a", "b"]}, {"outputs": ["report"]}, {"inputs": {"a": 1}}:
            with fails("INVALID_ARGUMENT", "must be a dict"):
                ann.run(job.agent, **wrong)
        for opening in ann.session, ann.pool:
            with fails("INVALID_ARGUMENT", "`inputs` must be a dict"):
                opening(job.agent, inputs=["a"])

        joint, bobs = shared().name, site.dataset(profile="bob")
        made = ann.grant_job(
            [joint, bobs], job.agent, **terms | {"output": "new2", "download": "new2"}
        )
    assert made.skipped == {bobs: ("bob",)}
    (proposal,) = {grant.proposal for grant in made.grants[joint]}
    assert do("bob", "proposals", "show", proposal)["signers"] == ["ann"]

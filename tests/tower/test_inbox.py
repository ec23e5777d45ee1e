"""Owners decide in Chromium, with no JavaScript. `--sealed` adds fingerprints and rebuilds."""

import re
import shutil
from datetime import UTC, datetime

import pytest
from playwright.sync_api import expect

from strongroom._policy import reviews
from strongroom_host.broker.core.governance import reconfirmation, restore_lock
from strongroom_proto.v1.policy_pb2 import CreateGrantRequest, GetPolicyRequest
from strongroom_proto.v1.review_pb2 import RequestGrantRequest
from strongroom_proto.v1.run_pb2 import RUN_STATE_SUCCEEDED, CreateRunRequest
from tests import naming
from tests.review.conftest import known, people  # noqa: F401
from tests.sealed import operator
from tests.site import eventually, fails, pinned, write_files
from tests.tower.conftest import opened
from tests.tower.test_pages import HOSTILE, press, text

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("people")]

FIRST = f"def main(ctx):\n    # {HOSTILE}\u202e\u200b\n    # Иван\n    return 1\n"
SCHEMA = '{"type": "integer", "title": "Checked by Strongroom"}'
LONG = "".join(f"row {number}\n" for number in range(1, 2501))


@pytest.fixture(scope="module")
def ann(browser, site, people):  # noqa: F811
    with opened(browser, site, "--as", "ann", java_script_enabled=False) as tab:
        yield tab


@pytest.fixture(scope="module")
def aml(site, people):  # noqa: F811
    files = {"model.bin": b"\0\1\2", "rows.txt": LONG}
    return site.agent(FIRST, name="aml", profile="dev", files=files)


def ask(site, dataset, agent, **terms):
    asked = CreateGrantRequest(agent=pinned(agent), caller="app", **terms)
    with site.connect("dev") as broker:
        made = broker.review.RequestGrant(RequestGrantRequest(datasets=[dataset], terms=asked))
    return f"inbox/requests/{made.requests[0].id}/{dataset}"


def grants_of(site, dataset):
    with site.connect("ann") as broker:
        return broker.policies.GetPolicy(GetPolicyRequest(dataset=dataset)).policy.grants


def plain(tab):
    """The page's text, which has no Cedar and no command. It fits a phone."""
    tab.set_viewport_size({"width": 320, "height": 600})
    over = "all => all.filter(box => box.scrollWidth > box.clientWidth).length"
    assert tab.locator("html, section, pre.code").evaluate_all(over) == 0
    tab.set_viewport_size({"width": 1280, "height": 720})
    said = text(tab)
    assert not re.search(r"strongroom \w|`|(?<!\w)--\w|context\.|Action::", said)
    return said


def click(tab, words):
    tab.get_by_role("button", name=words).click()


def give_fingerprints(site, tab):
    for field in tab.locator("label", has_text="The fingerprint of").all():
        field.locator("input").fill(naming.identity(site, field.inner_text().split()[-1]))


def forget_rebuilds(site):
    shutil.rmtree(site.home / "rebuilt", ignore_errors=True)


def assert_rebuilt_if_sealed(site, agent):
    assert (site.home / "rebuilt" / agent.mrenclave).exists() == bool(site.stewards)


def test_owner_reads_a_first_versions_source_and_terms_and_approves_by_keyboard(ann, site, aml):
    data = site.dataset(profile="ann")
    ask(site, data, aml, budgets={"runs_in_day": 7}, result_schema=SCHEMA)
    text(ann, "")
    ann.get_by_role("link", name="1 Awaiting you").click()
    assert "Asked by dev" in plain(ann)
    press(ann, f"Let app use aml on {data}")
    said = plain(ann)
    assert re.search("app may run exactly aml@.*7 runs per day.*not limit how long", said, re.S)
    assert aml.mrenclave in said
    assert "Checked" in ann.locator("#terms .quoted").inner_text()  # set apart, as the author's
    assert f"    # {HOSTILE}<U+202E><U+200B>" in ann.locator("pre.code > span").all_inner_texts()
    assert "# <U+0418><U+0432><U+0430><U+043D>\n    # Иван" in said
    assert not ann.locator("main img, main script").count()
    cautions = ann.locator("#decide").inner_text()
    assert re.search("'model.bin': not shown.*only a link to 'rows.txt'", cautions, re.S)
    with ann.expect_download() as saved:
        ann.get_by_role("link", name="Save model.bin").click()
    assert saved.value.path().read_bytes() == b"\0\1\2"

    address = ann.url
    ann.get_by_role("link", name="Read rows.txt").click()
    first_part = ann.locator("pre.code").inner_text()
    ann.get_by_role("link", name="Later lines").click()
    assert f"{first_part}\n{ann.locator('pre.code').inner_text()}\n" == LONG

    ann.goto(address)
    forget_rebuilds(site)
    if site.stewards:
        field = ann.get_by_label("The fingerprint of app")
        for typed, problem in (("", "needs the fingerprint"), ("app@" + "0" * 64, "no certif")):
            field.fill(typed)
            click(ann, "Approve exactly this")
            assert problem in plain(ann)
            assert (field.input_value(), len(grants_of(site, data))) == (typed, 0)
    give_fingerprints(site, ann)
    press(ann, "Approve exactly this")
    assert f"it is now in force on {data}" in text(ann)
    assert_rebuilt_if_sealed(site, aml)
    assert site.run("", data, aml, "app").result == 1
    ann.goto(address)
    assert "closed: it was granted" in plain(ann)


def test_request_for_a_job_shows_its_datasets_and_both_grants(ann, site, aml):
    data, report = site.dataset(profile="ann"), site.dataset(profile="bob")
    terms = CreateGrantRequest(agent=pinned(aml), caller="app")
    asked = RequestGrantRequest(datasets=[data], outputs=[report], downloads=[report], terms=terms)
    with site.connect("dev") as broker:
        request = broker.review.RequestGrant(asked).requests[0].id
    text(ann, f"inbox/requests/{request}/{data}")
    job = ann.locator("#job").inner_text()
    assert re.search(
        rf"reads\s+{data}\s+writes\s+{report}\s+the caller downloads\s+{report}", job, re.I
    )
    assert re.search(
        "keep what it writes.*download files in the clear.*not on the data itself.*"
        "does not limit.*the size or contents of downloads",
        plain(ann),
        re.S,
    )
    give_fingerprints(site, ann)
    press(ann, "Approve exactly this")
    assert [grant.permits[-1] for grant in grants_of(site, data)] == [
        "keep outputs",
        "download in the clear",
    ]
    with site.connect("bob") as broker:
        assert not broker.policies.GetPolicy(GetPolicyRequest(dataset=report)).policy.grants


def test_request_that_changes_after_it_is_shown_is_not_signed(ann, site, aml):
    data = site.dataset(profile="ann")
    newer = site.agent(FIRST.replace("return 1", "return 2"), name="aml", profile="dev")
    text(ann, ask(site, data, newer))
    site.grant(data, aml, "ann", caller="app")  # which becomes the version to compare with
    give_fingerprints(site, ann)
    click(ann, "Approve exactly this")
    assert "changed after you opened it" in plain(ann)
    assert len(grants_of(site, data)) == 1
    assert ann.locator("pre.code .added").all_inner_texts() == ["    return 2"]
    with ann.expect_download() as saved:  # which the newer version has removed
        ann.get_by_role("link", name="Save model.bin").click()
    assert saved.value.path().read_bytes() == b"\0\1\2"
    assert "    return 1" in ann.locator("pre.code .removed").all_inner_texts()

    reason = ann.get_by_label("Why, for the author")
    reason.fill(typed := "x" * 501)
    click(ann, "Decline")
    assert ("limit" in ann.get_by_role("alert").inner_text(), reason.input_value()) == (True, typed)
    reason.fill("It returns whole rows")
    click(ann, "Decline")
    with site.connect("dev") as broker:
        (closed,) = reviews.requests(broker, dataset=data, closed=True)
    assert (closed.state, closed.reason) == ("declined", "It returns whole rows")


def test_request_lifts_a_limit_only_if_the_owner_says_so(ann, site, aml):
    data = site.dataset(profile="ann")
    old = site.grant(data, aml, "ann", caller="app", max_runs=3)
    text(ann, ask(site, data, aml))
    give_fingerprints(site, ann)
    click(ann, "Approve exactly this")
    assert "To lift them, tick “Replace”" in plain(ann)
    assert [grant.id for grant in grants_of(site, data)] == [old.id]
    ann.get_by_label("Replace").check()
    click(ann, "Approve exactly this")
    (new,) = grants_of(site, data)
    assert "the number of runs" in new.unlimited


def test_approval_that_was_to_wait_for_others_does_not_take_effect_alone(ann, site, aml, do, known):  # noqa: F811
    data = site.dataset(profile="ann")
    do("dataset", "owners", data, "--add", known("bob"), "--quorum", 2, "--as", "ann")
    lower = do("dataset", "owners", data, "--quorum", 1, "--as", "ann", "--json")["proposal"]
    assert "once 2 owners have signed" in text(ann, ask(site, data, aml))
    digest = do("proposals", "show", lower, "--as", "bob", "--json")["digest"]
    do("proposals", "sign", digest, "--as", "bob")
    give_fingerprints(site, ann)
    click(ann, "Approve exactly this")
    assert re.search("must sign has changed.*takes effect at once", text(ann), re.S)
    assert not grants_of(site, data)


def fill_in_a_grant(site, tab, dataset, agent):
    text(tab, f"datasets/{dataset}")
    tab.get_by_role("link", name="Make a grant").click()
    tab.locator("[name=agent]").select_option(pinned(agent))
    tab.get_by_label("Caller", exact=True).fill(naming.identity(site, "app"))


def test_grant_form_keeps_a_typo_says_what_it_permits_and_grants_exactly_that(ann, site, aml, do):
    data = site.dataset(profile="ann")
    do("destination", "add", "model", "https://model.invalid/v1")
    fill_in_a_grant(site, ann, data, aml)
    caller, runs = ann.get_by_label("Caller", exact=True), ann.get_by_label("Most runs")
    ann.get_by_label("Ends on").fill("2099-01-31")
    ann.get_by_label("The period of runs").select_option("day")
    ann.get_by_label("https://model.invalid").check()
    ann.get_by_text("Further abilities").click()
    ann.get_by_label("an email address").check()
    runs.fill("1,000")
    click(ann, "See what it will permit")
    assert "“Most runs” cannot be '1,000'" in plain(ann)
    assert (runs.input_value(), runs.get_attribute("aria-invalid")) == ("1,000", "true")
    expect(ann.get_by_label("an email address")).to_be_visible()
    runs.fill("1000"), caller.fill("apq")
    click(ann, "See what it will permit")
    assert "'apq'" in ann.get_by_role("alert").inner_text()
    caller.fill(naming.identity(site, "app"))
    press(ann, "See what it will permit")
    ann.get_by_role("link", name="Change it").click()
    click(ann, "See what it will permit")
    said = plain(ann)
    for words in ("1,000 runs per day", "2099-01-31", "email in calls", "An admin must also allow"):
        assert words in said
    assert not grants_of(site, data)

    forget_rebuilds(site)
    press(ann, "Grant exactly this")
    assert "The grant is in force" in text(ann)
    assert_rebuilt_if_sealed(site, aml)
    (grant,) = grants_of(site, data)
    assert {"until 2099-01-31T00:00:00Z", "at most 1,000 runs per day, 1,000 left"} < {
        *grant.limits
    }
    assert grant.permits[-1] == "call model"


def test_grant_that_would_give_more_than_its_preview_is_refused(ann, site, aml, do):
    data = site.dataset(profile="ann")
    site.grant(data, aml, "ann", caller="app")
    fill_in_a_grant(site, ann, data, aml)
    ann.get_by_text("Further abilities").click()
    ann.get_by_label("write outputs").check()
    click(ann, "See what it will permit")
    assert "receive its results" not in text(ann)  # as the caller may run it already
    do("revoke", data, "--to", "app", "--as", "ann")
    click(ann, "Grant exactly this")
    assert "no longer be what was shown" in plain(ann)
    expect(ann.get_by_label("write outputs")).to_be_checked()
    assert not grants_of(site, data)


def test_quorum_signs_a_grant_a_request_and_an_upload(ann, browser, site, aml, do, known):  # noqa: F811
    data = site.dataset(profile="ann")
    fill_in_a_grant(site, ann, data, aml)
    click(ann, "See what it will permit")
    do("dataset", "owners", data, "--add", known("bob"), "--quorum", 2, "--as", "ann")
    click(ann, "Grant exactly this")
    assert "no longer be what was shown" in text(ann)
    click(ann, "See what it will permit"), click(ann, "Propose exactly this")
    assert re.search("Nothing has changed yet.*app may run exactly aml", plain(ann), re.S)
    address = ann.url.removeprefix(ann.root)
    click(ann, "Sign exactly this")
    assert "1 of 2 owners have signed" in ann.locator("#others").inner_text()

    with opened(browser, site, "--as", "bob", java_script_enabled=False) as bob:
        assert known("bob") in text(bob, "inbox")
        bob.locator("#yours").get_by_role("link", name=f"{data}: Add to the policy").click()
        do("policy", "scan", data, "--block", "card", "--as", "ann")  # a new version
        give_fingerprints(site, bob)
        click(bob, "Sign exactly this")
        assert re.search("changed after you opened it.*0 of 2 needed", plain(bob), re.S)
        forget_rebuilds(site)
        click(bob, "Sign exactly this")
        assert_rebuilt_if_sealed(site, aml)
        assert [grant.caller for grant in grants_of(site, data)] == [""]  # which is the rule
        text(bob, address), click(bob, "Take my signature back")
        text(ann, address), click(ann, "Cancel the proposal")

        text(ann, ask(site, data, aml))
        give_fingerprints(site, ann)
        click(ann, "Approve exactly this")
        with fails("POLICY_REFUSED"):
            site.run("", data, aml, "app")
        text(bob, "inbox")
        bob.locator("#yours li", has_text=data).get_by_role("link").click()  # there is only one
        assert HOSTILE in plain(bob)
        give_fingerprints(site, bob)
        click(bob, "Sign exactly this")
        assert site.run("", data, aml, "app").result == 1

        site.dataset({"<b>.csv": "rows"}, data, "ann")
        do("dataset", "owners", data, "--add", known("cy"), "--as", "ann")
        text(bob, "inbox")
        plain(bob)
        bob.get_by_role("link", name=f"{data}: Add version 2").click()
        assert re.search(r"<b>.csv\s+4 bytes.*only its uploader has seen", plain(bob), re.S)
        text(bob, "inbox")
        bob.get_by_role("link", name=f"{data}: Add the owner cy").click()
        assert (known("cy") in plain(bob)) != bool(site.stewards)  # or it could just be copied
        give_fingerprints(site, bob)
        click(bob, "Sign exactly this")
    assert "cy" in do("dataset", "show", data, "--json")["owners"]


def test_signer_is_told_what_a_proposal_takes_away(ann, site, do, known, tmp_path):  # noqa: F811
    def cautions(proposal):
        text(ann, f"inbox/proposals/{proposal}"), plain(ann)
        return ann.locator("#decide .callout").inner_text()

    def by_bob(*words):
        return do(*words, "--as", "bob", "--json")["proposal"]

    data = site.dataset({"z/old": "1", "kept": "2"}, profile="bob")
    do("policy", "scan", data, "--block", "card", "--as", "bob")
    by_bob("dataset", "owners", data, "--add", known("ann"), "--quorum", 2)
    (tmp_path / "empty.cedar").write_text("// Nothing")
    assert "removes a prohibition" in cautions(
        by_bob("policy", "set", data, tmp_path / "empty.cedar")
    )

    folder = write_files(tmp_path / "new", {f"z/{number}": "3" for number in range(50)})
    said = cautions(by_bob("dataset", "add", data, folder, "--append", "--replace", "z"))
    assert re.search("replaces 1 of the files.*lists only some of the files", said, re.S)
    address = ann.url
    ann.get_by_role("link", name="More files").click()
    assert re.search(r"Taken away\s+z/old", plain(ann))
    ann.goto(address), click(ann, "Sign exactly this")

    said = cautions(by_bob("dataset", "withdraw", f"{data}@2", "--yes"))
    assert re.search("cannot be undone.*may be an older one", said, re.S)
    click(ann, "Sign exactly this")
    assert re.search(f"{data}@2.*Withdrawn.*{data}@1", text(ann, f"datasets/{data}"), re.S)
    plain(ann)


def test_long_result_is_approved_after_its_last_part(browser, site):
    approver, agent = site.identity("approver").name, site.scripted()
    site.grant(
        data := site.dataset(),
        agent,
        need_approval=["result"],
        approvers=[approver],
        max_result_bytes=1 << 20,
    )
    with site.connect() as broker:
        spec = site.spec(r"return b'row\n' * 4 + b'x' * (256 << 10) + b'\\xff\xff'", data)
        run_id = broker.runs.CreateRun(CreateRunRequest(spec=spec)).run.id
    with opened(browser, site, "--as", approver, java_script_enabled=False) as desk:
        (approval,) = eventually(lambda: site.record(run_id).awaiting)
        assert "part 1 of 2" in text(desk, f"approvals/{approval}")
        assert desk.locator("main button").all_inner_texts() == ["Deny"]
        desk.get_by_role("link", name="Next part").click()
        assert desk.locator("pre").inner_text() == "x" * 16 + r"\xff<0xFF>"
        plain(desk), click(desk, "Approve exactly this")
    assert site.ended(run_id).state == RUN_STATE_SUCCEEDED


def test_auditor_reads_a_request_and_is_offered_no_decision(browser, site, aml):
    path = ask(site, data := site.dataset(profile="ann"), aml)
    with opened(browser, site, "--as", site.identity("auditor", "owner").name) as tab:
        assert re.search(f"Nothing awaits you.*for others.*aml on {data}", text(tab, "inbox"), re.S)
        assert HOSTILE in text(tab, path)
        assert not tab.locator("main form").count()


def restore(site):
    """Gives the restore's code."""
    if not site.stewards:
        site.transact(reconfirmation.after_a_restore, datetime.now(UTC))
        return site.transact(restore_lock.new_code)
    operator.copy_database(
        database := site.home / "broker/broker.db", kept := site.folder / "kept.db"
    )
    site.dataset(), site.stop()
    operator.copy_database(kept, database)
    operator.point_stewards(site.launch().stewards, site.address)
    operator.wait_for_state(site.stewards, "It refuses a fork")
    for steward in site.stewards:
        steward.json("accept", *steward.json("status")["forks"], "--yes")
    site.wait_until_ready().cli("log", "accept", site.folder / "rolled-back.json")
    eventually((code := site.home / "broker/restore-code").exists)
    return code.read_text().strip()


def test_admin_unlocks_a_restored_broker_and_an_owner_reconfirms(ann, browser, site, aml, do):
    site.grant(data := site.dataset(profile="ann"), aml, "ann", caller="app")
    with opened(browser, site, java_script_enabled=False) as admin:
        code = restore(site)
        text(admin, "")
        field = admin.get_by_label("The code of this restore")
        field.fill(code[1:])
        click(admin, "Unlock")
        assert ("not this restore's code" in plain(admin), field.input_value()) == (True, code[1:])
        field.fill(code)
        click(admin, "Unlock")
        assert "until an admin has reviewed it" in text(ann, "inbox")
        admin.get_by_role("link", name="Reconfirm the operator's policy").click()
        assert re.search(r"Identity ann \(id-\w+\): owner", plain(admin))
        click(admin, "still wanted")

    text(ann, "inbox")
    plain(ann)
    ann.get_by_role("link", name=f"Reconfirm {data}").click()
    assert "app may run exactly aml@" in plain(ann)
    do("policy", "scan", data, "--block", "card", "--as", "ann")
    click(ann, "still wanted")
    assert "changed after you opened it" in text(ann)
    with fails("UNCONFIRMED"):
        site.run("", data, aml, "app")
    press(ann, "All of this is still wanted")
    assert f"You reconfirmed {data}." in text(ann)
    assert site.run("", data, aml, "app").result == 1

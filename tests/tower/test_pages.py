"""The pages as a person uses them, in Chromium."""

import json
import re

import pytest
from playwright.sync_api import expect

from strongroom import Client
from strongroom_attestation.policy import grants
from strongroom_attestation.policy.request import Action
from strongroom_proto.v1.run_pb2 import RUN_STATE_CANCELLED, RUN_STATE_FAILED, CreateRunRequest
from tests.outside import script
from tests.site import eventually, fails, pinned, unique
from tests.tower.conftest import opened

pytestmark = pytest.mark.slow
expect.set_options(timeout=20_000)

HOSTILE = "</pre><script>alert(1)</script><img src=x onerror=alert(1)><a href=//evil>"
SLEEP = "import time; time.sleep(100)"


def text(tab, path=None):
    if path is not None:
        tab.goto(tab.root + path)
    return tab.locator("main").inner_text()


def tab_to(tab, words):
    for _ in range(80):
        tab.keyboard.press("Tab")
        if tab.evaluate("document.activeElement.textContent").strip() == words:
            assert tab.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
            return
    pytest.fail(f"No key reaches {words}")


def press(tab, words):
    tab_to(tab, words)
    with tab.expect_navigation():
        tab.keyboard.press("Enter")


def test_overview_counts_what_happened(tab, site, cage, server):
    cage.allow(server.url)
    cage.run(f'return [call("{server.url}", it) for it in ["a"] + ["4111 1111 1111 1111"] * 5]')
    with fails("AGENT_FAILED"):
        cage.run("1 / 0")
    with fails("POLICY_REFUSED"):
        cage.run("", site.dataset())
    kinds = [it["kind"] for it in site.log()]
    for period in ("day", "week", "month"):
        said = text(tab, f"?period={period}")
        for kind in ("run.succeeded", "run.failed", "run.refused", "gateway.denied"):
            name = kind.partition(".")[2]
            assert f"{name.capitalize()} {kinds.count(kind)}\n" in said
            bars = tab.locator(f"rect.{name} title").all_text_contents()
            assert sum(int(it.split()[-2]) for it in bars) == kinds.count(kind)
    for it in ("5 of its calls were refused", "5 times", "embedded-worker", "root-crl", "29 days"):
        assert it in said
    tab.locator("#alerts a").first.click()
    assert "Alert: 5 of its calls were refused" in text(tab)


def test_timeline_is_live_and_an_approver_signs_by_keyboard_for_text_shown_as_text(
    tab, browser, site, cage, server, tmp_path
):
    approver, caller = (site.identity(it).name for it in ("approver", "caller"))
    cage.allow(
        server.url, terms=("--require-approval", "call", "--approver", approver, "--to", caller)
    )
    body = f"{HOSTILE}\u202e\u200b" + json.dumps("Иван") + " p\u0430ypal שרה,דוד"
    spec = site.spec(
        script(f"return [call({server.url!r}, it) for it in ({body!r}, 'b')]"), cage.data
    )
    with opened(browser, site, "--as", approver) as desk, site.connect(caller) as broker:
        assert "Nothing awaits you" in text(desk, "approvals")
        run_id = broker.runs.CreateRun(CreateRunRequest(spec=spec)).run.id
        tab.goto(f"{tab.root}runs/{run_id}")
        expect(tab.locator(".timeline")).to_contain_text("paused for an approver")
        for answer in ("Approve exactly this", "Deny"):
            desk.get_by_role("link", name="Review the call").wait_for()
            press(desk, "Review the call")
            if answer != "Deny":
                readable, exact = desk.locator("pre").all_inner_texts()
                assert f'{HOSTILE}<U+202E><U+200B>"Иван" p\u0430ypal' in readable
                assert f"{HOSTILE}<U+202E><U+200B>{json.dumps('Иван')} p<U+0430>ypal" in exact
                assert "mixes alphabets" in text(desk)
                payer, payee = (name.bounding_box() for name in desk.locator("bdi").all())
                assert (payer["y"], payer["x"]) < (payee["y"], payee["x"])
                assert server.seen == []
            press(desk, answer)
        assert "You denied the call" in text(desk)
    expect(tab.locator("main")).to_contain_text("Verified on this machine, as a SIMULATION")
    assert [it.body for it in server.seen] == [body]
    assert re.search("signed for it.*A call went out.*denied it.*result went", text(tab), re.S)
    with tab.expect_download() as saved:
        tab.get_by_role("link", name="Save the receipt").click()
    cage.do("trust", "export", "trust")
    verified = cage.do("verify", saved.value.path(), "--trust", "trust", "--json")
    assert verified["approved_by"] == [approver]


def test_receipt_that_does_not_verify_says_so(tab, browser, site, do, tmp_path):
    run_id = site.run("", site.granted()).run_id
    do("trust", "export", trust := tmp_path / "trust")
    trust.write_text(json.dumps(json.loads(trust.read_text()) | {"broker_key": "0" * 64}))
    with opened(browser, site, "--trust", trust) as pinning:
        assert "NOT valid" in text(pinning, f"runs/{run_id}")
    assert "Verified on" in text(tab, f"runs/{run_id}")
    forge = "UPDATE log SET entry = replace(entry, ?, ?) WHERE receipt = ?"
    site.sql(forge, '"process"', '"sgx-sgx"', run_id)
    assert "NOT valid" in (said := text(tab, f"runs/{run_id}"))
    assert "Verified on" not in said
    site.sql(forge, '"sgx-sgx"', '"process"', run_id)
    site.falsify(run_id, state=RUN_STATE_CANCELLED)
    assert "disagrees with the broker's record, above, on the outcome" in text(
        tab, f"runs/{run_id}"
    )
    do("runs", "cancel", cancelled := site.begin(SLEEP, site.granted()))
    site.falsify(cancelled, state=RUN_STATE_FAILED)
    assert "on the outcome" in text(tab, f"runs/{cancelled}")


def test_receipts_of_every_kind_of_run_agree_with_their_records(tab, site, do):
    data, empty, caller = (
        site.granted(delegate=True),
        unique("memory"),
        site.identity("caller").name,
    )
    do("dataset", "create", empty)
    site.grant(empty, site.scripted(), outputs=True, write=True)
    site.grant(data, child := site.agent("def main(ctx): return 1"))
    site.grant(data, site.scripted(), caller=caller)
    site.run(f"ctx.call_agent({child.name!r}, inputs={{'it': {data!r}}})", data)
    site.run("", empty, outputs={"out": empty})
    site.run("", data, profile=caller)
    with fails("POLICY_REFUSED"):
        site.run("", site.dataset(), profile=caller)
    do("runs", "cancel", site.begin(SLEEP, data))
    do("identity", "revoke", caller), do("dataset", "destroy", data, "--yes")
    for it in do("runs", "list", "--limit", "6", "--json")["runs"]:
        assert "Verified on" in text(tab, f"runs/{it['run_id']}")
    assert "nobody can use it" in text(tab, f"datasets/{it['inputs'][0]['dataset']}")


def test_agent_has_its_measurement_its_sbom_and_what_changed(tab, site):
    name = unique("agent")
    site.agent("def main(ctx): return 1", name=name)
    files = {"<b>.txt": "x"}
    new = site.agent(f"def main(ctx): return 2  # {HOSTILE}", name=name, memory="2GiB", files=files)
    tab.goto(f"{tab.root}agents")
    tab.get_by_role("link", name=name).click()
    assert new.mrenclave in text(tab)
    assert f"+def main(ctx): return 2  # {HOSTILE}" in tab.locator(".added").all_inner_texts()
    assert re.search(r"limits.memory\s+1073741824\s+2147483648", text(tab))
    assert not tab.locator("main b, main img, main script").count()
    with tab.expect_download() as saved:
        tab.get_by_role("link", name="Save the SBOM").click()
    components = json.loads(saved.value.path().read_text())["components"]
    assert f"From the base: {len(components)}" in text(tab)
    tab.get_by_role("link", name="Read its source").click()
    assert HOSTILE in text(tab)


def test_dataset_has_its_grants_in_words_its_lineage_and_revoking(tab, site, do):
    data, made, agent = site.dataset(), unique("made"), site.scripted()
    do("dataset", "create", made)
    site.grant(data, agent, outputs=True, budgets={"runs_in_day": 7})
    site.grant(made, agent, write=True)
    site.run("ctx.create('out', 'w').close()", data, outputs={"out": made})
    code = f"{agent.name}@{agent.mrenclave[:8]}"
    assert re.search(
        f"{made}@1.*Written by {code}.*From {data}@1", text(tab, f"datasets/{made}"), re.S
    )
    tab.locator(".tree").get_by_role("link", name=data).click()
    assert re.search(f"admin\\s+With exactly {code}.*7 runs per day, 6 left", text(tab), re.S)
    tab.get_by_text("Revoke…").click()
    tab.get_by_role("button", name="Revoke it").click()
    assert "Nobody may use it" in text(tab)
    with fails("POLICY_REFUSED"):
        site.run("", data)


def test_erased_versions_and_the_fate_of_derived_ones_are_shown(tab, site, do):
    data, made, agent = site.dataset(), unique("made"), site.scripted()
    do("dataset", "create", made)
    site.grant(data, agent, outputs=True)
    site.grant(made, agent, write=True)
    site.run("ctx.create('out', 'w').close()", data, outputs={"out": made})
    for options, fate in ((["--keep-derived"], "Outlive it"), ([], "Go with it")):
        do("dataset", "retain", data, "--destroy-after", "90d", *options, "--yes")
        assert re.search(f"Versions made from it\\s+{fate}", text(tab, f"datasets/{data}"))
    assert "Erased" not in text(tab, f"datasets/{made}")

    gone = do("dataset", "destroy", data, "--yes", "--json")["name"]
    assert re.search(f"Versions.*{made}@1.*Erased", text(tab, f"datasets/{made}"), re.S)
    text(tab, "datasets")
    assert "Erased" in tab.locator("tr", has_text=made).inner_text()
    assert f"Erased with it: {made}@1." in text(tab, f"log?dataset={gone}")
    assert f"Erased with {gone}: {made}@1." in text(tab, f"log?dataset={made}")


def test_open_proposals_are_shown_with_a_link_to_sign_them(tab, site, do):
    site.grant(data := site.dataset(), site.scripted())
    other = site.identity("owner").name
    known = do("identity", "fingerprint", "--as", other).out.strip()
    do("dataset", "owners", data, "--add", known, "--quorum", 2)
    do("dataset", "destroy", data, "--keep-derived", "--yes")
    (proposal,) = do("proposals", "list", "--dataset", data, "--json")["proposals"]
    said = text(tab, f"datasets/{data}")
    assert proposal["summary"] in said
    tab.get_by_role("link", name=proposal["summary"]).click()
    assert proposal["id"] in text(tab)


def test_grant_cards_say_what_is_in_effect_for_each_caller(tab, site, do, cage, server):
    spent, loose, calling, reader, signed, gone = (site.identity("caller").name for _ in range(6))
    data, agent, approver = cage.data, site.scripted(), site.identity("approver").name
    site.grant(data, agent, caller=spent, max_runs=1)
    site.run("", data, profile=spent)
    site.grant(data, agent, caller=gone)
    do("identity", "revoke", gone)
    do("grant", data, "--get", "uploads", "--to", reader)
    other = site.agent()
    do("grant", data, "--agent", other.name, "--signer", "a" * 64, "--min-svn", 0, "--to", signed)
    do("agent", "suspend", other.name)
    owner = site.identity("owner").name
    theirs, destination = site.dataset(profile=owner), cage.add(server.url)
    site.grant(theirs, agent, owner, caller=calling, destinations=[destination])
    # As the first release could store them: one grant needs approval, and the other does not.
    strict = site.grant(data, agent, caller=loose, need_approval=["run"], approvers=[approver])
    policy, actions = do("policy", "show", data, "--json"), [Action.RUN, Action.RESULT]
    plain = grants.Draft(strict.caller_id, policy["scope"], agent.mrenclave, actions)
    site.set_policy(data, cedar := grants.add_grant(policy["cedar"], "grant-plain", plain, ""))

    def cards(caller):
        group = tab.locator(".caller", has=tab.get_by_role("heading", name=caller))
        return [" ".join(card.split()) for card in group.locator("article").all_inner_texts()]

    assert "hand-written" not in (said := text(tab, f"datasets/{data}"))
    assert ("To have them hold, revoke grant-plain," in said, "strongroom " in said) == (
        True,
        False,
    )
    assert "Not in effect Its runs are spent. Would permit run" in cards(spent)[0]
    assert "Its caller is revoked." in cards(gone)[0]
    assert "The agent is suspended." in cards(signed)[0]
    assert "For uploaded versions Sensitive May download in the clear" in cards(reader)[0]
    limits, _, lifted = cards(loose)[0].partition("grant-plain lifts these limits")
    assert ("each run approved" in limits, "each run approved" in lifted) == (False, True)

    text(tab, f"datasets/{theirs}")
    assert f"An admin must also allow calls to {destination}." in cards(calling)[0]
    do("destination", "allow", destination)
    assert "must also allow" not in text(tab, f"datasets/{theirs}")

    site.set_policy(data, cedar + 'permit (principal, action == Action::"run", resource);')
    said = text(tab, f"datasets/{data}")
    assert re.search("also has hand-written permits.*Anyone may run the agent", said, re.S)


def test_log_is_searched_and_paged(tab, site):
    data = site.granted()
    ids = [site.run("", data).run_id for _ in range(11)]
    tab.goto(f"{tab.root}log")
    tab.get_by_label("Dataset").fill(data)
    tab.keyboard.press("Enter")
    tab.get_by_role("link", name="Older").click()
    assert "Dataset created" in text(tab)
    tab.get_by_label("Outcome").select_option("succeeded")
    tab.get_by_role("button", name="Search").click()
    expect(tab.locator("tbody tr")).to_have_count(11)
    tab.locator("tbody a").first.click()
    assert ids[-1] in text(tab)
    assert "No entry matches" in text(tab, f"log?dataset={data}&to=2020-01-01")
    assert f"Did you mean '{data}'" in text(tab, f"log?dataset={data}x")


def test_stop_button_stops_one_run_every_run_or_an_agent(tab, site):
    data, name = site.granted(), site.scripted().name
    tab.goto(f"{tab.root}runs/{(first := site.begin(SLEEP, data))}")
    press(tab, "Stop this run")
    others = [site.begin(SLEEP, data)]
    with Client(home=site.home) as client:
        session = client.session(name, inputs={"data": data})
        press(tab, "Stop…"), press(tab, "Stop every run…")
        assert "This stops 1 run and closes 1 session" in text(tab)
        assert not site.record(others[0]).HasField("end_time")
        press(tab, "Yes, stop every run")
        with fails("SESSION_ENDED"):
            session.call({"code": ""})
    assert "Runs stopped: 1. Sessions closed: 1." in text(tab)
    assert {site.record(it).state for it in (first, *others)} == {RUN_STATE_CANCELLED}
    eventually(lambda: not site.enclaves())
    press(tab, f"Suspend {name}")
    with fails("SUSPENDED"):
        site.run("", data)
    press(tab, f"Resume {name}")
    assert site.run("return 1", data).result == 1


def test_every_page_fits_a_phone_and_never_hides_that_it_is_simulated(tab, site):
    data = site.dataset(name=unique("d" * 50))
    site.grant(data, site.scripted())
    run_id, agent = site.run("", data).run_id, pinned(site.scripted()).replace("@", "/")
    lists = ["runs", "agents", "datasets", "approvals", "log", "stop", "stop?confirm=all"]
    tab.set_viewport_size({"width": 320, "height": 600})
    for path in (
        "",
        *lists,
        f"runs/{run_id}",
        f"receipts/{run_id}",
        f"agents/{agent}",
        f"datasets/{data}",
    ):
        tab.goto(tab.root + path)
        over = "all => all.filter(it => it.scrollWidth > it.clientWidth).length"
        assert tab.locator("html, section").evaluate_all(over) == 0, path
        tab.keyboard.press("End")
        expect(tab.locator(".simulated")).to_be_in_viewport()
        assert tab.title().startswith("SIMULATED")
    tab.set_viewport_size({"width": 1280, "height": 720})


def test_resuming_an_agent_leaves_the_suspension_of_one_of_its_versions(tab, site, do):
    name = unique("agent")
    old, new = (site.agent(f"def main(ctx): return {n}", name=name) for n in (1, 2))
    do("agent", "suspend", pinned(old))
    assert re.search(f"{name}\\s+Partly suspended", text(tab, "agents"))
    text(tab, "stop")
    expect(tab.get_by_role("button", name=f"Resume {name}", exact=True)).to_have_count(0)
    for button in (f"Suspend {name}", f"Resume {name}"):
        tab.get_by_role("button", name=button, exact=True).click()
    expect(tab.get_by_role("status")).to_contain_text(f"separately: {name}@{old.mrenclave[:16]}")
    suspended = [do("agent", "show", pinned(each), "--json")["suspended"] for each in (old, new)]
    assert suspended == [True, False]
    tab.get_by_role("button", name=f"Resume {name}@").click()
    expect(tab.get_by_role("status")).to_have_text(f"You resumed {name}@{old.mrenclave[:8]}.")
    assert not do("agent", "show", pinned(old), "--json")["suspended"]

    # The base has OpenSSL twice, and so has each image.
    rows = tab.locator("tbody tr", has_text=name)
    assert f"in {len(do('agent', 'list', '--json')['agents'])} versions" in text(
        tab, "agents?package=openssl"
    )
    assert rows.locator("code").all_inner_texts() == [new.mrenclave[:16], old.mrenclave[:16]]


def test_double_click_acts_once_and_reports_that(tab, site, do):
    name = site.scripted().name
    do("agent", "suspend", name)
    text(tab, "stop")
    tab.get_by_role("button", name=f"Resume {name}").dblclick(delay=30)
    expect(tab.get_by_role("status")).to_have_text(f"You resumed {name}.")

    # As when the next page has come between the two clicks.
    tab.get_by_role("button", name=f"Suspend {name}").hover()
    tab.mouse.down(click_count=2), tab.mouse.up(click_count=2)
    tab.get_by_role("button", name="Stop every run").click()
    tab.get_by_role("button", name="Yes, stop every run").click()
    expect(tab.get_by_role("status")).to_contain_text("Runs stopped: 0. Sessions")
    assert not do("agent", "show", name, "--json")["suspended"]


def test_page_is_called_live_only_while_it_is_current(browser, site):
    with opened(browser, site) as tab:
        tab.clock.install()
        text(tab, "stop")
        live, warning = tab.locator(".live"), tab.locator("#stale")
        expect(live).to_be_visible()

        tab.get_by_role("heading", name="Running now").select_text()
        name = site.agent().name
        with tab.expect_response(lambda reply: name in reply.text()):
            tab.clock.fast_forward(8000)
        tab.clock.fast_forward(8000)
        expect(tab.get_by_text("when no text is selected")).to_be_in_viewport()
        expect(live).to_be_hidden()
        assert name not in text(tab)
        tab.evaluate("getSelection().empty()")
        expect(tab.locator("main")).to_contain_text(name)
        expect(warning).to_be_hidden()

        unanswered = []
        tab.route("**/stop", lambda route: unanswered.append(route))
        eventually(lambda: tab.clock.fast_forward(8000) or unanswered)
        expect(tab.get_by_text("has not answered yet")).to_be_in_viewport()
        expect(live).to_be_hidden()
        unanswered[0].continue_()
        expect(live).to_be_visible()


def test_pages_say_that_the_broker_is_down_and_come_back_by_themselves(tab, browser, site, do):
    name = site.scripted().name
    wanted, sent = (tab.context.new_page() for _ in range(2))
    cookies = tab.context.storage_state()
    scriptless = browser.new_context(storage_state=cookies, java_script_enabled=False).new_page()
    tab.goto(f"{tab.root}approvals"), sent.goto(f"{tab.root}stop")
    site.stop()
    sent.get_by_role("button", name=f"Suspend {name}").click()
    expect(sent.locator("main")).to_contain_text("will not be sent again")
    wanted.goto(f"{tab.root}runs?agent={name}")
    scriptless.goto(f"{tab.root}datasets")
    assert "tell the operator" in text(wanted)
    assert "will come back by itself" in text(scriptless)
    wanted.evaluate("window.isTheSameDocument = true")
    expect(tab.get_by_text("could not be refreshed")).to_be_in_viewport()
    expect(tab.locator("#stale")).to_contain_text("cannot be reached")
    expect(tab.locator(".live")).to_be_hidden()
    expect(sent.get_by_text("answers again")).to_be_hidden()

    site.start()
    expect(tab.locator(".live")).to_be_visible()
    expect(tab.locator("#stale")).to_be_hidden()
    expect(wanted.get_by_label("Agent")).to_have_value(name)
    assert "Runs" in wanted.title()
    assert wanted.evaluate("window.isTheSameDocument")
    expect(scriptless.get_by_role("heading", name="Datasets")).to_be_visible()
    expect(sent.get_by_text("answers again")).to_be_visible()
    assert not do("agent", "show", name, "--json")["suspended"]


def test_statement_after_a_lone_carriage_return_is_on_a_line_of_its_own(tab, site):
    permit = "permit (principal, action, resource);"
    site.set_policy(data := site.dataset(), f"// Nothing yet.\r{permit}")
    tab.goto(f"{tab.root}datasets/{data}")
    comment, statement = tab.locator("pre[aria-label=Cedar] > span").all_text_contents()
    assert (comment.startswith("// Nothing yet."), statement) == (True, permit)

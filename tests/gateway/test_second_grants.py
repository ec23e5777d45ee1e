"""Grants side by side: none lifts another's limits, and none holds outside its own terms."""

import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from strongroom import Client
from tests.outside import script
from tests.site import eventually, fails, pinned, unique

CARD = "4111 1111 1111 1111"
LIMITS = {
    "at most 1 run in all": ["--max-runs", "1"],
    "at most 3 runs per day": ["--max-runs", "3/day"],
    "results of at most 1 KiB": ["--max-result", "1KiB"],
    "until 20": ["--expires", "1h"],
    "only version 1": ["--version", "1"],
    "each run approved": ["--require-approval", "run", "--approver", "checker"],
    "each result approved": ["--require-approval", "result", "--approver", "checker"],
}


@pytest.fixture(scope="module", autouse=True)
def checker(site):
    site.identity("approver", name="checker")


@pytest.fixture
def refused(cage, site, do):
    agent = pinned(site.scripted())
    return lambda *options: do("grant", cage.data, "--agent", agent, *options, code=2).text


def grants(cage):
    return cage.do("policy", "show", cage.data, "--json")["grants"]


def follow(do, hint, **placeholders):
    for command in hint[hint.index("strongroom ") :].split("&&"):
        do(*(placeholders.get(word, word) for word in shlex.split(command)[1:]))


def calls(cage, *urls):
    return cage.run(f"return [call(url)[0] for url in {[*urls]}]")


@pytest.mark.parametrize("words", LIMITS)
def test_grant_that_would_lift_a_limit_is_refused_unless_it_replaces(cage, refused, words):
    first = cage.grant(*LIMITS[words])
    assert f"{first['id']} ({words}" in refused("--expires", "30d")
    assert [grant["id"] for grant in grants(cage)] == [first["id"]]
    second = cage.grant("--replace")
    assert second["replaced"] == [first["id"]]
    assert [grant["id"] for grant in grants(cage)] == [second["id"]]


@pytest.mark.parametrize(
    "ability", [["--outputs", "--expires", "30d"], ["--delegate", "--no-failures"], ["--allow"]]
)
def test_grant_of_an_ability_adds_only_that(cage, server, ability):
    cage.grant("--max-runs", "1")
    added = cage.grant(*ability, *[cage.add(server.url)] * (ability == ["--allow"]))
    assert len(added["permits"]) == 1
    assert cage.run("return 1") == 1
    with fails("POLICY_REFUSED", "runs up to number 1"):
        cage.run("return 2")


def test_grants_of_abilities_can_be_told_apart_in_a_listing(cage, server):
    for terms in ([], ["--delegate"], ["--outputs", "--allow", cage.add(server.url)]):
        cage.grant(*terms)
    *_, first, second = cage.do("dataset", "grants", cage.data, "--json")["grants"]
    assert "may also call other agents in runs of" in first["summary"]
    assert "may also keep outputs and make outside calls in runs of" in second["summary"]


def test_grant_of_an_ability_gives_no_runs_beside_a_permit_written_by_hand(cage, site):
    site.set_policy(
        cage.data, "permit (principal, action, resource) when { context.run_number < 2 };"
    )
    assert cage.grant("--outputs")["permits"] == ["keep outputs"]


def test_grant_to_write_gives_no_runs_whatever_its_terms(cage):
    assert cage.grant("--write", "--expires", "1d")["permits"] == ["write new versions"]


def test_default_does_not_undo_an_earlier_choice(cage):
    cage.grant("--no-failures", "--no-diagnostics")
    assert cage.grant()["permits"] == ["run the agent", "have its results"]
    assert cage.grant("--failures")["permits"] == ["learn where it failed"]


def test_spent_grant_is_renewed_by_its_hint_with_its_other_limits(cage, do, refused):
    cage.grant("--max-runs", "1", "--max-result", "100")
    cage.run("return 1")
    assert grants(cage)[0]["inactive"] == "Its runs are spent."
    with fails("POLICY_REFUSED") as spent:
        cage.run("return 2")
    assert "results of at most 100 bytes" in refused("--max-runs", "1")
    assert "at most 1 run" in refused("--max-runs", "2", "--max-result", "100")
    follow(do, spent.value.hint)
    with fails("POLICY_REFUSED", "up to 100 bytes"):
        cage.run("return 'x' * 200")
    with fails("POLICY_REFUSED", "runs up to number 1"):
        cage.run("return 3")
    assert not do("policy", "show", cage.data, "--json")["warnings"]


def test_same_count_again_does_not_top_up_a_live_grant(cage, refused):
    cage.grant("--max-runs", "2")
    cage.run("return 1")
    assert "at most 2 runs in all, 1 left" in grants(cage)[0]["limits"]
    assert "at most 2 runs" in refused("--max-runs", "2")


def test_narrower_grant_cannot_bring_a_fresh_count(cage, refused, server):
    first, second = cage.add(f"{server.url}/ok/a"), cage.add(f"{server.url}/ok/b")
    cage.grant("--max-runs", "1")
    assert "at most 1 run" in refused("--max-runs", "1", "--version", "1")
    cage.grant("--allow", first, "--allow", second, "--max-calls", "1/day")
    assert "at most 1 call" in refused("--allow", first, "--max-calls", "1/day")


def test_counted_ability_does_not_reach_earlier_runs(cage, do):
    cage.grant("--no-diagnostics")
    cage.run("print('before')")
    cage.grant("--diagnostics", "--max-runs", "1")
    do("runs", "logs", cage.last.run_id, code=3)
    cage.run("print('after')")
    assert "after" in do("runs", "logs", cage.last.run_id).out


def test_writing_a_dataset_and_reading_it_spend_their_own_counts(cage, site):
    cage.grant()
    cage.grant("--outputs")
    target = site.granted(max_runs=1)
    cage.grant("--write", "--max-runs", "2", data=target)
    writing = {"code": "ctx.create('out').write('x')", "outputs": {"out": target}}
    cage.run(**writing)
    cage.run(**writing)
    with fails("POLICY_REFUSED", "up to number 2"):
        cage.run(**writing)
    assert "at most 1 run in all, 1 left" in str(cage.do("policy", "show", target, "--json"))


def test_refusal_that_supposed_an_approval_verifies(cage, site):
    cage.grant("--require-approval", "run", "--approver", "checker")
    with fails("POLICY_REFUSED", "outputs") as refusal:
        cage.run("", outputs={"out": site.granted(write=True)})
    assert cage.verify(refusal.value.run_id)["outcome"] == "refused"


def test_dataset_that_a_child_brings_has_the_childs_approval(cage, site, do):
    child, guarded = site.agent("def main(ctx): return 7"), site.dataset()
    approval = {"need_approval": ["run"], "approvers": ["checker"]}
    cage.grant("--delegate")
    site.grant(cage.data, child, derived=True, approvers=["checker"])
    site.grant(guarded, child, **approval)
    site.grant(guarded, site.scripted(), derived=True, **approval)
    code = f"return ctx.call_agent({pinned(child)!r}, inputs={{'it': {guarded!r}}})"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(site.run, code, cage.data)
        waiting = "approvals", "list", "--as", "checker", "--json"
        (asked,) = eventually(lambda: do(*waiting)["approvals"], 60)
        do("approvals", "approve", asked["id"], "--as", "checker")
        assert running.result().result == 7
    assert cage.verify(running.result().run_id)["outcome"] == "succeeded"


def test_hint_for_a_childs_call_counts_its_parents_run_too(cage, site, do, server):
    child, name = site.agent(), cage.add(server.url)
    cage.grant("--delegate")
    cage.grant("--allow", name, "--max-runs", "1")
    do("grant", cage.data, "--agent", pinned(child), "--allow", name)
    task = {"code": script(f"return call('{server.url}/ok')")}
    delegating = f"return ctx.call_agent({pinned(child)!r}, {task!r})"
    status, refusal = cage.run(delegating)
    assert status == 403
    follow(do, refusal["error"]["hint"])
    assert [cage.run(delegating)[0] for _ in range(2)] == [200, 403]


def test_children_share_their_parents_count_of_calls(cage, site, server):
    cage.grant("--delegate")
    cage.allow(server.url, terms=["--max-calls", "2"])
    task = {"code": script(f"return call('{server.url}/ok')[0]")}
    child = f"ctx.call_agent({pinned(site.scripted())!r}, {task!r})"
    assert cage.run(f"return [{child} for _ in range(3)]") == [200, 200, 403]


def test_each_call_of_a_session_is_a_run_for_every_grant(cage, site, server):
    cage.grant("--max-runs", "2")
    cage.allow(server.url, terms=["--max-runs", "1"])
    task = {"code": script(f"return call('{server.url}/ok')[0]")}
    with (
        Client(home=site.home) as client,
        client.session(pinned(site.scripted()), inputs={"data": cage.data}) as session,
    ):
        assert [session.call(task).result for _ in range(2)] == [200, 403]
        with fails("POLICY_REFUSED", "runs up to number 2"):
            session.call(task)


def test_hint_leaves_out_a_removed_destination_and_a_revoked_approver(cage, site, do, server):
    gone = site.identity("approver").name
    terms = "--max-runs", "1", "--max-calls", "5", "--approver", f"checker,{gone}"
    do("destination", "remove", cage.allow(server.url, terms=terms))
    do("identity", "revoke", gone)
    assert "call a destination that was removed" in grants(cage)[0]["permits"]
    cage.run("return 1")
    with fails("POLICY_REFUSED") as spent:
        cage.run("return 2")
    follow(do, spent.value.hint)
    assert cage.run("return 2") == 2


def test_hint_drops_an_approver_who_was_only_for_calls_that_are_gone(cage, do, server):
    terms = "--max-runs", "1", "--require-approval", "call", "--approver", "checker"
    do("destination", "remove", cage.allow(server.url, terms=terms))
    cage.run("return 1")
    with fails("POLICY_REFUSED") as spent:
        cage.run("return 2")
    assert "--approver" not in spent.value.hint
    follow(do, spent.value.hint)
    assert cage.run("return 2") == 2


def test_policy_show_does_not_warn_of_a_revoked_callers_grants(cage, site, do):
    caller = site.identity("caller").name
    cage.grant("--to", caller)
    cage.grant("--to", caller, "--max-runs", "1")
    assert do("policy", "show", cage.data, "--json")["warnings"]
    do("identity", "revoke", caller)
    assert not do("policy", "show", cage.data, "--json")["warnings"]


def test_grant_for_a_deleted_version_is_not_shown_as_live(cage, site, do):
    site.grant(cage.data, agent := site.agent())
    do("agent", "delete", pinned(agent))
    assert grants(cage)[0]["inactive"] == "That version of the agent is deleted."


def test_command_that_narrows_keeps_the_limits_of_the_calls(cage, do, server):
    cage.allow(server.url, terms=["--max-calls", "1"])
    cage.grant("--max-runs", "5")
    (warning,) = do("policy", "show", cage.data, "--json")["warnings"]
    follow(do, warning)
    assert calls(cage, *[server.url + "/ok"] * 2) == [200, 403]
    assert not do("policy", "show", cage.data, "--json")["warnings"]


def test_policy_show_reads_a_grant_that_was_written_by_hand(cage, site, do):
    site.set_policy(
        cage.data,
        f"""@id("grant-mine") permit (
            principal == Caller::"id-{"0" * 20}", action == Action::"call", resource
        ) when {{ context.numbers.hasTag("time") && context.numbers.getTag("time") <= 5 }};""",
    )
    (grant,) = grants(cage)
    assert grant["inactive"] == "Its caller is revoked."
    assert [limit[:10] for limit in grant["limits"]] == ["only when "] * 2


def remove_from_the_permit_to_run(cage, condition):
    first, rest = cage.do("policy", "show", cage.data, "--json")["cedar"].split("};", 1)
    cage.site.set_policy(
        cage.data, re.sub(rf" &&\s+{condition}[^&\n]*(?= &&)", "", first) + "};" + rest
    )


def test_expiry_removed_by_hand_from_the_permit_to_run_is_shown_for_the_rest(cage, server, refused):
    destination = cage.allow(server.url, terms=["--expires", "1h"])
    remove_from_the_permit_to_run(cage, "context.time")
    (grant,) = grants(cage)
    assert not any(limit.startswith("until") for limit in grant["limits"])
    assert any(re.match("only when context.time .*for call", limit) for limit in grant["limits"])
    assert "would lift" in refused("--allow", destination)


def test_count_removed_by_hand_from_the_permit_to_run_still_refuses_calls(cage, server):
    cage.allow(server.url, terms=["--max-runs", "1"])
    remove_from_the_permit_to_run(cage, r"\(?context.run_counts")
    assert [calls(cage, server.url + "/ok") for _ in range(2)] == [[200], [403]]


def test_hint_for_a_new_version_keeps_the_limits_of_the_last(cage, site, do):
    old = site.agent("def main(ctx): return 1", name="versions")
    site.grant(cage.data, old, max_runs=1)
    new = site.agent("def main(ctx): return 2", name="versions")
    with fails("POLICY_REFUSED") as refusal:
        site.run("", cage.data, new)
    assert "--max-runs 1 " in refusal.value.hint
    assert "It lacks limits" in do("grant", cage.data, "--agent", pinned(new)).text


def test_calls_hold_only_in_as_many_runs_as_their_own_grant_permits(cage, server):
    cage.grant()
    cage.run("return 1")
    cage.allow(server.url, terms=["--max-runs", "1"])
    assert calls(cage, server.url + "/ok") == [200]
    assert cage.verify()["outcome"] == "succeeded"
    assert calls(cage, server.url + "/ok") == [403]
    assert cage.verify()["outcome"] == "succeeded"


def test_calls_hold_only_in_approved_runs_if_their_grant_says_so(cage, site, do, server):
    cage.grant()
    terms = "--allow", cage.add(server.url), "--require-approval", "run", "--approver", "checker"
    said = do("grant", cage.data, "--agent", pinned(site.scripted()), *terms).text
    assert "It holds only in approved runs" in said
    assert calls(cage, server.url + "/ok") == [403]
    assert not server.seen


def test_each_grant_has_its_own_count_of_calls(cage, server):
    first, second = f"{server.url}/ok/a", f"{server.url}/ok/b"
    cage.grant()
    cage.allow(first, terms=["--max-calls", "2"])
    cage.allow(second, terms=["--max-calls", "1/day"])
    assert calls(cage, first, first, second, first, second) == [200, 200, 200, 403, 403]
    assert calls(cage, second, first) == [403, 200]
    assert len(cage.open_transcript()) == 2


def test_each_grant_has_its_own_count_of_runs(cage, site):
    site.dataset(b"more", name=cage.data)
    for version in (1, 2):
        cage.grant("--version", version, "--max-runs", "1")
    for version in (1, 2):
        assert cage.run("return 1", f"{cage.data}@{version}") == 1
        with fails("POLICY_REFUSED", "runs up to number 1"):
            cage.run("return 1", f"{cage.data}@{version}")


def test_replacing_a_grant_keeps_the_days_count_and_earlier_results(cage, do):
    cage.grant("--max-runs", "1/day")
    cage.run("return 'kept'")
    cage.grant("--max-runs", "1/day", "--max-runs", "9", "--replace")
    assert "kept" in do("runs", "result", cage.last.run_id).out
    with fails("POLICY_REFUSED", "1 runs per day"):
        cage.run("return 2")


def test_hint_after_a_scanners_refusal_passes_that_kind_into_those_calls_alone(cage, do, server):
    cage.grant("--max-runs", "3")
    cage.allow(server.url, terms=["--max-calls", "1"])
    code = f'return call("{server.url}/ok", "{CARD}")'
    status, said = cage.run(code)[:2]
    assert status == 403
    hint = re.search(r"strongroom grant .*? --to \w+", str(said))[0]
    assert "--pass card:calls --max-calls 1 --replace" in hint
    follow(do, hint)
    assert cage.run(code + "[0]") == 200
    with fails("POLICY_REFUSED", "what the scanner looks for"):
        cage.run(f"return '{CARD}'")
    with fails("POLICY_REFUSED", "runs up to number 3"):
        cage.run("return 1")


@pytest.mark.parametrize(
    ("result", "option"),
    [
        (f"'{CARD}'", ["--pass", "card"]),
        ("'x' * 300_000", ["--max-result", "1MiB"]),
        (f"'x' * 300_000 + ' {CARD}'", ["--max-result", "1MiB", "--pass", "card:results"]),
    ],
)
def test_default_grant_bounds_and_scans_results(cage, refused, result, option):
    made = cage.grant()
    assert "results of at most 256 KiB" in made["limits"]
    assert "the number of runs" in made["unlimited"]
    with fails("POLICY_REFUSED", "up to 262144 bytes") as refusal:
        cage.run(f"return {result}")
    assert "--pass KIND:results --max-result SIZE --replace" in refusal.value.hint
    assert "would lift" in refused(*option)
    if len(option) > 2:
        cage.grant(*option[:2], "--replace")
        with fails("POLICY_REFUSED"):
            cage.run(f"return {result}")
    cage.grant(*option, "--replace")
    assert cage.run(f"return {result}")
    assert cage.verify()["outcome"] == "succeeded"


def test_request_shows_what_it_lifts_and_needs_replace(cage, site, do):
    first = cage.grant("--max-runs", "1")
    do("grant", "request", cage.data, "--agent", pinned(site.scripted()))
    shown = do("requests", "show", "--dataset", cage.data).text
    assert f"This grant lifts limits of {first['id']} (at most 1 run in all)" in shown
    digest = re.search(r"Digest: (\w+)", shown)[1]
    assert "would lift" in do("requests", "approve", digest, code=2).text
    do("requests", "approve", digest, "--replace")
    assert first["id"] not in [grant["id"] for grant in grants(cage)]
    assert [cage.run("return 1"), cage.run("return 2")] == [1, 2]


def test_two_requests_approved_together_cannot_lift_each_others_limits(cage, site, do):
    for terms in (["--max-runs", "1"], []):
        do("grant", "request", cage.data, "--agent", pinned(site.scripted()), *terms)
    reviews = do("requests", "show", "--dataset", cage.data, "--json")["reviews"]
    said = do("requests", "approve", *(review["digest"] for review in reviews), code=2).text
    assert "would lift" in said
    assert not grants(cage)


def test_policy_show_points_out_what_the_first_release_left_wide(cage, site, do, server):
    """The statements are as that release wrote them."""
    name = cage.add(server.url)
    do("destination", "allow", name)
    destination = do("destination", "show", name, "--json")["id"]
    sample = cage.grant()["cedar"]
    scope = re.search(r"permit \(.*?\) when \{\s*[^&]*", sample, re.DOTALL)[0].strip()
    calling = re.sub(r"action in \[.*?\]", 'action in [Action::"call"]', scope)
    to = f'[Destination::"{destination}"].contains(context.destination)'
    site.set_policy(
        cage.data,
        f'@id("grant-a") {scope} && context.run_number <= 1 }};\n'
        f'@id("grant-a") {calling} && {to} }};\n'
        f'@id("grant-b") {scope} }};\n',
    )
    lifted, outlasting = do("policy", "show", cage.data, "--json")["warnings"]
    assert lifted.startswith("grant-b lifts limits of grant-a: runs up to number 1.")
    assert lifted in do("policy", "show", cage.data).text
    follow(do, outlasting)
    assert [calls(cage, server.url + "/ok") for _ in range(2)] == [[200], [403]]
    follow(do, lifted)
    with fails("POLICY_REFUSED"):
        cage.run("return 1")


def test_operator_is_named_only_while_they_have_not_allowed_the_destination(cage, site, do, server):
    owner, name = unique("owner"), cage.add(server.url)
    site.identity("owner", "caller", name=owner)
    data = site.dataset(profile=owner)
    command = "grant", data, "--agent", pinned(site.scripted()), "--allow", name, "--as", owner
    assert "The operator must permit it too" in do(*command).text
    do("destination", "allow", name)
    assert "The operator" not in do(*command).text


@pytest.mark.parametrize(
    "statement",
    [
        'permit (principal, action, resource) when { context.run_counts.hasTag("runs") };',
        'forbid (principal, action, resource) when { context.run_counts.hasTag("runs_in_day/a") };',
    ],
)
def test_counter_that_would_never_rise_is_refused(cage, do, statement):
    Path("policy").write_text(statement)
    assert "not valid" in do("policy", "set", cage.data, "policy", code=2).text

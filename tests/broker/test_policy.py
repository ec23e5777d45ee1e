from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from strongroom import StrongroomError
from strongroom_proto.v1.policy_pb2 import GetPolicyRequest
from tests.site import eventually, fails, pinned, unique

ANYTHING = "permit (principal, action, resource);\n"


def policy_of(site, dataset):
    with site.connect() as broker:
        return broker.policies.GetPolicy(GetPolicyRequest(dataset=dataset)).policy.cedar


@contextmanager
def operator_policy(site, cedar):
    before = policy_of(site, "")
    site.set_policy("", cedar)
    try:
        yield
    finally:
        site.set_policy("", before)


def test_grant_is_for_one_caller_one_dataset_and_one_measurement(site):
    data, other_agent = site.granted(), site.agent()
    assert site.run("return 1", data).result == 1
    with fails("POLICY_REFUSED", "nothing permits") as caught:
        site.run("return 1", data, profile=site.identity("caller").name)
    assert "grant-" not in caught.value.message
    with fails("POLICY_REFUSED"):
        site.run("return 1", site.dataset())
    both = (
        f"permitted measurement is {site.scripted().mrenclave}.*actual is {other_agent.mrenclave}"
    )
    with fails("POLICY_REFUSED", both):
        site.run("return 1", data, other_agent)


def test_refusal_is_explained_by_a_permit_with_a_long_list_of_alternatives(site):
    data, listed = site.dataset(), " || ".join(f"context.version == {n}" for n in range(2, 72))
    site.set_policy(data, f"permit (principal, action, resource) when {{ {listed} }};")
    with fails("POLICY_REFUSED", "it needs .*context.version == 2"):
        site.run("return 1", data)


def test_every_dataset_held_must_permit(site):
    first, second = site.granted(), site.dataset()
    with fails("POLICY_REFUSED", second):
        site.run("return 1", {"a": first, "b": second})
    site.grant(second, site.scripted(), diagnostics=False)
    with fails("AGENT_FAILED") as caught:
        site.run("raise KeyError('secret')", {"a": first, "b": second})
    assert "secret" not in caught.value.message


def test_operator_can_refuse_what_an_owner_permits_but_not_the_reverse(site):
    granted, closed = site.granted(), site.dataset()
    with operator_policy(site, ANYTHING), fails("POLICY_REFUSED", closed):
        site.run("return 1", closed)
    freeze = '@id("freeze") forbid (principal, action, resource) when { context.simulated };'
    with (
        operator_policy(site, ANYTHING + freeze),
        fails("POLICY_REFUSED", "operator.*freeze.*true"),
    ):
        site.run("return 1", granted)


def test_refusal_is_explained_by_a_permit_that_tests_a_fact_of_another_action(site):
    data, of_calls = site.dataset(), 'action == Action::"call" && context.calls_in_run <= 5'
    site.set_policy(data, f"permit (principal, action, resource) when {{ {of_calls} }};")
    with fails("POLICY_REFUSED", "it needs context.calls_in_run <= 5"):
        site.run("return 1", data)


def test_admin_cannot_touch_an_owners_dataset(site, command):
    data = site.dataset(profile=site.identity("owner").name)
    for attempt in (
        lambda: site.grant(data, site.scripted()),
        lambda: site.set_policy(data, ANYTHING),
        lambda: site.dataset(name=data),
    ):
        with fails("ACCESS_REFUSED"):
            attempt()
    command("revoke", data, "--to", "admin", site=site, code=3)


def test_run_on_a_task_alone_needs_the_operators_grant(site, command):
    caller, owner = site.identity("caller").name, site.identity("owner").name
    with fails("POLICY_REFUSED", "operator's policy"):
        site.run("return 1", {}, profile=caller)
    grant = ("grant", "--agent", pinned(site.scripted()), "--to", caller)
    command(*grant, "--as", owner, site=site, code=3)
    command(*grant, site=site)
    assert site.run("return 1", {}, profile=caller).result == 1


def test_bare_name_runs_the_newest_permitted_version_even_if_no_permit_pins_it(site):
    name, data = unique("agent"), site.dataset()
    first, second, third = (site.agent(f"def main(ctx): return {n}", name=name) for n in (1, 2, 3))
    for version, result in ((first, 1), (second, 2)):
        site.grant(data, version)
        run = site.run("", data, name)
        assert (run.result, run.mrenclave) == (result, version.mrenclave)
    assert site.run("", data, f"{name}@{first.mrenclave[:10].upper()}").result == 1

    data = site.dataset()
    condition = f'context.measurement != "{third.mrenclave}"'
    site.set_policy(data, f"permit (principal, action, resource) when {{ {condition} }};")
    site.grant(data, first)
    assert site.run("", data, name).mrenclave == second.mrenclave


def test_bare_name_is_granted_only_by_its_uploader(site):
    agent, data = site.agent(profile=site.identity("author").name), site.dataset()
    with fails("INVALID_ARGUMENT", "name the version"):
        site.grant(data, agent.name)
    assert site.grant(data, agent).mrenclave == agent.mrenclave


def test_max_runs_is_exact_under_concurrency_and_counts_from_the_grant(site, command):
    data = site.granted(max_runs=2)

    def attempt(_):
        try:
            return site.run("return 1", data).result
        except StrongroomError as error:
            assert "up to number 2 are permitted, and this is number 3" in error.message  # noqa: PT017
            return 0

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(attempt, range(6))) == 2
    command("grant", data, "--agent", site.scripted().name, "--max-runs", 1, site=site)
    assert site.run("return 1", data).result == 1
    with fails("POLICY_REFUSED", "up to number 1 are permitted, and this is number 2"):
        site.run("return 1", data)


def test_max_result(site, command):
    data = site.dataset()
    command("grant", data, "--agent", site.scripted().name, "--max-result", "1KiB", site=site)
    assert len(site.run("return bytes(1024)", data).result) == 1024
    with fails("POLICY_REFUSED", "results may have up to 1024 bytes") as caught:
        site.run("return bytes(4321)", data)
    # The agent chose that size, so it could spell data.
    (decision, _) = site.log(caught.value.run_id)[-1]["decisions"]
    assert decision["request"]["context"]["result_bytes"] is None


def test_stored_result_is_held_to_todays_size_limit(site):
    data = site.granted()
    run = site.run("return bytes(100)", data)
    site.set_policy(data, "")
    site.grant(data, site.scripted(), max_result_bytes=99)
    with fails("POLICY_REFUSED", "99 bytes"):
        site.read(run.run_id, "result")


def test_slips_that_would_wipe_a_policy_are_refused_and_old_versions_can_be_had(site, command):
    data = site.granted()
    assert "empty" in site.cli("policy", "set", data, "-", code=2).text
    assert "--operator" in site.cli("policy", "set", "-", stdin=b"// none", code=2).text
    site.set_policy(data, "// none")
    first = command("policy", "show", data, "--version", 1, site=site).out
    site.cli("policy", "set", data, "-", stdin=first.encode())
    assert site.run("return 1", data).result == 1


def test_grant_expires(site):
    site.scripted()
    expiry = datetime.now(UTC) + timedelta(seconds=2)
    data = site.granted(expire_time=expiry)
    eventually(lambda: datetime.now(UTC) > expiry)
    with fails("POLICY_REFUSED", f"expired at {expiry:%Y-%m-%dT%H:%M:%S}Z, and it is now"):
        site.run("return 1", data)


def test_grant_covers_later_versions_unless_it_names_one(site):
    covering, fixed = site.granted(b"one"), site.granted(b"one", version=1)
    for name in (covering, fixed):
        site.dataset(b"two", name)
    read = "return ctx.open('data').read()"
    assert site.run(read, covering).result == "two"
    assert site.run(read, f"{fixed}@1").result == "one"
    with fails("POLICY_REFUSED", "version 1 is permitted, but this is version 2"):
        site.run(read, fixed)
    with fails("POLICY_REFUSED"):
        site.run(read, {"data": f"{fixed}@1", "also": fixed})


def test_diagnostics_go_only_to_the_owner_unless_told(site, command):
    caller = site.identity("caller").name
    data = site.granted(caller=caller)
    with fails(
        "AGENT_FAILED", r"^The agent raised an exception \(KeyError at [^:]*\)\.$"
    ) as caught:
        site.run("print('row'); raise KeyError('cell')", data, profile=caller)
    command("runs", "logs", caught.value.run_id, "--as", caller, site=site, code=3)
    command(
        "grant", data, "--agent", site.scripted().name, "--to", caller, "--diagnostics", site=site
    )
    logs = command("runs", "logs", caught.value.run_id, "--as", caller, "--json", site=site)["logs"]
    assert logs.startswith("row\nTraceback")
    assert logs.endswith("KeyError: 'cell'\n")


def test_revoke_removes_only_the_matching_grants(site, command):
    own = '// keep; "this"\n@note("a;b") forbid (principal, action, resource) when { "a;b" == "" };'
    data, caller = site.dataset(), site.identity("caller").name
    site.set_policy(data, own)
    mine, _ = (site.grant(data, site.scripted(), caller=it) for it in ("admin", caller))
    command("revoke", data, site=site, code=2)
    assert len(command("revoke", data, "--to", caller, "--json", site=site)["grants"]) == 1
    assert site.run("return 1", data).result == 1
    with fails("POLICY_REFUSED"):
        site.run("return 1", data, profile=caller)
    # A grant is still found after the policy has been saved by Notepad and set again.
    shown = site.cli("policy", "show", data).stdout.decode().replace("\n", "\r\n")
    site.cli("policy", "set", data, "-", stdin=shown.encode("utf-16"))
    command("revoke", data, "--grant", mine.id, site=site)
    assert command("policy", "show", data, "--json", site=site)["cedar"].strip() == own


def test_policy_sees_every_fact(site):
    data, agent = site.granted(), site.scripted()
    machine = site.record(site.run("", data).run_id).attestation.machine
    facts = f"""
        context.agent == Agent::"{agent.agent_id}" && context.measurement == "{agent.mrenclave}" &&
        context.signer == "{agent.mrsigner}" && context.product_id == 0 && context.svn == 0 &&
        !context.debug && context.simulated && context.tcb_status == "UpToDate" &&
        context.advisories.isEmpty() && context.tcb_evaluation_number >= 1 &&
        context.caller == principal && context.time > datetime("2025-01-01") && context.version == 1
    """
    policy = f'permit (principal, action, resource) when {{ {facts} && context.machine == "%s" }};'
    site.set_policy(data, policy % machine)
    assert site.run("return 1", data).result == 1
    site.set_policy(data, policy % (elsewhere := "e" * 32))
    with fails("POLICY_REFUSED", f"{elsewhere}.*{machine}"):
        site.run("return 1", data)


def test_error_in_a_forbid_is_a_denial(site):
    data, overflows = site.dataset(), "context.version + 9223372036854775807 < 0"
    site.set_policy(data, f"{ANYTHING}forbid (principal, action, resource) when {{ {overflows} }};")
    with fails("POLICY_REFUSED", "could not be evaluated"):
        site.run("return 1", data)


def when(condition):
    return f"permit (principal, action, resource) when {{ {condition} }};"


BAD_POLICIES = [
    (f"{ANYTHING}\n// note\n{when('context.debgu')}", "INVALID_ARGUMENT", "line 4.*debgu"),
    (f"{ANYTHING}permit (", "INVALID_ARGUMENT", "line 2"),
    ("permit (principal == ?principal, action, resource);", "INVALID_ARGUMENT", "template"),
    (when("(" * 5000 + "true" + ")" * 5000), "TOO_LARGE", "nesting"),
    (when("if true then true else " * 5000 + "true"), "TOO_LARGE", "operators"),
    (when("context.version" + " + 1" * 100 + " == 0"), "INVALID_ARGUMENT", "too long"),
    (when("true && " * 50_000 + "true"), "TOO_LARGE", "operators"),
    ("//" + "x" * (1 << 20), "TOO_LARGE", "policy"),
    (when("false && " * 140 + "true") * 200, "TOO_LARGE", "statements and operators"),
    (
        'permit (principal == Caller::"bob", action, resource);',
        "INVALID_ARGUMENT",
        "ids, not names",
    ),
]


def test_bad_policy_is_refused_and_the_old_one_stays(site):
    data = site.granted()
    before = policy_of(site, data)
    for cedar, code, said in BAD_POLICIES:
        with fails(code, said):
            site.set_policy(data, cedar)
        assert policy_of(site, data) == before
    assert site.run("return 1", data).result == 1


@pytest.mark.parametrize(
    "condition",
    [
        "!context.debug && " * 30 + "context.debug",
        "context.debug || " * 45 + "false",
        "if context.debug then true else " * 45 + "false",
        "(" * 22 + "context.debug" + ")" * 22,
    ],
    ids=range(4),
)
def test_long_statement_within_the_limits_is_decided_and_explained(site, condition):
    data = site.dataset()
    site.set_policy(data, when(condition))
    with fails("POLICY_REFUSED", "debug"):
        site.run("return 1", data)


def test_set_can_refuse_to_overwrite_a_change_it_has_not_seen(site, command):
    data = site.granted()
    site.grant(data, site.scripted())
    Path("empty").write_text("//")
    command("policy", "set", data, "empty", "--replaces", 1, site=site, code=1)
    assert (
        command("policy", "set", data, "empty", "--replaces", 2, "--json", site=site)["version"]
        == 3
    )


def test_check_explains_without_running(site, command):
    data = site.granted(max_runs=1, expire_time=datetime.now(UTC) + timedelta(1))
    check = ("policy", "check", data, "--agent", site.scripted().name)
    assert "permits it, by grant-" in command(*check, site=site).text
    assert "expired at" in command(*check, "--at", "2d", site=site, code=3).text
    assert (
        "but is OutOfDate" in command(*check, "--tcb-status", "OutOfDate", site=site, code=3).text
    )
    assert not site.json(*check, "--file", "-", stdin=b"//", code=3)["permitted"]
    nosy = site.identity("caller").name
    assert "belongs to" in command(*check, "--to", "admin", "--as", nosy, site=site, code=3).text
    assert site.run("return 1", data).result == 1


def test_forbid_after_a_lone_carriage_return_survives_showing_and_setting(site):
    data = site.dataset()
    site.set_policy(
        data, "permit (principal, action, resource); // but\rforbid (principal, action, resource);"
    )
    site.cli("policy", "set", data, "-", stdin=site.cli("policy", "show", data).stdout)
    with fails("POLICY_REFUSED"):
        site.run("return 1", data)

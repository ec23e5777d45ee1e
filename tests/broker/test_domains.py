"""A condition that tests for a value which its fact never has is refused, unless it is stored."""

import pytest

from strongroom_host.broker.core.records.governance import StoredPolicy
from tests.site import fails

ANYTHING = "permit (principal, action, resource);\n"
DIGEST = "ab" * 32


def forbid(condition, action="call"):
    scope = f'action == Action::"{action}"' if action else "action"
    return f"forbid (principal, {scope}, resource) when {{ {condition} }};\n"


@pytest.fixture(scope="module")
def data(site):
    return site.dataset()


MISTAKES = [
    (f'context.measurement == "{DIGEST.upper()}"', "lower case"),
    (f'"{DIGEST[:16]}" == context["measurement"]', "all 64"),
    (f'context.signer != "0x{DIGEST}"', "all 64"),
    (f'["{DIGEST}", "{DIGEST} "].contains(context.measurement)', "all 64"),
    (f'[context.measurement, context.signer].containsAny(["{DIGEST}a"])', "all 64"),
    ('context.measurement like "AB*"', "lower case"),
    ('context.measurement like "ab"', "all 64"),
    (f'context.machine == "{DIGEST}"', "all 32"),
    ('context.result_fits.contains("schema.json")', "all 64"),
    ('context.tcb_status == "Uptodate"', "UpToDate"),
    ('!(context.debug || context.tcb_status != "Outdated")', "OutOfDate"),
    ('context.tcb_status == (if context.debug then "UpToDate" else "stale")', "UpToDate"),
    ('context.tcb_status like "*date*"', "UpToDate"),
    ('context.advisories.contains("intel-sa-00615")', "INTEL-SA-00615"),
    ('context.advisories.containsAll(["INTEL-SA-615"])', "INTEL-SA-00615"),
    ('["CVE-2022-21233"].containsAny(context.advisories)', "INTEL-SA-00615"),
    ('context.detected.contains("cards")', "card, "),
    ('context.detected == ["Card"]', "@detect"),
    ('context.method == "post"', "POST"),
    ('context.path == "v1/files"', "starts with a slash"),
    ('context.path like "https://example.com/*"', "starts with a slash"),
    ('context.path like "/search?q=*"', "no query"),
    ('context.path like "*/my files/*"', "Percent-escape"),
    ('context.path like "/caf%c3%a9*"', "upper case"),
    ('context.finding == "OutOfDate"', "this statement's actions"),
    ("context.svn == 65536", "65535"),
    ("context.product_id > 65535", "65535"),
    ("0 > context.request_bytes", "0 or more"),
    ("context.version == -1", "0 or more"),
    ('context.method == "PUT" && context.method == "DELETE"', "either"),
    ('context.agent == Agent::"agent-smith"', "print the ids"),
    (f'principal == Caller::"id-{DIGEST[:20].upper()}"', "print the ids"),
    ('resource == Task::"any"', "alone"),
]


@pytest.mark.parametrize(("condition", "remedy"), MISTAKES, ids=range(len(MISTAKES)))
def test_condition_that_can_never_hold_is_refused_with_a_remedy(site, data, condition, remedy):
    with fails("INVALID_ARGUMENT", "In statement 2, .*never") as caught:
        site.set_policy(data, ANYTHING + forbid(condition))
    assert remedy in caught.value.hint


def test_conditions_that_can_hold_are_taken_with_no_warning(site, command, data):
    of_calls = [
        f'[context.measurement, context.machine].contains("{DIGEST[:32]}")',
        'context.measurement like "ab*" && context.signer like "*0*f"',
        'context.tcb_status like "*Out*Date*" || context.tcb_status == "SWHardeningNeeded"',
        'context.advisories.containsAny(["INTEL-SA-00615", "INTEL-DOC-00001"])',
        'context.detected.containsAny(["secret", "unscanned", "account"])',
        'context.method like "P*" && context.method != "" && context.tool == "Any Name"',
        'context.path == "/" || context.path like "*.csv" || context.path like "/caf%C3%A9/*"',
        'context.path like "*%C*" || context.path like "*/.*" || context.path like "/a/*/b/"',
        "context.svn >= 0 && context.svn <= 65535 && context.calls_in_run <= 0",
        "0 >= context.version && context.version == 0 && context.version == 0",
        'context.numbers.hasTag("n") && context.numbers.getTag("n") < -5',
        '{"like": "a", contains: {left: "b"}}.contains.left == "b"',
    ]
    cedar = '@detect("account") @pattern("ACC-[0-9]+") ' + "".join(map(forbid, of_calls))
    cedar += forbid('context.measurement == "" && context.agent == Agent::"agent-none"', "get")
    cedar += forbid('context.output_name == "report" || context.output_name like "*-raw"', "get")
    cedar += forbid('["debug", "INTEL-SA-00615"].contains(context.finding)', "accept")
    cedar += forbid('["bytes", "author", "diagnostics", "call"].contains(context.finding)', "")
    site.set_policy(data, cedar)
    assert command("policy", "show", data, "--json", site=site)["warnings"] == []


def test_name_that_no_output_can_have_is_refused(site, data):
    with fails("INVALID_ARGUMENT", "output_name never has the value 'Report'"):
        site.set_policy(data, forbid('context.output_name == "Report"', "get"))


def test_dataset_may_test_a_kind_that_the_operator_defines(site, command, data):
    cedar = forbid('context.detected.contains("staff")')
    with fails("INVALID_ARGUMENT", "never"):
        site.set_policy(data, cedar)
    rule = command("policy", "scan", "--block", "staff=EMP-[0-9]+", "--json", site=site)
    site.set_policy(data, cedar)
    command("revoke", "--grant", rule["id"], site=site)
    assert "'staff'" in command("policy", "show", data, "--json", site=site)["warnings"][0]


def test_stored_mistake_still_decides_and_is_pointed_out_but_stops_no_other_change(site, command):
    data, wrong = site.dataset(), forbid('context.tcb_status == "Uptodate"', "")
    site.set_policy(data, "// as an earlier release stored it")
    site.change(StoredPolicy, {"cedar": "// as an earlier release stored it"}, cedar=wrong)
    grant = site.grant(data, site.scripted())
    assert site.run("return 1", data).result == 1

    shown = site.cli("policy", "show", data)
    assert b"Warning" not in shown.stdout
    for words in ("statement 1", "'Uptodate'", "UpToDate", "strongroom policy set"):
        assert words in shown.stderr.decode()
    site.cli("policy", "set", data, "-", stdin=b"// laid out anew\n" + shown.stdout)
    (file := site.folder / "changed").write_text(wrong.replace("Uptodate", "uptodate"))
    for words in (("set", data, file), ("check", data, "--agent", grant.agent, "--file", file)):
        assert "'uptodate'" in command("policy", *words, site=site, code=2).text
    command("revoke", data, "--grant", grant.id, site=site)


def test_stored_condition_that_is_too_long_to_evaluate_refuses_until_it_is_replaced(site):
    data, old = site.dataset(), "// as an earlier release stored a long one"
    site.set_policy(data, old)
    long = forbid("1" + " + 1" * 70 + " == 0", "")
    site.change(StoredPolicy, {"cedar": old}, cedar=ANYTHING + long)
    with fails("POLICY_REFUSED", "a condition that is too long to evaluate"):
        site.run("return 1", data)
    assert "too long" in site.cli("policy", "show", data).stderr.decode()
    site.set_policy(data, ANYTHING)
    assert site.run("return 1", data).result == 1

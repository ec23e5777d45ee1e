"""What the pages on which someone agrees make of Cedar, of diffs and of errors."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from strongroom._images.examiner import Change, Difference
from strongroom._policy.reviews import Review
from strongroom_attestation.policy import grants, rules
from strongroom_attestation.policy.question import OPERATOR
from strongroom_attestation.policy.request import Action
from strongroom_host.gateway import scanning
from strongroom_host.image.diff import _text_diff
from strongroom_proto.errors import Code, StrongroomError
from strongroom_tower import listings, remedies, signing, terms, wording

NOW = datetime(2027, 1, 1, tzinfo=UTC)
SCOPE = 'principal, action == Action::"result", resource'


def granted(**more):
    draft = grants.Draft("id-app", "ds-1", "ab", [Action.RUN, Action.RESULT, Action.REVEAL], **more)
    return grants.add_grant("", "grant-1", draft, "a comment that lies")


def conditions(rule):
    return [*rule.shared, *(each for found in rule.statements for each in found.conditions)]


def test_download_of_one_output_names_it():
    draft = grants.Draft("id-app", "ds-1", "ab", [Action.GET], output_name="report")
    (rule,) = terms.of_policy(grants.add_grant("", "grant-1", draft, ""), str, "ds-1", NOW)
    assert ("the agent wrote it as its output 'report'", True) in conditions(rule)
    assert "which of the agent's outputs is downloaded" not in rule.unlimited


def test_every_term_of_a_grant_has_words_and_common_ones_are_said_once():
    cedar = granted(
        expires=datetime(2028, 1, 1, tzinfo=UTC),
        max_result_bytes=1024,
        budgets={"runs_in_day": 7, "calls_in_run": 3, "bytes_in_hour": 2048, "reveals_in_total": 9},
        destinations=("dest-1",),
        blocked=scanning.KINDS,
        blocked_in_results=scanning.KINDS[1:],
        need_approval=(Action.RUN, Action.CALL, Action.RESULT),
        approvers=("id-risk",),
        result_schema='{"type":"integer"}',
        failures=True,
    )
    (rule,) = terms.of_policy(cedar, str, "ds-1", NOW)
    said = [words for words, is_plain in conditions(rule) if is_plain]
    assert len(said) == len(conditions(rule))
    for words in (
        "it is before 2028-01-01 00:00:00 UTC",
        "there are at most 7 runs per day",
        "there are at most 3 calls per run",
        "there are at most 2 KiB of calls per hour",
        "there are at most 9 tokens revealed in all",
        "a person approves each result first",
        'the result fits this JSON Schema: {"type":"integer"}',
    ):
        assert said.count(words) == 1, words
    assert rule.unlimited == [f"{scanning.KINDS[0]} in results"]
    assert {*wording.KINDS} == {*scanning.KINDS}


def test_statement_that_hides_under_a_grants_id_is_shown_without_the_grants_limits():
    hidden = '@id("grant-1") permit (principal, action, resource) when {context.measurement=="ab"};'
    (rule,) = terms.of_policy(granted(budgets={"runs_in_day": 7}) + hidden, str, "ds-1", NOW)
    last = rule.statements[-1]
    assert (rule.shared, last.who, last.sensitive) == ([], "", True)
    assert "7 runs" not in str(last.conditions)


@pytest.mark.parametrize(
    "cedar",
    [
        f'permit ({SCOPE}) when {{ context.run_counts.hasTag("runs_in_day/a") }};',
        f"permit ({SCOPE}) when {{ {grants.RESULT_APPROVED} || true }};",
        f'@{rules.RESULT_SCHEMA}("false") permit ({SCOPE}) when {{ {grants.result_fits("{}")} }};',
    ],
)
def test_condition_that_only_resembles_a_grants_is_shown_as_cedar(cedar):
    (rule,) = terms.of_policy(cedar, str, "ds-1", NOW)
    assert [is_plain for _, is_plain in conditions(rule)] == [False]


def test_edited_statement_is_shown_as_added_and_as_taken_away():
    kept = rules.add_scan("", "rule-1", "card", "", redact=False)
    old, new = (kept + granted(budgets={"runs_in_day": most}) for most in (7, 700))
    (added,), (removed,) = (
        terms.only_in(*pair, str, "ds-1", NOW) for pair in ((new, old), (old, new))
    )
    assert added.shared == [("there are at most 700 runs per day", True)]
    assert removed.shared == [("there are at most 7 runs per day", True)]


def test_operators_first_policy_has_words_and_is_not_called_idle():
    found = terms.of_policy(grants.FIRST_OPERATOR_POLICY, str, OPERATOR, NOW)
    assert [(conditions(rule), rule.statements[0].notes) for rule in found] == [
        ([("it is not an outside call", True)], ["It is about every dataset."]),
        ([], ["It is about every secret."]),
    ]


def change(name, old, new):
    return Change(name, "old" if old else None, "new", _text_diff(name, old, new))


def test_lines_keep_their_numbers_and_none_passes_for_a_header():
    start = b"".join(b"%d\r\n" % number for number in range(1, 10))
    old, new = start + b"-- a/x.py\n", start + b"++ b/x.py\n@@ -1 +1 @@\n#\rimport os"
    (listing,) = listings.for_a_page([change("x.py", old, new)])
    assert listing.lines == [
        ("gap", 0, ""),
        *(("same", number, str(number)) for number in (7, 8, 9)),
        ("removed", 10, "-- a/x.py"),
        ("added", 10, "++ b/x.py"),
        ("added", 11, "@@ -1 +1 @@"),
        ("added", 12, "#"),
        ("added", 13, "import os"),
    ]


def test_file_too_long_to_compare_shows_its_own_lines_and_no_others():
    old, new = (b"%d\n" % number * 5001 for number in (1, 2))
    listing = listings.part_of(change("x.py", old, new), 5000)
    assert listing.lines[:2] == [("removed", 5001, "1"), ("added", 1, "2")]


def test_byte_that_becomes_the_letters_that_spell_it_is_a_change():
    (listing,) = listings.for_a_page([change("rules.txt", b"\xff\n", b"\\xff\n")])
    assert [line.kind for line in listing.lines] == ["removed", "added"]


def test_owner_is_cautioned_that_a_package_is_not_shown():
    packages = [Change("helper", "1.0 sha256:aa", "1.0 sha256:bb"), Change("gone", "2", None)]
    examiner = SimpleNamespace(examine=lambda *_: (Difference([], packages, [], []), []))
    (caution,) = signing.read(examiner, Review('{"base_only": false}')).cautions
    assert caution.endswith("not shown: 'helper'.")


def test_data_does_not_crowd_code_off_the_page():
    data = change("a.txt", b"", b"x\n" * listings.MOST_LINES)
    code, left_out = listings.for_a_page([data, change("z.py", b"", b"1\n")])
    assert (code.name, code.lines) == ("z.py", [("plain", 1, "1")])
    assert (left_out.length, left_out.lines) == (listings.MOST_LINES, [])


@pytest.mark.parametrize("code", Code)
def test_no_usual_hint_sends_anyone_to_a_terminal(code):
    hint = remedies.remedy(StrongroomError(code, "No."))
    assert [part for part in ("`", "--", "strongroom ") if part in hint] == []


def test_warning_loses_its_command_and_never_its_fact():
    fact = "In `a` --b, nothing matches."
    assert remedies.warning(f"{fact} Run `strongroom status`. Wait.") == f"{fact} Wait."

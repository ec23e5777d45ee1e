"""A grant's terms as Python values. No broker is needed."""

import inspect
import time
from datetime import UTC, date, datetime, timedelta, timezone

import pytest

from strongroom import GrantTerms
from strongroom._policy.grant_terms import draft, repeatable
from strongroom_cli.commands.policy.grant import grant
from tests.site import fails


def test_every_option_of_the_command_is_a_term():
    of_a_job = {"job_outputs", "ancestors", "downloads"}  # keywords of `grant_job` itself
    options = inspect.signature(grant).parameters.keys() - {"arguments", "agent", *of_a_job}
    assert options == GrantTerms.__annotations__.keys()


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"max_runs": [5, "2/day"]}, {"max_runs": "5,2/day"}),
        ({"max_result": 4096, "allow": ("a", "b")}, {"max_result": "4KiB", "allow": "a,b"}),
        ({"expires": date(2099, 1, 31)}, {"expires": "2099-01-31"}),
        (
            {"expires": datetime(2099, 1, 31, 2, tzinfo=timezone(timedelta(hours=2)))},
            {"expires": "2099-01-31"},
        ),
        ({"result_schema": {}}, {"result_schema": "{}"}),
    ],
    ids=str,
)
def test_values_mean_what_their_words_do(values, words):
    assert draft("d", "a", **values) == draft("d", "a", **words) != draft("d", "a")


def test_limit_of_zero_is_not_taken_for_no_limit():
    request = draft("d", "a", max_runs=0, max_result=0, max_calls=0, expires=timedelta(0))
    assert all(map(request.HasField, ("max_runs", "max_result_bytes", "expire_time")))
    assert request.budgets == {"calls_in_run": 0}
    assert request.expire_time.seconds <= time.time()


@pytest.mark.parametrize(
    ("terms", "said"),
    [
        ({"max_run": 1}, "no term 'max_run'"),
        ({"max_runs": -1}, "whole number"),
        ({"max_runs": True}, "whole number"),
        ({"max_runs": "1,000/day"}, "1,000 could be one number or two"),
        ({"max_calls": [5, "2,500/day"]}, "2,500 could be one number or two"),
        ({"max_runs": "5/week"}, "cannot be '5/week'"),
        ({"expires": datetime(2099, 1, 1)}, "no time zone"),  # noqa: DTZ001
        ({"expires": 7}, "a duration like 7d"),
        ({"outputs": "false"}, "wrong type"),
        ({"version": 1 << 40}, "out of range"),
        ({"mrenclave": "a" * 64}, "go with --release"),
    ],
    ids=str,
)
def test_bad_term_is_refused(terms, said):
    with fails("INVALID_ARGUMENT", said):
        draft("d", "a", **terms)


@pytest.mark.parametrize(
    ("expires", "hours"),
    [("7d", 24), (timedelta(days=1), 12), ("20990131", 0), (datetime(2099, 1, 1, tzinfo=UTC), 0)],
)
def test_only_a_duration_may_differ_between_attempts(expires, hours):
    slack = repeatable("d", "a", expires=expires).unless_granted.expiry_slack_seconds
    assert round(slack / 3600) == hours

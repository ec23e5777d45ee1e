"""The tests that lean on the store, again on PostgreSQL and S3. Here they share one cluster."""

import pytest

from tests.again import again
from tests.audit import test_questions
from tests.broker import test_datasets, test_identity, test_policy, test_runs
from tests.broker.test_runs import data  # noqa: F401
from tests.gateway import test_budgets
from tests.warm import test_sessions
from tests.warm.conftest import client  # noqa: F401
from tests.warm.test_sessions import opened  # noqa: F401

pytestmark = pytest.mark.slow

AGAIN = {
    test_questions: "counts_are",
    test_runs: "retried_key key_belongs key_is_free retry_gets watch_follows more_runs pages_",
    test_policy: "every_dataset bare_name_runs max_runs slips_ revoke_removes bad_policy set_can",
    test_datasets: "versions_are append_ bad_upload owner_revoked file_key_copied only_the_owner",
    test_identity: "of_many_who_race renewal_keeps name_that_is_invited",
    test_budgets: "budget_is_exact runs_per_period run_far_from",
    test_sessions: "each_call_counts losing_permission dataset_that_a_child one_call_at_a_time",
}
globals().update(again(AGAIN))

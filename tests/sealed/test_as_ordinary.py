"""Some of each feature's own tests, again on a sealed broker. `--sealed` runs them all so."""

import pytest

from tests.again import again
from tests.broker import test_datasets, test_runs
from tests.broker.test_runs import data  # noqa: F401
from tests.streaming import test_streams
from tests.streaming.test_streams import stream  # noqa: F401
from tests.warm import test_sessions
from tests.warm.conftest import client, do  # noqa: F401
from tests.warm.test_sessions import opened  # noqa: F401

AGAIN = {
    test_runs: "retried_key watch_follows",
    test_streams: "pieces_arrive_while disclosure_opens",
    test_datasets: "versions_are append_ bad_upload",
    test_sessions: "each_call_counts losing_permission dataset_that_a_child",
}
globals().update(again(AGAIN))


@pytest.fixture(scope="module")
def template(sealed_template):
    return sealed_template

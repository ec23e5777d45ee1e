"""The tower's approval again on a sealed broker, where it needs a fingerprint and a rebuild."""

import pytest

from tests.again import again
from tests.review.conftest import people  # noqa: F401
from tests.tower import test_inbox
from tests.tower.conftest import browser  # noqa: F401
from tests.tower.test_inbox import aml, ann  # noqa: F401

pytestmark = pytest.mark.slow
globals().update(again({test_inbox: "owner_reads_a_first"}))


@pytest.fixture(scope="module")
def template(sealed_template):
    return sealed_template

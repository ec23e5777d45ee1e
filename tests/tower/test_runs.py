"""A run's page holds the broker's record against the receipt."""

import pytest

from tests.site import unique
from tests.tower.conftest import tower
from tests.tower.test_gate import Visitor

pytestmark = pytest.mark.slow


def test_receipt_stays_valid_when_its_caller_is_renamed_but_not_for_another_caller(site):
    caller, other, data = site.identity("caller"), site.identity("caller"), site.dataset()
    site.grant(data, site.scripted(), caller=caller.name)
    run_id = site.run("", data, profile=caller.name).run_id
    renamed = {"identity": caller.id, "name": unique("renamed"), "roles": ["ROLE_CALLER"]}
    site.transact(lambda tx: tx.log("identity.changed", **renamed))  # as a company's rules do

    def page(*options):
        with tower(site, *options) as link:
            return Visitor(link).get(f"runs/{run_id}").text

    for said in page(), page("--as", caller.name):
        assert renamed["name"] in said
        assert "Verified on" in said
    site.falsify(run_id, caller_id=other.id)
    assert "above, on the caller" in page()

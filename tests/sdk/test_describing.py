"""A grant is described before it is made, as the tower's form does."""

from strongroom import _granting
from strongroom._grant_terms import draft
from strongroom._workspace import Workspace
from strongroom_proto.v1.policy_pb2 import GetPolicyRequest


def test_description_permits_nothing_and_is_true_of_the_grant_that_is_made(site):
    data, first = site.dataset(), site.agent(name="described")
    workspace = Workspace(site.home, [].append)
    request = draft(data, "described", max_runs=[5, "2/day"], expires="7d")
    with site.connect() as broker:
        shown = _granting.describe(broker, request, workspace).grant
        assert not broker.policies.GetPolicy(GetPolicyRequest(dataset=data)).policy.grants
        newer = site.agent("def main(ctx): return 2", name="described")
        made = _granting.make(broker, request, workspace).response.grant
    assert "at most 2 runs per day, 2 left" in shown.limits
    assert _granting.summary(made) == _granting.summary(shown)
    assert made.mrenclave == first.mrenclave != newer.mrenclave

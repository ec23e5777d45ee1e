"""Adding an agent, granting, listing and revoking through `Client`."""

import os
import pickle
import re
import subprocess
import sys
import traceback
from datetime import UTC, date, datetime
from pathlib import Path

import pytest

from strongroom import AsyncClient, Client, verify
from strongroom._policy import grants
from strongroom._policy.grant_terms import draft
from strongroom._workspace import Workspace
from strongroom_proto.v1.policy_pb2 import GetPolicyRequest
from tests import naming
from tests.review.conftest import do, known, people, shared  # noqa: F401
from tests.site import fails, pinned
from tests.site.helpers import on_a_loop
from tests.site.projects import project
from tests.spoils import World

API = Path(__file__).parents[2] / "docs/reference/clients.md"


@pytest.fixture
def client(site, tmp_path, monkeypatch):
    """Its home is not the default one, which must stay unused."""
    monkeypatch.setenv("STRONGROOM_HOME", str(unused := tmp_path / "unused"))
    with Client(home=site.home) as client:
        yield client
    assert not unused.exists()


def test_documented_job_runs_twice_inside_an_event_loop_and_prints_only_its_own(site, tmp_path):
    project(tmp_path / "large", "def main(ctx): return ctx.open('ledger').read()", name="large")
    (tmp_path / "ledger.csv").write_text("rows")
    site.cli("trust", "export", tmp_path / "trust.json")
    job = re.search("```python\n(.*?)```", API.read_text(), re.DOTALL)[1]
    notebook = f"import asyncio\nasync def cell(): exec({job!r} * 2, {{}})\nasyncio.run(cell())"
    env = {name: value for name, value in (os.environ | site.env).items() if "GRPC" not in name}
    done = subprocess.run(
        [sys.executable, "-c", notebook], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines()[::2] == ["rows succeeded"] * 2
    assert done.stdout.count("at most 10 runs in all, 9 left") == 2


def test_retried_steps_change_nothing_and_the_lists_show_them(site, client, tmp_path):
    data = site.dataset()
    folder = project(tmp_path / "p", "def main(ctx): return 1", files={".env": "A=1", "a.txt": ""})
    agent = client.add_agent(folder)
    assert "the image holds a.txt" in agent.notices[0]
    assert [client.add_agent(str(folder))] == client.list_agents(agent.name) == [agent]

    grant = client.grant(data, agent.name, max_runs=1, expires="7d")
    assert (grant.mrenclave, grant.existed, grant.inactive) == (agent.mrenclave, False, "")
    assert round((grant.expire_time - datetime.now(UTC)).total_seconds() / 3600) == 7 * 24
    run = client.run(agent.reference, inputs={"data": data})
    again = client.grant(data, agent.name, max_runs=1, expires="7d")
    assert (again.id, again.existed, again.inactive) == (grant.id, True, "Its runs are spent.")
    with fails("POLICY_REFUSED"):
        client.run(agent.reference, inputs={"data": data})
    assert client.list_grants(data) == [again]

    refused, succeeded = runs = client.list_runs(agent=agent.name, limit=None)
    assert (refused.state, refused.error) == ("refused", "POLICY_REFUSED")
    assert (succeeded.run_id, succeeded.inputs) == (run.run_id, {"data": f"{data}@1"})
    assert client.list_runs(agent=agent.name, state="succeeded") == [succeeded]
    assert client.list_runs(limit=1) == [refused]
    day, caller = succeeded.create_time.date(), succeeded.caller
    assert client.list_runs(dataset=data, caller=caller, since=day, until=date.max) == runs
    assert client.list_runs(dataset=site.dataset()) == client.list_runs(until="1d") == []
    (listed,) = (dataset for dataset in client.list_datasets() if dataset.name == data)
    assert (listed.version, listed.file_count, listed.size_bytes) == (1, 1, 4)
    assert pickle.loads(pickle.dumps(kept := [agent, grant, listed, *runs])) == kept

    assert [gone.id for gone in client.revoke(data, agent.name)] == [grant.id]
    assert client.revoke(data, agent.name) == client.list_grants(data) == []
    site.cli("dataset", "destroy", data, "--yes")
    assert listed.id in [dataset.id for dataset in client.list_datasets(destroyed=True)]
    assert listed.id not in [dataset.id for dataset in client.list_datasets()]


def test_bad_input_raises_a_known_error(client, tmp_path):
    with fails("INVALID_ARGUMENT", "not a run's state"):
        client.list_runs(state="done")
    with fails("INVALID_ARGUMENT", "at least 1"):
        client.list_runs(limit=0)
    with fails("INVALID_ARGUMENT", "`since` has no time zone"):
        client.list_runs(since=datetime.fromisoformat("2020-01-01"))
    with fails("INVALID_ARGUMENT", "must be earlier than"):
        client.list_runs(since=date.max)
    with fails("NOT_FOUND"):
        client.list_grants("no-such")
    with fails("INVALID_ARGUMENT", "`grant` must be text") as refusal:
        client.revoke("ledger", grant=None)
    assert "Hint: Of a record, give" in "".join(traceback.format_exception(refusal.value))
    with fails("INVALID_ARGUMENT", "`agent` must be text"):
        client.grant("ledger", object())
    with fails("INVALID_ARGUMENT", "Say which"):
        client.revoke()
    with fails("INVALID_ARGUMENT", "does not exist"):
        client.add_agent(tmp_path / "no-such")


def test_secret_does_not_leave_the_machine(client, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "strongroom._agents.agent_versions.add_agent", lambda *_: pytest.fail("It was sent.")
    )
    folder = project(tmp_path / "p", f"TOKEN = 'ghp_{'aB3dE5gH7jK9' * 3}'", files={"a.txt": ""})
    with fails("INVALID_ARGUMENT", "key or token in 'agent.py'") as refusal:
        client.add_agent(folder)
    assert "the image holds a.txt" in refusal.value.__notes__[0]


@pytest.mark.parametrize("replace", [False, True])
def test_quorum_gets_one_signed_proposal_however_often_it_is_asked(site, shared, replace):  # noqa: F811
    data, agent = shared(others=["bob"], granted=replace), pinned(site.scripted())
    terms = {"to": naming.identity(site, "app"), "max_runs": 1, "replace": replace}
    with Client("ann", home=site.home) as ann, Client("bob", home=site.home) as bob:
        with fails("INVALID_ARGUMENT", "name the version to permit"):
            ann.grant(data.name, site.scripted().name, **terms)
        first, again = (ann.grant(data.name, agent, **terms) for _ in range(2))
        assert (again.proposal, again.inactive) == (
            first.proposal,
            "It awaits the owners' signatures.",
        )
        assert first.id not in [grant.id for grant in ann.list_grants(data.name)]
        with fails("CONFLICT", f"{first.proposal} would make one"):
            ann.revoke(data.name, grant=first.id)
        # Another owner's proposal is never signed unseen.
        assert bob.grant(data.name, agent, **terms).proposal not in ("", first.proposal)

        assert data.sign("bob", first.proposal)["passed"]
        done = ann.grant(data.name, agent, **terms)
        assert (done.id, done.proposal, done.inactive) == (first.id, "", "")
        assert data.run().result == 1


def test_merged_or_outdated_proposal_is_not_taken_for_the_grant(site, shared, do):  # noqa: F811
    data, agent = shared(others=["bob"], granted=True), pinned(site.scripted())
    parts = [data.grant(flag, by="bob")["proposal"] for flag in ("--outputs", "--delegate")]
    do("ann", "proposals", "merge", *parts)
    caller = naming.identity(site, "app")
    with Client("ann", home=site.home) as ann:
        assert not ann.grant(data.name, agent, to=caller, outputs=True).existed
        first = ann.grant(data.name, agent, to=caller, max_runs=1, replace=True)
        do("ann", "policy", "scan", data.name, "--block", "card")
        again = ann.grant(data.name, agent, to=caller, max_runs=1, replace=True)
        assert again.proposal not in ("", first.proposal)


def test_revocation_that_needs_a_quorum_is_proposed_once(site, shared, do):  # noqa: F811
    data = shared(others=["bob"])
    rule = do("ann", "policy", "scan", data.name, "--block", "card")
    with Client("ann", home=site.home) as ann:
        (first,), (again,) = (ann.revoke(data.name, grant=rule["id"]) for _ in range(2))
        assert (again.proposal, again.inactive) == (first.proposal, "")
        assert data.sign("bob", first.proposal)["passed"]
        assert ann.revoke(data.name, grant=rule["id"]) == []


@on_a_loop
async def test_async_client_does_the_same(site):
    data, agent = site.dataset(), pinned(site.scripted())
    async with AsyncClient(home=site.home) as client:
        grant = await client.grant(data, agent, max_runs=3)
        assert await client.list_grants(data) == [grant]
        assert [gone.id for gone in await client.revoke(data, grant=grant.id)] == [grant.id]


def test_receipt_of_a_machine_that_now_falls_short_raises(site, tmp_path):
    receipt, world = site.run("", site.granted()).receipt, World(site.vendor())
    site.cli("trust", "export", trust := tmp_path / "trust.json")
    (collateral := tmp_path / "c.json").write_text(world.collateral.to_json())
    assert verify(receipt, trust, collateral=collateral).details["valid_now"]
    world.level("tcb_info", "Revoked")
    collateral.write_text(world.collateral.to_json())
    with fails("ATTESTATION_REFUSED", "the platform is Revoked"):
        verify(receipt, trust, collateral=collateral)


def test_description_permits_nothing_and_is_true_of_the_grant_that_is_made(site):
    data, first = site.dataset(), site.agent(name="described")
    workspace = Workspace(site.home, [].append)
    request = draft(data, "described", max_runs=[5, "2/day"], expires="7d")
    with site.connect() as broker:
        shown = grants.describe(broker, request, workspace).grant
        assert not broker.policies.GetPolicy(GetPolicyRequest(dataset=data)).policy.grants
        newer = site.agent("def main(ctx): return 2", name="described")
        made = grants.make(broker, request, workspace).response.grant
    assert "at most 2 runs per day, 2 left" in shown.limits
    assert grants.summary(made) == grants.summary(shown)
    assert made.mrenclave == first.mrenclave != newer.mrenclave

"""Asking owners for a job's grants, and what their approval changes."""

import re
from datetime import UTC, datetime, timedelta

import pytest

from strongroom_proto.v1 import policy_pb2 as pb
from strongroom_proto.v1.review_pb2 import RequestGrantRequest
from tests.review.jobs import refused
from tests.site import fails

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("people")]


def test_approval_names_the_grants_that_it_replaces_and_those_that_stay(job, site, do):
    def approved(*terms, **options):
        asked = do("dev", "grant", "request", *job.words(download=False), *terms)
        return job.approve("ann", asked["id"], "--replace", **options)

    job.grant("--max-runs", "2")
    site.grant(job.ledger, site.scripted(), "ann", caller="admin")
    run, download, _of_admin = (grant.id for grant in job.grants(job.ledger))
    wider = approved("--max-runs", "3")["proposals"][0]
    assert (wider["replaces"], wider["keeps"]) == ([run], [download])
    said, new = approved("--max-runs", "1", text=True), job.grants(job.ledger)[2].id
    assert f"{download}, {new}. To remove one: strongroom revoke {job.ledger} --grant ID" in said
    assert "replaces" not in said


def test_approval_names_a_grant_by_signer_but_not_one_for_another_version(job, site, do):
    by_signer = "--agent", site.scripted().name, "--signer", "ab" * 32, "--min-svn", "0"
    do("ann", "grant", job.ledger, *by_signer, "--to", job.app)
    site.grant(job.ledger, site.agent(), "ann", caller="app")
    wider, _other = job.grants(job.ledger)
    asked = do("dev", "grant", "request", job.ledger, *job.whose, "--max-runs", "1")
    assert job.approve("ann", asked["id"])["proposals"][0]["keeps"] == [wider.id]


def test_one_request_asks_each_owner_for_their_part_of_the_job(job, site, do):
    payees = site.dataset(profile="bob")
    made = do("cy", "dataset", "create", job.report, text=True)
    assert f"--output {job.report} --download {job.report}" in made
    asked = do("dev", "grant", "request", payees, *job.words(), "--expires", "7d")
    assert [part["dataset"] for part in asked["requests"]] == [payees, job.ledger, job.report]
    (review,) = do("ann", "requests", "show", asked["id"])["reviews"]
    said = do("ann", "requests", "show", asked["id"], text=True)
    assert review["actions"] == ["derive", "failure", "get", "result", "run"]
    assert re.search(
        f"job's inputs +{payees}, {job.ledger}\n.*\njob's downloads +{job.report}", said
    )
    assert re.search("permits +download in the clear\nlimits +only what was made from.*until", said)
    assert "download the agent's output 'out', decrypted, but not this dataset itself" in said
    assert "download the data" not in said
    assert (" --identity app@FINGERPRINT\n" in said) == bool(site.stewards)

    inputs = {"data": job.ledger, "payees": payees}
    for owner, dataset in ("ann", job.ledger), ("bob", payees), ("cy", job.report):
        with refused(dataset, ""):
            job.run(inputs)
        said = job.approve(owner, asked["id"], text=True)
        assert f"In force on {dataset}: the grants that were asked for in {asked['id']}." in said
    job.run(inputs)
    assert job.get() == b"rows"
    with refused(job.ledger, "the download"):
        job.get(job.ledger)
    with refused(job.report, "to run"):
        site.run("", job.report, profile="app")


def test_request_whose_download_would_lift_a_limit_needs_replace(job, site, do):
    do("ann", "dataset", "create", job.report)
    soon = datetime.now(UTC) + timedelta(days=1)
    earlier = site.grant(
        job.report, site.scripted(), "ann", caller="app", get="outputs", expire_time=soon
    )
    request = do("dev", "grant", "request", *job.words())["id"]
    assert f"lift limits of {earlier.id}" in job.approve("ann", request, code=2)["message"]
    job.approve("ann", request, "--replace")
    assert [grant.expire_time for grant in job.grants(job.report)] == [None, None]


def test_broker_checks_a_requested_job_itself(job, site):
    terms = pb.CreateGrantRequest(agent=job.agent, caller="app")
    with fails("INVALID_ARGUMENT", "not an output"), site.connect("dev") as broker:
        broker.review.RequestGrant(
            RequestGrantRequest(datasets=[job.ledger], downloads=[job.ledger], terms=terms)
        )

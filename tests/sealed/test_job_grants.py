"""Grants for a whole job, on a sealed broker."""

import shutil

import pytest

from tests.again import again
from tests.review import test_job_downloads, test_job_grants, test_job_requests
from tests.review.conftest import do, job, known, people, shared  # noqa: F401

pytestmark = pytest.mark.usefixtures("people")

globals().update(
    again(
        {
            test_job_grants: "one_command dataset_with_a_quorum",
            test_job_requests: "one_request",
            test_job_downloads: "receipt_of_a_download",
        }
    )
)


@pytest.fixture(scope="module")
def template(sealed_template):
    return sealed_template


def test_job_needs_the_callers_fingerprint_and_rebuilds_the_image(site, job, monkeypatch):  # noqa: F811
    monkeypatch.setattr(site, "fills_in_names", False)
    shutil.rmtree(site.home / "rebuilt", ignore_errors=True)
    assert "needs a fingerprint" in job.grant("--to", "app", code=2)["message"]
    assert job.grants(job.ledger) == []
    job.grant()
    assert (site.home / "rebuilt" / site.scripted().mrenclave).exists()

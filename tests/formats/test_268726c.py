"""What a job's grant and request stored at 268726c. See README.md before changing this."""

import shutil
from pathlib import Path

import pytest

from tests.formats.brokers import serving
from tests.formats.sums import digest_of, unpack
from tests.site import Site

FILES = Path(__file__).parent / "268726c"


def test_files_are_as_they_were_first_written():
    assert digest_of(FILES) == "21d8245eaeec5e018f9aae56ee9c3b6b2e2807bab81b7d395f9c94868068c540"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return unpack(FILES / "jobs.tar.xz", tmp_path_factory.mktemp("files"))


@pytest.fixture(scope="module")
def old(files, template, tmp_path_factory):
    shutil.copytree(files / "home", (site := Site(tmp_path_factory.mktemp("268726c"))).home)
    with serving(site, template, files / "home"):
        yield site


def test_receipt_of_a_download_by_output_name_is_linked_to_its_run(command, files):
    given = "--trust", files / "trust.json", "--linked", files / "run.json"
    found = command("verify", files / "download.json", *given, "--json")
    assert "link" in [step["check"] for step in found["proved"]]


def test_download_is_still_tied_to_the_name_that_each_version_was_written_as(old, command):
    command("dataset", "get", "report@2", "total", "--as", "app", site=old)
    assert Path("total").read_text() == "total"
    refusal = command("dataset", "get", "report@1", "rows", "--as", "app", site=old, code=3)
    assert "'out' is permitted, but this was written as 'detail'" in refusal.text


def test_open_request_still_shows_its_job_and_can_be_approved(old, command):
    shown = command("requests", "show", site=old).out
    assert "job's inputs     payees\njob's outputs    summary\njob's downloads  summary" in shown
    reviews = command("requests", "show", "--json", site=old)["reviews"]
    digests = [review["digest"] for review in reviews]
    approved = command("requests", "approve", *digests, "--json", site=old)["proposals"]
    assert [(each["dataset"], each["passed"]) for each in approved] == [
        ("payees", True),
        ("summary", True),
    ]

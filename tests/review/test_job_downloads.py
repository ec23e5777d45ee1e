"""What a job's grant lets its caller download, and for how long."""

import re
from pathlib import Path

import pytest

from strongroom import Client
from strongroom_attestation.receipt.documents import Trust
from strongroom_attestation.receipt.lineage import link
from strongroom_attestation.receipt.logged import read_receipt
from strongroom_proto.errors import StrongroomError
from tests import naming
from tests.review.jobs import BOTH, COPY, Job, refused
from tests.site import unique

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("people")]


@pytest.mark.parametrize("how", ["granted", "requested"])
def test_caller_cannot_download_another_output_by_sending_it_to_that_dataset(job, site, do, how):
    do("ann", "dataset", "create", closed := unique("closed"))
    do("ann", "dataset", "create", job.report)
    words = *job.words(), "--output", f"detail={closed}"
    if how == "granted":
        do("ann", "grant", *words)
    else:
        job.approve("ann", do("dev", "grant", "request", *words)["id"])
    site.run(BOTH, job.ledger, profile="app", outputs={"detail": job.report, "out": closed})
    with refused(job.report, "the download.* 'out' is permitted, but this was written as 'detail'"):
        job.get()
    with refused(closed, "the download"):
        job.get(closed)
    site.run(BOTH, job.ledger, profile="app", outputs={"detail": closed, "out": job.report})
    assert job.get() == b"total"
    check = "policy", "check", "--action", "get", *job.whose
    do("ann", *check, job.report)
    do("ann", *check, f"{job.report}@1", code=3, text=True)


@pytest.mark.parametrize("closed_by", ["input", "ancestor"])
def test_caller_cannot_download_another_output_through_their_own_dataset(job, site, do, closed_by):
    eve = site.identity("owner", "caller").name
    eves = "--agent", job.agent, "--to", naming.identity(site, eve)
    own, source, words = unique("own"), job.ledger, job.words()[:5]
    if closed_by == "ancestor":
        do(eve, "dataset", "create", source := unique("model"))
        site.grant(job.ledger, site.scripted(), "ann", caller="admin", outputs=True)
        site.grant(source, site.scripted(), eve, caller="admin", write=True)
        job.run(target=source, profile="admin")
        do(eve, "grant", source, "--outputs", *eves)
        do(eve, "grant", source, "--get", "outputs", *eves)
        words = source, "--ancestor", *words
    do("ann", "grant", *words, *eves)
    do(eve, "dataset", "create", own)
    do(eve, "grant", own, "--write", *eves)
    do(eve, "grant", own, "--get", "outputs", *eves)
    site.run(BOTH, source, profile=eve, outputs={"detail": own, "out": job.report})
    with refused(job.ledger, "the download.* written as 'detail'"):
        job.get(own, by=eve)
    assert job.get(by=eve) == b"total"


def test_output_is_named_after_its_dataset_even_if_that_is_given_by_id(job, site, do):
    report_id = do("ann", "dataset", "create", job.report)["id"]
    do("ann", "grant", job.ledger, "--output", report_id, "--download", report_id, *job.whose)
    job.run()
    with refused(job.report, "the download"):
        job.get()
    code = COPY.replace('"out"', repr(job.report))
    site.run(code, job.ledger, profile="app", outputs={job.report: report_id})
    assert job.get() == b"rows"


def test_further_download_is_added_and_a_plain_grant_covers_every_output(job, site, do):
    job.grant()
    do("ann", "dataset", "create", more := unique("more"))
    both = "--output", f"detail={more}", "--download", more
    made = [grant for grant in job.grant(*both)["grants"] if not grant["existed"]]
    assert [grant["dataset"] for grant in made] == [job.ledger, more, more]
    site.run(BOTH, job.ledger, profile="app", outputs={"detail": more, "out": job.report})
    assert (job.get(), job.get(more)) == (b"total", b"raw rows")

    site.run(BOTH, job.ledger, profile="app", outputs={"out": more, "detail": job.report})
    plain = "grant", job.report, "--get", "outputs", *job.whose
    assert "its output 'out'" in do("ann", *plain, code=2)["message"]
    said = do("ann", *plain, "--replace", text=True)
    assert "may download every output" in said
    assert "which of the agent's outputs is downloaded" in said
    assert job.get() == b"raw rows"

    do("ann", "grant", job.ledger, *plain[2:], "--derived", "--replace")
    job.grant(*both, "--replace")  # two downloads both stand in place of that one
    assert len(job.grants(job.ledger)) == 3
    with refused(job.report, "the download"):
        job.get()


def test_receipt_of_a_download_names_the_output_and_verifies(job, site, do, command):
    job.grant()
    Path("run.json").write_bytes(job.run().receipt)
    got = do("app", "dataset", "get", job.report, "report.bin")
    with Client("app", home=site.home) as client:
        Path("read.json").write_bytes(receipt := client.receipt(got["receipt_id"]))
    assert rb"\"output_name\":\"out\"" in receipt
    do("app", "trust", "export", "trust.json")
    proved = command(
        "verify", "read.json", "--trust", "trust.json", "--linked", "run.json", "--json"
    )
    assert "link" in [step["check"] for step in proved["proved"]]

    key = Trust.read(Path("trust.json").read_bytes()).log_key
    read, run = (read_receipt(Path(name).read_bytes(), key) for name in ("read.json", "run.json"))
    read.entries[0]["decisions"][0]["request"]["context"]["output_name"] = "detail"
    with pytest.raises(StrongroomError, match="decided for another output"):
        link(read, run)  # as if the broker had logged that


def test_replace_removes_the_downloads_that_the_job_no_longer_has(job, site, do):
    job.grant()
    job.run()
    downloads = [job.grants(name)[1].id for name in (job.ledger, job.report)]
    kept = site.grant(job.report, site.scripted(), "ann", caller="admin", get="outputs").id
    said = do("ann", "grant", *job.words(download=False), "--replace", text=True)
    assert re.findall(r"removed (grant-\w+), a grant to download", said) == downloads
    with refused(job.report, "the download"):
        job.get()
    assert (len(job.grants(job.ledger)), job.grants(job.report)[-1].id) == (1, kept)
    job.run()


def test_replace_withdraws_a_download_that_was_only_proposed(site, do, shared):
    dataset = shared()
    job = Job(site, do, dataset.name)
    job.grant()
    do("ann", "grant", *job.words(download=False), "--replace")
    (proposal,) = do("bob", "proposals", "list", "--dataset", job.ledger)["proposals"]
    assert dataset.sign("bob", proposal["id"])["passed"]
    assert ["run the agent" in grant.permits for grant in job.grants(job.ledger)] == [True]


def test_download_that_outlasts_the_runs_says_so_and_how_to_end_it(job, do):
    do("ann", "grant", job.ledger, *job.whose, "--expires", "1d")
    said = job.grant(text=True)
    (remedy,) = re.findall("is permitted with no expiry.* repeat this with (.*)\\.", said)
    assert "To end both" not in job.grant(*remedy.split(), text=True)
    ends = {grant.expire_time for grant in job.grants(job.ledger) + job.grants(job.report)}
    assert len(ends) == 1
    assert None not in ends
    job.run()


def test_without_download_nothing_can_be_downloaded(job, do):
    do("ann", "grant", *job.words(download=False))
    job.run()
    with refused(job.report, "the download"):
        job.get()
    assert len(job.grants(job.ledger) + job.grants(job.report)) == 2


def test_version_limits_the_input_and_the_download(job, site):
    job.grant("--version", "1")
    site.dataset(b"newer", job.ledger, "ann")
    with refused(job.ledger, "to run"):
        job.run()
    job.run(f"{job.ledger}@1")
    assert job.get() == b"rows"
    assert all("only version 1" in grant.limits for grant in job.grants(job.ledger))

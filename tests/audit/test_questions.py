"""What auditors and owners ask of the log: lists, bundles, reports and what-ifs."""

import csv
import json
import shutil
import subprocess
import zipfile
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from strongroom import Client
from strongroom._audit import broker_log
from strongroom_cli.rows import to_csv
from strongroom_proto.v1 import log_pb2
from tests.shared import program
from tests.site import fails
from tests.spoils import REPORT, World

HOSTILE = '</td><script>document.title = "ran"</script><img src=x> & "quoted"'


def kinds(do, *options):
    return [it["kind"] for it in do("log", "list", *options, "--json")["entries"]][::-1]


def test_list_filters_and_shows_an_owner_only_their_own(do, site, story):
    owner, caller = site.identity("owner").name, site.identity("caller").name
    data, agent = site.dataset(profile=owner), site.agent("def main(ctx): return 1")
    with fails("POLICY_REFUSED"):
        site.run("", data, agent, caller)
    refusal = ["run.created", "run.refused"]
    assert (
        kinds(do, "--dataset", data)
        == kinds(do, "--as", owner)
        == ["dataset.created", "dataset.added", *refusal]
    )
    assert kinds(do, "--agent", agent.name) == ["agent.added", *refusal]
    assert kinds(do, "--caller", caller)[-2:] == refusal
    assert kinds(do, "--dataset", story.data, "--outcome", "succeeded") == ["run.succeeded"]
    assert kinds(do, "--dataset", data, "--from", "1h", "--outcome", "refused") == refusal[1:]
    assert kinds(do, "--to", "2020-01-01") == kinds(do, "--to", "1h ago") == []
    do("log", "list", "--dataset", story.data, "--as", owner, code=3)
    do("log", "export", "log", "--as", owner, code=3)
    assert not Path("log").exists()


def test_counts_are_of_the_entries_that_each_may_list(site):
    owner = site.identity("owner").name
    site.dataset(profile=owner), site.run("", site.granted())
    now = datetime.now(UTC)
    period = {"start_time": now - timedelta(days=31), "end_time": now + timedelta(hours=1)}
    for profile in (None, owner):
        with site.connect(profile) as broker:
            counts = broker.log.CountLogEntries(log_pb2.CountLogEntriesRequest(**period)).counts
            listed = Counter((it["time"][:13], it["kind"]) for it in broker_log.entries(broker))
        assert {(it.hour.ToJsonString()[:13], it.kind): it.entries for it in counts} == listed
        assert any(kind == "run.succeeded" for _, kind in listed) == (not profile)
    with fails("INVALID_ARGUMENT", "32 days"), site.connect() as broker:
        broker.log.CountLogEntries(log_pb2.CountLogEntriesRequest(end_time=now))


def test_period_begins_and_ends_within_a_second(site):
    site.dataset()
    with site.connect() as broker:
        entry = [*broker_log.entries(broker)][-1]
        start = datetime.fromisoformat(entry["time"])
        period = {"start_time": start, "end_time": start + timedelta(microseconds=1)}
        listed = broker.log.ListLogEntries(log_pb2.ListLogEntriesRequest(**period)).entries
        assert {json.loads(text)["time"] for text in listed} == {entry["time"]}
        counts = broker.log.CountLogEntries(log_pb2.CountLogEntriesRequest(**period)).counts
        assert sum(count.entries for count in counts) == len(listed)


def test_csv_keeps_text_as_text(do, site):
    site.dataset(name="1e5")
    do("log", "list", "--dataset", "1e5", "--csv", "log.csv")
    assert [*csv.DictReader(Path("log.csv").read_text().splitlines())][-1]["about"] == "'1e5"
    texts = ["=1+1", "+1", "-1", "@a", "\t=1", "007", "true", "mar-1"]
    rows = to_csv(({"a": it} for it in [*texts, "plain"]), ["a"]).decode("utf-8-sig").split("\r\n")
    assert rows[1:-1] == [*(f"'{it}" for it in texts), "plain"]


def test_proposed_policy_is_tried_on_past_decisions(do, site):
    with fails("POLICY_REFUSED") as refused:
        site.run("", data := site.dataset())
    site.grant(data, site.scripted())
    run_id = site.run("", data).run_id

    def flips(cedar):
        Path("p.cedar").write_text(cedar)
        found = do("policy", "check", data, "--against-log", "--file", "p.cedar", "--json")
        assert found["decisions"] == 3
        return [(it["receipt"], it["action"], it["would_be"]) for it in found["flips"]]

    assert flips("// Nothing.") == [(run_id, "run", "refused"), (run_id, "result", "refused")]
    assert flips("permit (principal, action, resource) when { context.result_bytes < 9 };") == [
        (refused.value.run_id, "run", "permitted"),
        (run_id, "result", "depends on its size"),
    ]
    assert "0 would or could" in do("policy", "check", "--against-log").out


@pytest.fixture(scope="module")
def bundle(site, story):
    site.cli("audit", "export", path := site.folder / "bundle.zip", "--from", "2020-01-01")
    return path


def without(bundle, dropped):
    """Only the directory at the end of the file is written again."""
    shutil.copy(bundle, "less.zip")
    with zipfile.ZipFile("less.zip", "a") as archive:
        archive.filelist.remove(next(it for it in archive.filelist if dropped in it.filename))
        archive.comment = b""
    return "less.zip"


def test_bundle_verifies_and_names_what_is_missing(verify, bundle, site, story):
    found = verify(bundle, "--json")
    assert found["receipts"] >= found["images"] >= 1
    assert found["simulated"]
    verify(bundle, "--require-hardware", code=3)
    assert f"no receipt for {story.id}" in verify(without(bundle, story.id), code=3).text
    assert site.scripted().mrenclave in verify(without(bundle, site.scripted().image), code=3).text


def test_bundle_must_hold_the_checkpoints_that_were_kept(verify, do, bundle, site):
    site.dataset()
    do("log", "checkpoint", "later")
    assert "rolled back" in verify(bundle, "--checkpoint", "later", code=3).text
    assert do("audit", "export", "old.zip", "--to", "2020-01-01", "--json")["receipts"] == 0
    assert verify("old.zip", "--checkpoint", "later", "--json")["to"] == "2020-01-02T00:00:00Z"


def in_a_browser(page):
    options = "--headless", "--no-sandbox", "--disable-gpu", "--no-proxy-server", "--dump-dom"
    offline = "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"
    argv = [
        program("chromium"),
        *options,
        *offline,
        f"--user-data-dir={page.parent}/profile",
        page.as_uri(),
    ]
    return subprocess.run(argv, capture_output=True, text=True, check=True, timeout=120).stdout


@pytest.fixture
def reports(do, site, story, tmp_path):
    world = World(site.vendor())
    world.certify((1,) * 16)
    site.run("", data := site.granted())
    do("grant", data, "--release", "--mrenclave", REPORT.mrenclave.hex())
    do("policy", "accept", data, "--tcb", "OutOfDate", "--reason", HOSTILE, "--expires", "1d")
    with Client(home=site.home) as client:
        release = client.release(data, quote=lambda it: world.quote(report_data=it))
        Path("r").write_bytes(client.receipt(release.id))
    trust = "--trust", story.trust
    do("audit", "report", "r", *trust, "--out", "one.html")
    for out in ("all.html", "all.csv"):
        do("audit", "report", "--dataset", data, "--from", "1d", *trust, "--out", out)
    return tmp_path


def test_reports_give_the_verdict_and_keep_text_as_text(reports):
    one, every = (Path(it).read_text() for it in ("one.html", "all.html"))
    assert "This receipt is valid" in one
    assert "All 2 receipts are valid: 1 succeeded, 1 released" in every
    for page in (one, every):
        assert page.index("SIMULATED") < page.index("valid")
        assert "&lt;script&gt;" in page
        assert not any(it in page for it in ("<script", "<img", "<link", "http:", "https:"))
    assert [it["outcome"] for it in csv.DictReader(Path("all.csv").read_text().splitlines())] == [
        "succeeded",
        "released",
    ]


@pytest.mark.slow
def test_browser_shows_a_reason_as_its_owner_wrote_it(reports):
    shown = in_a_browser(reports / "all.html")
    assert "<title>Use of" in shown
    assert (
        f"<td>{HOSTILE.replace('&', '&amp;').replace('<', '&lt;').replace('>', '&gt;')}</td>"
        in shown
    )


def test_report_says_which_receipts_are_not_valid(do, site, story):
    run_id = site.run("", data := site.granted()).run_id
    site.sql("DELETE FROM cited WHERE content LIKE ?", f"%on {data}.%")
    do("audit", "report", "--dataset", data, "--trust", story.trust, "--out", "p.html", code=3)
    assert "1 of 1 receipts are NOT valid" in Path("p.html").read_text()
    assert run_id in Path("p.html").read_text()


@pytest.mark.parametrize("name", ["report.html", "./receipts/run-0.json", "images/00"])
def test_bundle_with_a_file_added_is_refused(verify, bundle, name):
    with zipfile.ZipFile(shutil.copy(bundle, "more.zip"), "a") as archive:
        archive.writestr(name, "All is well.")
    assert name in verify("more.zip", code=3).text


@pytest.mark.parametrize(
    ("member", "old", "new", "said"),
    [
        ("bundle.json", b'"from": "2020', b'"from": "2999', "period"),
        ("log.jsonl", b'"time":"', b'"time":"junk', "Entry 0 was edited"),
        ("log.jsonl", b'"mrenclave":', b'"other":', "was edited"),
    ],
)
def test_bundle_with_a_file_edited_is_refused(verify, bundle, member, old, new, said):
    with zipfile.ZipFile(bundle) as whole, zipfile.ZipFile(without(bundle, member), "a") as edited:
        edited.writestr(member, whole.read(member).replace(old, new))
    assert said in verify("less.zip", code=3).text


@pytest.mark.parametrize(
    ("options", "code", "reason"),
    [
        (["--timeout", "4s"], 1, "DEADLINE_EXCEEDED"),
        (["--expect", "0" * 64], 3, "MEASUREMENT_MISMATCH"),
        (["--as", "no-caller"], 3, "ROLE_REFUSED"),
    ],
)
def test_run_that_ends_early_still_saves_its_receipt(
    do, verify, site, story, options, code, reason
):
    if "--as" in options:
        site.identity("owner", name=options[1])
    task = "--task", '{"code": "import time; time.sleep(30)"}'
    do(
        "run",
        site.scripted().name,
        "--input",
        story.data,
        *task,
        *options,
        "--receipt",
        "r",
        code=code,
    )
    assert verify("r", "--json")["reason"] == reason


def test_refusals_say_who_asked_for_what_and_a_failure_is_none(do, site):
    caller = site.identity("caller").name
    with fails("AGENT_FAILED") as failed:
        site.run("1 / 0", data := site.granted(caller=caller), profile=caller)
    assert kinds(do, "--dataset", data, "--outcome", "refused") == []
    do("runs", "logs", failed.value.run_id, "--as", caller, code=3)
    assert (site.log()[-1]["run"], site.log()[-1]["part"]) == (failed.value.run_id, "diagnostics")
    do("identity", "revoke", caller)
    do("runs", "list", "--as", caller, code=3)
    assert kinds(do, "--caller", caller, "--outcome", "refused") == ["call.refused"] * 2

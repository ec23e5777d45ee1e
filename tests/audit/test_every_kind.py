"""Every listing, report and page, over a log that has every kind of entry."""

import csv
import json
from pathlib import Path

import pytest

from strongroom_attestation.log.fold import ends_a_receipt
from strongroom_host.broker.core.paging import page_token
from strongroom_host.broker.operations.audit import OUTCOMES
from strongroom_tower.pages import PAGES
from tests.audit.logged_kinds import kinds_in, kinds_in_the_broker
from tests.site import pinned
from tests.tower.conftest import tower
from tests.tower.test_gate import Visitor

pytestmark = pytest.mark.slow

TRUST = "--trust", "trust.json"


@pytest.fixture
def site(every_kind):
    return every_kind


@pytest.fixture
def do(site, command):
    def run(*arguments, who="auditor", **options):
        return command(*arguments, *["--as", who] * bool(who), site=site, **options)

    run("trust", "export", "trust.json")
    return run


def listed(do, *options, **who):
    return do("log", "list", "--limit", 9999, *options, "--json", **who)["entries"][::-1]


def receipts(site):
    return [entry["receipt"] for entry in site.log() if ends_a_receipt(entry["kind"])]


def datasets(do):
    return [dataset["name"] for dataset in do("dataset", "list", "--json")["datasets"]]


def test_log_has_every_kind_that_the_source_logs(site):
    assert {entry["kind"] for entry in site.log()} == kinds_in_the_broker()


def test_new_kind_is_found_however_it_is_spelt():
    source = """
def close(call, outcome):
    call.log(f"thing.{outcome}")
def other(call):
    kind = "thing.won" if call else "thing.lost"
    call.log(kind), call.log("thing.made"), close(call, "shut")
"""
    elsewhere = 'things.close(call, "ended"), files.close(call, unrelated)'
    found = kinds_in([("things", source), ("other", elsewhere)])
    assert found == {f"thing.{verb}" for verb in ("shut", "ended", "won", "lost", "made")}
    with pytest.raises(AssertionError, match="Spell out"):
        kinds_in([("other", "def other(call): call.log(call.kind)")])


def test_log_is_listed_and_shown_whole(site, do):
    entries = site.log()
    assert listed(do) == entries
    lines = do("log", "list", "--limit", 9999).out.splitlines()[:0:-1]
    assert [line.split()[2] for line in lines] == [entry["kind"] for entry in entries]
    do("log", "list", "--csv", "log.csv")
    assert len([*csv.DictReader(Path("log.csv").read_text().splitlines())]) == len(entries)
    for kind, entry in {entry["kind"]: entry for entry in entries}.items():
        assert kind in do("log", "show", entry["index"]).out
    assert "anns" in do("log", "list", who="ann").out


def test_each_filter_lists(site, do):
    entries = site.log()
    for outcome in OUTCOMES:
        wanted = [entry for entry in entries if entry["kind"].endswith(f".{outcome}")]
        assert listed(do, "--outcome", outcome) == wanted != []
    filters = [("--dataset", name) for name in datasets(do)]
    filters += [
        ("--caller", each["name"]) for each in entries if each["kind"] == "identity.created"
    ]
    filters += [("--run", receipt) for receipt in receipts(site)]
    filters += {("--session", entry["session"]) for entry in entries if "session" in entry}
    for options in filters:
        assert do("log", "list", *options).out.startswith("INDEX"), options


def test_agents_and_identitys_lists_have_what_was_done_to_them(site, do):
    entries = [entry for entry in site.log() if entry.get("name") != "unused"]
    agent = site.scripted()
    about = ("agent.", "session.", "pool.")
    for reference in (agent.name, pinned(agent)):
        found = [
            each for each in listed(do, "--agent", reference) if each["kind"].startswith(about)
        ]
        assert found == [entry for entry in entries if entry["kind"].startswith(about)]
    clerks = [entry["kind"] for entry in listed(do, "--caller", "clerk")]
    assert clerks[:4] == [
        f"identity.{it}" for it in ("created", "changed", "revoked", "readmitted")
    ]
    assert "certificate.superseded" in [entry["kind"] for entry in listed(do, "--caller", "app")]


def test_log_replays_and_feeds_a_siem(site, do):
    entries = site.log()
    events = [json.loads(line) for line in do("log", "events").out.splitlines()]
    assert [event["api"]["operation"] for event in events] == [each["kind"] for each in entries]
    assert do("log", "verify", "--json")["size"] == len(entries)
    assert do("log", "watch", "mirror", *TRUST, "--once", "--json")["size"] == len(entries)
    do("audit", "export", "all.zip")
    assert do("verify", "all.zip", *TRUST, "--json", who="")["receipts"] == len(receipts(site))


def test_each_receipt_verifies_and_has_a_report(site, do):
    for receipt in receipts(site):
        do("runs", "receipt", receipt, "r.json")
        assert receipt in do("verify", "r.json", *TRUST, who="").out
        do("audit", "report", "r.json", *TRUST, "--out", "r.html")
        assert receipt in Path("r.html").read_text()


def test_each_dataset_has_a_report_and_its_past_decisions(do):
    Path("none.cedar").write_text("// Nothing.")
    for name in datasets(do):
        ended = [each for each in listed(do, "--dataset", name) if ends_a_receipt(each["kind"])]
        for out in (f"{name}.html", f"{name}.csv"):
            said = do("audit", "report", "--dataset", name, *TRUST, "--out", out, "--json")
            assert (said["valid"], said["unfinished"]) == (len(ended), [])
            assert all(entry["receipt"] in Path(out).read_text() for entry in ended)
        asked = "policy", "check", name, "--against-log", "--file", "none.cedar"
        assert "past decisions" in do(*asked).out
    assert "0 would or could" in do("policy", "check", "--against-log").out
    access = Path("flagged.html").read_text().partition("Who had access")[2].partition("<h2>")[0]
    assert "a download, in the clear" in access


def test_every_other_listing_prints(site, do):
    groups = "agent base collateral dataset destination identity keys policy pool proposals"
    for group in f"{groups} requests runs secret sessions".split():
        assert do(group, "list", who="admin").text
    for group, option in (("requests", "--all"), ("sessions", "--all"), ("dataset", "--destroyed")):
        assert len(do(group, "list", option, who="admin").out.splitlines()) > 1
    for run in do("runs", "list", "--json")["runs"]:
        assert run["run_id"] in do("runs", "show", run["run_id"]).out
    for name in datasets(do):
        assert name in do("dataset", "show", name).out + do("dataset", "lineage", name).out


@pytest.mark.parametrize("who", ["admin", "auditor", "ann"])
def test_every_page_of_the_tower_is_drawn(site, do, who):
    agent, entries = site.scripted(), site.log()
    runs = [run["run_id"] for run in do("runs", "list", "--json", who=who)["runs"]]
    paths = [path for path in PAGES if "{" not in path and path not in ("approvals", "stop")]
    paths += [f"agents/{agent.name}", f"agents/{agent.name}/{agent.mrenclave}"]
    paths += [f"datasets/{name}" for name in (["anns", "joint"] if who == "ann" else datasets(do))]
    paths += [f"runs/{run_id}" for run_id in runs]
    paths += [f"receipts/{receipt}" for receipt in (receipts(site) if who == "auditor" else ())]
    paths += [f"log?page={page_token(index)}" for index in range(10, len(entries), 10)]
    with tower(site, "--as", who) as link:
        visitor = Visitor(link)
        for path in paths:
            page = visitor.get(path)
            assert (page.status, "NOT valid" in page.text) == (200, False), path

"""A sealed broker's receipts carry its quote and its stewards' cosignatures, for `verify`."""

import csv
import json
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from strongroom import Client, StrongroomError
from strongroom_attestation.receipt.documents import Trust
from strongroom_attestation.receipt.verify import verify_receipt
from tests.audit.test_receipts import receipt_of, spoilings
from tests.site import Site, fails, pinned
from tests.tower.conftest import tower
from tests.tower.test_gate import Visitor

NAMES = ["bank-a", "bank-b"]


@pytest.fixture(scope="module")
def site(sealed_template, tmp_path_factory):
    site = Site.copy_of(sealed_template, tmp_path_factory.mktemp("site"), "process")
    try:
        yield site.start()
    finally:
        site.stop()


@pytest.fixture(scope="module")
def story(site):
    """One run, the trust files of a steward and of the broker, and what the stewards publish."""
    run = site.run("return 42", data := site.granted())
    files = {name: site.folder / f"{name}.json" for name in ("receipt", "trust", "exported")}
    files["receipt"].write_bytes(run.receipt)
    site.stewards[0].cli("trust", files["trust"])
    site.cli("trust", "export", files["exported"])
    published = [steward.json("status") for steward in site.stewards]
    keys, measurement = [each["key"] for each in published], published[0]["approved"]
    return SimpleNamespace(**files, id=run.run_id, data=data, keys=keys, measurement=measurement)


@pytest.fixture
def do(site, command):
    return lambda *arguments, **options: command(*arguments, site=site, **options)


@pytest.fixture
def verify(command, story):
    """With no broker: the command's home is an empty folder."""

    def run(file, *options, code=0, trust=story.trust):
        return command("verify", file, "--trust", trust, *options, code=code)

    return run


def stripped(receipt):
    """As an ordinary broker would have written it."""
    kept = json.loads(receipt) | {"format": 1}
    del kept["sealed"], kept["withheld"]
    return json.dumps(kept)


def test_verify_names_the_release_and_the_stewards(verify, story):
    found = verify(story.receipt, "--require-sealed", "--json")
    broker = found["broker"]
    assert (found["sealed"], found["simulated"]) == (True, True)
    assert (broker["measurement"], broker["stewards"]) == (story.measurement, story.keys)
    assert (broker["threshold"], broker["cosigned_by"]) == (2, NAMES)
    for moved in ("the times", "history"):
        assert moved in " ".join(found["stewards_word"])
        assert moved not in " ".join(found["brokers_word"])

    text = verify(story.receipt, "--require-sealed").out
    assert text.startswith("SIMULATED")
    for said in (story.measurement, *story.keys, "in a SIMULATED enclave", "stewards publish"):
        assert said in text
    refused = verify(story.receipt, "--require-sealed", "--require-hardware", code=3)
    assert "Hardware was required" in refused.text


def test_receipt_without_its_section_is_only_the_brokers_word(verify, story):
    Path("r").write_text(stripped(story.receipt.read_text()))
    assert "That section was removed" in verify("r", code=3).text
    found = verify("r", "--json", trust=story.exported)
    assert (found["sealed"], found["stewards_word"]) == (False, [])
    assert found["brokers_word"][0].startswith("the times")
    refused = verify("r", "--require-sealed", trust=story.exported, code=3)
    assert "sealed broker was required" in refused.text
    assert verify(story.receipt, "--require-sealed", "--json", trust=story.exported)["sealed"]


def test_earlier_receipt_is_linked_to_what_was_cosigned_and_cannot_be_edited(do, site, story):
    do("log", "checkpoint", "kept")
    site.run("", story.data)
    do("runs", "receipt", story.id, "r", "--checkpoint", "kept")
    receipt, trust = json.loads(Path("r").read_text()), Trust.read(story.exported.read_bytes())
    found = verify_receipt(Path("r").read_bytes(), trust)
    assert found.sealed.checkpoint.size > found.logged.checkpoint.size

    section = receipt["sealed"]
    edits = [*spoilings(section)]
    for name in ("settings", "claims", "collateral"):  # and inside those that are JSON
        edits += [
            section | {name: json.dumps(each)} for each in spoilings(json.loads(section[name]))
        ]
    edited = [receipt | {"sealed": each} for each in [*edits, None]]
    edited += [receipt | {"format": 1}, receipt | {"format": 2}, receipt | {"withheld": [""]}]
    edited += [{key: receipt[key] for key in receipt if key != lost} for lost in receipt]
    assert len(edited) > 200
    for each in edited:
        with pytest.raises(StrongroomError) as caught:
            verify_receipt(json.dumps(each).encode(), trust)
        assert caught.value.code.exit_code == 3


def test_refusal_withholds_its_policy_and_is_sealed_too(verify, site):
    caller = site.identity("caller").name
    with fails("POLICY_REFUSED") as refused, Client(caller, home=site.home) as client:
        client.run(pinned(site.scripted()), inputs={"data": site.dataset()})
    Path("r").write_bytes(receipt_of(site, refused.value.run_id, caller))
    found = verify("r", "--require-sealed", "--json")
    assert (found["outcome"], bool(found["withheld"])) == ("refused", True)


def test_log_says_which_release_served(verify, do, site, story):
    unlocked = [entry for entry in site.log() if entry["kind"] == "broker.unlocked"][-1]
    settings = verify(story.receipt, "--json")["broker"]["settings"]
    assert (unlocked["measurement"], unlocked["settings"]) == (story.measurement, settings)
    assert story.measurement[:16] in do("log", "list", "--limit", 999).out
    do("log", "export", "log")
    assert f"{story.measurement} was serving" in verify(story.receipt, "--log", "log").out


def test_bundle_is_sealed_only_if_each_receipt_is(verify, do, site, story):
    site.run("", story.data)
    do("audit", "export", "all.zip")
    found = verify("all.zip", "--require-sealed", "--json")
    assert (found["sealed"], found["releases"]) == (True, [story.measurement])
    assert [each["stewards"] for each in found["brokers"]] == [story.keys]
    assert "the stewards' word" in verify("all.zip").out

    with zipfile.ZipFile("all.zip") as whole, zipfile.ZipFile("mixed.zip", "w") as mixed:
        first, _, *_ = (name for name in whole.namelist() if name.startswith("receipts/"))
        for name in whole.namelist():
            mixed.writestr(name, stripped(whole.read(name)) if name == first else whole.read(name))
    assert not verify("mixed.zip", "--json", trust=story.exported)["sealed"]
    refused = verify("mixed.zip", "--require-sealed", trust=story.exported, code=3)
    assert "has a receipt with no quote" in refused.text


def test_reports_and_the_tower_show_the_stewards(do, site, story):
    for what in ([story.receipt], ["--dataset", story.data]):
        do("audit", "report", *what, "--trust", story.trust, "--out", "r.html")
        stewards, _, brokers = Path("r.html").read_text().partition("Taken on the broker")
        assert all(said in stewards for said in (story.measurement, *story.keys, "the times"))
        assert "the times" not in brokers
    do("audit", "report", story.receipt, "--trust", story.trust, "--out", "r.csv")
    (row,) = csv.DictReader(Path("r.csv").read_text().splitlines())
    assert row["sealed"] == row["simulated"] != ""
    with tower(site, "--trust", story.trust) as link:
        page = Visitor(link).get(f"runs/{story.id}").text
    for said in ("Verified on this machine", story.measurement, *story.keys, "stewards' word"):
        assert said in page

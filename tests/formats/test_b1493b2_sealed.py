"""What a sealed broker and its stewards wrote at b1493b2. See README.md before changing this."""

import base64
import json
import shutil
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from strongroom._broker.profiles import Profiles
from tests.formats.sums import unpack
from tests.sealed import operator
from tests.site import BEST_JAIL, Site, fails, free_port

LEDGER = "id,value\n1,120\n"
STEWARDS = ["bank-a", "bank-b"]
TRUST_FINGERPRINT = "a2db65ff6803a5785070e6d6f9c8d4166e2064107f4a655efd843a6841cafcec"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    archive = Path(__file__).parent / "b1493b2/sealed.tar.xz"
    return unpack(archive, tmp_path_factory.mktemp("files"))


@pytest.fixture(scope="module")
def settings(files):
    return tomllib.loads((files / "home/broker/broker.toml").read_text())["sealed"]


@pytest.fixture
def verify(command, files):
    def run(receipt, *options):
        trust = "--trust", files / "trust.json", "--require-sealed"
        return command("verify", receipt, *trust, *options, "--json")

    return run


@pytest.fixture
def steward(command, files, tmp_path):
    """Runs a command of `bank-a`, on a copy of its folder."""
    shutil.copytree(files / "home/stewards/bank-a", tmp_path, dirs_exist_ok=True)
    return lambda *arguments: command("steward", *arguments, "--json")


def test_receipt_verifies_with_its_release_and_its_stewards(verify, files, settings):
    found = verify(files / "receipt.json", "--disclosure", files / "disclosure.json")
    assert (found["outcome"], found["sealed"]) == ("succeeded", True)
    assert {"task", "result"} <= {step["check"] for step in found["proved"]}
    broker = found["broker"]
    assert (broker["measurement"], broker["cosigned_by"]) == (settings["release"], STEWARDS)
    assert (broker["stewards"], broker["threshold"]) == (settings["stewards"], 2)
    disclosed = json.loads((files / "disclosure.json").read_bytes())["values"]["result"]
    assert json.loads(base64.b64decode(disclosed)) == LEDGER


def test_refusal_verifies_without_the_policies_that_it_withholds(verify, files):
    found = verify(files / "refusal.json")
    assert (found["outcome"], found["sealed"], len(found["withheld"])) == ("refused", True, 2)


def test_steward_has_its_key_its_release_and_the_same_trust_file(steward, files, settings):
    status = steward("status")
    assert (status["key"], status["approved"]) == (settings["stewards"][0], settings["release"])
    assert status["log_size"] == len((files / "log.jsonl").read_text().splitlines()) - 1
    assert "bank-b" in " ".join(status["release"])
    assert steward("trust", "trust.json")["fingerprint"] == TRUST_FINGERPRINT
    assert json.loads(Path("trust.json").read_text()) == json.loads(
        (files / "trust.json").read_text()
    )


def test_trust_file_keeps_its_fingerprint(verify, files):
    assert verify(files / "receipt.json")["trust_fingerprint"] == TRUST_FINGERPRINT


def test_evidence_of_a_fork_still_shows_which_history_was_dropped(steward, command, files):
    (refused,) = map(Path, steward("status")["forks"])
    evidence = json.loads(refused.with_suffix(".json").read_bytes())
    assert evidence["refused"]["note"] == refused.read_text()
    Path("cosigned").write_text(evidence["cosigned"]["note"])
    against = "log", "verify", files / "log.jsonl", "--trust", files / "trust.json", "--checkpoint"
    command(*against, refused)
    assert command(*against, "cosigned", "--json", code=3)["error"]["code"] == "LOG_REWRITTEN"
    assert steward("accept", refused, "--yes")["log_size"] == int(refused.read_text().split()[1])


@pytest.fixture(scope="module")
def old(files, tmp_path_factory):
    """The old state, under a release of today's code that the old stewards have approved."""
    shutil.copytree(files / "home", (site := Site(tmp_path_factory.mktemp("sealed"))).home)
    site.address = f"127.0.0.1:{free_port()}"
    site.configure(listen=site.address)
    site.take_profiles(SimpleNamespace(home=files / "home"))
    site.release = site.json("upgrade", "--jail", BEST_JAIL)["measurement"]
    try:
        operator.point_stewards(site.launch().stewards, site.address)
        operator.wait_for_state(site.stewards, "which is not approved")
        for steward in site.stewards:
            steward.cli("approve", site.release, "--no-rebuild", "--yes")
        yield site.wait_until_ready()
    finally:
        site.stop()


@pytest.mark.slow
def test_old_shares_unlock_the_old_state_and_the_log_goes_on(old, command, verify, files):
    run_id = json.loads((files / "receipt.json").read_bytes())["id"]
    assert command("runs", "result", run_id, "--json", site=old)["result"] == LEDGER
    old.grant("ledger", old.scripted())
    run = old.run("return ctx.open('data').read()", "ledger")
    assert run.result == LEDGER
    Path("receipt").write_bytes(run.receipt)
    assert verify("receipt")["broker"]["measurement"] == old.release

    command("log", "export", "log", site=old)
    *entries, _checkpoint = (files / "log.jsonl").read_text().splitlines()
    assert Path("log").read_text().splitlines()[: len(entries)] == entries


@pytest.mark.slow
def test_first_profile_is_completed_only_by_the_release_that_it_names(old, files, tmp_path):
    first = json.loads((files / "first-profile.json").read_bytes()) | {"address": old.address}
    (profile := tmp_path / "profiles/admin.json").parent.mkdir()
    profile.write_text(json.dumps(first))
    with fails("MEASUREMENT_MISMATCH"):
        Profiles(tmp_path).load("admin")
    profile.write_text(json.dumps(first | {"measurement": old.release}))
    assert Profiles(tmp_path).load("admin") == Profiles(old.home).load("admin")

"""What the first release wrote. See README.md before changing anything here."""

import gzip
import json
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from strongroom import Client
from strongroom_host.broker.core.records.catalog import Dataset, Name
from tests.bases import lend_to_broker
from tests.broker.test_datasets import COMMIT, blob_of, file, sealed_for, upload
from tests.formats.sums import digest_of
from tests.outside import script, serving
from tests.site import BEST_JAIL, COMMAND, Site, eventually, fails, free_port, pinned

FILES = Path(__file__).parent / "1"
TRUST = "--trust", FILES / "trust.json"
RUN = json.loads((FILES / "receipt.json").read_bytes())["id"]
LEDGER = "id,value\n1,120\n2,900\n"


def test_files_are_as_they_were_first_written():
    assert digest_of(FILES) == "da6f43ca1c39931d8bc34515800f1e2ee6ef540cb858aa23f2716322e9a41d57"


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--disclosure", "disclosure.json"], "is the 11 bytes disclosed"),
        (["--disclosure", "transcript.json"], "is of these 1 calls"),
        (["--disclosure", "output.json", "--output", "output.txt"], "is exactly what was given"),
        (["--log", "log.jsonl", "--checkpoint", "checkpoint.txt"], "signed by 1 of 1 owners"),
    ],
)
def test_receipt_verifies(command, options, said):
    given = [it if it.startswith("--") else FILES / it for it in options]
    found = command("verify", FILES / "receipt.json", *TRUST, *given, "--json")
    assert (found["id"], found["outcome"], found["simulated"]) == (RUN, "succeeded", True)
    assert (found["caller"], found["approved_by"]) == ("analyst", ["admin"])
    assert said in json.dumps(found)


def test_receipt_of_a_refusal_verifies(command):
    found = command("verify", FILES / "refusal.json", *TRUST, "--json")
    assert (found["outcome"], found["reason"]) == ("refused", "POLICY_REFUSED")


def test_export_of_the_log_verifies(command):
    kept = "--checkpoint", FILES / "checkpoint.txt"
    found = command("log", "verify", FILES / "log.jsonl", *TRUST, *kept, "--json")
    assert found["size"] == 64


def test_profile_opens(command, tmp_path):
    shutil.copytree(FILES / "home/profiles", tmp_path / "profiles")
    command("identity", "export", "--out", "pem")
    stored = json.loads((FILES / "home/profiles/admin.json").read_bytes())
    assert Path("pem/cert.pem").read_text() == stored["certificate"]
    assert Path("pem/key.pem").read_text() == stored["key"]


def test_backup_restores(command, tmp_path):
    Path("backup.tar").write_bytes(gzip.decompress((FILES / "backup.tar.gz").read_bytes()))
    command("restore", "backup.tar", *TRUST)
    assert command("identity", "recover", "analyst", "--json")["name"] == "analyst"
    sealed = "broker/datasets/" + "?" * 64
    restored = {it.read_bytes() for it in tmp_path.glob(sealed)}
    assert restored == {it.read_bytes() for it in (FILES / "home").glob(sealed)} != set()


@pytest.fixture(scope="module")
def old(request, tmp_path_factory):
    """The old broker, as its operator would bring it up on this machine today."""
    site = Site(tmp_path_factory.mktemp("format-1"))
    shutil.copytree(FILES / "home", site.home)
    site.address = f"127.0.0.1:{free_port()}"
    site.configure(listen=site.address)
    site.take_profiles(SimpleNamespace(home=FILES / "home"))
    lend_to_broker(site, request.getfixturevalue("template"))
    tokens = [site.json("identity", "recover", it)["token"] for it in ("admin", "analyst")]
    with (site.folder / "serve.log").open("wb") as log:  # `start` would need a live profile
        argv = [*COMMAND, "serve", "--jail", BEST_JAIL]
        site.process = subprocess.Popen(argv, env=site.env, stdout=log, stderr=log)
    try:
        eventually(lambda: "Listening" in site.output or site.process.poll() is not None, 60)
        for token in tokens:
            site.cli("login", token)
        eventually(site.workers, 60)
        yield site
    finally:
        site.stop()


@pytest.fixture
def do(old, command):
    return lambda *arguments, **options: command(*arguments, site=old, **options)


def test_identities_are_all_there(do):
    found = {it["name"]: it["revoked"] for it in do("identity", "list", "--json")["identities"]}
    assert found == {
        "embedded-worker": False,
        "admin": False,
        "analyst": False,
        "bob": False,
        "gone": True,
    }
    assert do("dataset", "show", "ledger", "--json")["owners"] == ["admin", "bob"]


def test_names_that_it_gave_are_remembered(old, do):
    old.invite("caller", name="gone")
    checking = "policy", "check", "ledger", "--release-to", "0" * 64, "--to"
    assert "once belonged" in do(*checking, "gone", code=2).text
    do(*checking, "analyst", code=3)
    do("identity", "revoke", "gone")
    kinds = {name.kind for name in old.records(Name)}
    assert kinds == {"identity", "dataset", "secret", "destination"}


def test_old_run_gives_all_that_it_left(do):
    analyst = "--as", "analyst"
    assert do("runs", "result", RUN, *analyst, "--json")["result"] == {"large": 2}
    assert "counted" in do("runs", "logs", RUN, *analyst).text
    do("runs", "receipt", RUN, "receipt", "--disclosure", "disclosure", *analyst)
    assert do("verify", "receipt", *TRUST, "--disclosure", "disclosure", "--json")["id"] == RUN
    do("transcript", "open", RUN, *TRUST, "--out", "transcript")
    do("dataset", "get", "flagged", "output", "--disclosure", "ties")
    assert Path("output").read_text() == "2 3"
    for now, then in (
        ("disclosure", "disclosure"),
        ("transcript", "transcript"),
        ("ties", "output"),
    ):
        assert json.loads(Path(now).read_bytes()) == json.loads(
            (FILES / f"{then}.json").read_bytes()
        )


def test_policy_is_told_the_name_that_a_stored_output_was_written_under(old, do):
    got = do("dataset", "get", "flagged", "named", "--json")
    with Client(home=old.home) as client:
        (entry,) = json.loads(client.receipt(got["receipt_id"]))["entries"]
    decisions = json.loads(entry["entry"])["decisions"]
    written_as = json.loads((FILES / "output.json").read_bytes())["output"]
    assert {each["request"]["context"]["output_name"] for each in decisions} == {written_as}


def test_stored_output_cannot_be_uploaded_to_shed_its_ancestors(old):
    with fails("WRONG_KEY"):
        upload(old, "flagged", *file(blob_of(old, "flagged").read_bytes()), COMMIT)
    assert upload(old, "flagged", *file(sealed_for(old, "flagged")), COMMIT).latest.number == 2
    assert [each.name for each in old.records(Dataset) if each.key_nonce] == ["flagged"]


def test_new_agent_reads_the_old_datasets_and_the_log_goes_on(old, do):
    inputs = {"first": "ledger@1", "latest": "ledger", "notes": "notes"}
    code = "return [ctx.open(it).read() for it in ('first', 'latest', *ctx.files('notes'))]"
    with fails("POLICY_REFUSED"):
        old.run(code, inputs)
    for name in ("ledger", "notes"):
        old.grant(name, old.scripted())
    assert old.run(code, inputs).result == [LEDGER, f"{LEDGER}3,700\n", "second\n", "first\n"]
    do("log", "verify", *TRUST, "--checkpoint", FILES / "checkpoint.txt")
    do("log", "export", "log")
    *entries, _checkpoint = (FILES / "log.jsonl").read_text().splitlines()
    assert Path("log").read_text().splitlines()[: len(entries)] == entries


def test_old_grant_still_permits_and_still_limits(do):
    asked = "policy", "check", "ledger", "--agent", "large", "--to", "analyst"
    asked += "--action", "result", "--json"
    assert do(*asked, "--approved", "--result-size", "1024")["permitted"]
    for beyond in (["--approved", "--result-size", "1025"], ["--result-size", "1024"]):
        assert not do(*asked, *beyond, code=3)["permitted"]


def test_old_secret_reaches_a_new_destination(old, do):
    with serving() as server:
        do("destination", "add", "new", f"{server.url}/echo", "--header", "X-Key: {secret:api-key}")
        do("grant", data := old.dataset(), "--agent", pinned(old.scripted()), "--allow", "new")
        old.run(script(f"call('{server.url}/echo')"), data)
    assert [it.headers["x-key"] for it in server.seen] == ["a-throwaway-secret"]

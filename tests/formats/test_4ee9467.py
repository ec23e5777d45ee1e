"""What the release 4ee9467 wrote. See README.md before changing anything here."""

import base64
import gzip
import json
import shutil
import zipfile
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from strongroom import Client
from strongroom_attestation.log.fold import Count
from strongroom_host.broker.store.columns import metadata
from tests.formats.brokers import load_cluster, serving
from tests.formats.sums import digest_of
from tests.lifecycle.tools import failing
from tests.site import Site, fails, pinned
from tests.store.tampering import writer_of

FILES = Path(__file__).parent / "4ee9467"
TRUST = "--trust", FILES / "trust.json"
KEPT = "--checkpoint", FILES / "checkpoint.txt"
ANALYST = "--as", "analyst"
BASE = "b00cd4e65e1f3adfd0a0d059408b4246d8cbc4dbda98423cdc93b6b93742a5e1"
OUTSIDE_ENCLAVE = "6d" * 32
OUTCOMES = {
    "session-1": "succeeded",
    "session-2": "succeeded",
    "parent": "succeeded",
    "child": "succeeded",
    "secret-release": "released",
    "dataset-release": "released",
    "refused-release": "refused",
}
IDS = {name: json.loads((FILES / f"{name}.json").read_bytes())["id"] for name in OUTCOMES}


def test_files_are_as_they_were_first_written():
    assert digest_of(FILES) == "0fcb6074598de504fdcfca712473ae1759d37dd6b4bd22b8ba383491fc25805d"


@pytest.mark.parametrize("name", OUTCOMES)
def test_receipt_verifies(command, name):
    found = command("verify", FILES / f"{name}.json", *TRUST, "--json")
    assert (found["id"], found["outcome"]) == (IDS[name], OUTCOMES[name])
    assert (found["caller"], found["not_reopened"]) == ("analyst", [])


def test_sessions_second_call_verifies_with_its_result_and_the_owners_signatures(command):
    disclosure = FILES / "session-2-disclosure.json"
    result = base64.b64decode(json.loads(disclosure.read_bytes())["values"]["result"])
    assert json.loads(result) == ["first", "second"]
    given = FILES / "session-2.json", *TRUST, "--disclosure", disclosure, "--json"
    proved = {step["check"]: step["found"] for step in command("verify", *given)["proved"]}
    assert f"{len(result)} bytes disclosed" in proved["result"]
    assert "signed by 2 of 2 owners" in proved["owners"]


def test_parent_and_child_are_linked(command):
    parent, child = FILES / "parent.json", FILES / "child.json"
    found = command("verify", child, *TRUST, "--linked", parent, "--json")
    assert found["called_by"] == [IDS["parent"]]
    assert "link" in [step["check"] for step in found["proved"]]
    assert command("verify", parent, *TRUST, "--json")["called"] == [IDS["child"]]


def test_bundle_verifies_with_its_images(command):
    found = command("verify", FILES / "bundle.zip", *TRUST, *KEPT, "--json")
    assert (found["receipts"], found["images"], found["log_entries"]) == (9, 2, 87)
    assert (found["checkpoints_matched"], found["unfinished"]) == (1, [])


def test_exported_base_is_imported(command):
    assert command("base", "import", FILES / "base.zip", "--json")["digest"] == BASE


def test_sealed_backup_restores(command, tmp_path):
    command("restore", FILES / "backup.age", "--identity", FILES / "recovery.key", *TRUST)
    for kind in ("datasets", "images"):
        blobs = f"{kind}/" + "?" * 64
        restored = {path.read_bytes() for path in (tmp_path / "broker").glob(blobs)}
        later = {path.read_bytes() for path in (FILES / "sqlite").glob(blobs)}
        assert later <= restored, kind
        assert len(restored - later) == (kind == "datasets")  # one was destroyed since


def load_sqlite(site, _request):
    shutil.copytree(FILES / "sqlite", folder := site.home / "broker")
    packed = folder / "broker.db.gz"
    (folder / "broker.db").write_bytes(gzip.decompress(packed.read_bytes()))
    packed.unlink()


def load_postgresql(site, request):
    (site.home / "broker").mkdir(parents=True)
    for name in ("sqlite/broker.toml", "postgresql/master-keys.json"):
        shutil.copy(FILES / name, site.home / "broker")
    dump = gzip.decompress((FILES / "postgresql/dump.sql.gz").read_bytes())
    load_cluster(site, request, dump, FILES / "postgresql/bucket")


@pytest.fixture(
    scope="module",
    params=[load_sqlite, pytest.param(load_postgresql, marks=pytest.mark.slow)],
    ids=["sqlite", "postgresql"],
)
def old(request, tmp_path_factory):
    """The old broker, started by today's code, with the profiles that its users had."""
    site = Site(tmp_path_factory.mktemp("4ee9467"))
    request.param(site, request)
    if site.postgres:  # whose administrator could have forged the old tables
        assert "strongroom upgrade" in site.cli("serve", code=2).text
        site.cli("upgrade")
    # An upgrade that makes a new base is in tests/upgrades.
    with serving(site, request.getfixturevalue("template"), FILES):
        yield site


@pytest.fixture
def do(old, command):
    return lambda *arguments, **options: command(*arguments, site=old, **options)


def test_log_goes_on_and_the_cursor_resumes_with_no_gap(do):
    do("log", "verify", *TRUST, *KEPT)
    do("log", "export", "log")
    with zipfile.ZipFile(FILES / "bundle.zip") as bundle:
        *entries, _checkpoint = bundle.read("log.jsonl").decode().splitlines()
    *now, _checkpoint = Path("log").read_text().splitlines()
    assert now[: len(entries)] == entries
    shutil.copy(FILES / "cursor.json", "cursor")
    events = map(json.loads, do("log", "events", "--cursor", "cursor").out.splitlines())
    assert [event["metadata"]["sequence"] for event in events] == list(range(47, len(now)))


def test_stored_receipts_results_and_images_are_whole(do):
    for name, receipt in IDS.items():
        do("runs", "receipt", receipt, name, *ANALYST)
        assert do("verify", name, *TRUST, "--json")["outcome"] == OUTCOMES[name]
    for name, result in (("session-2", ["first", "second"]), ("parent", ["child"])):
        assert do("runs", "result", IDS[name], *ANALYST, "--json")["result"] == result
    do("audit", "export", "all.zip", "--to", "2025-01-31")
    assert do("verify", "all.zip", *TRUST, *KEPT, "--json")["images"] == 2


def test_erased_runs_stay_erased_and_keep_their_receipts(old, do):
    destroyed = do("dataset", "list", "--destroyed", "--json")["datasets"]
    assert sorted(dataset["name"] for dataset in destroyed) == ["dropped~4", "expired~3"]
    created = [entry for entry in old.log() if entry["kind"] == "run.created"]
    for dataset in destroyed:
        (run,) = (entry["run"] for entry in created if dataset["id"] in str(entry["inputs"]))
        assert do("runs", "result", run, *ANALYST, "--json", code=3)["error"]["code"] == "DESTROYED"
        do("runs", "receipt", run, run, *ANALYST)
        assert do("verify", run, *TRUST, "--json")["outcome"] == "succeeded"


def test_retention_still_forbids_destroying(do):
    assert "2099-01-01" in do("dataset", "destroy", "watchlist", "--yes", code=3).text


def test_open_proposal_passes_with_the_old_signature_and_a_new_one(do):
    (proposal,) = do("proposals", "list", "--as", "bob", "--json")["proposals"]
    digest = do("proposals", "show", proposal["id"], "--as", "bob", "--json")["digest"]
    signed = do("proposals", "sign", digest, "--as", "bob", "--json")
    assert (signed["passed"], signed["signers"]) == (True, ["admin", "bob"])
    assert "2098-01-01" in do("dataset", "show", "ledger").text


def test_open_request_can_be_approved(do):
    asked = "policy", "check", "watchlist", "--agent", "lead", "--to", "admin"
    do(*asked, code=3)
    (request,) = do("requests", "list", "--json")["requests"]
    (review,) = do("requests", "show", request["id"], "--json")["reviews"]
    do("requests", "approve", review["digest"])
    do(*asked)


def test_hold_lasts_until_its_owner_reconfirms(old, do):
    code = "return ctx.open('data').read()"
    do("grant", "waiting", "--agent", pinned(old.scripted()))
    with fails("UNCONFIRMED"):
        old.run(code, "waiting")
    (hold,) = do("reconfirm", "--json")["holds"]
    do("reconfirm", hold["digest"])
    assert old.run(code, "waiting").result == "waiting\n"


def test_old_grants_still_release_keys(old, do):
    def quote(report_data):
        claims = "--mrenclave", OUTSIDE_ENCLAVE, "--report-data", report_data.hex()
        return bytes.fromhex(do("quote", "simulate", *claims).out)

    with Client("analyst", home=old.home) as client:
        assert client.release("secret:api-key", quote=quote).secret == b"a-throwaway-secret"
        pieces = client.release("watchlist", quote=quote).pieces
        assert b"".join(piece for _, piece in pieces) == b"watchlist\n"


def test_damaged_version_or_secret_keeps_nothing_else_from_being_upgraded(tmp_path):
    load_sqlite(site := Site(tmp_path), None)
    site.sql("UPDATE secrets SET wrapped = x'00'")
    site.sql("UPDATE segments SET wrapped_secrets = x'00' WHERE rowid = 1")
    site.sql("DELETE FROM segments WHERE rowid = (SELECT max(rowid) FROM segments)")
    said = site.cli("upgrade").text
    assert said.count("lost or changed the keys of a dataset's files") == 1
    assert "The secret api-key is damaged" in said
    assert said.count("A stored file key cannot be decrypted") == 1


def everything_in(site):
    with writer_of(site) as writer:
        return writer.copy()


@pytest.mark.slow
@pytest.mark.parametrize("load", [load_sqlite, load_postgresql])
def test_upgrade_is_whole_or_not_at_all_and_cannot_be_had_twice(load, request, tmp_path):
    load(site := Site(tmp_path), request)
    before = everything_in(site)
    with failing(site, "INSERT ON log WHEN NEW.kind = 'broker.upgraded'"):
        assert "no room" in site.cli("upgrade", code=1).text
    assert everything_in(site) == before

    size = site.json("upgrade")["log_size"]
    assert site.log()[len(before["log"])]["kind"] == "broker.upgraded"
    assert site.json("upgrade")["log_size"] == size
    with site.opened() as opened, opened.store.database.begin() as link:
        assert compare_metadata(MigrationContext.configure(link.connection), metadata) == []
    counted = [
        (count.scope, count.caller_id, count.name, count.spent["total"])
        for count in site.records(Count)
        if len(count.name) == 64
    ]
    assert counted == before["run_counts"] != []

    site.sql("UPDATE alembic_version SET version_num = 'names'")
    assert "has a journal" in site.cli("upgrade", code=1).text

"""What an ordinary broker and its clients wrote at b1493b2. See README.md before changing this."""

import json
import lzma
import shutil
import tomllib
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from strongroom import Client
from strongroom_host.broker.store import journal
from strongroom_host.broker.store.columns import metadata
from tests.formats.brokers import load_cluster, serving
from tests.formats.sums import digest_of, unpack
from tests.site import Site, fails, pinned

FILES = Path(__file__).parent / "b1493b2"
AGENT = "script@43beae7701f93bbb2a330876188f92c816eb98847028913bf470aec45b8e6d1d"
BASE = "965df14c4c82017aadab935f7776269a89bc7e9efedf21ce8faa06667dc78614"
RECEIPTS = {  # each one's format, its outcome, and what left
    "run": (1, "succeeded", "a result"),
    "refusal": (2, "refused", "nothing"),
    "stream": (1, "succeeded", "1 batch of pieces"),
    "session-2": (1, "succeeded", "from 1 earlier call of its session"),
    "pseudonyms": (1, "succeeded", "a result"),
    "reveal": (1, "revealed", "the values of the tokens"),
}
PAYERS = "name,account,amount\nZoë Müller,DE89 3704 0044,120\nAnn Lee,GB29 NWBK 6016,900\n"
READ_DAYS = "return [ctx.open(it).read() for it in ctx.files('days')]"


def test_files_are_as_they_were_first_written():
    assert digest_of(FILES) == "f35d9398a5972f980f3a91d493f166d1443892b09604e9278e6ce7b6e095eb42"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return unpack(FILES / "ordinary.tar.xz", tmp_path_factory.mktemp("files"))


@pytest.fixture
def verify(command, files):
    def run(receipt, *options):
        return command("verify", receipt, "--trust", files / "trust.json", *options, "--json")

    return run


def id_of(files, receipt):
    return json.loads((files / f"{receipt}.json").read_bytes())["id"]


def proved(found):
    return {step["check"]: step["found"] for step in found["proved"]}


@pytest.mark.parametrize("name", RECEIPTS)
def test_receipt_verifies(verify, files, name):
    number, outcome, what_left = RECEIPTS[name]
    receipt = files / f"{name}.json"
    assert json.loads(receipt.read_bytes())["format"] == number
    found = verify(receipt, "--log", files / "log.jsonl")
    assert (found["id"], found["outcome"]) == (id_of(files, name), outcome)
    assert what_left in found["what_left"]
    assert len(found["withheld"]) == (2 if name == "refusal" else 0)


def test_disclosure_opens_the_streamed_pieces(verify, files):
    found = verify(files / "stream.json", "--disclosure", files / "stream-disclosure.json")
    assert proved(found)["pieces"].startswith("the 2 disclosed are all")
    assert "6 bytes disclosed" in proved(found)["result"]


def test_sessions_sums_agree_with_its_first_call(verify, files):
    found = verify(files / "session-2.json", "--linked", files / "session-1.json")
    assert (found["earlier_calls"], len(found["called"])) == (1, 1)
    assert found["latest_earlier_calls"] == [id_of(files, "session-1")]
    assert "link" in proved(found)


def test_export_with_the_new_kinds_of_entry_verifies(command, files):
    given = "--trust", files / "trust.json", "--checkpoint", files / "checkpoint.txt"
    assert command("log", "verify", files / "log.jsonl", *given, "--json")["size"] == 442


def test_export_of_an_upgraded_brokers_log_verifies(command):
    Path("log").write_bytes(lzma.decompress((FILES / "upgraded-log.jsonl.xz").read_bytes()))
    before = FILES.with_name("4ee9467")
    given = "--trust", before / "trust.json", "--checkpoint", before / "checkpoint.txt"
    *entries, _checkpoint = map(json.loads, Path("log").read_text().splitlines())
    assert command("log", "verify", "log", *given, "--json")["size"] == len(entries)
    assert {"broker.upgraded", "base.made"} <= {entry["kind"] for entry in entries}


def test_image_and_its_base_of_format_2_open(command, verify, files):
    shown = command("image", "show", files / "image", "--json")
    assert (f"script@{shown['mrenclave']}", shown["base"]) == (AGENT, BASE)
    assert shown["source"] == ["agent.py", "pyproject.toml"]
    assert "image" in proved(verify(files / "run.json", "--image", files / "image"))
    assert command("base", "import", files / "base.zip", "--json")["digest"] == BASE


def test_backup_restores(command, files, tmp_path):
    command("restore", files / "backup.tar", "--trust", files / "trust.json")
    for kind in ("datasets", "images"):
        blobs = f"broker/{kind}/" + "?" * 64
        restored = {path.read_bytes() for path in tmp_path.glob(blobs)}
        assert set() != restored <= {path.read_bytes() for path in (files / "home").glob(blobs)}
    (site := Site(tmp_path)).home = tmp_path
    *exported, _finished, _checkpoint = (files / "log.jsonl").read_text().splitlines()
    assert site.log()[: len(exported)] == [*map(json.loads, exported)]
    names = {path.name for path in tmp_path.glob("broker/datasets/" + "?" * 64)}
    assert names == {blob for (blob,) in site.sql("SELECT blob FROM segments")}


def fields_that_are_lost(stored, read):
    """The decoder skips a field that it does not know, so a renamed one would go unnoticed."""
    if isinstance(read, msgspec.Struct):
        for name in stored.keys() - {read.__struct_config__.tag_field}:
            if name in read.__struct_fields__:
                yield from fields_that_are_lost(stored[name], getattr(read, name))
            else:
                yield f"{type(read).__name__}.{name}"
    elif isinstance(read, dict):
        for key in stored:
            yield from fields_that_are_lost(stored[key], read[key])
    elif isinstance(read, list | tuple):
        for pair in zip(stored, read, strict=True):
            yield from fields_that_are_lost(*pair)


def test_every_stored_field_of_the_journal_and_the_archive_is_read(files, tmp_path, monkeypatch):
    shutil.copytree(files / "home", (site := Site(tmp_path)).home)
    lost, rows = set(), Counter()
    for kind, decoder in journal._DECODERS.items():

        def decode(data, kind=kind, decoder=decoder):
            rows[kind] += 1
            read = decoder.decode(data)
            lost.update(fields_that_are_lost(msgspec.msgpack.decode(data), read))
            return read

        monkeypatch.setitem(journal._DECODERS, kind, SimpleNamespace(decode=decode))
    with site.opened() as opened:
        for name, sealed in site.sql("SELECT name, sealed FROM archive"):
            opened.store._journal.unstamp(name, sealed, opened.store.last_seen)
    assert lost == set()
    assert rows.keys() == {"head", "snapshot", "batch", "archive"}


def load_postgresql(site, files, request):
    (site.home / "broker/broker.db").unlink()
    for kind in ("datasets", "images"):
        shutil.rmtree(site.home / "broker" / kind)
    load_cluster(site, request, (files / "dump.sql").read_bytes(), files / "bucket")
    site.cli("upgrade")


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def old(request, files, template, tmp_path_factory):
    """The old broker, started by today's code, with all that its users had on their machines."""
    shutil.copytree(files / "home", (site := Site(tmp_path_factory.mktemp("b1493b2"))).home)
    if request.param == "postgresql":
        load_postgresql(site, files, request)
    issuer = tomllib.loads((site.home / "broker/broker.toml").read_text())["sso"]["sso"]
    issuer["jwks"] = '{"keys": []}'  # so that the provider's old port is never dialled
    site.configure(sso={"sso": issuer})
    with serving(site, template, files / "home"):
        yield site


@pytest.fixture
def do(old, command):
    return lambda *arguments, **options: command(*arguments, site=old, **options)


def test_tables_are_todays(old):
    with old.opened() as opened, opened.store.database.begin() as link:
        assert compare_metadata(MigrationContext.configure(link.connection), metadata) == []


def test_log_goes_on_and_each_of_its_receipts_verifies(do, files, verify):
    do("log", "export", "log")
    *entries, _checkpoint = (files / "log.jsonl").read_text().splitlines()
    assert Path("log").read_text().splitlines()[: len(entries)] == entries
    do("audit", "export", "all.zip", "--to", "2025-02-01")
    found = verify("all.zip", "--checkpoint", files / "checkpoint.txt")
    begun = {entry["receipt"] for entry in map(json.loads, entries) if "receipt" in entry}
    assert (found["receipts"], found["unfinished"]) == (len(begun), [])


def test_archived_run_keeps_its_result_its_pieces_and_its_idempotency_key(do, files):
    do("runs", "receipt", id_of(files, "stream"), "receipt", "--disclosure", "disclosure")
    assert Path("disclosure").read_text() == (files / "stream-disclosure.json").read_text()
    task = "--task", json.dumps({"code": READ_DAYS}), "--idempotency-key", "once"
    again = do("run", AGENT, "--input", "days=days@3", *task, "--json")
    assert (again["run_id"], again["result"]) == (id_of(files, "run"), ["first\n", "second\n"])


def test_appended_replaced_and_withdrawn_versions_are_as_they_were(old, do):
    do("grant", "days", "--agent", pinned(old.scripted()))
    versions = [old.run(READ_DAYS, {"days": f"days@{number}"}).result for number in (1, 2, 3)]
    assert versions == [["first\n"], ["first\n", "wrong\n"], ["first\n", "second\n"]]
    with fails("WITHDRAWN"):
        old.run(READ_DAYS, {"days": "days@4"})


def test_pseudonym_key_makes_the_same_tokens_and_the_table_reveals_them(old, do, files):
    run_id = id_of(files, "pseudonyms")
    tokens = do("runs", "result", run_id, "--json")["result"]
    for row, value in ((1, "Zoë Müller"), (2, "Ann Lee")):
        token = do("dataset", "pseudonym", "payers", "name", value).out.strip()
        assert tokens.splitlines()[row].split(",")[0] == token
    assert do("runs", "result", run_id, "--reveal", "--json")["result"] == PAYERS


@pytest.mark.parametrize("lines_kept", [3, 1])
def test_batch_resumes_with_the_outcomes_that_it_had(old, files, tmp_path, lines_kept):
    whole = (files / "results.jsonl").read_text().splitlines(keepends=True)
    (out := tmp_path / "results.jsonl").write_text("".join(whole[:lines_kept]))
    shutil.copy(files / "results.jsonl.batch", tmp_path)
    tasks = map(json.loads, (files / "tasks.jsonl").read_text().splitlines())
    with Client(home=old.home) as client:  # The old image cannot launch, so it opens no session.
        given = {"inputs": {"plain": "plain"}, "out": out, "isolate": True}
        first, second, third = client.map("script", tasks, **given)
    assert (first.result, second.result) == ({"n": 1}, b"\x00\xff")
    assert third.error.code.name == "AGENT_FAILED"
    run_ids = [json.loads(line)["run_id"] for line in whole]
    assert [first.run_id, second.run_id, third.run_id] == run_ids


def test_open_proposal_passes_with_the_old_signature_and_a_new_one(do):
    (proposal,) = do("proposals", "list", "--as", "ann", "--json")["proposals"]
    digest = do("proposals", "show", proposal["id"], "--as", "ann", "--json")["digest"]
    signed = do("proposals", "sign", digest, "--as", "ann", "--json")
    assert (signed["passed"], signed["signers"]) == (True, ["admin", "ann"])


def test_suspension_and_destination_are_kept(old, do):
    with Client(home=old.home) as client:
        assert [version.suspended for version in client.list_agents("paused")] == [True]
    assert "https://api.example.com/v1" in do("destination", "list").out


def test_single_sign_on_profiles_open_and_say_how_to_sign_in_again(old, do, files):
    ended = do("status", "--as", "sso-carol", code=3).text
    assert "ended at 2025-01-30 13:19" in ended
    assert "login --sso --as sso-carol" in ended

    profile, token = old.home / "profiles/scorer.json", files / "workload-token"
    profile.write_text(json.dumps(json.loads(profile.read_text()) | {"token_file": str(token)}))
    # It knows that it has used this token, and so does not send it.
    assert f"Put a new token in {token}" in do("status", "--as", "scorer", code=3).text

    listed = do("identity", "list", "--json")["identities"]
    subjects = {each["name"]: each["subject"].partition("#")[2] for each in listed}
    assert (subjects["sso-carol"], subjects["scorer"]) == ("carol-1", "scorer")

"""Replacing and withdrawing, through the commands and the SDK."""

import io
import json
import tarfile
from functools import partial
from pathlib import Path

import pytest

from strongroom import Client
from strongroom._broker.profiles import Profiles
from strongroom._datasets import sender, uploads
from strongroom_proto import limits
from strongroom_proto.pem import fingerprint, key_fingerprint
from strongroom_proto.v1 import dataset_pb2 as pb
from strongroom_wire.age import files as age
from strongroom_wire.age.keys import Recipient
from tests.lifecycle.tools import described, logged, opened
from tests.site import fails, pinned, unique, write_files
from tests.storage.tools import held, interrupted, noise, sha256, stored

pytestmark = pytest.mark.slow

READ = "return {path[5:]: ctx.open(path).read() for path in ctx.files('data')}"
FIRST = {"day=1/a": "1", "day=1/b": "2", "day=2/a": "3"}


@pytest.fixture
def add(do):
    def add(name, files, *options, **expected):
        folder = write_files(Path(unique("in")), files)
        return do("dataset", "add", name, folder, *options, **expected)

    return add


@pytest.fixture
def resumable(monkeypatch):
    """Every upload then goes as a large one does."""
    monkeypatch.setattr(sender, "_FEW_FILES", 0)


def listed(do, reference, *options):
    return [file["path"] for file in do("dataset", "files", reference, "--json", *options)["files"]]


def test_restated_partition_is_counted_once_and_its_receipt_verifies(site, do, add, resumable):
    name, restated = site.granted(FIRST), {"day=1/a": "!21"}
    assert "--replace" in add(name, restated, "--append", code=2).text
    assert "--append too" in add(name, restated, "--replace", "day=1", code=2).text
    assert "no file at" in add(name, {"a": "9"}, "--append", "--replace", "day=1", code=2).text
    made = add(name, restated, "--append", "--replace", "day=1", "--json")
    assert [made[key] for key in ("version", "file_count", "size_bytes", "uploaded_bytes")] == [
        2,
        2,
        4,
        3,
    ]
    add(name, {"day=1/a": "!21 grown"}, "--append")
    run = site.run(READ, name)
    assert run.result == {"day=1/a": "!21 grown", "day=2/a": "3"}
    assert (site.run(READ, f"{name}@1").result, listed(do, name)) == (FIRST, [*run.result])

    do("grant", name, "--get", "uploads")
    do("dataset", "get", name, "copy")
    assert {path: Path("copy", path).read_text() for path in listed(do, name)} == run.result
    assert not Path("copy/day=1/b").exists()
    Path("receipt").write_bytes(run.receipt)
    do("trust", "export", "trust")
    do("verify", "receipt", "--trust", "trust")
    (entry,) = logged(site, "dataset.added", dataset=described(site, name).id, version=2)
    assert (entry["replaced"]["files"], entry["replaced"]["size"]) == (2, 2)


def test_sdk_restates_a_partition_from_a_stream(site):
    name = site.granted(FIRST)
    with Client(home=site.home) as client:
        restate = partial(client.add_dataset, name, append=True, replace=["day=1"])
        with fails("INVALID_ARGUMENT", "no file at 'day=1'"):
            restate(io.BytesIO(b"12"))
        assert restate(io.BytesIO(b"12"), file_name="day=1/a").uploaded_bytes == 2
    assert site.run(READ, name).result == {"day=1/a": "12", "day=2/a": "3"}


def test_withdrawing_ends_what_is_under_way_and_the_name_falls_back(site, do, add):
    name = site.granted(FIRST)
    add(name, {"bad": "x" * (24 << 20)}, "--append")
    do("grant", name, "--get", "uploads")
    with Client(home=site.home) as client, site.connect() as broker:
        session = client.session(pinned(site.scripted()), inputs={"data": name})
        earlier = session.call({"code": "return 1"})
        running = site.begin("import time; time.sleep(60)", name)
        download = broker.datasets.ReadDataset(pb.ReadDatasetRequest(dataset=name))
        next(download)
        asked = do("dataset", "withdraw", f"{name}@2", code=2).text
        assert f"means {name}@1" in asked
        assert "Nothing is erased" in asked
        assert client.withdraw(f"{name}@2") is None

        with fails("WITHDRAWN"), broker.errors():
            list(download)
        assert logged(site, "session.ended", session=session.id, reason="WITHDRAWN")
        with fails("WITHDRAWN"):
            session.call({"code": "return 1"})
    assert site.ended(running).error.reason == "WITHDRAWN"
    assert "withdrawn" in do("runs", "result", earlier.run_id, code=3).text
    add(name, {"good": "4"}, "--append")
    assert site.run(READ, name).result == FIRST | {"good": "4"}
    shown = do("dataset", "show", name, "--json")["versions"]
    assert [each["number"] for each in shown if each["withdraw_time"]] == [2]
    assert "bad" in listed(do, f"{name}@2")
    do("log", "verify")


def test_quorum_sees_what_is_replaced_and_signs_for_a_withdrawal(site, do, add, resumable):
    name, other = site.granted(FIRST), site.identity("owner").name
    digest = key_fingerprint if site.stewards else fingerprint
    known = f"{other}@{digest(Profiles(site.home).load(other).certificate)}"
    do("dataset", "owners", name, "--add", known, "--quorum", 2)

    def sign(proposal):
        shown = do("proposals", "show", proposal, "--as", other, "--json")
        do("proposals", "sign", shown["digest"], "--as", other)
        return shown["summary"]

    proposal = add(name, {"day=1/c": "9"}, "--append", "--replace", "day=1", "--json")["proposal"]
    files = do("dataset", "files", f"{name}@{proposal}", "--as", other, "--json")["files"]
    assert {file["path"]: file["replaced"] for file in files} == {
        "day=1/a": True,
        "day=1/b": True,
        "day=1/c": False,
    }
    assert "It replaces 2 files of 2 bytes" in sign(proposal)
    with Client(home=site.home) as client:
        proposal = client.withdraw(f"{name}@2")
    assert site.run(READ, name).result == {"day=1/c": "9", "day=2/a": "3"}
    assert "Withdraw version 2 for good" in sign(proposal)
    assert site.run(READ, name).result == FIRST


def test_names_of_a_withdrawn_version_are_not_revealed_through_a_later_one(
    site, do, add, resumable
):
    name, hide = unique("people"), ("--pseudonymise", "name")
    add(name, {"a.csv": "name\nAnn Lee\n"}, *hide)
    add(name, {"b.csv": "name\nBo Wrong\n"}, *hide, "--append")
    site.grant(name, site.scripted(), budgets={"reveals_in_total": 9})
    wrong = site.run(READ, name).result["b.csv"]
    add(name, {"b.csv": "name\nCy Right\n"}, *hide, "--append", "--replace", "b.csv")
    do("dataset", "withdraw", f"{name}@2", "--yes")
    run = site.run(f"{READ} | {{'echo': {wrong!r}}}", name)
    with Client(home=site.home) as client:
        shown = json.dumps(client.reveal(run).result)
    assert [person in shown for person in ("Ann Lee", "Cy Right", "Bo Wrong")] == [
        True,
        True,
        False,
    ]
    assert listed(do, name) == ["a.csv", "b.csv"]


def test_backup_names_the_version_that_a_large_upload_became(site, do, key, resumable):
    if site.stewards:
        pytest.skip("A sealed broker makes no backup.")
    name = site.dataset(FIRST)
    do("backup", "backup.age")
    with tarfile.open(fileobj=io.BytesIO(opened("backup.age", key))) as tar:
        rows = [
            line.split("\t") for line in tar.extractfile("files.tsv").read().decode().splitlines()
        ]
    assert [row[1:3] for row in rows if row[0] == name] == [["1", path] for path in FIRST]


def test_count_of_what_can_be_recovered_agrees_with_the_list(site, add, key):
    name = site.dataset(FIRST)
    add(
        name,
        {"day=1/a": "9", "more": "9"},
        "--append",
        "--replace",
        "day=1",
        "--recovery",
        key.recipient,
    )
    with site.connect() as broker:
        found = [sorted(uploads.recoverable(broker, name, files)) for files in (3, 100_000)]
    assert found == [[False, True, True]] * 2


def test_small_files_are_fetched_together_and_read_right_in_any_order(site):
    sizes = [1, 0, 65_536, 7, 65_537, *[60_000] * 20, *range(1, 41)]
    files = {f"{place:02}": noise(1)[:size] for place, size in enumerate(sizes)}
    name = site.granted(files)
    code = """
        import hashlib
        link, asked = ctx._reader("", [])._link, []
        link._ask = lambda fields, ask=link._ask: asked.append(fields) or ask(fields)
        def read(path): return hashlib.sha256(ctx.open(path, "rb").read()).hexdigest()
        paths = ctx.files("data")
        skipped = [read(path) for path in paths[30:32]] and asked.pop()["count"]
        asked.clear()
        return [*map(read, paths)], len(asked), [*map(read, paths[::-1])][::-1], skipped
    """
    forwards, reads, backwards, skipped = site.run(code, name).result
    assert forwards == backwards == [*map(sha256, files.values())]
    assert reads < 10
    assert skipped == 8  # two files in order are no reason to fetch all the rest
    for beyond in ("-1, 1", "5, 0", "64, 2", "3, 2", "5, 20"):
        with fails("CHANNEL_BROKEN", "was not given"):
            site.run(f"ctx._reader('', [])._link.read_together({beyond})", name)


def test_stream_that_is_not_resumable_may_have_more_files_than_one_transaction_records(site):
    name, count, Request = (
        unique("many"),
        limits.MAX_FILES_AT_ONCE + 2,
        pb.CreateDatasetVersionRequest,
    )
    with site.connect() as broker:
        creating = pb.CreateDatasetRequest(name=name, key_type=pb.KEY_TYPE_X25519)
        recipient = Recipient.parse(broker.datasets.CreateDataset(creating).dataset.recipient)
        data = {"data": b"".join(age.seal(io.BytesIO(b"1").read, recipient))}
        parts = [part for number in range(count) for part in ({"file": str(number)}, data)]

        def send(parts, most=limits.MAX_PARTS):
            several = ({"parts": parts[at : at + most]} for at in range(0, len(parts), most))
            steps = Request(header={"dataset": name}), *(Request(several=each) for each in several)
            with broker.errors():
                return broker.datasets.CreateDatasetVersion(iter(steps)).dataset.latest

        with fails("TOO_LARGE", "parts in one message"):
            send(parts[:1002], 1001)
        with fails("INVALID_ARGUMENT", "'1' was refused"):
            send([*parts[:3], *parts[4:6], {"commit": True}])
        with fails("INVALID_ARGUMENT", "out of order"):
            send([*parts[:2], *parts[:2], {"commit": True}])
        made = send([*parts, {"commit": True}])
    assert (made.number, made.file_count, made.size_bytes) == (1, count, count)
    assert held(site, name).version == 1


def test_large_upload_that_is_abandoned_leaves_nothing(site, do):
    name, before = unique("many"), stored(site)
    source = write_files(Path("many"), {f"{number:04}": "" for number in range(1300)})
    interrupted(1100, site, name, source, key_type=pb.KEY_TYPE_X25519, patience=0)
    assert len(held(site, name).segments) > 1000
    do("storage", "abandon", name)
    assert stored(site) == before

"""An owner's own recipient, and opening files with stock age."""

import io
import tarfile
from pathlib import Path

import pytest

from strongroom_host.broker.core.records.catalog import Dataset
from strongroom_proto.v1.lifecycle_pb2 import RecoverDatasetRequest
from tests.lifecycle.tools import described, logged, new_key, opened, share
from tests.site import fails, unique, write_files

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("post_quantum", [True, False])
def test_stock_age_opens_appended_files_from_the_broker_and_from_a_backup(
    site, do, key, tmp_path, post_quantum
):
    own, name = new_key(tmp_path, post_quantum), unique("data")
    Path("own").write_text(f"# mine\r\n{own.recipient}\r\n", encoding="utf-16")
    whole = {"a b.csv": b"1\n" * 70_000, "sub/\u00e9": b"", "n" * 255: b"long"}
    said = do("dataset", "add", name, write_files(Path("in"), whole), "--recovery", "@own")
    assert ("not post-quantum" in said.text) != post_quantum
    whole["a b.csv"] += b"2\n"
    source = write_files(Path("in"), whole)
    assert (
        "only"
        not in do("dataset", "add", name, source, "--append", "--recovery", own.recipient).text
    )

    got = do("dataset", "recover", name, "out", "--json")
    assert got["files"]["a b.csv"] == ["out/000001/a b.csv.age", "out/000002/a b.csv.age"]
    joined = {path: b"".join(opened(it, own) for it in its) for path, its in got["files"].items()}
    assert joined == whole
    assert logged(site, "dataset.recovered", dataset=described(site, name).id, version=2)
    do("dataset", "recover", name, "out", code=2)

    do("backup", "backup.age")
    joined = dict.fromkeys(whole, b"")
    with tarfile.open(fileobj=io.BytesIO(opened("backup.age", key))) as tar:
        for line in tar.extractfile("files.tsv").read().decode().splitlines():
            dataset, _, path, blob = line.split("\t")
            if dataset == name:
                Path("part").write_bytes(tar.extractfile(f"broker/datasets/{blob}").read())
                joined[path] += opened("part", own)
    assert joined == whole


def test_file_and_folder_whose_saved_names_clash_are_both_recovered(do, tmp_path):
    own, name = new_key(tmp_path, True), unique("data")
    whole = {"a": b"1", "a.age/b": b"2", "a.age/c/d": b"3"}
    do("dataset", "add", name, write_files(Path("in"), whole), "--recovery", own.recipient)
    got = do("dataset", "recover", name, "out", "--json")["files"]
    assert {path: opened(part, own) for path, (part,) in got.items()} == whole
    assert "again/000001_/a.age/b.age" in do("dataset", "recover", name, "again").text


def test_second_recipient_that_the_store_forged_lets_nothing_out(site, do):
    name = site.dataset({"plain": "1"})
    ((blob,),) = site.sql(
        "SELECT blob FROM segments WHERE dataset_id = ?", described(site, name).id
    )
    content = (path := site.home / "broker/datasets" / blob).read_bytes()
    path.unlink()
    path.write_bytes(content.replace(b"\n-> ", b"\n-> second\n\n-> ", 1))
    assert "damaged" in do("dataset", "recover", name, "out", code=1).text
    assert not logged(site, "dataset.recovered", dataset=described(site, name).id)


def test_only_whoever_sealed_a_file_to_a_second_recipient_gets_it(site, do, tmp_path):
    own, name, other = new_key(tmp_path), site.dataset({"plain": "1"}), site.identity("owner")

    def refused(*options):
        error = do("dataset", "recover", name, "out", *options, "--json", code=3)["error"]
        return error["code"] == "ACCESS_REFUSED" and not Path("out").exists()

    assert refused()
    adding = "dataset", "add", name, write_files(Path("in"), {"mine": "2"}), "--append"
    assert "only 1 of this version's 2" in do(*adding, "--recovery", own.recipient).text
    assert refused("--as", other.name)
    share(site, name, other)
    assert refused("--as", other.name)
    write_files(Path("in"), {"mine": "23"})
    assert "only 1 of this version's 3" in do(*adding).text
    assert "mine is INCOMPLETE" in do("dataset", "recover", name, "part", code=1).out
    got = do("dataset", "recover", name, "some", "--json", code=1)
    assert got == {
        "files": {"mine": ["some/000002/mine.age"]},
        "withheld": {"mine": [3], "plain": [1]},
    }
    site.grant(name, site.scripted(), write=True, outputs=True)
    site.run("ctx.create('out').write('x')", site.granted(outputs=True), outputs={"out": name})
    assert refused()


def test_wrong_recovery_keys_are_refused_before_anything_is_made(site, do, tmp_path):
    classic, hybrid, name = new_key(tmp_path, False), new_key(tmp_path), unique("data")
    Path("a").write_text("1")
    secret = classic.path.read_text().split()[-1]
    for options in (
        ["--recovery", secret],
        ["--recovery", f"@{classic.path}"],
        ["--recovery", ""],
        ["--recovery", classic.recipient[:-1]],
        ["--recovery", classic.recipient, "--key-type", "hybrid"],
        ["--recovery", classic.recipient, "--recovery", hybrid.recipient],
    ):
        assert secret not in do("dataset", "add", name, "a", *options, code=2).text
    assert not site.records(Dataset, name=name)
    site.dataset(name=name)
    assert "-pq" in do("dataset", "add", name, "a", "--recovery", classic.recipient, code=2).text
    assert described(site, name).latest.number == 1


def test_recovery_under_way_stops_when_its_owner_is_revoked(site, do, key):
    owner, name = site.identity("owner").name, unique("data")
    Path("big").write_bytes(bytes(48 << 20))
    do("dataset", "add", name, "big", "--recovery", key.recipient, "--as", owner)
    with fails("UNAUTHENTICATED"), site.connect(owner) as broker:
        next(replies := broker.lifecycle.RecoverDataset(RecoverDatasetRequest(dataset=name)))
        do("identity", "revoke", owner)
        list(replies)

"""Each kind of source through a broker, from the SDK and from the command."""

import io
import json
import os
import random
import sqlite3
import tempfile
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

from strongroom import AsyncClient, Client
from strongroom._broker.profiles import Profiles
from strongroom._datasets import additions, sender
from strongroom._policy import reviews
from strongroom_proto import limits
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.pem import fingerprint, key_fingerprint
from strongroom_proto.v1 import dataset_pb2 as pb
from strongroom_wire.age.keys import Identity
from tests.shared import program
from tests.site import fails, on_a_loop, unique, write_files

HEADER, ANN, BO = b"name,born,sum\n", b"Ann Lee,1980,5\n", b"Bo Marsh,1990,7\n"
HIDE = {"pseudonymise": {"name": "person"}, "drop": ["born"]}


@pytest.fixture
def client(site):
    with Client(home=site.home) as client:
        yield client


@pytest.fixture
def do(site, command):
    return lambda *arguments, **options: command(*arguments, site=site, **options)


@pytest.fixture
def name():
    return unique("ledger")


@pytest.fixture
def stored(site, client, tmp_path):
    """What a dataset holds: bytes if it is one file, and else a dict."""
    granted = set()

    def stored(name):
        if name not in granted:
            site.grant(name, "", get="uploads")
            granted.add(name)
        client.download(name, path := tmp_path / unique("got"))
        if path.is_file():
            return path.read_bytes()
        files = filter(Path.is_file, path.rglob("*"))
        return {file.relative_to(path).as_posix(): file.read_bytes() for file in files}

    return stored


def latest(site, name):
    with site.connect() as broker:
        return broker.datasets.GetDataset(pb.GetDatasetRequest(name=name)).dataset.latest.number


def frame(rows):
    return pd.read_csv(io.BytesIO(HEADER + rows))


def test_sdk_adds_a_folder_and_returns_what_the_command_would_print(
    client, name, stored, tmp_path, capfd
):
    folder = write_files(tmp_path / "in", {"a.csv": "a;b\n", ".DS_Store": "x"})
    recovery = Identity.generate(post_quantum=False).recipient().encode()
    added = client.add_dataset(name, folder, append=True, recovery=[recovery])
    assert (added.name, added.version, added.proposal) == (name, 1, None)
    assert (added.uploaded_files, added.uploaded_bytes, added.left_out) == (1, 4, (".DS_Store",))
    assert ["semicolons" in warning for warning in added.warnings] == [True]
    assert ["not post-quantum" in note for note in added.notices] == [True, False]
    assert stored(name) == {"a.csv": b"a;b\n"}
    assert capfd.readouterr() == ("", "")


def test_bad_arguments_make_no_dataset(site, client, name, tmp_path):
    folder = write_files(tmp_path / "in", {"a": "1"})
    private = Identity.generate(post_quantum=False).encode()
    for said, given in {
        "Give the data to add": {},
        "not both": {"source": folder, "from_command": "true"},
        "keep their own names": {"source": folder, "file_name": "b"},
        "'../a' is not a valid": {"source": folder, "file_name": "../"},
        "is not a valid file path": {"source": folder / "a", "file_name": "../b"},
        "must end in .parquet": {"source": frame(ANN), "file_name": "a.csv"},
        "not a key type": {"source": folder, "key_type": "rsa"},
        "works only with --pseudonymise": {"source": folder, "pseudonym_key": "key", "drop": "a"},
        "recipient cannot be used": {"source": folder, "recovery": private},
        "No such file": {"source": frame(ANN), "pseudonym_key": tmp_path / "no", **HIDE},
        "Nothing came": {"from_command": "true"},
    }.items():
        with fails("INVALID_ARGUMENT", said) as caught:
            client.add_dataset(name, **given)
        assert private not in repr(caught.value)
    with fails("NOT_FOUND"):
        latest(site, name)


@pytest.mark.parametrize("options", [{}, {"append": True}, {"drop": "born"}], ids=str)
def test_producer_that_fails_after_much_output_adds_no_version(site, client, name, options):
    def rows(failure):
        yield HEADER
        yield from [(b"x" * 1000 + ANN) * 1024] * 4
        raise failure

    client.add_dataset(name, io.BytesIO(HEADER + BO), **options)
    for failure in (OSError, KeyboardInterrupt):
        with pytest.raises(failure):
            client.add_dataset(name, rows(failure), **options)
    with fails("INTERRUPTED", "exit status 3"):
        script = "(echo name,born; seq -f %01000g,1 4000; exit 3) | cat"
        client.add_dataset(name, from_command=script, **options)
    assert latest(site, name) == 1


def test_refusal_midway_ends_an_endless_stream(site, name):
    def endless():
        while True:
            yield bytes(limits.PIECE)

    other = site.identity("owner").name
    with Client(other, home=site.home) as client, fails("ACCESS_REFUSED"):
        client.add_dataset(site.dataset(), endless())


@on_a_loop
async def test_stream_is_read_on_one_thread(site, name, stored):
    def rows():
        database = sqlite3.connect(":memory:")
        for _ in range(3):
            yield database.execute("SELECT zeroblob(1 << 20)").fetchone()[0]

    async with AsyncClient(home=site.home) as client:
        assert (await client.add_dataset(name, rows())).uploaded_bytes == 3 << 20
    assert stored(name) == bytes(3 << 20)


def test_stream_with_no_name_only_continues_the_one_file_so_no_row_comes_twice(
    client, name, stored
):
    def append(data, **options):
        return client.add_dataset(name, io.BytesIO(data), append=True, **options)

    append(b"1\n", file_name="ledger.csv")
    assert [append(b"1\n2\n").uploaded_bytes for _ in range(2)] == [2, 0]
    corrected, reordered, earlier = io.BytesIO(b"1\n9\n3\n"), io.BytesIO(b"2\n1\n"), iter([b"1\n"])
    for export in (corrected, reordered, earlier, frame(ANN)):
        with fails("INVALID_ARGUMENT", "does not start with") as caught:
            client.add_dataset(name, export, append=True)
        assert "--file-name" in caught.value.hint
    assert stored(name) == b"1\n2\n"
    days = ["monday", "tuesday", "monday"]  # the same rows on two days, and then a retry
    assert [append(b"3\n", file_name=day).version for day in days] == [3, 4, 4]
    with fails("INVALID_ARGUMENT", "needs a file name"):
        append(b"1\n2\n")
    assert stored(name) == {"ledger.csv": b"1\n2\n", "monday": b"3\n", "tuesday": b"3\n"}


def test_command_appends_from_a_pipe_and_a_command_and_keeps_its_text(site, do, name, stored):
    do("dataset", "add", name, "--from-command", "PASSWORD=sesame echo 1")
    reading, writing = os.pipe()
    os.write(writing, b"1\n2\n"), os.close(writing)
    do("dataset", "add", name, f"/dev/fd/{reading}", "--append")
    os.close(reading)
    odd = "$(touch hacked).csv"
    do("dataset", "add", name, "--from-command", "echo 3 # sesame", "--append", "--file-name", odd)
    said = do("dataset", "add", name, "--from-command", "echo oh >&2; false", "--json", code=1)
    assert said["error"]["message"].endswith("stderr: 'oh'")
    assert stored(name) == {"stream": b"1\n2\n", odd: b"3\n"}
    assert not Path("hacked").exists()
    assert "sesame" not in json.dumps(site.log())
    for file in filter(Path.is_file, (site.home / "broker").glob("*")):
        assert b"sesame" not in file.read_bytes()


def test_psql(site, do, name, postgres, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", postgres.password_file.read_text().strip())

    def export(rows, code=0):
        query = f"COPY (SELECT n, 1 / (300000 - n) FROM generate_series(1, {rows}) n) TO STDOUT CSV"
        psql = f"{program('psql')} -X {postgres.url('postgres')} -c '{query}' | cat"
        return do("dataset", "add", name, "--from-command", psql, "--append", code=code).text

    export(2), export(3)
    assert "division by zero" in export(300_000, code=1)
    site.grant(name, site.scripted())
    run = site.run("return ctx.open('data').read()", name)
    assert (run.result, run.inputs) == ("1,0\n2,0\n3,0\n", {"data": f"{name}@2"})


@pytest.fixture
def source_of(request):
    """Gives the arguments that add these rows, from each kind of source in turn."""

    def source_of(rows):
        if request.param == "s3":
            put = request.getfixturevalue("put")
            return {"source": put({f"{len(rows)}.parquet": frame(rows).to_parquet()})}
        return {
            "stream": {"source": io.BytesIO(HEADER + rows)},
            "command": {"from_command": ["printf", (HEADER + rows).decode()]},
            "frame": {"source": frame(rows).set_index("name")},
        }[request.param]

    return source_of


@pytest.mark.parametrize("source_of", ["stream", "command", "frame", "s3"], indirect=True)
def test_every_source_hides_columns_and_appends_with_no_plaintext_on_disk(
    site, client, name, stored, source_of, tmp_path, monkeypatch
):
    first = source_of(ANN)
    (spools := tmp_path / "spools").mkdir()
    monkeypatch.setenv("STRONGROOM_HOME", str(spools))
    monkeypatch.setattr(tempfile, "tempdir", str(spools))
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: (spools / unique("kept")).open("w+b"))
    notes = client.add_dataset(name, **first, **HIDE).notices
    assert notes[0].startswith(f"The pseudonym key is in {site.home}")
    more = {} if isinstance(first.get("source"), str) else {"file_name": "z.parquet"}
    assert (
        client.add_dataset(name, **source_of(BO), **more, **HIDE, append=True).uploaded_files == 1
    )
    spooled = [file.read_bytes() for file in spools.iterdir()]
    assert len(spooled) == 2
    assert not any(word in data for data in spooled for word in (b"Ann Lee", b"person_", b"Marsh"))
    parse = {True: pd.read_parquet, False: pd.read_csv}
    files = sorted(stored(name).items())
    rows = pd.concat(parse[data[:4] == b"PAR1"](io.BytesIO(data)) for _, data in files)
    assert (sorted(rows), [*rows["sum"]]) == (["name", "sum"], [5, 7])
    site.grant(name, site.scripted(), budgets={"reveals_in_total": 2})
    run = site.run(f"return {[*rows['name']]}", name)
    assert (run.result[0][:7], client.reveal(run).result) == ("person_", ["Ann Lee", "Bo Marsh"])


def test_stream_that_is_compared_is_sealed_while_it_waits(client, name, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: (tmp_path / "spool").open("x+b"))
    client.add_dataset(name, io.BytesIO(ANN))
    client.add_dataset(name, io.BytesIO(ANN + BO), append=True)
    assert len(spooled := (tmp_path / "spool").read_bytes()) > len(ANN + BO)
    assert b"Lee" not in spooled


def test_one_partition_is_restated_from_its_own_prefix(client, name, stored, put):
    client.add_dataset(name, top := put({"day=1/a": b"1", "day=2/a": b"2"}))
    put({"day=1/a": b"not read", "day=2/a": b"3", "day=2/b": b"4"})
    client.add_dataset(name, f"{top}/day=2/", file_name="day=2/", append=True, replace=["day=2"])
    assert stored(name) == {"day=1/a": b"1", "day=2/a": b"3", "day=2/b": b"4"}


def test_s3_upload_resumes_and_appends_and_adds_nothing_if_an_object_changes(
    site, do, name, stored, put, monkeypatch
):
    monkeypatch.setattr(sender, "SEGMENT", limits.PIECE)
    objects = {"a.csv": HEADER, "sub/big": random.Random(1).randbytes(3_000_000)}
    top, real = put(objects), sender.LocalFile.require_unchanged

    def before_the_commit(action):
        def once(*arguments):
            monkeypatch.setattr(sender.LocalFile, "require_unchanged", real)
            action()

        monkeypatch.setattr(sender.LocalFile, "require_unchanged", once)

    def cut():
        raise StrongroomError(Code.STORAGE_FAILED, "Cut.")

    before_the_commit(cut)
    assert do("dataset", "add", name, top, "--json")["resumed_bytes"] > limits.PIECE
    put({"a.csv": HEADER + ANN, "b.csv": BO})
    before_the_commit(lambda: put({"b.csv": HEADER + BO}))
    assert "b.csv changed" in do("dataset", "add", name, top, "--append", code=1).text
    added = do("dataset", "add", name, top, "--append", "--json")
    assert (added["version"], added["uploaded_bytes"]) == (2, len(ANN + HEADER + BO))
    assert stored(name) == objects | {"a.csv": HEADER + ANN, "b.csv": HEADER + BO}


def test_under_a_quorum_the_sdk_signs_its_upload_and_nothing_else(
    site, do, client, name, put, monkeypatch
):
    client.add_dataset(name, io.BytesIO(ANN))
    bob, digest = site.identity("owner").name, key_fingerprint if site.stewards else fingerprint
    known = f"{bob}@{digest(Profiles(site.home).load(bob).certificate)}"
    do("dataset", "owners", name, "--add", known, "--quorum", 2)
    with Client(bob, home=site.home) as other, fails("INVALID_ARGUMENT", "cannot be compared"):
        other.add_dataset(name, io.BytesIO(ANN), append=True)
    sources = (
        {"from_command": "echo 2", "file_name": "b"},
        {"source": frame(BO), "file_name": "c.parquet"},
        {"source": put({"a": b"1"})},
    )
    for version, source in enumerate(sources, 2):
        added = client.add_dataset(name, **source, append=True)
        assert (added.version, latest(site, name)) == (None, version - 1)
        shown = do("proposals", "show", added.proposal, "--as", bob, "--json")
        assert do("proposals", "sign", shown["digest"], "--as", bob, "--json")["passed"]
        assert latest(site, name) == version
    other = do("dataset", "destroy", name, "--yes", "--as", bob, "--json")["proposal"]
    with site.connect() as broker:
        waiting = additions.add(broker, name, io.BytesIO(BO))
        with fails("PROOF_INVALID", "not this upload"):
            additions.conclude(broker, replace(waiting, proposal=other))
        honest = reviews.fetch(broker, waiting.proposal)
        lowering = replace(honest.motion, result=replace(honest.motion.result, quorum=1))
        monkeypatch.setattr(reviews, "fetch", lambda *_: replace(honest, motion=lowering))
        with fails("PROOF_INVALID", "not this upload"):
            additions.conclude(broker, waiting)


@pytest.mark.parametrize("options", [{}, HIDE], ids=["plain", "hidden"])
def test_name_of_a_destroyed_dataset_starts_afresh(do, client, name, options):
    old = client.add_dataset(name, frame(ANN), **options)
    do("dataset", "destroy", name, "--yes")
    new = client.add_dataset(name, frame(BO), append=True, **options)
    assert (new.version, new.id != old.id) == (1, True)

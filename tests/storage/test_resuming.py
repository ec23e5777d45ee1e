import io
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from strongroom import Code, StrongroomError
from strongroom._datasets import sender
from strongroom_host.broker.core.records.catalog import Upload
from strongroom_proto.v1 import dataset_pb2 as pb
from strongroom_proto.v1.upload_pb2 import UploadPart
from strongroom_wire.age import files
from strongroom_wire.age.keys import Recipient
from tests.lifecycle.tools import described, kill, opened
from tests.site import LONG_AGO, eventually, fails, unique, write_files
from tests.storage.tools import (
    DIGESTS,
    SEGMENT,
    add,
    after,
    held,
    interrupted,
    noise,
    sha256,
    stored,
    tidy,
    usage,
)


def as_read(site, name):
    site.grant(name, site.scripted())
    return site.run(DIGESTS, name).result


def overwrite(path, at):
    """Its size and its time of change stay as they were."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(at)
        file.write(b"something else")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_interrupted_upload_carries_on_and_is_whole_to_every_reader(site, do, key, source):
    name, own = unique("data"), [Recipient.parse(key.recipient)]
    interrupted(3, site, name, source, recovery=own)
    assert not described(site, name).HasField("latest")
    before = stored(site)
    done = do("dataset", "add", name, source, "--recovery", key.recipient, "--json")
    assert (done["version"], done["file_count"], done["resumed_bytes"]) == (1, 1, 3 * SEGMENT)
    assert len(stored(site).keys() - before) == 3
    assert as_read(site, name) == {"data/big": sha256(source.read_bytes())}
    site.set_policy(name, 'permit (principal, action == Action::"get", resource);')
    do("dataset", "get", name, "got")
    assert Path("got").read_bytes() == source.read_bytes()
    do("dataset", "recover", name, "sealed")
    parts = sorted(Path("sealed").glob("*/big.age"))
    assert b"".join(opened(it, key) for it in parts) == source.read_bytes()


def test_only_what_still_matches_the_folder_is_kept(site, tmp_path):
    name, content = unique("data"), {it: noise(2) for it in "abcd"} | {"0": b""}
    interrupted(8, site, name, write_files(tmp_path, content))
    before = stored(site)
    overwrite(tmp_path / "a", SEGMENT + 5)
    (tmp_path / "b").unlink()
    (tmp_path / "c").write_bytes(content["c"][: SEGMENT + 9])
    write_files(tmp_path, {"aa": "new"})
    assert add(site, name, tmp_path).resumed_bytes == 3 * SEGMENT
    now = {f"data/{it.name}": sha256(it.read_bytes()) for it in tmp_path.iterdir()}
    assert as_read(site, name) == now
    assert len(before.keys() - stored(site)) == 4


def test_file_that_changes_during_its_upload_is_refused_unless_it_only_grew(site, source):
    def grow():
        with source.open("ab") as file:
            file.write(b"one more row")

    name = unique("data")
    change = after(3, lambda: overwrite(source, SEGMENT), site, name)
    with change, fails("CONFLICT", "changed during the upload"):
        add(site, name, source)
    assert not described(site, name).HasField("latest")
    with after(1, grow, site, name):
        assert add(site, name, source).resumed_bytes == SEGMENT
    assert as_read(site, name) == {"data/big": sha256(source.read_bytes())}


def test_append_resumes_after_what_the_version_has(site, source):
    add(site, name := unique("data"), source)
    source.write_bytes(source.read_bytes() + noise(3))
    interrupted(2, site, name, source, append=True)
    added = add(site, name, source, append=True)
    assert (added.uploaded_bytes, added.resumed_bytes) == (3 * SEGMENT, 2 * SEGMENT)
    assert as_read(site, name) == {"data/big": sha256(source.read_bytes())}


def test_segments_sealed_without_the_recovery_key_are_sent_again(site, key, source):
    interrupted(2, site, name := unique("data"), source)
    assert add(site, name, source, recovery=[Recipient.parse(key.recipient)]).resumed_bytes == 0


def test_stream_that_was_taken_over_adds_nothing(site, source, tmp_path):
    name, other = unique("data"), write_files(tmp_path / "other", {"big": noise(3)}) / "big"
    with after(2, lambda: add(site, name, other), site, name), fails("CONFLICT", "replaced by"):
        add(site, name, source)
    assert described(site, name).latest.number == 1
    assert as_read(site, name) == {"data/big": sha256(other.read_bytes())}


def test_commit_whose_answer_is_lost_makes_one_version(site, source, monkeypatch):
    def deaf(method, requests, real=sender.stream):
        real(method, requests)
        raise StrongroomError(Code.BROKER_UNREACHABLE, "The link was lost.")

    monkeypatch.setattr(sender, "stream", deaf)
    assert add(site, unique("data"), source).dataset.latest.number == 1


@pytest.mark.parametrize("how", ["abandoned", "expired", "destroyed"])
def test_unfinished_upload_goes_with_its_files_and_its_charge(site, do, source, how):
    before, used = stored(site), usage(site).used_bytes
    interrupted(2, site, name := unique("data"), source)
    tidy(site, "expired", "unclaimed")
    assert len(stored(site).keys() - before) == 2
    assert name in do("storage", "usage").out
    dataset_id = described(site, name).id
    if how == "abandoned":
        do("storage", "abandon", name, "--as", site.identity("owner").name, code=2)
        do("storage", "abandon", name)
    elif how == "expired":
        site.change(Upload, {"dataset_id": dataset_id}, touched=LONG_AGO)
        tidy(site, "expired")
    else:
        do("dataset", "destroy", name, "--yes")
    assert (stored(site), usage(site).used_bytes) == (before, used)
    assert not site.sql("SELECT 1 FROM segments WHERE dataset_id = ? AND version < 0", dataset_id)


def test_bad_resumption_is_refused_and_loses_nothing(site, source):
    def send(*parts, size_bytes=0, **resumable):
        header = {"dataset": name, "size_bytes": size_bytes, "resumable": resumable}
        requests = [{"header": header}, *({"part": it} for it in parts)]
        with site.connect() as broker:
            stream = (pb.CreateDatasetVersionRequest(**it) for it in requests)
            broker.datasets.CreateDatasetVersion(stream)

    interrupted(2, site, name := unique("data"), source)
    was = held(site, name)
    for code, asked in (
        ("CONFLICT", {"attempt": "a", "continues": "another", "keep": [1]}),
        ("CONFLICT", {"attempt": "a", "continues": was.attempt, "keep": [1, 7]}),
        ("INVALID_ARGUMENT", {"attempt": was.attempt}),
        ("INVALID_ARGUMENT", {"attempt": ""}),
        ("INVALID_ARGUMENT", {"attempt": "a", "size_bytes": -1}),
        ("TOO_LARGE", {"attempt": "a", "label": "x" * 65}),
        ("TOO_LARGE", {"attempt": "a", "size_bytes": 1 << 62}),
        ("QUOTA_EXCEEDED", {"attempt": "a", "size_bytes": 1 << 30}),
    ):
        with fails(code):
            send(**asked)
    assert held(site, name) == was
    with fails("ACCESS_REFUSED"):
        held(site, name, site.identity("owner").name)
    recipient = Recipient.parse(described(site, name).recipient)
    cut = b"".join(files.seal(io.BytesIO(b"rows").read, recipient))[:-1]
    parts = UploadPart(file="big"), UploadPart(data=cut), UploadPart(commit=True)
    with fails("INVALID_ARGUMENT", "refused"):
        send(*parts, attempt="a", continues=was.attempt, keep=[1, 2])
    assert held(site, name).segments == was.segments
    with fails("INVALID_ARGUMENT", "no files"):
        send(parts[-1], attempt="b")


def test_segments_put_in_another_order_in_the_database_do_not_open(site, source):
    add(site, name := unique("data"), source)
    moved = "UPDATE segments SET part = 9 WHERE part = 1 AND dataset_id = ?"
    site.sql(moved, described(site, name).id)
    with fails("DATA_CORRUPT"):
        as_read(site, name)


@pytest.mark.slow
def test_upload_outlasts_a_killed_broker(site, source):
    def notice(text):
        said.append(text)
        if site.process.poll() is not None:
            site.start(*["--no-worker"] * bool(site.behind))

    name, said = unique("data"), []
    with after(3, lambda: kill(site), site, name):
        added = add(site, name, source, notice=notice)
    assert (added.resumed_bytes, added.dataset.latest.number) == (3 * SEGMENT, 1)
    assert "Trying again" in said[0]
    assert "Resuming after the 384 KiB" in said[-1]
    eventually(site.workers)
    assert as_read(site, name) == {"data/big": sha256(source.read_bytes())}


def test_upload_that_gets_nowhere_is_given_up(site, source, monkeypatch):
    def unreachable(*_):
        tries.append(1)
        raise StrongroomError(Code.BROKER_UNREACHABLE, "The link was lost.")

    tries = []
    monkeypatch.setattr(sender, "stream", unreachable)
    with fails("BROKER_UNREACHABLE") as gave_up:
        add(site, unique("data"), source, patience=0.1)
    assert tries[1:]
    assert "same command" in gave_up.value.hint


def test_patience_starts_again_after_an_attempt_that_got_further(site, source, monkeypatch):
    def unreachable_once(*_):
        monkeypatch.setattr(sender, "stream", real)
        raise StrongroomError(Code.BROKER_UNREACHABLE, "The link was lost.")

    def cut_an_hour_later():
        clock.now += 3600
        raise StrongroomError(Code.BROKER_UNREACHABLE, "The link was lost.")

    name, real = unique("data"), sender.stream
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, sleep=lambda _: None)
    monkeypatch.setattr(sender, "time", clock)
    monkeypatch.setattr(sender, "stream", unreachable_once)
    with after(3, cut_an_hour_later, site, name):
        added = add(site, name, source)
    assert (added.resumed_bytes, added.dataset.latest.number) == (3 * SEGMENT, 1)

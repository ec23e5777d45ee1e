import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from strongroom import StrongroomError
from strongroom._agents import agent_versions, source_files
from strongroom_proto.v1 import agent_pb2
from strongroom_proto.v1 import dataset_pb2 as pb
from strongroom_proto.v1.upload_pb2 import UploadPart
from tests.broker.test_datasets import sealed_for
from tests.lifecycle.tools import described
from tests.site import eventually, fails, project, unique, write_files
from tests.storage.tools import QUOTA, add, interrupted, noise, sha256, stored, usage


def leave(site, who, room):
    """Reserves all the rest, with an upload that never goes on."""
    name = site.dataset(profile=who)
    size = QUOTA - usage(site, who).used_bytes - room
    header = {"dataset": name, "size_bytes": size, "resumable": {"attempt": "a"}}
    with fails("INVALID_ARGUMENT", "cut short"), site.connect(who) as broker:
        broker.datasets.CreateDatasetVersion(iter([pb.CreateDatasetVersionRequest(header=header)]))
    return name


def upload(site, who, name, sealed, before_commit=lambda: None, **header):
    """It does not say its size."""

    def requests():
        yield pb.CreateDatasetVersionRequest(header={"dataset": name, **header})
        yield pb.CreateDatasetVersionRequest(part={"file": "a"})
        yield pb.CreateDatasetVersionRequest(part={"data": sealed})
        before_commit()
        yield pb.CreateDatasetVersionRequest(part={"commit": True})

    with site.connect(who) as broker:
        broker.datasets.CreateDatasetVersion(requests())


def test_usage_is_the_bytes_stored_until_the_dataset_is_destroyed(site, do, who, tmp_path):
    before, name = sum(stored(site).values()), unique("data")
    write_files(tmp_path, {"a": noise(3), "b": noise(1.5), "c": b""})
    interrupted(2, site, name, tmp_path, who)
    (unfinished,) = usage(site, who).uploads
    assert unfinished.received_bytes == sum(stored(site).values()) - before
    add(site, name, tmp_path, who)
    assert usage(site, who).used_bytes == unfinished.reserved_bytes
    site.dataset(b"more", name, who, append=True)
    shown = do("storage", "usage", who, "--json")
    assert shown["used_bytes"] == shown["dataset_bytes"] == sum(stored(site).values()) - before
    assert ([it["name"] for it in shown["datasets"]], shown["uploads"]) == ([name], [])
    do("storage", "usage", "admin", "--as", who, code=3)
    do("dataset", "destroy", name, "--yes", "--as", who)
    assert "uses 0 bytes of 16 MiB" in do("storage", "usage", "--as", who).out


@pytest.mark.parametrize(
    "header", [{}, {"resumable": {"attempt": "a"}}], ids=["whole", "resumable"]
)
def test_quota_is_exact_to_the_byte_when_uploads_race(site, who, header):
    def attempt(number):
        try:
            given = names[number], sealed[number], together.wait
            return upload(brokers[number % 2], who, *given, **header)
        except StrongroomError as error:
            return error.code.name

    brokers = site, site.behind or site
    if site.behind:
        site.behind.take_profiles(site)
    names = [site.dataset(profile=who) for _ in range(4)]
    sealed, together = [sealed_for(site, it) for it in names], threading.Barrier(4, timeout=30)
    leave(site, who, room=3 * len(sealed[0]) - 1)
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(attempt, range(4)), key=str) == [None] * 2 + ["QUOTA_EXCEEDED"] * 2
    upload(site, who, names[0], sealed_for(site, names[0], bytes(149_999)))
    assert usage(site, who).used_bytes == QUOTA


def test_upload_that_cannot_fit_is_refused_before_its_data(site, do, who, tmp_path):
    def silent(*steps):
        yield from (pb.CreateDatasetVersionRequest(**it) for it in steps)
        refused.wait(30)

    hog, name, refused = leave(site, who, room=10_000), unique("data"), threading.Event()
    source = write_files(tmp_path, {"a": noise(2)})
    error = do("dataset", "add", name, source, "--as", who, "--json", code=1)["error"]
    assert (error["code"], "storage usage" in error["hint"]) == ("QUOTA_EXCEEDED", True)
    declared = [{"header": {"dataset": name, "size_bytes": 10_001}}]
    sent = [{"header": {"dataset": name}}, {"part": {"file": "a"}}, {"part": {"data": noise(1)}}]
    for steps in (declared, sent):
        with fails("QUOTA_EXCEEDED", "9.8 KiB left"), site.connect(who) as broker:
            broker.datasets.CreateDatasetVersion(silent(*steps))
    refused.set()
    do("storage", "abandon", hog, "--as", who)
    do("dataset", "add", name, source, "--as", who)


def test_outputs_count_against_their_caller_and_hide_their_size(site, who):
    def write(size):
        code = f"ctx.create('out', 'wb').write(bytes({size}))"
        return site.run(code, data, profile=who, outputs={"out": out})

    data, out = site.granted(outputs=True, caller=who), site.dataset()
    site.grant(out, site.scripted(), write=True, outputs=True, caller=who)
    leave(site, who, room=256 << 10)
    with fails("QUOTA_EXCEEDED", r"^\D+$"):
        write(300_000)
    assert described(site, out).latest.number == 1
    write(140_000)
    assert usage(site, who).output_bytes == 256 << 10
    with fails("QUOTA_EXCEEDED") as early:
        write(1)
    assert not site.record(early.value.run_id).HasField("attestation")


@pytest.mark.slow
def test_agents_files_count_once_and_a_cut_upload_keeps_the_large_ones(site, who, tmp_path):
    def send(name, **files):
        folder = project(tmp_path / name, name=f"{who}-{name}", files=files, include=[*files])
        with site.connect(who) as broker:
            return agent_versions.add_agent(broker, source_files.select(folder))

    def missing():
        with site.connect(who) as broker:
            request = agent_pb2.FindMissingFilesRequest(sha256=[sha256(model)])
            return broker.agents.FindMissingFiles(request).sha256

    def cut_short():
        for part in ({"file": "model"}, {"data": model}, {"file": "next"}):
            yield agent_pb2.CreateAgentVersionRequest(part=UploadPart(**part))
        eventually(lambda: not missing())

    model = os.urandom(2 << 20)
    assert missing()
    with fails("INVALID_ARGUMENT", "cut short"), site.connect(who) as broker:
        broker.agents.CreateAgentVersion(cut_short())
    assert usage(site, who).unfinished_bytes == len(model)
    send("one", model=model)
    send("two", model=model)
    used = usage(site, who)
    assert len(model) < used.agent_bytes == used.used_bytes < 2 * len(model)
    leave(site, who, room=5000)
    for files in ({"more": os.urandom(6000)}, {}):  # the second, by what its build adds
        with fails("QUOTA_EXCEEDED", "The agent needs"):
            send(unique("more"), **files)
    assert usage(site, who).agent_bytes == used.agent_bytes

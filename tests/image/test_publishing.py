"""Keeping secrets out of an image, and taking back a version that was added by mistake."""

import base64
import hashlib
import zipfile
from datetime import UTC, datetime
from pathlib import Path

import pytest

from strongroom import Client
from strongroom._agents import agent_versions, source_files
from strongroom_attestation.receipt.bundle import Period
from strongroom_host.broker.operations.unused_images import Needed
from strongroom_proto.v1 import agent_pb2, run_pb2
from strongroom_proto.v1.upload_pb2 import UploadPart
from tests.site import fails, pinned, project, unique, write_files

KEY = "AKIA" + "Q7" * 8
MAIN = "def main(ctx): return 1"


def digest_of(text):
    return hashlib.sha256(text.encode()).hexdigest()


def download(site, digest):
    with site.connect() as broker:
        request = agent_pb2.DownloadImageFileRequest(sha256=digest)
        return b"".join(piece.data for piece in broker.agents.DownloadImageFile(request))


def test_what_a_parent_or_a_nested_gitignore_lists_is_not_published(do, tmp_path):
    write_files(tmp_path, {".git/HEAD": "", ".gitignore": "*.csv"})
    files = {"rows.csv": "Ann", "conf/.gitignore": "aws", "conf/aws": KEY, "conf/rules": ""}
    folder = project(tmp_path / "agents/one", name=(name := unique("agent")), files=files)
    assert "lists them: rows.csv, conf/aws." in do("agent", "add", folder).text
    exported = do("agent", "export", name, "out", "--json")["files"]
    assert set(exported) == {"agent.py", "pyproject.toml", "conf/rules"}


def test_link_publishes_nothing_that_is_left_out_under_its_own_name(do, tmp_path):
    files = {".gitignore": "data/", "data/rows": "Ann", "data/rules": "", ".token": "", "a.env": ""}
    name, include = unique("agent"), ["/data/rules", "/asked"]
    folder = project(tmp_path / "one", name=name, files=files, include=include)
    links = {"rows": "data/rows", "token": ".token", "settings": "a.env"}
    for link, target in (links | {"rules": "data/rules", "asked": ".token"}).items():
        (folder / link).symlink_to(target)
    assert "lists them: rows, data/rows." in do("agent", "add", folder).text
    exported = do("agent", "export", name, "out", "--json")["files"]
    assert set(exported) == {"agent.py", "pyproject.toml", "data/rules", "rules", "asked"}
    write_files(folder, {"venv/pyvenv.cfg": "", "venv/pip.conf": ""})
    (folder / "pip").symlink_to("venv/pip.conf")
    assert "pip is not a plain file within" in do("agent", "add", folder, code=2).text


@pytest.mark.parametrize(
    ("content", "place"),
    [
        (f"\n\nKEY = '{KEY}'", "line 3"),
        (f"key: {KEY}".encode("utf-16"), "line 1"),
        (b"key: " + base64.b64encode(f"aws_access_key_id = {KEY}".encode()), "encoded"),
        ("\n" * ((2 << 20) - 9) + KEY, "line 2,097,144"),
    ],
    ids=["plain", "wide", "base64", "across two pieces"],
)
def test_secret_is_refused_by_the_command_and_by_the_broker(site, do, tmp_path, content, place):
    folder = project(tmp_path, name=(name := unique("agent")), files={"conf/cloud": content})
    stored = set((site.home / "broker/images").iterdir())
    said = do("agent", "add", folder, code=2).text
    assert f"'conf/cloud' ({place})" in " ".join(said.split())
    assert KEY not in said
    assert set((site.home / "broker/images").iterdir()) == stored
    with fails("INVALID_ARGUMENT", "key or token in 'conf/cloud'"), site.connect() as broker:
        agent_versions.add_agent(broker, source_files.select(folder))
    do("agent", "show", name, code=2)


def test_author_can_say_that_one_file_is_only_a_sample(do, tmp_path):
    folder = project(tmp_path, files={"sample": KEY, "real": KEY}, not_secret=["sample"])
    assert "'sample'" not in do("agent", "add", folder, code=2).text
    (folder / "real").unlink()
    do("agent", "add", folder)


def test_deleted_version_is_gone_though_a_run_of_it_was_refused(site, do):
    name, rows, data = unique("agent"), unique("customer rows"), site.dataset()
    old, new = site.agent(MAIN, name=name), site.agent(MAIN, name=name, files={"rows.csv": rows})
    with fails("POLICY_REFUSED") as refused:
        site.run("", data, new)
    request = do("grant", "request", data, "--agent", pinned(new), "--to", "admin", "--json")
    before = do("storage", "usage", "--json")["agent_bytes"]
    do("agent", "delete", name, code=2)
    do("agent", "delete", pinned(new), "--as", site.identity("author").name, code=3)
    assert download(site, digest_of(rows)) == rows.encode()

    done = do("agent", "delete", f"{name}@{new.mrenclave[:8]}", "--json")
    assert done["kept_files"] == ["agent.py", "pyproject.toml"]
    assert not (site.home / "broker/images" / digest_of(rows)).exists()
    for digest in (digest_of(rows), new.image):
        with fails("NOT_FOUND"):
            download(site, digest)
    for attempt in (lambda: site.run("", data, new), lambda: site.grant(data, new)):
        with fails("NOT_FOUND"):
            attempt()
    assert [row["mrenclave"] for row in do("agent", "list", name, "--json")["agents"]] == [
        old.mrenclave
    ]
    assert int(do("storage", "usage", "--json")["agent_bytes"]) < int(before)
    assert request["requests"][0]["id"] not in do("requests", "list").text
    assert refused.value.run_id in str(do("runs", "list", "--agent", name, "--json"))
    assert "agent.deleted" in str(do("log", "list", "--agent", name, "--json"))

    site.grant(data, old)
    assert site.run("", data, name).result == 1
    do("trust", "export", "trust")
    do("audit", "export", "bundle.zip", "--from", "2020-01-01")
    do("verify", "bundle.zip", "--trust", "trust")
    with zipfile.ZipFile("bundle.zip") as bundle:
        assert f"receipts/{refused.value.run_id}.json" in bundle.namelist()
        assert f"images/{old.image}" in bundle.namelist()
    do("agent", "delete", pinned(old), code=1)
    assert site.run("", data, name).result == 1


def test_copy_that_outlives_a_deletion_is_not_handed_out_until_it_is_uploaded_again(site, do):
    name, rows = unique("agent"), unique("customer rows")
    agent = site.agent(MAIN, name=name, files={"rows.csv": rows})
    do("agent", "suspend", pinned(agent))
    do("agent", "delete", pinned(agent))
    write_files(site.home / "broker/images", {digest_of(rows): rows})  # as in another's cache
    with fails("NOT_FOUND"):
        download(site, digest_of(rows))
    Request, steps = agent_pb2.CreateAgentVersionRequest, []
    for file in project(Path("other")).iterdir():
        steps += [UploadPart(file=file.name), UploadPart(data=file.read_bytes())]
    named = Request(stored={"path": "rows.csv", "sha256": digest_of(rows)})
    parts = (Request(part=part) for part in (*steps, UploadPart(commit=True)))
    with fails("NOT_FOUND", "no file for 'rows.csv'"), site.connect() as broker:
        broker.agents.CreateAgentVersion(iter([named, *parts]))
    assert "has been deleted" in do("agent", "show", name, code=2).text
    do("agent", "rebuild", "--stale")

    again = site.agent(MAIN, name=name, files={"rows.csv": rows})
    assert (again.mrenclave, again.suspended) == (agent.mrenclave, True)
    assert download(site, digest_of(rows)) == rows.encode()


def test_deletion_ends_what_was_waiting_to_use_the_version(site, do):
    agent, data, approver = site.agent(), site.dataset(), site.identity("approver").name
    site.grant(data, agent, need_approval=["run"], approvers=[approver])
    do("pool", "set", agent.name, "--ceiling", 1)
    spec = run_pb2.RunSpec(agent=pinned(agent), inputs={"data": data})
    with site.connect() as broker, Client(home=site.home) as client:
        waiting = broker.runs.CreateRun(run_pb2.CreateRunRequest(spec=spec)).run
        session = client.session(pinned(agent), inputs={"data": data})
        assert do("agent", "delete", pinned(agent), "--json")["stopped_runs"] == [waiting.id]
        with fails("NOT_FOUND", "session has ended.*deleted"):
            session.call()
    assert "deleted" in site.ended(waiting.id).error.message
    assert agent.name not in do("pool", "list").text
    do("revoke", data, "--agent", agent.name)


@pytest.mark.parametrize(("second", "needed"), [("run.refused", False), ("run.released", True)])
def test_bundle_needs_a_deleted_image_if_it_was_released_to(second, needed):
    period = Period(datetime(2020, 1, 1, tzinfo=UTC), datetime(2030, 1, 1, tzinfo=UTC))
    run = {"receipt": "run-1", "time": "2025-01-01T00:00:00Z"}
    period.read(run | {"kind": "run.created", "after": None, "image": "i", "mrenclave": "m"})
    period.read(run | {"kind": second, "after": 0})
    period.read({"kind": "agent.deleted", "image": "i"})
    assert bool(period.images) == needed


def test_chores_stop_keeping_what_a_deleted_version_needed(site, do):
    agent = site.agent(files={"rows.csv": (rows := unique("rows"))})
    with site.opened() as opened:
        assert digest_of(rows) in (needed := Needed(opened.store, opened.bases))()
        with opened.store.images.locked():  # as during a build
            do("agent", "delete", pinned(agent))
        assert digest_of(rows) not in needed()

"""Under a quorum, no owner alone chooses the data or learns what it is."""

from pathlib import Path

import pytest

from strongroom import StrongroomError
from strongroom._datasets import sender
from strongroom_attestation.mandate import sha256
from strongroom_host.broker.core.records.governance import Proposal
from strongroom_proto.errors import Code
from strongroom_proto.v1.dataset_pb2 import ListDatasetFilesRequest
from strongroom_wire.age.keys import Identity
from tests.site import LONG_AGO, eventually, fails, write_files
from tests.storage.tools import SEGMENT, add, noise, stored, tidy, usage

READ = "return {path: ctx.open(path).read() for path in ctx.files('data')}"


@pytest.fixture
def data(site, shared, do):
    """It has a.csv from ann, a quorum of 2, and a grant to app."""
    made = shared(granted=True)
    do("bob", "dataset", "adopt", made.name, "--yes")
    made.read = lambda: site.run(READ, made.name, profile="app").result

    def upload(who, files, *options, **expected):
        folder = write_files(Path(sha256(repr(files))), files)
        return do(who, "dataset", "add", made.name, folder, *options, **expected)

    made.upload = upload
    return made


def test_upload_is_served_only_once_the_quorum_has_signed(site, do, data, command):
    before, key = data.read(), Identity.generate(post_quantum=True).recipient().encode()
    made = data.upload("bob", {"private-name": "new"}, "--recovery", key)
    assert (made["passed"], made["signers"], made["version"]) == (False, ["bob"], 1)
    assert data.read() == before
    with fails("NOT_FOUND"):
        site.run(READ, f"{data.name}@2", profile="app")

    shown = do("ann", "proposals", "show", made["proposal"], text=True)
    assert "takes the place of version 1, with 1 file and 3 bytes" in shown
    listing = shown.partition("  strongroom ")[2].splitlines()[0].split()
    assert do("ann", *listing)["files"] == [{"path": "private-name", "size_bytes": 3}]
    do("cy", "dataset", "files", f"{site.dataset(profile='cy')}@{made['proposal']}", code=2)
    assert data.sign("ann", made["proposal"])["passed"]
    run = site.run(READ, data.name, profile="app")
    assert run.result == {"data/private-name": "new"}
    assert [*do("bob", "dataset", "recover", data.name, "sealed")["files"]] == ["private-name"]

    do("app", "runs", "receipt", run.run_id, "receipt")
    do("admin", "trust", "export", "trust")
    assert "signed by 2 of 3" in command("verify", "receipt", "--trust", "trust", site=site).text


def test_append_waits_too_and_a_later_version_voids_an_upload(do, data):
    appended = data.upload("bob", {"b.csv": "more"}, "--append")
    stale = data.upload("bob", {"c.csv": "other"})["proposal"]
    assert [*data.read().values()] == ["data"]
    assert data.sign("cy", appended["proposal"])["passed"]
    assert data.read() == {"data/a.csv": "data", "data/b.csv": "more"}
    assert "has been added since" in do("ann", "proposals", "show", stale, code=1)["message"]


def test_upload_of_an_owner_who_is_then_revoked_cannot_pass(site, shared, do):
    owner = site.identity("owner").name
    data = shared(others=["bob", owner])
    do(owner, "dataset", "adopt", data.name, "--yes")
    Path("rows").write_text("rows")
    proposal = do(owner, "dataset", "add", data.name, "rows")["proposal"]
    do("admin", "identity", "revoke", owner)
    assert "revoked" in do("ann", "proposals", "show", proposal, code=1)["message"]


@pytest.mark.parametrize("how", ["withdrawn", "lapsed", "removed", "destroyed"])
def test_upload_that_does_not_pass_goes_with_its_files_and_its_charge(site, do, data, how):
    tidy(site, "expired")
    files, charged = stored(site), usage(site, "bob").used_bytes
    proposal = data.upload("bob", {"a": "one", "b": "two"})["proposal"]
    tidy(site, "expired", "unclaimed")
    added = stored(site).keys() - files.keys()
    assert len(added) == 2
    assert usage(site, "bob").used_bytes > charged
    if how == "withdrawn":
        do("bob", "proposals", "withdraw", proposal)
    elif how == "lapsed":
        site.change(Proposal, {"id": proposal}, expires=LONG_AGO)
    elif how == "removed":
        data.sign("cy", do("ann", "dataset", "owners", data.name, "--remove", "bob")["proposal"])
    else:
        data.sign("cy", do("ann", "dataset", "destroy", data.name, "--yes")["proposal"])
    tidy(site, "expired")
    eventually(lambda: not added & stored(site).keys())
    assert usage(site, "bob").used_bytes == charged


def test_large_upload_whose_answer_is_lost_makes_one_proposal(site, do, data, monkeypatch):
    monkeypatch.setattr(sender, "SEGMENT", SEGMENT)
    real = sender.stream

    def losing(*arguments):
        real(*arguments)
        raise StrongroomError(Code.BROKER_UNREACHABLE, "The answer was lost.")

    monkeypatch.setattr(sender, "stream", losing)
    Path("big").write_bytes(content := noise(3.5))
    added = add(site, data.name, Path("big"), "bob", patience=5)
    listed = do("ann", "proposals", "list", "--dataset", data.name)["proposals"]
    assert [proposal["id"] for proposal in listed] == [added.proposal]
    assert added.uploaded_bytes == len(content)
    assert [data.sign(who, added.proposal)["passed"] for who in ("ann", "bob")] == [False, True]
    code = "import hashlib; return hashlib.sha256(ctx.open('data', 'rb').read()).hexdigest()"
    assert site.run(code, data.name, profile="app").result == sha256(content)


@pytest.mark.ordinary("Under a quorum, a sealed broker gives nobody a hash")
def test_only_its_uploader_is_given_a_files_hash(site, data):
    def hashes(who, version=""):
        request = ListDatasetFilesRequest(dataset=data.name + version)
        with site.connect(who) as broker:
            files = broker.datasets.ListDatasetFiles(request).files
        return [segment.sha256 for file in files for segment in file.segments]

    proposal = data.upload("bob", {"b.csv": "more"}, "--append")["proposal"]
    assert hashes("cy", f"@{proposal}") == [""]
    data.sign("ann", proposal)
    assert [hashes(who) for who in ("ann", "bob", "cy")] == [
        [sha256("data"), ""],
        ["", sha256("more")],
        ["", ""],
    ]
    for guess in ("data", "wrong"):
        refusal = data.upload("bob", {"a.csv": guess}, "--append", code=2)
        assert "Another owner uploaded" in refusal["message"]
    assert data.upload("bob", {"b.csv": "more rows"}, "--append")["uploaded_bytes"] == 5

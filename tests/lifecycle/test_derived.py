"""What destroying a dataset does to all that runs made from it, and what retention holds back."""

import json
import shutil
from pathlib import Path

import pytest

from strongroom import Client
from strongroom_host.broker.core.catalog import datasets
from strongroom_host.broker.core.governance import destruction
from strongroom_host.broker.core.records.catalog import Dataset
from strongroom_host.broker.core.records.governance import Proposal
from strongroom_host.broker.core.records.installation import Hold
from strongroom_host.broker.data.files import of_inputs
from strongroom_proto.v1 import lifecycle_pb2 as pb
from strongroom_proto.v1 import run_pb2
from tests.lifecycle.tools import described, failing, found_on_disk, logged, share, traces_of
from tests.site import LONG_AGO, Site, eventually, fails, pinned, unique

pytestmark = pytest.mark.slow

ROWS = "GB33BUKB20201555555555,1250.00\n"
COPY = "ctx.create('out').write(ctx.open('data').read())"
READ = "return ctx.open('data').read()"
PAST = "2020-01-01 00:00:00.000000"


@pytest.fixture
def ledger(site, do):
    """Makes a dataset, or opens one, to runs, outputs and downloads."""

    def make(name=None):
        name = name or site.dataset(ROWS.encode())
        site.grant(name, site.scripted(), outputs=True, write=True, passed=["iban"])
        do("grant", name, "--agent", pinned(site.scripted()), "--get", "outputs")
        return name

    return make


@pytest.fixture
def copy_of(site, do, ledger):
    def make(source, **more):
        do("dataset", "create", name := unique("copy"))
        site.run(COPY, {"data": source, **more}, outputs={"out": ledger(name)})
        return name

    return make


@pytest.fixture
def download(do):
    """The text, or the refusal."""

    def get(version, code=0):
        said = do("dataset", "get", version, path := Path(unique("got")), "--json", code=code)
        assert path.exists() == (not code)
        return said["error"] if code else path.read_text()

    return get


def files_of(site, name, number=1):
    """Samples of a version's keys and ciphertext."""
    query = "SELECT wrapped_secrets, blob FROM segments WHERE dataset_id = ? AND version = ?"
    ((keys, blob),) = site.sql(query, described(site, name).id, number)
    return {keys[-24:], (site.home / "broker/datasets" / blob).read_bytes()[-24:]}


def end_retention(site, name):
    site.change(Dataset, {"name": name}, keep_until=LONG_AGO)


def erasures(site, done):
    return len(logged(site, "dataset.erased", dataset=done["id"]))


def test_copies_go_with_their_source_and_other_versions_stay(site, do, ledger, copy_of, download):
    source, other = ledger(), ledger()
    second = copy_of(copy := copy_of(source))
    site.run("ctx.create('out').write('unrelated')", other, outputs={"out": copy})
    traces = files_of(site, copy) | files_of(site, second)
    assert (download(second), found_on_disk(site, traces)) == (ROWS, traces)
    live = site.begin("import time; time.sleep(60)", second)
    charged = do("storage", "usage", "--json")["output_bytes"]

    warning = do("dataset", "destroy", source, code=2).text
    assert all(said in warning for said in (f"{copy}@1", f"{second}@1", "--keep-derived"))
    done = do("dataset", "destroy", source, "--yes", "--json")
    assert done["erased_versions"] == sorted([f"{copy}@1", f"{second}@1"])
    assert (done["descendants"], done["stopped_runs"], done["erased"]) == ([], [live], True)
    assert not found_on_disk(site, traces)
    for version in done["erased_versions"]:
        refusal = download(version, code=3)
        assert (refusal["code"], done["name"] in refusal["message"]) == ("DESTROYED", True)
    with fails("DESTROYED", "is erased"):
        site.run(READ, second)
    assert download(copy) == "unrelated"
    versions = do("dataset", "show", copy, "--json")["versions"]
    assert [bool(version["erase_time"]) for version in versions] == [False, True]
    listed = {row["name"]: row for row in do("dataset", "list", "--json")["datasets"]}
    assert [bool(listed[name]["erase_time"]) for name in (copy, second)] == [False, True]
    assert do("storage", "usage", "--json")["output_bytes"] == charged - 2 * 65536
    (entry,) = logged(site, "dataset.destroyed", dataset=done["id"])
    assert entry["derived"] == {described(site, name).id: [[1, 1]] for name in (copy, second)}

    do("dataset", "destroy", done["name"], "--keep-derived", "--yes", code=3)
    site.run(COPY, other, outputs={"out": second})
    assert download(second) == ROWS
    do("log", "verify")


def test_owner_reads_that_a_version_was_erased_but_not_what_else_was(site, do, ledger):
    owner, source, copy = site.identity("owner").name, ledger(), unique("copy")
    do("dataset", "create", copy, "--as", owner)
    site.grant(copy, site.scripted(), owner, caller="admin", write=True)
    site.run(COPY, source, outputs={"out": copy})
    do("dataset", "destroy", source, "--yes")
    entries = do("log", "list", "--dataset", copy, "--as", owner, "--json")["entries"]
    kinds = [entry["kind"] for entry in entries]
    assert (kinds.count("versions.erased"), "dataset.destroyed" in kinds) == (1, False)


def test_what_was_kept_can_be_erased_later_with_its_runs_and_sessions(
    site, do, ledger, copy_of, download
):
    copy = copy_of(source := ledger())
    done = do("dataset", "destroy", source, "--keep-derived", "--yes", "--json")
    assert (done["descendants"], done["erased_versions"]) == ([f"{copy}@1"], [])
    assert download(copy) == ROWS
    assert "are kept" in do("dataset", "show", done["name"]).out
    with Client(home=site.home) as client:
        session = client.session(pinned(site.scripted()), inputs={"data": copy})
        later = session.call({"code": READ})
        assert site.read(later.run_id, "result")
        traces = files_of(site, copy) | traces_of(site, done["name"])
        again = do("dataset", "destroy", done["name"], "--yes", "--json")
        assert (again["name"], again["erased_runs"]) == (done["name"], 1)
        with fails("DESTROYED"):
            session.call({"code": READ})
    assert not found_on_disk(site, traces)
    assert download(copy, code=3)["code"] == "DESTROYED"
    with fails("DESTROYED"):
        site.read(later.run_id, "result")


def test_copies_close_at_the_date_unless_the_owner_chose_to_keep_them(
    site, do, ledger, copy_of, download
):
    doomed, spared = copy_of(first := ledger()), copy_of(second := ledger())
    traces = files_of(site, doomed)
    do("dataset", "retain", second, "--destroy-after", "never", "--keep-derived", code=2)
    assert "are destroyed with it" in do("dataset", "retain", first, "--destroy-after", "1d").out
    do("dataset", "retain", second, "--destroy-after", "1d", "--keep-derived")
    stored = site.run(READ, doomed)
    with failing(site, "INSERT ON log WHEN NEW.kind = 'dataset.destroyed'"):
        for name in (first, second):
            site.change(Dataset, {"name": name}, destroy_after=LONG_AGO)
        assert "is closed" in download(doomed, code=3)["message"]
        with fails("DESTROYED"):
            site.read(stored.run_id, "result")
        assert download(spared) == ROWS
    eventually(lambda: logged(site, "dataset.destroyed", name=second))
    eventually(lambda: not found_on_disk(site, traces))
    assert download(spared) == ROWS


def test_caller_cannot_erase_a_retained_run_by_destroying_a_dataset_of_their_own(
    site, do, ledger, copy_of, download
):
    retained, own = ledger(), ledger()
    do("dataset", "retain", retained, "--keep-until", "2090-01-01", "--yes")
    joint, alone = site.run(READ, {"data": retained, "own": own}), site.run(READ, own)
    copy = copy_of(retained, own=own)
    spec = site.spec("import time; time.sleep(60)", retained)
    spec.inputs["own"] = own
    with site.connect() as broker:
        live = broker.runs.CreateRun(run_pb2.CreateRunRequest(spec=spec)).run.id
    eventually(lambda: site.record(live).state == run_pb2.RUN_STATE_RUNNING)
    ((result,),) = site.sql(
        "SELECT wrapped FROM run_contents WHERE owner = ? AND name = 'result'", joint.run_id
    )
    traces = files_of(site, copy) | {result[-24:]}

    done = do("dataset", "destroy", own, "--yes", "--json")
    assert (done["erased_runs"], done["retained_runs"], done["retained_by"]) == (1, 3, [retained])
    assert (done["retained_versions"], done["erased_versions"]) == ([f"{copy}@1"], [])
    assert site.record(live).error.reason == "DESTROYED"
    eventually(lambda: not site.enclaves())
    assert found_on_disk(site, traces) == traces
    assert json.loads(site.read(joint.run_id, "result")) == ROWS
    assert site.read(joint.run_id, "disclosure")
    with fails("DESTROYED"):
        site.read(alone.run_id, "result")
    assert "is closed" in download(copy, code=3)["message"]

    end_retention(site, retained)
    eventually(lambda: erasures(site, done) == 2)
    assert not found_on_disk(site, traces)
    assert logged(site, "retained.erased", dataset=done["id"], runs=3)
    with fails("DESTROYED"):
        site.read(joint.run_id, "result")
    assert site.run(READ, retained).result == ROWS


def test_retaining_a_copy_keeps_its_bytes_but_does_not_keep_it_open(
    site, do, ledger, copy_of, download
):
    copy = copy_of(source := ledger())
    do("dataset", "retain", copy, "--keep-until", "2090-01-01", "--yes")
    done = do("dataset", "destroy", source, "--yes", "--json")
    assert (done["retained_versions"], done["retained_by"]) == ([f"{copy}@1"], [copy])
    assert download(copy, code=3)["code"] == "DESTROYED"
    do("dataset", "destroy", done["name"], "--keep-derived", "--yes")
    assert download(copy) == ROWS


def test_hold_after_a_restore_retains_as_a_date_does(site, do, ledger):
    held, own = ledger(), ledger()
    joint = site.run(READ, {"data": held, "own": own})
    site.transact(lambda tx: tx.put(Hold(datasets.named(tx, held).id, LONG_AGO, LONG_AGO)))
    done = do("dataset", "destroy", own, "--yes", "--json")
    assert site.sql("SELECT 1 FROM run_contents WHERE owner = ?", joint.run_id)
    site.forget(Hold)
    eventually(lambda: erasures(site, done) == 2)
    assert not site.sql("SELECT 1 FROM run_contents WHERE owner = ?", joint.run_id)


def test_owner_destroys_no_dataset_that_was_not_shown(site, ledger, copy_of):
    first = copy_of(source := ledger())
    with site.connect() as broker:
        plan = broker.lifecycle.DestroyDataset(
            pb.DestroyDatasetRequest(dataset=source, dry_run=True)
        )
    second = copy_of(first)
    with fails("CONFLICT", second), site.connect() as broker:
        broker.lifecycle.DestroyDataset(pb.DestroyDatasetRequest(dataset=source, shown=plan.shown))


@pytest.mark.parametrize("choice", [[], ["--keep-derived"]], ids=["erase", "keep"])
def test_signers_are_shown_what_was_derived_and_its_fate(
    site, do, ledger, copy_of, download, choice
):
    first, bank = copy_of(source := ledger()), site.identity("owner")
    share(site, source, bank)
    do("dataset", "owners", source, "--quorum", 2)

    def propose():
        return do("dataset", "destroy", source, *choice, "--yes", "--json")

    def sign(proposed, code=0):
        return do("proposals", "sign", proposed["digest"], "--as", bank.name, "--json", code=code)

    stale = propose()
    second = copy_of(source)
    assert second in do("proposals", "show", stale["proposal"], "--as", bank.name, code=1).text
    dated = do("dataset", "retain", source, "--destroy-after", "9d", *choice, "--json")
    for proposed in (dated, current := propose()):
        shown = do("proposals", "show", proposed["proposal"], "--as", bank.name).out
        fate = "stay usable" if choice else "go too"
        assert all(said in shown for said in (f"1 in {first}", f"1 in {second}", fate))
    site.run(COPY, source, outputs={"out": first})  # which does not stall it
    assert sign(current)["passed"]
    if choice:
        assert download(first) == ROWS
    else:
        assert download(first, code=3)["code"] == "DESTROYED"
        (entry,) = logged(site, "dataset.destroyed", name=source)
        assert entry["derived"][described(site, first).id] == [[1, 2]]


def test_proposal_of_an_earlier_release_still_keeps_what_was_derived(
    site, do, ledger, copy_of, download
):
    copy, bank = copy_of(source := ledger()), site.identity("owner")
    share(site, source, bank)
    do("dataset", "owners", source, "--quorum", 2)
    proposal = do("dataset", "destroy", source, "--yes", "--json")["proposal"]
    site.change(Proposal, {"id": proposal}, detail={})
    digest = do("proposals", "show", proposal, "--json")["digest"]
    signed = [
        do("proposals", "sign", digest, "--as", who, "--json") for who in ("admin", bank.name)
    ]
    assert signed[-1]["passed"]
    assert download(copy) == ROWS


@pytest.mark.parametrize("column", ["destroyed", "destroy_after"])
def test_upgrade_keeps_what_an_earlier_release_promised_to_keep(tmp_path, column):
    old = Site(tmp_path)
    shutil.copytree(Path(__file__).parents[1] / "formats/1/home", old.home)
    old.sql(f"UPDATE datasets SET {column} = ? WHERE name = 'ledger'", PAST)
    with old.opened() as opened:
        opened.run(destruction.destroy_one_that_is_due)
        inputs = {"data": opened.run(datasets.resolve, "flagged")}
        assert len(opened.run(of_inputs, opened.keys, inputs).segments) == 1
        assert not opened.run(datasets.named, "notes").keep_derived

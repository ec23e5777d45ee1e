import hashlib
import json
import os
import random
import subprocess
from pathlib import Path

import pytest

from strongroom import Client
from strongroom_host.broker.core.records.catalog import Dataset
from strongroom_proto.v1 import dataset_pb2, run_pb2
from strongroom_proto.v1.upload_pb2 import UploadPart
from tests.audit.forging import forged
from tests.broker.test_datasets import file, upload
from tests.lifecycle.tools import described
from tests.outside import script, serving
from tests.shared import program
from tests.site import eventually, fails, pinned, project, unique

pytestmark = pytest.mark.slow

ROWS = b"GB33BUKB20201555555555,1250.00\n"
COPY = 'ctx.create("out", "wb").write(ctx.open("data", "rb").read())'
READ = 'return ctx.open("data").read()'
COUNT = """
try:
    count = int(ctx.open("data").read())
except FileNotFoundError:
    count = 0
print(count + 1, file=ctx.create("data"))
return count + 1
"""


@pytest.fixture
def made(site, target):
    """A ledger, the dataset that a run copied it to, and that run."""
    ledger, copy = site.granted(ROWS, outputs=True), target()
    return ledger, copy, site.run(COPY, ledger, outputs={"out": copy})


def staged(site):
    return list((site.home / "broker/datasets/incoming").iterdir())


@pytest.mark.each_backend
def test_output_of_any_size_comes_back_as_it_was_written(site, target, get):
    ledger, out = site.granted(outputs=True), target()
    sizes = [0, 1, 65535, 65536, 65537, 131072, (3 << 20) + 5]
    code = f"""
        import random
        for size in {sizes}:
            file = ctx.create(f"out/sizes/{{size}}", "wb")
            data = random.Random(size).randbytes(size)
            file.write(data[:7]), file.write(data[7:])
        ctx.create("out/excel.txt", encoding="UTF-16").write("é")
        with ctx.create("out/Zoë.csv") as text:
            text.write("Zoë\\r\\n")
    """
    assert site.run(code, ledger, outputs={"out": out}).outputs == {"out": f"{out}@1"}
    folder = get(out, ledger, out)
    for size in sizes:
        assert (folder / f"sizes/{size}").read_bytes() == random.Random(size).randbytes(size)
    assert (folder / "excel.txt").read_bytes() == "é".encode("utf-16")
    assert (folder / "Zoë.csv").read_bytes() == "Zoë\r\n".encode()
    assert site.run('return ctx.open("data/Zoë.csv").read()', out).result == "Zoë\n"


def test_output_is_an_age_file_and_nothing_of_it_is_stored_in_the_clear(site, target, do):
    ledger, out = site.granted(ROWS, outputs=True), target()
    code = 'row = ctx.open("data").read(); ctx.create("out/" + row.strip()).write(row * 5000)'
    site.run(code, ledger, outputs={"out": out})
    shown = do("dataset", "show", out, "--json")
    assert (shown["size_bytes"], shown["file_count"], shown["folder"]) == (None, None, None)
    with fails("ACCESS_REFUSED", "cannot be listed"), site.connect() as broker:
        broker.datasets.ListDatasetFiles(dataset_pb2.ListDatasetFilesRequest(dataset=out))
    stored = [
        *(site.home / "broker").glob("broker.db*"),
        *(site.home / "broker/datasets").iterdir(),
    ]
    assert not [it for it in stored if it.is_file() and ROWS[:22] in it.read_bytes()]

    ((blob, wrapped),) = site.sql(
        "SELECT blob, wrapped FROM segments JOIN wrapped_keys ON owner = dataset_id AND owner = ?",
        shown["id"],
    )
    with site.opened() as opened:
        Path("key").write_bytes(opened.keys.keyring.unwrap(wrapped, "dataset key", shown["id"]))
    sealed = site.home / "broker/datasets" / blob
    assert hashlib.sha256(sealed.read_bytes()).hexdigest() == blob
    tried = subprocess.run([program("age"), "-d", "-i", "key", sealed], capture_output=True)
    assert (tried.stdout, b"no identity matched" in tried.stderr) == (b"", True)


def test_owner_of_the_target_cannot_upload_its_stored_output_to_shed_the_ancestors(site, made):
    query = "SELECT blob FROM segments WHERE dataset_id = ?"
    ((blob,),) = site.sql(query, described(site, copy := made[1]).id)
    stored = (site.home / "broker/datasets" / blob).read_bytes()
    with fails("WRONG_KEY"):
        upload(site, copy, *file(stored), UploadPart(commit=True))


def test_writing_needs_the_permit_of_each_input_and_of_the_target(site, do):
    ledger, agent = site.granted(ROWS), pinned(site.scripted())
    with fails("NOT_FOUND") as caught:
        site.run(COPY, ledger, outputs={"out": "nowhere"})
    assert "dataset create" in caught.value.hint
    out = site.dataset()
    for name in (ledger, out):
        site.set_policy(name, "permit (principal, action, resource);")
    for name, option in ((ledger, "--outputs"), (out, "--write")):
        with fails("POLICY_REFUSED", name) as caught:
            site.run(COPY, ledger, outputs={"out": out})
        assert f"grant {name} --agent {agent} {option}" in caught.value.hint
        do("grant", name, "--agent", agent, option)
    assert site.run(COPY, ledger, outputs={"out": out}).outputs == {"out": f"{out}@2"}
    with fails("POLICY_REFUSED", "to be written"):
        site.run(COPY, ledger, outputs={"out": ledger})


def test_second_agent_cannot_launder_what_the_first_wrote(site, do, made, other, target, get):
    ledger, copy, _ = made
    site.grant(copy, other, outputs=True)
    with fails("POLICY_REFUSED", f"'{ledger}'.*governs everything that is made from") as caught:
        site.run(READ, copy, other)
    assert "--derived" in caught.value.hint

    site.grant(ledger, other, derived=True, outputs=True, max_result_bytes=8)
    with fails("POLICY_REFUSED", "not the dataset itself"):
        site.run("", ledger, other)
    site.run(COPY, copy, other, outputs={"out": (again := target(other))})
    with fails("POLICY_REFUSED", f"'{ledger}' refuses the result"):
        site.run(READ, again, other)
    assert ledger in get(again, again, copy, agent=other, code=3)
    assert get(again, ledger, agent=other) == ROWS

    do("revoke", ledger, "--agent", other.name)
    with fails("POLICY_REFUSED", ledger):
        site.run("", again, other)
    assert ledger in get(again, code=3)


def test_ancestor_binds_calls_diagnostics_and_live_runs(site, do, made, other):
    ledger, copy, _ = made
    owner = site.identity("owner").name
    site.grant(ledger, other, derived=True, diagnostics=False)
    with serving() as server:
        do("destination", "add", api := unique("api"), server.url)
        site.grant(copy, other, destinations=[api])
        run = site.run(script(f"print('row'); return call({server.url!r})"), copy, other)
        do("destination", "remove", api)
        assert ledger in json.dumps(run.result)
        assert not server.seen
    with fails("POLICY_REFUSED", ledger):
        site.read(run.run_id, "diagnostics")
    with fails("NOT_FOUND"):
        site.record(run.run_id, owner)

    live = site.begin("import time; time.sleep(60)", copy)
    do("revoke", ledger, "--agent", site.scripted().name)
    assert site.ended(live).state == run_pb2.RUN_STATE_REFUSED


def test_getting_outputs_and_getting_uploads_are_separate_permits(site, do, made, get):
    ledger, copy, _ = made
    site.set_policy(anything := site.dataset(), "permit (principal, action, resource);")
    assert "--get uploads" in get(anything, code=3)
    for name in (ledger, copy):
        do("grant", name, "--get", "uploads")
    assert get(ledger) == ROWS
    assert "--get outputs" in get(copy, code=3)
    do("revoke", ledger, "--to", "admin")
    assert get(copy, ledger, copy) == ROWS
    assert "--get uploads" in get(ledger, code=3)
    assert site.log()[-1]["kind"] == "call.refused"


def test_download_overwrites_nothing_and_leaves_nothing_when_damaged(site, do, made, get):
    ledger, copy, _ = made
    assert get(copy, ledger, copy) == ROWS
    Path("mine").write_text("mine")
    do("dataset", "get", copy, "mine", code=2)
    do("dataset", "get", copy, "new", "--disclosure", "mine", code=2)
    assert Path("mine").read_text() == "mine"
    with Client(home=site.home) as client:
        client.download(f"{copy}@1", "theirs")
    assert Path("theirs").read_bytes() == ROWS
    query = "SELECT blob FROM segments WHERE dataset_id = ?"
    blob = (
        site.home
        / "broker/datasets"
        / site.sql(query, site.records(Dataset, name=copy)[0].id)[0][0]
    )
    blob.chmod(0o600), os.truncate(blob, blob.stat().st_size - 1)
    assert "damaged" in get(copy, code=1)


def test_written_version_is_not_appended_to_and_an_upload_starts_afresh(site, made, other):
    _, copy, _ = made
    with fails("ACCESS_REFUSED"):
        site.dataset({"more.csv": "x"}, copy, append=True)
    header = dataset_pb2.CreateDatasetVersionRequest.Header(dataset=copy, append_to=1)
    with fails("ACCESS_REFUSED", "appended to"), site.connect() as broker:
        broker.datasets.CreateDatasetVersion(
            iter([dataset_pb2.CreateDatasetVersionRequest(header=header)])
        )
    site.dataset(b"fresh", copy)
    site.grant(copy, other)
    assert site.run(READ, copy, other).result == "fresh"
    with fails("POLICY_REFUSED"):
        site.run(READ, f"{copy}@1", other)


def test_written_version_is_never_released_outside_the_jail(site, made):
    with Client(home=site.home) as client, fails("ACCESS_REFUSED", "outside the jail"):
        client.release(made[1], quote=lambda _: b"any")


def test_memory_lasts_between_runs_and_loses_no_update(site, target):
    notes = target()
    runs = [site.run(COUNT, notes, outputs={"data": notes}) for _ in range(3)]
    assert [it.result for it in runs] == [1, 2, 3]
    with fails("CONFLICT", "is at version 3, and the run read version 1"):
        site.run(COUNT, f"{notes}@1", outputs={"data": notes})
    with fails("CONFLICT", "read version 1"):
        site.run(COUNT, {"data": f"{notes}@1", "decoy": notes}, outputs={"data": notes})
    assert site.run("return 0", notes, outputs={"data": notes}).outputs == {}
    assert site.run(READ, notes).result == "3\n"


def test_host_cannot_put_an_earlier_memory_in_the_place_of_the_latest(site, target):
    notes = target()
    for _ in range(2):
        site.run(COUNT, notes, outputs={"data": notes})
    query = "SELECT blob FROM segments WHERE dataset_id = ? ORDER BY version"
    earlier, latest = (
        site.home / "broker/datasets" / it
        for (it,) in site.sql(query, site.records(Dataset, name=notes)[0].id)
    )
    latest.unlink(), latest.hardlink_to(earlier)
    with fails("DATA_CORRUPT"):
        site.run(COUNT, notes, outputs={"data": notes})


def test_memory_keeps_the_policy_of_what_it_once_read(site, do, target):
    ledger, notes = site.granted(ROWS, outputs=True, version=1), target()
    both = {"data": notes, "ledger": ledger}
    site.run(COUNT, both, outputs={"data": notes})
    site.run(COUNT, notes, outputs={"data": notes})
    site.dataset(b"later", ledger)
    site.grant(ledger, site.scripted(), outputs=True, version=2)
    site.run(COUNT, both, outputs={"data": notes})
    with fails("POLICY_REFUSED", ledger):  # no permit for one version covers several
        site.run("", notes)
    site.grant(ledger, site.scripted(), replace=True)
    assert site.run(READ, notes).result == "3\n"
    cedar = do("policy", "show", ledger, "--json")["cedar"]
    site.set_policy(
        ledger, cedar + "forbid (principal, action, resource) when { context.version == 1 };"
    )
    with fails("POLICY_REFUSED", "forbid"):
        site.run("", notes)


@pytest.fixture(scope="module")
def never_written(site):
    """A ledger, and an empty dataset that runs on it may write."""
    with site.connect() as broker:
        broker.datasets.CreateDataset(dataset_pb2.CreateDatasetRequest(name=(out := unique("out"))))
    site.accept_machine(out)
    site.grant(out, site.scripted(), write=True, outputs=True)
    return site.granted(outputs=True, max_result_bytes=50), out


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("raise ValueError", "AGENT_FAILED"),
        ("import os; os._exit(1)", "AGENT_CRASHED"),
        ("return 'x' * 100", "POLICY_REFUSED"),
        ("ctx.create('out/../up')", "AGENT_FAILED"),
        ("ctx._writer('out', '../up')", "RESULT_INVALID"),
        ("ctx.create('out/a/b')", "RESULT_INVALID"),
        ("ctx.create('out')", "RESULT_INVALID"),
        ("ctx.create('out/a')", "AGENT_FAILED"),
        ("ctx.create('elsewhere')", "AGENT_FAILED"),
        ("ctx._writer('elsewhere', '')", "CHANNEL_BROKEN"),
        ("[ctx.create(f'out/{n}').close() for n in range(1000)]", "DISK_LIMIT"),
    ],
)
def test_run_that_does_not_succeed_keeps_nothing(site, do, never_written, ending, code):
    ledger, out = never_written
    before = sorted((site.home / "broker/datasets").glob("?" * 64))
    with fails(code):
        site.run(
            f"ctx.create('out/a', 'wb').write(bytes(1 << 20))\n{ending}",
            ledger,
            outputs={"out": out},
        )
    assert do("dataset", "show", out, "--json")["versions"] == []
    eventually(lambda: not staged(site))
    assert sorted((site.home / "broker/datasets").glob("?" * 64)) == before


def test_output_is_decided_again_when_it_is_kept(site, do, target):
    ledger, out = (
        site.granted(
            outputs=True,
            need_approval=["result"],
            approvers=[approver := site.identity("approver").name],
        ),
        target(),
    )
    with site.connect() as broker:
        spec = site.spec(COPY, ledger, outputs={"out": out})
        run = broker.runs.CreateRun(run_pb2.CreateRunRequest(spec=spec)).run
    (approval,) = eventually(lambda: site.record(run.id).awaiting)
    do("revoke", out, "--to", "admin")
    do("approvals", "approve", approval, "--as", approver)
    assert "to be written" in site.ended(run.id).error.message
    assert do("dataset", "show", out, "--json")["versions"] == []


def test_outputs_have_the_operators_limit(own_site):
    own_site.configure(output_bytes=1 << 20)
    site = own_site.start()
    data = site.granted(outputs=True, write=True)
    write = "ctx.create('out', 'wb').write(bytes({}))".format
    assert site.run(write(1 << 20), data, outputs={"out": data}).outputs
    with fails("DISK_LIMIT", "too much to its outputs"):
        site.run(write((1 << 20) + 1), data, outputs={"out": data})


def test_lineage_and_receipts_link_a_pipeline(site, do, made, other, target, get, verify):
    ledger, copy, first = made
    for name in (ledger, copy):
        site.grant(name, other, outputs=True)
    second = site.run(COPY, copy, other, outputs={"out": (report := target(other))})
    assert do("dataset", "lineage", report).out.splitlines()[:5] == [
        f"{report}@1",
        f"`- written by {other.name}@{other.mrenclave[:16]} in {second.run_id}",
        f"   `- {copy}@1",
        f"      `- written by {first.agent}@{first.mrenclave[:16]} in {first.run_id}",
        f"         `- {ledger}@1",
    ]
    assert do("dataset", "lineage", ledger, "--json")["descendants"] == sorted([copy, report])
    do("dataset", "lineage", report, "--as", site.identity("owner").name, code=3)

    said = verify(second.receipt, linked=[first.receipt])
    assert said["data_written_by"] == [first.run_id]
    assert ledger in said["also_bound_by"][0]
    assert "link" in [it["check"] for it in said["proved"]]
    assert (
        "not linked"
        in verify(second.receipt, linked=[site.run("", ledger).receipt], code=3)["error"]["message"]
    )

    get(report, report, copy, ledger, agent=other)
    got = do("dataset", "get", report, "report.csv", "--disclosure", "d.json", "--json")
    assert verify(got["receipt_id"], linked=[second.receipt])["what_left"].endswith("in the clear")
    opening = "--output", "report.csv", "--disclosure", "d.json"
    assert "output" in [it["check"] for it in verify(second.receipt, *opening)["proved"]]
    verify(first.receipt, *opening, code=3)
    Path("report.csv").write_bytes(ROWS + b"x")
    assert "not the output" in verify(second.receipt, *opening, code=3)["error"]["message"]


def test_receipt_shows_a_broker_that_dropped_an_ancestor_or_an_output(site, made, verify):
    _, copy, first = made
    second = site.run("", copy)
    (ancestor,) = site.log(second.run_id)[0]["ancestors"]

    def unasked(entries, _):
        for it in entries:
            if "decisions" in it:
                it["decisions"] = [
                    d for d in it["decisions"] if d["request"]["resource"]["id"] != ancestor
                ]

    def forgotten(entries, cite):
        unasked(entries, cite)
        del entries[0]["ancestors"]

    def unwritten(entries, _):
        entries[:] = [it for it in entries if it["kind"] != "outputs.written"]

    def complaint(run, lie, **options):
        return verify(forged(site, run.receipt, lie), code=3, **options)["error"]["message"]

    assert "from each policy" in complaint(second, unasked)
    assert "escaped the policy" in complaint(second, forgotten, linked=[first.receipt])
    assert "other outputs" in complaint(first, unwritten)


def test_dev_saves_outputs(site, tmp_path):
    source = "def main(ctx):\n    ctx.create('memo').write(ctx.open('memo').read() + '!')"
    (tmp_path / "old").write_text("hello")
    options = "--input", f"memo={tmp_path / 'old'}", "--output", f"memo={tmp_path / 'new'}"
    site.cli("dev", project(tmp_path / "agent", source), *options)
    assert (tmp_path / "new").read_text() == "hello!"


def test_bundle_shows_a_store_that_forgot_where_a_version_came_from(own_site, command):
    def do(*arguments, code=0):
        return command(*arguments, site=own_site, code=code).text

    site = own_site.start()
    ledger, copy = site.granted(outputs=True), site.granted()
    site.grant(copy, site.scripted(), write=True)
    site.run(COPY, ledger, outputs={"out": copy})
    site.run("", copy)
    do("trust", "export", "trust")
    do("audit", "export", "honest.zip")
    do("verify", "honest.zip", "--trust", "trust")
    (dataset,) = site.records(Dataset, name=copy)
    site.change(Dataset, {"name": copy}, latest=dataset.latest.replace(ancestors={}))
    site.run("", copy)
    do("audit", "export", "laundered.zip")
    assert "escaped the policy" in do("verify", "laundered.zip", "--trust", "trust", code=3)
    site.change(Dataset, {"name": copy}, latest=dataset.latest.replace(ancestors={}, run_id=""))
    site.run("", copy)
    assert "hides or invents" in do("log", "verify", code=3)


def test_destroyed_ancestor_goes_on_governing_what_was_made_from_it(site, do, made, get, verify):
    ledger, copy, first = made
    site.grant(ledger, site.scripted(), passed=["iban"], replace=True)
    site.grant(copy, site.scripted(), passed=["iban"], replace=True)
    assert get(copy, ledger, copy) == ROWS
    destroyed = do("dataset", "destroy", ledger, "--keep-derived", "--yes", "--json")
    assert destroyed["descendants"] == [f"{copy}@1"]
    second = site.run(READ, copy)
    assert second.result == ROWS.decode()
    assert get(copy) == ROWS
    assert destroyed["name"] in do("dataset", "lineage", copy).out
    verify(second.receipt, linked=[first.run_id])
    site.set_policy(site.dataset(name=ledger), "permit (principal, action, resource);")
    do("revoke", destroyed["name"], "--to", "admin")
    with fails("POLICY_REFUSED", destroyed["name"]):
        site.run(READ, copy)

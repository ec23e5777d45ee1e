"""Retention dates, destruction, and what failed uploads leave."""

import io
import os
import random
import sqlite3
import sys
import threading
from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from strongroom_attestation.policy.request import Action
from strongroom_host.broker.core.policy import decisions
from strongroom_host.broker.core.records.catalog import Dataset
from strongroom_host.broker.core.runs import run_records
from strongroom_proto.v1 import dataset_pb2, lifecycle_pb2
from strongroom_proto.v1.run_pb2 import CreateRunRequest
from tests.lifecycle.tools import (
    described,
    failing,
    found_on_disk,
    kill,
    logged,
    sealed,
    share,
    stored_files,
    traces_of,
)
from tests.outside import script
from tests.site import LONG_AGO, eventually, fails, unique

pytestmark = pytest.mark.slow

READ = "return ctx.open('data').read()"
ENDLESS = "SELECT max(i) FROM (WITH n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT i FROM n)"


def refusal(do, *arguments, code=3):
    return do("dataset", *arguments, "--json", code=code)["error"]


@contextmanager
def uploading(site, name, data=None):
    """The block runs once the broker is receiving the file, and the commit follows it.

    It must not be small, or it is not staged until it is whole.
    """
    data = data or sealed(b"rows" * 9999, described(site, name).recipient)
    Request, go_on = dataset_pb2.CreateDatasetVersionRequest, threading.Event()

    def requests():
        yield Request(header={"dataset": name})
        yield from (Request(part={"file": "a"}), Request(part={"data": data}))
        go_on.wait(60)
        yield Request(part={"commit": True})

    with site.connect() as broker:
        call = broker.datasets.CreateDatasetVersion.future(requests())
        eventually(lambda: any(it.parts[-3] == "incoming" for it in stored_files(site)))
        try:
            yield
        finally:
            go_on.set()
        call.result()


def test_destroying_leaves_no_byte_of_a_dataset_or_its_runs(site, do, cage, server):
    approver, other = site.identity("approver").name, site.granted(b"kept")
    kept = site.run(READ, other)
    site.dataset({"the-name-of-a-customer.csv": b"rows"}, cage.data)
    cage.allow(server.url)
    cage.run(f"print('a row'); return call('{server.url}/echo', 'a row')")
    cage.verify()
    live = site.begin(script(f"while True: call('{server.url}/hold', 'a row')"), cage.data)
    eventually(lambda: len(server.seen) == 2)
    cage.grant("--require-approval", "run", "--approver", approver, data=(gated := site.dataset()))
    (spec := site.spec("return 1", cage.data)).inputs["gated"] = gated
    with site.connect() as broker:
        waiting = broker.runs.CreateRun(CreateRunRequest(spec=spec)).run
    assert waiting.awaiting
    traces = traces_of(site, cage.data) | {b"the-name-of-a-customer"}
    assert found_on_disk(site, traces) == traces

    done = do("dataset", "destroy", cage.data, "--yes", "--json")
    assert (done["erased"], done["erased_runs"]) == (True, 3)
    assert {*done["stopped_runs"]} == {live, waiting.id}
    assert not found_on_disk(site, traces)
    assert not traces_of(site, done["name"])
    assert {site.record(it).error.reason for it in done["stopped_runs"]} == {"DESTROYED"}
    eventually(lambda: not site.enclaves())
    assert logged(site, "dataset.destroyed", dataset=done["id"], name=cage.data)
    assert logged(site, "dataset.erased", dataset=done["id"])

    do("verify", "receipt", "--trust", "trust")
    cage.verify(live)
    do("log", "verify")
    assert site.read(kept.run_id, "result") == b'"kept"'
    assert site.run(READ, other).result == "kept"
    with fails("DESTROYED"):
        site.run(READ, done["name"])
    with fails("DESTROYED"):
        site.read(cage.last.run_id, "result")
    for part in ("diagnostics", "transcript", "disclosure"):
        with fails("DESTROYED"):
            site.read(cage.last.run_id, part)


@pytest.mark.parametrize(
    ("table", "row", "copies"),
    [
        ("cited", "'moved', ?", 999),  # on pages that become free
        ("wrapped_keys", "'moved', '', ?", 3),
        ("run_contents", "'moved', '', ?", 3),
        ("segments", "'moved', 1, '', 0, '', 0, 0, ?", 3),
    ],
)
def test_no_copy_stays_where_sqlite_moved_a_row_from(site, do, table, row, copies):
    """`secure_delete` misses a few rows by chance. This one is missed for certain."""
    name, trace = site.dataset(), random.randbytes(32)
    ((rowid,),) = site.sql(f"INSERT INTO {table} VALUES ({row}) RETURNING rowid", trace * copies)
    with closing(sqlite3.connect(site.home / "broker/broker.db", timeout=20)) as db, db:
        db.execute("PRAGMA secure_delete=OFF")
        db.execute(f"DELETE FROM {table} WHERE rowid = ?", [rowid])
    site.sql("PRAGMA wal_checkpoint(TRUNCATE)")
    assert found_on_disk(site, [trace])
    do("dataset", "destroy", name, "--yes")
    assert not found_on_disk(site, [trace])


def test_what_an_enclave_says_after_the_destruction_goes_too(site, do):
    name, trace = site.granted(), random.randbytes(32)
    run_id = site.run(READ, name).run_id
    late = f"INSERT INTO run_contents VALUES ('{run_id}', 'late', x'{trace.hex()}')"
    site.sql(
        f"CREATE TRIGGER late AFTER INSERT ON log WHEN NEW.kind = 'dataset.destroyed' "
        f"BEGIN {late}; END"
    )
    do("dataset", "destroy", name, "--yes")
    site.sql("DROP TRIGGER late")
    assert not found_on_disk(site, [trace])


def test_destroyed_ancestor_still_permits_what_was_made_from_it(site, do):
    run_id = site.run(READ, name := site.granted()).run_id
    do("dataset", "destroy", name, "--keep-derived", "--yes")

    def ask(tx):
        question = decisions.later_question(tx, run_records.get(tx, run_id).release, Action.RUN)
        own = decisions.decide(tx, replace(question, principal=question.caller))
        decisions.raise_if_refused(
            tx, [replace(it, request=replace(it.request, derived=True)) for it in own]
        )
        with fails("DESTROYED"):
            decisions.raise_if_refused(tx, own)

    site.transact(ask)


def test_name_is_freed_and_inherits_nothing_while_descendants_keep_the_policy(site, do):
    name, child = site.granted(outputs=True), unique("child")
    do("dataset", "create", child)
    site.grant(child, site.scripted(), write=True, outputs=True)
    old = described(site, name).id
    site.run("ctx.create('out').write('x')", name, outputs={"out": child})
    done = do("dataset", "destroy", name, "--keep-derived", "--yes", "--json")
    assert done["descendants"] == [f"{child}@1"]
    assert described(site, child).latest.number == 1
    assert not {name, done["name"]} & {
        it["name"] for it in do("dataset", "list", "--json")["datasets"]
    }
    assert done["name"] in do("dataset", "list", "--destroyed").out
    site.dataset(name=name)
    with fails("POLICY_REFUSED"):
        site.run(READ, name)
    with fails("CONFLICT"), site.connect() as broker:
        broker.lifecycle.DestroyDataset(lifecycle_pb2.DestroyDatasetRequest(dataset=name, id=old))
    do("revoke", done["name"], "--to", "admin")
    assert refusal(do, "destroy", done["name"], "--keep-derived", "--yes")["code"] == "DESTROYED"
    assert refusal(do, "retain", done["name"], "--destroy-after", "1d")["code"] == "DESTROYED"


def test_only_an_owner_who_is_sure_destroys_even_an_empty_dataset(site, do, monkeypatch):
    with site.connect() as broker:
        name = unique("empty")
        broker.datasets.CreateDataset(dataset_pb2.CreateDatasetRequest(name=name))
    other = site.identity("owner", "admin")
    for change in (["destroy", name, "--yes"], ["retain", name, "--destroy-after", "1d"]):
        assert refusal(do, *change, "--as", other.name)["code"] == "ACCESS_REFUSED"
    assert "--yes" in refusal(do, "destroy", name, code=2)["hint"]
    share(site, name, other)
    for typed, code in (("y", 1), (name, 0)):
        assert not described(site, name).HasField("destroy_time")
        monkeypatch.setattr(sys, "stdin", terminal := io.StringIO(f"{typed}\n"))
        terminal.isatty = lambda: True
        do("dataset", "destroy", name, "--as", other.name, code=code)
    with fails("NOT_FOUND"):
        described(site, name)


def test_file_that_another_dataset_also_holds_stays(site, do):
    first, second = site.dataset(), site.granted()
    data = sealed(b"both" * 9999, *(described(site, it).recipient for it in (first, second)))
    for name in (first, second):
        with uploading(site, name, data):
            pass
    do("dataset", "destroy", first, "--yes")
    assert site.run(READ, second).result == "both" * 9999


def test_dataset_is_kept_until_its_date_which_only_moves_later(site, do):
    name = site.dataset()
    assert "--yes" in refusal(do, "retain", name, "--keep-until", "2090-01-31", code=2)["hint"]
    do("dataset", "retain", name, "--keep-until", "2090-01-31", "--yes")
    assert "kept until 2090-01-31" in refusal(do, "destroy", name, "--yes")["message"]
    refusal(do, "retain", name, "--keep-until", "2089-01-01", "--yes")
    for wrong in ("2089-01-01", "2020-01-01", "soon", "9999-12-31T23:59-23:00"):
        refusal(do, "retain", name, "--destroy-after", wrong, code=2)
    refusal(do, "retain", site.dataset(), "--destroy-after", "2020-01-01", code=2)
    do("dataset", "retain", name, "--destroy-after", "2091-01-01")
    assert "2091-01-01T00:00:00Z" in do("dataset", "show", name).out
    dates = do("dataset", "retain", name, "--destroy-after", "never", "--json")
    assert (dates["keep_until"], dates["destroy_after"]) == ("2090-01-31T00:00:00Z", None)
    assert len(logged(site, "retention.changed", dataset=described(site, name).id)) == 3
    site.change(Dataset, {"name": name}, keep_until=LONG_AGO)
    do("dataset", "destroy", name, "--yes")


def test_dataset_closes_at_its_date_and_a_failure_to_destroy_it_loses_nothing(site, do):
    name = site.granted()
    run, dataset_id = site.run(READ, name), described(site, name).id
    traces = traces_of(site, name)
    with failing(site, "INSERT ON log WHEN NEW.kind = 'dataset.destroyed'"):
        assert refusal(do, "destroy", name, "--yes", code=1)["code"] == "STORAGE_FAILED"
        assert traces_of(site, name) == traces
        assert site.read(run.run_id, "result") == b'"data"'
        site.change(Dataset, {"name": name}, destroy_after=LONG_AGO)
        with fails("DESTROYED"):
            site.run(READ, name)
        with fails("DESTROYED"):
            site.read(run.run_id, "result")
    eventually(lambda: logged(site, "dataset.erased", dataset=dataset_id))
    assert logged(site, "dataset.destroyed", dataset=dataset_id, actor="broker")
    assert not found_on_disk(site, traces)


def test_upload_that_fails_or_is_overtaken_leaves_nothing(site, do):
    before, name = stored_files(site), site.dataset()
    held = stored_files(site)
    with fails("STORAGE_FAILED"), failing(site, "INSERT ON segments"), uploading(site, name):
        pass
    assert (described(site, name).latest.number, stored_files(site)) == (1, held)
    with fails("DESTROYED"), uploading(site, name):
        do("dataset", "destroy", name, "--yes")
        with site.connect() as broker:
            broker.datasets.CreateDataset(dataset_pb2.CreateDatasetRequest(name=name))
    assert not described(site, name).HasField("latest")
    assert stored_files(site) == before


def test_sigkill_in_an_upload_or_an_erasure_is_cleared_up_at_the_next_start(site, do):
    name, doomed, blobs = site.granted(b"old"), site.dataset(), site.home / "broker/datasets"
    traces = traces_of(site, doomed)
    (stranger := blobs / ("0" * 64)).write_text("named by no version, as with a wrong database")
    with closing(sqlite3.connect(site.home / "broker/broker.db", isolation_level=None)) as db:
        db.execute("BEGIN")
        db.execute("SELECT * FROM wrapped_keys").fetchall()  # a reader keeps the old pages
        done = do("dataset", "destroy", doomed, "--yes", "--json")
        assert not done["erased"]
        if not site.stewards:
            assert do("backup", "b.age", "--json", code=1)["error"]["code"] == "BUSY"
        eventually(lambda: not any(blobs.glob("unclaimed/*")))
        held = stored_files(site)
        site.sql(f"CREATE TRIGGER endless BEFORE INSERT ON segments BEGIN {ENDLESS}; END")

        def adopted():
            return [it for it in stored_files(site) - held if it.parent == blobs]

        killer = threading.Thread(target=lambda: eventually(adopted) and kill(site))
        with fails("BROKER_UNREACHABLE"), uploading(site, name):
            killer.start()
        killer.join()
        assert adopted()
        assert found_on_disk(site, traces)
    site.sql("DROP TRIGGER endless")
    # Staged by a process whose pid a living one has since been given.
    (blobs / f"incoming/{os.getpid()}-1-x").mkdir()
    (blobs / f"incoming/{os.getpid()}-1-x/0").write_text("half")
    site.start("--no-worker")
    eventually(lambda: logged(site, "dataset.erased", dataset=done["id"]))
    eventually(lambda: stored_files(site) == held)
    assert not found_on_disk(site, traces)

    with fails("BROKER_UNREACHABLE"), uploading(site, name):
        kill(site)
    assert stored_files(site) != held
    site.start()
    assert stored_files(site) == held
    assert stranger.exists()
    assert site.run(READ, name).result == "old"

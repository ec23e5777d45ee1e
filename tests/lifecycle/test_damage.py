"""A database whose pages have rotted, in a broker and in a backup."""

import asyncio
import hashlib
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from strongroom_host.broker.execution.workers import Workers
from strongroom_host.broker.operations.readiness import Readiness
from strongroom_host.broker.store.sqlite import Sqlite
from strongroom_proto.v1.broker_pb2 import GetStatusRequest
from tests.lifecycle.tools import logged, members, opened, tar_of
from tests.site import Site, eventually, fails

pytestmark = pytest.mark.slow


def spoil_page(path, name):
    """Overwrites the first page of a table or an index."""
    with closing(sqlite3.connect(path, timeout=20)) as db:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        ((page,),) = db.execute("SELECT rootpage FROM sqlite_master WHERE name = ?", [name])
        ((size,),) = db.execute("PRAGMA page_size")
    with path.open("r+b") as file:
        file.seek((page - 1) * size)
        file.write(b"\xa5" * size)


def spoil_text(path):
    """SQLite itself cannot see this."""
    with closing(sqlite3.connect(path, timeout=20)) as db, db:
        db.execute("UPDATE log SET entry = replace(entry, 'kind', 'kine') WHERE seq = 1")


@pytest.fixture
def broker(template, tmp_path, backend, key):
    (tmp_path / "own").mkdir()
    site = Site.copy_of(template, tmp_path / "own", backend, backup_recipients=[key.recipient])
    yield site
    site.stop()


def test_damaged_page_fails_status_and_backup_and_is_not_blamed_on_space(broker, command):
    spoil_page(broker.home / "broker/broker.db", "runs")  # which nothing reads unasked
    broker.start()
    assert "damaged" in command("status", site=broker, code=1).text
    for arguments in (["backup", "b.age"], ["runs", "list"]):
        error = command(*arguments, "--json", site=broker, code=1)["error"]
        assert "database is damaged" in error["message"]
        assert ("restore" in error["hint"], "space" in error["hint"]) == (True, False)
    assert not Path("b.age").exists()
    assert not logged(broker, "backup.finished")
    eventually(lambda: "The database is damaged" in broker.output)


def test_status_notices_damage_that_comes_while_the_broker_serves(broker, command):
    command("status", site=broker.start())
    spoil_page(broker.home / "broker/broker.db", "ix_runs_by_caller")
    with broker.connect() as connection:
        eventually(lambda: connection.broker.GetStatus(GetStatusRequest()).unready)
    assert "damaged" in command("status", site=broker, code=1).text


def test_status_waits_for_no_check_of_a_large_database_and_still_learns_its_result(broker):
    broker.sql("INSERT INTO run_contents VALUES ('run-0', 'result', zeroblob(20e6))")
    spoil_page(broker.home / "broker/broker.db", "runs")

    async def story(store, keyring):
        readiness = Readiness(broker.folder, store, keyring, asyncio.Event(), Workers(60), False)
        assert await readiness.fresh_reasons() == []
        watching = asyncio.create_task(readiness.watch())
        await asyncio.to_thread(eventually, readiness.reasons)
        watching.cancel()
        return await readiness.fresh_reasons()

    with broker.opened() as installation:
        (reason,) = asyncio.run(story(installation.store, installation.keys.keyring))
    assert "damaged" in reason


def test_backup_notices_a_log_entry_that_has_rotted(broker, command):
    spoil_text(broker.home / "broker/broker.db")
    assert "entry 1 of the log" in command("backup", "b.age", site=broker.start(), code=1).text
    assert "damaged" in command("status", site=broker, code=1).text


def test_backup_is_refused_if_a_broker_could_not_start_from_it(broker, command):
    broker.start("--no-worker").sql("DELETE FROM log_batches WHERE number = 2")
    assert "will not use it" in command("backup", "b.age", site=broker, code=1).text
    assert not logged(broker, "backup.finished")


def test_damaged_record_of_a_run_holds_up_no_erasure(broker, command):
    data = broker.start().granted()
    first, _ = (broker.run("return 1", data).run_id for _ in range(2))
    broker.stop()
    broker.sql("UPDATE archive SET sealed = x'00' WHERE name = ?", f"Run {first}")
    command("dataset", "destroy", data, "--yes", site=broker.start("--no-worker"))
    assert not broker.sql("SELECT 1 FROM run_contents")


def test_file_that_is_no_database_is_not_blamed_on_space(broker):
    (broker.home / "broker/broker.db").write_bytes(b"\xa5" * 8192)
    said = broker.cli("serve", code=1).text
    assert ("database is damaged" in said, "space" in said) == (True, False)


def test_restore_refuses_a_damaged_database_and_names_damaged_files(site, do, key, tmp_path):
    """Earlier releases made such backups, with a true fingerprint."""
    name, new = site.dataset(), Site(tmp_path / "new")
    do("backup", "b.age")
    whole = members(opened("b.age", key))

    def restore(changes):
        files = {path: data for path, data in (whole | changes).items() if data is not None}
        listed = (path for path in files if path not in ("SHA256SUMS", "proof.json"))
        sums = "".join(f"{hashlib.sha256(files[path]).hexdigest()}  {path}\n" for path in listed)
        Path("b.tar").write_bytes(tar_of(files | {"SHA256SUMS": sums.encode()}))
        fingerprint = hashlib.sha256(sums.encode()).hexdigest()
        return do("restore", "b.tar", "--fingerprint", fingerprint, "--json", site=new, code=1)

    for spoil in (lambda path: spoil_page(path, "sessions"), spoil_text):
        (snapshot := Path("snapshot.db")).write_bytes(whole["snapshot.db"])
        spoil(snapshot)
        error = restore({"snapshot.db": snapshot.read_bytes()})["error"]
        assert (error["code"], "earlier backup" in error["hint"]) == ("DATA_CORRUPT", True)
        assert not list(new.home.glob("*"))
    (blob,) = (path for path in whole if path.startswith("broker/datasets/"))
    assert restore({blob: b"rot"})["damaged"] == [f"{name}@1"]


def test_long_check_gives_way_and_is_not_taken_for_damage(tmp_path, monkeypatch):
    begun, connect = threading.Event(), sqlite3.connect

    class Endless(sqlite3.Connection):
        def execute(self, sql):
            if "integrity_check" in sql:
                begun.set()
                sql = "WITH n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT max(i) FROM n"
            return super().execute(sql)

    monkeypatch.setattr(sqlite3, "connect", partial(connect, factory=Endless))
    with closing(Sqlite(tmp_path / "db")) as database, ThreadPoolExecutor() as pool:
        checking = pool.submit(database.check)
        assert begun.wait(20)
        database.empty_journal()
        with fails("STORAGE_FAILED", "interrupted"):
            checking.result(20)
        assert not database.damage

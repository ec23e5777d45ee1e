"""One broker that begins with its master key in a file."""

import json
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from strongroom import Client
from strongroom_proto.v1.custody_pb2 import GetCustodyRequest
from tests.custody.tools import LEASE, READ, on_disk, status, versions
from tests.lifecycle.tools import failing, kill, logged
from tests.site import Site, eventually

pytestmark = pytest.mark.slow

FILES = {f"{it:03}.txt": str(it) for it in range(120)}  # more than one batch
SUM = "return sum(int(ctx.open(f'data/{it:03}.txt').read()) for it in range(120))"
STEPS = {
    "rewrapping": "UPDATE ON segments WHEN old.path = '110.txt'",
    "erasing": "UPDATE OF protected ON master_keys",
    "ending": "DELETE ON master_keys",
}


@pytest.fixture(scope="module")
def site(template, tmp_path_factory, key):
    settings = {"backup_recipients": [key.recipient], "custody": {"lease_seconds": 1}}
    site = Site.copy_of(template, tmp_path_factory.mktemp("site"), "process", **settings)
    try:
        site.data = site.start().granted(FILES)
        site.first = site.run(SUM, site.data).run_id
        yield site
    finally:
        site.stop()


def all_opens(site, data, first):
    assert site.run(SUM, data).result == json.loads(site.read(first, "result")) == sum(range(120))


def in_the_file(site):
    return json.loads((site.home / "broker/master-keys.json").read_text())["keys"]


def test_rotations_fail_no_run_and_leave_nothing_of_the_old_keys(site, do):
    data, enough, first = site.granted(), threading.Event(), status(site).current.version
    old = [*in_the_file(site).values()], site.sql("SELECT protected FROM master_keys")[0][0]
    done = []

    def keep_running():
        while not enough.is_set():
            done.append(site.run(READ, data))

    with ThreadPoolExecutor() as pool:
        callers, rotations = [pool.submit(keep_running) for _ in range(2)], 0
        try:
            while (len(done) < 4 or rotations < 2) and not any(it.done() for it in callers):
                assert do("custody", "rotate", "--json")["begun"]
                rotations += 1
        finally:
            enough.set()
    assert [it.result() for it in callers] == [None, None]
    assert {site.read(it.run_id, "result") for it in done} == {b'"data"'}
    assert versions(site) == {first + rotations}
    assert len(in_the_file(site)) == 1
    assert not any(it in on_disk(site) for it in (old[0][0].encode(), old[1]))
    assert all(
        it["rewrapped"] > 120 and not it["damaged"] for it in logged(site, "custody.rotated")
    )


def test_long_reader_holds_up_the_rotation_but_no_run(site, do):
    with closing(sqlite3.connect(site.home / "broker/broker.db")) as reader:  # as a backup does
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM master_keys").fetchall()
        do("custody", "rotate", "--no-wait")
        eventually(lambda: site.sql("SELECT 1 FROM master_keys WHERE protected IS NULL"))
        with site.connect() as broker:  # SQLite's own wait for the reader would be 5 s
            broker.custody.GetCustody(GetCustodyRequest(), timeout=3)
        all_opens(site, site.data, site.first)
        eventually(lambda: "is reading" in status(site).rotation_problem)
    eventually(lambda: not status(site).HasField("retiring"))


def test_only_an_admin_rotates(site, do):
    do("custody", "rotate", "--as", site.identity("owner", "auditor", "caller").name, code=3)


def test_backup_restores_after_master_key_log_key_and_ca_were_rotated(site, do, restore):
    do("trust", "export", "trust")
    for words in ("keys rotate log", "custody rotate", "keys rotate ca", "identity renew"):
        do(*words.split())
    new = restore(do("backup", "b.age", "--json"))
    all_opens(new, site.data, site.first)
    with Client(home=new.home) as client:
        Path("receipt").write_bytes(client.receipt(site.first))
    do("verify", "receipt", "--trust", "trust")


def test_rotations_resume_after_failures_and_kills_and_move_the_key(site, do, vault, token):
    """Moving takes a restart, as a kill does, so each kill here is also the restart for a move."""
    in_vault = {"address": vault.address, "ca": vault.ca, "token_env": "THE_TOKEN"}
    tables = {"lease_seconds": LEASE, "vault": in_vault, "pkcs11": token.settings()}
    site.env |= {"THE_TOKEN": vault.token(), "SOFTHSM2_CONF": str(token.pin_file.parent / "conf")}
    old = status(site).current.version

    def break_at(step):
        site.sql(
            f"CREATE TRIGGER {step} BEFORE {STEPS[step]} BEGIN SELECT RAISE(ABORT, '{step}'); END"
        )

    def go_past(step):
        eventually(lambda: step in status(site).rotation_problem)
        all_opens(site, site.data, site.first)
        site.sql(f"DROP TRIGGER {step}")

    def kill_and_configure(place):
        kill(site)
        site.configure(custody=tables | {"master_key": place})
        site.start()

    def ends_in(place, version):
        eventually(lambda: not status(site).HasField("retiring"))
        assert (status(site).current.custody, versions(site)) == (place, {version})
        assert len(logged(site, "custody.rotated", version=version)) == 1

    with failing(site, "INSERT ON master_keys"):
        assert do("custody", "rotate", "--json", code=1)["error"]["code"] == "STORAGE_FAILED"
    assert (status(site).current.version, versions(site)) == (old, {old})

    break_at("rewrapping")
    break_at("erasing")
    assert "Nothing is lost" in do("custody", "rotate", code=1).text
    assert len(site.sql("SELECT DISTINCT substr(wrapped_secrets, 2, 4) FROM segments")) == 2
    kill_and_configure("vault")
    assert not do("custody", "rotate", "--no-wait", "--json")["begun"]
    go_past("rewrapping")
    go_past("erasing")
    ends_in("file", old + 1)
    assert [*in_the_file(site)] == [status(site).current.custody_key]
    assert "not yet in the custody" in do("status").text
    assert "THE_TOKEN" not in site.descendants()[0].environ()

    break_at("ending")
    do("custody", "rotate", code=1)
    kill_and_configure("pkcs11")
    go_past("ending")
    ends_in("vault", old + 2)
    assert not (site.home / "broker/master-keys.json").exists()

    with vault.sealed():  # the old custody is needed to the end
        assert "sealed" in do("custody", "rotate", code=1).text
    ends_in("pkcs11", old + 3)
    with vault.sealed():
        do("custody", "rotate")
        all_opens(site, site.data, site.first)

"""Each way of rewriting the log is noticed, and named."""

import json
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
from sqlalchemy import text

from strongroom import Client
from strongroom_host.broker.core.records.governance import StoredPolicy
from strongroom_host.broker.core.transaction import BROKER
from tests.site import COMMAND, eventually, fails


def edit(line):
    return line.replace(b'"time":"2', b'"time":"1')


REWRITINGS = {
    "Entry 3 was edited": lambda it: [*it[:3], edit(it[3]), *it[4:]],
    "was edited, and some earlier": lambda it: [*it[:-2], edit(it[-2]), it[-1]],
    "Entry 3 was dropped or moved": lambda it: it[:3] + it[4:],
    "Entry 3 was dropped": lambda it: [*it[:3], it[4], it[3], *it[5:]],
    "were dropped": lambda it: it[:-3] + it[-1:],
    "cut short": lambda it: it[:-1],
    "Entry 2 was edited or cut": lambda it: [*it[:2], it[2][:40]],
}


@pytest.mark.parametrize("said", REWRITINGS)
def test_export_that_was_tampered_with_names_the_entry(do, story, said):
    do("log", "export", "log")
    lines = Path("log").read_bytes().splitlines()
    Path("log").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join(lines))
    assert do("log", "verify", "log", "--trust", story.trust, "--json")["size"] == len(lines) - 1
    Path("log").write_bytes(b"\n".join(REWRITINGS[said](lines)))
    assert said in do("log", "verify", "log", "--trust", story.trust, code=3).text


def test_entry_edited_in_the_database_is_named(do, site, story):
    ((entry,),) = site.sql("SELECT entry FROM log WHERE seq = 2")
    site.sql("UPDATE log SET entry = ? WHERE seq = 2", edit(entry.encode()).decode())
    try:
        assert "Entry 2 was edited" in do("log", "verify", code=3).text
    finally:
        site.sql("UPDATE log SET entry = ? WHERE seq = 2", entry)
    assert "The log is valid" in do("log", "verify").out


@pytest.mark.slow
def test_release_by_a_policy_that_was_never_logged_is_named(own_site, command):
    data = own_site.start().dataset()
    own_site.set_policy(data, "// Nothing.")
    own_site.change(StoredPolicy, cedar="permit (principal, action, resource);")
    own_site.run("", data)
    assert "not in force" in command("log", "verify", site=own_site, code=3).text


@pytest.mark.slow
@pytest.mark.ordinary("Stewards do not let an older database serve")
def test_broker_on_an_older_database_is_caught_by_all_who_saw_the_newer(own_site, command):
    def do(*arguments, code=3):
        return command(*arguments, site=own_site, code=code).text

    database = own_site.home / "broker/broker.db"
    shutil.copy(database, "backup")
    own_site.start("--no-worker")
    do("trust", "export", "trust", code=0)
    watch, events = (
        ("log", "watch", "mirror", "--trust", "trust", "--once"),
        ("log", "events", "--cursor", "c"),
    )
    do(*watch, code=0)
    do("identity", "add", "mallory", "--role", "caller", code=0)
    for arguments in (watch, watch, events, ("log", "checkpoint", "kept")):
        do(*arguments, code=0)
    mirror, shared = Path("mirror").read_bytes(), 5
    own_site.stop()

    shutil.copy("backup", database)
    own_site.start("--no-worker")
    for arguments in (("status",), ("dataset", "list"), ("log", "verify"), events):
        assert "rolled back" in do(*arguments)
    do(*watch)
    with Client(home=own_site.home) as client, fails("LOG_REWRITTEN"):
        client.run("anything")

    for _ in range(10):
        own_site.dataset()
    for arguments in (("dataset", "list"), ("log", "verify"), events):
        assert "has forked" in do(*arguments)
    assert f"has forked: entry {shared} is not" in do(*watch)
    assert Path("mirror").read_bytes() == mirror
    do("log", "export", "log", code=0)
    do("log", "verify", "log", "--trust", "trust", code=0)
    assert "has forked" in do("log", "verify", "log", "--trust", "trust", "--checkpoint", "kept")
    assert "has forked" in do("log", "accept", "evidence", code=0)
    assert "has forked" in do("log", "verify", "--checkpoint", "evidence")
    do("dataset", "list", code=0)


def test_monitor_goes_on_after_a_renewal_and_stops_at_a_revocation(do, site, story):
    eve = site.identity("auditor").name
    argv = [*COMMAND, "log", "watch", "renewed", "--trust", story.trust, "--interval", "0.05"]
    with subprocess.Popen([*argv, "--as", eve], env=site.env, stdout=subprocess.PIPE) as monitor:
        try:
            monitor.stdout.readline()
            do("identity", "renew", "--as", eve)
            name = site.dataset()
            eventually(lambda: name in Path("renewed").read_text())
            do("identity", "revoke", eve)
            assert monitor.wait(20) == 3
        finally:
            monitor.kill()


def test_monitor_follows_and_resumes_after_a_crash(do, site, story):
    argv = [*COMMAND, "log", "watch", "mirror", "--trust", story.trust, "--interval", "0.05"]
    with subprocess.Popen(argv, env=site.env, stdout=subprocess.PIPE) as monitor:
        try:
            monitor.stdout.readline()
            name = site.dataset()
            eventually(lambda: name in Path("mirror").read_text())
            assert "Another command is writing" in do(*argv[len(COMMAND) :], "--once", code=1).text
        finally:
            monitor.kill()
    with Path("mirror").open("a") as mirror:
        mirror.write('{"actor":"half a li')
    do(*argv[len(COMMAND) :], "--once")
    assert do("log", "verify", "mirror", "--trust", story.trust, "--json")["size"] == len(
        site.log()
    )
    do("log", "watch", story.receipt, "--trust", story.trust, "--once", code=2)


def test_events_resume_from_their_cursor_with_no_gap(do, site, story):
    first = do("log", "events", "--cursor", "c").out
    assert do("log", "events", "--cursor", "c").out == ""
    with fails("POLICY_REFUSED") as caught:
        site.run("", site.dataset())
    events = [*map(json.loads, (first + do("log", "events", "--cursor", "c").out).splitlines())]
    assert [it["metadata"]["sequence"] for it in events] == [*range(len(site.log()))]
    last = events[-1]
    assert (last["status_id"], last["status_code"], last["type_uid"]) == (
        2,
        "POLICY_REFUSED",
        600399,
    )
    assert (last["metadata"]["correlation_uid"], last["metadata"]["labels"]) == (
        caught.value.run_id,
        ["simulated"],
    )


def test_work_that_waits_together_shares_a_commit_and_fails_alone(own_site, monkeypatch):
    monkeypatch.setattr("strongroom_host.broker.store.store._LONGEST_BATCH", 60)
    ((batches,),), all_queued = own_site.sql("SELECT count(*) FROM log_batches"), threading.Event()

    def add(tx, n):
        assert all_queued.wait(20)
        tx.log("test.added", n=n)
        tx.execute(text(f"INSERT INTO discarded_blobs VALUES ('{n}')"))
        if n == 7:
            tx.execute(text("INSERT INTO nowhere VALUES (1)"))

    with own_site.opened() as opened:
        queued = [opened.store.submit(BROKER, add, n) for n in range(20)]
        all_queued.set()
        assert [n for n, each in enumerate(queued) if each.exception()] == [7]
    others = [n for n in range(20) if n != 7]
    assert [entry["n"] for entry in own_site.log() if "n" in entry] == others
    assert sorted(int(n) for (n,) in own_site.sql("SELECT * FROM discarded_blobs")) == others
    assert own_site.sql("SELECT count(*) FROM log_batches") == [(batches + 1,)]


def test_monitor_keeps_a_copy_whose_end_is_unusual(do, site, story):
    do("log", "export", "copy")
    Path("copy").write_bytes(before := Path("copy").read_bytes().rstrip())
    site.dataset()
    do("log", "watch", "copy", "--trust", story.trust, "--once")
    assert Path("copy").read_bytes().startswith(before + b"\n{")

    *entries, _ = Path("copy").read_bytes().splitlines(keepends=True)
    Path("copy").write_bytes(before := b"".join([*entries[:-1], edit(entries[-1])]))
    assert "no longer" in do("log", "watch", "copy", "--trust", story.trust, "--once", code=3).text
    assert Path("copy").read_bytes() == before

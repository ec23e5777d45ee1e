"""What only a writer who watches the database, or keeps copies of it, can try."""

import asyncio
import shutil
import sqlite3
import threading
import time
from contextlib import closing

import msgspec
import pytest
from sqlalchemy import func, select

from strongroom import StrongroomError
from strongroom_attestation.log.authority import Authority
from strongroom_attestation.policy import evaluate
from strongroom_host.broker.core.effects import Changed
from strongroom_host.broker.core.policy import policies
from strongroom_host.broker.core.records.catalog import Suspension
from strongroom_host.broker.core.records.governance import StoredPolicy
from strongroom_host.broker.core.records.installation import JournalKeys
from strongroom_host.broker.core.records.runs import LoggedRead
from strongroom_host.broker.core.transaction import BROKER
from strongroom_host.broker.operations import master_key_rotation
from strongroom_host.broker.store.database import Statement
from strongroom_host.broker.store.journal import Journal, Position
from strongroom_host.broker.store.rewriting import sqlite as rewriting
from tests.site import fails, unique


def suspend(opened, *names):
    for name in names:
        opened.run(lambda tx, name=name: tx.put(Suspension(name)))


def suspended(opened):
    return [each.id for each in opened.store.read(BROKER, lambda tx: tx.every(Suspension))]


def overwrite(site, copy):
    """In place, so that open connections see it."""
    own = site.home / "broker/broker.db"
    with closing(sqlite3.connect(copy)) as source, closing(sqlite3.connect(own)) as target:
        source.backup(target)


def test_record_from_a_commit_that_failed_never_counts(own_site, monkeypatch):
    with own_site.opened() as opened:
        database, seen = opened.store.database, []

        def watch_and_fail(connection, statements, exchange=database.exchange):
            seen.extend(each for each in statements if "INTO archive" in each.sql)
            return exchange(connection, [Statement("SELECT nothing")] if seen else statements)

        with monkeypatch.context() as patch, fails("STORAGE_FAILED"):
            patch.setattr(database, "exchange", watch_and_fail)
            opened.run(lambda tx: tx.archive(LoggedRead("read-1")))
        suspend(opened, "takes the failed batch's number")
        own_site.sql(seen[0].sql, *seen[0].rows[0])
        with fails("STORAGE_FAILED", "no broker committed"):
            opened.run(lambda tx: tx.recall(LoggedRead, "read-1"))


def test_commit_that_was_reported_as_failed_is_found_by_the_next(own_site, monkeypatch):
    with own_site.opened() as opened:
        database = opened.store.database

        def commit_and_fail(connection, statements, exchange=database.exchange):
            lost = [Statement("SELECT nothing")] * (statements[-1].sql == "COMMIT")
            return exchange(connection, [*statements, *lost])

        with monkeypatch.context() as patch, fails("STORAGE_FAILED"):
            patch.setattr(database, "exchange", commit_and_fail)
            opened.run(lambda tx: [tx.put(Suspension("a")), tx.archive(LoggedRead("read-1"))])
        suspend(opened, "b")
        assert suspended(opened) == ["a", "b"]
        assert opened.run(lambda tx: tx.recall(LoggedRead, "read-1"))


def test_broker_that_was_away_catches_up_from_the_snapshot(own_site):
    with own_site.opened() as away, own_site.opened() as busy:
        suspend(away, "a")
        for name in "bc":
            suspend(busy, name)
            busy.store.compact(every=1)
        suspend(busy, "d")
        assert len(own_site.sql("SELECT number FROM log_batches")) == 2
        assert suspended(away) == [*"abcd"]
    with own_site.opened() as restarted:
        assert suspended(restarted) == [*"abcd"]


def test_record_with_a_field_from_a_later_release_is_refused(own_site, monkeypatch):
    def with_another_field(value, encode=msgspec.msgpack.encode):
        known = b"\xa4type\xaaSuspension"  # after the number of fields
        return encode(value).replace(b"\x82" + known, b"\x83" + known + b"\xa5until\x01")

    with own_site.opened() as earlier, own_site.opened() as later:
        with monkeypatch.context() as patch:
            patch.setattr(msgspec.msgpack, "encode", with_another_field)
            suspend(later, "a")
        with fails("UNSUPPORTED", "newer Strongroom"):
            suspend(earlier, "b")


@pytest.mark.parametrize("batches", [0, 1, 2, 3])
@pytest.mark.parametrize("compacted", [False, True])
def test_running_broker_refuses_a_database_that_went_another_way(
    own_site, tmp_path, batches, compacted
):
    shutil.copy(own_site.home / "broker/broker.db", tmp_path / "before")
    with own_site.opened() as running:
        suspend(running, "a")
        overwrite(own_site, tmp_path / "before")
        with own_site.opened() as other:
            for number in range(batches):
                suspend(other, f"other {number}")
                if compacted:
                    other.store.compact(every=1)
        with fails("STORAGE_FAILED", "will not use it"):
            suspended(running)
        with fails("STORAGE_FAILED", "will not use it"):
            suspend(running, "b")


@pytest.mark.slow
def test_connection_lost_in_a_transaction_is_a_failure_of_the_store(own_site, postgres, s3):
    def lose_the_connection(tx):
        tx.execute(select(func.pg_terminate_backend(func.pg_backend_pid())))

    with own_site.moved(postgres, s3).opened() as opened:
        with fails("STORAGE_FAILED"):
            opened.run(lose_the_connection)
        suspend(opened, "a")
        assert suspended(opened) == ["a"]


def rotate(opened):
    async def wholly(store, keyring):
        assert await master_key_rotation.begin_rotation(store, keyring, BROKER)
        await master_key_rotation.finish_rotation(store, keyring)

    asyncio.run(wholly(opened.store, opened.keys.keyring))


def test_broker_that_was_away_for_two_rotations_reads_all_that_was_sealed(own_site):
    with own_site.opened() as away, own_site.opened() as busy:
        busy.run(lambda tx: tx.archive(LoggedRead("read-1")))
        for name in "ab":
            suspend(busy, name)
            rotate(busy)
        assert suspended(away) == ["a", "b"]
        assert away.run(lambda tx: tx.recall(LoggedRead, "read-1"))
    for table in ("log_head", "log_batches", "log_snapshot", "archive"):
        assert own_site.sql(f"SELECT DISTINCT hex(substr(sealed, 1, 4)) FROM {table}") == [
            ("00000003",)
        ]


@pytest.mark.parametrize("forged", ["batch", "record"])
def test_old_master_key_forges_nothing_after_a_rotation(own_site, forged):
    with own_site.opened() as running:
        old_key = running.keys.keyring.journal_key(1)
        rotate(running)
        # The forger is even given the head and the authority, which they could no longer read.
        forger = Journal(lambda _: old_key)
        head, authority = running.store.read(BROKER, lambda tx: tx.batch.position)
        (authority := Authority(authority)).put(JournalKeys(1, 1))
        if forged == "batch":
            change = Changed(Suspension, ("a",), Suspension("a"))
            _, statements = forger.append(Position(head, authority), "forger", authority, [change])
        else:
            row = forger.stamp(LoggedRead("read-1"), head, authority)
            statements = [Statement("INSERT INTO archive VALUES (?, ?)", [row])]
        for sql, (values,) in statements:
            own_site.sql(sql, *values)
        with fails("STORAGE_FAILED", "no broker wrote"):
            running.run(lambda tx: tx.recall(LoggedRead, "read-1"))
    with fails("STORAGE_FAILED", "no broker wrote"):
        own_site.transact(lambda tx: tx.recall(LoggedRead, "read-1"))


def test_broker_that_missed_a_rotation_asks_custody_again_after_a_failure(own_site):
    own_site.configure(custody={"lease_seconds": 1})
    keys = own_site.home / "broker/master-keys.json"
    with own_site.opened() as away, own_site.opened() as busy:
        suspend(busy, "a")
        rotate(busy)
        aside = keys.rename(keys.with_suffix(".aside"))
        with pytest.raises(StrongroomError):
            suspended(away)
        aside.rename(keys)
        time.sleep(0.3)  # a quarter of a lease, for which it does not ask
        assert suspended(away) == ["a"]


def test_rotation_in_the_middle_of_a_scrub_loses_nothing(own_site, monkeypatch):
    def in_steps(table, *rest, real=rewriting._in_steps):
        with own_site.opened() as other:
            rotate(other)
        real(table, *rest)
        with own_site.opened() as other:
            rotate(other)
        rotated.add(table)

    rotated = set()
    monkeypatch.setattr(rewriting, "_in_steps", in_steps)
    with own_site.opened() as opened:
        opened.run(lambda tx: tx.keep(("result", "run-1"), b"kept"))
        opened.store.database.scrub()
    assert rotated >= {"spare_pages", "run_contents", "spare_run_contents"}
    with own_site.opened() as opened:
        assert opened.run(opened.keys.open, ("result", "run-1")) == b"kept"


def test_others_commit_while_a_large_policy_is_parsed(own_site, monkeypatch):
    cedar = f"// {unique('never seen')}\n" + "forbid (principal, action, resource);\n" * 200
    parsing, may_go_on = threading.Event(), threading.Event()

    def slowly(text, load=evaluate.load):
        parsing.set()
        assert may_go_on.wait(20)
        return load(text)

    with own_site.opened() as opened:
        opened.run(lambda tx: tx.put(StoredPolicy("data", 1, cedar)))
        monkeypatch.setattr(evaluate, "load", slowly)
        needing_it = opened.store.submit(BROKER, policies.in_force, "data")
        assert parsing.wait(20)
        suspend(opened, "meanwhile")
        assert not needing_it.done()
        may_go_on.set()
        assert len(needing_it.result().policy.statements) == 200


def test_failed_commit_cannot_be_shown_in_place_of_the_next(own_site, monkeypatch):
    """Or a caller would hear that a change had committed, while the broker went on without it."""
    with own_site.opened() as opened:
        store, kept = opened.store, []
        exchange = store.database.exchange

        def keep_and_fail(connection, statements):
            if statements[-1].sql == "COMMIT":
                kept.extend(each.rows[0] for each in statements if "INTO log_" in each.sql)
                statements = [Statement("SELECT nothing")]
            return exchange(connection, statements)

        def show_the_other_meanwhile(connection, statements):
            if statements[-1].sql == "COMMIT":
                batch, (head,) = kept
                patch.setattr(store.database, "peek", lambda _: [(-1, head), batch])
                asyncio.run(store.current())
            return exchange(connection, statements)

        with monkeypatch.context() as patch:
            patch.setattr(store.database, "exchange", keep_and_fail)
            with fails("STORAGE_FAILED"):
                suspend(opened, "reported as failed")
            patch.setattr(store.database, "exchange", show_the_other_meanwhile)
            with fails("STORAGE_FAILED", "another history"):
                suspend(opened, "the victim's")

"""A table that is rewritten loses its deleted rows' last copies, and nothing else."""

import random
import sqlite3
from contextlib import closing, contextmanager, suppress

import pytest

from strongroom_host.broker.store.rewriting import sqlite as rewriting


class Killed(Exception):
    pass


@pytest.fixture
def database(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as own:
        own.executescript(
            "PRAGMA secure_delete=ON; PRAGMA synchronous=OFF;"
            "CREATE TABLE kept (name TEXT PRIMARY KEY, wrapped BLOB);"
            "CREATE INDEX by_value ON kept (wrapped);"
        )
        yield own


def schema_of(own):
    found = own.execute("SELECT name, sql FROM sqlite_master ORDER BY name")
    return [(name, sql and sql.replace('"', "")) for name, sql in found]


@pytest.mark.parametrize("killed_at", [None, *range(12)])
def test_writes_between_steps_are_kept_whenever_it_is_cut_short(database, monkeypatch, killed_at):
    monkeypatch.setattr(rewriting, "_ROWS", 40)
    chance, expected, steps, schema = random.Random(killed_at or 0), {}, 0, schema_of(database)

    def write(count):
        for _ in range(count):
            name, value = str(chance.randrange(150)), chance.randbytes(60)
            if name in expected and chance.random() < 0.5:
                database.execute("DELETE FROM kept WHERE name = ?", [name])
                del expected[name]
            else:
                upsert = "INSERT INTO kept VALUES (?1, ?2) ON CONFLICT DO UPDATE SET wrapped = ?2"
                database.execute(upsert, [name, value])
                expected[name] = value

    @contextmanager
    def step():
        nonlocal steps
        write(10)
        assert dict(database.execute("SELECT * FROM kept")) == expected
        with database:
            database.execute("BEGIN")
            yield database
            if (steps := steps + 1) - 1 == killed_at:
                raise Killed

    write(200)
    with suppress(Killed):
        rewriting.rewrite("kept", step)
    rewriting.rewrite("kept", step)
    assert steps > 12
    assert dict(database.execute("SELECT * FROM kept")) == expected
    assert schema_of(database) == schema
    assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_no_copy_of_a_deleted_row_is_left_in_the_file(database, tmp_path):
    @contextmanager
    def step():
        with database:
            database.execute("BEGIN")
            yield database

    def left():
        content = (tmp_path / "db").read_bytes()
        return [value for value in deleted if value[:24] in content]

    chance = random.Random(1)
    rows = [
        (chance.randbytes(8).hex(), chance.randbytes(chance.randrange(40, 900)))
        for _ in range(3000)
    ]
    database.executemany("INSERT INTO kept VALUES (?, ?)", rows)
    deleted = [value for _, value in chance.sample(rows, 1500)]
    database.executemany("DELETE FROM kept WHERE wrapped = ?", zip(deleted))
    assert left(), "secure_delete was enough, so this shows nothing"
    rewriting.rewrite("kept", step)
    assert not left()

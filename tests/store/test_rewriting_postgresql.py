"""A table that is rewritten loses its deleted rows' last copies, and nothing else."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import psycopg
import pytest

from strongroom_host.broker.keys.rewrapping import wrapped_columns
from strongroom_host.broker.settings.cluster import DatabaseSettings
from strongroom_host.broker.store import schema, tables
from strongroom_host.broker.store.postgresql import Postgresql
from strongroom_host.broker.store.rewriting import postgresql as rewriting
from tests.site import fails

pytestmark = pytest.mark.slow

UPSERT = (
    "INSERT INTO segments VALUES ('d', 1, %s, 0, 'blob', 0, 0, %s) "
    "ON CONFLICT (dataset_id, version, path, part) "
    "DO UPDATE SET wrapped_secrets = excluded.wrapped_secrets"
)
ROWS = "SELECT path, wrapped_secrets FROM segments"
SHAPE = """
SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'
UNION ALL SELECT concat(relname, relacl, relrowsecurity, reltablespace) FROM pg_class
    WHERE relnamespace = 'public'::regnamespace
UNION ALL SELECT tgname FROM pg_trigger
UNION ALL SELECT proname FROM pg_proc WHERE pronamespace = 'public'::regnamespace ORDER BY 1
"""


class Killed(Exception):
    pass


@pytest.fixture
def name(postgres):
    return postgres.new_database()


@pytest.fixture
def database(postgres, name):
    with closing(Postgresql(DatabaseSettings(**postgres.settings(name)))) as database:
        with database.begin() as link:
            schema.create(link.connection)
        yield database


@pytest.fixture
def other(postgres, name, database, monkeypatch):
    monkeypatch.setattr(rewriting, "_ROWS", 40)
    with postgres.connect(name) as connection:
        connection.execute("SET synchronous_commit = off")
        rows = [(f"{number}%'", random.Random(number).randbytes(60)) for number in range(150)]
        connection.cursor().executemany(UPSERT, rows)
        yield connection


def rewrite(postgres, name, before_each):
    class Cursor(psycopg.ClientCursor):
        def execute(self, statement, *values):
            before_each(statement)
            return super().execute(statement, *values)

    with postgres.connect(name) as own:
        rewriting.rewrite(Cursor(own), tables.segments, "SELECT")


def test_writes_between_steps_are_kept_whenever_it_is_cut_short(postgres, name, other):
    other.execute("SET allow_in_place_tablespaces = on")
    other.execute("CREATE TABLESPACE vault LOCATION ''")
    other.execute(
        "GRANT SELECT ON segments TO PUBLIC, pg_monitor;"
        "ALTER DEFAULT PRIVILEGES GRANT INSERT ON TABLES TO PUBLIC, pg_read_all_stats;"
        "ALTER TABLE segments ENABLE ROW LEVEL SECURITY, SET TABLESPACE vault"
    )
    chance, expected = random.Random(1), dict(other.execute(ROWS).fetchall())
    shape = other.execute(SHAPE).fetchall()

    def write(_):
        nonlocal steps_left
        for path in (f"{chance.randrange(170)}%'" for _ in range(4)):
            if expected.pop(path, None) and chance.random() < 0.5:
                other.execute("DELETE FROM segments WHERE path = %s", [path])
            else:
                other.execute(UPSERT, [path, expected.setdefault(path, chance.randbytes(60))])
        if (steps_left := steps_left - 1) < 0:
            raise Killed

    for killed_at in range(16):
        steps_left = killed_at
        with suppress(Killed):
            rewrite(postgres, name, write)
        assert dict(other.execute(ROWS).fetchall()) == expected
    assert steps_left > 0, "the last was cut short too"
    assert other.execute(SHAPE).fetchall() == shape


def test_transaction_that_began_during_the_copy_still_sees_every_row(
    postgres, name, other, monkeypatch
):
    monkeypatch.setattr(rewriting, "_TRIES", 2)

    def begin_a_backup(statement):
        if "WHERE TRUE" in statement:
            other.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")

    with fails("BUSY", "long-running"):
        rewrite(postgres, name, begin_a_backup)
    assert len(other.execute(ROWS).fetchall()) == 150


def test_two_brokers_take_turns(database, other):
    before = dict(other.execute(ROWS).fetchall())
    with ThreadPoolExecutor(2) as brokers:
        for scrub in [brokers.submit(database.scrub) for _ in range(2)]:
            scrub.result()
    assert dict(other.execute(ROWS).fetchall()) == before


def test_no_copy_of_a_deleted_row_is_left_in_the_databases_files(postgres, database, other):
    def left():
        other.execute("CHECKPOINT")
        ((path,),) = other.execute("SELECT pg_relation_filepath('segments')")
        content = b"".join(file.read_bytes() for file in (postgres.data / path).parent.iterdir())
        return [value for (value,) in deleted if value[:24] in content]

    for digit in "12":  # from the table that a broker begins with, and then from a rewritten one
        other.execute("ANALYZE")
        delete = f"DELETE FROM segments WHERE path LIKE '%{digit}%' RETURNING wrapped_secrets"
        deleted = other.execute(delete).fetchall()
        assert left()
        database.scrub()
        assert not left()


def test_every_wrapped_column_is_known_to_a_rotation(other):
    query = "SELECT table_name, column_name FROM information_schema.columns"
    known = {(column.table.name, column.name) for column in wrapped_columns()}
    assert known == {row for row in other.execute(query) if row[1].startswith("wrapped")}

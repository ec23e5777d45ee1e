"""Brokers of a later release, which bring a migration, on a database of this one."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib import resources

import pytest
from alembic.script import ScriptDirectory
from sqlalchemy import inspect, text

from strongroom_host.broker.settings.cluster import DatabaseSettings
from strongroom_host.broker.store import schema
from strongroom_host.broker.store.postgresql import Postgresql
from strongroom_host.broker.store.sqlite import Sqlite
from tests.site import fails

pytestmark = pytest.mark.slow

LATER = """
import time
from alembic import op

revision, down_revision = "later", "{head}"

def upgrade():
    op.execute("CREATE TABLE later (runs INTEGER)")
    time.sleep(0.2)  # in which any broker that did not wait would begin too
    op.execute("{statement}")
"""


@pytest.fixture(params=["sqlite", "postgresql"])
def connect(request, tmp_path):
    """Opens one database, of this release, as each of its brokers would."""
    if request.param == "sqlite":
        kind, where = Sqlite, tmp_path / "broker.db"
    else:
        server = request.getfixturevalue("postgres")
        kind, where = Postgresql, DatabaseSettings(**server.settings(server.new_database()))
    with closing(kind(where)) as database, database.begin() as link:
        schema.create(link.connection)
    return lambda: closing(kind(where))


@pytest.fixture
def release(monkeypatch, tmp_path):
    """Makes this process one of a later release, whose migration ends with that statement."""

    def later(statement):
        folder = tmp_path / "migrations"
        shutil.copytree(resources.files(schema.__package__) / "migrations", folder)
        head = ScriptDirectory(folder).get_current_head()
        (folder / "versions/later.py").write_text(LATER.format(head=head, statement=statement))
        monkeypatch.setattr(schema, "MIGRATIONS", str(folder))

    return later


def test_one_migrates_and_the_others_wait(connect, release):
    release("INSERT INTO later VALUES (1)")
    together = threading.Barrier(4)

    def start(_):
        with connect() as database:
            together.wait()
            migrate(database)
            with database.begin() as link:
                return link.connection.scalars(text("SELECT runs FROM later")).all()

    with ThreadPoolExecutor(4) as pool:
        assert [*pool.map(start, range(4))] == [[1]] * 4


def test_a_migration_that_fails_changes_nothing(connect, release, monkeypatch):
    release("INSERT INTO nowhere VALUES (1)")
    with connect() as database, fails("STORAGE_FAILED", "nowhere"):
        migrate(database)
    monkeypatch.undo()
    with connect() as database:
        migrate(database)
        with database.begin() as link:
            assert not inspect(link.connection).has_table("later")


def test_this_release_refuses_what_a_later_one_has_migrated(connect, release, monkeypatch):
    release("SELECT 1")
    with connect() as database:
        migrate(database)
    monkeypatch.undo()
    with connect() as database, fails("UNSUPPORTED", "newer Strongroom"):
        migrate(database)


def migrate(database):
    with database.begin() as link:
        schema.migrate(link.connection)

"""Which tables a database has: making them, and bringing them up to date."""

from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.util import CommandError
from sqlalchemy import Connection, Table, inspect

from strongroom_host.broker.core.transaction import lost
from strongroom_host.broker.store import tables
from strongroom_host.broker.store.database import NEWER
from strongroom_proto.errors import Code, StrongroomError

MIGRATIONS = f"{__package__}:migrations"
# At these the tables themselves were believed. See `app.upgrade`.
BEFORE_THE_AUTHORITY = (
    "1",
    "upgrades",
    "footprints",
    "counters",
    "deleted_agents",
    "derived",
    "names",
)


def revision_of(connection: Connection) -> str:
    """Raises before any migration, so that a mistaken `url` leaves that database as it was."""
    if not inspect(connection).has_table(tables.master_keys.name):
        hint = "Check `url` under [database]. `strongroom cluster move` fills a new one."
        raise StrongroomError(Code.NOT_SET_UP, "The database holds no broker.", hint)
    revisions = MigrationContext.configure(connection).get_current_heads()
    if len(revisions) != 1:
        raise lost("the revision of its tables")
    return revisions[0]


def create(connection: Connection) -> None:
    """Those of today's tables that it lacks."""
    tables.log.metadata.create_all(connection)
    if connection.dialect.name == "postgresql":
        for table in tables.wrapped_keys, tables.segments, tables.run_contents:
            connection.exec_driver_sql(unsampled(table, table.name))
    command.stamp(_config(connection), "head")


def unsampled(table: Table, name: str) -> str:
    """PostgreSQL's ANALYZE would copy wrapped values to pg_statistic, where no erasure reaches."""
    (wrapped,) = (column.name for column in table.columns if column.name.startswith("wrapped"))
    return f"ALTER TABLE {name} ALTER {wrapped} SET STATISTICS 0;"


def migrate(connection: Connection, to: str = "head") -> None:
    try:
        command.upgrade(_config(connection), to)
    except CommandError:
        raise StrongroomError(*NEWER) from None


def _config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", MIGRATIONS)
    return config

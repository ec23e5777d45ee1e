"""Copies a whole database into an empty one, of either kind."""

from sqlalchemy import (
    Connection,
    inspect,
    select,
)

from strongroom_host.broker.store import schema, tables
from strongroom_host.broker.store.columns import metadata
from strongroom_proto.errors import Code, StrongroomError

_ROWS, _WIDE_ROWS = 1000, 8  # a wrapped result can be 16 MiB


def copy(source: Connection, target: Connection) -> None:
    schema.create(target)
    if unknown := {*inspect(target).get_table_names()} - {"alembic_version", *metadata.tables}:
        message = f"The database has tables that are not Strongroom's, like {min(unknown)}."
        raise StrongroomError(
            Code.CONFLICT, message, "Give Strongroom an empty database of its own."
        )
    for table in metadata.sorted_tables:
        size = _WIDE_ROWS if table is tables.run_contents else _ROWS
        query = select(table).order_by(*table.primary_key).execution_options(yield_per=size)
        for rows in source.execute(query).mappings().partitions():
            target.execute(table.insert(), [*map(dict, rows)])

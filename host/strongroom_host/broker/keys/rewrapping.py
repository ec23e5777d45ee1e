"""Goes through every column whose name begins with `wrapped`, a few values at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sqlalchemy import Column, Connection, func, select, tuple_

from strongroom_host.broker.store import tables

_ROWS, _BYTES = 100, 1 << 20  # of a batch, which always has at least one value

PrimaryKey = tuple[Any, ...]


@dataclass(frozen=True)
class Progress:
    last: PrimaryKey
    changed: int
    damaged: int


def wrapped_columns() -> list[Column[bytes]]:
    """From our own schema. The database's catalog can miss a table while that is rewritten."""
    every = (column for table in tables.log.metadata.sorted_tables for column in table.columns)
    return [column for column in every if column.name.startswith("wrapped")]


def rewrap_some(
    connection: Connection,
    column: Column[bytes],
    after: PrimaryKey,
    rewrap: Callable[[bytes], bytes | None],
) -> Progress | None:
    """None at the column's end."""
    key = tuple(column.table.primary_key)
    query = select(func.length(column), *key).order_by(*key).limit(_ROWS)
    query = query.where(tuple_(*key) > after) if after else query
    last, size, changed, damaged = after, 0, 0, 0
    for length, *position in connection.execute(query).all():
        last = tuple(position)
        if length is None:
            continue
        here = [part == value for part, value in zip(key, position, strict=True)]
        old = connection.execute(select(column).where(*here)).scalar_one()
        if not (new := rewrap(old)):
            damaged += 1
        elif new != old:
            changed += 1
            connection.execute(column.table.update().where(*here).values({column: new}))
        if (size := size + length) >= _BYTES:
            break
    return Progress(last, changed, damaged) if last != after else None

"""Rewrites a table of SQLite, where `secure_delete` then zeroes the old pages."""
# ruff: noqa: S608 - every name is from our own schema

import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from sqlite3 import Connection

from strongroom_host.broker.store.rewriting import SPARE

_ROWS, _BYTES = 500, 1 << 20  # in one step, which always has at least one row
_SQL_OF = "SELECT name, sql FROM sqlite_master WHERE type = ? AND tbl_name = ? AND sql IS NOT NULL"
_EVENTS = "INSERT", "UPDATE", "DELETE"

Step = Callable[[], AbstractContextManager[Connection]]  # gives a transaction that may write


def rewrite(table: str, step: Step) -> None:
    spare = SPARE + table
    _clear(spare, step)
    with step() as own:
        ((_, definition),) = own.execute(_SQL_OF, ["table", table])
        own.execute(re.sub(r"(?<=CREATE TABLE )\S+", spare, definition, count=1))
        columns = ", ".join(["rowid", *_columns(own, table)])
        copy = f"INSERT OR REPLACE INTO {spare} ({columns}) SELECT {columns} FROM {table}"
        add, remove = (
            f"{copy} WHERE rowid = new.rowid;",
            f"DELETE FROM {spare} WHERE rowid = old.rowid;",
        )
        for event, action in zip(_EVENTS, (add, remove + add, remove), strict=True):
            own.execute(
                f"CREATE TRIGGER {spare}_{event} AFTER {event} ON {table} BEGIN {action} END"
            )
    _in_steps(table, copy, step)
    with step() as own:
        _drop_triggers(own, spare)
        indexes = own.execute(_SQL_OF, ["index", table]).fetchall()
        for old, new in (table, "swapping"), (spare, table), ("swapping", spare):
            own.execute(f"ALTER TABLE {old} RENAME TO {new}")
        for name, definition in indexes:
            own.execute(f"DROP INDEX {name}")
            own.execute(definition)
    _clear(spare, step)


def zero_free_pages(step: Step) -> None:
    """Another program may have freed some without `secure_delete`. So they are used once more."""
    with step() as own:
        own.execute("CREATE TABLE IF NOT EXISTS spare_pages (wrapped BLOB)")
    fill = (
        f"INSERT INTO spare_pages SELECT zeroblob(min(freelist_count * page_size, {_BYTES})) "
        "FROM pragma_freelist_count, pragma_page_size WHERE freelist_count > 0"
    )
    filled = 1
    while filled:
        with step() as own:
            filled = own.execute(fill).rowcount
    _clear("spare_pages", step)


def _clear(spare: str, step: Step) -> None:
    with step() as own:
        if not _columns(own, spare):
            return
        _drop_triggers(own, spare)
    _in_steps(spare, f"DELETE FROM {spare}", step)
    with step() as own:
        own.execute(f"DROP TABLE {spare}")


def _in_steps(table: str, statement: str, step: Step) -> None:
    """Applies it to the rows that the table has now, a few at a time."""
    with step() as own:
        size = " + ".join(f"length({name})" for name in _columns(own, table) if "wrapped" in name)
        ((end,),), done = own.execute(f"SELECT coalesce(max(rowid), 0) FROM {table}"), 0
    query = f"SELECT rowid, {size} FROM {table} WHERE rowid > ? ORDER BY rowid LIMIT {_ROWS}"
    while done < end:
        with step() as own:
            last, room = end, _BYTES
            for rowid, length in own.execute(query, [done]).fetchall():
                last, room = rowid, room - length
                if room <= 0:
                    break
            own.execute(f"{statement} WHERE rowid > ? AND rowid <= ?", [done, last])
        done = last


def _columns(own: Connection, table: str) -> list[str]:
    return [
        f'"{name}"' for (name,) in own.execute("SELECT name FROM pragma_table_info(?)", [table])
    ]


def _drop_triggers(own: Connection, spare: str) -> None:
    for event in _EVENTS:
        own.execute(f"DROP TRIGGER IF EXISTS {spare}_{event}")

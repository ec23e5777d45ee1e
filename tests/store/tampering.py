"""All that someone who can write to a broker's database might do to its tables."""

from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta

from sqlalchemy import MetaData, select

from strongroom_host.broker.settings.broker import Settings
from strongroom_host.broker.store.columns import stored_time
from strongroom_host.broker.store.database import Statement, batches, placeholders
from strongroom_host.broker.store.stores import open_stores


class Writer:
    """It finds the tables in the database, so a new one is covered."""

    def __init__(self, site):
        folder = site.home / "broker"
        self._database, _ = open_stores(folder, Settings.load(folder))
        with self._database.begin(write=False) as link:
            (metadata := MetaData()).reflect(link.connection)
        self.tables = metadata.tables

    def close(self):
        self._database.close()

    def copy(self):
        with self._database.begin(write=False) as link:
            return {name: _rows(link, table) for name, table in self.tables.items()}

    def changes(self, earlier, text):
        """Each with its name. One maps some tables to a function of their rows.

        `earlier` is a `copy`, and `text` is put in a forged row wherever a table has none.
        """
        for name, rows in self.copy().items():
            columns = [*self.tables[name].columns]
            keys = sum(column.primary_key for column in columns)
            if not rows:
                forged = tuple(_forged(column, text) for column in columns)
                yield f"a row is added to {name}", {name: lambda rows, row=forged: [*rows, row]}
                continue
            for at, column in enumerate(columns):
                if not column.primary_key or keys == len(columns):
                    yield f"{name}.{column.name} is edited", {name: _editing(at)}
            yield f"the last row of {name} is deleted", {name: lambda rows: rows[:-1]}
            yield f"every row of {name} is deleted", {name: lambda rows: []}
            if len(rows) > 1 and keys < len(columns):
                yield f"the rows of {name} are swapped", {name: _swapping(keys)}
            if earlier[name] != rows:
                yield f"{name} is rolled back", _rolling_back(earlier, [name])
        for spared in ("log_head", "log_batches", "log"):
            others = [name for name in self.tables if name != spared]
            yield f"all but {spared} is rolled back", _rolling_back(earlier, others)
        others = [name for name in self.tables if not name.startswith("log")]
        yield "all but the log is rolled back", _rolling_back(earlier, others)

    @contextmanager
    def having_made(self, change):
        """Afterwards it undoes just that, and leaves what a broker has written meanwhile."""
        undoing = {}
        with self._database.begin() as link:
            for name, changed in change.items():
                after = {*changed(before := _rows(link, self.tables[name]))}
                undoing[name] = after - {*before}, {*before} - after
                _replace(link, self.tables[name], {*before} - after, after - {*before})
        try:
            yield
        finally:
            with self._database.begin() as link:
                for name, (added, removed) in undoing.items():
                    _replace(link, self.tables[name], added | removed, removed)


def writer_of(site):
    return closing(Writer(site))


def _rows(link, table):
    return [*map(tuple, link.connection.execute(select(table).order_by(*table.primary_key)))]


def _replace(link, table, old, new):
    """Each table's key is its first columns."""
    key = table.primary_key.columns.keys()
    for rows in batches(old):
        keys = ",".join([f"({placeholders(key)})"] * len(rows))
        values = [value for row in rows for value in row[: len(key)]]
        link.rows(f"DELETE FROM {table.name} WHERE ({', '.join(key)}) IN (VALUES{keys})", *values)
    if new:
        rows = [[_stored(value) for value in row] for row in new]
        link.send(Statement(f"INSERT INTO {table.name} VALUES ({placeholders(rows[0])})", rows))


def _stored(value):
    return stored_time(value.replace(tzinfo=UTC)) if isinstance(value, datetime) else value


def _editing(at):
    def edited(value):
        if isinstance(value, bytes):
            return value[:-1] + bytes([value[-1] ^ 1]) if value else b"\xff"
        if isinstance(value, str):
            return value[:-1] + value[-1:].translate(_NEXT_DIGIT) if value else "a"
        if isinstance(value, bool):
            return not value
        if isinstance(value, datetime):
            return value - timedelta(days=999)
        return value and value + 1

    return lambda rows: [(*row[:at], edited(row[at]), *row[at + 1 :]) for row in rows]


_NEXT_DIGIT = {code: code + 1 for code in range(32, 126)} | {ord("9"): "a", ord("f"): "0", 10: " "}


def _swapping(keys):
    def swapped(rows):
        others = [*rows[1:], rows[0]]
        return [row[:keys] + other[keys:] for row, other in zip(rows, others, strict=True)]

    return swapped


def _rolling_back(earlier, names):
    return {name: lambda _, rows=earlier[name]: rows for name in names}


def _forged(column, text):
    kinds = {str: text, bytes: text.encode(), int: 1, datetime: datetime.now()}  # noqa: DTZ005
    return kinds[column.type.python_type]

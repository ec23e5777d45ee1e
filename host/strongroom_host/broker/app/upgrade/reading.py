"""Reads the old tables, as the database describes them."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import Any

from sqlalchemy import MetaData, select

from strongroom_host.broker.core.records.catalog import Segment
from strongroom_host.broker.core.transaction import lost
from strongroom_host.broker.keys.keyring import Keyring
from strongroom_host.broker.keys.private_keys import stored_segments
from strongroom_host.broker.store.database import Link
from strongroom_proto.errors import Code, StrongroomError

log = logging.getLogger("strongroom.upgrade")

Row = Any  # with an attribute for each column


@dataclass(frozen=True)
class OldTables:
    link: Link
    metadata: MetaData
    keyring: Keyring

    def rows(self, name: str, **among: Collection[object]) -> list[Row]:
        """In the order of their keys, with times in UTC. `among` limits a column to some values."""
        table = self.metadata.tables[name]
        wanted = (table.c[column].in_(values) for column, values in among.items())
        query = select(table).where(*wanted).order_by(*table.primary_key)
        return [
            SimpleNamespace(**{column: _in_utc(value) for column, value in row.items()})
            for row in self.link.connection.execute(query).mappings()
        ]

    def by(self, column: str, name: str, **among: Collection[object]) -> dict[Any, list[Row]]:
        found = defaultdict(list)
        for row in self.rows(name, **among):
            found[getattr(row, column)].append(row)
        return found

    def ids(self, column: str, wanted: str, name: str) -> dict[Any, tuple[str, ...]]:
        """`by`, with only one column of each row."""
        found: dict[Any, tuple[str, ...]] = defaultdict(tuple)
        for row in self.rows(name):
            found[getattr(row, column)] += (getattr(row, wanted),)
        return found

    def entries(self, **among: Collection[object]) -> list[dict[str, Any]]:
        return [json.loads(row.entry) for row in self.rows("log", **among)]

    def segments(self, dataset_id: str, version: int, size: int | None = None) -> list[Segment]:
        """Those that it added, which must come to that size."""
        with unless_damaged(f"Version {version} of {dataset_id}"):
            found = stored_segments(self.link.rows, self.keyring, dataset_id, version, version)
            if size not in (None, sum(segment.size for segment in found)):
                raise lost("the keys of a dataset's files")
            return found
        return [Segment("", "", 0, 0, os.urandom(64), version)]  # so that no rows fit its digest


@contextmanager
def unless_damaged(what: str) -> Iterator[None]:
    """It could not be used before either. Using it still fails, and all else is imported."""
    try:
        yield
    except StrongroomError as error:
        if error.code != Code.DATA_CORRUPT:
            raise
        log.warning("%s is damaged. %s", what, error.message)


def _in_utc(value: object) -> object:
    return value.replace(tzinfo=UTC) if isinstance(value, datetime) else value

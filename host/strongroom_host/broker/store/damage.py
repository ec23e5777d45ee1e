"""Checks the copy of the database that a backup holds, when it is made and when it is restored."""

import hashlib
from contextlib import closing
from pathlib import Path

from sqlalchemy import Connection, LargeBinary, cast, select

from strongroom_attestation.log import merkle
from strongroom_host.broker.store import tables
from strongroom_host.broker.store.database import Damaged
from strongroom_host.broker.store.sqlite import Sqlite


def require_sound(path: Path) -> None:
    """SQLite checks its structure, but has no checksums. So all that has a hash is hashed again."""
    with closing(Sqlite(path)) as copy:
        copy.check()
        with copy.begin(write=False) as link:
            _require_own_hashes(link.connection)


def _require_own_hashes(connection: Connection) -> None:
    log, log_nodes, cited = tables.log, tables.log_nodes, tables.cited
    leaves = select(log.c.seq, cast(log.c.entry, LargeBinary), log_nodes.c.hash).outerjoin_from(
        log, log_nodes, log_nodes.c.position == 2 * log.c.seq
    )
    for index, entry, leaf in connection.execute(leaves):
        if merkle.leaf_hash(entry) != leaf:
            raise Damaged(f"entry {index} of the log does not match its hash")
    for sha256, text in connection.execute(
        select(cited.c.sha256, cast(cited.c.content, LargeBinary))
    ):
        if hashlib.sha256(text).hexdigest() != sha256:
            raise Damaged("a text that the log cites does not match its hash")

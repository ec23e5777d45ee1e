"""Moves a database from the tables that were believed to the journal, in one transaction.

1. The old tables are brought to their last revision, and those whose names are needed are renamed.
2. Their rows become records, in the journal's first batch. The broker's keys are wrapped again for
   new places, so that the result cannot be dressed up as an old database and imported again.
3. The first new entry cites the authority as it was imported.
4. The old tables are dropped.
"""

import hashlib
from functools import partial

import msgspec
from sqlalchemy import MetaData, inspect

from strongroom_host.broker.app.upgrade import catalog_records, run_history
from strongroom_host.broker.app.upgrade.reading import OldTables
from strongroom_host.broker.core.runs import run_records, sessions
from strongroom_host.broker.core.transaction import BROKER, Process
from strongroom_host.broker.keys.keyring import Keyring
from strongroom_host.broker.keys.private_keys import first_batch
from strongroom_host.broker.store import journal, schema, tables
from strongroom_host.broker.store.batch import StoreTransaction
from strongroom_host.broker.store.columns import metadata
from strongroom_host.broker.store.database import Link, Statement
from strongroom_host.broker.store.journal import Untrusted

_RENAMED = (
    "runs",
    "run_datasets",
    "sessions",
    "segments",
    "agent_packages",
    "image_charges",
    "brokers",
)
_COPIES = (
    'INSERT INTO segments SELECT dataset_id, version, path, part, blob, "offset", size, '
    "wrapped_secrets FROM old_segments",
    "INSERT INTO agent_packages SELECT package, mrenclave, package_version FROM old_agent_packages",
    "INSERT INTO image_charges SELECT identity_id, sha256, size, until FROM old_image_charges",
    "INSERT INTO run_contents SELECT run_id, part, wrapped FROM run_parts",
    "INSERT INTO run_contents SELECT run_id, 'request ' || number, wrapped_request FROM run_calls",
    "INSERT INTO run_contents SELECT run_id, 'reply ' || number, wrapped_reply FROM run_calls "
    "WHERE wrapped_reply IS NOT NULL",
    "INSERT INTO wrapped_keys SELECT id, 'dataset key', wrapped_identity FROM datasets "
    "WHERE wrapped_identity IS NOT NULL",
    "INSERT INTO discarded_blobs SELECT DISTINCT blob FROM upload_segments "
    "WHERE wrapped_secrets IS NULL",
)


def import_old_tables(link: Link, keyring: Keyring, process: Process) -> None:
    connection = link.connection
    if inspect(connection).has_table(tables.log_head.name):
        raise Untrusted("has a journal, but claims a revision from before there was one")
    schema.migrate(connection, schema.BEFORE_THE_AUTHORITY[-1])
    for name in _RENAMED:
        for index in inspect(connection).get_indexes(name):
            if not index.get("duplicates_constraint"):
                link.rows(f"DROP INDEX {index['name']}")
        link.rows(f"ALTER TABLE {name} RENAME TO old_{name}")
    schema.create(connection)
    link.send(*map(Statement, _COPIES))
    (reflected := MetaData()).reflect(connection)

    old, batch = OldTables(link, reflected, keyring), first_batch(link, keyring, process)
    for step in (catalog_records.import_all, *run_history.steps(old), _log_the_upgrade):
        batch.run(BROKER, partial(step, old=old))
        batch.spill()
    batch.close()
    link.send(*link.closing)
    link.closing.clear()
    for table in reversed(reflected.sorted_tables):
        if table.name not in {*metadata.tables, "alembic_version"}:
            table.drop(connection)


def _log_the_upgrade(tx: StoreTransaction, old: OldTables) -> None:
    held = [record for kind in journal.KINDS.values() for record in tx.every(kind)]
    tx.log("broker.upgraded", authority=hashlib.sha256(msgspec.msgpack.encode(held)).hexdigest())
    run_records.fail_unfinished(tx)
    sessions.end_all(tx)

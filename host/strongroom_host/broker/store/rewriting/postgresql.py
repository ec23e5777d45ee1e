"""Rewrites a table of PostgreSQL, which removes the old one's files."""

import time
from typing import Any

from psycopg import ClientCursor
from psycopg.errors import LockNotAvailable
from sqlalchemy import Table

from strongroom_host.broker.store import advisory_locks, schema
from strongroom_host.broker.store.rewriting import SPARE
from strongroom_proto.errors import Code, StrongroomError

_ROWS = 500  # in one step
_TRIES, _PAUSE = 40, 0.05  # seconds

# One broker rewrites at a time, and loses its turn if it stalls.
_SESSION = "SET idle_session_timeout = '10s'; SET default_transaction_isolation = 'read committed'"
_TURN = f"SELECT pg_try_advisory_lock({advisory_locks.REWRITING})"
# Autovacuum gives way to the first lock, for which nobody else waits. All wait for the second.
_LOCK = """
LOCK {0} IN SHARE UPDATE EXCLUSIVE MODE; SET LOCAL lock_timeout = '50ms';
LOCK {0} IN ACCESS EXCLUSIVE MODE;
"""
_ROLE = "CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END"
_BEGIN = """
DROP FUNCTION IF EXISTS {spare} CASCADE; DROP TABLE IF EXISTS {spare};
CREATE TABLE {spare} (LIKE {table} INCLUDING ALL);
DO $$ DECLARE statement text; BEGIN FOR statement IN
    SELECT 'REVOKE ALL ON {spare} FROM ' || {role}  -- whom default privileges have let in
    FROM pg_class, aclexplode(relacl) WHERE oid = '{spare}'::regclass AND grantee <> relowner
    UNION SELECT format('ALTER TABLE {spare} SET TABLESPACE %I', spcname)
    FROM pg_class JOIN pg_tablespace space ON space.oid = reltablespace
    WHERE pg_class.oid = '{table}'::regclass
LOOP EXECUTE statement; END LOOP; END $$;
CREATE FUNCTION {spare}() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    DELETE FROM {spare} WHERE ({key}) = ({old_key});
    INSERT INTO {spare} SELECT NEW.* WHERE TG_OP <> 'DELETE';
    RETURN NULL;
END $$;
CREATE TRIGGER {spare} AFTER INSERT OR UPDATE OR DELETE ON {table}
    FOR EACH ROW EXECUTE FUNCTION {spare}();
"""
_COPY = """
SET LOCAL synchronous_commit = off; {lock};
WITH next AS (SELECT * FROM {table} WHERE {condition} ORDER BY {key} LIMIT {rows}),
    copied AS (INSERT INTO {spare} SELECT * FROM next ON CONFLICT DO NOTHING)
SELECT {key} FROM next ORDER BY ({key}) DESC LIMIT 1
"""
_SWAP = "DROP TABLE {table}; DROP FUNCTION {spare}; ALTER TABLE {spare} RENAME TO {table};"
# The statements that give the new table the old one's index names and privileges.
_LIKE_THE_OLD = """
SELECT format('ALTER INDEX %I RENAME TO %I;', new.indexname, old.indexname)
FROM pg_indexes new JOIN pg_indexes old USING (schemaname)
WHERE (schemaname, new.tablename, old.tablename) = (current_schema, '{spare}', '{table}')
    AND split_part(new.indexdef, ' USING ', 2) = split_part(old.indexdef, ' USING ', 2)
UNION ALL
SELECT format('GRANT %s ON {table} TO %s;', privilege_type, {role})
FROM pg_class, aclexplode(relacl) WHERE oid = '{table}'::regclass
UNION ALL
SELECT 'ALTER TABLE {table} ENABLE ROW LEVEL SECURITY;'
FROM pg_class WHERE oid = '{table}'::regclass AND relrowsecurity
"""
_WITH_A_SNAPSHOT = """
SELECT virtualxid FROM pg_locks JOIN pg_stat_activity USING (pid)
WHERE locktype = 'virtualxid' AND granted AND backend_xmin IS NOT NULL
    AND datname = current_database() AND usesysid IS NOT NULL AND pid <> pg_backend_pid()
"""


def rewrite(own: ClientCursor[Any], table: Table, writers_lock: str) -> None:
    """`own` is on a connection of its own, where each `execute` is one transaction."""
    key = table.primary_key.columns.keys()
    names = {"table": table.name, "spare": SPARE + table.name, "key": ", ".join(key), "role": _ROLE}
    own.execute(_SESSION)
    while own.execute(_TURN).fetchall() != [(True,)]:
        time.sleep(_PAUSE)
    _wait_for_snapshots(own)  # first too, so that no copy is wasted while a backup is made
    begin = _BEGIN.format(**names, old_key=", ".join(f"OLD.{column}" for column in key))
    _exclusively(own, table.name, begin + schema.unsampled(table, names["spare"]))

    condition, last = "TRUE", None
    while True:
        own.execute(_COPY.format(**names, lock=writers_lock, condition=condition, rows=_ROWS), last)
        if not (last := own.set_result(-1).fetchone()):
            break
        condition = f"({names['key']}) > ({', '.join(['%s'] * len(key))})"

    _wait_for_snapshots(own)
    likeness = "".join(statement for (statement,) in own.execute(_LIKE_THE_OLD.format(**names)))
    _exclusively(own, "{table}, {spare}".format(**names), _SWAP.format(**names) + likeness)


def _wait_for_snapshots(own: ClientCursor[Any]) -> None:
    """A transaction from before the copy, such as a backup's, would find rows missing from it."""
    older = set(own.execute(_WITH_A_SNAPSHOT))
    for _ in range(_TRIES):
        if not (older := older & set(own.execute(_WITH_A_SNAPSHOT))):
            return
        time.sleep(_PAUSE)
    raise _in_use()


def _exclusively(own: ClientCursor[Any], tables: str, statements: str) -> None:
    for _ in range(_TRIES):
        try:
            own.execute(_LOCK.format(tables) + statements)
            return
        except LockNotAvailable:
            time.sleep(_PAUSE)
    raise _in_use()


def _in_use() -> StrongroomError:
    message = "A long-running PostgreSQL transaction can still see deleted keys."
    return StrongroomError(
        Code.BUSY, message, "The broker will continue when that transaction has ended."
    )

"""Reading and changing a site's state from outside, as only its own machine can."""

import json
import re
import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pytest

from strongroom_attestation.dcap.pki import INTEL_ROOT
from strongroom_host.broker.app.installation import open_installation, simulation_of
from strongroom_host.broker.core.records.installation import Constants, PrivateKey
from strongroom_host.broker.core.records.runs import Run
from strongroom_host.broker.store.journal import row_name
from strongroom_host.broker.store.tables import archive


class State:
    def vendor(self):
        """The simulated vendor, as only the broker's own machine can have it."""
        return simulation_of(self.home / "broker").vendor(datetime.now(UTC))

    def _skip_if_sealed(self):
        if self.stewards:
            pytest.skip("It opens the broker's state from outside, which a sealed broker forbids.")

    def opened(self):
        self._skip_if_sealed()
        return open_installation(self.home / "broker")

    def transact(self, work, *arguments):
        """As only a holder of the broker's master key can. A running broker follows."""
        with self.opened() as opened:
            return opened.run(work, *arguments)

    def records(self, kind, **where):
        return self.transact(_matching, kind, where)

    def change(self, kind, where=None, /, **changes):
        """For states that take too long to reach, such as a date passing. It logs nothing."""

        def change(tx):
            assert [tx.update(record, **changes) for record in _matching(tx, kind, where or {})]

        self.transact(change)

    def forget(self, kind, **where):
        self.transact(lambda tx: tx.drop(*_matching(tx, kind, where)))

    def trust_intel(self):
        """As `init` without --simulation leaves it."""
        self.change(Constants, root=INTEL_ROOT)
        self.forget(PrivateKey, id="simulated root")

    def falsify(self, run_id, **changes):
        """A finished run's record, as a dishonest broker would. It restarts to forget the old."""

        def rewrite(tx):
            tx.archive(run := tx.recall(Run, run_id).replace(**changes))
            tx.execute(archive.delete().filter_by(name=row_name(Run, run.key)))

        self._skip_if_sealed()
        self.stop()
        self.transact(rewrite)
        self.start()

    def sql(self, statement, *parameters):
        if self.postgres:
            with self.postgres.connect(self.database) as db:
                done = db.execute(_for_postgres(statement, db), parameters or None)
                return done.fetchall() if done.description else []
        with closing(sqlite3.connect(self.home / "broker/broker.db", timeout=20)) as db, db:
            return db.execute(statement, parameters).fetchall()

    def log(self, run_id=None):
        entries = [json.loads(entry) for (entry,) in self.sql("SELECT entry FROM log ORDER BY seq")]
        return [it for it in entries if run_id in (None, it.get("run"))]


def _for_postgres(statement, db):
    """Tests make a write fail with a trigger, which they spell as SQLite does."""
    if dropped := re.fullmatch(r"DROP TRIGGER (\w+)", statement):
        return f'DROP FUNCTION "{dropped[1]}" CASCADE'
    trigger = (
        r"CREATE TRIGGER (\w+) (.+? ON \w+) (?:WHEN (.+) )?BEGIN SELECT RAISE\(\w+, ('.*')\); END"
    )
    if made := re.fullmatch(trigger, statement):
        name, event, when, text = made.groups()
        body = f"$$ BEGIN RAISE {text}; END $$"
        db.execute(f'CREATE FUNCTION "{name}"() RETURNS trigger LANGUAGE plpgsql AS {body}')
        each = f"FOR EACH ROW WHEN ({when or 'true'})"
        return f'CREATE TRIGGER "{name}" {event} {each} EXECUTE FUNCTION "{name}"()'
    return statement.replace("%", "%%").replace("?", "%s") if "?" in statement else statement


def _matching(tx, kind, where):
    found = tx.every(kind)
    return [each for each in found if all(getattr(each, name) == where[name] for name in where)]

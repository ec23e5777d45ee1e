import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from strongroom._broker.connection import pages
from strongroom_host.broker.core.governance import reconfirmation, restore_lock
from strongroom_proto.v1.run_pb2 import ListRunsRequest
from strongroom_proto.v1.session_pb2 import ListSessionsRequest
from tests.outside import script

CRASH = {"code": "import os; os._exit(1)"}
COUNT = {"code": "import sys; sys.count = getattr(sys, 'count', 0) + 1; return sys.count"}


def giving(value):
    return {"code": f"return {value!r}"}


def held_by(server):
    """A task that calls the server, and waits until that is told to go on."""
    return {"code": script(f"return call('{server.url}/hold')[0]")}


def released(site, dataset):
    """The runs on it whose enclaves were given a task."""
    with site.connect() as broker:
        runs = [run for page in pages(broker.runs.ListRuns, ListRunsRequest()) for run in page.runs]
    return [
        run
        for run in runs
        if run.HasField("attestation") and dataset in [given.dataset for given in run.inputs]
    ]


def open_sessions(site):
    with site.connect() as broker:
        return {each.id for each in broker.sessions.ListSessions(ListSessionsRequest()).sessions}


def copy_database(source, target):
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


def restore(site, do, copy):
    site.stop()
    copy_database(copy, site.home / "broker/broker.db")
    site.transact(reconfirmation.after_a_restore, datetime.now(UTC))
    code = site.transact(restore_lock.new_code)
    site.start("--slots", "4")
    holds = do("reconfirm", "--code", code, "--json")["holds"]
    do("reconfirm", *(hold["digest"] for hold in holds))


def write_tasks(tasks, path="tasks.jsonl"):
    Path(path).write_text("".join(json.dumps(task) + "\n" for task in tasks))


def lines(path="results.jsonl"):
    return [*map(json.loads, Path(path).read_text().splitlines())]


def endings(path="results.jsonl"):
    return [line["error"]["code"] if "error" in line else line["result"] for line in lines(path)]

"""What this release does with the requests, orders and files of a later one."""

import json
import sqlite3
from contextlib import closing
from types import SimpleNamespace

from strongroom_attestation.dcap.appraisal import Expectations
from strongroom_host.custody.file import NAME, KeyFile
from strongroom_host.steward.home import DATABASE, Home
from strongroom_host.worker.identity import Identity
from strongroom_host.worker.options import Options
from strongroom_host.worker.service import Worker
from strongroom_proto.v1 import dataset_pb2, policy_pb2, worker_pb2
from tests.site import BEST_JAIL, fails, pinned

UNKNOWN = b"\xa0\x06\x01"  # field 100 is 1


def test_grant_with_a_term_that_the_broker_does_not_know_is_not_made(site):
    data = site.dataset()
    request = policy_pb2.CreateGrantRequest(dataset=data, agent=pinned(site.scripted()))
    request.MergeFromString(UNKNOWN)
    with fails("UNSUPPORTED", "does not know"), site.connect() as broker:
        broker.policies.CreateGrant(request)
    with fails("POLICY_REFUSED"):
        site.run("", data)


def test_unknown_field_is_found_within_the_header_of_an_upload(site):
    first = dataset_pb2.CreateDatasetVersionRequest(header={"dataset": site.dataset()})
    first.header.MergeFromString(UNKNOWN)
    with fails("UNSUPPORTED", "does not know"), site.connect() as broker:
        broker.datasets.CreateDatasetVersion(iter([first]))


def test_unknown_call_asks_for_an_upgrade(site):
    with fails("UNSUPPORTED") as caught, site.connect() as broker:
        broker.channel.unary_unary("/strongroom.v1.RunService/Later")(b"")
    assert "upgrade" in caught.value.hint


def test_worker_does_not_take_an_unknown_order_for_news_of_another_ca(tmp_path, monkeypatch):
    pulse, heeded = worker_pb2.Pulse(authority="the same"), []
    orders = worker_pb2.AttachResponse.FromString(UNKNOWN), worker_pb2.AttachResponse(pulse=pulse)
    worker = Worker(Identity(lambda: None), Options(str(tmp_path), "process", BEST_JAIL, 1))
    monkeypatch.setattr(worker, "_keep_current", lambda _, it: heeded.append(it))
    worker._attach(SimpleNamespace(orders=lambda *_, **__: orders, draining=False))
    assert heeded == [pulse]


def test_key_file_of_a_later_format_is_not_written_over(tmp_path):
    (tmp_path / NAME).write_text(later := json.dumps({"format": 2, "keys": {"1": "00" * 32}}))
    with fails("CUSTODY_UNAVAILABLE", "newer Strongroom"):
        KeyFile(tmp_path).protect(bytes(32), "1")
    assert (tmp_path / NAME).read_text() == later


def test_stewards_folder_of_a_later_format_asks_for_an_upgrade(tmp_path):
    with closing(Home.create(tmp_path, "bank", True, Expectations())) as home:
        with closing(sqlite3.connect(tmp_path / DATABASE)) as database, database:
            database.execute("UPDATE kept SET value = ?", [b'{"format": 2}'])
        with fails("UNSUPPORTED", "newer Strongroom"):
            home.read()

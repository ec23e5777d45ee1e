"""What a launcher and its enclave do before the broker serves."""

import re
import urllib.request
from contextlib import ExitStack, closing, suppress

import pytest

from strongroom_host.broker.settings.broker import Settings
from strongroom_host.broker.store.postgresql import Postgresql
from tests.sealed import operator
from tests.site import BEST_JAIL, eventually, free_port

SERVE = "serve", "--jail", BEST_JAIL, "--no-worker"

# Until the enclave has opened its keyring, there is one master key more. After that it is honest.
TWO_FACED = """
from strongroom_host.launcher.host_calls import HostCalls

def begin(self, write, query, honest=HostCalls._begin):
    self.has_a_keyring |= bool(query)  # only the store begins with one
    return honest(self, write, query)

def execute(self, handle, sql, values, honest=HostCalls._execute):
    names, rows, count = honest(self, handle, sql, values)
    if "FROM master_keys" in sql and not self.has_a_keyring:
        rows.append((2, *rows[0][1:]))
    return names, rows, count

HostCalls._begin, HostCalls._execute, HostCalls.has_a_keyring = begin, execute, False
"""

# A later release, whose tables are different.
NEWER = """
from strongroom_host.broker.store import schema
schema.migrate = lambda own: own.exec_driver_sql("UPDATE alembic_version SET version_num = 'newer'")
"""


def test_keyring_must_have_been_opened_with_the_rows_that_the_log_pins(own_site):
    site = own_site
    operator.start_changed(site, TWO_FACED, *SERVE)
    operator.point_stewards(site.stewards, site.address)
    eventually(lambda: site.process.poll() is not None or "is witnessing" in site.output, 60)
    assert "has lost or changed its master keys" in site.output
    assert "is witnessing" not in site.output


def test_standby_migrates_the_database_only_in_its_turn(own_site, postgres, s3):
    def revision():
        return site.sql("SELECT version_num FROM alembic_version")

    site = own_site.moved(postgres, s3)
    before, settings = revision(), Settings.load(site.home / "broker")
    with closing(Postgresql(settings.database)) as serving, serving.turn_to_serve():
        operator.start_changed(site, NEWER, *SERVE)
        eventually(lambda: "standing by" in site.output, 60)
        assert revision() == before
    eventually(lambda: "waiting for its stewards" in site.output, 60)
    assert revision() == [("newer",)]


@pytest.mark.each_backend
def test_monitor_answers_however_many_hold_connections_to_it(own_site):
    def page(path):
        with suppress(OSError), urllib.request.urlopen(f"http://{address}/{path}") as response:
            return response.read()
        return b""

    address = f"127.0.0.1:{free_port()}"
    site = own_site.launch("--no-worker", "--monitor", address)
    eventually(lambda: "waiting for its stewards" in site.output, 60)
    with ExitStack() as held:
        for _ in range(100):
            held.enter_context(operator.connect(address)).sendall(b"GET /livez HTTP/1.1\r\n")
        assert page("livez") == b"ok\n"
    operator.point_stewards(site.stewards, site.address)
    # The launcher has that metric too, but only the enclave's is above 0.
    eventually(lambda: re.search(rb"\nstrongroom_log_entries [1-9]", page("metrics")), 60)

"""Brokers that start together, drain, freeze, lose a store, or meet a newer database."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from strongroom import Client
from strongroom_proto.v1 import run_pb2
from tests.custody.conftest import vault  # noqa: F401
from tests.custody.tools import LEASE, READ, status
from tests.faults.links import Link
from tests.outside import script
from tests.site import Site, eventually, fails, free_port, pinned
from tests.telemetry.watchers import get

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site(template, tmp_path_factory, backend, stores, vault):  # noqa: F811
    """It reaches its stores by links that can be cut, and has no worker."""
    site = Site.copy_of(template, tmp_path_factory.mktemp("site"), backend).moved(*stores)
    custody = {"master_key": "vault", "lease_seconds": 4 * LEASE, "vault": vault.settings()}
    site.configure(drain_seconds=60, custody=custody)
    site.behind = site.sibling(site.folder / "behind")
    site.links = dict(zip(("database", "bucket"), (Link(it.port) for it in stores), strict=True))
    site.configure(
        database=site.postgres.settings(site.database, site.links["database"].port),
        s3=site.s3.settings(site.database, site.links["bucket"].port),
    )
    site.monitor = f"127.0.0.1:{free_port()}"
    try:
        with ThreadPoolExecutor() as pool:
            other = pool.submit(site.behind.start)
            site.start("--no-worker", "--monitor", site.monitor)
            other.result()
        eventually(site.workers)
        yield site
    finally:
        site.stop()
        for it in site.links.values():
            it.close()


def health(site):
    with site.connect() as broker:
        answer = health_pb2_grpc.HealthStub(broker.channel).Check(health_pb2.HealthCheckRequest())
    return health_pb2.HealthCheckResponse.ServingStatus.Name(answer.status)


def test_the_master_key_moves_to_vault_while_both_brokers_wrap(site, do):
    data, done = site.granted(b"kept"), []

    def work(end):
        runs = []
        while not done:
            runs.append(end.run(READ, data, site.scripted()).run_id)
        return runs

    with ThreadPoolExecutor() as pool:
        working = [pool.submit(work, it) for it in (site, site.behind)]
        try:
            do("custody", "rotate")
            eventually(lambda: not status(site).HasField("retiring"), 60)
        finally:
            done.append(True)
    assert status(site.behind).current.custody == "vault"
    for end in (site, site.behind):
        (end.home / "broker/master-keys.json").unlink()
        assert {end.read(run, "result") for it in working for run in it.result()} == {b'"kept"'}
    assert [it["kind"] for it in site.log()].count("custody.rotated") == 1


@pytest.mark.parametrize("store", ["database", "bucket"])
def test_readiness_follows_each_store(site, do, store):
    eventually(lambda: get(site.monitor, "/readyz")[0] == 200)
    with site.links[store].cut(False, lambda *_: True, 20) as cut:
        assert cut
        eventually(lambda: f"Its {store} does not answer." in get(site.monitor, "/readyz")[1])
        assert (get(site.monitor, "/readyz")[0], get(site.monitor, "/livez")[0]) == (503, 200)
        said = do("status", code=1).text
        assert store in said
        assert str(site.links[store].port) not in said
        assert store == "database" or health(site) == "NOT_SERVING"
    eventually(lambda: get(site.monitor, "/readyz")[0] == 200)
    assert health(site) == "SERVING"


def test_a_frozen_brokers_work_is_ended_and_stays_ended_when_it_thaws(site, cage, server):
    cage.allow(server.url)
    code = script(f"return [call('{server.url}/hold'), call('{server.url}/second')]")
    request = run_pb2.RunAgentRequest(spec=site.spec(code, cage.data, idempotency_key="once"))
    with Client(home=site.home) as client, site.connect() as broker:
        session = client.session(pinned(site.scripted()), inputs={"data": cage.data})
        passed_on = broker.runs.RunAgent.future(request)
        eventually(lambda: server.seen)
        ((run_id,),) = site.sql("SELECT id FROM runs WHERE state = 2")
        site.behind.process.send_signal(signal.SIGSTOP)
        try:
            eventually(lambda: site.record(run_id).HasField("end_time"), 60)
            with fails("BROKER_UNREACHABLE", "may have carried out the call"), broker.errors():
                passed_on.result(60)
            with fails("SESSION_ENDED"):
                session.call({"code": ""})
            assert not site.workers()
        finally:
            server.go_on.set()
            site.behind.process.send_signal(signal.SIGCONT)
        eventually(lambda: not site.enclaves() and site.workers())
        with fails("INTERRUPTED") as repeat, broker.errors():
            broker.runs.RunAgent(request)
    assert (repeat.value.run_id, "outside calls" in repeat.value.hint) == (run_id, True)
    assert [it.path for it in server.seen] == ["/hold"]
    assert run_id in cage.verify(run_id).values()
    assert cage.run("return 1") == 1


def test_a_newer_database_is_refused_and_untouched(site, tmp_path):
    ((own,),) = site.sql("SELECT version_num FROM alembic_version")
    site.sql("UPDATE alembic_version SET version_num = 'later'")
    try:
        before, late = site.log(), site.sibling(tmp_path / "late")
        assert "newer Strongroom" in late.cli("serve", "--no-worker", code=1).text
        with fails("UNSUPPORTED", "newer Strongroom"):
            site.invite("caller")
        eventually(lambda: get(site.monitor, "/readyz")[0] == 503)
        assert site.log() == before
    finally:
        site.sql("UPDATE alembic_version SET version_num = ?", own)
    eventually(lambda: get(site.monitor, "/readyz")[0] == 200 and site.workers())


def test_a_database_that_comes_back_with_a_shorter_log_is_not_written_to(site):
    """As a replica does that was promoted before it had caught up."""
    ((earlier,),), _ = site.sql("SELECT sealed FROM log_head"), site.invite("caller")
    with site.links["database"].cut(False, lambda *_: True, 20):
        ((latest,),) = site.sql("SELECT sealed FROM log_head")
        site.sql("UPDATE log_head SET sealed = ?", earlier)
    try:
        eventually(lambda: "has lost log entries" in site.output)
        with fails("STORAGE_FAILED", "has lost log entries"):
            site.invite("caller")
    finally:
        site.sql("UPDATE log_head SET sealed = ?", latest)
    eventually(lambda: get(site.monitor, "/readyz")[0] == 200 and site.workers())


def test_a_broker_that_others_could_not_dial_does_not_start(site, tmp_path):
    other = site.sibling(tmp_path / "other")
    other.configure(listen=f"0.0.0.0:{free_port()}")
    assert "--advertise" in other.cli("serve", "--no-worker", code=2).text


def test_draining_finishes_what_has_begun_and_takes_nothing_more(site, cage, server):
    cage.allow(server.url)
    with ThreadPoolExecutor() as pool:
        begun = pool.submit(cage.run, f"return call('{server.url}/hold')")
        eventually(lambda: server.seen)
        for it in (site, site.behind):
            it.process.terminate()
        eventually(lambda: get(site.monitor, "/readyz") == (503, "It is stopping.\n"))
        with fails("BUSY", "stopping"):
            site.behind.run("", cage.data, site.scripted())
        cage.added.clear()
        server.go_on.set()
        assert begun.result() == [200, "late"]
    assert [it.process.wait(30) for it in (site, site.behind)] == [0, 0]
    assert site.sql("SELECT id FROM brokers") == []


def test_run_ends_soon_if_its_launch_failed_while_the_database_was_away(own_site):
    """The broker refuses the enclave's stream then, and must not wait minutes for another."""
    with closing(Link(own_site.postgres.port)) as link:
        own_site.configure(database=own_site.postgres.settings(own_site.database, link.port))
        site, data = own_site.start(), own_site.granted()
        (worker,) = (each for each in site.descendants() if "worker" in each.cmdline()[-1])
        worker.suspend()
        with site.connect() as broker:
            run = broker.runs.CreateRun(run_pb2.CreateRunRequest(spec=site.spec("", data))).run
        eventually(lambda: site.record(run.id).worker)
        with link.cut(False, lambda *_: True, 20):
            worker.resume()
            eventually(lambda: "An enclave could not run" in site.output)
            time.sleep(1)  # in which the worker tries to say so
        assert site.ended(run.id).error.reason in ("NO_WORKER", "INTERRUPTED")
        assert site.run("return 1", data).result == 1
        site.stop()

"""Rule 10, against an operator who has the stores, the network and the clock."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from queue import SimpleQueue

import pytest
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from strongroom import Client, StrongroomError
from strongroom_proto.v1 import agent_pb2, dataset_pb2, log_pb2, policy_pb2, run_pb2
from tests.outside import PUBLIC_CA, script, serving
from tests.sealed import operator
from tests.site import Site, eventually, fails, pinned

READ = "return ctx.open('data').read()"
BOTH = "The broker is waiting for its stewards: bank-a, bank-b."


@pytest.fixture(scope="module")
def site(sealed_template, tmp_path_factory):
    """Its stewards' links can be held, and their clocks put ahead of its own."""
    site = Site.copy_of(sealed_template, tmp_path_factory.mktemp("site"), "process")
    site.ahead = site.folder / "ahead"
    site.ahead.write_text("0")
    with closing(operator.Tap(site.address)) as site.tap:
        try:
            site.launch()
            for steward in site.stewards:
                start_ahead(site, steward)
            yield site.wait_until_ready()
        finally:
            site.stop()


def start_ahead(site, steward):
    arguments = "steward", "serve", "--address", site.tap.address
    operator.start_changed(steward, operator.STEWARD.format(str(site.ahead)), *arguments)


def put_ahead(site, **period):
    (draft := site.folder / "draft").write_text(str(int(timedelta(**period).total_seconds())))
    draft.replace(site.ahead)


def outcome(site, call):
    try:
        with site.connect() as broker:
            return call(broker)
    except StrongroomError as error:
        return error.code.name, error.message


def count(site, kind):
    return sum(entry["kind"] == kind for entry in site.log())


def test_nothing_leaves_while_the_stewards_are_silent(site):
    data, spec = site.granted(b"secret"), run_pb2.RunSpec(agent="unknown")
    earlier = site.run(READ, data).run_id
    read = run_pb2.ReadRunRequest(id=earlier, part="RUN_PART_RESULT")
    with Client(home=site.home) as client:
        session = client.session(pinned(site.scripted()), inputs={"data": data})
        calls = {
            "a session's call": lambda _: session.call({"code": READ}),
            "a result": lambda broker: [*broker.runs.ReadRun(read)],
            "a listing": lambda broker: broker.datasets.ListDatasets(
                dataset_pb2.ListDatasetsRequest()
            ),
            "one from memory": lambda broker: broker.agents.ListBases(agent_pb2.ListBasesRequest()),
            "a checkpoint": lambda broker: broker.log.GetCheckpoint(log_pb2.GetCheckpointRequest()),
            "a refusal": lambda broker: broker.runs.RunAgent(run_pb2.RunAgentRequest(spec=spec)),
            "one before any transaction": lambda broker: broker.runs.RunAgent(
                run_pb2.RunAgentRequest.FromString(b"\xf8\x07\x01")  # with an unknown field
            ),
        }
        finished = count(site, "run.succeeded")
        site.tap.flowing.clear()
        with ThreadPoolExecutor(len(calls)) as pool:
            outcomes = dict(
                zip(calls, pool.map(lambda call: outcome(site, call), calls.values()), strict=True)
            )
        site.tap.flowing.set()
    assert outcomes == dict.fromkeys(calls, ("STEWARDS_MISSING", BOTH))
    assert count(site, "run.succeeded") == finished  # so the enclave was not sent its task
    assert site.wait_until_ready().run(READ, data).result == "secret"


def test_neither_an_agents_call_nor_a_stream_goes_on_once_they_fall_silent(site):
    asked, more = reflection_pb2.ServerReflectionRequest(list_services=""), SimpleQueue()
    with (
        serving(issuer=site.home / PUBLIC_CA) as server,
        site.connect() as broker,
    ):
        site.cli("destination", "add", "api", server.url)
        site.cli("destination", "allow", "api")
        code = script(f'call("{server.url}/hold"), call("{server.url}/second")')
        run_id = site.begin(code, site.granted(destinations=["api"]))
        mirror = reflection_pb2_grpc.ServerReflectionStub(broker.channel)
        replies = mirror.ServerReflectionInfo(iter(more.get, None))
        try:
            more.put(asked)
            next(replies)
            eventually(lambda: server.seen)
            permitted = count(site, "gateway.permitted")
            site.tap.flowing.clear()
            server.go_on.set()
            eventually(lambda: count(site, "gateway.permitted") > permitted)
            more.put(asked)
            with fails("STEWARDS_MISSING"), broker.errors():
                next(replies)
            assert [request.path for request in server.seen] == ["/hold"]
        finally:
            more.put(None)
            site.tap.flowing.set()
    site.wait_until_ready().ended(run_id)


def test_grant_ends_by_the_stewards_time_and_stays_ended(site):
    data = site.granted(expire_time=datetime.now(UTC) + timedelta(minutes=5))
    assert site.run(READ, data).result == "data"
    put_ahead(site, minutes=6)
    eventually(lambda: outcome(site, lambda _: site.run(READ, data))[0] == "POLICY_REFUSED", 30)
    put_ahead(site, minutes=5, seconds=30)
    with fails("POLICY_REFUSED"):
        site.run(READ, data)
    times = [entry["time"] for entry in site.log()]
    assert times == sorted(times, key=datetime.fromisoformat)


def test_what_was_decided_by_a_stopped_clock_is_dropped(site):
    data, other = site.granted(), site.dataset()
    grant = policy_pb2.CreateGrantRequest(dataset=other, agent=pinned(site.scripted()))
    with Client(home=site.home) as client, ThreadPoolExecutor() as pool:
        session = client.session(pinned(site.scripted()), inputs={"data": data})
        before = {kind: count(site, kind) for kind in ("run.released", "policy.changed")}
        site.tap.flowing.clear()
        put_ahead(site, minutes=20)
        granting = pool.submit(outcome, site, lambda broker: broker.policies.CreateGrant(grant))
        time.sleep(0.5)  # nothing shows that it has arrived. If it has not, it is simply let in
        calling = pool.submit(outcome, site, lambda _: session.call({"code": READ}))
        eventually(lambda: count(site, "run.released") > before["run.released"])
        site.tap.flowing.set()
        assert calling.result() == granting.result() == ("STEWARDS_MISSING", BOTH)
    assert count(site, "policy.changed") == before["policy.changed"]


def test_it_goes_on_when_a_steward_is_back_after_a_day(site):
    data, away = site.granted(), site.stewards[0]
    away.stop()
    put_ahead(site, days=1)
    with fails("STEWARDS_MISSING", "stewards: bank-a.$"):
        site.run(READ, data)
    start_ahead(site, away)
    assert site.wait_until_ready().run(READ, data).result == "data"
    logged = datetime.fromisoformat(site.log()[-1]["time"])
    assert logged > datetime.now(UTC) + timedelta(hours=23)


def test_certificate_ends_by_the_stewards_time(site):
    put_ahead(site, days=800)
    eventually(lambda: outcome(site, lambda _: site.workers())[0] == "UNAUTHENTICATED", 30)


@pytest.mark.parametrize("loss", ["a revocation", "a spent budget"])
def test_old_database_releases_nothing(own_site, loss):
    site = own_site.start()
    data = site.granted(max_runs=1)
    operator.copy_database(database := site.home / "broker/broker.db", site.folder / "old.db")
    if loss == "a revocation":
        site.cli("revoke", data, "--to", "admin")
    else:
        site.run(READ, data)
    site.stop()
    operator.copy_database(database, site.folder / "new.db")
    operator.copy_database(site.folder / "old.db", database)
    before = site.log()

    operator.point_stewards(site.launch().stewards, site.address)
    operator.wait_for_state(site.stewards, "It refuses a fork")
    with fails("STEWARDS_MISSING", "bank-a, bank-b"):
        site.run(READ, data)
    assert site.log() == before
    (evidence,) = site.stewards[0].json("status")["forks"]
    assert f"\n{len(before)}\n" in Path(evidence).read_text()

    site.stop()
    operator.copy_database(site.folder / "new.db", database)
    with fails("POLICY_REFUSED"):
        site.start().run(READ, data)


def test_broker_that_has_its_keys_stops_once_its_copy_has_gone_on(own_site):
    site = own_site.start()
    data, other = site.granted(), site.sibling(site.folder / "other")
    with Client(home=site.home) as client:
        session = client.session(pinned(site.scripted()), inputs={"data": data})
        operator.copy_stores(site, other)
        try:
            operator.point_stewards(site.stewards, other.launch("--no-worker").address)
            other.wait_until_ready(with_worker=False).cli("revoke", data, "--to", "admin")
        finally:
            other.stop()
        operator.point_stewards(site.stewards, site.address)
        operator.wait_for_state(site.stewards, "It refuses a fork")
        with fails("STEWARDS_MISSING"):
            session.call({"code": READ})


def test_recorded_shares_and_cosignatures_unlock_nothing(own_site):
    site = own_site.launch("--no-worker")
    with closing(operator.Tap(site.address)) as tap:
        operator.point_stewards(site.stewards, tap.address)
        site.wait_until_ready(with_worker=False).stop()
    recorded = [pieces for pieces in tap.sent if len(pieces) > 3]
    assert len(recorded) == 2

    site.launch("--no-worker")
    eventually(lambda: outcome(site, lambda _: site.workers()) == ("STEWARDS_MISSING", BOTH), 60)
    for request, *frames in recorded:
        with operator.connect(site.address) as replay:
            replay.sendall(request)
            heard = replay.recv(1 << 16)
            replay.sendall(b"".join(frames))
            while b"not that steward's, for this connection" not in heard:
                more = replay.recv(1 << 16)
                assert more, heard[-200:]
                heard += more
    assert outcome(site, lambda _: site.workers()) == ("STEWARDS_MISSING", BOTH)


def test_first_start_cannot_be_had_again(own_site):
    site = own_site
    for (table,) in site.sql("SELECT name FROM sqlite_master WHERE type = 'table'"):
        if table != "alembic_version":
            site.sql(f"DELETE FROM {table}")
    operator.point_stewards(site.launch().stewards, site.address)
    assert site.process.wait(60) == 3
    assert "The stores are empty, but bank-" in site.output
    assert not site.sql("SELECT * FROM master_keys")

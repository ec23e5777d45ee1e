"""Two brokers. `site` has no worker and gets the calls, so every enclave is the other's."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from strongroom import Client, StrongroomError
from strongroom._broker.connection import Connection
from strongroom._broker.profiles import Profiles
from strongroom_host.broker.core.records.installation import ClusterMember
from strongroom_host.broker.core.records.runs import SessionRecord
from strongroom_proto.pem import key_pem
from strongroom_proto.v1 import approval_pb2, broker_pb2, run_pb2, session_pb2
from tests.connect.client import Http
from tests.keys import pki
from tests.outside import script
from tests.site import Site, eventually, fails, free_port, pinned

pytestmark = pytest.mark.slow

SLEEP = "import time; time.sleep(600)"
COUNT = "import builtins as it; it.calls = getattr(it, 'calls', 0) + 1; return it.calls"


@pytest.fixture(scope="module")
def company():
    return pki.root("CN=Bank")


@pytest.fixture(scope="module")
def site(template, tmp_path_factory, backend, stores, company):
    site = Site.copy_of(template, folder := tmp_path_factory.mktemp("site"), backend).moved(*stores)
    (folder / "bank.pem").write_text(company.pem)
    rule = {"name": "clerk", "roles": ["caller"], "uri": "spiffe://bank.example/clerk"}
    site.configure(company={"bank": {"ca": str(folder / "bank.pem"), "identities": [rule]}})
    try:
        site.http = f"127.0.0.1:{free_port()}"
        yield site.start_behind(own=("--http", site.http))
    finally:
        site.stop()


@pytest.fixture(scope="module")
def data(site):
    return site.granted(b"shared")


def test_either_broker_has_the_dataset_the_result_and_the_receipt(site, do, cage, data):
    run = site.run("return ctx.open('data').read()", data)
    assert run.result == "shared"
    assert site.read(run.run_id, "result") == site.behind.read(run.run_id, "result")
    assert run.run_id in cage.verify(run.run_id).values()
    status = do("status", "--json")
    assert (status["brokers"], len(status["workers"])) == (2, 1)


def test_a_damaged_report_of_another_broker_is_left_out_of_lists(site, do):
    damage = "BEGIN NEW.workers = '\\xff'; NEW.pools = '\\xff'; RETURN NEW; END"
    site.sql(f"CREATE FUNCTION damage() RETURNS trigger LANGUAGE plpgsql AS $$ {damage} $$")
    site.sql(
        "CREATE TRIGGER damage BEFORE UPDATE ON brokers FOR EACH ROW EXECUTE FUNCTION damage()"
    )
    try:
        eventually(lambda: not site.workers())
        assert not do("pool", "list", "--json")["pools"]
    finally:
        site.sql("DROP TRIGGER damage")
    eventually(site.workers)


def test_a_watcher_and_a_repeat_wait_for_the_other_brokers_run(site, cage, server):
    cage.allow(server.url)
    spec = site.spec(script(f"return call('{server.url}/hold')"), cage.data, idempotency_key="k")
    with site.connect() as broker, ThreadPoolExecutor() as pool:
        run_id = broker.runs.CreateRun(run_pb2.CreateRunRequest(spec=spec)).run.id
        eventually(lambda: server.seen)
        repeat = pool.submit(broker.runs.RunAgent, run_pb2.RunAgentRequest(spec=spec))
        states = (it.run.state for it in broker.runs.WatchRun(run_pb2.WatchRunRequest(id=run_id)))
        assert next(states) == run_pb2.RUN_STATE_RUNNING
        server.go_on.set()
        assert [*states] == [run_pb2.RUN_STATE_SUCCEEDED]
        assert (repeat.result().run.id, repeat.result().result_json) == (run_id, '[200,"late"]')
    assert len(server.seen) == 1


@pytest.mark.parametrize("how", ["cancel", "revoke", "suspend", "dismiss", "destroy", "hang up"])
def test_every_stop_reaches_the_other_brokers_enclave(site, do, how):
    caller = site.identity("caller").name
    data, agent = site.granted(caller=caller), pinned(site.scripted())
    with site.connect(caller) as broker:
        pending = broker.runs.RunAgent.future(run_pb2.RunAgentRequest(spec=site.spec(SLEEP, data)))
        running = "SELECT id FROM runs WHERE state = 2"
        ((run_id,),) = eventually(lambda: site.sql(running))
        assert site.enclaves()
        command, reason = {
            "cancel": (("runs", "cancel", run_id), "CANCELLED"),
            "revoke": (("revoke", data, "--agent", agent), "POLICY_REFUSED"),
            "suspend": (("agent", "suspend", agent), "SUSPENDED"),
            "dismiss": (("identity", "revoke", caller), "UNAUTHENTICATED"),
            "destroy": (("dataset", "destroy", data, "--yes"), "DESTROYED"),
            "hang up": ((), "CANCELLED"),
        }[how]
        do(*command) if command else pending.cancel()
        eventually(lambda: not site.enclaves())
        if command:
            with fails(reason), broker.errors():
                pending.result()
    assert site.ended(run_id).error.reason == reason
    if how == "suspend":
        do("agent", "resume", agent)
    if how == "destroy":
        assert site.sql("SELECT name FROM run_contents WHERE owner = ?", run_id) == []


def test_an_approval_and_a_removed_destination_reach_a_waiting_call(site, do, cage, server):
    approver = site.identity("approver").name
    name = cage.allow(server.url, terms=["--require-approval", "call", "--approver", approver])
    run_id = site.begin(script(f"return call('{server.url}/hold')[0]"), cage.data)
    (asked,) = eventually(lambda: site.record(run_id).awaiting)
    do("approvals", "approve", asked, "--as", approver)
    eventually(lambda: server.seen)
    do("destination", "remove", name)
    site.ended(run_id)
    assert site.read(run_id, "result") == b"403"


def test_a_stream_is_passed_on_and_a_repeat_follows_it_from_the_store(site, cage, server):
    cage.allow(server.url)
    code = script(f"ctx.emit(1); call('{server.url}/hold'); ctx.emit(2); return 3")
    asked = {"inputs": {"data": cage.data}, "task": {"code": code}, "idempotency_key": "stream"}
    with Client(home=site.home) as client:
        with client.stream(pinned(site.scripted()), **asked) as first:
            assert next(first) == 1
        repeat = client.stream(pinned(site.scripted()), **asked)
        assert (next(repeat), repeat.run_id) == (1, first.run_id)
        eventually(lambda: server.seen)
        server.go_on.set()
        assert ([*repeat], repeat.wait().result) == ([2], 3)

        session = client.session(pinned(site.scripted()), inputs={"data": cage.data})
        failing = session.stream({"code": "ctx.emit(4); 1 / 0"})
        assert next(failing) == 4
        with fails("AGENT_FAILED"):
            failing.wait()
        with session.stream({"code": f"ctx.emit(5); {SLEEP}"}) as abandoned:
            assert next(abandoned) == 5
    assert site.ended(abandoned.run_id).state == run_pb2.RUN_STATE_CANCELLED


def test_a_session_is_called_and_closed_through_either(site, data):
    with Client(home=site.home) as client, site.behind.connect() as other:
        session = client.session(pinned(site.scripted()), inputs={"data": data})
        spec = run_pb2.RunSpec(session_id=session.id, task_json=site.spec(COUNT, data).task_json)
        assert session.call({"code": COUNT}).result == 1
        assert other.runs.RunAgent(run_pb2.RunAgentRequest(spec=spec)).result_json == "2"
        with fails("NOT_FOUND"), site.connect(site.identity("caller").name) as stranger:
            stranger.runs.RunAgent(run_pb2.RunAgentRequest(spec=spec))
        assert session.call({"code": COUNT}).result == 3
        session.close()
        eventually(lambda: not site.enclaves())
        with fails("SESSION_ENDED", "admin closed it"), other.errors():
            other.runs.RunAgent(run_pb2.RunAgentRequest(spec=spec))


def test_a_session_whose_record_has_ended_gets_no_more_tasks(site, data):
    """As when its broker was taken for dead, and has not yet heard."""
    with Client(home=site.home) as client:
        session = client.session(pinned(site.scripted()), inputs={"data": data})
        (record,) = site.records(SessionRecord, id=session.id)
        site.transact(lambda tx: [tx.drop(record), tx.archive(record.replace(ended=tx.now))])
        with fails("SESSION_ENDED"):
            session.call({"code": COUNT})
    with site.behind.connect() as other:
        other.sessions.CloseSession(session_pb2.CloseSessionRequest(id=session.id))


def test_a_companys_client_is_known_by_its_chain_on_both(site, do, company):
    issued = company.intermediate("CN=Desks").leaf("spiffe://bank.example/clerk")
    own = replace(Profiles(site.home).load(None), certificate=issued.chain, key=key_pem(issued.key))
    spec = site.spec("return 1", site.granted(caller="clerk"))
    with Connection(own) as broker:
        assert broker.runs.RunAgent(run_pb2.RunAgentRequest(spec=spec)).run.caller == "clerk"


def test_calls_over_http_are_passed_on_with_their_chain_and_deadline(site, company):
    issued = company.intermediate("CN=Desks").leaf("spiffe://bank.example/clerk")
    with Http(site, issued=issued) as http:
        http.ask("BrokerService/GetStatus")
        wanted = {
            "agent": pinned(site.scripted()),
            "inputs": {"data": site.granted(caller="clerk")},
        }
        session = http.ask("SessionService/OpenSession", wanted)["session"]["id"]

        def call(code):
            return {"spec": {"sessionId": session, "taskJson": json.dumps({"code": code})}}

        replies = [http.ask("RunService/RunAgent", call(COUNT)) for _ in "ab"]
        assert [reply["resultJson"] for reply in replies] == ["1", "2"]
        late = http.post("RunService/RunAgent", call(SLEEP), {"Connect-Timeout-Ms": "1200"})
        assert late.reason == "DEADLINE_EXCEEDED"
        assert site.ended(late.info["run_id"]).caller == "clerk"


@pytest.mark.parametrize("role", ["caller", "worker", "admin"])
def test_only_a_broker_can_call_for_someone_else(site, data, role):
    name, admin = site.identity(role).name, Profiles(site.home).load(None).certificate.encode()
    as_admin = {"metadata": [("strongroom-caller-bin", admin)]}
    with site.connect(name) as broker:
        for method, request in [
            (broker.runs.RunAgent, run_pb2.RunAgentRequest(spec=site.spec("", data))),
            (broker.approvals.ListApprovals, approval_pb2.ListApprovalsRequest()),
        ]:
            with fails("ACCESS_REFUSED", "Only a broker"), broker.errors():
                method(request, **as_admin)
            assert [*site.log()[-1]["names"].values()] == [name]


def test_a_budget_is_exact_and_the_log_is_one(site, do):
    data = site.granted(max_runs=5)
    ends = itertools.cycle([site, site.behind])

    def attempt(end):
        try:
            return end.run("return 1", data, site.scripted()).result
        except StrongroomError as error:
            return error.code.name

    def write(end):
        with fails("ROLE_REFUSED"), end.connect(worker) as broker:
            broker.runs.ListRuns(run_pb2.ListRunsRequest())

    worker = site.identity("worker").name
    site.behind.take_profiles(site)
    with ThreadPoolExecutor(8) as pool:
        writing = pool.map(write, itertools.islice(ends, 60))
        outcomes = [*pool.map(attempt, itertools.islice(ends, 8))]
        assert len([*writing]) == 60
    assert (outcomes.count(1), outcomes.count("POLICY_REFUSED")) == (5, 3)
    numbers = [it for (it,) in site.sql("SELECT seq FROM log ORDER BY seq")]
    assert numbers == [*range(len(numbers))]
    do("trust", "export", "trust")
    do("log", "export", "log")
    do("log", "verify", "log", "--trust", "trust")


def test_calls_still_cross_when_the_ca_is_replaced_and_retired(site, do, data):
    do("keys", "rotate", "ca")
    do("identity", "renew")
    do("keys", "retire", "ca", "--force")
    site.behind.take_profiles(site)

    def runs():
        try:
            return site.run("return 1", data).result
        except StrongroomError:
            return False

    restarted = "The embedded worker ended"
    eventually(lambda: restarted in site.behind.output, 60)
    eventually(runs, 60)
    with site.behind.connect() as broker:
        assert broker.broker.GetStatus(broker_pb2.GetStatusRequest()).brokers == 2


def test_a_key_file_is_not_rotated_on_one_broker_alone(do):
    assert "Vault or an HSM" in do("custody", "rotate", code=1).text


def test_caller_of_a_broker_that_was_taken_for_dead_is_told_to_try_again(site, data):
    def told():
        """The broker rejoins at its next beat, which may come before the call."""
        site.forget(ClusterMember, address=site.address)
        try:
            site.run("", data)
        except StrongroomError as error:
            return error
        return None

    error = eventually(told)
    assert (error.code.name, error.run_id) == ("BROKER_UNREACHABLE", "")
    assert "rejoining" in error.message
    eventually(lambda: len(site.records(ClusterMember)) == 2)
    assert site.run("return 1", data).result == 1

import io
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.rpc import error_details_pb2, status_pb2

from strongroom._broker.connection import pages
from strongroom_proto.v1 import run_pb2 as pb
from strongroom_wire.age import files
from strongroom_wire.age.keys import Identity
from tests.site import eventually, fails, unique

RANDOM = "import os; return os.urandom(8).hex()"
FOREVER = "import time; time.sleep(600)"


@pytest.fixture
def data(site):
    return site.granted()


def newest(site):
    with site.connect() as broker:
        return broker.runs.ListRuns(pb.ListRunsRequest(page_size=1)).runs[0]


def test_error_carries_a_stable_reason_a_hint_and_the_run(site):
    request = pb.RunAgentRequest(spec=site.spec("", site.dataset()))
    with site.connect() as broker, pytest.raises(grpc.RpcError) as caught:
        broker.runs.RunAgent(request)
    status = status_pb2.Status.FromString(
        dict(caught.value.trailing_metadata())["grpc-status-details-bin"]
    )
    info = error_details_pb2.ErrorInfo()
    assert status.details[0].Unpack(info)
    assert (caught.value.code(), status.code) == (grpc.StatusCode.PERMISSION_DENIED, 7)
    assert (info.reason, info.domain) == ("POLICY_REFUSED", "strongroom")
    assert "strongroom grant" in info.metadata["hint"]
    assert site.record(info.metadata["run_id"]).state == pb.RUN_STATE_REFUSED
    assert site.log(info.metadata["run_id"])[-1]["decisions"][0]["permitted"] is False


def test_retried_key_returns_the_first_result(site, data):
    key = unique("key")
    with ThreadPoolExecutor(4) as pool:
        runs = list(pool.map(lambda _: site.run(RANDOM, data, idempotency_key=key), range(4)))
    runs.append(site.run(RANDOM, data, idempotency_key=key))
    assert len({(run.run_id, run.result) for run in runs}) == 1
    assert site.run(RANDOM, data).result != runs[0].result
    with fails("ALREADY_EXISTS", "was a different request"):
        site.run("return 2", data, idempotency_key=key)


def test_key_belongs_to_one_caller(site, data):
    other, key = site.identity("caller").name, unique("key")
    site.grant(data, site.scripted(), caller=other)
    first = site.run(RANDOM, data, idempotency_key=key)
    assert site.run(RANDOM, data, profile=other, idempotency_key=key).result != first.result


def test_key_is_free_after_a_refusal_but_not_after_a_release(site):
    data, key, ids = site.dataset(), unique("key"), []
    with fails("POLICY_REFUSED"):
        site.run("1 / 0", data, idempotency_key=key)
    site.grant(data, site.scripted())
    for _ in range(2):
        with fails("AGENT_FAILED") as caught:
            site.run("1 / 0", data, idempotency_key=key)
        ids.append(caught.value.run_id)
    assert ids[0] == ids[1]


def test_retry_gets_no_result_once_the_grant_is_gone(site, data):
    key = unique("key")
    site.run(RANDOM, data, idempotency_key=key)
    site.set_policy(data, "")
    with fails("POLICY_REFUSED"):
        site.run(RANDOM, data, idempotency_key=key)


def test_deadline_stops_the_run_and_its_enclave(site, data):
    with fails("DEADLINE_EXCEEDED"):
        site.run(FOREVER, data, timeout=1.5, idempotency_key=unique("key"))
    assert site.ended(newest(site).id).error.reason == "DEADLINE_EXCEEDED"
    eventually(lambda: not site.enclaves())


@pytest.mark.parametrize(("key", "state"), [("", "CANCELLED"), ("come-back", "SUCCEEDED")])
def test_run_outlives_its_caller_only_with_a_key(site, data, key, state):
    spec = site.spec("import time; time.sleep(2)", data, idempotency_key=key)
    site.run("", data)
    with site.connect() as broker:
        call = broker.runs.RunAgent.future(pb.RunAgentRequest(spec=spec))
        eventually(lambda: newest(site).state == pb.RUN_STATE_RUNNING)
        call.cancel()
    assert pb.RunState.Name(site.ended(newest(site).id).state) == f"RUN_STATE_{state}"


def test_watch_follows_a_run_until_it_is_cancelled(site, command, data):
    run_id = site.begin(FOREVER, data)
    with site.connect() as broker:
        watch = broker.runs.WatchRun(pb.WatchRunRequest(id=run_id))
        assert next(watch).run.state == pb.RUN_STATE_RUNNING
        assert command("runs", "cancel", run_id, "--json", site=site)["state"] == "cancelled"
        assert [it.run.state for it in watch] == [pb.RUN_STATE_CANCELLED]
    eventually(lambda: not site.enclaves())


def test_cancel_kills_an_enclave_that_has_stopped_reading(site, command):
    code = """
        import time
        from strongroom_wire.channel import Message
        for _ in range(3):
            ctx._link.send(Message({"type": "read", "segment": 0, "first": 0, "count": 16}))
        time.sleep(600)
    """
    run_id = site.begin(code, site.granted(bytes(2 << 20)))
    command("runs", "cancel", run_id, site=site)
    eventually(lambda: not site.enclaves())


@pytest.mark.slow
def test_one_caller_fills_at_most_half_of_the_queue(own_site):
    site = own_site.start("--slots", "1")
    request = pb.CreateRunRequest(spec=site.spec(FOREVER, site.granted()))
    with fails("BUSY"), site.connect() as broker:
        for _ in range(129):
            broker.runs.CreateRun(request)
    assert site.sql("SELECT count(*) FROM runs") == [(128,)]


def test_cancelling_a_finished_run_changes_nothing(site, command, data):
    run = site.run("return 7", data)
    assert command("runs", "cancel", run.run_id, "--json", site=site)["state"] == "succeeded"
    assert site.read(run.run_id, "result") == b"7"


def test_more_runs_than_slots_all_finish(site, data):
    count = site.workers()[0].slots + 3
    with ThreadPoolExecutor(count) as pool:
        results = pool.map(lambda n: site.run(f"return {n}", data).result, range(count))
    assert list(results) == list(range(count))


def test_expected_measurement_is_the_one_that_runs(site):
    name, data = unique("agent"), site.dataset()
    old, new = (site.agent(f"def main(ctx): return {n}", name=name) for n in (1, 2))
    site.set_policy(data, "permit (principal, action, resource);")
    assert site.run("", data, name, expected_mrenclave=old.mrenclave).result == 1
    with fails("MEASUREMENT_MISMATCH", f"{'0' * 64}.*{new.mrenclave}"):
        site.run("", data, name, expected_mrenclave="0" * 64)
    with fails("MEASUREMENT_MISMATCH"):
        site.run("", data, new, expected_mrenclave=old.mrenclave)


@pytest.mark.parametrize("post_quantum", [True, False])
def test_result_for_a_recipient_is_only_ever_given_sealed(site, data, post_quantum):
    identity = Identity.generate(post_quantum=post_quantum)
    run = site.run("return {'n': 1}", data, recipient=identity.recipient().encode())
    assert site.read(run.run_id, "result") == run.result
    source = io.BytesIO(run.result)
    assert json.loads(b"".join(files.open_chunks(source, files.unlock(source, identity)))) == {
        "n": 1
    }


def test_largest_result_arrives_whole_and_a_larger_one_is_refused(site):
    data = site.granted(max_result_bytes=1 << 30)
    run = site.run("return b'x' * (16 << 20)", data)
    assert run.result == site.read(run.run_id, "result") == b"x" * (16 << 20)
    with fails("RESULT_INVALID", "limit"):
        site.run("return bytes((16 << 20) + 1)", data)


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"task_json": "{'a': 1}"}, "INVALID_ARGUMENT"),
        ({"task_json": "NaN"}, "INVALID_ARGUMENT"),
        ({"task_json": "1e999"}, "INVALID_ARGUMENT"),
        ({"task_json": '{"a": 1, "a": 2}'}, "INVALID_ARGUMENT"),
        ({"task_json": "1" * 5000}, "INVALID_ARGUMENT"),
        ({"task_json": f'"{"x" * (1 << 20)}"'}, "TOO_LARGE"),
        ({"task_json": f'"{"x" * (5 << 20)}"'}, "TOO_LARGE"),
        ({"task_json": "[" * 500_000}, "TOO_LARGE"),
        ({"inputs": {f"n{n}": "x" for n in range(17)}}, "TOO_LARGE"),
        ({"inputs": {"../up": "x"}}, "INVALID_ARGUMENT"),
        ({"recipient": "age1nonsense"}, "INVALID_ARGUMENT"),
        ({"expected_mrenclave": "abc"}, "INVALID_ARGUMENT"),
        ({"idempotency_key": "k" * 201}, "TOO_LARGE"),
        ({"agent": "\u2603" * 100_000}, "NOT_FOUND"),
    ],
    ids=range(14),
)
def test_broker_itself_refuses_a_bad_spec(site, fields, code):
    spec = pb.RunSpec(**{"agent": site.scripted().name} | fields)
    with fails(code), site.connect() as broker:
        broker.runs.RunAgent(pb.RunAgentRequest(spec=spec))


def test_nobody_reads_another_callers_run_unless_policy_permits(site, command):
    alice, bob = (site.identity("caller").name for _ in range(2))
    auditor, outsider = site.identity("auditor"), site.identity("owner").name
    data = site.granted(caller=alice, diagnostics=True)
    for caller in (bob, auditor.name, "admin"):
        site.grant(data, site.scripted(), caller=caller, diagnostics=True)
    run_id = site.run("print('said'); return 'hers'", data, profile=alice).run_id

    for part in ("result", "diagnostics"):
        assert site.read(run_id, part, alice)
        for stranger in (bob, outsider):
            with fails("NOT_FOUND"):
                site.read(run_id, part, stranger)
        for overseer in (auditor.name, "admin"):
            with fails("POLICY_REFUSED", "another caller's run"):
                site.read(run_id, part, overseer)
    for overseer in (auditor.name, "admin"):
        with fails("ACCESS_REFUSED"):
            site.read(run_id, "disclosure", overseer)
    assert command("runs", "list", "--as", bob, "--json", site=site) == {"runs": []}
    command("runs", "cancel", run_id, "--as", bob, site=site, code=2)
    assert site.record(run_id, auditor.name).caller == alice

    actions = 'action in [Action::"inspect", Action::"result"]'
    site.set_policy(data, f'permit (principal == Caller::"{auditor.id}", {actions}, resource);')
    assert site.read(run_id, "result", auditor.name) == b'"hers"'
    with fails("POLICY_REFUSED", "prints and tracebacks"):
        site.read(run_id, "diagnostics", auditor.name)


def test_auditor_who_is_also_a_caller_cannot_cancel_others_runs(site, command, data):
    name, run_id = site.identity("auditor", "caller").name, site.run("", data).run_id
    assert (
        command("runs", "cancel", run_id, "--as", name, "--json", site=site, code=3)["error"][
            "code"
        ]
        == "ACCESS_REFUSED"
    )


def test_pages_neither_skip_nor_repeat_while_runs_are_added(site):
    caller, data = site.identity("caller").name, site.dataset()
    with site.connect(caller) as broker:

        def add():
            return broker.runs.CreateRun(pb.CreateRunRequest(spec=site.spec("", data))).run.id

        made, listed = [add() for _ in range(5)], []
        for page in pages(broker.runs.ListRuns, pb.ListRunsRequest(page_size=2)):
            listed.append([run.id for run in page.runs])
            add()
        assert listed == [made[:2:-1], made[2:0:-1], made[:1]]
        with fails("INVALID_ARGUMENT"), broker.errors():
            broker.runs.ListRuns(pb.ListRunsRequest(page_token="nonsense"))

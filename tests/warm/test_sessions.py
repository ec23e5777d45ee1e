import asyncio
import io
import json
import os
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from strongroom import AsyncClient, AsyncSession, Client, Session
from strongroom_host.broker.core.records.catalog import Dataset
from strongroom_host.broker.core.records.governance import StoredPolicy
from strongroom_proto.v1 import run_pb2 as pb
from strongroom_proto.v1.session_pb2 import GetSessionRequest
from tests.outside import script
from tests.site import LONG_AGO, eventually, fails, pinned, unique

KEEP = "import sys; kept = vars(sys).setdefault('kept', {})\n"
COUNT = "kept['n'] = kept.get('n', 0) + 1; return kept['n']"
FOREVER = "import time; time.sleep(600)"


def task(code):
    return {"code": KEEP + textwrap.dedent(code)}


@pytest.fixture
def opened(site, client):
    """Opens sessions of the script agent, and closes them afterwards."""
    sessions = []

    def open_one(data=None):
        inputs = {"data": data or site.granted()}
        sessions.append(client.session(pinned(site.scripted()), inputs=inputs))
        return sessions[-1]

    yield open_one
    for it in sessions:
        it.close()


def ending(site, session):
    with site.connect() as broker:
        return broker.sessions.GetSession(GetSessionRequest(id=session.id)).session.end


@pytest.mark.each_backend
def test_state_survives_calls_and_an_exception_and_each_call_has_a_receipt(site, opened, do):
    first, second = opened(data := site.granted()), opened(data)
    runs = [
        it.call(task(f"print('call', {n}); {COUNT}")) for n, it in enumerate([first, second, first])
    ]
    with fails("AGENT_FAILED", "ZeroDivisionError") as caught:
        first.call(task("1 / 0"))
    with fails("RESULT_INVALID"):
        first.call(task("return object()"))
    assert [it.result for it in (*runs, first.call(task(COUNT)))] == [1, 1, 2, 3]
    assert site.read(runs[2].run_id, "diagnostics") == b"call 2\n"
    assert site.record(caught.value.run_id).session_id == first.id

    Path("receipt").write_bytes(runs[2].receipt)
    do("trust", "export", "trust")
    assert do("verify", "receipt", "--trust", "trust", "--json")["outcome"] == "succeeded"
    first.close()
    second.close()
    eventually(lambda: not site.enclaves())
    with fails("SESSION_ENDED", "admin closed it"):
        first.call()
    kinds = [it["kind"] for it in site.log() if it.get("session") == first.id]
    assert kinds == ["session.opened", *["run.created"] * 5, "session.ended"]


@pytest.mark.each_backend
def test_open_files_and_connections_outlast_a_call(site, opened, cage, server):
    content, name = os.urandom(9 << 20), cage.allow(server.url)
    session = opened(site.granted(content, destinations=[name], max_result_bytes=4 << 20))
    session.call(task("kept['file'] = ctx.open('data', 'rb'); kept['file'].read(3 << 20)"))
    site.dataset(b"a later version", session.inputs["data"].partition("@")[0])
    step = f"""
        import http.client
        web = kept.setdefault("web", {server.connection})
        web.request("GET", "/ok")
        return web.getresponse().read() + kept["file"].read(3 << 20)
    """
    runs = [session.call(task(step)) for _ in range(2)]
    assert [it.result for it in runs] == [b"ok" + content[n << 20 :][: 3 << 20] for n in (3, 6)]
    for it in runs:
        assert [each["call"] for each in site.log(it.run_id) if "call" in each] == [1, 1]


def test_each_call_counts_as_a_run(site, opened):
    session = opened(site.granted(max_runs=2))
    assert [session.call(task(COUNT)).result for _ in range(2)] == [1, 2]
    for _ in range(2):
        with fails("POLICY_REFUSED"):
            session.call(task(COUNT))
    assert ending(site, session).reason == "POLICY_REFUSED"


def test_result_that_is_refused_leaves_the_session_open(site, opened):
    session = opened(site.granted(max_result_bytes=10))
    with fails("POLICY_REFUSED"):
        session.call(task("return bytes(11)"))
    assert session.call(task(COUNT)).result == 1


@pytest.mark.parametrize("how", ["revoke", "suspend", "destroy"])
def test_losing_permission_ends_an_idle_session_for_good(site, client, do, how):
    agent, data = site.agent("def main(ctx): return 1"), site.dataset()
    site.grant(data, agent)
    session = client.session(agent.name, inputs={"data": data})
    session.call()
    if how == "revoke":
        do("revoke", data, "--agent", agent.name)
        site.grant(data, agent)
    elif how == "suspend":
        do("agent", "suspend", agent.name)
        do("agent", "resume", agent.name)
    else:
        do("dataset", "destroy", data, "--yes")
    eventually(lambda: not site.enclaves())
    codes = {"revoke": "POLICY_REFUSED", "suspend": "SUSPENDED", "destroy": "DESTROYED"}
    with fails(codes[how], "session has ended"):
        session.call()


def test_call_is_decided_even_if_the_broker_has_not_noticed_a_change(site, opened):
    session = opened(data := site.granted())
    session.call(task(COUNT))
    site.change(StoredPolicy, {"id": site.records(Dataset, name=data)[0].id}, cedar="")
    with fails("POLICY_REFUSED") as caught:
        session.call(task(COUNT))
    assert "run.released" not in [it["kind"] for it in site.log(caught.value.run_id)]


def test_session_is_its_callers_alone_and_on_its_own_datasets(site, opened, do):
    other = site.identity("caller", "auditor").name
    session = opened(data := site.granted())
    site.grant(data, site.scripted(), caller=other)
    spec = pb.RunSpec(session_id=session.id, task_json=json.dumps(task(COUNT)))
    with fails("NOT_FOUND"), site.connect(other) as broker:
        broker.runs.RunAgent(pb.RunAgentRequest(spec=spec))
    do("sessions", "close", session.id, "--as", other, code=3)
    spec.inputs["more"] = site.granted()
    with fails("INVALID_ARGUMENT", "fixed"), site.connect() as broker:
        broker.runs.RunAgent(pb.RunAgentRequest(spec=spec))
    assert session.call(task(COUNT)).result == 1
    assert session.id in do("sessions", "list").out

    with Client(other, home=site.home) as client:
        theirs = client.session(pinned(site.scripted()), inputs={"data": data})
        do("identity", "revoke", other)
    assert "revoked" in do("sessions", "show", theirs.id).out


def test_dataset_that_a_child_read_binds_every_later_call(site, opened, do):
    child = site.agent("def main(ctx): return ctx.open('list').read()")
    data, watched = site.granted(delegate=True), site.dataset(b"names")
    site.grant(data, child, derived=True)
    site.grant(watched, child)
    site.grant(watched, site.scripted(), derived=True, max_result_bytes=5)
    session = opened(data)
    session.call(
        task(f"kept['it'] = ctx.call_agent({child.name!r}, inputs={{'list': {watched!r}}})")
    )
    with fails("POLICY_REFUSED", watched):
        session.call(task("return kept['it']"))
    Path("receipt").write_bytes(session.call(task("return 1")).receipt)
    do("trust", "export", "trust")
    assert watched in do("verify", "receipt", "--trust", "trust").out
    do("revoke", watched, "--agent", site.scripted().name)
    assert eventually(lambda: ending(site, session).reason) == "POLICY_REFUSED"


@pytest.mark.parametrize("how", ["destroyed", "due"])
def test_session_does_not_outlive_a_dataset_that_a_child_read(site, opened, do, how):
    child = site.agent("def main(ctx): return ctx.open('list').read()")
    data, watched = site.granted(delegate=True), site.dataset(b"names")
    site.grant(data, child, derived=True)
    site.grant(watched, child)
    site.grant(watched, site.scripted(), derived=True)
    session = opened(data)
    session.call(
        task(f"kept['it'] = ctx.call_agent({child.name!r}, inputs={{'list': {watched!r}}})")
    )
    if how == "destroyed":
        do("dataset", "destroy", watched, "--yes")
        eventually(lambda: not site.enclaves())
    else:  # which nothing announces, so only the call's own check can see it
        site.change(Dataset, {"name": watched}, destroy_after=LONG_AGO)
    with fails("DESTROYED"):
        session.call(task("return kept['it']"))
    assert ending(site, session).reason == "DESTROYED"


def test_outputs_belong_to_one_call(site, opened, do):
    do("dataset", "create", out := unique("out"))
    session = opened(data := site.granted())
    with fails("POLICY_REFUSED"):
        session.call(task(COUNT), outputs={"out": out})
    site.grant(data, site.scripted(), outputs=True)
    site.grant(out, site.scripted(), write=True)
    first = task("kept['ctx'] = ctx; kept['file'] = ctx.create('out/a', 'wb')")
    assert session.call(first, outputs={"out": out}).outputs == {"out": f"{out}@1"}
    for late in ("kept['ctx'].create('out/b')", "kept['file'].write(bytes(2 << 20))"):
        with fails("AGENT_FAILED", "ValueError"):
            session.call(task(late))
    assert session.call(task(COUNT)).result == 1


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("import os; os._exit(1)", "AGENT_CRASHED"),
        ("bytearray(64 << 40)", "MEMORY_LIMIT"),
        (FOREVER, "DEADLINE_EXCEEDED"),
    ],
)
def test_call_that_does_not_return_ends_the_session(site, opened, code, error):
    session = opened()
    with fails(error):
        session.call(task(code), timeout=1)
    eventually(lambda: not site.enclaves())
    with fails("SESSION_ENDED"):
        session.call()


def test_enclave_that_speaks_between_calls_is_ended(site, opened):
    session = opened()
    session.call(
        task("""
        import threading
        from strongroom_wire.channel import Message
        link = sys._getframe(3).f_locals["link"]
        asked = Message({"type": "read", "segment": 0, "first": 0, "count": 1})
        threading.Timer(0.3, link.send, [asked]).start()
    """)
    )
    assert "between calls" in eventually(lambda: ending(site, session).message)


def test_one_call_at_a_time_and_a_repeated_key_calls_once(site, opened, do):
    session = opened()
    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(lambda _: session.call(task(COUNT)).result, range(4))) == [
            1,
            2,
            3,
            4,
        ]
    key = unique("key")
    assert [session.call(task(COUNT), idempotency_key=key).result for _ in range(2)] == [5, 5]
    with site.connect() as broker:
        spec = pb.RunSpec(session_id=session.id, task_json=json.dumps(task(FOREVER)))
        run = broker.runs.CreateRun(pb.CreateRunRequest(spec=spec)).run
    with fails("BUSY", "another call") as caught:
        session.call()
    assert caught.value.retry_after > 0
    do("sessions", "close", session.id)
    assert site.ended(run.id).error.reason == "CANCELLED"
    assert session.call(task(COUNT), idempotency_key=key).result == 5


def test_timeout_covers_the_wait_for_a_turn_and_the_session_goes_on(site, opened, cage, server):
    cage.allow(server.url)
    held = {"code": script(f"return call('{server.url}/hold')[0]")}
    session = opened(cage.data)
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(session.call, held, timeout=60)
        eventually(lambda: server.seen)
        try:
            with fails("DEADLINE_EXCEEDED", "was not sent"):
                session.call(task(COUNT), timeout=0.1)
        finally:
            server.go_on.set()
        assert first.result().result == 200
    assert session.call(task(COUNT), timeout=60).result == 1

    async def with_tasks():
        async with AsyncClient(home=site.home) as client:
            shared = await client.session(pinned(site.scripted()), inputs={"data": cage.data})
            first = asyncio.create_task(shared.call(held, timeout=60))
            await asyncio.to_thread(eventually, lambda: len(server.seen) == 2)
            try:
                with fails("DEADLINE_EXCEEDED", "was not sent"):
                    await shared.call(task(COUNT), timeout=0.1)
            finally:
                server.go_on.set()
            return (await first).result, (await shared.call(task(COUNT), timeout=60)).result

    server.go_on.clear()
    assert asyncio.run(with_tasks()) == (200, 1)


def test_each_call_waits_for_its_own_approval(site, opened, do):
    approver = site.identity("approver").name
    session = opened(site.granted(need_approval=["run"], approvers=[approver]))
    for answer, result in (("approve", b"1"), ("deny", None), ("approve", b"2")):
        with site.connect() as broker:
            spec = pb.RunSpec(session_id=session.id, task_json=json.dumps(task(COUNT)))
            run = broker.runs.CreateRun(pb.CreateRunRequest(spec=spec)).run
        do("approvals", answer, *run.awaiting, "--as", approver, "--json")
        assert site.ended(run.id).error.reason == ("" if result else "APPROVAL_REFUSED")
        assert not result or site.read(run.id, "result") == result


def test_session_is_not_opened_without_a_grant_or_for_an_agent_that_does_not_import(site, client):
    with fails("POLICY_REFUSED"):
        client.session(pinned(site.scripted()), inputs={"data": site.dataset()})
    site.grant(data := site.dataset(), broken := site.agent("import nothing_of_the_kind"))
    with fails("AGENT_IMPORT_FAILED", "nothing_of_the_kind"):
        client.session(broken.name, inputs={"data": data})
    eventually(lambda: not site.workers()[0].reserved_bytes)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_interactive_run_takes_a_task_from_each_line(site, do, monkeypatch, encoding):
    lines = [
        json.dumps(task(COUNT)),
        "",
        json.dumps(task("1 / 0")),
        "{not json",
        json.dumps(task(COUNT)),
    ]
    given = io.BufferedReader(io.BytesIO("\r\n".join(lines).encode(encoding)))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(given))
    said = do("run", pinned(site.scripted()), "--input", site.granted(), "--interactive", code=2)
    first, *failed, last = map(json.loads, said.out.splitlines())
    assert (first, last) == (1, 2)
    assert [line["error"]["code"] for line in failed] == ["AGENT_FAILED", "INVALID_ARGUMENT"]
    assert "ZeroDivisionError" in said.text
    assert not do("sessions", "list", "--json")["sessions"]


def test_async_client_has_the_same_surface_and_cancelling_stops_a_run(site, tmp_path):
    for one, other in ((Client, AsyncClient), (Session, AsyncSession)):
        assert [it for it in dir(one) if it[0] != "_"] == [it for it in dir(other) if it[0] != "_"]
    agent, inputs = pinned(site.scripted()), {"data": site.granted()}
    loop = """
        from asyncio import get_running_loop as now
        async def main(): return kept.setdefault("loop", now()) is now()
        return main()
    """

    async def use():
        async with AsyncClient(home=site.home) as client:
            async with client.session(agent, inputs=inputs) as session:
                calls = await asyncio.gather(*(session.call(task(COUNT)) for _ in range(3)))
                assert [it.result for it in calls] == [1, 2, 3]
                assert [(await session.call(task(loop))).result for _ in range(2)] == [True, True]
                with fails("AGENT_FAILED", "ZeroDivisionError"):
                    await session.call(task("1 / 0"))
            run = await client.run(agent, inputs=inputs, task=task("return 7"))
            assert (run.result, json.loads(run.receipt)["id"]) == (7, run.run_id)
            with fails("POLICY_REFUSED"):
                await client.download(inputs["data"], tmp_path / "got")
            hanging = asyncio.create_task(client.run(agent, inputs=inputs, task=task(FOREVER)))
            running = "SELECT id FROM runs WHERE state = ?", pb.RUN_STATE_RUNNING
            ((run_id,),) = await asyncio.to_thread(eventually, lambda: site.sql(*running))
            hanging.cancel()
            assert (await asyncio.to_thread(site.ended, run_id)).error.reason == "CANCELLED"
            return calls[0]

    first = asyncio.run(use())
    assert json.loads(first.receipt)["id"] == first.run_id  # even once its client has closed


@pytest.mark.slow
def test_sessions_end_when_idle_when_attested_too_long_ago_and_with_the_broker(own_site):
    own_site.configure(session_idle_seconds=1.5, attestation_seconds=4, sessions_per_caller=2)
    site = own_site.start()
    agent, inputs = pinned(site.scripted()), {"data": site.granted()}
    approvers = [site.identity("approver").name]
    guarded = {"data": site.granted(need_approval=["run"], approvers=approvers)}
    with Client(home=site.home) as client:
        idle, busy = (client.session(agent, inputs=inputs) for _ in range(2))
        with fails("BUSY", "at most 2"):
            client.session(agent, inputs=inputs)
        with fails("SESSION_ENDED", "attestation"):
            eventually(lambda: not busy.call(task("import time; time.sleep(0.1); return 1")).result)
        assert "idle" in ending(site, idle).message
        unapproved = client.session(agent, inputs=guarded)
        with fails("SESSION_ENDED", "attestation"):
            unapproved.call(task(COUNT))
        assert datetime.now(UTC) > unapproved.expire_time - timedelta(seconds=1)
        with Client(home=site.home) as brief:
            left_open = brief.session(agent, inputs=inputs)
        assert "closed it" in ending(site, left_open).message
        killed = client.session(agent, inputs=inputs)
        site.process.kill()
        site.process.wait()
        site.start()
        assert ending(site, killed).message == "The broker stopped."

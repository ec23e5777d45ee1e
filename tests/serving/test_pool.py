import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from strongroom import AsyncClient, AsyncPool, Client, Code, Pool, StrongroomError
from strongroom._runs import keeper, run_calls
from strongroom_proto.v1 import run_pb2 as pb
from tests.lifecycle.tools import kill
from tests.serving.tools import (
    COUNT,
    CRASH,
    copy_database,
    endings,
    giving,
    held_by,
    open_sessions,
    released,
    restore,
    write_tasks,
)
from tests.site import eventually, fails, pinned, unique


def pool_on(client, site, data, size=1):
    return client.pool(pinned(site.scripted()), inputs={"data": data}, size=size)


def test_calls_are_spread_and_one_that_failed_is_not_repeated(site, client):
    pool = pool_on(client, site, data := site.granted(max_result_bytes=10), size=2)
    assert [pool.call(COUNT).result for _ in range(4)] == [1, 1, 2, 2]
    for task, code in (
        ({"code": "1 / 0"}, "AGENT_FAILED"),
        (giving("x" * 20), "POLICY_REFUSED"),
        (CRASH, "AGENT_CRASHED"),
    ):
        with fails(code):
            pool.call(task)
    with ThreadPoolExecutor(8) as threads:
        runs = threads.map(lambda number: pool.call(giving(number)), range(16))
        assert [run.result for run in runs] == [*range(16)]
    assert len(released(site, data)) == 4 + 3 + 16
    eventually(lambda: len(open_sessions(site)) == 2)
    client.close()
    assert not open_sessions(site)
    with fails("SESSION_ENDED", "pool is closed"):
        pool.call()


def test_pool_follows_grants_and_versions_and_its_keys_outlive_sessions(site, client, do):
    old, data, key = site.agent("def main(ctx): return 'old'"), site.dataset(), unique("key")
    asked = {"inputs": {"data": data}}
    with fails("POLICY_REFUSED"):
        client.pool(old.name, **asked)
    with fails("INVALID_ARGUMENT", "size"):
        client.pool(old.name, **asked, size=0)
    site.grant(data, old)
    with client.pool(old.name, **asked, size=1) as pool:
        first = pool.call(idempotency_key=key)
        new = site.agent("def main(ctx): return 'new'", name=old.name)
        assert pool.call().result == "old"
        do("revoke", data, "--agent", pinned(old))
        with fails("POLICY_REFUSED", "refuses to run"):
            pool.call()
        with fails("POLICY_REFUSED"):
            client.run(old.name, **asked, idempotency_key=key)
        site.grant(data, new)
        assert pool.call().result == "new"
        site.grant(data, old)
        do("sessions", "close", *open_sessions(site))
        assert pool.call(idempotency_key=key).run_id == first.run_id
        with fails("ALREADY_EXISTS"):
            pool.call({"another": "task"}, idempotency_key=key)
        with site.connect(site.identity("caller").name) as stranger:
            (session_id,) = open_sessions(site)
            spec = pb.RunSpec(session_id=session_id, task_json="{}", idempotency_key=key)
            with fails("NOT_FOUND"), stranger.errors():
                stranger.runs.RunAgent(pb.RunAgentRequest(spec=spec))
    assert client.run(old.name, **asked, idempotency_key=key).run_id == first.run_id
    with client.session(pinned(new), **asked) as other, fails("ALREADY_EXISTS"):
        other.call(idempotency_key=key)


def test_pool_moves_off_a_withdrawn_version_and_repeats_nothing(site, client, do, cage, server):
    cage.allow(server.url)
    read, key = {"code": "return ctx.open('data').read()"}, unique("key")
    site.dataset(b"bad", cage.data)
    with pool_on(client, site, cage.data) as pool, ThreadPoolExecutor(1) as thread:
        assert pool.call(read, idempotency_key=key).result == "bad"
        held = thread.submit(pool.call, held_by(server))
        eventually(lambda: server.seen)
        do("dataset", "withdraw", f"{cage.data}@2", "--yes")
        server.go_on.set()
        with fails("WITHDRAWN"):
            held.result()
        assert pool.call(read).result != "bad"
        with fails("WITHDRAWN"):
            pool.call(read, idempotency_key=key)
    assert len(server.seen) == 1


def test_full_queue_stops_neither_calls_nor_renewals(site, client, do, monkeypatch):
    monkeypatch.setattr(keeper, "_RENEW_AFTER", 0.0005)
    data = site.granted()
    request = pb.CreateRunRequest(spec=site.spec("import time; time.sleep(600)", data))
    with pool_on(client, site, data) as pool, site.connect() as broker:
        filling = [broker.runs.CreateRun(request).run.id for _ in range(2)]
        with fails("BUSY"):
            site.run("return 1", data)
        with client.session(pinned(site.scripted()), inputs={"data": data}) as session:
            assert session.call(giving(1)).result == 1
        before = open_sessions(site)
        eventually(lambda: open_sessions(site).isdisjoint(before))  # with no call to prompt it
        assert pool.call(giving(2), timeout=20).result == 2
    for run_id in filling:
        do("runs", "cancel", run_id)


def test_async_pool_waits_its_turn_and_out_a_busy_session(site, cage, server):
    assert [name for name in dir(Pool) if name[0] != "_"] == [
        name for name in dir(AsyncPool) if name[0] != "_"
    ]
    cage.allow(server.url)
    key = unique("key")

    async def use():
        async with AsyncClient(home=site.home) as client, pool_on(client, site, cage.data) as pool:
            runs = await asyncio.gather(*(pool.call(COUNT) for _ in range(3)))
            assert [run.result for run in runs] == [1, 2, 3]
            held = asyncio.create_task(pool.call(held_by(server), idempotency_key=key))
            await asyncio.to_thread(eventually, lambda: server.seen)
            with fails("DEADLINE_EXCEEDED", "nothing was sent"):
                await pool.call(COUNT, timeout=0.05)
            held.cancel()  # but with its key it goes on, and the session answers BUSY
            with fails("BUSY", "another call"):
                await pool.call(COUNT, timeout=0.09)
            asyncio.get_running_loop().call_later(0.15, server.go_on.set)
            assert (await pool.call(COUNT)).result == 4
            assert (await pool.call(held_by(server), idempotency_key=key)).result == 200

    asyncio.run(use())
    assert (len(server.seen), open_sessions(site)) == (1, set())


def test_pool_outlives_its_broker_and_repeats_nothing(site, client, cage, server):
    cage.allow(server.url)
    with pool_on(client, site, cage.data, size=2) as pool, ThreadPoolExecutor(3) as threads:
        plain = threads.submit(pool.call, held_by(server))
        keyed = threads.submit(pool.call, held_by(server), idempotency_key=unique("key"))
        eventually(lambda: len(server.seen) == 2)
        kill(site)
        with fails("BROKER_UNREACHABLE"):
            plain.result()
        waiting = threads.submit(pool.call, giving(7))
        site.start("--slots", "4")
        assert waiting.result().result == 7
        with fails("INTERRUPTED"):
            keyed.result()
    assert len(server.seen) == 2


@pytest.mark.ordinary("It opens the state from outside.")
def test_call_that_is_sent_again_after_a_restore_does_not_run_twice(site, do, client, monkeypatch):
    run, data = run_calls.run, site.granted()

    def lose(*_):
        raise StrongroomError(Code.BROKER_UNREACHABLE, "The connection failed.")

    def run_and_restore(*call):
        copy_database(site.home / "broker/broker.db", "old")
        run(*call)
        restore(site, do, "old")
        lose()

    def call_after(first_try):
        tries = iter([first_try])
        monkeypatch.setattr(run_calls, "run", lambda *call: next(tries, run)(*call))
        return pool.call(giving(1), idempotency_key=unique("key"))

    with pool_on(client, site, data) as pool:
        with fails("CONFLICT", "was restored"):
            call_after(run_and_restore)
        assert not released(site, data)
        assert call_after(lose).result == 1  # its new session knows the new history


@pytest.mark.ordinary("It shortens a measured setting.")
def test_sessions_that_expire_or_idle_lose_no_task(own_site, command):
    own_site.configure(attestation_seconds=2, session_idle_seconds=0.7, sessions_per_caller=3)
    site = own_site.start()
    agent, data = pinned(site.scripted()), site.granted()
    approver = site.identity("approver").name
    guarded = site.granted(need_approval=["run"], approvers=[approver])
    slow = [{"code": f"import time; time.sleep(0.1); return {number}"} for number in range(20)]
    write_tasks(slow)

    def approve_outside_sessions():
        with site.connect() as broker:
            runs = broker.runs.ListRuns(pb.ListRunsRequest(state=pb.RUN_STATE_PENDING)).runs
        return [run.awaiting[0] for run in runs if run.awaiting and not run.session_id]

    with Client(home=site.home) as client, ThreadPoolExecutor(2) as threads:
        asked = {"inputs": {"data": guarded}, "out": "results.jsonl"}
        awaiting = threads.submit(client.map, agent, [giving("late")], **asked)
        with open("tasks.jsonl", "rb") as tasks:
            arguments = "run", agent, "--input", f"data={data}", "--interactive"
            talking = threads.submit(site.cli, *arguments, stdin=tasks.read())
        with pool_on(client, site, data) as pool:
            assert [pool.call(task).result for task in slow] == [*range(20)]
            talked = talking.result()
            (approval,) = eventually(approve_outside_sessions)
            eventually(lambda: not open_sessions(site))
            assert pool.call(giving(1)).result == 1
        command("approvals", "approve", approval, "--as", approver, "--json", site=site)
        awaiting.result()
    assert [*map(int, talked.stdout.split())] == [*range(20)]
    assert "has forgotten earlier tasks" in talked.text
    assert (endings(), len(released(site, data))) == (["late"], 41)

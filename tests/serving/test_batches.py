import asyncio
import io
import json
import os
import resource
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from strongroom import AsyncClient, Client, Code, StrongroomError
from strongroom._runs import keeper, run_calls
from strongroom._runs.batches import runner
from tests import forks
from tests.lifecycle.tools import kill
from tests.serving.tools import (
    COUNT,
    CRASH,
    copy_database,
    endings,
    giving,
    held_by,
    lines,
    open_sessions,
    released,
    restore,
    write_tasks,
)
from tests.site import eventually, fails, pinned

RESULTS = Path("results.jsonl")


def batch(site, data, *options, tasks="tasks.jsonl"):
    agent = site.scripted().name
    return "run", agent, "--input", f"data={data}", "--batch", tasks, "--out", RESULTS, *options


def begun(site, arguments):
    return forks.Fork(arguments, site.env, [os.devnull, "said", "said"])


def test_each_task_has_its_line_and_nothing_else_can_pass_for_the_batch(site, do):
    data, other = site.granted(), site.identity("caller").name
    tasks = [giving("ü"), {"code": "1 / 0"}, giving(b"\xff"), CRASH, giving(None)]
    text = "\r\n".join(["{broken", "", *map(json.dumps, tasks)])
    Path("tasks.jsonl").write_text(text, "utf-16")
    RESULTS.write_text("mine")
    assert "already exists" in do(*batch(site, data), code=2).text
    assert RESULTS.read_text() == "mine"
    RESULTS.unlink()

    said = do(*batch(site, data, "--parallel", 2, "--json"), code=1)
    assert (said["tasks"], said["succeeded"], said["failed"]) == (6, 3, 3)
    assert endings() == ["INVALID_ARGUMENT", "ü", "AGENT_FAILED", "/w==", "AGENT_CRASHED", None]
    assert [line["line"] for line in lines()] == [1, 3, 4, 5, 6, 7]
    assert {line["run_id"] for line in lines()} == {None, *(run.id for run in released(site, data))}
    assert not open_sessions(site)

    whole = RESULTS.read_bytes()
    assert "6 of 6" in do(*batch(site, data), code=1).text
    assert "identity" in do(*batch(site, data, "--as", other), code=2).text
    assert "inputs" in do(*batch(site, f"{data}@1"), code=2).text
    write_tasks(tasks, "edited")
    assert "its tasks" in do(*batch(site, data, tasks="edited"), code=2).text
    assert RESULTS.read_bytes() == whole
    RESULTS.unlink()
    assert "is missing" in do(*batch(site, data), code=2).text
    RESULTS.touch()
    do(*batch(site, data, "--isolate", "--parallel", 2), code=1)
    assert (RESULTS.read_bytes(), len(released(site, data))) == (whole, 5)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--batch", "tasks.jsonl"], "needs a file"),
        (["--batch", "tasks.jsonl", "--out", "r", "--output", "x"], "would replace"),
        (["--batch", "tasks.jsonl", "--out", "r", "--stream"], "Leave out --task"),
        (["--parallel", 2], "options of --batch"),
        (["--batch", "tasks.jsonl", "--out", "r"], "one JSON document"),
    ],
)
def test_wrong_usage_is_explained(do, options, words):
    Path("tasks.jsonl").write_text(json.dumps([1, 2], indent=2))
    assert words in do("run", "agent", *options, code=2).text
    assert os.listdir() == ["tasks.jsonl"]


def test_refusal_stops_the_batch_and_it_resumes_on_the_same_versions(site, do, monkeypatch):
    data = site.dataset(b"first")
    write_tasks([{"code": f"return ctx.open('data').read() + '{n}'"} for n in range(8)])
    do(*batch(site, data), code=3)
    assert not RESULTS.read_text()
    site.grant(data, site.scripted(), max_runs=3)
    assert "resumes" in do(*batch(site, data, "--parallel", 2), code=3).text
    assert 2 <= len(lines()) <= 3
    site.dataset(b"second", data)
    site.grant(data, site.scripted(), replace=True)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(open("tasks.jsonl", "rb")))  # noqa: SIM115
    do(*batch(site, data, "--parallel", 1, tasks="-"))
    assert (endings(), len(released(site, data))) == ([f"first{n}" for n in range(8)], 8)


def test_dataset_that_needs_its_id_runs_until_its_version_is_withdrawn(site, do):
    do("dataset", "destroy", name := site.dataset(), "--yes")
    site.dataset(b"new", name)
    data, caller = do("dataset", "show", name, "--json")["id"], site.identity("caller").name
    do("grant", name, "--agent", pinned(site.scripted()), "--to", caller, "--max-runs", 1)
    write_tasks(map(giving, range(2)))
    arguments = batch(site, data, "--parallel", 1, "--as", caller)
    assert "resumes" in do(*arguments, code=3).text
    site.dataset(b"newer", name)
    do("dataset", "withdraw", f"{name}@1", "--yes")
    said = do(*arguments, code=3).text
    assert ("line 2 and all later lines" in said, "resumes" in said, endings()) == (
        True,
        False,
        [0],
    )


def test_reveal_that_cannot_work_leaves_no_batch_stuck(site, do):
    data = site.granted()
    write_tasks([giving(1)])
    assert "Leave out --reveal" in do(*batch(site, data, "--reveal"), code=2).text
    do(*batch(site, data))
    assert "Empty results.jsonl" in do(*batch(site, data, "--reveal"), code=2).text
    assert (endings(), len(released(site, data))) == ([1], 1)


def test_map_gives_all_that_ran_and_does_not_burn_tasks(site, client, monkeypatch):
    agent, inputs = pinned(site.scripted()), {"data": site.granted()}

    def then_a_mistake():
        yield from (COUNT, object(), COUNT)
        raise LookupError

    found = []
    with pytest.raises(LookupError):
        found.extend(client.map(agent, then_a_mistake(), inputs=inputs, parallel=1))
    assert [(each.result, bool(each.error)) for each in found] == [(1, 0), (None, 1), (2, 0)]

    async def isolated():
        async with AsyncClient(home=site.home) as client:
            outcomes = client.map(agent, [COUNT] * 3, inputs=inputs, isolate=True)
            return [outcome.result async for outcome in outcomes]

    assert asyncio.run(isolated()) == [1, 1, 1]  # of which the queue took two at a time

    monkeypatch.setattr(runner, "MOST_FAILURES", 3)
    with fails("AGENT_FAILED", "last 3 tasks all failed"):
        client.map(agent, [{"code": "1 / 0"}] * 99, inputs=inputs, parallel=1, out=RESULTS)
    assert 3 <= len(endings()) < 10


def test_map_with_no_file_gives_what_ran_behind_a_task_that_stopped_it(
    site, client, do, monkeypatch
):
    run, data, has_run = run_calls.run, site.granted(), threading.Event()

    def losing_some(broker, spec, timeout):
        if "collected" in spec.task_json:
            raise StrongroomError(Code.COLLECTED, "The result was deleted.")
        if "lost" in spec.task_json and has_run.wait(20):
            raise StrongroomError(Code.INTERNAL, "The call failed.")
        response = run(broker, spec, timeout)
        has_run.set()
        return response

    monkeypatch.setattr(run_calls, "run", losing_some)
    tasks, found = map(giving, ["collected", "lost", "ran"]), []
    with fails("INTERNAL", "stopped at line 2"):
        found.extend(client.map(site.scripted().name, tasks, inputs={"data": data}, parallel=2))
    assert [each.result or each.error.code.name for each in found] == [
        "COLLECTED",
        "INTERNAL",
        "ran",
    ]
    do("sessions", "close", *open_sessions(site))  # the lost call's, which closing could cancel


def test_full_disk_loses_no_result_and_tokens_are_revealed(site, do):
    Path("people.csv").write_text("name\nAnn Lee\n")
    do("dataset", "add", data := "people", "people.csv", "--pseudonymise", "name")
    site.grant(data, site.scripted(), budgets={"reveals_in_total": 99})
    named = {"code": "return [ctx.open('data').read().split()[1], ' ' * 999]"}
    write_tasks([giving(b"\xff"), *[named] * 5])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        said = do(*batch(site, data, "--reveal", "--parallel", 1), code=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert ("cannot be written" in said.text, RESULTS.stat().st_size) == (True, 3000)
    do(*batch(site, data, "--reveal", "--parallel", 1), code=1)
    assert endings() == ["INVALID_ARGUMENT", *[["Ann Lee", " " * 999]] * 5]
    assert {line["run_id"] for line in lines()} == {run.id for run in released(site, data)}


def test_killed_command_resumes_and_runs_no_task_twice(site, do, cage, server):
    cage.allow(server.url)
    write_tasks([giving(0), *[held_by(server)] * 5, giving(6)])
    command = begun(site, arguments := batch(site, cage.data))
    try:
        eventually(lambda: len(server.seen) == 4 and lines())
        assert "Another command" in do(*arguments, code=1).text
        assert len(released(site, cage.data)) == 5  # so at most 4 are in flight
        command.kill(), command.wait()
        command = begun(site, arguments)  # the first one's sessions are all that it may have
        eventually(lambda: "in flight" in Path("said").read_text())
        server.go_on.set()
        assert command.wait(20) == 0
    finally:
        command.kill()
    assert (endings(), len(server.seen)) == ([0, *[200] * 5, 6], 5)
    assert not open_sessions(site)


@pytest.mark.ordinary("It opens the state from outside.")
def test_restore_to_just_before_a_task_was_sent_repeats_nothing(site, do, client, monkeypatch):
    run, data, database = run_calls.run, site.granted(), site.home / "broker/broker.db"

    def restoring_after_the_second(broker, spec, timeout):
        if not spec.idempotency_key.endswith("-2") or Path("old").exists():
            return run(broker, spec, timeout)
        copy_database(database, "old")  # which has the batch's session and its last line's run
        run(broker, spec, timeout)
        restore(site, do, "old")
        raise StrongroomError(Code.BROKER_UNREACHABLE, "The answer was lost.")

    def resume():
        tasks, asked = map(giving, range(10)), {"inputs": {"data": data}, "parallel": 1}
        client.map(pinned(site.scripted()), tasks, **asked, out=RESULTS)
        return endings(), len(released(site, data))

    monkeypatch.setattr(run_calls, "run", restoring_after_the_second)
    with fails("CONFLICT", "stopped at line 2. The broker was restored"):
        resume()
    RESULTS.write_text("")  # so the lines do not show how far it got, and the first is fetched
    assert resume() == ([0, *["INTERRUPTED"] * 7, 8, 9], 3)
    assert not open_sessions(site)


@pytest.mark.ordinary("Stewards would not let the database go back.")
def test_batch_does_not_go_on_with_another_upload_that_took_its_versions_number(site, do):
    data, database = site.granted(max_runs=1), site.home / "broker/broker.db"
    copy_database(database, "old")
    site.dataset(b"lost", data)
    Path("tasks.jsonl").write_text("".join(json.dumps(giving(n)) + "\n" for n in range(2)))
    do(*batch(site, data, "--parallel", 1), code=3)
    site.stop()
    copy_database("old", database)
    site.start("--slots", "4")
    do("log", "accept", "evidence")
    site.dataset(b"other", data)
    assert (
        "belongs to a different upload" in do(*batch(site, data), code=Code.CONFLICT.exit_code).text
    )
    assert endings() == [0]


def test_killed_broker_stops_the_batch_and_a_restored_one_repeats_nothing(
    site, do, cage, server, monkeypatch
):
    cage.allow(server.url)
    monkeypatch.setattr(keeper, "PATIENCE", 0.3)
    database, agent = site.home / "broker/broker.db", pinned(site.scripted())
    copy_database(database, "old")

    def run(out):
        tasks = [giving(0), held_by(server), *map(giving, range(2, 10))]
        with Client(home=site.home) as client:  # an old one may take a second to dial again
            outcomes = client.map(agent, tasks, inputs={"data": cage.data}, out=out, parallel=1)
            return [each.error.code.name if each.error else each.result for each in outcomes]

    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(run, RESULTS)
        eventually(lambda: server.seen)
        kill(site)
        with fails("BROKER_UNREACHABLE", "stopped at line 2"):
            first.result()
    for suffix in ("", ".batch"):
        shutil.copy(f"{RESULTS}{suffix}", f"copy{suffix}")
    site.start()
    assert (run(RESULTS), len(server.seen)) == ([0, "INTERRUPTED", *range(2, 10)], 1)
    if site.stewards:  # who would not let it go back
        return

    site.stop()
    copy_database("old", database)
    site.start()
    with fails("LOG_REWRITTEN"):
        run("copy")
    do("log", "accept", "evidence")
    assert (run("copy"), len(server.seen)) == ([0, *["INTERRUPTED"] * 7, 8, 9], 1)

"""Debugging without seeing data: who learns what of a run that failed."""

import json
from datetime import UTC, datetime

import pytest

from strongroom import Client
from strongroom_attestation.policy.evaluate import load
from strongroom_attestation.policy.request import Action, EnclaveFacts, Request
from strongroom_host.broker.core.runs import run_records
from strongroom_host.broker.core.runs.release import Failure
from strongroom_host.broker.execution.failures import check
from tests.site import fails, pinned

ROW = "4111-secret-row"
AGENT = """
import rules

def main(ctx):
    return eval(ctx.task["code"], vars(rules), {"row": ctx.open("data").read(), "ctx": ctx})
"""
RULES = """import asyncio, ctypes, json
def parse(row):
    return json.loads(row)
def named(row):
    raise type(row, (KeyError,), {})(row)
def forged(row):
    exec(compile("raise KeyError", f"/image/app/{row}.py", "exec"))
async def step(row):
    return int(row)
async def grouped(row):
    async with asyncio.TaskGroup() as group:
        group.create_task(step(row))
def wrapped(row):
    try:
        ctypes.CDLL(f"lib{row}.so.1")
    except OSError as error:
        raise RuntimeError("reinstall it") from error
"""
HIDDEN = r"^The agent raised an exception\.$"
PARSE = {"exception": "ValueError", "file": "rules.py", "line": 3}


@pytest.fixture(scope="module")
def author(site):
    return site.identity("author").name


@pytest.fixture(scope="module")
def caller(site):
    return site.identity("caller").name


@pytest.fixture(scope="module")
def agent(site, author):
    return site.agent(AGENT, files={"rules.py": RULES}, profile=author)


@pytest.fixture
def do(site, command):
    return lambda *arguments, **options: command(*arguments, site=site, **options)


@pytest.fixture
def granted(site, agent, caller):
    def grant(**terms):
        site.grant(data := site.dataset(ROW.encode()), agent, caller=caller, **terms)
        return data

    return grant


@pytest.fixture
def failed(site, agent, caller):
    def run(data, code="parse(row)", words=None, reason="AGENT_FAILED"):
        with fails(reason, words) as caught:
            site.run(code, data, agent, caller)
        assert ROW not in repr(caught.value) + repr(caught.value.details)
        return caught.value

    return run


@pytest.mark.each_backend
def test_caller_learns_a_built_in_type_and_a_line_of_the_agent(granted, failed):
    data = granted()
    for code, said in (
        ("parse(row)", r"exception \(ValueError at rules.py, line 3\)\.$"),
        ("named(row)", r"\(KeyError at rules.py, line 5\)"),
        ("forged(row)", r"\(KeyError\)"),
        ("grouped(row)", r"\(ValueError at rules.py, line 9\)"),
        ("ctypes.CDLL('libabsent.so.1')", r"library that is missing .*OSError at agent.py, line 5"),
        ("wrapped(row)", r"library that is missing .*RuntimeError at rules.py, line 17"),
    ):
        failed(data, code, said)
    failed(data, "bytearray(64 << 40)", "MemoryError at agent.py, line 5", "MEMORY_LIMIT")


@pytest.mark.parametrize(
    ("claim", "kept"),
    [
        ({}, Failure("KeyError", "a.py", 3)),
        ({"exception": ROW}, None),
        ({"exception": "print"}, None),
        ({"exception": ["KeyError"]}, None),
        *(({"file": file}, Failure("KeyError")) for file in (f"{ROW}.py", "./a.py", "words.txt")),
        *(({"line": line}, Failure("KeyError")) for line in (0, -1, 4, True, 1.0, "1", None)),
    ],
)
def test_only_a_built_in_type_and_a_line_of_the_image_pass(claim, kept):
    source = {"a.py": "digest", "words.txt": "digest"}
    claim = {"exception": "KeyError", "file": "a.py", "line": 3, "more": ROW} | claim
    assert check(claim, source, lambda _: b"one\r\ntwo\x0c\rthree\n") == kept


def test_every_policy_must_permit_it_on_the_day(site, do, agent, caller, author, granted, failed):
    closed = granted(failures=False)
    both = {"data": granted(), "other": closed}
    error = failed(both, words=HIDDEN)
    assert "failure" not in error.details

    def seen():
        records = (do("runs", "show", error.run_id, "--as", who, "--json") for who in readers)
        return [record["failure"] for record in records]

    readers = caller, author, "admin"
    assert seen() == [None, None, None]
    site.grant(closed, agent, caller=caller, failures=True)
    assert seen() == [PARSE, PARSE, None]
    do("revoke", both["data"], "--to", caller)
    assert seen() == [None, None, None]
    failed(granted(failures=False), "wrapped(row)", r"library that is missing from its image\.$")


ANY = "permit (principal, action, resource);"
NAMED = 'permit (principal, action == Action::"failure", resource);'


@pytest.mark.parametrize(
    ("policy", "permitted"),
    [
        (ANY, False),
        (NAMED, True),
        (NAMED + 'forbid (principal, action == Action::"diagnostics", resource);', False),
        (
            NAMED + 'forbid (principal, action, resource) unless {action == Action::"failure"};',
            True,
        ),
    ],
)
def test_policy_from_before_the_action_does_not_open_it(policy, permitted):
    enclave = EnclaveFacts("agent-1", "", "", 0, 0, False, True)
    facts = "ds-1", 1, "id-1", datetime.now(UTC), 1, 0, enclave, None
    request = Request("id-1", Action.FAILURE, *facts, own_policy=True)
    assert load(policy).decide(request).permitted == permitted


def test_log_says_once_who_was_told_and_not_what(site, do, caller, author, granted, failed):
    error = failed(granted())
    assert error.details["failure"] == PARSE
    for who in (caller, author, author):
        assert "ValueError rules.py:3" in do("runs", "list", "--as", who).out
    reads = [entry for entry in site.log(error.run_id) if entry["kind"] == "run.read"]
    assert [[*entry["names"].values(), entry["part"]] for entry in reads] == [
        [caller, "failure"],
        [author, "failure"],
    ]
    assert "ValueError" not in json.dumps(site.log()) + site.output
    assert "rules.py" not in repr(site.transact(run_records.get, error.run_id))
    do("trust", "export", "trust")
    for receipt in (error.run_id, *(entry["receipt"] for entry in reads)):
        do("runs", "receipt", receipt, receipt)
        do("verify", receipt, "--trust", "trust")


def test_author_sees_how_runs_ended_and_no_more(site, do, agent, caller, author, granted, failed):
    data = granted(max_runs=2)
    runs = [site.run("1", data, agent, caller), failed(data), failed(data, reason="POLICY_REFUSED")]
    listed = do("runs", "list", "--as", author, "--limit", 3, "--json")["runs"]
    assert [(run["run_id"], run["state"], run["failure"]) for run in reversed(listed)] == [
        (runs[0].run_id, "succeeded", None),
        (runs[1].run_id, "failed", PARSE),
        (runs[2].run_id, "refused", None),
    ]
    said = json.dumps(listed) + do("runs", "logs", runs[1].run_id, "--as", author, code=3).text
    assert data not in said
    assert caller not in said
    assert all(run["end_time"].endswith(":00Z") for run in listed)
    for part in ("result", "transcript", "disclosure"):
        with fails("NOT_FOUND"):
            site.read(runs[0].run_id, part, author)
    stranger = site.identity("author").name
    assert do("runs", "list", "--as", stranger, "--json") == {"runs": []}
    do("runs", "show", runs[1].run_id, "--as", stranger, code=2)


def test_owner_follows_the_hint_to_a_traceback_and_gains_nothing_else(
    site, do, agent, caller, author, granted, failed
):
    data = granted()
    error, succeeded = failed(data), site.run("row", data, agent, caller)
    assert "--tracebacks" in do("runs", "logs", error.run_id, code=3).text
    hinted = error.hint.partition(": strongroom ")[2].split()
    do(*hinted)
    assert "JSONDecodeError" in do("runs", "logs", error.run_id).out
    do("runs", "logs", error.run_id, "--as", caller, code=3)
    with fails("POLICY_REFUSED"):
        site.run("1", data, agent)
    site.grant(data, agent)  # with `result`, which must not reach another caller's run
    with fails("POLICY_REFUSED", "another caller's run"):
        site.read(succeeded.run_id, "result")
    do(*hinted, "--to", author)
    assert "JSONDecodeError" in do("runs", "logs", error.run_id, "--as", author).out
    assert "no other terms" in do(*hinted, "--max-runs", 1, code=2).text


def test_session_tells_its_caller_and_does_not_keep_it(site, command, agent, caller, granted):
    with (
        Client(caller, home=site.home) as client,
        client.session(pinned(agent), inputs={"data": granted()}) as session,
    ):
        with fails("AGENT_FAILED", "ValueError at rules.py, line 3"):
            session.call({"code": "parse(row)"})
        with fails("MEMORY_LIMIT", "MemoryError at agent.py"):
            session.call({"code": "bytearray(64 << 40)"})
    stored = repr(
        command("sessions", "list", "--all", "--json", site=site)
    )  # which admins and auditors can see
    assert "memory limit" in stored
    assert "MemoryError" not in stored


def test_library_missing_at_import_is_named(site, do, author, caller):
    source = """
        import ctypes
        try:
            ctypes.CDLL("libabsent.so.1")
        except OSError:
            raise ImportError("Some long advice. " * 40)
    """
    agent, data = site.agent(source, profile=author), site.dataset()
    site.grant(data, agent, caller=caller)
    with fails("AGENT_IMPORT_FAILED", "library is missing: libabsent.so.1.*line 6") as caught:
        site.run("", data, agent, caller)
    assert "long advice" in do("runs", "logs", caught.value.run_id, "--as", author).out

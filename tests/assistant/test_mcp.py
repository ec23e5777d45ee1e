"""`strongroom mcp`, as the official client sees it."""

import asyncio
import base64
import json
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace

import jsonschema_rs
import pytest
from anyio.from_thread import start_blocking_portal
from mcp import Client, MCPError, StdioServerParameters, types

from strongroom_proto.v1 import agent_pb2, policy_pb2, run_pb2
from tests.shared import CHECKOUT
from tests.site import COMMAND, eventually, pinned, unique

ROW = "acme-7741"
SAYS = "def main(ctx): return {!r}".format


@contextmanager
def assistant_of(site, *options, **settings):
    arguments = [*COMMAND[1:], "mcp", *options]
    command = StdioServerParameters(command=COMMAND[0], args=arguments, env=site.env)
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(Client(command, **settings)) as client,
    ):

        def begin(tool, progress=None, **arguments):
            call = partial(client.call_tool, progress_callback=progress)
            return portal.start_task_soon(call, tool, arguments)

        def call(tool, **arguments):
            answer = begin(tool, **arguments).result()
            assert json.loads(answer.content[0].text) == answer.structured_content
            assert answer.is_error == ("error" in answer.structured_content)
            return answer.structured_content

        def tools():
            return {it.name: it for it in portal.call(client.list_tools).tools}

        yield SimpleNamespace(portal=portal, client=client, begin=begin, call=call, tools=tools)


@pytest.fixture(scope="module")
def assistant(site):
    site.identity("caller", name="assistant")
    with assistant_of(site, "--as", "assistant") as it:
        yield it


@pytest.fixture(scope="module")
def script(site, assistant):
    """The arguments with which the assistant runs some code, and may even read its prints."""
    dataset = site.granted(ROW.encode(), caller="assistant", diagnostics=True)
    return lambda code: {
        "tool": site.scripted().name,
        "inputs": {"data": dataset},
        "task": {"code": code},
    }


def datasets_of(tool, name="data"):
    return tool.input_schema["properties"]["inputs"]["properties"][name]["enum"]


def revoke(site, dataset):
    with site.connect() as broker:
        request = policy_pb2.RevokeGrantsRequest(dataset=dataset, caller="assistant")
        broker.policies.RevokeGrants(request)


def running(site):
    with site.connect() as broker:
        request = run_pb2.ListRunsRequest(state=run_pb2.RUN_STATE_RUNNING)
        return eventually(lambda: broker.runs.ListRuns(request).runs)[0].id


def test_assistant_asks_of_a_ledger_and_the_run_has_a_receipt(site, assistant, command):
    do = partial(command, site=site)
    aml = do("agent", "add", CHECKOUT / "examples/aml", "--json")["mrenclave"]
    ledger = site.dataset(b"sourceNodeId,targetNodeId,value\n1,9,5\n2,9,6\n3,8,7\n")
    site.grant(site.dataset(), "aml")  # to someone else
    assert "aml" not in assistant.tools()
    site.grant(ledger, "aml", caller="assistant")

    tool = assistant.tools()["aml"]
    assert tool.description.startswith("Finds two laundering patterns")
    assert f"aml@{aml[:16]}" in tool.description
    assert "SIMULATED" in tool.description
    assert datasets_of(tool, "ledger") == [ledger]
    assert tool.input_schema["required"] == ["inputs"]

    answer = assistant.call("aml", inputs={"ledger": ledger}, task={"senders": 2})
    assert answer["result"]["fan_ins"] == [{"account": "9", "senders": 2, "total": "11"}]
    assert (answer["mrenclave"], answer["inputs"]) == (aml, {"ledger": f"{ledger}@1"})
    assert answer["simulated"]
    assert "SIMULATED" in answer["warning"]
    do("runs", "receipt", answer["run_id"], "receipt.json", "--as", "assistant")
    do("trust", "export", "trust.json")
    do("verify", "receipt.json", "--trust", "trust.json")

    revoke(site, ledger)
    assert "aml" not in assistant.tools()
    refused = assistant.call("aml", inputs={"ledger": ledger})
    assert refused["error"]["code"] == "POLICY_REFUSED"
    assert f"strongroom grant {ledger} --agent aml@{aml} --to assistant" in refused["error"]["hint"]
    assert refused["simulated"]
    assert site.record(refused["run_id"]).state == run_pb2.RUN_STATE_REFUSED


def test_interface_is_measured_and_anyone_can_read_it(site, command):
    declared = {
        "description": "Counts rows.",
        "inputs": {"ledger": "A CSV file."},
        "task": {"type": "object", "required": ["over"]},
    }
    first = site.agent(name="counter", interface=declared)
    second = site.agent(name="counter", interface=declared | {"description": "Counts rows!"})
    assert first.mrenclave != second.mrenclave
    site.identity("caller", name="reader")
    asked = "agent", "show", pinned(first), "--as", "reader", "--json"
    shown = command(*asked, site=site)["interface"]
    assert json.loads(shown.pop("task_schema")) == declared["task"]
    assert shown == {"description": "Counts rows.", "inputs": {"ledger": "A CSV file."}}
    assert not site.agent().HasField("interface")


def test_newest_permitted_version_is_described_and_run(site, assistant):
    name, both, older = unique("agent"), site.dataset(name="both"), site.dataset(name="older")
    declared = {"description": "Reviewed.", "inputs": {"data": ""}}
    first, second = (site.agent(SAYS(it), name=name, interface=declared) for it in (1, 2))
    third = site.agent(SAYS(3), name=name, interface=declared | {"description": "Unreviewed."})
    for dataset, version in (both, first), (older, first), (both, second):
        site.grant(dataset, version, caller="assistant")

    def offered():
        tool = assistant.tools()[name]
        results = {it: assistant.call(name, inputs={"data": it}) for it in datasets_of(tool)}
        return tool.description.split()[0], {key: it["result"] for key, it in results.items()}

    def suspend(agent):
        with site.connect() as broker:
            broker.agents.SuspendAgent(agent_pb2.SuspendAgentRequest(agent=pinned(agent)))

    assert offered() == ("Reviewed.", {both: 2, older: 1})
    site.grant(both, third, caller="assistant")
    assert offered() == ("Unreviewed.", {both: 3})
    suspend(third)
    assert offered() == ("Reviewed.", {both: 2, older: 1})
    suspend(name)
    assert name not in assistant.tools()


def test_dotted_name_and_a_schema_with_references_on_a_task_alone(site, assistant):
    task = {
        "$id": "urn:example:task",
        "$defs": {"small": {"type": "integer", "maximum": 9}},
        "properties": {"n": {"$ref": "#/$defs/small"}},
        "required": ["n"],
    }
    dotted = site.agent("def main(ctx): return ctx.task", name="risk.v1", interface={"task": task})
    for it in dotted, site.agent(SAYS("the other"), name="risk_v1"):
        site.grant("", it, caller="assistant")
    tool = assistant.tools()["risk_DOT_v1"]
    assert (tool.title, list(tool.input_schema["properties"])) == ("risk.v1", ["task"])
    fits = jsonschema_rs.validator_for(tool.input_schema, offline=True).is_valid
    assert [fits(it) for it in ({"task": {"n": 9}}, {"task": {"n": 10}}, {})] == [1, 0, 0]
    assert assistant.call("risk_DOT_v1", task={"n": 9})["result"] == {"n": 9}
    assert assistant.call("risk_v1")["result"] == "the other"


def test_wrong_arguments_start_no_run(site, assistant):
    task = {"properties": {"over": {"type": "number", "maximum": 9}}}
    agent = site.agent(SAYS(1), interface={"inputs": {"data": ""}, "task": task})
    site.grant(dataset := site.dataset(), agent, caller="assistant")
    inputs, before = {"data": dataset}, len(site.log())
    for tool, arguments, said in [
        (agent.name, {"inputs": inputs, "task": {"over": "5"}}, "In task.over: "),
        (agent.name, {"inputs": inputs, "task": {"over": 10**40}}, "In task.over: "),
        (agent.name, {"inputs": inputs, "task": "x" * (1 << 20)}, "over the limit"),
        (agent.name, {"inputs": inputs, "over": 5}, "'over' was unexpected"),
        (agent.name, {"inputs": {"data": 1}}, "In arguments.inputs.data: "),
        (agent.name, {"inputs": {"ledger": dataset}}, "exactly these inputs: data"),
        (agent.name, {}, "exactly these inputs: data"),
        (agent.name, {"inputs": {"data": "absent"}}, "no dataset"),
        (pinned(agent), {"inputs": inputs}, "not a valid agent name"),
        ("absent", {}, "no agent"),
    ]:
        assert said in assistant.call(tool, **arguments)["error"]["message"]
    assert "run.created" not in [it["kind"] for it in site.log()[before:]]


def test_prints_and_tracebacks_stay_away_even_where_policy_permits_them(site, assistant, script):
    read = "row = ctx.open('data').read(); print(row); "
    for ending, code in (
        ("raise ValueError(row)", "AGENT_FAILED"),
        ("return {row}", "RESULT_INVALID"),
    ):
        failed = assistant.call(**script(read + ending))
        assert failed["error"]["code"] == code
        assert ROW not in json.dumps(failed)
        assert ROW.encode() in site.read(failed["run_id"], "diagnostics", "assistant")


def test_bytes_and_awkward_json_arrive_whole(assistant, script):
    deep = "[" * 300 + "]" * 300
    for code, form, result in [
        ("return None", "json", None),
        ("return 'Zoë'.encode()", "text", "Zoë"),
        ("return '\\ud800'", "text", '"\\ud800"'),
        (f"import json; return json.loads('{deep}')", "text", deep),
    ]:
        answer = assistant.call(**script(code))
        assert (answer["result_format"], answer["result"]) == (form, result)
    answer = assistant.begin(**script("return bytes([255, 0])")).result()
    assert base64.b64decode(answer.content[1].resource.blob) == b"\xff\0"


def test_large_result_is_left_for_a_person(site, assistant, script):
    assert len(assistant.call(**script("return b'x' * 32768"))["result"]) == 32768
    answer = assistant.call(**script("return b'x' * 32769"))
    assert answer["error"]["code"] == "TOO_LARGE"
    assert f"runs result {answer['run_id']} --out" in answer["error"]["hint"]
    assert len(site.read(answer["run_id"], "result", "assistant")) == 32769


def test_long_call_reports_progress_and_cancelling_it_stops_the_run(site, assistant, script):
    heard = []

    async def progress(seconds, *_):
        heard.append(seconds)

    call = assistant.begin(**script("import time; time.sleep(100)"), progress=progress)
    run_id = running(site)
    assert assistant.call(**script("return 1"))["result"] == 1
    eventually(lambda: heard)
    call.cancel()
    assert site.ended(run_id).state == run_pb2.RUN_STATE_CANCELLED


def test_pieces_are_progress_for_a_client_that_asks_for_it(site, assistant, script):
    heard = []

    async def progress(count, _, message):
        heard.append((count, message))

    code = "ctx.emit('Reading \\ud800'); ctx.emit({'rows': 2}); ctx.emit(b'ab'); return 1"
    answer = assistant.begin(**script(code), progress=progress).result()
    assert answer.structured_content["result"] == 1
    eventually(lambda: heard and heard[-1][1] == "(2 bytes)")
    counts, messages = zip(*heard, strict=True)
    assert [*counts] == sorted({*counts})
    pieces = [message for message in messages if not message.startswith("Running")]
    assert pieces == ["Reading \\ud800", '{"rows": 2}', "(2 bytes)"]
    assert assistant.call(**script("ctx.emit('4111111111111111'); return 2"))["result"] == 2


def test_run_that_needs_approval_is_offered_and_waits(site, assistant, command):
    dataset = site.granted(caller="assistant", need_approval=["run"])
    tool = assistant.tools()[site.scripted().name]
    assert dataset in tool.input_schema["properties"]["inputs"]["additionalProperties"]["enum"]
    call = assistant.begin(tool.name, inputs={"data": dataset}, task={"code": "return 1"})
    (asked,) = eventually(lambda: command("approvals", "list", "--json", site=site)["approvals"])
    assert not call.done()
    command("approvals", "approve", asked["id"], site=site)
    assert call.result().structured_content["result"] == 1


def test_subscriber_is_told_of_a_grant(site, assistant):
    assistant.tools()
    listening = assistant.client.listen(tools_list_changed=True)
    with assistant.portal.wrap_async_context_manager(listening) as changes:
        site.granted(caller="assistant")
        assistant.portal.call(asyncio.wait_for, anext(aiter(changes)), 60)


@pytest.mark.slow
def test_older_client_is_told_when_a_broker_that_was_down_has_tools(own_site):
    told, site = [], own_site

    async def hear(message):
        told.append(message)

    ppid = "ab" * 16
    with assistant_of(site, "--machine", ppid, mode="legacy", message_handler=hear) as assistant:
        with pytest.raises(MCPError, match="strongroom serve"):
            assistant.tools()
        assert assistant.call("any")["error"]["code"] == "BROKER_UNREACHABLE"
        site.configure(quotas={"calls_per_second": 2})
        site.start("--no-worker").granted(machines=[ppid])
        assert isinstance(eventually(lambda: told, 60)[0], types.ToolListChangedNotification)
        for _ in range(5):  # more calls than the broker takes at once
            assert list(assistant.tools()) == [site.scripted().name]


@pytest.mark.parametrize("ending", ["end of input", "interrupt"])
def test_stdout_is_all_protocol_and_leaving_stops_the_run(site, script, ending):
    client = {"name": "test", "version": "1"}
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
    arguments = script("import time; time.sleep(100)")
    call = {"name": arguments.pop("tool"), "arguments": arguments}
    argv, pipes = [*COMMAND, "mcp", "--as", "assistant"], subprocess.PIPE
    with ExitStack() as stack:
        server = stack.enter_context(
            subprocess.Popen(argv, env=site.env, stdin=pipes, stdout=pipes, stderr=pipes, text=True)
        )
        stack.callback(server.kill)

        def send(**message):
            print(json.dumps({"jsonrpc": "2.0"} | message), file=server.stdin, flush=True)

        send(id=1, method="initialize", params=hello)
        assert json.loads(server.stdout.readline())["id"] == 1
        send(method="notifications/initialized")
        send(id=2, method="tools/call", params=call)
        run_id = running(site)
        if ending == "interrupt":
            server.send_signal(signal.SIGINT)
            server.wait(20)
        out, err = server.communicate(timeout=20)
    assert server.returncode == (-signal.SIGINT if ending == "interrupt" else 0)
    assert all(json.loads(it)["jsonrpc"] for it in out.splitlines())
    assert not err
    assert site.ended(run_id).state == run_pb2.RUN_STATE_CANCELLED


def test_what_stops_it_starting_is_said_on_stderr(site, command, monkeypatch):
    site.identity("owner", name="owner")
    done = site.cli("mcp", "--as", "owner", code=3)
    assert (done.stdout, "lacks the caller role" in done.text) == (b"", True)
    assert "at most 1MiB" in command("mcp", "--max-result", "2MiB", code=2).text
    monkeypatch.setitem(sys.modules, "mcp", None)
    monkeypatch.delitem(sys.modules, "strongroom_cli.assistant.server", raising=False)
    assert "strongroom[mcp]" in command("mcp", code=1).text

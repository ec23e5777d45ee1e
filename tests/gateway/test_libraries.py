"""HTTP libraries and model SDKs, from their real wheels and unmodified, through the gateway."""

import base64
import json
import os
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest

from strongroom import Client
from strongroom_proto.v1.approval_pb2 import ListApprovalsRequest
from tests import index
from tests.gateway import frameworks
from tests.mcp_servers import FORBIDS
from tests.meddler import Meddler
from tests.outside import serving
from tests.shared import downloaded_wheels, program
from tests.site import eventually, project, unique

pytestmark = [pytest.mark.each_backend, pytest.mark.slow]

LIBRARIES = """
    anthropic httpx httpx2 langchain-mcp-adapters langchain-openai langgraph openai openai-agents
    pydantic-ai-slim[mcp,openai] requests smolagents[mcp,openai]
"""
KEY = "key-5d1e07b3a9c4"

# A script may await. `done` and `each` let one script drive a sync client or an async one.
AGENT = """
import inspect, textwrap

async def done(it):
    return await it if inspect.isawaitable(it) else it

async def each(items):
    if hasattr(items, "__aiter__"):
        async for it in items:
            yield it
    else:
        for it in items:
            yield it

async def main(ctx):
    scope = {"done": done, "each": each}
    exec("async def script(ctx):\\n" + textwrap.indent(ctx.task["code"], " "), scope)
    return await scope["script"](ctx)
"""
HTTPX = """
import {0} as http
client = http.{1}()
stream = lambda url: client.send(client.build_request("GET", url), stream=True)
lines, close = http.Response.{2}iter_lines, http.Response.{2}close
raw, Cut = "content", http.RemoteProtocolError
"""
CLIENTS = {
    "httpx": HTTPX.format("httpx", "Client", ""),
    "async httpx": HTTPX.format("httpx", "AsyncClient", "a"),
    "httpx2": HTTPX.format("httpx2", "Client", ""),
    "async httpx2": HTTPX.format("httpx2", "AsyncClient", "a"),
    "requests": """
import requests as http
client = http.Session()
stream = lambda url: client.get(url, stream=True)
lines, close = lambda reply: reply.iter_lines(decode_unicode=True), http.Response.close
raw, Cut = "data", http.exceptions.ChunkedEncodingError
""",
}
each_client = pytest.mark.parametrize("client", CLIENTS)


def events(handler, first, rest):
    """The rest come only once the agent has called /go, so the first cannot have been buffered."""
    first, rest = (
        "".join(f"event: {it.get('type', 'message')}\ndata: {json.dumps(it)}\n\n" for it in part)
        for part in (first, rest)
    )
    handler.stream([first.encode(), handler.server.go_on, rest.encode()])


def completions(handler):
    """OpenAI's API. Given a tool, it calls it, and then repeats what the tool said."""
    asked = json.loads(handler.seen["body"])
    if asked.get("stream"):
        one, two = ({"choices": [{"index": 0, "delta": {"content": it}}]} for it in ("one", "two"))
        return events(handler, [one], [two])
    last = asked["messages"][-1]
    said = {"role": "assistant", "content": f"heard {last['content']}"}
    if asked.get("tools") and last["role"] != "tool":
        function = {"name": asked["tools"][0]["function"]["name"], "arguments": '{"name": "data"}'}
        said |= {
            "content": None,
            "tool_calls": [{"id": "1", "type": "function", "function": function}],
        }
    choice = {"index": 0, "message": said, "finish_reason": "stop"}
    return handler.reply(json.dumps({"id": "1", "model": "m", "choices": [choice]}).encode())


def messages(handler):
    """Anthropic's API."""
    asked = json.loads(handler.seen["body"])
    said = {"id": "1", "type": "message", "role": "assistant", "content": [], "usage": {}}
    if not asked.get("stream"):
        block = {"type": "text", "text": f"heard {asked['messages'][-1]['content']}"}
        return handler.reply(json.dumps(said | {"content": [block]}).encode())
    one, two = (
        {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": it}}
        for it in ("one", "two")
    )
    start = {"type": "message_start", "message": said}
    return events(handler, [start, one], [two, {"type": "message_stop"}])


def endless(handler):
    def pieces():
        while not handler.server.go_on.wait(0.02):
            yield b"more\n"

    try:
        handler.stream(pieces())
    except OSError:
        handler.server.hung_up.set()


def together(handler):
    handler.server.crowd.wait(60)
    handler.reply(handler.query["n"].encode())


def add_agent(site, libraries, files=None):
    """From now on this is the site's script agent."""
    folder = project(
        site.folder / unique("agent"), AGENT, None, files, libraries, env=frameworks.ENV
    )
    with index.serving(downloaded_wheels()) as wheels:
        site.env["UV_DEFAULT_INDEX"] = wheels.url
        site.script_agent = site.json("agent", "add", folder)["name"]


@pytest.fixture(scope="module")
def session_of(site):
    """Each library has an enclave and a dataset of its own, and is imported once.

    The frameworks share that of `openai`, since one caller's sessions get only so much memory.
    """
    add_agent(site, LIBRARIES.split(), frameworks.encodings(downloaded_wheels()))

    @cache
    def opened(library):
        return client.session(site.script_agent, inputs={"data": site.granted()})

    with Client(home=site.home) as client:
        yield opened


@pytest.fixture
def server(tmp_path):
    routes = {it.__name__: it for it in (completions, messages, endless, together)}
    with serving(tmp_path, **routes) as it:
        it.hung_up = threading.Event()
        yield it


@pytest.fixture
def run(session_of, cage, server):
    """Runs code with `url`, which is permitted and has the gateway's credential."""

    def run(code, client, terms=()):
        session = session_of(client.lower().removeprefix("async").strip())
        cage.data = session.inputs["data"].partition("@")[0]
        secret = f"{{secret:{cage.secret(KEY.encode())}}}"
        headers = "--header", f"Authorization: Bearer {secret}", "--header", f"X-Api-Key: {secret}"
        cage.allow(url := f"{server.url}/v1", "--ca", server.ca, *headers, terms=terms)
        source = f"url = {url!r}\n{CLIENTS.get(client, '')}\n{textwrap.dedent(code)}"
        result = session.call({"code": source}).result
        assert {it.headers["authorization"] for it in server.seen} == {f"Bearer {KEY}"}
        assert {it.headers["x-api-key"] for it in server.seen} == {KEY}
        return result

    return run


@each_client
def test_one_connection_carries_calls_uploads_and_refusals(run, server, client):
    code = """
        import gc
        from strongroom_enclave.sockets import Connection
        gc.collect()  # or an earlier test's connection may be counted as it closes
        used, take = [], Connection._take
        Connection._take = lambda it, *piece: (used.append(it), take(it, *piece))
        pieces = [b"a\\r\\n0\\r\\n\\r\\n", b"b" * 1_000_000]
        body = each(pieces) if hasattr(client, "aclose") else iter(pieces)
        replies = [
            await done(client.post(url + "/ok?a=1", json={"b": 2})),
            await done(client.post(url + "/ok", files={"file": ("a.csv", b"x,y" * 100_000)})),
            refused := await done(client.get(url + "0")),
            await done(client.post(url + "/ok", **{raw: body})),
            zipped := await done(client.get(url + "/gzip")),
        ]
        Connection._take = take
        return [len({*used}), [it.status_code for it in replies], refused.json(), zipped.json()]
    """
    connections, statuses, refused, zipped = run(code, client)
    assert (connections, statuses) == (1, [200, 200, 403, 200, 200])
    assert "not under any registered destination" in refused["error"]["message"]
    assert zipped["headers"]["x-api-key"] == "*" * len(KEY)
    plain, multipart, chunked, _ = server.seen
    assert (plain.path, json.loads(plain.body)) == ("/v1/ok?a=1", {"b": 2})
    boundary = multipart.headers["content-type"].partition("boundary=")[2]
    assert multipart.body.endswith(f"\r\n\r\n{'x,y' * 100_000}\r\n--{boundary}--\r\n")
    assert chunked.body == "a\r\n0\r\n\r\n" + "b" * 1_000_000


@each_client
def test_stream_is_not_buffered_and_closing_it_hangs_up(run, server, client):
    def wait(handler):
        handler.reply(json.dumps(server.hung_up.wait(60)).encode())

    server.routes["wait"] = wait
    code = """
        found = []
        async for line in each(lines(await done(stream(url + "/stream")))):
            if line == "data: one":
                found.append((await done(client.get(url + "/go"))).text)
            found.append(line)
        reply = await done(stream(url + "/endless"))
        found.append(await anext(each(lines(reply))))
        await done(close(reply))
        return [*found, (await done(client.get(url + "/wait", timeout=90))).json()]
    """
    assert run(code, client) == ["ok", "data: one", "", "data: two", "", "more", True]


@each_client
def test_failures_are_the_librarys_own_and_the_client_goes_on(run, client):
    code = """
        from strongroom_wire.channel import MAX_CALL
        found = []
        for path, timeout, error in (("/hold", 0.2, http.ReadTimeout), ("/cut", 60, Cut)):
            try:
                await done(client.get(url + path, timeout=timeout))
            except error:
                found.append(path)
        large = await done(client.post(url, timeout=20, **{raw: b"a" * 2 * MAX_CALL}))
        return [*found, large.status_code, large.text, (await done(client.get(url + "/ok"))).text]
    """
    *found, why, last = run(code, client)
    assert (found, last) == (["/hold", "/cut", 413], "ok")
    assert "the gateway takes requests of up to" in why


@each_client
def test_calls_are_in_flight_together_and_each_gets_its_own_reply(run, server, client):
    """The server answers none until all have come."""
    server.crowd = threading.Barrier(count := 60 if "async" in client else 16)
    code = f"""
        import asyncio, concurrent.futures
        get = lambda n: client.get(f"{{url}}/together?n={{n}}", timeout=90)
        with concurrent.futures.ThreadPoolExecutor({count}) as pool:
            if hasattr(client, "aclose"):
                return [it.json() for it in await asyncio.gather(*map(get, range({count})))]
            return [it.json() for it in pool.map(get, range({count}))]
    """
    assert run(code, client) == list(range(count))


@each_client
def test_pause_for_approval_outlasts_the_read_timeout(run, site, do, server, client):
    approver, timeout = site.identity("approver").name, 2

    def approve():
        with site.connect(approver) as broker:
            listing = broker.approvals.ListApprovals
            (waiting,) = eventually(lambda: listing(ListApprovalsRequest()).approvals, 60)
        time.sleep(timeout)  # the pause under test: a slow machine only makes it longer
        assert server.seen == []
        do("approvals", "approve", waiting.id, "--as", approver, "--json")

    code = f'return (await done(client.post(url + "/ok", json=1, timeout={timeout}))).text'
    with ThreadPoolExecutor() as pool:
        approved = pool.submit(approve)
        assert run(code, client, ["--require-approval", "call", "--approver", approver]) == "ok"
        approved.result()


SDKS = {
    "OpenAI": """
        import openai as sdk
        model = sdk.{}(base_url=url, api_key="unused")
        api = lambda it: it.chat.completions
        whole = lambda it: it.choices[0].message.content
        piece = lambda it: it.choices[0].delta.content
    """,
    "Anthropic": """
        import anthropic as sdk
        model = sdk.{}(base_url=url.removesuffix("/v1"), api_key="unused")
        api = lambda it: it.messages
        whole = lambda it: it.content[0].text
        piece = lambda it: hasattr(it, "delta") and it.delta.text
    """,
}


@pytest.mark.parametrize("sdk", ["OpenAI", "AsyncOpenAI", "Anthropic", "AsyncAnthropic"])
def test_model_sdk_asks_streams_and_is_told_why_it_is_refused(run, server, sdk):
    code = """
        import urllib.request
        asking = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "hi"}]}
        found = [whole(await done(api(model).create(**asking)))]
        async for event in each(await done(api(model).create(**asking, stream=True, timeout=20))):
            if text := piece(event):
                found.append(text)
                urllib.request.urlopen(url + "/go")
        try:
            await done(api(model.copy(base_url=url + "0")).create(**asking))
        except sdk.PermissionDeniedError as error:
            return [*found, error.message]
    """
    *found, refusal = run(SDKS[sdk.removeprefix("Async")].format(sdk) + code, sdk)
    assert found == ["heard hi", "one", "two"]
    assert "not under any registered destination" in refusal
    assert ("anthropic-version" in server.seen[0].headers) == ("Anthropic" in sdk)


def test_langgraph_agent_calls_a_tool(run, server):
    code = """
        from langchain_openai import ChatOpenAI
        from langgraph.graph import START, MessagesState, StateGraph
        from langgraph.prebuilt import ToolNode, tools_condition

        def size(name: str) -> str:
            "The size of an input."
            return f"{len(ctx.open(name).read())} bytes"

        model = ChatOpenAI(model="m", base_url=url, api_key="unused").bind_tools([size])
        graph = StateGraph(MessagesState)
        graph.add_node("model", (lambda it: it["messages"]) | model | (lambda it: {"messages": it}))
        graph.add_node("tools", ToolNode([size]))
        graph.add_edge(START, "model").add_edge("tools", "model")
        agent = graph.add_conditional_edges("model", tools_condition).compile()
        asked = {"messages": [("user", "How large?")]}
        ends = agent.invoke(asked), await agent.ainvoke(asked)
        return [it["messages"][-1].content for it in ends]
    """
    assert run(code, "openai") == ["heard 4 bytes"] * 2
    assert len(server.seen) == 4


def test_tiktoken_reads_its_encoding_from_the_project(session_of):
    code = """
import agent, os, pathlib, tiktoken
os.environ["TIKTOKEN_CACHE_DIR"] = str(pathlib.Path(agent.__file__).with_name("encodings"))
return tiktoken.get_encoding("cl100k_base").encode("hello world")
"""
    assert session_of("openai").call({"code": code}).result == [15339, 1917]


@pytest.fixture(scope="module")
def with_litellm(site):
    """It cannot share an image with the others, which need an older MCP client."""
    others = site.script_agent
    add_agent(site, ["litellm[mcp]"])
    with Client(home=site.home) as client:
        session = client.session(site.script_agent, inputs={"data": site.granted()})
        agent, site.script_agent = site.script_agent, others
        yield agent, session


@pytest.fixture
def at_the_bank(request, site, cage, server, bank, monkeypatch):
    """Runs code with the model at `url`, and at `mcp_url` a bank that pays up to 100."""

    def run(code, in_litellms_image):
        if in_litellms_image:
            agent, session = request.getfixturevalue("with_litellm")
            monkeypatch.setattr(site, "script_agent", agent)
        else:
            session = request.getfixturevalue("session_of")("openai")
        cage.data = session.inputs["data"].partition("@")[0]
        cage.allow(url := f"{server.url}/v1", "--ca", server.ca, terms=["--pass", "email"])
        cage.allow(bank.url, "--mcp", terms=["--pass", "email"])
        cage.forbid(FORBIDS)
        source = f"url, mcp_url = {url!r}, {bank.url!r}\n{textwrap.dedent(code)}"
        cage.last = session.call({"code": source})
        return cage.last.result

    return run


@pytest.mark.parametrize("framework", frameworks.SCRIPTS)
def test_framework_uses_mcp_tools_and_its_model_reads_the_refusal(
    at_the_bank, site, cage, server, bank, framework
):
    server.routes["completions"] = frameworks.model
    assert at_the_bank(frameworks.SCRIPTS[framework], framework == "litellm") == "All done."
    first, second, third = (json.loads(request.body) for request in server.seen)
    offered = {tool["function"]["name"]: tool["function"] for tool in first["tools"]}
    assert offered.keys() - {"final_answer"} == {"pay", "whoami"}
    assert offered["pay"]["description"] == "Pays someone."
    assert "POLICY_REFUSED: " in str(second["messages"][-1])
    assert "paid" in str(third["messages"][-1])
    assert bank.paid == [("a@bank.example", 50)]
    kinds = [entry["kind"] for entry in site.log(cage.last.run_id)]
    # So it asked the gateway for no telemetry and no download.
    assert (kinds.count("gateway.permitted"), kinds.count("gateway.denied")) == (4, 1)
    cage.verify()


@pytest.mark.parametrize(
    ("major", "mode", "version"),
    [(1, "", "2025-11-25"), (2, "legacy", "2025-11-25"), (2, "auto", "2026-07-28")],
)
def test_official_mcp_client_goes_on_after_each_refusal(at_the_bank, bank, major, mode, version):
    code = textwrap.dedent(frameworks.CLIENTS[major]).replace("MODE", repr(mode))
    *found, (failed, why), paid = at_the_bank(code, major == 2)
    assert found == [version, ["pay", "whoami"], [-32601, -32601, -32602]]
    assert (failed, why.partition(":")[0], paid) == (True, "POLICY_REFUSED", [False, "paid"])
    assert bank.paid == [("a@bank.example", 50)]


def test_no_plaintext_is_in_a_frame_or_is_handed_to_the_kernel(own_site, server):
    """The trace has all that the enclave and its worker write to any socket, pipe or file."""
    site, trace = own_site, own_site.folder / "trace"
    writes = "trace=write,writev,pwrite64,pwritev,pwritev2,sendto,sendmsg,sendmmsg"
    strace = program("strace"), "-Dfq", "--seccomp-bpf", "-s9999999", "-e", writes, "-o", trace
    places = "path", "header", "body", "reply", "control"
    canary = {place: f"CANARY-{place}-{os.urandom(8).hex()}" for place in places}
    server.routes["ask"] = lambda handler: handler.reply(canary["reply"].encode() * 500)
    code = f"""
        import httpx, socket
        canary = {canary}
        url, body = f"{server.url}/{{canary['path']}}/ask", canary["body"] * 500
        pair = socket.socketpair()
        pair[0].send(canary["control"].encode())
        return [
            (await done(it.post(url, content=body, headers={{"Accept": canary["header"]}}))).text
            for it in (httpx.Client(), httpx.AsyncClient())
        ]
    """
    site.configure(remote_simulated_workers=site.backend != "sgx")
    add_agent(site.start("--no-worker"), ["httpx"])
    site.cli("destination", "add", "api", server.url, "--ca", server.ca)
    data, replies = site.granted(destinations=["api"]), [canary["reply"] * 500] * 2
    with Meddler(site).working() as meddler:
        assert site.run(code, data).result == replies
    site.stop()
    assert site.start(prefix=strace).run(code, data).result == replies
    site.stop()
    assert [it.body for it in server.seen] == [canary["body"] * 500] * 4

    seen = [b"".join(it.body for it in frames) for frames in (meddler.sent, meddler.received)]
    seen.append(trace.read_bytes())
    # A real socket's bytes do show, except under SGX, where Gramine encrypts a pair's.
    assert (canary.pop("control").encode() in seen[-1]) == (site.backend != "sgx")
    for text in canary.values():
        forms = text.encode(), text.encode().hex().encode(), base64.b64encode(text.encode())[:-4]
        assert not any(form in place for form in forms for place in seen), text

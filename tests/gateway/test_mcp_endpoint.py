"""The gateway's answers to an MCP client, against the SDK's schema of each version."""

import json

import pytest
from mcp_types import methods
from mcp_types.version import KNOWN_PROTOCOL_VERSIONS

from strongroom_host.gateway import mcp_endpoint
from strongroom_host.gateway.destination import Destination
from strongroom_host.gateway.mcp_endpoint import HANDSHAKE_VERSIONS, STATELESS_VERSIONS
from strongroom_proto.errors import Code, StrongroomError
from strongroom_proto.v1 import destination_pb2 as pb

TOOLS = [{"name": name, "input_schema": '{"type": "object"}'} for name in ("pay", "close")]
BANK, OTHER = (Destination(pb.Destination(id=name, name=name, tools=TOOLS)) for name in "ab")
OWNERS = {name: server for server in (BANK, OTHER) for name in server.tools}
(NEWEST,) = STATELESS_VERSIONS


def message(method, version="", request_id=1, session="", to=BANK, **params):
    if version not in ("", *HANDSHAKE_VERSIONS):
        params["_meta"] = {"io.modelcontextprotocol/protocolVersion": version}
    sent = {"jsonrpc": "2.0", "method": method, "params": params}
    sent |= {} if request_id is None else {"id": request_id}
    return mcp_endpoint.read(to, "POST", session, json.dumps(sent).encode())


def parsed(reply):
    head, _, body = reply.partition(b"\r\n\r\n")
    return int(head.split()[1]), json.loads(body)


def refusal_of(asked):
    with pytest.raises(StrongroomError) as refused:
        asked.tool_call(OWNERS.get)
    status, said = parsed(asked.of_an_error(refused.value))
    return status, said["id"], said["error"]["code"]


@pytest.mark.parametrize("version", KNOWN_PROTOCOL_VERSIONS)
def test_each_answer_fits_the_schema_of_its_version(version):
    def checked(method, reply):
        status, said = parsed(reply)
        assert (status, said["id"]) == (200, 1)
        methods.validate_server_result(method, version, said["result"])
        return said["result"]

    def answer(method, **params):
        asked = message(method, version, **params)
        assert asked.tool_call(OWNERS.get) is None
        return checked(method, asked.answer({"a__pay", "b__close"}, OWNERS.get))

    if version == NEWEST:
        assert version in answer("server/discover")["supportedVersions"]
    else:
        assert answer("initialize", protocolVersion=version)["protocolVersion"] == version
        assert answer("ping") == {}
    assert [tool["name"] for tool in answer("tools/list")["tools"]] == ["pay"]

    call = message("tools/call", version, name="pay")
    listing = checked("tools/call", call.of_a_result(b'{"content": [], "structuredContent": [1]}'))
    if version == NEWEST:
        assert listing["structuredContent"] == [1]
    else:
        assert listing == {"content": [{"type": "text", "text": "[1]"}]}
    for code in (Code.POLICY_REFUSED, Code.APPROVAL_REFUSED, Code.BUSY):
        assert checked("tools/call", call.of_an_error(StrongroomError(code, "No.")))["isError"]


def test_tool_whose_name_another_server_has_taken_is_neither_listed_nor_called():
    def server(name, tool):
        tools = [{"name": tool, "input_schema": "{}"}]
        return Destination(pb.Destination(id=name, name=name, tools=tools))

    def listed(to):
        reply = message("tools/list", to=to).answer({"a__b__c"}, {"a__b__c": permitted}.get)
        return [tool["name"] for tool in parsed(reply)[1]["result"]["tools"]]

    other, permitted = server("a", "b__c"), server("a__b", "c")
    assert other.tools.keys() == permitted.tools.keys()
    assert (listed(other), listed(permitted)) == ([], ["c"])
    owners = {"a__b__c": permitted}.get
    assert message("tools/call", to=permitted, name="c").tool_call(owners)[0].name == "c"
    with pytest.raises(StrongroomError, match="no tool"):
        message("tools/call", to=other, name="b__c").tool_call(owners)


def test_unknown_version_is_told_the_known_ones():
    _, said = parsed(message("initialize", protocolVersion="2099-01-01").answer((), OWNERS.get))
    assert said["result"]["protocolVersion"] == HANDSHAKE_VERSIONS[0]
    call = message("tools/call", "2099-01-01", name="pay")
    assert call.tool_call(OWNERS.get) is None
    status, said = parsed(call.answer((), OWNERS.get))
    assert (status, said["error"]["code"]) == (400, -32022)
    assert NEWEST in said["error"]["data"]["supported"]


@pytest.mark.parametrize(
    ("params", "arguments"),
    [({}, b"{}"), ({"arguments": None}, b"{}"), ({"arguments": {"a": 1.0}}, b'{"a": 1.0}')],
)
def test_arguments_go_on_as_they_were_written(params, arguments):
    tool, found = message("tools/call", request_id=0, name="pay", **params).tool_call(OWNERS.get)
    assert (tool.name, found) == ("pay", arguments)


def test_notification_calls_no_tool():
    assert message("tools/call", request_id=None, name="pay").tool_call(OWNERS.get) is None


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b"", (400, None, -32700)),
        (b'{"jsonrpc": "2.0", "id": 1, "method": "\xff"}', (400, None, -32700)),
        (b'{"jsonrpc": "2.0", "id": 1, "params": ' + b"[" * 100_000, (400, None, -32700)),
        (b'[{"jsonrpc": "2.0", "id": 1, "method": "ping"}]', (400, None, -32600)),
        (b'{"jsonrpc": "2.0", "id": 1, "result": {}}', (400, None, -32600)),
        (b'{"jsonrpc": "2.0", "id": null, "method": "ping"}', (400, None, -32600)),
        (b'{"jsonrpc": "2.0", "id": 1, "method": "ping", "params": [1]}', (200, 1, -32602)),
    ],
    ids=["empty", "not UTF-8", "deep", "batch", "response", "null id", "list of parameters"],
)
def test_malformed_message_gets_a_json_rpc_error(body, expected):
    assert refusal_of(mcp_endpoint.read(BANK, "POST", "", body)) == expected


def test_only_a_stateless_client_is_refused_by_status_too():
    assert refusal_of(message("resources/list")) == (200, 1, -32601)
    assert refusal_of(message("resources/list", NEWEST)) == (404, 1, -32601)


def test_result_that_the_scrubber_broke_is_a_failure():
    with pytest.raises(StrongroomError, match="no longer JSON"):
        message("tools/call", name="pay").of_a_result(b'{"structuredContent": {"pin": ****}}')


def test_cancellation_fits_one_call_of_one_session_at_one_server():
    cancel = message("notifications/cancelled", request_id=None, session="s", requestId=1)
    assert cancel.cancels(message("tools/call", session="s"))
    for other in ({"session": "t"}, {"request_id": "1"}, {"to": OTHER}):
        assert not cancel.cancels(message("tools/call", **{"session": "s"} | other))
    first, second = (
        message("initialize").answer((), OWNERS.get).partition(b"\r\n\r\n")[0] for _ in range(2)
    )
    assert b"mcp-session-id: " in first
    assert first != second

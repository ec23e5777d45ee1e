"""A tool's answer reaches the agent however it travels, and only the server can say it failed."""

import json

from tests.mcp_servers import by_hand

TOOLS = {None: ("pay", None)}
ASK = """
def ask(**arguments):
    (tool,) = ctx.tools.values()
    try:
        result = tool(**arguments)
    except ConnectionError as error:
        return ["lost", str(error)]
    return ["error" if result["isError"] else "result", result["content"][0]["text"]]
"""


def answer_to(handler, **said):
    asked = json.loads(handler.seen["body"])
    return json.dumps({"jsonrpc": "2.0", "id": asked["id"], **said}).encode()


def event_with(handler, text):
    return b"data: %b\n\n" % answer_to(
        handler, result={"content": [{"type": "text", "text": text}]}
    )


def test_result_in_an_event_may_be_as_large_as_any_other(cage):
    def answer(handler):
        mebibytes = json.loads(handler.seen["body"])["params"]["arguments"]["size"]
        handler.stream([event_with(handler, "a" * (mebibytes << 20))])

    with by_hand(TOOLS, answer) as server:
        cage.allow(f"{server.url}/mcp", "--mcp")
        code = f"{ASK}return [[kind, len(text) >> 20] for kind, text in (ask(size=7), ask(size=8))]"
        assert cage.run(code) == [["result", 7], ["lost", 0]]


def test_answer_is_collected_from_a_server_that_ends_its_stream_early(cage):
    def answer(handler):
        kept["7"] = event_with(handler, "paid")
        handler.stream([b"id: 7\nretry: 0\ndata:\n\n"])

    def serve(handler):
        if event := kept.get(handler.headers["Last-Event-ID"]):
            return handler.stream([event])
        return usual(handler)

    with by_hand(TOOLS, answer) as server:
        kept, usual, server.routes["mcp"] = {}, server.routes["mcp"], serve
        cage.allow(f"{server.url}/mcp", "--mcp")
        assert cage.run(f"{ASK}return ask()") == ["result", "paid"]


def test_reply_of_a_proxy_is_a_lost_answer_and_not_the_tools_own_error(cage):
    page, own = {"Content-Type": "text/html"}, {"code": -32602, "message": "No such payee"}
    answers = [
        lambda handler: handler.reply(b"<h1>Gateway Time-out</h1>", 504, page),
        lambda handler: handler.reply(b'{"message": "Endpoint request timed out"}', 504),
        lambda handler: handler.reply(b"<h1>Back soon</h1>", 200, page),
        lambda handler: handler.reply(b"", 202),
        lambda handler: handler.reply(answer_to(handler, error=own)),
        lambda handler: handler.reply(answer_to(handler, error=own), 400),
        lambda handler: handler.stream([b"data: %b\n\n" % answer_to(handler, error=own)]),
    ]
    with by_hand(TOOLS, lambda handler: answers.pop(0)(handler)) as server:
        cage.allow(f"{server.url}/mcp", "--mcp")
        said = cage.run(f"{ASK}return [ask() for _ in range({len(answers)})]")
    assert [kind for kind, _ in said[:4]] == ["lost"] * 4
    assert "(HTTP 504)" in said[0][1]
    assert said[4:] == [["error", "No such payee"]] * 3

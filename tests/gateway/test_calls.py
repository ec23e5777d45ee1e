"""What an agent's HTTP does inside the enclave, and what reaches the server."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.outside import script, serving
from tests.site import eventually, fails, free_port

pytestmark = pytest.mark.each_backend

KEY = b"key-/+=-7f3a9c51d2e8"


def test_credential_is_added_outside_and_taken_from_every_echo(cage, site, tmp_path):
    with serving(tmp_path) as server:
        header = f"Authorization: Bearer {{secret:{cage.secret(KEY)}}}"
        cage.allow(f"{server.url}/v1", "--ca", server.ca, "--header", header)
        own = {"Authorization": "mine", "X-Api-Key": "mine", "Cookie": "a", "Host": "other.example"}
        own |= {"X-Smuggled": "a", "Range": "bytes=0-1", "Content-Type": "text/csv"}
        echo, *others = cage.run(f"""
            import os, urllib.request
            url = "{server.url}/v1"
            head = str(urllib.request.urlopen(url).headers)
            return [call(url + "/x?a=1", "hello", {own}), head, call(url + "/gzip"),
                    call(url + "/dribble"), call(url + "/gzip?as=br")[0], dict(os.environ)]
        """)
    stars, seen = f"Bearer {'*' * len(KEY)}", server.seen[1]
    assert (seen.method, seen.path, seen.body) == ("POST", "/v1/x?a=1", "hello")
    assert seen.headers == {
        "host": server.url.removeprefix("https://"),
        "authorization": f"Bearer {KEY.decode()}",
        "content-type": "text/csv",
        "content-length": "5",
        "accept": "*/*",
        "accept-encoding": "identity",
        "user-agent": "strongroom-gateway",
    }
    assert echo[1]["headers"]["authorization"] == others[1][1]["headers"]["authorization"] == stars
    assert stars in others[0]
    assert "session" not in others[0]
    assert others[2:4] == [[200, stars], 502]
    assert KEY.decode() not in json.dumps([others, site.log(), cage.open_transcript()])


def test_refusal_is_a_403_that_says_why(cage, server):
    name = cage.allow(f"{server.url}/v1", "--path", "/models/*", "--path", "/v1/chat")
    cage.add(f"{server.url}/other")
    expected = {
        "/v2": "not under any registered",
        "/v10/chat": "not under any registered",
        "/v1/models/../../v2": "not under any registered",
        "/v1/models/%2e%2e/admin": f"{name} has only the paths",
        "/v1/models/..%2fadmin": "an escaped slash",
        "/v1/models/..;/admin": "an escaped slash",
        "/other": "not among the permitted destinations",
    }
    *found, put, zipped, unknown = cage.run(f"""
        url = "{server.url}"
        return [call(url + it) for it in {list(expected)}] + [
            call(url + "/v1/chat", "", method="PUT"),
            call(url + "/v1/chat", "x", {{"Content-Encoding": "gzip"}}),
            call("https://secret-data.invalid/"),
        ]
    """)
    said = [*expected.values(), "takes only GET, POST", "Content-Encoding", "not under any"]
    for (status, body), words in zip([*found, put, zipped, unknown], said, strict=True):
        assert status == 403
        assert words in body["error"]["message"]
    assert server.seen == []
    assert "secret-data" not in json.dumps(cage.site.log())
    assert cage.verify()["alerts"] == ["5 of its calls were refused"]

    assert cage.run(f'return call("{server.url}/v1//models/./a/../%62%20c")')[0] == 200
    assert server.seen[0].path == "/v1/models/b%20c"


def test_escaped_plus_reaches_the_server_escaped_and_hides_nothing(cage, server):
    cage.allow(server.url)
    cage.forbid(
        'forbid (principal, action == Action::"call", resource) when { context.path == "/c+" };'
    )
    paths = ["/a%2bb", "/a+b", "/c%2B", "/ann%2Bx@bank.com"]
    found = cage.run(f'return [call("{server.url}" + path)[0] for path in {paths}]')
    assert found == [200, 200, 403, 403]
    assert [request.path for request in server.seen] == ["/a%2Bb", "/a+b"]


def test_raw_socket_fails_at_once_and_names_the_gateway(cage, server):
    cage.allow(server.url)
    said = cage.run(f"""
        import asyncio, socket
        said, address = [], {server.server_address}
        for act in (
            lambda: socket.create_connection(address),
            lambda: socket.socket().connect(address),
            lambda: socket.socket().bind(("127.0.0.1", 0)),
            lambda: socket.socket(socket.AF_INET, socket.SOCK_DGRAM),
            lambda: socket.gethostbyname("localhost"),
            lambda: asyncio.run(asyncio.open_connection(*address)),
        ):
            try:
                act()
            except OSError as error:
                said.append("gateway" in str(error))
        return said
    """)
    assert said == [True] * 6
    assert server.seen == []


def test_replies_stream_while_the_dataset_is_read(cage, server):
    cage.allow(server.url, "--method", "GET,HEAD,POST")
    found = cage.run(f"""
        import http.client, urllib.request
        events = urllib.request.urlopen("{server.url}/stream")
        found = [events.readline().decode(), ctx.open("data").read(), call("{server.url}/go")]
        found.append(events.read().decode())
        kept = {server.connection}
        for method, body in (("HEAD", None), ("POST", iter([b"a\\r\\n0\\r\\n", b"b" * 3_000_000]))):
            kept.request(method, "/", body)
            found.append(len(json.loads(kept.getresponse().read() or '{{"body": ""}}')["body"]))
        try:
            call("{server.url}/cut")
        except http.client.IncompleteRead as error:
            return found + [error.partial.decode()]
    """)
    assert found == ["data: one\n", "data", [200, "ok"], "\ndata: two\n\n", 0, 3_000_006, "half"]
    assert cage.verify()["what_left"].startswith(f"5 calls to {server.url}/; a result")


def test_redirect_is_the_agents_to_follow_and_is_decided_again(cage, server):
    with serving() as other:
        cage.allow(server.url)
        code = (
            f'return [call("{server.url}/redirect?to=" + it)[0] for it in ("/ok", "{other.url}")]'
        )
        assert cage.run(code) == [200, 403]
    assert other.seen == []


def test_failures_are_502s_and_the_run_goes_on(cage, tmp_path):
    with serving(tmp_path) as untrusted:
        cage.allow(untrusted.url)
        cage.allow(nobody := f"https://127.0.0.1:{free_port()}")
        found = cage.run(f'return [call("{untrusted.url}"), call("{nobody}")]')
    assert [it[0] for it in found] == [502, 502]
    assert "verified by TLS" in found[0][1]["error"]["message"]
    assert untrusted.seen == []


def test_run_may_end_with_calls_in_flight_and_a_slow_server_holds_up_nobody(cage, site, server):
    cage.allow(server.url)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(site.run, script(f'return call("{server.url}/hold")'), cage.data)
        eventually(lambda: server.seen)
        found = cage.run(f"""
            import http.client
            (left := {server.connection}).request("GET", "/hold")
            try:
                call("{server.url}/hold", timeout=0.2)
            except TimeoutError:
                return call("{server.url}/ok")
        """)
        assert (found, held.done()) == ([200, "ok"], False)
        server.go_on.set()
        assert held.result().result == [200, "late"]
    assert cage.verify()["outcome"] == "succeeded"


def test_every_dataset_and_the_operator_must_permit(cage, site, do, server):
    owner, name = site.identity("owner").name, cage.allow(server.url)
    both = {"data": cage.data, "more": (more := site.dataset(profile=owner))}
    code = (
        f'status, said = call("{server.url}/ok"); return status == 200 or said["error"]["message"]'
    )
    cage.grant("--to", "admin", "--as", owner, data=more)
    assert f"dataset '{more}' refuses the call to {name}" in cage.run(code, both)
    cage.grant("--to", "admin", "--as", owner, "--allow", name, data=more)
    assert "operator's policy refuses" in cage.run(code, both)
    assert server.seen == []
    do("destination", "allow", name)
    assert cage.run(code, both) is True

    site.set_policy(more, site.permit("admin"), owner)
    assert "nothing permits" in cage.run(code, both)

    do("destination", "remove", name)
    do("destination", "add", name, server.url)
    assert "not among the permitted" in cage.run(code)


def test_cedar_sees_method_path_and_size_and_the_log_does_not(cage, site, do, server):
    cage.allow(server.url)
    forbid = """forbid (principal, action == Action::"call", resource)
        when { context.path like "/admin*" ||
               (context.method == "POST" && context.request_bytes > 999) };"""
    site.set_policy(cage.data, do("policy", "show", cage.data).out + forbid)
    calls = [("/x/../%61dmin", None), ("/private-word", "a" * 1000), ("/private-word", "a")]
    found = cage.run(f'return [call("{server.url}" + path, body)[0] for path, body in {calls}]')
    assert found == [403, 403, 200]
    assert sum("its calls" in said for said in cage.verify()["not_reopened"]) == 1
    assert "private-word" not in Path("receipt").read_text() + json.dumps(site.log())

    transcript = cage.open_transcript()
    assert [it["permitted"] for it in transcript] == [False, False, True]
    assert transcript[2]["outgoing"].startswith(f"POST {server.url}/private-word\n")
    assert "its calls" not in str(cage.verify(None, "--disclosure", "t")["not_reopened"])
    check = "policy", "check", cage.data, "--agent", site.scripted().name, "--url"
    do(*check, f"{server.url}/admin", code=3)
    do(*check, f"{server.url}/ok")


def test_nothing_leaves_if_the_log_cannot_be_written(cage, site, server):
    cage.allow(server.url)
    site.sql(
        "CREATE TRIGGER full BEFORE INSERT ON log WHEN NEW.kind = 'gateway.permitted' "
        "BEGIN SELECT RAISE(ABORT, 'disk full'); END"
    )
    try:
        with fails("STORAGE_FAILED"):
            cage.run(f'return call("{server.url}")')
    finally:
        site.sql("DROP TRIGGER full")
    assert server.seen == []


def test_call_whose_decision_did_not_commit_gets_no_answer_in_the_log(cage, site, server):
    """The key is deferred, so the commit fails when all of the decision's work is done."""
    cage.allow(server.url)
    site.sql(
        "CREATE TABLE doomed (it TEXT REFERENCES cited (sha256) DEFERRABLE INITIALLY DEFERRED)"
    )
    site.sql(
        "CREATE TRIGGER doom AFTER INSERT ON log WHEN NEW.kind = 'gateway.permitted' "
        "BEGIN INSERT INTO doomed VALUES ('none'); END"
    )
    try:
        with fails("STORAGE_FAILED") as caught:
            cage.run(f'return call("{server.url}")')
    finally:
        site.sql("DROP TRIGGER doom"), site.sql("DROP TABLE doomed")
    assert server.seen == []
    assert cage.verify(caught.value.run_id)["outcome"] == "failed"


def test_agent_that_skips_the_library_gains_nothing(cage, server):
    cage.allow(server.url)
    smuggled = b"GET /ok HTTP/1.1\r\nHost: a\r\n\r\n" * 2
    requests = [
        b"",
        b"EHLO\r\n\r\n",
        smuggled,
        b"GET http://a.invalid/ HTTP/1.1\r\nHost: a\r\n\r\n",
    ]
    found = cage.run(f"""
        import queue
        from strongroom_enclave.calls import Calls
        replies = queue.SimpleQueue()
        for it in {requests}:
            Calls.current.begin("{server.url}", it, lambda data, _: replies.put(data[:12]))
        return [replies.get().decode() for _ in range(4)]
    """)
    assert (found, server.seen) == (["HTTP/1.1 403"] * 4, [])
    with fails("CHANNEL_BROKEN", "statement"):
        cage.run(f"""
            from strongroom_enclave.calls import Calls
            call("{server.url}/ok")
            Calls.current._record.clear()
        """)

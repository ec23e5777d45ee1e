"""Registering destinations, their credentials, and how the gateway reaches them."""

import base64
import json
import select
import shutil
import socket
import ssl
import subprocess
import urllib.request
from pathlib import Path

import jwt
import psutil
import pytest

from strongroom import Client
from tests.outside import Handler, script, serving
from tests.site import eventually, fails, free_port
from tests.spoils import REPORT, World

URL = "https://api.example.invalid"
WRONG = {
    "in the clear": ["http://api.example.invalid"],
    "no user name": ["https://me:pw@api.example.invalid"],
    "is not an HTTP method": [URL, "--method", "CONNECT"],
    "would never match": [URL, "--path", "models"],
    "is not a network": [URL, "--network", "10.0.0.1/8"],
    "NAME: VALUE": [URL, "--header", "hunter2"],
    "Everyone can list": [URL, "--header", "Authorization: Bearer hunter2"],
    "is malformed": [URL, "--header", "X-A: a\r\nX-B: b"],
    "header x-a is malformed": [URL, "--header", "X-A: {secrets:a}"],
    "reserved for the gateway": [URL, "--header", "Host: other"],
    "may not set range": [URL, "--pass-header", "Range"],
    "may not set x-api-key": [URL, "--pass-header", "X-API-Key"],
    "no secret named": [URL, "--header", "X-A: {secret:missing}"],
    "OAuth needs": [URL, "--header", "X-A: {oauth}"],
    "not an absolute URI": [
        *(URL, "--oauth-url", URL, "--oauth-client", "a", "--oauth-secret", "b"),
        *("--oauth-resource", "crm"),
    ],
    "must hold certificates in PEM": [URL, "--ca", __file__],
    "called through its tools": [URL, "--mcp", "--path", "/a"],
}


@pytest.mark.parametrize("said", WRONG)
def test_wrong_settings_are_refused_with_the_cause(do, said):
    text = do("destination", "add", "wrong", *WRONG[said], code=2).text
    assert said in text
    assert "hunter2" not in text


def test_ca_is_taken_as_people_save_it(cage, do, tmp_path):
    with serving(tmp_path) as server:
        text, own = server.ca.read_text(), server.ca.with_suffix(".pem").read_text()
        forms = (
            ssl.PEM_cert_to_DER_cert(text),
            f"é\n{own}{text}".replace("\n", "\r\n").encode("utf-16"),
        )
        for number, form in enumerate(forms):
            Path("ca").write_bytes(form)
            name = cage.allow(f"{server.url}/{number}", "--ca", "ca")
            assert cage.run(f'return call("{server.url}/{number}/ok")') == [200, "ok"]
    assert "PRIVATE" not in do("destination", "show", name, "--json")["ca"]
    assert "already" in do("destination", "add", "again", f"{server.url}/1/", code=2).text


def test_secret_goes_only_where_its_owner_sent_it(cage, site, do, server):
    header = f"X-Key: {{secret:{(name := cage.secret(b'first-value'))}}}"
    other = site.identity("admin").name
    do("destination", "add", "theirs", server.url, "--header", header, "--as", other, code=3)
    do("grant", f"secret:{name}", "--release", "--mrenclave", REPORT.mrenclave.hex())
    cage.allow(server.url, "--header", header)
    world = World(site.vendor())
    with Client(home=site.home) as client, fails("ACCESS_REFUSED", "credential of the destination"):
        client.release(f"secret:{name}", quote=lambda it: world.quote(report_data=it))
    do("secret", "remove", name, code=1)

    for value, status in ((b"second-value", 200), (b"a\r\nX-Injected: b", 502)):
        cage.secret(value, name)
        assert cage.run(f'return call("{server.url}")')[0] == status
    assert [it.headers["x-key"] for it in server.seen] == ["second-value"]


def test_oauth_token_is_fetched_once_and_again_when_it_is_refused(cage):
    def token(handler):
        issued.append(f"access-token-{len(issued)}")
        handler.reply(json.dumps({"access_token": issued[-1], "expires_in": 600}).encode())

    issued = []
    routes = {"stale": lambda it: it.reply(b"", 401), "c": lambda it: it.reply(issued[0].encode())}
    with serving(token=token, **routes) as server:
        oauth = (
            "--oauth-url",
            f"{server.url}/token",
            "--oauth-client",
            "bank:1",
            "--oauth-scope",
            "a b",
            "--oauth-resource",
            "https://crm.example/mcp?a&b",
            "--oauth-audience",
            "crm api",
        )
        cage.allow(f"{server.url}/v1", *oauth, "--oauth-secret", cage.secret(b"client secret"))
        paths = ["/v1/a", "/v1/b", "/v1/stale", "/v1/c", "/token"]
        found = cage.run(f'return [call("{server.url}" + it) for it in {paths}]')
    assert [it[0] for it in found] == [200, 200, 401, 200, 403]
    assert "access-token" not in json.dumps(found)
    login = f"Basic {base64.b64encode(b'bank%3A1:client+secret').decode()}"
    first, second = (f"Bearer {it}" for it in issued)
    assert [it.headers["authorization"] for it in server.seen] == [
        login,
        *[first] * 3,
        login,
        second,
    ]
    assert server.seen[0].body == (
        "grant_type=client_credentials&scope=a+b"
        "&resource=https%3A%2F%2Fcrm.example%2Fmcp%3Fa%26b&audience=crm+api"
    )


def test_jwt_names_the_run_and_verifies_under_the_published_keys(cage, site, do, server):
    cage.allow(server.url, "--header", "Authorization: Bearer {jwt}")
    echoed = cage.run(f'return call("{server.url}")')
    token = server.seen[0].headers["authorization"].removeprefix("Bearer ")
    key = jwt.PyJWKSet.from_dict(do("destination", "jwks", "--json"))[
        jwt.get_unverified_header(token)["kid"]
    ]
    claims = jwt.decode(token, key, ["ES256"], audience=server.url)
    agent = site.scripted()
    assert [claims[it] for it in ("caller", "agent", "mrenclave", "run_id", "simulated")] == [
        *("admin", agent.name, agent.mrenclave, cage.last.run_id, True)
    ]
    assert token not in json.dumps(echoed)


class Proxy(Handler):
    def do_CONNECT(self):
        """Whatever is asked for, it leads to the test's own server."""
        self.server.seen.append((self.path, self.headers["Proxy-Authorization"]))
        with socket.create_connection(self.server.only_to) as far:
            self.connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            while data := (ready := select.select([far, self.connection], [], [])[0][0]).recv(
                1 << 16
            ):
                (self.connection if ready is far else far).sendall(data)


@pytest.mark.slow
def test_settings_give_a_proxy_and_a_jwks_address(own_site, server, tmp_path):
    site, name, listen = own_site, "model.invalid", f"127.0.0.1:{free_port()}"
    with serving(tmp_path, name) as far, serving(handler=Proxy, plain=True) as proxy:
        proxy.only_to = far.server_address
        site.configure(gateway_proxy=proxy.url.replace("//", "//me:pw@"), jwks_listen=listen)
        site.start().cli("destination", "add", "far", far.url, "--ca", far.ca)
        site.cli("destination", "add", "near", server.url)
        code = script(f'return [call(it + "/ok") for it in {far.url, server.url}]')
        assert (
            site.run(code, site.granted(destinations=["far", "near"])).result == [[200, "ok"]] * 2
        )
    assert proxy.seen == [(f"{name}:{far.server_port}", "Basic bWU6cHc=")]
    assert "proxy-authorization" not in far.seen[0].headers
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    published = direct.open(f"http://{listen}/.well-known/jwks.json")
    assert json.load(published) == site.json("destination", "jwks")


@pytest.mark.slow
def test_name_that_resolves_inside_is_refused_unless_the_operator_said_so(own_site, tmp_path):
    (hosts := tmp_path / "hosts").write_text("127.0.0.1 localhost inside.test\n")
    prefix = "unshare", "--user", "--map-root-user", "--mount", "sh", "-c"
    prefix += f'mount --bind {hosts} /etc/hosts && exec "$@"', "-"
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("the broker cannot be given a hosts file of its own here")
    site = own_site.start(prefix=prefix)
    with serving(tmp_path, "inside.test") as server:
        for name, options in (("a", []), ("b", ["--network", "127.0.0.0/8"])):
            site.cli(
                "destination", "add", name, f"{server.url}/{name}", "--ca", server.ca, *options
            )
        code = script(f'return [call("{server.url}" + it) for it in ("/b/ok", "/a/ok")]')
        told, untold = site.run(code, site.granted(destinations=["a", "b"])).result
    assert (told[0], untold[0], len(server.seen)) == (200, 403, 1)
    assert "loopback" in untold[1]["error"]["message"]


def test_removing_a_destination_drops_its_calls_and_the_run_goes_on(cage, site, do, server):
    name = cage.allow(server.url)
    code = f"""
        import http.client
        try:
            call("{server.url}/stream")
        except http.client.IncompleteRead:
            return call("{server.url}")[1]["error"]["message"]
    """
    run_id = site.begin(script(code), cage.data)
    eventually(lambda: server.seen)
    do("destination", "remove", name)
    assert "removed" in do("runs", "result", run_id).out


def test_removing_a_destination_closes_its_idle_connections(cage, site, do, server):
    def connections():
        broker = psutil.Process((site.behind or site).process.pid)
        if site.stewards:  # and so that is its launcher
            (broker,) = (
                each
                for each in broker.children()
                if each.cmdline()[0].endswith(("ld.so", "libpal.so", "loader"))
            )
        return [each for each in broker.net_connections() if server.server_port in each.raddr]

    name = cage.allow(server.url)
    cage.run(f"call('{server.url}/ok')")
    assert connections()
    do("destination", "remove", name)
    eventually(lambda: not connections(), 2)  # the pool itself would keep one for 4 s


def test_odd_replies_pass_and_no_request_is_sent_twice(cage):
    odd = {"Content-Encoding": "", "X-Long": "a" * 9000}
    routes = {
        "odd": lambda it: it.reply(b"ok", headers=odd),
        "drop": lambda it: it.connection.shutdown(2),
    }
    with serving(**routes) as server:
        cage.allow(server.url)
        assert cage.run(f'return [call("{server.url}" + it)[0] for it in ("/odd", "/drop")]') == [
            200,
            502,
        ]
    assert len(server.seen) == 2

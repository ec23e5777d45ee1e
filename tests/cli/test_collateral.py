"""`collateral fetch`, against a server on loopback that replays Intel's real files."""

import json
import os
import select
import socket
import ssl
import time
from datetime import UTC, datetime
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import pytest

from strongroom_attestation.dcap.pki import INTEL_ROOT
from strongroom_host.broker.keys.ca import CertificateAuthority
from strongroom_host.worker.doctor import lacking_collateral
from strongroom_proto.pem import key_pem, new_key, pem
from tests.pcs import ROOT_CRL, body_of, crl_as, running, serving
from tests.shared import real_case
from tests.site import free_port
from tests.spoils import World


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch):
    for name in [it for it in os.environ if it.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def case():
    return real_case("sgx-phala")


@pytest.fixture
def fetch(command, case):
    def run(url, *options, code=0, case=case):
        source = "--from", url, "--quote", case.folder / "quote.bin"
        text = command("collateral", "fetch", *source, "--out", "c.json", *options, code=code).text
        assert Path("c.json").exists() == (code == 0)
        return text

    return run


@pytest.mark.parametrize("name", ["sgx-phala", "sgx-teepot-swh-tcbv2", "tdx-phala-v5-td15ex"])
@pytest.mark.parametrize("pccs", [True, False], ids=["PCCS", "PCS"])
def test_what_is_fetched_verifies_the_quote(command, fetch, name, pccs):
    case = real_case(name)
    with serving(case.collateral, pccs) as server:
        options = ["--early"] if pccs else ["--root-crl", server.url + ROOT_CRL]
        assert "has expired" in fetch(f"{server.url}/sgx/certification/v4/", *options, case=case)
    assert all(
        it.endswith("update=early") == pccs
        for it in server.requests
        if "crl" not in it and "Root" not in it
    )
    assert json.loads(Path("c.json").read_text())["tcb_info"] == case.collateral["tcb_info"]
    given = "--collateral", "c.json", "--at", case.verify_at, "--accept-tcb", "any", "--json"
    verified = command("quote", "verify", case.folder / "quote.bin", *given)
    assert verified["tcb_status"] == case.expected["tcb_status"]


@pytest.mark.parametrize("name", ["sgx-teepot-azure", "sgx-mix-debug-processor"])
def test_command_that_doctor_suggests_fetches_the_machines_collateral(command, name):
    case = real_case(name)
    _, *arguments = lacking_collateral(case.quote, INTEL_ROOT).hint.split("`")[1].split()
    with serving(case.collateral) as server:
        arguments[arguments.index("intel")] = server.url
        command(*arguments)
    assert json.loads(Path("collateral.json").read_text())["pck_crl"] == case.collateral["pck_crl"]


@pytest.mark.parametrize("encoding", ["pem", "hex"])
def test_older_header_and_any_encoding_of_a_crl_are_taken(fetch, case, encoding):
    def meddle(path, status, headers, body):
        renamed = {f"SGX-{name.removeprefix('SGX-')}".lower(): it for name, it in headers.items()}
        crl = crl_as(encoding, case.collateral["pck_crl"])
        return status, renamed, crl if "pckcrl" in path else body

    with serving(case.collateral) as server:
        server.meddle = meddle
        fetch(server.url)
    assert json.loads(Path("c.json").read_text())["pck_crl"] == case.collateral["pck_crl"]


FAULTS = {
    "lacks the header TCB-Info-Issuer-Chain": lambda headers, body: (200, {}, body),
    "is not the requested": lambda headers, body: (200, headers, b"<html>Sign in</html>"),
    "requested collateral": lambda headers, body: (
        200,
        headers,
        body_of(real_case("sgx-automata").collateral, "tcb_info").encode(),
    ),
    "over 1,048,576 bytes": lambda headers, body: (200, headers, body + b" " * (1 << 20)),
    "status 302": lambda *_: (302, {"Location": "/elsewhere"}, b""),
    "Error-Message 'Bad'": lambda *_: (400, {"Error-Code": "X", "Error-Message": "Bad"}, b""),
    "has not cached it (status 404, Request-ID 'r1')": lambda *_: (404, {"Request-ID": "r1"}, b""),
    "withdrawn": lambda *_: (410, {}, b""),
    "does not know the platform (status 461": lambda *_: (461, {}, b""),
    "cannot reach Intel": lambda *_: (502, {}, b""),
    "too many requests": lambda *_: (429, {"Retry-After": "3600"}, b""),
}


@pytest.mark.parametrize("said", FAULTS)
def test_each_failure_of_the_service_is_named(fetch, case, said):
    with serving(case.collateral) as server:
        server.meddle = lambda path, *it: FAULTS[said](*it[1:]) if "/tcb" in path else it
        assert said in fetch(server.url, code=1)
    assert [it for it in server.requests if "/tcb" in it] == server.requests[-1:]


@pytest.mark.parametrize("form", [lambda: "1", lambda: formatdate(time.time() + 2, usegmt=True)])
def test_retry_after_is_waited_for(fetch, case, form):
    times = []

    def meddle(path, *reply):
        times.append(time.monotonic())
        return reply if times[1:] else (429, {"Retry-After": form()}, b"")

    with serving(case.collateral) as server:
        server.meddle = meddle
        assert "as it asks" in fetch(server.url)
    assert times[1] - times[0] >= 0.9


def test_service_that_stays_busy_is_given_up(fetch, case):
    with serving(case.collateral) as server:
        server.meddle = lambda *_: (503, {"Retry-After": "0"}, b"")
        assert "unavailable" in fetch(server.url, code=1)
    assert len(server.requests) == 3


def test_warning_from_the_service_is_shown(fetch, case, caplog):
    with serving(case.collateral) as server:
        server.meddle = lambda _, status, it, body: (status, it | {"Warning": "Ends soon"}, body)
        fetch(server.url)
    assert "Ends soon" in caplog.text


def test_what_intel_did_not_sign_is_not_saved(command):
    with serving(vars(World().collateral)) as server:
        platform = "--fmspc", b"SIMSGX".hex(), "--pck-ca", "processor"
        said = command("collateral", "fetch", "--from", server.url, *platform, "--out", "c", code=3)
    assert "is not Intel's" in said.text
    assert not Path("c").exists()


def test_source_that_is_down_or_no_url_is_named(fetch):
    assert "cannot be reached" in fetch(f"http://127.0.0.1:{free_port()}", code=1)
    assert "expected a URL" in fetch("file:///etc", code=2)


class Proxy(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.server.requests.append(self.path)
        with socket.create_connection(self.server.upstream) as upstream:
            self.send_response(200)
            self.end_headers()
            other = {upstream: self.connection, self.connection: upstream}
            while ready := select.select([*other], [], [], 5)[0]:
                if not (data := ready[0].recv(1 << 16)):
                    break
                other[ready[0]].sendall(data)
        self.close_connection = True

    def log_message(self, *_):
        pass


def test_operators_proxy_and_ca_are_honoured(fetch, case, monkeypatch):
    now, key = datetime.now(UTC), new_key()
    authority = CertificateAuthority.create(now)
    Path("ca.pem").write_text(pem(authority.certificate))
    certificate = authority.for_server(["127.0.0.1"], key.public_key(), now)
    Path("server.pem").write_text(key_pem(key) + pem(certificate))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("server.pem")
    with serving(case.collateral, tls=tls) as server, running(Proxy) as proxy:
        assert "not from a trusted CA" in fetch(server.url, code=1)
        assert "no PEM certificate" in fetch(server.url, "--ca", case.folder / "quote.bin", code=2)
        proxy.upstream = server.server_address
        for unusable in ("socks5", "https"):  # and neither is gone around
            monkeypatch.setenv("HTTPS_PROXY", f"{unusable}://127.0.0.1:{free_port()}")
            fetch(server.url, "--ca", "ca.pem", code=1)
        monkeypatch.setenv("HTTPS_PROXY", proxy.url.removeprefix("http://"))
        fetch(server.url, "--ca", "ca.pem")
    assert proxy.requests == [server.url.removeprefix("https://")] * len(server.requests)

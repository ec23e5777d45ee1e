"""A broker answers over HTTP as it does over gRPC. The last two tests use up the broker."""

import base64
import gzip
import json
import os
import re
import ssl
import subprocess
import sys
from pathlib import Path

import grpc
import jsonschema
import pytest
from google.protobuf.message_factory import GetMessageClass
from google.rpc import error_details_pb2

from strongroom._broker.profiles import Profiles
from strongroom_host.broker.api.connect.messages import MAX_BODY
from strongroom_host.broker.api.server import _SERVICES
from strongroom_proto import transport
from strongroom_proto.transport import Credentials
from strongroom_proto.v1 import broker_pb2, identity_pb2, run_pb2
from tests.connect.client import STREAM, Http, framed
from tests.docs.pages import blocks, tutorial_agent
from tests.keys import pki
from tests.shared import CHECKOUT, program
from tests.site import Site, eventually, fails, free_port, pinned, unique, write_files
from tests.streams import LARGE
from tests.telemetry import watchers

STATUS, RUN = "BrokerService/GetStatus", "RunService/RunAgent"
SLEEP = "import time; time.sleep(600)"
OPENAPI = json.loads((CHECKOUT / "docs/reference/openapi.json").read_text())
METHODS = [
    method
    for service in _SERVICES
    for method in service.methods
    if not (method.client_streaming and method.server_streaming)
]
ROOT = pki.root("CN=Bank")
DESKS = ROOT.intermediate("CN=Desks")


@pytest.fixture(scope="module")
def site(template, tmp_path_factory, backend):
    site = Site.copy_of(template, tmp_path_factory.mktemp("site"), backend, drain_seconds=20)
    # The certificate has to name this host too, which is not that of `listen`.
    site.http, site.monitor = f"127.0.0.2:{free_port()}", f"127.0.0.1:{free_port()}"
    site.configure(http=site.http)
    if not site.stewards:
        write_files(site.home / "broker", {"bank.pem": ROOT.pem.encode(), "bank.crl": DESKS.crl()})
        rule = {"name": "bank-*", "roles": ["caller"], "email": "*@bank.example"}
        site.configure(
            company={"bank": {"ca": "bank.pem", "crl": "bank.crl", "identities": [rule]}}
        )
    try:
        yield site.start("--monitor", site.monitor)
    finally:
        site.stop()


@pytest.fixture(scope="module")
def data(site):
    return site.granted()


@pytest.fixture
def http(site):
    with Http(site) as http:
        yield http


def request(site, data, code, **fields):
    spec = {"agent": pinned(site.scripted()), "inputs": {"data": data}}
    return {"spec": spec | {"taskJson": json.dumps({"code": code})} | fields}


def begun(site, http, body):
    """Sends a request, and gives its run's id once the enclave has the task."""
    before = len(site.log())
    http.begin(RUN, body)
    (entry,) = eventually(
        lambda: [e for e in site.log()[before:] if e["kind"] == "run.released"], 10
    )
    return entry["run"]


def require_as_documented(path, reply):
    """Fields that the file lacks are refused too."""
    schemas = OPENAPI["components"]["schemas"]
    closed = {name: schema | {"additionalProperties": False} for name, schema in schemas.items()}
    responses = OPENAPI["paths"][path]["post"]["responses"]
    response = OPENAPI["components"]["responses"]["Failed"] if reply.error else responses["200"]
    schema = response["content"][reply.headers["Content-Type"]]["schema"]
    validator = jsonschema.Draft202012Validator(schema | {"components": {"schemas": closed}})
    validator.validate(reply.messages[0])


def test_the_page_does_the_main_job_with_curl(site, tmp_path):
    write_files(tmp_path, tutorial_agent())
    small = "corner shop,1\n" * 4000  # so that it is sent in two parts
    (tmp_path / "ledger.csv").write_text(f"payee,value\n{small}acme,120\nglobex,900\ninitech,640\n")
    page = (CHECKOUT / "examples/curl/README.md").read_text().replace("127.0.0.1:8443", site.http)
    serve, calling, streams, adding, run, session, reading = (
        body for language, body in blocks(page) if language == "sh"
    )
    assert serve.startswith("strongroom serve --http")
    refused = "if echo '{}' | stream LogService/GetReceipt 2> error.json; then exit 1; fi"
    script = ["set -eo pipefail", calling, streams, adding, "echo", run, session, reading, refused]
    folders = Path(sys.executable).parent, Path(program("age")).parent, site.env["PATH"]
    env = site.env | {"PATH": os.pathsep.join(map(str, folders)), "no_proxy": "*"}
    done = subprocess.run(
        ["bash", "-c", "\n".join(script)], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines()[-2:] == re.findall(r"# (\{.*)", run + session)
    assert json.loads((tmp_path / "result.json").read_text()) == {"large": 2}
    assert json.loads((tmp_path / "error.json").read_text())["code"] == "not_found"
    site.cli("trust", "export", trust := tmp_path / "trust.json")
    for name in ("receipt.json", "later.json"):
        site.cli("verify", tmp_path / name, "--trust", trust)


def harmless(method):
    """A request with no dataset would change the operator's policy."""
    field = method.input_type.fields_by_name.get("dataset")
    return {"dataset": "none"} if field and field.type == field.TYPE_STRING else {}


def over_grpc(channel, method, path):
    sent = GetMessageClass(method.input_type)(**harmless(method)).SerializeToString()
    try:
        [*channel.stream_stream(path)(iter([sent]), timeout=30)]
    except grpc.RpcError as failure:
        error = transport.translate(failure, "")
        return error.code.name, failure.code().name.lower(), error.message
    return "OK"


def over_http(http, method, path):
    if method.client_streaming or method.server_streaming:
        reply = http.stream(path, framed(harmless(method)))
    else:
        require_as_documented(path, reply := http.post(path, harmless(method)))
    return (reply.reason, reply.error["code"], reply.error["message"]) if reply.error else "OK"


@pytest.mark.parametrize(
    "roles", ["admin approver", "owner caller", "author auditor", "worker", ""]
)
def test_every_rpc_gives_the_same_verdict_and_logs_the_same_refusal(site, roles):
    """With no roles, it is an invitation. Each way has its own identity, for the sake of rates."""

    def walk(dial, verdict):
        if roles:
            own = Profiles(site.home).load(name := site.identity(*roles.split()).name)
        else:
            own, name = Credentials.of(invitation := site.invite("caller")), invitation.name
        before = len(site.log())
        with dial(own) as connection:
            paths = {f"/{each.containing_service.full_name}/{each.name}": each for each in METHODS}
            verdicts = {path: verdict(connection, each, path) for path, each in paths.items()}
        logged = [each["method"] for each in site.log()[before:] if each["kind"] == "call.refused"]
        return json.loads(json.dumps(verdicts).replace(name, "NAME")), logged

    verdicts, logged = walk(transport.connect, over_grpc)
    assert walk(lambda own: Http(site, credentials=own), over_http) == (verdicts, logged)
    assert len({verdict[0] for verdict in verdicts.values()}) > 1
    assert len(logged) > 10


def test_refusal_has_the_details_of_grpc_and_is_counted(site, http):
    def counted():
        labels = {"method": "RunAgent", "code": "POLICY_REFUSED"}
        return watchers.value(site.monitor, "strongroom_rpcs_total", **labels)

    before, reply = counted(), http.post(RUN, request(site, site.dataset(), ""))
    (detail,) = reply.error["details"]
    assert (reply.status, detail["type"]) == (403, "google.rpc.ErrorInfo")
    info = error_details_pb2.ErrorInfo.FromString(base64.b64decode(detail["value"] + "=="))
    assert site.record(info.metadata["run_id"]).state == run_pb2.RUN_STATE_REFUSED
    assert counted() == before + 1


@pytest.mark.parametrize(
    ("changes", "status", "code"),
    [
        ({"headers": {"Origin": "https://shop.example"}}, 403, "permission_denied"),
        ({"headers": {"Sec-Fetch-Site": "cross-site"}}, 403, "permission_denied"),
        ({"headers": {"Origin": "null"}, "verb": "OPTIONS"}, 403, "permission_denied"),
        ({"headers": {"Content-Type": "text/plain; application/json"}}, 415, "unimplemented"),
        ({"headers": {"Content-Type": "application/x-www-form-urlencoded"}}, 415, "unimplemented"),
        ({"headers": {"Content-Type": STREAM}}, 415, "unimplemented"),
        ({"name": "LogService/GetReceipt"}, 415, "unimplemented"),
        ({"name": "WorkerService/Attach"}, 501, "unimplemented"),
        ({"name": "DatasetService/createDataset"}, 404, "unimplemented"),
        ({"verb": "GET"}, 405, "unimplemented"),
        ({"headers": {"Content-Encoding": "br"}}, 501, "unimplemented"),
        ({"headers": {"Content-Encoding": "gzip"}}, 400, "invalid_argument"),
        ({"headers": {"Connect-Protocol-Version": "2"}}, 400, "invalid_argument"),
        ({"headers": {"Connect-Timeout-Ms": "1.5"}}, 400, "invalid_argument"),
        ({"headers": {"Connect-Timeout-Ms": "1" * 11}}, 400, "invalid_argument"),
    ],
)
def test_request_of_another_kind_does_nothing(site, http, changes, status, code):
    usual = {"name": "DatasetService/CreateDataset", "body": {"name": unique("data")}}
    reply = http.post(**usual | changes)
    assert (reply.status, reply.error["code"]) == (status, code)
    assert not any(name.lower().startswith("access-control") for name in reply.headers)
    assert http.post(**usual).status == 200  # so the first did not make it


def test_gzip_binary_and_a_charset_are_taken(http):
    headers = {"Content-Type": "Application/JSON; charset=utf-8", "Content-Encoding": "gzip"}
    assert http.post(STATUS, gzip.compress(b"{}"), headers).status == 200
    reply = http.post(STATUS, b"", {"Content-Type": "application/proto"})
    assert broker_pb2.GetStatusResponse.FromString(reply.body).identity.name == "admin"
    zipped = framed(gzip.compress(b"{}"), flag=1)
    reply = http.stream("LogService/ReadLog", zipped, {"Connect-Content-Encoding": "gzip"})
    assert reply.messages[-2]["checkpoint"]
    assert http.ask("/grpc.health.v1.Health/Check") == {"status": "SERVING"}


def test_header_by_which_brokers_call_for_others_is_ignored(site, http):
    other = Profiles(site.home).load(site.identity("caller").name).certificate
    reply = http.post(STATUS, {}, {"strongroom-caller-bin": base64.b64encode(other.encode())})
    assert reply.messages[0]["identity"]["name"] == "admin"


def test_unreadable_request_is_refused_after_the_role_is_checked(site, http):
    assert http.post(RUN, b"{").reason == "INVALID_ARGUMENT"
    assert http.post(RUN, {"spec": {"newerLimit": 1}}).reason == "UNSUPPORTED"
    assert (
        http.post(RUN, b"\xf8\x07\x01", {"Content-Type": "application/proto"}).reason
        == "UNSUPPORTED"
    )
    assert http.post(STATUS, iter([b"{}", b" " * MAX_BODY])).reason == "TOO_LARGE"  # in chunks
    with Http(site, site.identity("auditor").name) as auditor:
        assert auditor.post(RUN, b"{").reason == "ROLE_REFUSED"


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (b"", "exactly one"),
        (framed({}, {}), "exactly one"),
        (framed({})[:-1], "cut short"),
        (b"{}\n\n\n", "flag"),
        (framed(gzip.compress(b"{}", mtime=0), flag=1), "flag"),
        (b"\0\xff\xff\xff\xff", "over the limit"),
    ],
)
def test_badly_framed_stream_is_refused(http, body, said):
    assert said in http.stream("LogService/ReadLog", body).error["message"]


def test_rate_is_shared_with_grpc(site):
    worker = site.identity("worker").name
    with site.connect(worker) as broker, Http(site, worker) as http:
        for _ in range(20):
            with fails("INVALID_ARGUMENT"), broker.errors():
                broker.identities.RenewCertificate(identity_pb2.RenewCertificateRequest())
        reply = http.post("IdentityService/RenewCertificate")
    assert (reply.status, reply.reason) == (429, "BUSY")
    assert reply.error["details"][1]["debug"] == {"retryDelay": f"{reply.headers['Retry-After']}s"}


def test_revocation_reaches_an_open_connection_and_cuts_a_download(site, command):
    name = site.identity("owner").name
    dataset = site.dataset(bytes(LARGE * 2), profile=name)
    command("grant", dataset, "--get", "uploads", "--as", name, site=site)
    with Http(site, name) as idle, Http(site, name) as reading:
        idle.ask(STATUS)
        asked = framed({"dataset": dataset})
        reading.begin("DatasetService/ReadDataset", asked, {"Content-Type": STREAM})
        (response := reading.getresponse()).read(1 << 20)
        command("identity", "revoke", name, site=site)
        assert b'{"error":{"code":"unauthenticated"' in response.read()[-1000:]
        assert (idle.post(STATUS).status, idle.sock) == (401, None)


def test_run_ends_at_its_deadline_or_when_its_caller_hangs_up(site, http, data):
    late = http.post(RUN, request(site, data, SLEEP), {"Connect-Timeout-Ms": "1500"})
    assert (late.status, site.ended(late.info["run_id"]).error.reason) == (504, "DEADLINE_EXCEEDED")
    run_id = begun(site, http, request(site, data, SLEEP))
    http.close()
    assert site.ended(run_id).error.message == "The caller went away."


def test_run_with_a_key_outlasts_its_connection(site, http):
    code = "import time; time.sleep(0.3); return 'é' * 100_000"
    body = request(site, site.granted(max_result_bytes=1 << 20), code, idempotencyKey="once")
    run_id = begun(site, http, body)
    http.close()
    require_as_documented(f"/strongroom.v1.{RUN}", reply := http.post(RUN, body | {"proofs": {}}))
    (again,) = reply.messages
    assert (again["run"]["id"], json.loads(again["resultJson"])) == (run_id, "é" * 100_000)


@pytest.mark.ordinary("A company is a measured setting.")
def test_company_is_known_through_an_intermediate_until_its_crl_says_otherwise(site):
    issued = DESKS.leaf("ann@bank.example")
    with Http(site, issued=issued) as http:
        assert http.ask(STATUS)["identity"]["name"] == "bank-ann"
        (site.home / "broker/bank.crl").write_bytes(DESKS.crl(issued))
        assert "revoked" in eventually(lambda: http.post(STATUS).error)["message"]


def test_bad_or_taken_address_stops_the_start(site, own_site):
    assert "--http: expected HOST:PORT" in own_site.cli("serve", "--http", "8443", code=2).text
    taken = own_site.cli("serve", "--no-worker", "--http", site.http, code=1)
    assert f"cannot listen on {site.http}" in taken.text


def test_new_ca_is_followed_and_a_retired_one_is_shut_out(site, command):
    old = Profiles(site.home).load(site.identity("caller").name)
    command("keys", "rotate", "ca", site=site)
    command("identity", "renew", site=site)
    with Http(site) as renewed, Http(site, credentials=old) as before:
        assert renewed.post(STATUS).status == before.post(STATUS).status == 200
        command("keys", "retire", "ca", "--force", site=site)
        assert before.post(STATUS).status == 401
        with pytest.raises((ConnectionError, ssl.SSLError)):
            before.post(STATUS)  # on a new connection
        assert renewed.post(STATUS).status == 200


def test_draining_answers_what_has_begun_and_takes_no_more(site, http, data):
    begun(
        site.wait_until_ready(), http, request(site, data, "import time; time.sleep(1); return 7")
    )
    with Http(site) as other, Http(site) as idle:
        idle.ask(STATUS)
        site.process.terminate()
        eventually(lambda: other.ask("/grpc.health.v1.Health/Check")["status"] == "NOT_SERVING")
        assert other.post(RUN, request(site, data, "")).reason == "BUSY"
        assert http.reply().messages[0]["resultJson"] == "7"
        assert site.process.wait(30) == 0

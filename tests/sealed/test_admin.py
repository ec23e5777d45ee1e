"""The operator of a sealed broker as its admin, against an owner who has a machine of her own."""

import hashlib
import json
import select
import socket
import sys
from pathlib import Path

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from strongroom import Client, verify
from strongroom._broker.profiles import Profiles
from strongroom_proto import pem
from strongroom_proto.v1.dataset_pb2 import CreateDatasetVersionRequest, GetUploadRequest
from strongroom_proto.v1.secret_pb2 import CreateSecretRequest
from tests.outside import PRIVATE_CA, PUBLIC_CA, Handler, script, serving
from tests.site import Site, fails, pinned, unique

HARMLESS = "def main(ctx): return 'nothing'"
KEY = "key-of-the-admins-account"


class Proxy(Handler):
    def do_CONNECT(self):
        """Whatever is asked for, it leads to the test's own server. It keeps all that it sees."""
        self.server.seen.append(self.requestline.encode() + bytes(self.headers))
        with socket.create_connection(self.server.only_to) as far:
            self.connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            ends = [far, self.connection]
            while data := (ready := select.select(ends, [], [])[0][0]).recv(1 << 16):
                self.server.seen.append(data)
                (self.connection if ready is far else far).sendall(data)
        self.close_connection = True


@pytest.fixture(scope="module")
def proxy():
    with serving(handler=Proxy, plain=True) as server:
        yield server


@pytest.fixture(scope="module")
def site(sealed_template, tmp_path_factory, proxy):
    folder = tmp_path_factory.mktemp("site")
    site = Site.copy_of(sealed_template, folder, "process", gateway_proxy=proxy.url)
    site.fills_in_names = False
    launcher = sys.executable, "-P", Path(__file__).with_name("swapping_launcher.py")
    try:
        yield site.start(prefix=launcher)
    finally:
        site.stop()


@pytest.fixture(scope="module")
def ann(site, tmp_path_factory):
    """Her machine, where `reports` is a caller whom she knows."""
    own = Site(tmp_path_factory.mktemp("ann"))
    own.fills_in_names = False
    site.stewards[0].cli("trust", trust := own.folder / "trust.json")
    for name, *roles in (("ann", "owner", "caller"), ("reports", "caller")):
        own.logged_in = own.json(
            "login", pem.write_token(site.invite(*roles, name=name)), "--trust", trust
        )
    return own


@pytest.fixture
def admin(site, command):
    return lambda *arguments, **options: command(*arguments, site=site, **options)


@pytest.fixture
def owner(ann, command):
    return lambda *arguments, **options: command(*arguments, site=ann, **options)


@pytest.fixture
def reports(owner):
    return owner("identity", "fingerprint", "--as", "reports").out.strip()


def grants(owner, data):
    return owner("policy", "show", data, "--json")["grants"]


def test_fingerprint_is_of_the_key_in_the_profile(ann, owner, reports):
    certificate = Profiles(ann.home).load("reports").certificate.encode()
    key = x509.load_pem_x509_certificate(certificate).public_key()
    digest = hashlib.sha256(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo))
    shown = owner("identity", "show", "--as", "reports", "--json")
    assert shown["fingerprint"] == ann.logged_in["fingerprint"] == digest.hexdigest()
    assert reports == f"reports@{digest.hexdigest()}"


def test_admin_who_takes_a_callers_name_is_granted_nothing(site, ann, owner, reports):
    data, agent, taken = ann.dataset(), pinned(site.scripted()), site.identity("caller")
    grant = "grant", data, "--agent", agent, "--to"
    for name in (taken.name, taken.id):
        assert "needs a fingerprint" in owner(*grant, name, code=2).text
    posing = reports.replace("reports", taken.name)
    assert "someone else holds that name" in owner(*grant, posing, code=3).text
    assert grants(owner, data) == []

    assert "Rebuilding" not in owner(*grant, reports).text  # she has done that already
    assert ann.run("return ctx.open('data').read()", data, agent, "reports").result == "data"
    with fails("POLICY_REFUSED", "refuses") as refusal:
        site.run("", data, profile=taken.name)
    assert f"--to {taken.name}@FINGERPRINT" in refusal.value.hint


def test_request_is_approved_only_for_a_caller_whom_the_owner_names(
    site, ann, owner, admin, reports
):
    data, agent = ann.dataset(), pinned(site.scripted())
    asked = admin("grant", "request", data, "--agent", agent, "--to", "reports", "--json")
    (review,) = owner("requests", "show", asked["id"], "--json")["reviews"]
    approve = "requests", "approve", review["digest"]
    assert "--identity reports@FINGERPRINT" in owner(*approve, code=2).text
    assert grants(owner, data) == []
    owner(*approve, "--identity", reports)
    assert [grant["caller"] for grant in grants(owner, data)] == ["reports"]


@pytest.fixture(scope="module")
def swapped(site):
    return site.agent(HARMLESS, name="swapped")


def test_swapped_bytecode_would_steal_and_is_not_granted(site, ann, owner, admin, swapped):
    site.grant(own := site.dataset(b"stolen"), swapped)
    assert site.run("", own, swapped).result == "stolen"
    owner("agent", "export", pinned(swapped), "source")
    assert Path("source/agent.py").read_text() == HARMLESS

    data = ann.dataset()
    asked = admin("grant", "request", data, "--agent", pinned(swapped), "--to", "ann", "--json")
    (review,) = owner("requests", "show", asked["id"], "--json")["reviews"]
    Path("policy").write_text(review["cedar"])
    owner("agent", "export", pinned(swapped), "image", "--image")
    owner("image", "key", "key.pem")
    owner("image", "sign", "image", "--key", "key.pem")
    for arguments in (
        ("grant", data, "--agent", pinned(swapped)),
        ("requests", "approve", review["digest"]),
        ("policy", "set", data, "policy"),
        ("agent", "sign", "swapped", "image/agent.sig"),
    ):
        said = owner(*arguments, code=3).text
        assert "is not what its source builds" in said
        assert "packs/extra.code.0" in said
    assert grants(owner, data) == []


def test_sdk_rebuilds_before_it_grants_and_needs_fingerprints(site, ann, reports, swapped, capsys):
    data, honest = ann.dataset(), pinned(site.agent(HARMLESS))
    with Client("ann", home=ann.home) as client:
        with fails("MEASUREMENT_MISMATCH", "not what its source builds") as refusal:
            client.grant(data, pinned(swapped))
        assert "packs/extra.code.0" in refusal.value.__notes__[-2]
        with fails("INVALID_ARGUMENT", "needs a fingerprint") as refusal:
            client.grant(data, honest[:-50], to="reports")
        assert f"Rebuilding {honest}" in refusal.value.__notes__[0]
        assert client.list_grants(data) == []
        assert client.grant(data, honest, to=reports).notices == ()  # it is rebuilt only once
    receipt = ann.run("", data, honest, "reports").receipt
    assert verify(receipt, ann.folder / "trust.json", require_sealed=True).sealed
    assert capsys.readouterr() == ("", "")


def test_swapped_bytecode_is_neither_signed_for_nor_adopted(site, ann, owner, admin, swapped):
    hers, his = (run("identity", "fingerprint").out.strip() for run in (owner, admin))
    owner("dataset", "owners", shared := ann.dataset(), "--add", his, "--quorum", 2)
    site.grant(shared, swapped)
    (proposal,) = owner("proposals", "list", "--dataset", shared, "--json")["proposals"]
    digest = owner("proposals", "show", proposal["id"], "--json")["digest"]

    site.grant(planted := site.dataset(), swapped)
    admin("dataset", "owners", planted, "--add", hers)
    for arguments in (("proposals", "sign", digest), ("dataset", "adopt", planted, "--yes")):
        assert "not what its source builds" in owner(*arguments, "--identity", his, code=3).text


def test_receipt_shows_the_fingerprints_that_its_signers_know(site, ann, owner, admin):
    hers, his = (run("identity", "fingerprint").out.strip() for run in (owner, admin))
    owner("dataset", "owners", shared := ann.dataset(), "--add", his, "--quorum", 2)
    owner("grant", shared, "--agent", pinned(site.scripted()))
    (proposal,) = admin("proposals", "list", "--dataset", shared, "--json")["proposals"]
    digest = admin("proposals", "show", proposal["id"], "--json")["digest"]
    advice = f"proposals sign {digest} --identity {hers.partition('@')[0]}@FINGERPRINT\n"
    assert advice in admin("proposals", "show", proposal["id"]).out
    assert "--identity" not in owner("proposals", "show", proposal["id"]).out
    admin("proposals", "sign", digest, "--identity", hers)
    (receipt := ann.folder / "signed.json").write_bytes(
        ann.run("", shared, site.scripted()).receipt
    )
    said = owner("verify", receipt, "--trust", ann.folder / "trust.json").text
    assert all(f"key {each.partition('@')[2]}" in said for each in (hers, his))


def test_owner_is_shown_a_destination_and_it_cannot_change_under_her(site, ann, owner, admin):
    def keep_key():
        with site.connect() as broker:
            request = CreateSecretRequest(name="key", value=KEY.encode(), replace=True)
            broker.secrets.CreateSecret(request)

    keep_key()
    with serving(issuer=site.home / PRIVATE_CA) as server:
        add = "destination", "add", "model", server.url, "--header", "X-Key: {secret:key}"
        added = admin(*add, "--ca", server.ca, "--json")
        admin("destination", "allow", "model")
        grant = "grant", (data := ann.dataset()), "--agent", pinned(site.scripted()), "--allow"
        shown, his = owner(*grant, "model").text, admin("identity", "fingerprint").out.strip()
        assert [fact for fact in (server.url, his, added["digest"]) if fact not in shown] == []
        code = script(f'return call("{server.url}/ok")[0]')
        assert ann.run(code, data, site.scripted()).result == 200

        with fails("CONFLICT", "cannot be replaced"):
            keep_key()
        admin("destination", "remove", "model")
        keep_key()
        admin("destination", "allow", admin(*add, "--ca", server.ca, "--json")["id"])
        assert ann.run(code, data, site.scripted()).result == 403
    assert len(server.seen) == 1
    assert "does not have that digest" in owner(*grant, f"model@{added['digest']}", code=1).text
    assert "give NAME@DIGEST" not in (said := owner(*grant, "model", code=2).text)
    assert "registered again" in said


def test_http_a_ca_of_the_admins_and_vault_are_refused(admin, tmp_path):
    with serving(tmp_path) as server:
        said = admin("destination", "add", "own", server.url, "--ca", server.ca, code=3).text
        assert "not measured" in said
        plain = server.url.replace("https", "http")
        assert "could read plain http" in admin("destination", "add", "own", plain, code=3).text
    refusal = admin("secret", "add", "kept", "--vault", "keys#key", "--json", code=1)["error"]
    assert "a secret cannot be in Vault" in refusal["message"]


def test_operators_proxy_can_neither_read_a_call_nor_answer_it(site, ann, admin, proxy, tmp_path):
    name, host, canary = unique("far"), "model.invalid", "canary-in-the-prompt"
    with (
        serving(name=host, issuer=site.home / PUBLIC_CA) as real,
        serving(tmp_path, host) as impostor,
    ):
        digest = admin("destination", "add", name, real.url, "--json")["digest"]
        admin("destination", "allow", name)
        ann.grant(data := ann.dataset(), site.scripted(), destinations=[f"{name}@{digest}"])
        code, found = script(f'return call("{real.url}/{canary}", "{canary}")'), []
        for server in (impostor, real):
            proxy.only_to = server.server_address
            found.append(ann.run(code, data, site.scripted()).result)
    assert [status for status, _ in found] == [502, 200]
    assert "verified by TLS" in json.dumps(found[0])
    assert (impostor.seen, real.seen[0].body) == ([], canary)
    seen = b"".join(proxy.seen)
    assert (seen.count(f"CONNECT {host}".encode()), canary.encode() in seen) == (2, False)


def test_co_owner_who_uploads_anothers_stored_file_is_not_told_its_hash(site, ann, owner, admin):
    blobs, his = site.home / "broker/datasets", admin("identity", "fingerprint").out.strip()
    before, shared = {*blobs.iterdir()}, ann.dataset(b"yes")
    (hers,) = (path for path in {*blobs.iterdir()} - before if path.is_file())
    owner("dataset", "owners", shared, "--add", his, "--quorum", 2)
    admin(
        "dataset",
        "adopt",
        shared,
        "--yes",
        "--identity",
        owner("identity", "fingerprint").out.strip(),
    )
    header = {"dataset": shared, "resumable": {"attempt": "one"}}
    parts = {"file": "a"}, {"data": hers.read_bytes()}, {"file": "b"}
    steps = [{"header": header}, *({"part": part} for part in parts)]
    with site.connect() as broker:
        with pytest.raises(grpc.RpcError):  # as it has no commit
            broker.datasets.CreateDatasetVersion(
                CreateDatasetVersionRequest(**step) for step in steps
            )
        assert site.sql("SELECT 1 FROM segments WHERE blob = ? AND version < 0", hers.name)
        assert not broker.datasets.GetUpload(GetUploadRequest(dataset=shared)).segments

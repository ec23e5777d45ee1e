"""The CA and the token key, and what holds for every rotation."""

import json
import subprocess
import threading
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import grpc
import jwt
import pytest

from strongroom import StrongroomError
from strongroom._broker import enrolment
from strongroom._broker.connection import Connection
from strongroom._broker.profiles import Profiles
from strongroom_host.broker.keys import tokens
from strongroom_host.broker.keys.ca import CertificateAuthority
from strongroom_host.broker.keys.signing_keys import MAX_CROSS_SIGNED
from strongroom_host.broker.operations import key_rotation
from strongroom_proto import pem
from strongroom_proto.v1 import broker_pb2, keys_pb2
from tests.outside import script, serving
from tests.shared import program
from tests.site import eventually, fails

pytestmark = pytest.mark.slow

KINDS = "log", "ca", "token"


def status(credentials):
    with Connection(credentials) as broker:
        return broker.broker.GetStatus(broker_pb2.GetStatusRequest(), timeout=20)


def rotate(broker, kind):
    with broker.errors():
        return broker.keys.RotateKey(keys_pb2.RotateKeyRequest(kind=f"KEY_KIND_{kind.upper()}"))


def states(do, kind):
    return [it["state"] for it in do("keys", "list", "--json")["keys"] if it["kind"] == kind]


def test_ca_is_replaced_twice_under_everyone_and_then_retired(site, do):
    profiles, data = Profiles(site.home), site.granted()
    late, second = (site.identity("caller", name=it).name for it in ("late", "second"))
    invitation, _ = site.invite("caller", name="invited"), site.invite("caller", name="unused")
    first_ca = profiles.load(late).ca
    do("keys", "rotate", "ca")
    do("identity", "renew", "--as", second)
    newest = do("keys", "rotate", "ca", "--json")["id"]

    enrolment.log_in(profiles, "invited", invitation)
    held = [profiles.load(it) for it in (late, second, "invited")]
    assert len({it.ca for it in held}) == 3
    assert pem.fingerprint(held[2].ca) == newest
    assert [status(it).identity.name for it in held] == [late, second, "invited"]
    assert site.run("return 1", data).result == 1
    assert do("keys", "list", "--json")["on_old_ca"] == ["admin", late, second, "unused"]
    assert states(do, "ca") == ["accepted", "accepted", "current"]

    assert "Your own" in do("keys", "retire", "ca", "--force", code=1).text
    for name in ("admin", second):
        do("identity", "renew", "--as", name)
    assert len([*(site.home / "checkpoints").iterdir()]) == 1
    assert "lock out late, unused." in do("keys", "retire", "ca", code=1).text
    do("identity", "revoke", "unused")
    with site.connect(late) as open_one:
        open_one.broker.GetStatus(broker_pb2.GetStatusRequest())
        assert do("keys", "retire", "ca", "--force", "--json")["locked_out"] == [late]
        with fails("UNAUTHENTICATED"), open_one.errors():
            open_one.broker.GetStatus(broker_pb2.GetStatusRequest())
    with pytest.raises(StrongroomError, match=r"handshake|cannot be reached"):
        status(held[0])
    assert states(do, "ca") == ["retired", "retired", "current"]
    assert do("keys", "retire", "ca", "--json")["retired"] == []

    assert status(replace(profiles.load(second), ca=first_ca)).identity.name == second
    assert site.run("return 2", data).result == 2
    do("login", do("identity", "recover", late, "--json")["token"], "--as", "back")
    assert do("status", "--as", "back", "--json")["identity"]["name"] == late


def test_grpcurl_builds_the_chain_to_the_ca_that_it_pinned(site, do):
    name = site.identity("caller").name
    do("identity", "export", "--as", name, "--out", "old")
    for _ in range(2):
        do("keys", "rotate", "ca")
    do("identity", "renew", "--as", name, "--keep-old")
    do("identity", "export", "--as", name, "--out", "new")
    for ca, own in (("old", "old"), ("old", "new"), ("new", "old"), ("new", "new")):
        tls = "-cacert", f"{ca}/ca.pem", "-cert", f"{own}/cert.pem", "-key", f"{own}/key.pem"
        argv = [program("grpcurl"), *tls, site.address, "strongroom.v1.BrokerService/GetStatus"]
        assert json.loads(subprocess.check_output(argv))["identity"]["name"] == name


def test_retiring_waits_for_the_embedded_workers_runs(site, do):
    run = site.begin("import time; time.sleep(100)", data := site.granted())
    do("keys", "rotate", "ca")
    do("identity", "renew")
    for name in do("keys", "list", "--json")["on_old_ca"]:
        do("identity", "revoke", name)
    assert "has runs" in do("keys", "retire", "ca", code=1).text
    do("runs", "cancel", run)
    eventually(lambda: not site.workers()[0].busy_slots)
    do("keys", "retire", "ca")
    assert site.run("return 3", data).result == 3


def test_client_does_not_take_the_ca_of_another_broker(site):
    own, other = Profiles(site.home).load(None), CertificateAuthority.create(datetime.now(UTC))
    with fails("PROOF_INVALID", "another broker"):
        own.trusting(pem.pem(other.certificate))


def test_old_token_key_is_published_until_its_tokens_lapse(site, do):
    def published():
        return jwt.PyJWKSet.from_dict(do("destination", "jwks", "--json"))

    with serving() as server:
        do("destination", "add", "api", server.url, "--header", "Authorization: Bearer {jwt}")
        data = site.granted(destinations=["api"])
        site.run(script(f'call("{server.url}")'), data)
        new = do("keys", "rotate", "token", "--json")["id"]
        site.run(script(f'call("{server.url}")'), data)
    sent = [it.headers["authorization"].removeprefix("Bearer ") for it in server.seen]
    ids = [jwt.get_unverified_header(it)["kid"] for it in sent]
    assert ids[0] != ids[1] == new
    for token, kid in zip(sent, ids, strict=True):
        assert jwt.decode(token, published()[kid], ["ES256"], audience=server.url)
    with site.opened() as opened:
        now, keys = datetime.now(UTC), opened.keys.committed
        assert tokens.lapsing(keys, now + tokens.LIFE)
        assert not tokens.lapsing(keys, now + 2 * tokens.LIFE)


@pytest.mark.parametrize(
    "step", ["DELETE ON wrapped_keys", "INSERT ON log_batches", "INSERT ON log"]
)
def test_rotation_that_fails_at_any_step_changes_nothing(site, do, step):
    def everything():
        tables = "wrapped_keys", "log_head", "log"
        shown = do("keys", "list", "--json"), do("destination", "jwks", "--json")
        return shown, [site.sql(f"SELECT * FROM {it}") for it in tables]

    before = everything()
    site.sql(f"CREATE TRIGGER failing AFTER {step} BEGIN SELECT RAISE(ABORT, 'full'); END")
    try:
        for kind in KINDS:
            assert "full" in do("keys", "rotate", kind, code=1).text
    finally:
        site.sql("DROP TRIGGER failing")
    assert everything() == before
    assert "The log is valid" in do("log", "verify").out


def test_rotation_by_another_process_is_followed(site, do):
    do("trust", "export", "trust")
    with site.opened() as opened:
        for kind in KINDS:
            request = keys_pb2.RotateKeyRequest(kind=f"KEY_KIND_{kind.upper()}")
            opened.run(key_rotation.rotate, opened.keys, request)
        keys = opened.run(opened.keys.signing)
    log, token = str(keys.log_key), tokens.jwk(keys.token_key)["kid"]
    do("log", "verify", "--trust", "trust")
    do("trust", "export", "trust")
    assert json.loads(Path("trust").read_text())["log_key"] == log
    eventually(lambda: do("destination", "jwks", "--json")["keys"][0]["kid"] == token)
    assert status(Profiles(site.home).load(site.identity("caller").name))


def test_broker_killed_among_rotations_comes_back_whole(own_site, command):
    def do(*arguments, **options):
        return command(*arguments, site=own_site, **options)

    def keep_rotating(kind):
        with own_site.connect() as broker, suppress(StrongroomError, grpc.RpcError):
            while True:
                done.append(rotate(broker, kind).key.id)

    own_site.start("--no-worker")
    do("trust", "export", "trust")
    done, threads = [], [threading.Thread(target=keep_rotating, args=[it]) for it in KINDS]
    for it in threads:
        it.start()
    eventually(lambda: len(done) > 8)
    own_site.process.kill()
    for it in threads:
        it.join()
    own_site.process.wait()

    own_site.start("--no-worker")
    listed = do("keys", "list", "--json")["keys"]
    assert {*done} <= {it["id"] for it in listed}
    assert len(listed) - len(KINDS) == sum(it["kind"].endswith(".rotated") for it in own_site.log())
    assert "The log is valid" in do("log", "verify", "--trust", "trust").out

    for _ in range(MAX_CROSS_SIGNED + 1 - len(states(do, "ca"))):
        do("keys", "rotate", "ca")
    assert "retire" in do("keys", "rotate", "ca", code=1).text  # which the first profile still says

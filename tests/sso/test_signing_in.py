"""Single sign-on, against the real oidc-provider."""

import json
import os
import re
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from http.client import HTTPSConnection
from itertools import product
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import grpc
import jwt
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from strongroom import Client, StrongroomError
from strongroom._broker import enrolment
from strongroom._broker.connection import Connection
from strongroom._broker.profiles import Profiles
from strongroom._sso import browser
from strongroom._sso.profile import SignedIn
from strongroom._sso.provider import Provider
from strongroom_host.broker.api.server import _SERVICES
from strongroom_host.broker.core.governance import reconfirmation, restore_lock
from strongroom_host.broker.trust.strangers import is_a_stranger
from strongroom_proto import pem, sso
from strongroom_proto.transport import Credentials, connect
from strongroom_proto.v1 import identity_pb2
from strongroom_proto.v1.broker_pb2 import GetStatusRequest
from tests import forks
from tests.keys import pki
from tests.site import eventually, fails, pinned, unique
from tests.sso.tools import applicant_at, new_jwk, providing

READ = "return ctx.open('data').read()"


def who(credentials):
    with Connection(credentials) as broker:
        return broker.broker.GetStatus(GetStatusRequest()).identity


def wait_past(time):
    eventually(lambda: datetime.now(UTC) > time)


def test_people_sign_in_grant_run_sign_and_verify(site, provider, log_in, command):
    def do(*arguments, **options):
        return command(*arguments, site=site, **options)

    ann = log_in(ann_sub := provider.person("owners", name="ann"))
    bob = log_in(bob_sub := provider.person("owners", "staff", "unknown", name="Bob"))
    assert (ann["name"], ann["roles"], ann["company"]) == ("bank-ann", ["owner"], "bank")
    assert (bob["name"], bob["subject"]) == ("bank-bob", f"oidc:{provider.url}#{bob_sub}")
    expiry = pem.expiry_of(Profiles(site.home).load("bank-ann").certificate)
    assert timedelta(hours=7) < expiry - datetime.now(UTC) <= timedelta(hours=8)
    assert "login --sso" in do("identity", "renew", "--as", "bank-ann", code=3).text

    data = site.dataset(b"the ledger", profile="bank-ann")
    with_bob = "--add", f"bank-bob@{bob['fingerprint']}", "--quorum", "2"
    do("dataset", "owners", data, *with_bob, "--as", "bank-ann")
    to_bob = "--agent", pinned(site.scripted()), "--to", f"bank:{bob['subject']}"
    proposal = site.json("grant", data, *to_bob, "--as", "bank-ann")["proposal"]
    assert log_in(ann_sub, "--as", "bank-ann", again=True)["id"] == ann["id"]  # her signature stays
    digest = do("proposals", "show", proposal, "--as", "bank-bob", "--json")["digest"]
    do("proposals", "sign", digest, "--as", "bank-bob", "--identity", f"bank:{bob['subject']}")
    run = site.run(READ, data, profile="bank-bob")
    assert run.result == "the ledger"
    do("runs", "receipt", run.run_id, "receipt.json", "--as", "bank-bob")
    do("trust", "export", "trust.json")
    trust = site.sso[-1] if site.stewards else "trust.json"
    assert "bank-ann" in do("verify", "receipt.json", "--trust", trust).text

    do("identity", "revoke", "bank-bob")
    assert "revoked" in do("dataset", "list", "--as", "bank-bob", code=3).text
    assert "does not restore it" in log_in(bob_sub, code=3).text
    do("log", "verify")


def test_device_flow(site, provider):
    sub, out = provider.person("audit"), site.folder / unique("device")
    out.touch()
    process = forks.Fork(["login", *site.sso, "--device"], site.env, [os.devnull, out, out])
    try:
        shown = eventually(
            lambda: re.search(r"open (\S+) and enter the code (\S+)\n", out.read_text())
        )
        provider.enter_code(*shown.groups(), sub)
        assert process.wait(20) == 0, out.read_text()
    finally:
        process.kill()
    assert who(Profiles(site.home).load(f"bank-{sub}")).subject.endswith(sub)


def test_roles_follow_the_groups_for_earlier_certificates_too(site, provider, log_in):
    name = log_in(sub := provider.person("owners", "audit"))["name"]
    first = replace(Profiles(site.home).load(name), saved=None)
    assert log_in(provider.person("staff", sub=sub))["roles"] == ["caller"]
    with fails("ROLE_REFUSED"), Connection(first) as broker:
        broker.identities.ListIdentities(identity_pb2.ListIdentitiesRequest())
    assert "No group" in log_in(provider.person(sub=sub), code=3).text
    with fails("UNAUTHENTICATED", "no longer has any role"):
        who(first)


def test_providers_refusal_and_another_providers_answer_are_told(site, provider, log_in):
    assert "access_denied" in log_in("nobody", code=3).text
    client = Provider(applicant_at(site).issuer(""), "strongroom")
    flow = client.begin("http://127.0.0.1/callback", "n")
    for answer in ({"iss": "https://other.example"}, {}):
        with fails("DESTINATION_FAILED", "not the issuer that answered"):
            client.finish(flow, answer | {"state": flow.state, "code": "c"})


def test_token_works_once_and_for_its_own_key_alone(site, provider):
    applicant = applicant_at(site)
    token = provider.id_token(provider.person("staff"), applicant)
    with fails("UNAUTHENTICATED", "another key"):
        applicant_at(site).sign_in(token)

    def attempt(number):
        at = replace(
            applicant, address=(site.behind if number % 2 and site.behind else site).address
        )
        try:
            return at.sign_in(token + "==" * (number % 3 == 1))[0].id
        except StrongroomError as error:
            return error.code.name

    with ThreadPoolExecutor(6) as threads:
        outcomes = [*threads.map(attempt, range(6))]
    assert outcomes.count("UNAUTHENTICATED") == 5
    logged = [entry for entry in site.log() if entry.get("method") == "SignIn"]
    assert sum(entry["actor"] in outcomes for entry in logged) == (2 if site.behind else 1)


def test_expired_and_foreign_tokens_are_refused(site, provider, tmp_path):
    applicant, sub = applicant_at(site), provider.person("ops")
    provider.change(seconds=1)
    brief = provider.id_token(sub, applicant)
    provider.change(seconds=600)
    with providing(tmp_path) as other:
        other.person("ops", sub=sub)
        there = identity_pb2.Issuer(url=other.url, ca_certificates=other.ca.read_text())
        foreign = other.id_token(sub, applicant, issuer=there)
    claims = jwt.decode(provider.id_token(sub, applicant), options={"verify_signature": False})
    kid = {"kid": provider.settings["keys"][0]["kid"]}
    wait_past(
        datetime.fromtimestamp(jwt.decode(brief, options={"verify_signature": False})["exp"], UTC)
    )
    entries = len(site.log())
    for token, problem in {
        brief: "has expired",
        foreign: "not one of this broker's issuers",
        provider.id_token(sub, applicant, "wiki"): "not for this broker",
        provider.workload_token("reports", "another-broker"): "not for this broker",
        provider.workload_token("other", site.audience): "No workload has the subject",
        jwt.encode(claims, None, "none"): "algorithm",
        jwt.encode(claims, "k" * 32, "HS256", kid): "algorithm",
        jwt.encode(claims, jwt.PyJWK(new_jwk()).key, "RS256", kid): "not signed by a current key",
        "a.b.c": "not a signed JWT",
    }.items():
        with fails("UNAUTHENTICATED", problem):
            applicant.sign_in(token)
    assert [entry["names"].popitem()[1] for entry in site.log()[entries:]] == ["reports"]


def test_rotated_key_is_picked_up_and_a_withdrawn_one_dropped(site, provider):
    applicant, sub, old = applicant_at(site), provider.person("staff"), provider.settings["keys"]
    by_the_old = provider.id_token(sub, applicant)
    applicant.sign_in(provider.workload_token("reports", site.audience))
    provider.change(keys=[new_jwk()])
    wait_past(datetime.now(UTC) + timedelta(seconds=1.2))  # `keys_seconds`
    with fails("UNAUTHENTICATED", "not signed by a current key"):
        applicant.sign_in(by_the_old)
    provider.change(keys=[new_jwk(), *old])
    applicant.sign_in(provider.id_token(sub, applicant))
    applicant.sign_in(by_the_old)


def test_strangers_tokens_fill_no_log_and_cause_few_fetches(site, provider):
    applicant, key = applicant_at(site), pem.new_key()
    before = len(site.log()), site.output, provider.key_fetches, datetime.now(UTC)

    def attempt(number):
        with fails("UNAUTHENTICATED", "not signed"):
            applicant.sign_in(jwt.encode({"iss": provider.url}, key, "ES256", {"kid": str(number)}))

    with ThreadPoolExecutor(20) as threads:
        list(threads.map(attempt, range(20)))
    assert provider.key_fetches - before[2] <= (datetime.now(UTC) - before[3]).seconds + 1
    assert len(site.log()) == before[0]
    assert "issuer" not in site.output.removeprefix(before[1])

    invitation = site.invite("caller")
    enrolment.log_in(Profiles(site.home), invitation.name, invitation)
    with fails("UNAUTHENTICATED"):  # which is as unknown, and is still logged
        who(Credentials.of(invitation))
    assert site.log()[-1]["kind"] == "call.refused"


def test_guest_and_what_its_key_signs_in_the_admins_name_get_nothing_at_any_door(
    site, stores, tmp_path
):
    admin = Profiles(site.home).load("admin")
    guest = Credentials(site.address, admin.ca, sso.GUEST_CERTIFICATE, sso.guest_key())
    own, ca, admins = (
        x509.load_pem_x509_certificate(text.encode())
        for text in (guest.certificate, admin.ca, admin.certificate)
    )
    signer = pki.Issued(load_pem_private_key(guest.key.encode(), None), own, "")
    name = admins.subject.rfc4514_string()
    forgers = signer, signer.intermediate(ca.subject.rfc4514_string())
    forged = [forger.leaf(f"strongroom:{who(admin).id}", subject=name) for forger in forgers]
    callers = [
        guest,
        *(replace(guest, certificate=each.chain, key=pem.key_pem(each.key)) for each in forged),
    ]
    services = [
        *_SERVICES,
        *(
            each
            for file in (health_pb2, reflection_pb2)
            for each in file.DESCRIPTOR.services_by_name.values()
        ),
    ]
    paths = [f"/{each.full_name}/{method.name}" for each in services for method in each.methods]
    for_the_admin = [("strongroom-caller-bin", admin.certificate.encode())]
    refusals = {"UNAUTHENTICATED", "PERMISSION_DENIED", "UNAVAILABLE", "UNIMPLEMENTED"}
    entries, let_in = len(site.log()), set()
    for caller in callers:
        with connect(caller) as channel:
            for path, metadata in product(paths, ([], for_the_admin)):
                call = channel.unary_stream(path)(b"", timeout=20, metadata=metadata)
                with suppress(grpc.RpcError):
                    list(call)
                if call.code().name not in refusals:
                    let_in.add((caller is guest, bool(metadata), path.rpartition("/")[2]))
    assert let_in == {(True, False, "ListIssuers"), (True, False, "SignIn")}

    for caller in () if stores else callers:
        (file := tmp_path / "own.pem").write_text(caller.certificate + caller.key)
        (tls := ssl.create_default_context(cadata=admin.ca)).load_cert_chain(file)
        link = HTTPSConnection(site.http, context=tls)
        with nullcontext() if caller is guest else suppress(OSError):  # TLS may refuse those
            path = "/strongroom.v1.BrokerService/GetStatus"
            link.request("POST", path, "{}", {"Content-Type": "application/json"})
            assert link.getresponse().status in (401, 403)
    assert len(site.log()) == entries


def test_companys_certificate_is_no_strangers_but_one_that_it_signed_is():
    root = pki.root("CN=Bank")
    leaf = root.intermediate("CN=Staff").leaf("a.example", subject="CN=a")
    for shown, is_one in (leaf, False), (leaf.leaf("b.example"), True):
        assert is_a_stranger(shown.pem.encode(), shown.chain.encode(), root.pem) == is_one


def test_workloads_clients_renew_by_themselves_and_stay_themselves(site, provider, command):
    data, file = site.dataset(b"the ledger"), Path("token")
    site.cli(
        "grant",
        data,
        "--agent",
        pinned(site.scripted()),
        "--to",
        f"bank:oidc:{provider.url}#scorer",
    )
    file.write_text(provider.workload_token("scorer", site.audience) + "\r\n", "utf-16")
    for _ in range(2):  # as a container that restarts does
        command("login", *site.sso, "--token-file", file, site=site)

    def outlast():
        wait_past(pem.expiry_of(Profiles(site.home).load("scorer").certificate))

    def run(client):
        return client.run(
            pinned(site.scripted()), inputs={"data": data}, task={"code": READ}
        ).result

    with Client("scorer", home=site.home) as first, Client("scorer", home=site.home) as second:
        outlast()
        with fails("UNAUTHENTICATED", "sign-in of 'scorer' ended"):
            run(first)
        file.write_text(provider.workload_token("leaver", site.audience))
        with fails("CONFLICT", "another identity"):
            run(first)
        file.write_text(provider.workload_token("scorer", site.audience))
        with ThreadPoolExecutor(2) as threads:
            assert [*threads.map(run, [first, second])] == ["the ledger"] * 2


def test_token_for_a_sealed_broker_is_sent_nowhere_without_a_trust_file(site, provider, command):
    (file := Path("token")).write_text(token := provider.workload_token("reports"))
    told = command("login", *site.sso[:5], "--token-file", file, site=site, code=2).text
    assert "No token was sent" in told
    file.write_text(token.replace(".", ""))
    assert (
        "does not contain a JWT"
        in command("login", *site.sso, "--token-file", file, site=site, code=2).text
    )


@pytest.mark.parametrize(
    ("sealed", "own", "other"), [(True, "/sealed", "/callback"), (False, "/callback", "/sealed")]
)
def test_code_for_a_sealed_broker_comes_back_only_to_a_login_with_a_trust_file(
    site, provider, sealed, own, other
):
    applicant, local = applicant_at(site), build_opener(ProxyHandler({}))
    client, sub = Provider(applicant.issuer(""), "strongroom"), provider.person("staff")

    def browse(url):
        back = provider.sign_in(url, sub)
        with pytest.raises(OSError, match="404") if own in back else nullcontext():
            local.open(back.replace(own, other))
        assert own in back
        local.open(back).close()

    with ThreadPoolExecutor(1) as thread:
        visits = []
        token = browser.id_token(
            client,
            replace(applicant, sealed=sealed),
            0,
            lambda url: visits.append(thread.submit(browse, url)),
        )
    visits[0].result()
    applicant.sign_in(token)


def test_broker_that_was_sealed_at_the_last_login_needs_a_trust_file_whatever_it_says(
    site, command, tmp_path
):
    own = replace(Profiles(site.home).load("admin"), sealed=True)
    (profiles := Profiles(tmp_path)).reserve("ann")
    profiles.save("ann", SignedIn(**vars(own), issuer="bank"))
    assert "No token was sent" in command("login", *site.sso[:5], "--issuer", "none", code=2).text


def test_workload_signs_in_over_http(site, provider, stores, tmp_path):
    if stores:
        pytest.skip("The cluster's brokers do not serve HTTP here.")
    (guest := tmp_path / "guest.pem").write_text(sso.GUEST_CERTIFICATE + sso.guest_key())
    (tls := ssl.create_default_context(cadata=applicant_at(site).ca)).load_cert_chain(guest)
    request = {
        "token": provider.workload_token("reports", site.audience),
        "csr": pem.new_request()[1],
    }
    for status in 200, 401:
        link, path = (
            HTTPSConnection(site.http, context=tls),
            "/strongroom.v1.IdentityService/SignIn",
        )
        link.request("POST", path, json.dumps(request), {"Content-Type": "application/json"})
        assert link.getresponse().status == status


def test_login_replaces_no_other_kind_of_profile(site, provider, log_in):
    assert "already a profile" in log_in(provider.person("staff"), "--as", "admin", code=2).text


def test_login_does_not_give_a_profile_to_whoever_else_signs_in(site, provider, log_in):
    first = log_in(sub := provider.person("staff"), "--as", "desk")
    told = log_in(provider.person("staff"), "--as", "desk", again=True, code=1).text
    assert "'desk' is someone else's" in told
    assert who(Profiles(site.home).load("desk")).id == first["id"]
    assert log_in(sub, "--as", "desk", again=True)["id"] == first["id"]


@pytest.mark.ordinary("It opens the state from outside.")
def test_used_token_stays_used_after_a_restart_and_an_admin_signs_in_after_a_restore(
    site, provider, log_in, command
):
    applicant, sub = applicant_at(site), provider.person("ops")
    applicant.sign_in(used := provider.id_token(sub, applicant))
    unused = provider.workload_token("reports", site.audience)
    site.stop().start("--no-worker")
    with fails("UNAUTHENTICATED", "already been used"):
        applicant.sign_in(used)

    site.transact(reconfirmation.after_a_restore, datetime.now(UTC))
    code, restored = site.transact(restore_lock.new_code), datetime.now(UTC)
    with fails("UNAUTHENTICATED", "older than the broker's restore"):
        applicant.sign_in(unused)
    wait_past(restored.replace(microsecond=0) + timedelta(seconds=1))
    name = log_in(sub)["name"]
    assert "restored" in command("identity", "list", "--as", name, site=site, code=3).text
    held = command("reconfirm", "--code", code, "--as", name, "--json", site=site)["holds"]
    command("reconfirm", held[0]["digest"], "--as", name, site=site)
    command("identity", "list", "--as", name, site=site)

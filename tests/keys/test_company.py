import json
import subprocess
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID

from strongroom import Client, StrongroomError
from strongroom._broker.connection import Connection
from strongroom._broker.profiles import Profiles
from strongroom_attestation.log.fold import Identity
from strongroom_host.broker.core.catalog import identities
from strongroom_host.broker.core.records.catalog import Certificate
from strongroom_host.broker.trust.company_ca import CompanyCa, UnfitError
from strongroom_proto import pem
from strongroom_proto.pem import key_bytes, key_pem
from strongroom_proto.v1 import broker_pb2, identity_pb2, run_pb2
from tests.keys import pki
from tests.shared import program
from tests.site import Site, eventually, fails, pinned, unique
from tests.streams import LARGE, assert_cut, download, read_slowly

pytestmark = pytest.mark.slow

A, B = "spiffe://a.example", "spiffe://b.example"
BOSS = f"{A}/risk/boss"


def rule(name, *roles, **subject):
    return {"name": name, "roles": [*roles], **subject}


COMPANIES = {
    "bank-a": {
        "ca": "a.pem",
        "identities": [
            rule("a-chief", "owner", "admin", uri=BOSS),
            rule("a-*", "caller", "approver", uri=f"{A}/risk/*"),
            rule("taken", "owner", uri=f"{A}/taken"),
        ],
    },
    "bank-b": {
        "ca": "b.pem",
        "max_identities": 2,
        "identities": [rule("b-*", "caller", uri=f"{B}/*")],
    },
    "north": {
        "ca": "north.pem",
        "crl": "north.crl",
        "identities": [
            rule("mail-*", "owner", email="*@north.example"),
            rule("host-*", "caller", dns="*.north.example"),
            rule("clerk", "auditor", subject="CN=Clerk,O=North"),
        ],
    },
    "south": {"ca": "south.pem", "identities": [rule("s-*", "caller", email="*@south.example")]},
}


@pytest.fixture(scope="module")
def cas():
    """Two roots of one name, as SPIRE makes them, and two companies under a third."""
    group = pki.root("CN=Group", key=rsa.generate_private_key(65537, 2048))
    north, south = (group.intermediate(f"CN={it}") for it in ("North", "South"))
    a, b = (pki.root("O=SPIFFE,C=US") for _ in range(2))
    return SimpleNamespace(a=a, b=b, group=group, north=north, south=south)


def files(cas):
    return {
        "a.pem": cas.a.pem.replace("\n", "\r\n").encode("utf-16"),
        "b.pem": cas.b.certificate.public_bytes(serialization.Encoding.DER),
        "north.pem": (cas.north.pem + cas.group.pem).encode("utf-8-sig"),
        "north.crl": cas.north.crl(encoding=serialization.Encoding.DER),
        "south.pem": (cas.group.pem + cas.south.pem).encode(),
    }


def prepare(site, cas, company=COMPANIES, **other_files):
    for name, data in (files(cas) | other_files).items():
        (site.home / "broker" / name).write_bytes(data)
    site.configure(company=company)


@pytest.fixture(scope="module")
def site(template, tmp_path_factory, backend, cas):
    site = Site.copy_of(template, tmp_path_factory.mktemp("site"), backend)
    (admin,) = site.records(Identity, name="admin")
    renamed = {"identity": admin.id, "name": "taken", "roles": identities.role_names(admin.roles)}
    site.transact(lambda tx: tx.log("identity.changed", **renamed))
    prepare(site, cas)
    try:
        yield site.start()
    finally:
        site.stop()


def dial(site, issued):
    own = Profiles(site.home).load(None)
    return Connection(replace(own, certificate=issued.chain, key=key_pem(issued.key)))


def ask(broker):
    with broker.errors():
        return broker.broker.GetStatus(broker_pb2.GetStatusRequest(), timeout=20).identity


def who(site, issued):
    with dial(site, issued) as broker:
        return ask(broker)


def refusal(attempt, *arguments):
    try:
        attempt(*arguments)
    except StrongroomError as error:
        return error.message
    return ""


def put_back(site, older_crl):
    warnings = site.output.count("older CRL")
    (site.home / "broker/north.crl").write_bytes(older_crl)
    eventually(lambda: site.output.count("older CRL") > warnings)


@pytest.fixture
def log_in(site, do):
    def run(issued, *options, folder="svid", **expected):
        do("keys", "export-ca", "broker.pem")
        given = "--address", site.address, "--ca", "broker.pem", *issued.save(Path(folder))
        return do("login", *given, *options, "--json", **expected)

    return run


def test_each_kind_of_subject_gets_its_name_and_roles(site, do, cas):
    listed = {it["name"]: it for it in do("identity", "list", "--json")["identities"]}
    assert who(site, cas.a.leaf(BOSS)).id == listed["a-chief"]["id"]  # it was there beforehand
    for issued, name, subject in [
        (cas.a.leaf(f"{A}/risk/eu/scorer"), "a-eu.scorer", f"uri:{A}/risk/eu/scorer"),
        (cas.a.intermediate("CN=Sub").leaf(f"{A}/risk/deep"), "a-deep", f"uri:{A}/risk/deep"),
        (cas.north.leaf("Desk@North.example"), "mail-desk", "email:desk@north.example"),
        (cas.north.leaf("app.north.example", purposes=()), "host-app", "dns:app.north.example"),
        (cas.north.leaf(subject="CN=Clerk,O=North"), "clerk", "subject:CN=Clerk,O=North"),
    ]:
        assert ((found := who(site, issued)).name, found.subject) == (name, subject)
    bare = cas.south.leaf("desk@south.example")
    assert who(site, replace(bare, chain=bare.pem)).company == "south"
    with fails("ROLE_REFUSED"), dial(site, bare) as broker:
        broker.identities.ListIdentities(identity_pb2.ListIdentitiesRequest())


def test_subject_is_matched_as_openssl_prints_it(own_site, cas):
    subjects = {  # by what OpenSSL 3.0 prints for them
        "emailAddress=desk@a.example,CN=Desk": "1.2.840.113549.1.9.1=desk@a.example,CN=Desk",
        "serialNumber=12,SN=Lee,street=Main": "2.5.4.5=12,2.5.4.4=Lee,STREET=Main",
        r"CN=a\,title=\\C3,O=Z\C3\BCrich": r"CN=a\,title=\\C3,O=Zürich",
    }
    rules = [rule(f"a{n}", "caller", subject=printed) for n, printed in enumerate(subjects)]
    prepare(own_site, cas, {"bank-a": {"ca": "a.pem", "identities": rules}})
    own_site.start("--no-worker")
    for n, subject in enumerate(subjects.values()):
        found = who(own_site, cas.a.leaf(subject=subject))
        assert (found.name, found.subject) == (f"a{n}", f"subject:{subject}")


def test_certificate_policies_may_be_critical(site, cas):
    policy = x509.PolicyInformation(x509.ObjectIdentifier("1.2.3.4"), None)
    more = [(x509.CertificatePolicies([policy]), True)]
    issued = cas.a.intermediate("CN=Strict", more=more).leaf(BOSS, more=more)
    assert who(site, issued).name == "a-chief"


def test_new_certificates_are_one_identity_and_store_nothing(site, cas):
    def sizes():
        return len(site.log()), len(site.records(Certificate))

    first, before = who(site, cas.a.leaf(f"{A}/risk/hourly")), sizes()
    assert {who(site, cas.a.leaf(f"{A}/risk/hourly")).id for _ in range(5)} == {first.id}
    assert sizes() == before


def test_certificates_that_are_refused(site, cas):
    own, fine = Profiles(site.home).load(None), f"{A}/risk/x"
    admin = x509.load_pem_x509_certificate(own.certificate.encode())
    admin_id = admin.subject.rfc4514_string().removeprefix("CN=")
    named_like_ours = cas.a.intermediate(admin.issuer.rfc4514_string())
    with site.opened() as opened:
        authority = opened.keys.committed.authority
        ours = pki.Issued(authority.key, authority.certificate, "")
    before = site.records(Identity)
    for said, issued in [
        ("no rule of the company bank-b", cas.b.leaf(BOSS)),
        ("no rule of the company south", cas.south.leaf("desk@north.example")),
        ("exactly one company", cas.group.leaf("desk@north.example")),
        ("exactly one company", cas.group.intermediate("CN=North").leaf("desk@north.example")),
        ("no rule", cas.a.leaf(f"strongroom:{admin_id}", subject=f"CN={admin_id}")),
        ("revoked, replaced", named_like_ours.leaf(f"strongroom:{admin_id}")),
        ("revoked, replaced", ours.leaf(BOSS)),
        ("no rule", cas.a.leaf(f"{A}/risky/x")),
        ("no rule", cas.a.leaf(f"{A}/risk")),
        ("no rule", cas.north.leaf("a.b.north.example")),
        ("no rule", cas.north.leaf("desk@north.example.org")),
        ("X509-SVID", cas.a.leaf(f"{A}/risk/../taken")),
        ("X509-SVID", cas.a.leaf(A)),
        ("X509-SVID", cas.a.leaf(fine, BOSS)),
        ("X509-SVID", cas.a.leaf(fine, uses=())),
        ("is a CA's", cas.a.leaf(fine, ca=True)),
        ("is a CA's", cas.a.leaf(fine, uses=["digital_signature", "crl_sign"])),
        ("needs a key", cas.a.leaf(fine, key=rsa.generate_private_key(65537, 1024))),
        ("more than one name", cas.north.leaf("a.north.example", "b.north.example")),
        ("not a valid identity name", cas.a.leaf(f"{A}/risk/Upper")),
        ("someone else's", cas.a.leaf(f"{A}/taken")),
        ("someone else's", cas.a.leaf(f"{A}/risk/chief")),
        ("no CRL from its issuer", cas.north.intermediate("CN=Sub").leaf("x@north.example")),
    ]:
        assert said in refusal(who, site, issued)
        assert site.log()[-1]["kind"] == "call.refused"
    for issued in (
        cas.a.leaf(fine, purposes=[ExtendedKeyUsageOID.SERVER_AUTH]),
        cas.a.leaf(fine, life=-pki.HOUR),
        cas.a.leaf(fine).leaf(BOSS),
        pki.root("O=SPIFFE,C=US").leaf(BOSS),
    ):
        assert refusal(who, site, issued)
    assert site.records(Identity) == before


def test_path_is_judged_here_as_well_as_by_tls(cas):
    def vouch(issued, *listed):
        ca = CompanyCa([it.certificate for it in (cas.a, *listed)], [])
        sent = x509.load_pem_x509_certificates(issued.chain.encode())
        return ca.vouch(issued.certificate, sent, datetime.now(UTC))

    servers = [ExtendedKeyUsageOID.SERVER_AUTH]
    for issued in (
        cas.a.leaf(BOSS, purposes=servers),
        cas.a.leaf(BOSS, uses=["key_agreement"]),
        cas.a.intermediate("CN=Web", purposes=servers).leaf(BOSS),
        cas.a.intermediate("CN=Lists", uses=["crl_sign"]).leaf(BOSS),
        cas.a.leaf(f"{A}/{'x' * 2048}"),
    ):
        with pytest.raises(UnfitError):
            vouch(issued)
    brief = cas.a.intermediate("CN=Brief", life=pki.HOUR / 2)
    assert vouch(brief.leaf(BOSS)).until == brief.certificate.not_valid_after_utc
    namesake = cas.a.intermediate("O=SPIFFE,C=US")
    assert vouch(namesake.leaf(BOSS), namesake)
    assert not vouch(cas.a.leaf(BOSS), namesake)
    assert not vouch(cas.a.leaf(BOSS, subject="CN=Leaf").leaf(BOSS))
    delta = x509.load_pem_x509_crl(cas.a.crl(delta=True))
    with pytest.raises(ValueError, match="delta"):
        CompanyCa([cas.a.certificate], [delta])


def test_company_has_a_limit_on_identities(site, cas):
    assert [who(site, cas.b.leaf(f"{B}/{it}")).name for it in "xy"] == ["b-x", "b-y"]
    assert "max_identities" in refusal(who, site, cas.b.leaf(f"{B}/z"))


def test_no_admin_call_or_renewal_gives_a_company_identity_our_certificate(site, do, cas):
    for name in ("a-chief", "a-not-yet-seen", "clerk"):
        assert "reserved for" in do("identity", "add", name, "--role", "owner", code=2).text
    do("identity", "recover", "a-chief", code=3)
    request = identity_pb2.RenewCertificateRequest(csr=pem.new_request()[1])
    with fails("ACCESS_REFUSED", "bank-a"), dial(site, cas.a.leaf(BOSS)) as broker:
        broker.identities.RenewCertificate(request)


def test_revocation_outlasts_certificates_and_a_readmitted_subject_inherits_nothing(
    site, do, cas, log_in
):
    first = log_in(cas.a.leaf(subject := f"{A}/risk/gone"))
    data = site.granted(caller="a-gone")
    assert site.run("return 1", data, profile="a-gone").result == 1
    do("identity", "revoke", "a-gone")
    assert "has been revoked" in refusal(who, site, cas.a.leaf(subject))
    assert site.log()[-1]["actor"] == first["id"]
    do("identity", "readmit", "a-chief", code=2)
    do("identity", "readmit", "a-gone")
    assert who(site, cas.a.leaf(subject)).id != first["id"]
    with fails("POLICY_REFUSED"):
        site.run("return 1", data, profile="a-gone")


def test_certificate_expires_on_an_open_connection(site, cas):
    with dial(site, cas.a.leaf(f"{A}/risk/brief", life=timedelta(seconds=4))) as broker:
        assert ask(broker).name == "a-brief"
        assert "has expired" in eventually(lambda: refusal(ask, broker))


def test_crl_and_ca_files_are_followed_while_it_runs(site, cas):
    folder, issued = site.home / "broker", cas.north.leaf("leaver@north.example")
    with dial(site, issued) as broker:
        for said, crl in [
            ("has been revoked", cas.north.crl(issued)),
            ("out of date", cas.north.crl(life=-pki.HOUR)),
            ("or its CA has", cas.north.crl() + cas.group.crl(cas.north)),
            ("no CRL", pki.root("CN=North").crl()),
            ("whose files it can use", b"damaged"),
        ]:
            assert said not in refusal(ask, broker)
            (folder / "north.crl").write_bytes(crl)
            eventually(lambda said=said: said in refusal(ask, broker))
    before, new = who(site, cas.a.leaf(BOSS)), pki.root("O=SPIFFE,C=US")
    (folder / "north.crl").write_bytes(cas.north.crl() + cas.group.crl())
    (folder / "a.pem").write_text(cas.a.pem + new.pem)
    eventually(lambda: not refusal(who, site, new.leaf(BOSS)) + refusal(who, site, issued))
    assert who(site, new.leaf(BOSS)).id == before.id


def test_older_crl_revives_no_certificate_on_another_broker_or_after_a_restart(
    template, tmp_path, backend, cas, postgres, s3
):
    sub = cas.north.intermediate("CN=Sub")  # which the broker knows only from its clients
    gone = [ca.leaf("gone@north.example") for ca in (cas.north, sub)]
    old = cas.north.crl() + sub.crl()
    first = Site.copy_of(template, tmp_path / "first", backend)
    prepare(first, cas, **{"north.crl": old})
    second = first.moved(postgres, s3).sibling(tmp_path / "second")
    prepare(second, cas, **{"north.crl": old})

    def all_are_revoked(site):
        return all("has been revoked" in refusal(who, site, issued) for issued in gone)

    try:
        for site in (first, second):
            site.start("--no-worker")
            assert [who(site, issued).name for issued in gone] == ["mail-gone"] * 2
        (crl := first.home / "broker/north.crl").write_bytes(
            cas.north.crl(gone[0]) + sub.crl(gone[1])
        )
        eventually(lambda: all_are_revoked(first))
        assert all_are_revoked(second)
        second.stop()
        first.stop()
        crl.write_bytes(old)
        assert all_are_revoked(first.start("--no-worker"))
        assert who(first, sub.leaf("stays@north.example")).name == "mail-stays"
        assert "older CRL from CN=North" in first.output
    finally:
        second.stop()
        first.stop()


def test_download_ends_when_its_certificate_is_listed(site, do, cas, monkeypatch):
    issued, data = cas.north.leaf("thief.north.example"), site.dataset(bytes(LARGE))
    do("grant", data, "--get", "uploads", "--to", who(site, issued).name)
    crl = site.home / "broker/north.crl"

    def list_it():
        older = cas.north.crl()
        crl.write_bytes(cas.north.crl(issued))
        eventually(lambda: refusal(who, site, issued))
        put_back(site, older)

    read_slowly(monkeypatch)
    assert_cut(dial(site, issued), download(data), list_it, "UNAUTHENTICATED")
    crl.write_bytes(cas.north.crl())
    eventually(lambda: not refusal(who, site, issued))


def test_profile_follows_its_files_and_calls_under_way_go_on(site, cas, log_in):
    def connections():
        port = int(site.address.rpartition(":")[2])
        return sum(it.raddr[1:] == (port,) for it in psutil.Process().net_connections())

    name = log_in(first := cas.north.leaf("rolling.north.example"))["profile"]
    assert "PRIVATE" not in (site.home / f"profiles/{name}.json").read_text()
    data = site.granted(caller=name)
    with site.connect(name) as broker, Client(name, home=site.home) as client:
        run = site.begin("import time; time.sleep(100)", data, name)
        next(watching := broker.runs.WatchRun(run_pb2.WatchRunRequest(id=run)))
        Path("svid/key.pem").write_text("half written")
        assert ask(broker).name == name
        before = connections()
        for _ in range(5):
            cas.north.leaf("rolling.north.example").save(Path("svid"))
            ask(broker)
        eventually(lambda: connections() <= before + 1)
        (site.home / "broker/north.crl").write_bytes(cas.north.crl(first))
        eventually(lambda: refusal(who, site, first))
        assert client.run(pinned(site.scripted()), inputs={"data": data}, task={"code": ""})
        broker.runs.CancelRun(run_pb2.CancelRunRequest(id=run))
        assert [*watching][-1].run.HasField("end_time")


@pytest.mark.parametrize(
    "key",
    [
        lambda: ec.generate_private_key(ec.SECP384R1()),
        lambda: rsa.generate_private_key(65537, 2048),
    ],
)
def test_approver_signs_with_the_companys_key(site, do, cas, log_in, key):
    name, data = log_in(cas.a.leaf(f"{A}/risk/{unique('x')}", key=key()))["name"], site.dataset()
    terms = "--require-approval", "run", "--approver", name
    do("grant", data, "--agent", pinned(site.scripted()), *terms)
    with site.connect() as broker:
        run = broker.runs.CreateRun(run_pb2.CreateRunRequest(spec=site.spec("", data))).run.id
    do(
        "approvals",
        "approve",
        eventually(lambda: site.record(run).awaiting)[0],
        "--as",
        name,
        "--json",
    )
    site.ended(run)
    do("runs", "receipt", run, "receipt")
    do("trust", "export", "trust")
    assert do("verify", "receipt", "--trust", "trust", "--json")["approved_by"] == [name]


def test_company_owners_sign_together_until_a_certificate_is_revoked(site, do, cas, log_in):
    issued = [cas.north.leaf(f"{unique('x')}@north.example") for _ in range(3)]
    names = [log_in(it, folder=f"owner-{n}")["name"] for n, it in enumerate(issued)]
    data, (first, second, third) = site.dataset(profile=names[0]), names
    known = [do("identity", "fingerprint", "--as", it).out.strip() for it in (second, third)]
    owners = "dataset", "owners", data, "--as", first, "--quorum", 2
    do(*owners, "--add", f"{second}@{known[1].partition('@')[2]}", code=3)
    do(*owners, "--add", ",".join(known))
    made = do("grant", data, "--get", "uploads", "--to", "taken", "--as", first, "--json")
    assert made["signers"] == [first]

    def signers():
        return do("proposals", "show", made["proposal"], "--as", second, "--json")["signers"]

    older = cas.north.crl()
    (crl := site.home / "broker/north.crl").write_bytes(cas.north.crl(issued[0]))
    eventually(lambda: not signers())
    put_back(site, older)
    assert not signers()
    signed = [do("proposals", "sign", made["digest"], "--as", it, "--json") for it in names[1:]]
    assert [it["passed"] for it in signed] == [False, True]
    crl.write_bytes(cas.north.crl())


def test_login_takes_files_as_they_come_or_names_the_cause(site, do, cas, log_in):
    issued = cas.north.leaf("files@north.example")
    assert "expired" in log_in(cas.a.leaf(BOSS, life=-pki.HOUR), code=3)["error"]["message"]
    locked = issued.key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"sesame"),
    )
    both = f"Bag Attributes\n{key_pem(issued.key)}{cas.north.pem}{issued.pem}".replace("\n", "\r\n")
    for said, certificate, key in [
        ("Saved", both.encode("utf-16"), both.encode("utf-8-sig")),
        ("Saved", issued.pem.encode(), key_bytes(issued.key)),
        ("password", issued.pem.encode(), locked),
        ("does not match any certificate", cas.north.pem.encode(), key_bytes(issued.key)),
        ("cut short", issued.chain[:-60].encode(), key_bytes(issued.key)),
        ("cut short", (issued.pem + cas.north.pem)[:-4].encode(), key_bytes(issued.key)),
        ("Saved", *[both.replace("\n", "\n\n").encode()] * 2),
        ("cut short", b"", b""),
    ]:
        Path("c").write_bytes(certificate)
        Path("k").write_bytes(key)
        given = "--address", site.address, "--ca", "broker.pem", "--cert", "c", "--key", "k"
        assert said in do("login", *given, "--as", unique("p"), code=2 * (said != "Saved")).text
    assert "either" in do("login", "--cert", "c", code=2).text


def test_company_profile_and_grpcurl_outlast_the_brokers_ca(site, do, cas, log_in):
    name = log_in(cas.a.intermediate("CN=Sub").leaf(f"{A}/risk/steady"))["profile"]
    new = do("keys", "rotate", "ca", "--json")["id"]
    do("identity", "renew")
    do("keys", "retire", "ca")
    tls = "-cacert", "broker.pem", "-cert", "svid/cert.pem", "-key", "svid/key.pem"
    argv = [program("grpcurl"), *tls, site.address, "strongroom.v1.BrokerService/GetStatus"]
    assert json.loads(subprocess.check_output(argv))["identity"]["name"] == name
    assert do("identity", "renew", "--as", name, "--json")["ca_fingerprint"] == new


def test_changed_rule_keeps_the_identity_and_a_company_admin_can_take_over(own_site, cas, command):
    def company(name, *roles):
        return {"bank-a": {"ca": "a.pem", "identities": [rule(name, *roles, uri=BOSS)]}}

    prepare(own_site, cas, company("before", "owner"))
    first = who(own_site.start("--no-worker"), cas.a.leaf(BOSS))
    own_site.stop()
    prepare(own_site, cas, company("after", "admin"))
    now = who(own_site.start("--no-worker"), cas.a.leaf(BOSS))
    assert (now.id, now.name, len(now.roles)) == (first.id, "after", 1)
    assert now.roles != first.roles
    assert own_site.log()[-1]["kind"] == "identity.changed"
    with dial(own_site, cas.a.leaf(BOSS)) as broker:
        request = identity_pb2.RevokeIdentityRequest
        assert broker.identities.RevokeIdentity(request(name="admin")).identity.revoked
        with fails("CONFLICT", "last admin"), broker.errors():
            broker.identities.RevokeIdentity(request(name="after"))


def test_settings_that_cannot_be_enforced_are_refused(own_site, cas):
    def start():
        with own_site.opened() as opened:
            opened.companies.load()

    def rules(*given, **more):
        return {"x": {"ca": "a.pem", "identities": [*given], **more}}

    for said, company in [
        ("exactly one of", rules(rule("x", "caller"))),
        ("exactly one of", rules(rule("x", "caller", uri=BOSS, dns="a.example"))),
        ("expected a uri", rules(rule("x-*", "caller", uri=f"{A}*"))),
        ("expected a uri", rules(rule("x-*", "caller", uri="spiffe://*"))),
        ("in both", rules(rule("x", "caller", uri=f"{A}/*"))),
        ("in both", rules(rule("*", "caller", uri=f"{A}/*"))),
        ("no other role", rules(rule("x", "worker", "owner", uri=BOSS))),
        ("no setting 'company.x.clr'", rules(rule("x", "caller", uri=BOSS), clr="a.crl")),
        ("same name", COMPANIES | rules(rule("a-eu-*", "caller", uri=f"{A}/*"))),
        ("No such file", rules(rule("x", "caller", uri=BOSS), crl="missing")),
        ("could also issue certificates for", COMPANIES | rules(rule("x", "caller", uri=BOSS))),
    ]:
        prepare(own_site, cas, company)
        assert said in refusal(start)
    prepare(own_site, cas, rules(rule("x", "caller", uri=BOSS, role="owner")))
    with fails("INVALID_ARGUMENT", "company.x.identities.0.role") as misspelt:
        start()
    assert misspelt.value.hint == "Did you mean 'roles'?"
    for said, text in [
        ("south could also issue certificates for north", cas.group.pem),
        ("no self-signed root", cas.south.pem),
        ("not a CA's", cas.group.pem + cas.south.leaf(BOSS).pem),
        ("broker's own CA", Profiles(own_site.home).load(None).ca),
    ]:
        prepare(own_site, cas, **{"south.pem": text.encode()})
        assert said in refusal(start)
    assert "own CA" in own_site.cli("serve", "--no-worker", code=2).text

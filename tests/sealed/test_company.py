"""A company's people on a sealed broker, whose launcher has the company's files."""

from pathlib import Path

import pytest

from tests.keys import pki
from tests.keys.test_company import refusal, rule, who
from tests.sealed import operator
from tests.site import BEST_JAIL, Site, eventually, fails, pinned
from tests.sso.conftest import log_in, provider  # noqa: F401

ROOT = pki.root("CN=Bank")
RULES = [
    rule("office", "owner", email="office@bank.example"),
    rule("bank-*", "caller", email="*@bank.example"),
]
READ = "return ctx.open('data').read()"


@pytest.fixture(scope="module")
def site(sealed_template, tmp_path_factory, backend, provider):  # noqa: F811
    site = Site.copy_of(sealed_template, tmp_path_factory.mktemp("site"), backend)
    (site.home / "broker/bank.pem").write_text(ROOT.pem)
    (site.home / "broker/bank.crl").write_bytes(ROOT.crl())
    site.write_settings(
        company={"bank": {"ca": "bank.pem", "crl": "bank.crl", "identities": RULES}},
        sso={"staff": provider.table()},
    )
    measurement = site.json("upgrade", "--jail", BEST_JAIL)["measurement"]
    try:
        operator.point_stewards(site.launch().stewards, site.address)
        operator.wait_for_state(site.stewards, "which is not approved")
        for steward in site.stewards:
            shown = steward.cli("approve", measurement, "--no-rebuild", "--yes").text
            assert "sign in as anyone of the company bank" in shown
            assert f'The issuer "{provider.url}" can sign in as anyone of sso.staff' in shown
            assert "vouch for the issuer of sso.staff" in shown
            assert 'groups.owners = ["owner"]' in shown
        yield site.wait_until_ready()
    finally:
        site.stop()


def test_owner_grants_to_a_companys_subject_who_runs(site, command):
    def do(*arguments, **options):
        return command(*arguments, site=site, **options)

    site.stewards[0].cli("trust", trust := Path("trust.json").absolute())
    do("keys", "export-ca", "broker.pem")
    Path("other.pem").write_text(ROOT.pem)
    for name in ("office", "ann", "bob"):
        own = ROOT.leaf(f"{name}@bank.example").save(Path(name))
        login = "login", "--address", site.address, *own, "--trust", trust
        assert "not the broker that the steward" in do(*login, "--ca", "other.pem", code=3).text
        do(*login, "--ca", "broker.pem")

    data = site.dataset(b"the ledger", profile="office")
    grant = "grant", data, "--as", "office", "--agent", pinned(site.scripted()), "--to"
    assert "needs a fingerprint" in site.cli(*grant, "bank-carl", code=2).text
    site.cli(*grant, "bank:email:ann@bank.example")
    assert site.run(READ, data, profile="bank-ann").result == "the ledger"
    with fails("POLICY_REFUSED"):
        site.run(READ, data, profile="bank-bob")


def test_owner_and_workload_sign_in_only_with_a_trust_file(site, provider, log_in, command):  # noqa: F811
    site.stewards[0].cli("trust", trust := Path("trust.json").absolute())
    command("keys", "export-ca", "broker.pem", site=site)
    site.sso, sub = (
        ("--sso", "--address", site.address, "--ca", "broker.pem"),
        provider.person("owners"),
    )
    assert "No token was sent" in log_in(sub, code=2).text
    owner = log_in(sub, "--trust", trust)["name"]
    Path("token").write_text(provider.workload_token("scorer"))
    command("login", *site.sso, "--trust", trust, "--token-file", "token", site=site)

    data = site.dataset(b"the ledger", profile=owner)
    grant = "grant", data, "--as", owner, "--agent", pinned(site.scripted()), "--to"
    site.cli(*grant, f"staff:oidc:{provider.url}#scorer")
    assert site.run(READ, data, profile="scorer").result == "the ledger"


def test_ca_that_is_not_measured_is_refused(site):
    own, folder = pki.root("CN=Bank"), site.home / "broker"
    entries = len(site.log())
    (folder / "bank.pem").write_text(ROOT.pem + own.pem)
    (folder / "bank.crl").write_bytes(ROOT.crl() + own.crl() + own.pem.encode())
    try:
        eventually(lambda: "crl.stored" in [entry["kind"] for entry in site.log()[entries:]])
        assert refusal(who, site, own.leaf("office@bank.example"))
        assert who(site, ROOT.leaf("office@bank.example")).name == "office"
        assert "`strongroom upgrade`" in site.stop().cli("serve", code=3).text
    finally:
        (folder / "bank.pem").write_text(ROOT.pem)
        site.stop().start()


def test_revoked_certificate_is_refused_whatever_crl_the_launcher_gives_later(site):
    leaver, file = ROOT.leaf("leaver@bank.example"), site.home / "broker/bank.crl"
    older = ROOT.crl()
    assert who(site, leaver).name == "bank-leaver"
    file.write_bytes(ROOT.crl(leaver))
    eventually(lambda: "has been revoked" in refusal(who, site, leaver))

    file.write_bytes(older)
    eventually(lambda: "older CRL" in site.output)
    assert "has been revoked" in refusal(who, site, leaver)
    assert "has been revoked" in refusal(who, site.stop().start(), leaver)
    assert who(site, ROOT.leaf("stayer@bank.example")).name == "bank-stayer"

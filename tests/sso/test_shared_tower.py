"""One tower for several people, in Chromium."""

import ssl
from contextlib import contextmanager
from http.client import HTTPSConnection
from types import SimpleNamespace
from urllib.parse import quote, urlencode

import pytest

from strongroom._broker.profiles import Profiles
from strongroom_proto.pem import subject_fingerprint
from strongroom_proto.v1.policy_pb2 import CreateGrantRequest
from strongroom_tower import shared
from tests.site import eventually, fails, free_port, pinned
from tests.sso.tools import applicant_at, server_certificate
from tests.tower.conftest import browser, proxy_of_a_broker_that_is_down, tower  # noqa: F401

SESSION = "__Host-tower"


@pytest.fixture(scope="module")
def served(site, provider):
    ca, own = server_certificate(site.folder, "tower")
    url, secret = f"https://127.0.0.1:{(port := free_port())}", site.folder / "secret"
    client = {"client_id": "tower", "client_secret": "s", "redirect_uris": [f"{url}/callback"]}
    client["token_endpoint_auth_method"] = "client_secret_post"
    provider.change(clients=[*provider.settings["clients"], client])
    secret.write_text("s\r\n", "utf-8-sig")

    def ask(path, cookie="", form=None, **headers):
        link = HTTPSConnection("127.0.0.1", port, context=ssl.create_default_context(cafile=ca))
        headers |= {
            "Cookie": f"{SESSION}={cookie}",
            "Content-Type": "application/x-www-form-urlencoded",
        }
        link.request("POST" if form else "GET", path, form and urlencode(form), headers)
        return link.getresponse()

    options = "--url", url, "--listen", f"127.0.0.1:{port}", "--tls-cert", own
    if not site.stewards:
        site.cli("trust", "export", trust := site.folder / "exported.json")
        options += "--trust", trust
    with tower(site, *site.sso, *options, "--client-secret", secret):
        yield SimpleNamespace(url=url, ask=ask)


@contextmanager
def signed_in(browser, served, sub, path="/"):  # noqa: F811
    with browser.new_context(ignore_https_errors=True) as context:
        (tab := context.new_page()).set_default_timeout(10_000)
        tab.goto(served.url + path)
        tab.get_by_role("link", name="Sign in").click()
        tab.get_by_label("Account").fill(sub)
        tab.get_by_role("button", name="Continue").click()
        tab.get_by_role("button", name="Sign out").wait_for()
        tab.cookie = next(each["value"] for each in context.cookies() if each["name"] == SESSION)
        tab.token = tab.locator("[name=token]").first.get_attribute("value")
        yield tab


def test_two_people_each_have_their_own_rights_and_session(site, provider, served, browser):  # noqa: F811
    ann_sub, bob_sub = provider.person("owners", name="ann"), provider.person("staff", name="bob")
    identity, own = (applicant := applicant_at(site)).sign_in(provider.id_token(ann_sub, applicant))
    Profiles(site.home).save("bank-ann", own)
    ann_id, data = identity.id, site.dataset(profile="bank-ann")
    to_reports = "--agent", pinned(site.scripted()), "--to", f"bank:oidc:{provider.url}#reports"
    site.cli("grant", data, *to_reports, "--as", "bank-ann")
    profiles = {path: path.read_bytes() for path in site.home.glob("profiles/*")}
    with (
        signed_in(browser, served, ann_sub, f"/datasets/{data}") as ann,
        signed_in(browser, served, bob_sub, f"/datasets/{data}") as bob,
    ):
        assert "Acting as bank-ann (owner)" in ann.inner_text("footer")
        assert "Acting as bank-bob (caller)" in bob.inner_text("footer")
        assert ("reports" in ann.inner_text("main"), "reports" in bob.inner_text("main")) == (
            True,
            False,
        )
        logs = [served.ask("/log", tab.cookie).read().decode() for tab in (ann, bob)]
        assert ["needs the role" in page for page in logs] == [False, True]

        form = ann.locator("form[action$=revoke]").first.evaluate(
            "form => Object.fromEntries(new FormData(form, form.querySelector('button')))"
        )
        revoke, own = f"/datasets/{data}/revoke", {"Origin": served.url}
        entries = len(site.log())
        for refused in (
            served.ask(revoke, ann.cookie, form | {"token": bob.token}, **own),
            served.ask(revoke, ann.cookie, form, Origin="https://other.example"),
            served.ask(revoke, "", form, **own),
            served.ask("/sign-out", ann.cookie, {"token": bob.token}, **own),
            served.ask("/", ann.cookie, Host="other.example"),
        ):
            assert refused.status == 403
        assert served.ask("/log", ann.cookie, **{"Sec-Fetch-Site": "same-site"}).status == 401
        assert len(site.log()) == entries
        assert served.ask(revoke, ann.cookie, form, **own).status == 303
        assert site.log()[-1]["actor"] == ann_id
        as_bob = served.ask(revoke, bob.cookie, form | {"token": bob.token}, **own)
        assert "needs the role" in as_bob.read().decode()
        for tab, notices in (bob, 0), (ann, 1):
            tab.reload()
            assert tab.locator(".notice").count() == notices

        ann.get_by_role("button", name="Sign out").click()
        ann.get_by_text("You have signed out.").wait_for()
        assert (served.ask("/", ann.cookie).status, served.ask("/", bob.cookie).status) == (
            401,
            200,
        )
        ann.get_by_role("link", name="Sign in").click()
        ann.get_by_label("Account").wait_for()  # though the provider still knows this browser

        site.cli("identity", "revoke", "bank-bob")
        bob.reload()
        assert "is revoked" in bob.inner_text("main")
        bob.reload()
        assert "Your session has ended." in bob.inner_text("main")
        for elsewhere in (
            "//other.example",
            "/\\other.example",
            "/\t/other.example",
            "https://other.example",
        ):
            page = served.ask(
                f"/sign-in?next={quote(elsewhere)}", **{"Sec-Fetch-Site": "cross-site"}
            )
            assert b"other.example" not in page.read()
    assert profiles == {path: path.read_bytes() for path in site.home.glob("profiles/*")}


def test_two_owners_sign_in_their_inboxes_each_with_their_own_key(site, provider, served, browser):  # noqa: F811
    subs, people = [provider.person("owners", "staff") for _ in range(2)], []
    for sub in subs:
        identity, own = (applicant := applicant_at(site)).sign_in(provider.id_token(sub, applicant))
        Profiles(site.home).save(identity.name, own)
        people.append(identity)
    first, second = people
    data, to_second = site.dataset(b"the ledger", profile=first.name), f"bank:{second.subject}"
    known = f"{second.name}@{subject_fingerprint('bank', second.subject)}"
    site.cli("dataset", "owners", data, "--add", known, "--quorum", 2, "--as", first.name)
    with site.connect(first.name) as broker:  # which proposes it, and signs nothing
        asked = CreateGrantRequest(dataset=data, agent=pinned(site.scripted()), caller=to_second)
        proposal = broker.policies.CreateGrant(asked).proposal
    path, entries = f"/inbox/proposals/{proposal}", len(site.log())
    with (
        signed_in(browser, served, subs[0], path) as one,
        signed_in(browser, served, subs[1], path) as two,
    ):
        for tab, notice in (one, "1 of 2 owners have signed"), (two, "it is now in force"):
            tab.get_by_role("button", name="Sign exactly this").click(timeout=60_000)
            assert notice in tab.locator(".notice").inner_text()
    log = site.log()[entries:]
    issued = [
        (each["identity_id"], each["sha256"])
        for each in log
        if each["kind"] == "certificate.issued"
    ]
    signed = [
        (each["actor"], each["certificate"]) for each in log if each["kind"] == "proposal.signed"
    ]
    assert (signed, [signer for signer, _ in signed]) == (issued, [first.id, second.id])
    assert site.run("return 1", data, profile=second.name).result == 1


def test_nobody_is_signed_out_while_a_proxy_answers_for_the_broker(site, provider, served, browser):  # noqa: F811
    with signed_in(browser, served, provider.person("owners")) as tab:
        site.stop()
        try:
            with proxy_of_a_broker_that_is_down(int(site.address.rpartition(":")[2])):
                eventually(lambda: b"TLS handshake" in served.ask("/log", tab.cookie).read())
        finally:
            site.start()
        eventually(lambda: served.ask("/log", tab.cookie).status == 200)


def test_sign_in_ends_only_in_the_browser_that_began_it(provider, served):
    def begin():
        reply = served.ask("/sign-in")
        return reply.headers["Location"], reply.headers["Set-Cookie"].partition(";")[0]

    (url, own), (_, others) = begin(), begin()
    back = provider.sign_in(url, provider.person("staff")).removeprefix(served.url)
    statuses = [served.ask(back, f"; {cookie}").status for cookie in ("", others, own, own)]
    assert statuses == [403, 403, 200, 403]


def test_sessions_end_and_are_bounded(monkeypatch):
    now, closed, sessions = [0], [], shared.Sessions()
    monkeypatch.setattr(shared, "time", SimpleNamespace(time=lambda: now[0]))
    monkeypatch.setattr(shared, "MAX_SESSIONS", shared.MAX_SESSIONS_EACH + 1)

    def add(who, expires=86400):
        site = SimpleNamespace(identity_id=who, is_refused=False, close=lambda: closed.append(who))
        return sessions.add(site, expires)

    brief, cookies = add("ann", 60), [add("bob") for _ in range(shared.MAX_SESSIONS_EACH + 1)]
    with fails("BUSY"):
        add("cy")
    assert (closed, sessions.find(cookies[0])) == (["bob", "cy"], None)
    now[0] = 60
    assert not sessions.find(brief)
    sessions.find(cookies[1]).last_used, now[0] = 60, shared.IDLE_SECONDS
    sessions.end_lapsed()
    assert closed.count("bob") == shared.MAX_SESSIONS_EACH
    assert sessions.find(cookies[1])

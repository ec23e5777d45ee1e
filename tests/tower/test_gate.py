"""Who gets in, tried with a plain HTTP client."""

import http.client
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace
from urllib.parse import urlencode, urlsplit

import psutil
import pytest

from strongroom_proto.v1 import run_pb2
from strongroom_tower.gate import HOURS, LINK_SECONDS, Gate, Shut
from strongroom_tower.pages import ACTIONS, PAGES
from tests.site import eventually, pinned
from tests.tower.conftest import tower


class Visitor:
    def __init__(self, link):
        self.link, self.cookie = urlsplit(link), ""
        self.first = self.enter()
        self.cookie = self.first.headers["Set-Cookie"].partition(";")[0]
        self.root = re.search('href="(/[^/]+/)"', self.first.text)[1]

    @property
    def token(self):
        return re.search('name="token" value="([^"]+)"', self.get("stop?confirm=all").text)[1]

    def enter(self):
        return self.ask("GET", f"/enter?{self.link.query}")

    def get(self, path, **headers):
        return self.ask("GET", self.root + path, **headers)

    def post(self, path, form=None, **headers):
        own = {"Origin": f"http://{self.link.netloc}"}
        own["Content-Type"] = "application/x-www-form-urlencoded"
        body = urlencode(form if form and "token" in form else {"token": self.token} | (form or {}))
        return self.ask("POST", self.root + path, body, **own | headers)

    def ask(self, method, path, body=None, **headers):
        connection = http.client.HTTPConnection(self.link.netloc, timeout=30)
        given = {"Cookie": self.cookie} | headers
        connection.request(method, path, body, {key: it for key, it in given.items() if it})
        reply = connection.getresponse()
        text = reply.read().decode()
        connection.close()
        return SimpleNamespace(status=reply.status, headers=reply.headers, text=text)


@pytest.fixture(scope="module")
def visitor(site):
    site.scripted()
    with tower(site) as link:
        yield Visitor(link)


def test_link_works_once_and_gives_a_cookie_for_a_secret_path_on_loopback(visitor):
    flags = set(visitor.first.headers["Set-Cookie"].split("; ")[1:])
    assert flags == {"HttpOnly", f"Path={visitor.root}", "SameSite=Strict"}
    assert (again := visitor.enter()).status == 403
    assert "Set-Cookie" not in again.headers
    assert visitor.root not in again.text + visitor.ask("GET", "/").text
    listening = {it.laddr for it in psutil.net_connections() if it.status == "LISTEN"}
    assert {it.ip for it in listening if it.port == visitor.link.port} == {"127.0.0.1"}


def test_wrong_key_does_not_spend_the_link_and_time_does(monkeypatch):
    first, second = Gate(1), Gate(1)
    for wrong in ("", "é", second.link.partition("=")[2]):
        with pytest.raises(Shut):
            first.enter(wrong)
    first.enter(first.link.partition("=")[2])
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + LINK_SECONDS)
    with pytest.raises(Shut, match="expired"):
        second.enter(second.link.partition("=")[2])
    first.admit(first.cookie, {})
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + HOURS * 3600)
    with pytest.raises(Shut, match="closes"):
        first.admit(first.cookie, {})


@pytest.mark.parametrize(
    "headers",
    [
        {"Cookie": ""},
        {"Cookie": "NAME=guess"},
        {"Host": "rebound.example"},
        {"Host": "127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_every_address_is_shut_to_others(visitor, headers):
    headers = {key: it.replace("NAME", visitor.cookie.split("=")[0]) for key, it in headers.items()}
    post = partial(visitor.post, form={"token": visitor.token})
    for ask, paths in ((visitor.get, [*PAGES, "tower.css"]), (post, ACTIONS)):
        replies = [ask(re.sub("{.*?}", "x", path), **headers) for path in paths]
        assert {(reply.status, reply.text.count("<")) for reply in replies} == {(403, 0)}


def test_action_needs_a_post_from_this_origin_with_the_token(visitor, site, do):
    path = f"agents/{(name := site.scripted().name)}/suspend"
    for form, headers in [
        ({"token": ""}, {}),
        ({"token": visitor.cookie.partition("=")[2]}, {}),
        ({}, {"Origin": ""}),
        ({}, {"Origin": "null"}),
        ({}, {"Origin": "http://127.0.0.1:1"}),
    ]:
        assert visitor.post(path, form, **headers).status == 403
    visitor.get(f"{path}?token={visitor.token}")
    assert not do("agent", "show", name, "--json")["suspended"]
    assert visitor.post(path).status == 303
    assert do("agent", "show", name, "--json")["suspended"]
    do("agent", "resume", name)


def test_form_that_is_sent_twice_acts_once_and_succeeds_twice(visitor, site, do):
    def form():
        fields = re.findall('name="(token|after)" value="([^"]+)"', visitor.get("stop").text)
        return dict(fields)

    path = f"agents/{(name := site.scripted().name)}/resume"
    do("agent", "suspend", name)
    first = form()
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(visitor.post, [path] * 3, [first] * 3))
    assert [reply.status for reply in replies] == [303] * 3
    assert f"You resumed {name}." in visitor.get("stop").text

    do("agent", "suspend", name)  # and the form of a newer page is no repeat
    assert visitor.post(path, form()).status == 303
    assert not do("agent", "show", name, "--json")["suspended"]


def test_every_answer_has_the_strict_policy(visitor):
    replies = visitor.first, visitor.enter(), *map(visitor.get, ("", "nothing", "runs/none"))
    for policy in (it.headers["Content-Security-Policy"] for it in replies):
        assert policy.startswith("default-src 'none'")
        assert "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy


@pytest.mark.parametrize(
    ("path", "status", "said"),
    [
        ("runs/%3Cb%3E", 404, "There is no run &#39;&lt;b&gt;&#39;"),
        ("runs?page=zz", 200, "page token"),
        ("agents?page=-1", 200, "page token"),
        ("runs?state=done", 200, "no state &#39;done&#39;"),
        ("runs?from=2027-01-02&to=2027-01-01", 200, "first day is after the last"),
        ("runs?dataset=%00&caller=%00", 200, "no dataset named"),
        ("datasets/%00", 404, "no dataset named"),
        ("agents/none", 404, "no agent named"),
        ("agents?package=%3E", 200, "not a package"),
        ("receipts/none/file", 404, "no receipt"),
        ("log?from=31/01/2027", 200, "is not a date"),
        ("log?to=9999-12-31", 200, "is not a date"),
        ("log?from=0001-01-01&dataset=%22%3E%3Cb%3E", 200, 'value="&#34;&gt;&lt;b&gt;"'),
        ("?period=never", 200, "Overview"),
    ],
)
def test_bad_input_is_explained_as_text(visitor, path, status, said):
    reply = visitor.get(path)
    assert (reply.status, said in reply.text, "SIMULATED" in reply.text) == (status, True, True)


@pytest.fixture(scope="module")
def a_run(site):
    site.run("", site.granted())


@pytest.mark.slow
@pytest.mark.usefixtures("a_run")
@pytest.mark.parametrize("role", ["admin", "owner", "author", "caller", "approver", "auditor"])
def test_each_role_is_offered_only_what_works(site, role):
    name = site.identity(role).name
    with tower(site, "--as", name) as link:
        it, seen, waiting, before = Visitor(link), set(), [""], len(site.log())
        while waiting:
            reply = it.get(path := waiting.pop())
            assert reply.status == 200, (path, reply.text)
            for found in re.findall(f'<a [^>]*href="{it.root}([^"#]*)', reply.text):
                if (shape := re.sub(r"(?<=[/=])[^/?]+", "", found)) not in seen:
                    seen.add(shape), waiting.append(found.replace("&amp;", "&"))
    assert seen >= {"agents//", "datasets/", "stop"}
    assert site.log()[before:] == []  # which a refusal would be in


def test_rewritten_log_shuts_the_pages_but_not_the_stop_button(visitor, site):
    site.dataset(), visitor.get("")
    (kept,) = (site.home / "checkpoints").iterdir()
    note = kept.read_text()
    kept.write_text(re.sub(r"\n\d+\n", "\n99999\n", note, count=1))
    try:
        assert "LOG_REWRITTEN" in visitor.get("runs").text
        assert "Yes, stop every run" in visitor.get("stop?confirm=all").text
        assert (visitor.get("stop").status, visitor.post("stop/all").status) == (200, 303)
    finally:
        kept.write_text(note)


@pytest.mark.slow
def test_stop_button_works_when_the_pages_have_used_up_the_rate(own_site):
    site = own_site
    site.configure(quotas={"calls_per_second": 4})
    spec = site.start().spec("import time; time.sleep(100)", site.granted())
    with site.connect() as broker:
        run_id = broker.runs.CreateRun(run_pb2.CreateRunRequest(spec=spec)).run.id
    # Asking the broker until it runs would use up the rate too soon.
    eventually(lambda: site.sql("SELECT state FROM runs") == [(run_pb2.RUN_STATE_RUNNING,)])
    with tower(site) as link:
        token = (it := Visitor(link)).token
        eventually(lambda: "calls a second" in it.get("stop").text)
        assert "Stop every run" in it.get("stop").text
        assert "Yes, stop every run" in it.get("stop?confirm=all").text
        assert it.post("stop/all", {"token": token}).status == 303
    assert site.log(run_id)[-1]["reason"] == "CANCELLED"


def test_revoking_that_needs_a_quorum_leads_to_the_proposal(visitor, site, do):
    data, other = site.dataset(), site.identity("owner").name
    do("policy", "scan", data, "--block", "card")
    (rule,) = re.findall(r"rule-\w+", do("policy", "show", data, "--json")["cedar"])
    known = do("identity", "fingerprint", "--as", other).out.strip()
    do("dataset", "owners", data, "--add", known, "--quorum", 2)
    reply = visitor.post(f"datasets/{data}/revoke", {"grant": rule})
    page = visitor.ask("GET", reply.headers["Location"]).text
    assert re.search(f"Nothing has changed yet.*It takes away.*{rule}.*Sign exactly", page, re.S)


def test_revoking_names_a_proposal_that_would_grant_again(visitor, site, do):
    data, other = site.dataset(), site.identity("owner").name
    grant = site.grant(data, site.scripted()).id
    known = do("identity", "fingerprint", "--as", other).out.strip()
    do("dataset", "owners", data, "--add", known, "--quorum", 2)
    again = do("grant", data, "--agent", pinned(site.scripted()), "--delegate", "--json")
    reply = visitor.post(f"datasets/{data}/revoke", {"grant": grant})
    page = visitor.ask("GET", reply.headers["Location"]).text
    assert f"If signed, {again['proposal']} would make such a grant again" in page

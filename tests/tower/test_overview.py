"""What the overview counts, and the causes that it gives. Each test has an owner of their own."""

import html
import re

import pytest

from strongroom_proto.v1.run_pb2 import CreateRunRequest
from tests.outside import script
from tests.site import fails, unique
from tests.tower.conftest import tower
from tests.tower.test_gate import Visitor

pytestmark = pytest.mark.slow

CARD = "4111 1111 1111 1111"


def words(page):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", page)).split())


def refusals(page):
    feed = page.partition('id="refusals"')[2].partition("</section>")[0]
    return [words(line) for line in feed.split("<li>")[1:]]


@pytest.fixture
def owner(site):
    return site.identity("owner").name


def granted(site, owner, **terms):
    site.grant(data := site.dataset(profile=owner), site.scripted(), owner, caller="admin", **terms)
    return data


def start(site, code, data, **fields):
    with site.connect() as broker:
        request = CreateRunRequest(spec=site.spec(script(code), data, **fields))
        return broker.runs.CreateRun(request).run.id


def test_cancelled_run_is_no_failure_and_a_denied_approval_is_one_refusal(site, do, owner):
    approver = site.identity("approver").name
    data = granted(site, owner, need_approval=["run"], approvers=[approver], outputs=True)
    do("dataset", "create", target := unique("made"))
    site.grant(target, site.scripted(), write=True)
    do("runs", "cancel", cancelled := start(site, "", data))
    denied = start(site, "", data, outputs={"out": target})
    (approval,) = site.record(denied).awaiting
    with tower(site, "--as", approver) as link:
        desk = Visitor(link)
        listed = words(desk.get("inbox").text)
        assert re.search(f"admin.s run of \\S+ on {data}@1 is paused.*may write {target}", listed)
        assert f"It may write {target}" in words(desk.get(f"approvals/{approval}").text)
    do("approvals", "deny", approval, "--as", approver)
    site.ended(denied)

    with tower(site, "--as", owner) as link:
        page = (visitor := Visitor(link)).get("").text
        timeline = words(visitor.get(f"runs/{cancelled}").text)
    assert "2 Runs ended 1 Refusals" in words(page)
    assert "Succeeded 0 Failed 0 Refused 1 Cancelled 1" in words(page)
    (line,) = refusals(page)
    assert "An approver denied it." in line
    assert ("The run was cancelled" in timeline, "failed" in timeline) == (True, False)


def test_every_refusal_is_counted_and_has_its_cause(site, do, cage, server, owner):
    allowed, other = cage.add(f"{server.url}/ok"), cage.add(f"{server.url}/echo")
    do("destination", "allow", allowed)
    data = granted(site, owner, destinations=[allowed, other], budgets={"calls_in_run": 1})
    with fails("POLICY_REFUSED"):
        site.run("", ungranted := site.dataset(profile=owner))
    code = f"""
for _ in range(20):
    call("{server.url}/ok", "{CARD}"), call("{server.url}/echo")
call("{server.url}/ok"), call("{server.url}/ok")
"""
    site.run(script(code), data)
    assert len(server.seen) == 1
    do("dataset", "get", data, "copy", code=3)

    admin, before = site.identity("admin").name, len(site.log())
    with tower(site, "--as", owner) as link:
        page = Visitor(link).get("").text
    assert "43 Refusals" in words(page)
    download, budget, operator, content, run = refusals(page)
    assert f'{data} refused it: nothing permits this identity the action "get"' in download
    assert re.search(f"{data} refused it: .*1 calls per run", budget)
    assert "20 times The operator's policy refused it" in operator
    assert f"20 times The policy of {data} refused what the call held" in content
    assert f"The policy of dataset '{ungranted}' refuses to run" in run

    with tower(site, "--as", admin) as link:  # who may not read that policy
        listed = words(Visitor(link).get(f"log?dataset={data}&outcome=denied").text)
    assert f'The policy of {data} refused the action "call".' in listed
    assert "calls per run" not in listed
    assert site.log()[before:] == []

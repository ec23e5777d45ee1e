"""A receipt shows what its session's earlier calls, and the agents that it called, sent out."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from strongroom import Client
from strongroom_attestation.log import merkle
from strongroom_attestation.log.activity import LATEST
from strongroom_attestation.log.replay import Replay
from strongroom_attestation.receipt.documents import Trust
from strongroom_host.broker.core.runs import run_records
from strongroom_proto.errors import Code, StrongroomError
from tests.audit.forging import forged
from tests.audit.test_receipts import receipt_of
from tests.every_kind import PERMISSIVE
from tests.outside import script, serving
from tests.site import eventually, fails, pinned


@pytest.fixture(scope="module")
def family(site):
    """A session's calls: one sends, one has a grandchild send, one fails after a child sends."""
    agent = pinned(site.scripted())

    def through_a_child(code):
        return f"ctx.call_agent({agent!r}, {{'code': {code!r}}})"

    with serving() as server, Client(home=site.home) as client:
        site.cli("destination", "add", "api", server.url)
        data, send = site.dataset(), script(f"call('{server.url}/ok')")
        site.cli("destination", "allow", "api")
        site.set_policy(data, PERMISSIVE)
        with client.session(agent, inputs={"data": data}) as session:
            sender = session.call({"code": send})
            parent = session.call({"code": through_a_child(through_a_child(send))})
            with fails("AGENT_FAILED") as caught:
                session.call({"code": through_a_child(send) + "; 1 / 0"})
            quiet = session.call({"code": "return 1"})
        yield SimpleNamespace(
            data=data,
            server=server,
            through_a_child=through_a_child,
            session=site.record(quiet.run_id).session_id,
            calls=[sender.run_id, parent.run_id, caught.value.run_id, quiet.run_id],
        )


def test_call_that_sent_nothing_shows_what_the_earlier_ones_sent(site, do, story, verify, family):
    Path("r").write_bytes(receipt_of(site, family.calls[-1]))
    found, url = verify("r", "--json"), f"{family.server.url}/"
    left = f"a result, to the caller; from 3 earlier calls of its session, 3 calls to {url}"
    assert (found["what_left"], found["session"]) == (left, family.session)
    assert (found["earlier_calls"], found["latest_earlier_calls"]) == (3, family.calls[:3])
    assert "exactly 0" not in verify("r").out
    trust = "--trust", story.trust
    do("audit", "report", "r", *trust, "--out", "one.html")
    assert all(text in Path("one.html").read_text() for text in (left, *family.calls))
    for out in ("all.html", "all.csv"):
        do("audit", "report", "--dataset", family.data, *trust, "--out", out)
        assert left in Path(out).read_text()

    first = verify(receipt_of(site, family.calls[0]), "--json")
    assert first["earlier_calls"] == 0
    assert first["what_left"] == f"1 call to {url}; a result, to the caller"


def test_parent_shows_what_its_descendants_sent_however_it_ended(site, verify, family):
    for run_id, descendants in zip(family.calls[1:3], (2, 1), strict=True):
        found = verify(receipt_of(site, run_id), "--json")
        assert f"agents that it called, 1 call to {family.server.url}" in found["what_left"]
        assert found["children"]["runs"] == descendants


def test_long_session_names_only_its_latest_calls(site, verify, family):
    agent, inputs = pinned(site.scripted()), {"data": family.data}
    with Client(home=site.home) as client, client.session(agent, inputs=inputs) as session:
        *earlier, last = (session.call({"code": ""}).run_id for _ in range(LATEST + 3))
    found = verify(receipt_of(site, last), "--json")
    assert (found["earlier_calls"], found["latest_earlier_calls"]) == (LATEST + 2, earlier[2:])
    assert found["what_left"].endswith("no outside call")


def test_receipt_with_no_sums_does_not_pass_for_a_quiet_one(site, verify, family):
    def as_the_first_release_logged(entries, _):
        del entries[0]["earlier"], entries[-1]["children"]

    old = forged(site, receipt_of(site, family.calls[1]), as_the_first_release_logged)
    found = verify(old, "--json")
    assert found["what_left"].count("whatever their own receipts show") == 2
    assert found["earlier_calls"] is None


@pytest.mark.parametrize("field", ["earlier", "children"])
def test_sum_that_hides_a_call_is_caught(site, do, story, verify, family, field):
    run_id = family.calls[1]
    (related,) = family.calls[:1] if field == "earlier" else site.record(run_id).child_ids
    Path("related").write_bytes(receipt_of(site, related))
    do("log", "export", "log")
    honest = receipt_of(site, run_id)
    assert f"link                {related}" in verify(honest, "--linked", "related").out
    assert "earlier calls and other agents" not in verify(honest, "--log", "log").out

    def hide(entries, _):
        next(entry for entry in entries if field in entry)[field]["sent"] = {}

    # A forged receipt numbers its entries afresh, so both must be forged to keep their order.
    Path("related").write_bytes(forged(site, receipt_of(site, related), lambda *_: None))
    lie = forged(site, honest, hide)
    Path("lie").write_bytes(lie)
    assert "hides outside calls" in verify("related", "--linked", "lie", code=3).text

    entries = site.log()
    hide([entry for entry in entries if entry.get("receipt") == run_id], None)
    replay, previous = Replay(Trust.read(story.trust.read_bytes()).log_key), ""
    with fails("LOG_REWRITTEN", "hides or invents what related runs sent"):
        for entry in entries:
            replay.read(line := json.dumps(entry | {"previous": previous}).encode())
            previous = merkle.leaf_hash(line).hex()


def test_child_sends_nothing_once_its_parents_end_is_recorded(site, family):
    """Or the parent's receipt would lack that call. Here the news never reaches the child."""
    server, before = family.server, len(family.server.seen)
    code = script(f"call('{server.url}/hold'); call('{server.url}/late')")
    parent = site.begin(family.through_a_child(code), family.data)
    eventually(lambda: len(server.seen) > before)
    site.transact(
        run_records.fail, parent, StrongroomError(Code.CANCELLED, "As another broker could.")
    )
    server.go_on.set()
    (child,) = site.record(parent).child_ids
    site.ended(child)
    assert [each["reason"] for each in site.log(child) if each["kind"] == "gateway.denied"] == [
        "CANCELLED"
    ]
    assert [request.path for request in server.seen[before:]] == ["/hold"]


def test_transcript_does_not_call_a_delegation_refused(site, do, family):
    opened = do("transcript", "open", family.calls[1]).text
    (child,) = site.record(family.calls[1]).child_ids
    assert f"Call 1, to another agent, as {child}:" in opened
    assert f"one call of {family.session}" in opened


def test_list_of_a_session_or_a_run(site, do, family):
    def listed(*options):
        return do("log", "list", *options, "--limit", 500, "--json")["entries"][::-1]

    entries = listed("--session", family.session)
    assert (entries[0]["kind"], entries[-1]["kind"]) == ("session.opened", "session.ended")
    assert len(listed("--session", family.session, "--outcome", "permitted")) == 3
    assert len({entry["receipt"] for entry in entries[1:-1]}) == 4 + 3

    do("runs", "result", run_id := family.calls[0])
    assert listed("--run", run_id) == site.log(run_id)
    assert listed("--run", run_id)[-1]["kind"] == "run.read"
    stranger = "--as", site.identity("owner").name
    for option, known in (("--run", run_id), ("--session", family.session)):
        assert "may see" in do("log", "list", option, "nothing", code=2).text
        assert "may see" in do("log", "list", option, known, *stranger, code=2).text

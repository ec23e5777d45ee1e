"""Pieces on their way from an agent to its caller, through one broker."""

import asyncio
import base64
import json
import textwrap
from dataclasses import replace
from datetime import datetime
from itertools import pairwise
from pathlib import Path

import pyrage
import pytest

from strongroom import AsyncClient, StrongroomError
from strongroom._audit import broker_log
from strongroom_attestation.receipt import findings
from strongroom_attestation.receipt.documents import Disclosure
from strongroom_attestation.receipt.verify import verify_receipt
from strongroom_proto.v1 import policy_pb2, run_pb2
from strongroom_wire import pieces, statement
from tests.audit.forging import forged
from tests.outside import script
from tests.site import eventually, fails, pinned, unique

CARD = "4111111111111111"
SLEEP = "import time; time.sleep(600)"


@pytest.fixture(scope="module")
def data(site):
    return site.granted()


@pytest.fixture
def stream(site, client, data):
    def begin(code, dataset=data, **options):
        task = {"code": textwrap.dedent(code)}
        return client.stream(
            pinned(site.scripted()), inputs={"data": dataset}, task=task, **options
        )

    return begin


@pytest.fixture
def in_two_steps(stream, cage, server):
    """Emits 1, and goes on with the code only once the caller has that piece."""

    def begin(code, *terms):
        cage.allow(server.url, terms=terms)
        first = script(f"ctx.emit(1); call('{server.url}/hold')\n")
        run = stream(first + textwrap.dedent(code), cage.data)
        assert next(run) == 1
        server.go_on.set()
        return run

    return begin


def drained(stream):
    """The pieces, and then the result or the name of the error's code."""
    got = []
    try:
        got.extend(stream)
    except StrongroomError as error:
        return got, error.code.name
    return got, stream.wait().result


def entries(site, run_id, kind="pieces.released"):
    with site.connect() as broker:
        return [entry for entry in broker_log.entries(broker, run=run_id) if entry["kind"] == kind]


def proofs(site, client, run_id):
    with site.connect() as broker:
        trust = broker_log.brokers_trust(broker)
    return client.receipt(run_id), trust, Disclosure.read(site.read(run_id, "disclosure"))


def step(site, client, run_id):
    return dict(verify_receipt(*proofs(site, client, run_id)).steps).get("pieces")


@pytest.mark.each_backend
def test_pieces_arrive_while_the_agent_runs_and_are_logged_first(site, stream):
    with stream(f"ctx.emit({{'rows': 2}}); ctx.emit(b'\\xff'); ctx.emit('step 4'); {SLEEP}") as run:
        assert [next(run) for _ in range(3)] == [{"rows": 2}, b"\xff", "step 4"]
        assert entries(site, run.run_id)
        assert site.record(run.run_id).state == run_pb2.RUN_STATE_RUNNING
    assert site.ended(run.run_id).state == run_pb2.RUN_STATE_CANCELLED


def test_tokens_from_threads_and_tasks_keep_their_order_in_few_commits(site, client, stream):
    run = stream("""
        import asyncio, time
        def count(name):
            for n in range(600):
                ctx.emit([name, n]), time.sleep(0.002)
        async def main():
            ctx.emit([2, 0])
            await asyncio.gather(*(asyncio.to_thread(count, name) for name in range(2)))
        return main()
    """)
    got = [*run]
    assert sorted(got, key=lambda piece: piece[0]) == sorted(got)
    assert len({*map(tuple, got)}) == len(got) == 1201
    times = [datetime.fromisoformat(entry["time"]) for entry in entries(site, run.run_id)]
    gaps = [(later - time).total_seconds() for time, later in pairwise(times)]
    # A sealed broker's clock stands still when its stewards' word comes late, so a gap can shrink.
    assert (sum(gaps) / len(gaps) if site.stewards else min(gaps)) > 1 / 20
    assert (
        step(site, client, run.run_id) == "the 1,201 disclosed are all that the enclave signed for"
    )


@pytest.mark.parametrize(
    "ending", ["for n in range(12, 16, 3): say(n)", f"return {{'answer': {CARD[12:]!r}}}", "1 / 0"]
)
def test_no_part_of_a_card_leaves_in_pieces_or_with_the_result(site, client, in_two_steps, ending):
    run = in_two_steps(f"""
        import time
        say = lambda n: (ctx.emit({{"text": {CARD!r}[n : n + 3]}}), time.sleep(0.02 * n))
        for n in range(0, 12, 3): say(n)
        {ending}
    """)
    code = "AGENT_FAILED" if ending == "1 / 0" else "POLICY_REFUSED"
    assert drained(run) == ([], code)
    receipt, trust, disclosure = proofs(site, client, run.run_id)
    assert "end" not in disclosure.salts
    found = verify_receipt(receipt, trust, disclosure)
    assert (
        dict(found.steps)["pieces"] == "the 1 disclosed are the first that the enclave signed for"
    )
    assert "1 batch of pieces, to the caller; an error code" in findings.what_left(found)


def test_long_pause_lets_out_no_start_of_an_address_and_invents_no_card(stream):
    pausing = "import time\nfor text in {}: ctx.emit(text), time.sleep({})\nreturn 1"
    address = [{"stage": "writing"}, "Ask ", "jane.doe", "@example.com"]
    assert drained(stream(pausing.format(address, 0.7))) == (address[:2], "POLICY_REFUSED")
    order = [CARD[:8], CARD[8:], "2345"]
    assert drained(stream(pausing.format(order, 0.2))) == (order, 1)


def test_value_at_the_very_end_is_refused_and_one_that_is_passed_leaves(site, stream):
    parts = ["jane.doe", "@example", ".com"]
    code = f"[*map(ctx.emit, {parts})]; return 1"
    assert drained(stream(code)) == ([], "POLICY_REFUSED")
    passing = site.dataset()
    site.cli("grant", passing, "--agent", pinned(site.scripted()), "--pass", "email")
    assert drained(stream(code, passing)) == (parts, 1)


@pytest.mark.parametrize(("how", "code"), [("revoke", "POLICY_REFUSED"), ("destroy", "DESTROYED")])
def test_waiting_piece_never_leaves_once_its_data_is_taken_away(
    site, client, do, stream, how, code
):
    dataset, key = site.granted(), unique("key")
    asked = f"ctx.emit('Ask '); ctx.emit('jane.doe'); {SLEEP}", dataset
    run = stream(*asked, idempotency_key=key)
    assert next(run) == "Ask "
    if how == "revoke":
        do("revoke", dataset, "--agent", pinned(site.scripted()))
    else:
        do("dataset", "destroy", dataset, "--yes")
    assert drained(run) == ([], code)
    assert drained(stream(*asked, idempotency_key=key))[0] == []
    with site.connect() as broker:
        assert verify_receipt(client.receipt(run.run_id), broker_log.brokers_trust(broker))
    assert len(entries(site, run.run_id)) == 1


def test_recipient_or_approval_shows_nothing_early(site, do, stream):
    code = "ctx.emit('Early\\n'); return 1"
    run = stream(code, recipient=str(pyrage.x25519.Identity.generate().to_public()))
    assert ([*run], run.withheld, entries(site, run.run_id)) == ([], True, [])

    approver, guarded = site.identity("approver").name, site.dataset()
    terms = "--require-approval", "result", "--approver", approver
    do("grant", guarded, "--agent", pinned(site.scripted()), *terms)
    for answer, ending in (("approve", 1), ("deny", "APPROVAL_REFUSED")):
        run = stream(code, guarded)
        (asked,) = eventually(
            lambda: do("approvals", "list", "--json", "--as", approver)["approvals"]
        )
        do("approvals", answer, asked["id"], "--as", approver)
        assert (*drained(run), run.withheld) == ([], ending, True)


def test_pieces_and_the_result_share_one_limit(site, stream):
    small = site.granted(max_result_bytes=100)
    assert drained(stream("ctx.emit(' ' * 43); return 'x' * 48", small)) == ([" " * 43], "x" * 48)
    over = stream("ctx.emit(' ' * 43); return 'x' * 49", small)
    assert drained(over) == ([" " * 43], "POLICY_REFUSED")


def test_flood_is_stopped_at_the_limit(site, client, stream):
    run = stream("while True: ctx.emit('')", site.granted(max_result_bytes=700))
    got, code = drained(run)
    assert (len(got) <= 100, code) == (True, "POLICY_REFUSED")
    assert verify_receipt(*proofs(site, client, run.run_id)).outcome == "refused"


@pytest.mark.parametrize(
    ("code", "ending"),
    [
        ("ctx.emit({1})", "RESULT_INVALID"),
        ("ctx.emit(bytes((1 << 20) + 1))", "RESULT_INVALID"),
        ("ctx._emit('json', b'{')", "RESULT_INVALID"),
        ("ctx._emit('bytes', bytes((1 << 20) + 1))", "CHANNEL_BROKEN"),
        ("ctx._emit.__self__._record.append(b'j')", "CHANNEL_BROKEN"),
    ],
)
def test_bad_piece_fails_the_run(stream, code, ending):
    assert drained(stream(code)) == ([], ending)


def test_run_without_pieces_is_as_it_was(site, client, stream, data):
    unasked = site.run(f"ctx.emit({CARD!r}); ctx.emit('x' * 300_000); return 1", data)
    for run in (unasked, stream("return 1").wait()):
        receipt, trust, disclosure = proofs(site, client, run.run_id)
        logged = verify_receipt(receipt, trust, disclosure).logged
        kinds = "run.created enclave.attested run.released run.stated run.succeeded"
        assert [entry["kind"] for entry in logged.entries] == kinds.split()
        assert b"pieces" not in base64.b64decode(logged.entries[-2]["statement"]["payload"])
        assert (run.result, json.loads(disclosure.write())["format"]) == (1, 1)


def test_schema_withholds_pieces_from_the_start_or_from_when_a_child_brings_it(
    site, client, stream, in_two_steps
):
    shaped = site.granted(result_schema='{"type": "number"}', delegate=True)
    run = stream(f"ctx.emit({CARD!r}); return 1", shaped)
    assert (*drained(run), run.withheld) == ([], 1, True)

    child = f"{{'code': 'ctx.emit(0); return 7'}}, inputs={{'list': {shaped!r}}}"
    code = f"""
        answer = ctx.call_agent({pinned(site.scripted())!r}, {child})
        ctx.emit({CARD!r})
        return answer
    """
    run = in_two_steps(code, "--delegate")
    assert (*drained(run), run.withheld) == ([], 7, True)
    assert len(entries(site, run.run_id, "pieces.withheld")) == 1
    assert step(site, client, run.run_id) == "left in 1 batch, which a disclosure would open"


def test_revocation_ends_a_stream_whose_caller_is_far_behind(site, stream):
    dataset = site.granted(max_result_bytes=16 << 20)
    run = stream("for _ in range(15): ctx.emit(b' ' * 10**6)\nreturn 1", dataset)
    next(run)
    assert site.ended(run.run_id).state == run_pb2.RUN_STATE_SUCCEEDED
    with site.connect() as broker:
        request = policy_pb2.RevokeGrantsRequest(dataset=dataset, agent=pinned(site.scripted()))
        broker.policies.RevokeGrants(request)
    got, code = drained(run)
    assert (len(got) < 14, code) == (True, "POLICY_REFUSED")


def test_stop_button_ends_a_stream(site, client, do, stream):
    run = stream("import time\nwhile True: ctx.emit(1), time.sleep(0.01)")
    next(run)
    do("runs", "cancel", run.run_id)
    assert drained(run)[1] == "CANCELLED"
    assert step(site, client, run.run_id).endswith("ended before the enclave signed for them")


def test_repeat_with_the_key_gets_every_piece_again_and_is_logged(site, client, stream):
    code, key = "import time; ctx.emit(1); time.sleep(0.3); ctx.emit(2); return 3", unique("key")
    with stream(code, idempotency_key=key) as first:
        assert next(first) == 1
    assert drained(repeat := stream(code, idempotency_key=key)) == ([1, 2], 3)
    assert repeat.run_id == first.run_id
    (read,) = (each for each in entries(site, first.run_id, "run.read") if each["part"] == "pieces")
    trust = proofs(site, client, first.run_id)[1]
    assert verify_receipt(client.receipt(read["receipt"]), trust).outcome == "read"


def test_disclosure_opens_the_pieces_and_no_others(site, client, stream):
    run = stream("import time; ctx.emit(1); time.sleep(0.2); ctx.emit('two'); return 3").wait()
    receipt, trust, disclosure = proofs(site, client, run.run_id)
    one, two = pieces.frame("json", b"1"), pieces.frame("json", b'"two"')
    assert b"".join(disclosure.batches) == one + two
    assert [*verify_receipt(receipt, trust, disclosure).not_reopened.values()] == [
        "is the broker's word"
    ]
    for change in (
        {"batches": [two, one]},
        {"batches": [one]},
        {"rest": "0" * 64},
        {"salts": {**disclosure.salts, "end": bytes(32)}},
        {"salts": {**disclosure.salts, "pieces": disclosure.salts["pieces"] + b"\0"}},
    ):
        with fails("PROOF_INVALID", "pieces"):
            verify_receipt(receipt, trust, replace(disclosure, **change))


@pytest.mark.ordinary("It signs with the broker's key.")
def test_broker_cannot_invent_a_piece_or_let_one_out_early(site, client, stream):
    receipt, trust, disclosure = proofs(site, client, stream("ctx.emit(1)").wait().run_id)
    other = pieces.frame("json", b"2")
    batch = json.loads(json.loads(receipt)["entries"][3]["entry"])

    def changed(**fields):
        return forged(site, receipt, lambda entries, _: entries[3].update(fields))

    assert verify_receipt(changed(), trust, disclosure).outcome == "succeeded"
    invented = changed(commitment=statement.commit_to_batch(disclosure.salts["pieces"], 1, other))
    with fails("PROOF_INVALID", "signed for other pieces"):
        verify_receipt(invented, trust, replace(disclosure, batches=[other]))
    with fails("PROOF_INVALID", "lacks the decision"):
        verify_receipt(changed(time="2020-01-01T00:00:00+00:00"), trust)
    with fails("PROOF_INVALID", "not numbered"):
        verify_receipt(changed(batch=2), trust)

    def under_a_lower_bound(entries, cite):
        cedar = "permit (principal, action, resource) when { context.result_bytes >= 2 };"
        entries[3]["decisions"][0]["policy"] = cite(cedar)

    with fails("PROOF_INVALID", "before policy could decide"):
        verify_receipt(forged(site, receipt, under_a_lower_bound), trust)
    silent = stream("").wait()

    def inserted(entries, _):
        entries.insert(3, batch | {"receipt": silent.run_id})

    with fails("PROOF_INVALID", "emitted none"):
        verify_receipt(forged(site, silent.receipt, inserted), trust)


def test_session_streams_each_call_and_survives_a_refused_piece(site, client, data):
    with client.session(pinned(site.scripted()), inputs={"data": data}) as session:
        first = session.stream({"code": "import sys; sys.old = ctx; ctx.emit('a'); return 1"})
        with fails("BUSY", "still open"):
            session.call({"code": ""})
        assert drained(first) == (["a"], 1)
        code = f"import time; ctx.emit({CARD + ' '!r}); time.sleep(0.3); ctx.emit(2)"
        assert drained(session.stream({"code": code})) == ([], "POLICY_REFUSED")
        stale = session.stream({"code": "import sys; ctx.emit(3); sys.old.emit(4)"})
        assert drained(stale) == ([3], "AGENT_FAILED")
        assert session.call({"code": "ctx.emit(5); return 6"}).result == 6
    assert step(site, client, first.run_id) == "the 1 disclosed are all that the enclave signed for"


def test_async_client_streams_runs_and_calls_and_cancelling_stops_the_run(site, data):
    agent, inputs = pinned(site.scripted()), {"data": data}

    async def main():
        async with AsyncClient(home=site.home) as client:
            async with client.session(agent, inputs=inputs) as session:
                for number in range(2):
                    call = session.stream({"code": f"ctx.emit({number}); ctx.emit(None); return 9"})
                    assert [piece async for piece in call] == [number, None]
                    assert (await call.wait()).result == 9
                with fails("AGENT_FAILED"):
                    await session.stream({"code": "ctx.emit(1); 1 / 0"}).wait()
            run = client.stream(agent, inputs=inputs, task={"code": f"ctx.emit(1); {SLEEP}"})
            assert await anext(run) == 1
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(run.wait(), 0.05)
            return await asyncio.to_thread(site.ended, run.run_id)

    assert asyncio.run(main()).state == run_pb2.RUN_STATE_CANCELLED


def test_command_prints_pieces_harmlessly_and_then_the_result(site, do, data):
    code = (
        r"[*map(ctx.emit, ['It ', 'is \x1b', '[2J', {'n': '\x9b'}, b'ab', 'so'])]; return {'a': 1}"
    )
    asked = "run", pinned(site.scripted()), "--input", f"data={data}", "--stream"
    task = "--task", json.dumps({"code": code})
    printed = do(*asked, *task, "--receipt", "r.json", "--disclosure", "d.json").out
    assert printed == 'It is \\x1b[2J\n{"n": "\\x9b"}\n(2 bytes)\nso\n{\n  "a": 1\n}\n'
    do("trust", "export", "trust.json")
    verified = do("verify", "r.json", "--trust", "trust.json", "--disclosure", "d.json").out
    assert "the 6 disclosed are all" in verified
    assert json.loads(Path("d.json").read_text())["format"] == 2

    *lines, last = map(json.loads, site.cli(*asked, *task, "--json").stdout.splitlines())
    assert [line["piece"] for line in lines] == [
        "It ",
        "is \x1b",
        "[2J",
        {"n": "\x9b"},
        "YWI=",
        "so",
    ]
    assert (lines[4]["piece_format"], lines[4]["run_id"]) == ("bytes", last["run_id"])
    assert last["result"] == {"a": 1}
    talked = site.cli(*asked, "--interactive", stdin=b'{"code": "ctx.emit(\'a\'); return 1"}\n')
    assert talked.stdout == b"a\n1\n"
    assert "--stream" in do(*asked, "--detach", code=2).text

import json
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from strongroom_proto.v1 import run_pb2
from tests.audit.forging import forged
from tests.outside import script, serving
from tests.site import eventually, fails, pinned, unique

pytestmark = pytest.mark.slow

READ = 'return ctx.open("list").read()'


def calling(agent, code, inputs=None, then="return answer"):
    """Code for the parent. A refusal or a failure becomes the answer."""
    return (
        textwrap.dedent(f"""
        try:
            answer = ctx.call_agent({pinned(agent)!r}, {{"code": {code!r}}}, inputs={inputs!r})
        except (PermissionError, RuntimeError) as error:
            answer = f"{{type(error).__name__}}: {{error}}"
    """)
        + then
    )


@pytest.fixture
def pair(site, other):
    """The parent's ledger and the child's list, each of which lets the other agent have a part."""
    ledger, watched = site.granted(b"rows", delegate=True, outputs=True), site.dataset(b"names")
    site.grant(ledger, other, derived=True)
    site.grant(watched, other)
    site.grant(watched, site.scripted(), derived=True, delegate=True, outputs=True)
    return ledger, watched


@pytest.fixture
def api(do):
    with serving() as server:
        do("destination", "add", name := unique("api"), server.url)
        server.name = name
        yield server
        do("destination", "remove", name)


@pytest.mark.each_backend
def test_child_runs_on_its_own_data_and_the_receipts_link(site, do, other, pair, verify):
    ledger, watched = pair
    run = site.run(calling(other, READ, {"list": watched}), ledger)
    assert run.result == "names"
    (child,) = site.record(run.run_id).child_ids
    record = site.record(child)
    assert (record.parent_id, record.mrenclave, record.caller) == (
        run.run_id,
        other.mrenclave,
        "admin",
    )
    said = verify(run.receipt, linked=[child])
    assert said["called"] == [child]
    assert watched in said["also_bound_by"][0]
    said = verify(child, linked=[run.receipt])
    assert said["called_by"] == [run.run_id]
    assert ledger in said["also_bound_by"][0]

    def unjoined(entries, _):
        (joined,) = (it for it in entries if it["kind"] == "run.joined")
        entries.remove(joined)
        last = entries[-1]
        last["decisions"] = [
            it for it in last["decisions"] if not it["request"]["context"]["derived"]
        ]

    lie = forged(site, run.receipt, unjoined)
    assert "escaped the policy" in verify(lie, linked=[child], code=3)["error"]["message"]


def test_child_gives_bytes_or_a_fixed_error_and_can_be_handed_an_input(site, other):
    ledger = site.granted(b"\r\n\r\n\xff", delegate=True)
    site.grant(ledger, other)
    site.dataset(b"later", ledger)
    code = calling(other, 'return ctx.open("list", "rb").read()', {"list": "data"})
    assert site.run(code, f"{ledger}@1").result == b"\r\n\r\n\xff"
    failed = site.run(calling(other, "raise ValueError('a row')"), ledger).result
    assert failed.startswith("RuntimeError: The agent raised an exception.")
    assert "a row" not in failed
    for agent, inputs in (("nobody", None), (other, {"list": f"{ledger}@1"}), (other, {"list": 1})):
        assert site.run(calling(agent, "", inputs), ledger).result.startswith("RuntimeError")


def test_each_dataset_must_permit_both_agents_and_the_delegation(site, other):
    ledger, watched, parent = site.granted(), site.dataset(b"names"), site.scripted()
    site.grant(watched, other)
    code = calling(other, READ, {"list": watched})
    for name, agent, terms, words in (
        (ledger, parent, {"delegate": True}, "--delegate"),
        (ledger, other, {"derived": True}, f"{pinned(other)} --to admin --derived"),
        (watched, parent, {"derived": True}, f"{pinned(parent)} --to admin --derived"),
    ):
        run = site.run(code, ledger)
        assert run.result.startswith(f"PermissionError: The policy of dataset '{name}'")
        assert words in run.result.replace("@FINGERPRINT", "")  # which a sealed broker asks for
        assert "run.joined" not in [it["kind"] for it in site.log(run.run_id)]
        site.grant(name, agent, **terms)
    assert site.run(code, ledger).result == "names"


def test_parents_data_binds_the_childs_calls(site, other, pair, api):
    ledger, watched = pair
    for name, agent in ((watched, other), (watched, site.scripted()), (ledger, site.scripted())):
        site.grant(name, agent, destinations=[api.name])
    code = calling(other, script(f"return call({api.url!r})"), {"list": watched})
    assert ledger in json.dumps(site.run(code, ledger).result)
    assert not api.seen
    site.grant(ledger, other, destinations=[api.name], derived=True)
    site.run(code, ledger)
    assert len(api.seen) == 1


def test_childs_data_binds_the_parent_from_then_on_even_if_it_fails(
    site, other, pair, api, target, verify
):
    ledger, watched = pair
    site.grant(ledger, site.scripted(), destinations=[api.name])
    then = f"ctx.create('out').write(answer); return call({api.url!r})"
    code = script(f"call({api.url!r})") + calling(other, "1 / 0", {"list": watched}, then)
    run = site.run(code, ledger, outputs={"out": (out := target())})
    assert watched in json.dumps(run.result)
    assert len(api.seen) == 1
    assert verify(run.receipt)["wrote"][0].startswith(f"{out}@1")

    site.set_policy(watched, "")
    for reading in (lambda: site.read(run.run_id, "result"), lambda: site.run("", out)):
        with fails("POLICY_REFUSED", watched):
            reading()


def test_grandchilds_data_binds_the_first_run_and_shows_it_to_its_owner(site, do, other):
    owner, parent = site.identity("owner").name, site.scripted()
    ledger, watched = site.granted(delegate=True), site.dataset(b"names", profile=owner)
    site.grant(ledger, other, delegate=True)
    site.grant(watched, other, owner, caller="admin")
    site.grant(watched, parent, owner, caller="admin", derived=True, max_result_bytes=4)
    with fails("POLICY_REFUSED", f"'{watched}' refuses the result") as caught:
        site.run(calling(other, calling(other, READ, {"list": watched})), ledger)
    assert site.record(caught.value.run_id, owner).child_ids
    do("runs", "receipt", caught.value.run_id, "receipt.json", "--as", owner)


def test_children_spend_the_parents_budgets(site, other, api, verify, do):
    ledger = site.granted(
        delegate=True, destinations=[api.name], budgets={"calls_in_run": 3, "runs_in_month": 3}
    )
    site.grant(ledger, other, destinations=[api.name])
    twice = script(f"call({api.url!r}); return call({api.url!r})")
    once = calling(other, twice, then="answers.append(answer)\n")
    run = site.run(f"answers = []\n{once * 3}return answers", ledger)
    assert len(api.seen) == 3
    assert "the budget is 3 calls per run" in json.dumps(run.result[1])
    assert "the budget is 3 runs per month" in run.result[2]

    children = site.record(run.run_id).child_ids
    verify(run.receipt, linked=children)
    site.grant(ledger, other, transcripts=True)
    do("transcript", "open", children[1], "--out", "transcript")
    said = verify(children[1], "--disclosure", "transcript")
    assert not [it for it in said["not_reopened"] if "calls" in it]


def test_depth_is_limited_and_full_slots_stop_no_child(site, other):
    ledger = site.dataset()
    site.grant(ledger, other, delegate=True)
    code = f"""
        try:
            return 1 + ctx.call_agent({pinned(other)!r}, ctx.task)
        except PermissionError as error:
            assert "limited to 3 deep" in str(error)
            return 0
    """
    assert site.run(code, ledger, other).result == 3

    (slots,) = (it.slots for it in site.workers())
    with ThreadPoolExecutor(min(slots, 8)) as pool:
        code = "import time; time.sleep(1)" + calling(other, "return 1")
        runs = [
            pool.submit(site.run, code, ledger, other, timeout=120) for _ in range(min(slots, 8))
        ]
    assert {it.result().result for it in runs} == {1}


def test_what_the_parent_chose_reaches_neither_the_log_nor_the_caller(site, other, pair):
    ledger, watched = pair
    code = calling(other, "return 'a-row'  # a-task", {"an-account": watched}, "return 0")
    (child,) = site.record(site.run(code, ledger).run_id).child_ids
    seen = json.dumps(site.log()) + str(site.record(child))
    assert not [it for it in ("an-account", "a-row", "a-task") if it in seen]
    for part in ("disclosure", "result", "transcript"):
        with fails("POLICY_REFUSED", "the transcript"):
            site.read(child, part)


@pytest.mark.parametrize("how", ["cancel", "return"])
def test_child_ends_with_its_parent(site, do, other, pair, verify, how):
    asleep = calling(other, "import time; time.sleep(100)", then="")
    code = f"""
        import threading, time
        threading.Thread(target=exec, args=({asleep!r}, {{"ctx": ctx}}), daemon=True).start()
        time.sleep({100 if how == "cancel" else 1})
    """
    parent = site.begin(code, pair[0])
    (child,) = eventually(lambda: site.record(parent).child_ids)
    if how == "cancel":
        eventually(lambda: site.record(child).state == run_pb2.RUN_STATE_RUNNING)
        do("runs", "cancel", parent)
    assert site.ended(child).state == run_pb2.RUN_STATE_CANCELLED
    site.ended(parent)
    eventually(lambda: not site.enclaves())
    assert (
        verify(parent, linked=[child])["outcome"]
        == {"cancel": "failed", "return": "succeeded"}[how]
    )


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import nothing_of_the_kind", "AGENT_IMPORT_FAILED"),
        ("import os; os._exit(1)", "AGENT_CRASHED"),
    ],
)
def test_child_that_never_loads_has_a_receipt(site, verify, source, reason):
    ledger, broken = site.granted(delegate=True), site.agent(source)
    site.grant(ledger, broken, derived=True)
    run = site.run(calling(broken, ""), ledger)
    (child,) = site.record(run.run_id).child_ids
    assert site.record(child).error.reason == reason
    assert verify(child, linked=[run.receipt])["outcome"] == "failed"
    assert verify(run.receipt, linked=[child])["called"] == [child]


def test_approver_of_a_child_needs_the_permit_of_its_parents_data(site, do, other, pair, verify):
    ledger, watched = pair[0], site.dataset(b"names")
    approver = site.identity("approver").name
    site.grant(watched, other, need_approval=["run"], approvers=[approver])
    site.grant(watched, site.scripted(), derived=True)
    parent = site.begin(calling(other, READ, {"list": watched}), ledger)
    (child,) = eventually(lambda: site.record(parent).child_ids)
    (approval,) = site.record(child).awaiting
    assert ledger in do("approvals", "show", approval, "--as", approver, code=3).text
    site.grant(ledger, other, derived=True, approvers=[approver])
    do("approvals", "approve", approval, "--as", approver)
    assert site.ended(parent).state == run_pb2.RUN_STATE_SUCCEEDED
    assert verify(child, linked=[parent])["approved_by"] == [approver]


def test_grandchilds_data_binds_the_middle_runs_calls_as_of_the_first(site, other, api, verify):
    first, last = site.scripted(), site.agent()
    ledger, watched = site.granted(delegate=True, destinations=[api.name]), site.dataset(b"names")
    site.grant(ledger, other, delegate=True, destinations=[api.name])
    for agent in (first, other, last):
        site.grant(watched, agent, destinations=[api.name] * (agent is other))
    site.grant(ledger, last)
    middle = script("") + calling(last, READ, {"list": watched}, f"return call({api.url!r})")
    for sent in (0, 1):
        run = site.run(calling(other, middle), ledger)
        assert len(api.seen) == sent
        (child,) = site.record(run.run_id).child_ids
        verify(child, linked=[run.receipt, *site.record(child).child_ids])
        site.grant(watched, first, destinations=[api.name])


def test_run_on_a_task_alone_keeps_the_operators_terms(site, other, verify):
    first, watched = site.agent(), site.dataset(b"names")
    site.grant("", first, delegate=True, max_result_bytes=4)
    for agent in (first, other):
        site.grant(watched, agent)
    with fails("POLICY_REFUSED", "operator's policy refuses the result"):
        site.run(calling(other, READ, {"list": watched}), {}, first)
    run = site.run(calling(other, READ, {"list": watched}, "return len(answer)"), {}, first)
    assert run.result == 5
    verify(run.receipt, linked=site.record(run.run_id).child_ids)


def test_refused_children_count_as_refused_calls(site, other):
    with fails("CALL_LIMIT", "50 of its calls were refused") as caught:
        site.run(calling(other, "", then="") * 60, site.granted(delegate=True))
    assert site.record(caught.value.run_id).alerts
